"""`demo`: the promise, shown with no key and no network."""

import contextlib
import importlib.resources
import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from budgetguard.cli.common import AsJson, plain, print_json, print_table, say, working
from budgetguard.errors import ConfigError
from budgetguard.money import USD
from budgetguard.reports.display import money

app = typer.Typer()


@app.command()
def demo(
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Leave a ledger with weeks of history there.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the cap at work, with no key and no network."""
    with contextlib.ExitStack() as stack, working("Running the swarm"):
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="budgetguard-demo-")))
        config, ledger = _prepare(folder)

        from budgetguard.cli.demo import history, swarm
        from budgetguard.guard import Guard

        if keep:
            history.write(config, ledger)
        guard = stack.enter_context(contextlib.closing(Guard(config, ledger=ledger)))
        if keep:
            history.quarantine_a_note(guard)
        runs = swarm.run_all(guard)
    if as_json:
        return print_json({"runs": runs, "config": str(config) if keep else None})

    say(f"{swarm.WORKERS} workers make {swarm.CALLS} calls each, through the real SDKs to a fake provider.")
    say(f"One call in {swarm.FAULT_EVERY} is billed but fails with a 502, and the SDK retries it.")
    say()
    print_table(
        ("SDK", "Client", ">Cap", ">Provider's bill", ">Of cap", ">Answers", ">Retries", ">Refused"),
        (
            (
                *(run.sdk, "guarded" if run.guarded else "bare", money(run.cap, USD)),
                plain(money(run.bill, USD), "bold green" if run.bill <= run.cap else "bold red"),
                *(f"{run.bill / run.cap:.0%}", run.answers, run.retries, run.refused),
            )
            for run in runs
        ),
    )
    say()
    say(f"A refusal reads: {runs[-1].refusal}", "dim")
    say()
    if not keep:
        return say("For a ledger to explore, run: budgetguard demo --keep demo")
    say("Explore the ledger:")
    for command in ("status", "report --by tenant,model", "tree", "queue", "dashboard"):
        say(f"  budgetguard --config {shlex.quote(str(config))} {command}")
    return None


def _prepare(folder: Path) -> tuple[Path, Path]:
    config, ledger = folder / "budgetguard.toml", folder / "budgetguard.db"
    if taken := next((path for path in (config, ledger) if path.exists()), None):
        raise ConfigError(f"{taken} exists already; the demo needs a folder of its own")
    folder.mkdir(parents=True, exist_ok=True)
    config.write_bytes(importlib.resources.files(__package__).joinpath("demo.toml").read_bytes())
    return config, ledger
