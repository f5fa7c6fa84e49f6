"""What every command shares: finding the ledger, and printing."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from budgetguard.guard import Guard
    from budgetguard.ledger import Ledger

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Escapes, line breaks and the marks that reorder text: all that lets a name act on a terminal.
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


@dataclasses.dataclass
class Location:
    """The --config and --ledger options, kept on Typer's context."""

    config: Path | None = None
    ledger: str | None = None


def open_ledger(context: typer.Context) -> "Ledger":
    """For commands that only read. A missing ledger is an error, and nothing is created."""
    from budgetguard.config import load_config
    from budgetguard.ledger import Ledger

    location = context.ensure_object(Location)
    return Ledger(load_config(location.config, location.ledger), create=False)


def open_guard(context: typer.Context) -> "Guard":
    """For commands that change the ledger."""
    from budgetguard.guard import Guard

    location = context.ensure_object(Location)
    return Guard(location.config, ledger=location.ledger)


def plain(value: object) -> Text:
    """Anyone's text, safe to print: it is never markup or a terminal escape."""
    text = "" if value is None else str(value)
    return Text(_CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text))


def print_json(value: object) -> None:
    """Amounts are strings, so that no reader rounds them."""
    typer.echo(json.dumps(value, indent=2, default=_jsonable))


def _jsonable(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, timedelta):
        return value.total_seconds()
    return f"{value:f}" if isinstance(value, Decimal) else msgspec.to_builtins(value, enc_hook=str)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    """A column whose name starts with ">" is aligned to the right."""
    table = Table(title=plain(title) if title else None, title_justify="left", box=None, pad_edge=False)
    for column in columns:
        table.add_column(
            column.lstrip(">"), justify="right" if column[:1] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    Console().print(table)
