"""`import` and `compare`: spend that others have recorded."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from budgetguard.cli import options
from budgetguard.cli.common import (
    AsJson,
    answer,
    open_guard,
    open_ledger,
    plain,
    print_json,
    print_table,
    say,
    warn,
    working,
)
from budgetguard.cli.spend import LACKS_PRUNED
from budgetguard.errors import ConfigError, OperationConflict
from budgetguard.money import Money, parse_decimal, parse_money
from budgetguard.reports.display import counted, money, sums, totals
from budgetguard.reports.notation import DateOrder, DecimalMark

if TYPE_CHECKING:
    from budgetguard.reports.spreadsheet import Sheet, SheetRow
    from budgetguard.tools.admin import OutsideSpend

app = typer.Typer()

File = Annotated[Path, typer.Argument(help="A CSV file with at least a date and an amount column.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=HEADING", help="Where a field is, as amount='Net cost'."),
]
Order = Annotated[DateOrder | None, typer.Option(help="How to read a date such as 03/04/2026.")]
Mark = Annotated[DecimalMark | None, typer.Option(help="The decimal mark, in a number such as 1,234.")]
Currency = Annotated[str | None, typer.Option(metavar="CODE", help="Where the file names none; else USD.")]
Encoding = Annotated[str, typer.Option(metavar="NAME", help="If not UTF-8, as cp1252.", show_default=False)]

_PAYERS = ("tenant", "user", "cost_center", "model", "provider")


@app.command("import")
def import_spend(
    context: typer.Context,
    file: File,
    source: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Keeps its rows apart from equal ones of other sources."),
    ] = None,
    columns: Columns = None,
    date_order: Order = None,
    decimal: Mark = None,
    currency: Currency = None,
    encoding: Encoding = "utf-8",
    by: options.ByOrLogin = None,
    reason: options.MaybeReason = None,
    dry_run: options.DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Count spend made elsewhere against the budgets.

    All rows are taken or none, and importing a row twice changes nothing.
    """
    guard = open_guard(context)
    sheet = _read(file, columns, date_order, decimal, currency, encoding)
    try:
        spends = list(_spends(sheet, source, guard.config.timezone))
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    first, last = (pick(row.day(guard.config.timezone) for row in sheet.rows) for pick in (min, max))
    amounts = [(row.amount, row.currency) for row in sheet.rows]
    read = f"{counted(len(spends), 'row')} for {totals(amounts)}, from {first} to {last}"
    facts = {"rows": len(spends), "totals": sums(amounts), "since": first, "until": last}
    if dry_run:
        return answer(as_json, {**facts, "new": None}, f"Read {read}. Nothing was imported.")
    try:
        with working("Importing"):
            new = guard.admin.record(spends, by=options.author(by), reason=reason or f"from {file.name}")
    except OperationConflict as error:
        raise ConfigError(f"{file}: the id {error}; if it is other spend, pass --source NAME") from None
    known = f", {len(spends) - new:,} already in the ledger" * (new < len(spends))
    return answer(as_json, {**facts, "new": new}, f"Read {read}: {new:,} new{known}.")


def _spends(sheet: "Sheet", source: str | None, zone: tzinfo) -> Iterator["OutsideSpend"]:
    """A row with no id is known by what it says, and by how many equal rows came before it."""
    from budgetguard.tools.admin import OutsideSpend

    equal_rows: Counter[str] = Counter()
    lines: dict[tuple[str | None, str], int] = {}
    latest = datetime.now(zone).date() + timedelta(days=1)  # the file's zone may be ahead of ours
    for row in sheet.rows:
        if row.day(zone) > latest:
            raise ConfigError(f"line {row.line}: {row.day(zone)} is in the future")
        if row.amount < 0:
            raise ConfigError(
                f"line {row.line}: {row.amount:f} is a credit, which an import cannot take; remove the row,"
                " and correct what it refunds with `budgetguard queue settle --amount`"
            )
        amount = Money(parse_money(row.amount).nanos, row.currency)
        if not (key := row.names.get("id")):
            equal_rows[content := _digest(row, amount)] += 1
            key = f"row-{content}-{equal_rows[content]}"
        if (earlier := lines.setdefault((row.names.get("tenant"), key), row.line)) != row.line:
            raise ConfigError(
                f"line {row.line} repeats the id {key!r} of line {earlier}; give each row its own,"
                " or ignore that column with --column id="
            )
        payers = {name: row.names.get(name) for name in _PAYERS}
        yield OutsideSpend(f"{source}:{key}" if source else key, str(amount), row.at, **payers)


def _digest(row: "SheetRow", amount: Money) -> str:
    """Of values, not their spelling, so that a file saved again in another notation is the same."""
    at = row.at.astimezone(UTC) if row.at.tzinfo else row.at
    return hashlib.sha256(
        json.dumps([at.isoformat(), amount, row.names], sort_keys=True).encode()
    ).hexdigest()[:24]


@app.command()
def compare(
    context: typer.Context,
    file: File,
    provider: options.Provider = None,
    tenant: options.Tenant = None,
    tolerance: Annotated[
        str, typer.Option(metavar="AMOUNT", help="A difference that is only rounding.")
    ] = "0.01",
    utc: Annotated[bool, typer.Option("--utc", help="The file's days turn in UTC.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Also show the lines that match.")] = False,
    columns: Columns = None,
    date_order: Order = None,
    decimal: Mark = None,
    currency: Currency = None,
    encoding: Encoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Check the ledger against a bill, by day and model.

    It exits with 1 if they differ by more than unconfirmed operations can explain.
    """
    from budgetguard.reports.comparison import compare

    ledger, sheet = open_ledger(context), _read(file, columns, date_order, decimal, currency, encoding)
    with working("Comparing"):
        found = compare(
            ledger, sheet, tolerance=parse_decimal(tolerance)[0], provider=provider, tenant=tenant, utc=utc
        )
    if found.lacks_pruned:
        warn(LACKS_PRUNED)
    if as_json:
        print_json({"differences": found.differences, **vars(found)})
        raise typer.Exit(bool(found.differences))
    rows = [
        (
            *(pair.day, pair.model),
            *(money(n, pair.currency) for n in (pair.theirs, pair.spent, pair.difference, pair.unconfirmed)),
            plain(pair.verdict, "red" * (pair.verdict == "differs")),
        )
        for pair in found.pairs
        if everything or pair.verdict != "matches"
    ]
    if rows:
        print_table(("Day", "Model", ">File", ">Ledger", ">Difference", ">Unconfirmed", ""), rows)
    theirs = totals((pair.theirs, pair.currency) for pair in found.pairs)
    ours = totals((pair.spent, pair.currency) for pair in found.pairs)
    say(
        f"From {found.since} to {found.until} the file has {theirs} and the ledger {ours}."
        f" Lines that differ: {found.differences:,} of {len(found.pairs):,}."
    )
    raise typer.Exit(bool(found.differences))


def _read(
    file: Path,
    columns: list[str] | None,
    order: DateOrder | None,
    mark: DecimalMark | None,
    currency: str | None,
    encoding: str,
) -> "Sheet":
    from budgetguard.reports.spreadsheet import Layout, read_sheet

    if wrong := next((column for column in columns or () if "=" not in column), None):
        raise ConfigError(f"--column {wrong}: write the field and its heading, as in amount=Cost")
    pairs = (column.split("=", 1) for column in columns or ())
    headings = {name.strip().lower().replace("-", "_"): heading for name, heading in pairs}
    sheet = read_sheet(file, Layout(headings, order, mark, currency, encoding))
    if sheet.ignored_columns:
        warn(f"columns not used: {', '.join(sheet.ignored_columns):.300}")
    if sheet.total_lines:
        warn(f"left out as totals: line {', '.join(map(str, sheet.total_lines)):.300}")
    return sheet
