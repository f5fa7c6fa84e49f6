"""`budgetguard replay`."""

import contextlib
from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from budgetguard.cli.common import AsJson, Location, open_ledger, print_json, print_table, warn
from budgetguard.errors import ConfigError
from budgetguard.money import EXACT, NANO, Money

if TYPE_CHECKING:
    from budgetguard.reports.replay import Replay, Result

_SHOWN_LEAKS = 10
_DAY = ["%Y-%m-%d"]


def replay(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(help="Labelled proposals, as JSON Lines. Default: the ledger's history.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(help="The configuration to try. Default: the one in use.")
    ] = None,
    since: Annotated[datetime | None, typer.Option(formats=_DAY, help="The first day of history.")] = None,
    until: Annotated[datetime | None, typer.Option(formats=_DAY, help="The last day of history.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a configuration would leak and lock up. Nothing is written."""
    from budgetguard.config import load_config
    from budgetguard.reports import replay as replays
    from budgetguard.reports.spend import Selection, was_pruned

    if file and (since or until):
        raise ConfigError("--since and --until choose days of the ledger's history, not of a file")
    if since and until and since > until:
        raise ConfigError("--since is after --until")
    config = load_config(against or context.ensure_object(Location).config)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Reading", total=None)
        if file:
            proposals = replays.read_proposals(file, config)
        else:
            with contextlib.closing(open_ledger(context)) as ledger:
                days = since and since.date(), until and until.date()
                proposals = replays.read_history(ledger, config, *days)
                if was_pruned(ledger, Selection(*days)):
                    warn("some of these days were pruned, and their pruned calls are not replayed")
        progress.update(bar, description="Replaying", total=len(proposals) * replays.PASSES)
        report = replays.replay(proposals, config, partial(progress.advance, bar))
    if as_json:
        print_json(report)
    else:
        _print(report)


def _print(report: "Replay") -> None:
    results = {"budgetguard": report.budgetguard, "check-then-spend": report.check_then_spend}
    rows: dict[str, Callable[[Result], str]] = {
        "Liability": lambda r: _money(r.liability),
        "Leakage": lambda r: _money(r.leakage),
        "Windows above their cap": lambda r: f"{len(r.leaks):,}",
        "Refused": lambda r: f"{r.refused:,}",
        "Refused though affordable": lambda r: f"{r.affordable_refused:,}",
        "Lock-up": lambda r: f"{r.lock_up:.2%}",
        "Output cap lowered": lambda r: f"{r.lowered:,}",
        "Answers cut": lambda r: f"{r.cut:,}",
        "Lock-up with cut answers": lambda r: f"{r.lock_up_with_cut:.2%}",
        "Waited": lambda r: f"{r.waited:,}",
        "Longest wait": lambda r: f"{r.longest_wait_seconds:,.1f} s",
    }
    typer.echo(
        f"Proposals: {report.proposals:,}  Requests: {report.requests:,}  Affordable: {report.affordable:,}\n"
    )
    print_table(
        ["", *(f">{name}" for name in results)],
        ([label, *map(cell, results.values())] for label, cell in rows.items()),
    )
    notes = [f"Locked up by: {cause} ({count:,})" for cause, count in report.budgetguard.locked_by.items()]
    if report.unknown or report.assumed:
        notes.append(f"Kept with no receipt: {_money(report.unknown)} unknown, {_money(report.assumed)} aged")
    if report.unproven:
        notes.append(
            f"True cost not known: {report.unproven:,} (billed in full for leakage, free for lock-up)"
        )
    if notes:
        typer.echo("\n".join(["", *notes]))
    for name, result in results.items():
        if result.leaks:
            _print_leaks(name, result)


def _print_leaks(name: str, result: "Result") -> None:
    typer.echo()
    print_table(
        ["Budget", "Period", "From", ">Cap", ">Liability", ">Leakage"],
        (
            [
                leak.budget,
                leak.period,
                leak.starts_at and f"{leak.starts_at:%Y-%m-%d %H:%M}",
                *(_money({leak.currency: amount}) for amount in (leak.cap, leak.liability, leak.leakage)),
            ]
            for leak in result.leaks[:_SHOWN_LEAKS]
        ),
        title=f"Leakage of {name}",
    )
    if len(result.leaks) > _SHOWN_LEAKS:
        typer.echo(f"and {len(result.leaks) - _SHOWN_LEAKS:,} smaller; --json lists all")


def _money(amounts: Mapping[str, Decimal]) -> str:
    written = (str(Money(int(EXACT.multiply(amount, NANO)), unit)) for unit, amount in amounts.items())
    return ", ".join(written) or "0"
