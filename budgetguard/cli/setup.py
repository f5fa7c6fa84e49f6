"""`init`, `migrate` and `doctor`: setting up, and checking the setup."""

import importlib.metadata
import importlib.resources
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from budgetguard.cli.common import (
    AsJson,
    Location,
    answer,
    open_ledger,
    plain,
    print_json,
    print_table,
    read_config,
)
from budgetguard.errors import ConfigError, LedgerUnavailable
from budgetguard.reports.display import counted, label

if TYPE_CHECKING:
    from budgetguard.config import Config
    from budgetguard.ledger import Ledger

app = typer.Typer()

_STALE_PRICES_DAYS = 60
_NAMES_CHECKED = 100
_STYLES = {"ok": "green", "warning": "yellow", "problem": "red"}


@dataclass(frozen=True)
class Check:
    name: str
    finding: str
    state: Literal["ok", "warning", "problem"] = "ok"


@app.command()
def init(
    context: typer.Context,
    path: Annotated[Path | None, typer.Argument(help="By default budgetguard.toml, here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented configuration to start from."""
    path = path or context.ensure_object(Location).config or Path()
    path = path / "budgetguard.toml" if path.is_dir() else path
    try:
        with path.open("xb") as file:
            file.write(importlib.resources.files(__package__).joinpath("starter.toml").read_bytes())
    except FileExistsError:
        raise ConfigError(f"{path} exists already, and is left as it is") from None
    answer(
        as_json,
        {"path": str(path)},
        f"Wrote {path}. Edit its caps; the first guarded call creates the ledger.",
    )


@app.command()
def migrate(context: typer.Context, as_json: AsJson = False) -> None:
    """Create the ledger, or bring its format up to date."""
    from budgetguard.ledger import Ledger
    from budgetguard.ledger.schema import REVISION

    ledger = Ledger(read_config(context))
    context.call_on_close(ledger.close)
    ledger.read(lambda _: None)
    where = ledger.database.dialect.location
    answer(as_json, {"ledger": where, "format": REVISION}, f"The ledger at {where} has format {REVISION}.")


@app.command()
def doctor(context: typer.Context, as_json: AsJson = False) -> None:
    """Check the configuration, ledger, SDKs, prices and tokenizer.

    It exits with 1 if it finds a problem.
    """
    ledger = open_ledger(context)
    config, release = ledger.config, _version("budgetguard-llm") or "from source"
    checks = [
        Check("budgetguard", f"{release}, on Python {platform.python_version()}"),
        Check("configuration", f"{config.path}, time zone {config.timezone}")
        if config.path
        else Check("configuration", "no file was found; `budgetguard init` writes one", "warning"),
        Check("mode", "enforce")
        if config.mode == "enforce"
        else Check("mode", "shadow: nothing is refused", "warning"),
        *_ledger_checks(ledger),
        *_sdk_checks(),
        _price_check(),
        _tokenizer_check(config),
    ]
    is_ok = all(check.state != "problem" for check in checks)
    if as_json:
        print_json({"ok": is_ok, "checks": checks})
    else:
        print_table(
            ("Check", "", "Finding"), ((c.name, plain(c.state, _STYLES[c.state]), c.finding) for c in checks)
        )
    raise typer.Exit(not is_ok)


def _ledger_checks(ledger: "Ledger") -> Iterator[Check]:
    from budgetguard.ledger.scopes import scope
    from budgetguard.reports import controls
    from budgetguard.reports.names import doubts_about

    try:
        caps = [cap for cap in controls.caps(ledger) if cap.in_force and cap.cap is not None]
        switches = controls.switches(ledger)
    except LedgerUnavailable as error:
        yield Check("ledger", str(error), "problem")
        return
    yield Check("ledger", ledger.database.dialect.location)
    if caps:
        yield Check("caps", f"{len(caps):,} in force")
    else:
        yield Check("caps", "none, so only a task's own cap limits spending", "warning")
    # A user's section in the file applies within every tenant, so it names no single scope.
    named = {
        scope(c.kind, c.name, c.tenant) for c in caps if c.name != "*" and (c.kind != "user" or c.tenant)
    }
    if doubts := doubts_about(ledger, *sorted(named)[:_NAMES_CHECKED]):
        yield Check("names", ". ".join(doubts), "warning")
    if switches:
        yield Check("kill switches", ", ".join(map(label, switches)), "warning")


def _sdk_checks() -> Iterator[Check]:
    from budgetguard.clients.sdks import OLDEST

    for name, oldest in OLDEST.items():
        if not (version := _version(name)):
            yield Check(name, "not installed", "warning")
        elif tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            yield Check(name, f"{version} is too old to guard; upgrade to {oldest[0]}.{oldest[1]}", "problem")
        else:
            yield Check(name, version)


def _price_check() -> Check:
    from budgetguard.pricing import snapshot

    try:
        snapshot.current_snapshot()
    except ConfigError as error:
        return Check("prices", f"{error}; run `budgetguard prices update`", "problem")
    source, arrived = snapshot.edition()
    days = (datetime.now(UTC) - arrived).days
    finding = f"{source}, on this machine for {counted(days, 'day')}"
    if days > _STALE_PRICES_DAYS:
        return Check("prices", f"{finding}; run `budgetguard prices update`", "warning")
    return Check("prices", finding)


def _tokenizer_check(config: "Config") -> Check:
    """Loading a vocabulary could download it, so this only looks where tiktoken keeps them."""
    if not config.tiktoken:
        return Check("tokenizer", "off; providers' count routes are used instead")
    named = os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR")
    cache = Path(named or Path(tempfile.gettempdir(), "data-gym-cache"))
    tiktoken = f"tiktoken {_version('tiktoken')}"
    if any(cache.glob("*")):
        return Check("tokenizer", f"{tiktoken}, with vocabularies in {cache}")
    advice = "on a closed network, set tiktoken = false"
    return Check("tokenizer", f"{tiktoken} downloads a vocabulary at its first count; {advice}", "warning")


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
