"""The `budgetguard` command. Commands import what they need when they run, so that `--help` is quick."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from budgetguard.cli import (
    caps,
    dashboard,
    demo,
    memory,
    outside,
    prices,
    queues,
    replay,
    setup,
    spend,
    status,
    upkeep,
)
from budgetguard.cli.common import Location, warn
from budgetguard.errors import BudgetGuardError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for module in (demo, setup, status, spend, dashboard, caps, queues, outside, upkeep, prices):
    app.add_typer(module.app)
app.command()(replay.replay)
app.add_typer(memory.app, name="memory")


@app.callback()
def locate(
    context: typer.Context,
    config: Annotated[Path | None, typer.Option(help="The configuration file.")] = None,
    ledger: Annotated[str | None, typer.Option(help="The ledger's file or URL.")] = None,
) -> None:
    """See and steer what your LLM calls spend."""
    context.obj = Location(config, ledger)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows would otherwise reject most names
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(arguments, prog_name="budgetguard")
    except (BudgetGuardError, OSError) as error:
        warn(error)
        sys.exit(1)
