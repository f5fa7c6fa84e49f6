"""Reading spend from a CSV file, as spreadsheets and billing pages save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from decimal import Decimal
from pathlib import Path

from budgetguard.errors import ConfigError
from budgetguard.ledger.scopes import checked_name
from budgetguard.money import USD, currency_name
from budgetguard.reports import notation
from budgetguard.reports.display import unescaped
from budgetguard.reports.headings import HEADINGS, NAMES, doubtful_unit, places_of, split_unit
from budgetguard.reports.notation import Cell, DateOrder, DecimalMark

MOST_BYTES = 20_000_000
MOST_ROWS = 20_000  # an import is one transaction, and calls wait for it

_HEADER_WITHIN = 30  # rows
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum):?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """What the reader of a file says about it, where the file itself leaves doubt."""

    columns: Mapping[str, str] = field(default_factory=dict)
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    currency: str | None = None
    encoding: str = "utf-8"


@dataclass(frozen=True)
class SheetRow:
    line: int
    at: datetime
    """Without a zone unless the file gives one."""
    amount: Decimal
    currency: str
    names: dict[str, str]

    def day(self, zone: tzinfo) -> date:
        return (self.at.astimezone(zone) if self.at.tzinfo else self.at).date()


@dataclass(frozen=True)
class Sheet:
    rows: list[SheetRow]
    columns: tuple[str, ...]
    ignored_columns: tuple[str, ...]
    total_lines: tuple[int, ...]
    """Lines that only add up the others, and were left out."""


def read_sheet(path: Path, layout: Layout) -> Sheet:
    if wrong := layout.columns.keys() - HEADINGS.keys():
        raise ConfigError(f"--column: {wrong.pop()!r} is not one of {', '.join(HEADINGS)}")
    try:
        return _parse(_text_of(path, layout.encoding), layout)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _text_of(path: Path, encoding: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise ConfigError(f"the file is above {MOST_BYTES // 10**6} MB; split it")
        # Else a file saved again on another system could name a second, look-alike tenant.
        return unicodedata.normalize("NFC", content.decode(encoding).removeprefix("\ufeff"))
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from None
    except LookupError:
        raise ConfigError(f"{encoding!r} is not an encoding") from None
    except UnicodeError:
        raise ConfigError(
            f"the file is not {encoding.upper()} text; save it as CSV UTF-8,"
            " or pass --encoding (such as cp1252 or utf-16)"
        ) from None


def _parse(text: str, layout: Layout) -> Sheet:
    header, rest = _find_header(text, layout)
    places = places_of(header, layout.columns)
    if twice := next((name for name, found in places.items() if len(found) > 1), None):
        choices = " and ".join(repr(header[place]) for place in places[twice])
        raise ConfigError(f"both {choices} could be the {twice}; choose with --column {twice}=HEADING")
    if missing := next(
        (name for name in layout.columns if name not in places and layout.columns[name]), None
    ):
        raise ConfigError(f"there is no column {layout.columns[missing]!r}; it has {', '.join(header):.200}")

    heading = header[places["amount"][0]]
    if (doubt := doubtful_unit(heading)) and not (layout.currency or "currency" in places):
        raise ConfigError(f"the {doubt} in {heading!r} may or may not be a currency; pass --currency CODE")

    body, totals = _body(header, rest, places["date"][0])
    found = {n: {name: cells[place] for name, [place] in places.items()} for n, cells in body.items()}
    cells = [Cell(n, row["amount"]) for n, row in found.items()]
    amounts = dict(zip(found, notation.read_amounts(cells, layout.decimal), strict=True))
    for line in _sums(body, places, {n: amount for n, (amount, _) in amounts.items()}):
        totals.append(line)
        del found[line], amounts[line]
    dates = notation.read_dates([Cell(n, row["date"]) for n, row in found.items()], layout.date_order)
    units = layout.currency, split_unit(heading)[1]
    rows = [
        SheetRow(line, at, amount, _currency(line, unit, row.get("currency"), *units), _names(line, row))
        for (line, row), at, (amount, unit) in zip(found.items(), dates, amounts.values(), strict=True)
    ]
    used = {place for [place] in places.values()}
    ignored = tuple(heading for place, heading in enumerate(header) if heading and place not in used)
    return Sheet(rows, tuple(places), ignored, tuple(sorted(totals)))


def _body(
    header: list[str], rows: Iterator[tuple[int, list[str]]], date_place: int
) -> tuple[dict[int, list[str]], list[int]]:
    """The rows of spend by line, each as wide as the header, and the lines that are totals."""
    body, totals = {}, []
    for line, cells in rows:
        cells += [""] * (len(header) - len(cells))
        if not re.search(r"\d", cells[date_place]) and any(map(_TOTAL.fullmatch, cells)) and cells != header:
            totals.append(line)
        elif cells != header:
            body[line] = cells
        if len(body) > MOST_ROWS:
            raise ConfigError(f"the file has more than {MOST_ROWS:,} rows; split it")
    if not body:
        raise ConfigError("there are no rows under the header")
    # An unquoted 1,234.50 shifts its row. Only empty cells that every row ends with are harmless.
    named, usual = (
        max(place for place, heading in enumerate(header) if heading) + 1,
        min(map(len, body.values())),
    )
    if line_too_long := next(
        (n for n, cells in body.items() if any(cells[named:]) or len(cells) > usual), None
    ):
        raise ConfigError(
            f"line {line_too_long} has more cells than the header; quote cells that hold a separator"
        )
    return body, totals


def _sums(body: dict[int, list[str]], places: dict[str, list[int]], amounts: dict[int, Decimal]) -> list[int]:
    """Totals that have a date or no label. All must add up, and one must end the file.

    Else they are rows like any other, for a tenant may really be called Total.
    """
    figures = places["amount"] + places.get("currency", [])
    lines, everything, group = [], Decimal(0), list[Decimal]()
    for line, cells in body.items():
        words = [cell for place, cell in enumerate(cells) if cell and place not in figures]
        is_subtotal = all(word.lower().endswith(" total") for word in words)  # as Excel writes them
        if not (is_subtotal or any(map(_TOTAL.fullmatch, words))):
            everything += amounts[line]
            group.append(amounts[line])
        elif amounts[line] == (sum(group) if group else None) or 0 != amounts[line] == everything:
            lines.append(line)
            group.clear()
        else:
            return []
    return [] if group else lines


def _find_header(text: str, layout: Layout) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header is the first row that names a date and an amount, which also settles the separator."""
    for separator in ",;\t|":
        lines = _rows(text, separator)
        try:
            for _, (_, cells) in zip(range(_HEADER_WITHIN), lines, strict=False):
                if {"date", "amount"} <= places_of(cells, layout.columns).keys():
                    return cells, lines
        except ConfigError:  # quotes that make no sense with this separator
            continue
    start = text.lstrip()[:80].partition("\n")[0].strip()
    raise ConfigError(
        f"no header names both a date and an amount column (the file starts {start!r});"
        " name them with --column date=HEADING --column amount=HEADING"
    )


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"line {line} is not valid CSV ({error}); check its quotes") from None


def _currency(line: int, *mentions: str | None) -> str:
    named = sorted({currency_name(mention) for mention in mentions if mention})
    if len(named) > 1:
        raise ConfigError(f"line {line} is in both {' and '.join(named)}; nothing is converted, so keep one")
    if named and not re.fullmatch("[A-Za-z_]{3,20}", named[0]):
        raise ConfigError(f"line {line}: {named[0]!r:.40} is not a currency; write a code such as USD")
    return named[0] if named else USD


def _names(line: int, row: dict[str, str]) -> dict[str, str]:
    return {
        name: row[name]
        if name == "description"
        else checked_name(f"line {line}: the {name}", unescaped(row[name]))
        for name in NAMES
        if row.get(name)
    }
