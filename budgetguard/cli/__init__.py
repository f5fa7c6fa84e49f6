"""The `budgetguard` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from budgetguard.cli.common import Location, plain
from budgetguard.errors import BudgetGuardError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def locate(
    context: typer.Context,
    config: Annotated[Path | None, typer.Option(help="The configuration file.")] = None,
    ledger: Annotated[str | None, typer.Option(help="The ledger's file or URL.")] = None,
) -> None:
    """See and steer what your LLM calls spend."""
    context.obj = Location(config, ledger)


def main() -> None:
    try:
        app(prog_name="budgetguard")
    except BudgetGuardError as error:
        typer.echo(f"budgetguard: {plain(error).plain}", err=True)
        sys.exit(1)
