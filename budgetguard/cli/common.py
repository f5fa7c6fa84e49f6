"""What every command shares: finding the ledger, and printing."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from budgetguard.errors import ConfigError
from budgetguard.reports.display import visible

if TYPE_CHECKING:
    from budgetguard.config import Config
    from budgetguard.guard import Guard
    from budgetguard.ledger import Ledger

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_UNWRAPPED = 10_000  # columns, where the output is a file or a pipe


@dataclasses.dataclass
class Location:
    """The --config and --ledger options, kept on Typer's context."""

    config: Path | None = None
    ledger: str | None = None


def read_config(context: typer.Context) -> "Config":
    from budgetguard.config import load_config

    location = context.ensure_object(Location)
    return load_config(location.config, location.ledger)


def open_ledger(context: typer.Context) -> "Ledger":
    """For commands that only read. A missing ledger is an error, and nothing is created."""
    from budgetguard.ledger import Ledger

    ledger = Ledger(read_config(context), create=False)
    context.call_on_close(ledger.close)
    return ledger


def open_guard(context: typer.Context) -> "Guard":
    """For commands that change the ledger. It must exist: a cap set in a mistyped one would cap nothing."""
    from budgetguard.guard import Guard

    open_ledger(context).read(lambda _: None)
    location = context.ensure_object(Location)
    guard = Guard(location.config, ledger=location.ledger)
    context.call_on_close(guard.close)
    return guard


def has_subcommand(context: typer.Context) -> bool:
    """For a group that is also a command. Its own options would be ignored before a subcommand."""
    if context.invoked_subcommand:
        for option in context.command.params:
            if context.params.get(option.name or "") != option.default:
                raise ConfigError(f"put {option.opts[0]} after `{context.invoked_subcommand}`")
    return context.invoked_subcommand is not None


def plain(value: object, style: str = "") -> Text:
    """Anyone's text, safe to print: it is never markup or a terminal escape."""
    return Text(visible(value), style)


def console() -> Console:
    screen = Console()
    return screen if screen.is_terminal else Console(width=_UNWRAPPED)


def say(line: object = "", style: str = "") -> None:
    console().print(plain(line, style), soft_wrap=True)


def warn(line: object) -> None:
    typer.echo(f"budgetguard: {visible(line)}", err=True)


def answer(as_json: bool, value: object, sentence: str) -> None:
    """The result of a command that has one sentence to say."""
    if as_json:
        print_json(value)
    else:
        say(sentence)


@contextlib.contextmanager
def working(label: str, *, is_shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Show on a terminal that long work goes on. The function counts what is done."""
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    screen, done = Console(stderr=True), 0
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    is_off = not (is_shown and screen.is_terminal)
    with Progress(
        *columns, console=screen, transient=True, redirect_stdout=False, disable=is_off
    ) as progress:
        task = progress.add_task(label, total=None)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress.update(task, description=f"{label}: {done:,}")

        yield advance


def to_json(value: object, indent: int | None = None) -> str:
    """Amounts are strings, so that no reader rounds them."""
    return json.dumps(value, indent=indent, default=_jsonable)


def print_json(value: object) -> None:
    typer.echo(to_json(value, indent=2))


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
    table = Table(box=None, pad_edge=False)
    for column in columns:
        name = column.lstrip(">")
        # An id that is broken over two lines cannot be copied.
        table.add_column(
            plain(name), justify="left" if name == column else "right", overflow="fold", no_wrap=name == "Id"
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    if title:
        say(title, "bold")
    console().print(table)
