"""`report` and `export`: where the money went."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from budgetguard.cli import options
from budgetguard.cli.common import (
    AsJson,
    open_ledger,
    plain,
    print_json,
    print_table,
    say,
    to_json,
    warn,
    working,
)
from budgetguard.errors import ConfigError
from budgetguard.reports.display import money, write_csv

if TYPE_CHECKING:
    from budgetguard.reports.spend import Line, Report

app = typer.Typer()

Since = Annotated[str | None, typer.Option(metavar="DAY", help="The first day, as 2026-03-01.")]
Until = Annotated[str | None, typer.Option(metavar="DAY", help="The last day, which is included.")]
Month = Annotated[str | None, typer.Option(metavar="YYYY-MM", help="One whole month.")]

LACKS_PRUNED = "some of these days were pruned, and a filter leaves their pruned calls out"


@app.command()
def report(
    context: typer.Context,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="tenant (the default), user, task, model, provider, cost-center, day or month;"
            " several with commas.",
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    month: Month = None,
    tenant: options.Tenant = None,
    user: options.User = None,
    cost_center: options.CostCenter = None,
    model: options.Model = None,
    provider: options.Provider = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="Lines in the table; 0 shows all.")] = 100,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """Sum up spend, by default for this month so far."""
    from budgetguard.reports import spend

    if as_csv and as_json:
        raise ConfigError("choose --csv or --json, not both")
    names = {"tenant": tenant, "user": user, "cost_center": cost_center, "model": model, "provider": provider}
    dimensions = [name.strip().lower().replace("-", "_") for name in ",".join(by or ["tenant"]).split(",")]
    selection = spend.Selection(*spend.day_range(since, until, month), names)
    with working("Summing"):
        found = spend.report(open_ledger(context), dimensions, selection)
    if found.lacks_pruned:
        warn(LACKS_PRUNED)
    if as_json:
        print_json(found)
    elif as_csv:
        write_csv(sys.stdout, found.header, (line.cells() for line in found.lines))
    else:
        _print_report(found, limit or None)


def _print_report(found: "Report", limit: int | None) -> None:
    def figures(line: "Line") -> list[str]:
        amounts = line.spent, line.assumed, line.held, line.unknown
        return [f"{line.operations:,}", *(money(amount, line.currency) for amount in amounts)]

    days, shown = f"from {found.since or 'the start'} to {found.until or 'today'}", found.lines[:limit]
    if not shown:
        return say(f"Nothing was spent {days}.")
    rows: list[list[object]] = [
        [*(name or plain("(none)", "dim") for name in line.names.values()), *figures(line)] for line in shown
    ]
    if len(shown) < len(found.lines):
        days += f": the first {len(shown):,} of {len(found.lines):,} lines (--limit 0 shows all)"
    padding = [""] * (len(found.columns) - 1)
    rows += [[plain(cell, "bold") for cell in ("Total", *padding, *figures(line))] for line in found.totals]
    headings = (
        "Id" if column == "task" else column.replace("_", " ").capitalize() for column in found.columns
    )
    return print_table(
        (*headings, ">Operations", ">Spent", ">Of it assumed", ">Held", ">Unknown"),
        rows,
        title=f"Spend {days}",
    )


@app.command()
def export(
    context: typer.Context,
    since: Since = None,
    until: Until = None,
    month: Month = None,
    tenant: options.Tenant = None,
    user: options.User = None,
    cost_center: options.CostCenter = None,
    model: options.Model = None,
    provider: options.Provider = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print every operation as CSV, in constant memory."""
    from budgetguard.reports import spend

    names = {"tenant": tenant, "user": user, "cost_center": cost_center, "model": model, "provider": provider}
    selection, ledger = spend.Selection(*spend.day_range(since, until, month), names), open_ledger(context)
    ledger.read(lambda _: None)  # so that a missing ledger leaves no header behind
    with (
        working("Operations exported", is_shown=not sys.stdout.isatty()) as advance,
        contextlib.closing(spend.export(ledger, selection)) as pages,
    ):

        def rows() -> Iterator[dict[str, Any]]:
            for page in pages:
                yield from page
                advance(len(page))

        if as_json:
            sys.stdout.writelines(f"{to_json(row)}\n" for row in rows())
        else:
            write_csv(sys.stdout, spend.EXPORTED, ([row[name] for name in spend.EXPORTED] for row in rows()))
