"""Values as people read them, the same in a terminal, a page and a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from typing import Protocol, TextIO

from budgetguard.money import EXACT, USD

# Escapes, line breaks and the marks that reorder text: all that lets a name act on its surroundings.
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]")


class Scoped(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def tenant(self) -> str | None: ...


def label(scope: Scoped) -> str:
    name = f"{scope.tenant} / {scope.name}" if scope.tenant else scope.name
    return f"{scope.kind.replace('_', ' ')} {name}".rstrip()


def visible(value: object) -> str:
    """Anyone's text, with its control characters spelled out."""
    text = "" if value is None else str(value)
    return _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text)


def money(amount: Decimal | None, currency: str) -> str:
    """Rounded to cents, or to two significant digits where that is finer."""
    if amount is None:
        return "no cap"
    size = abs(amount)
    places = max(2, 1 - size.adjusted()) if size else 2
    rounded = size.quantize(Decimal(10) ** -places, ROUND_HALF_UP, EXACT)
    whole, _, fraction = f"{rounded:,f}".partition(".")
    sign, number = "-" * (amount < 0), f"{whole}.{fraction.rstrip('0'):0<2}"
    return f"{sign}${number}" if currency == USD else f"{sign}{number} {currency}"


def sums(amounts: Iterable[tuple[Decimal, str]]) -> dict[str, Decimal]:
    """One for each currency."""
    found: dict[str, Decimal] = {}
    for amount, currency in amounts:
        found[currency] = found.get(currency, 0) + amount
    return {currency: found[currency].normalize(EXACT) for currency in sorted(found)}


def totals(amounts: Iterable[tuple[Decimal, str]]) -> str:
    return " and ".join(money(amount, currency) for currency, amount in sums(amounts).items())


def moment(value: datetime | None) -> str:
    return f"{value:%Y-%m-%d %H:%M}" if value else ""


def span(length: timedelta) -> str:
    seconds = max(int(length.total_seconds()), 0)
    units = (("d", 86400), ("h", 3600), ("min", 60))
    return next((f"{seconds // size} {unit}" for unit, size in units if seconds >= size), f"{seconds} s")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Amounts are exact. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, str) and not (
        value[:1].isalnum() and value.isprintable()
    ):  # the usual case is quick
        text = visible(value)
        return f"'{text}" if _FORMULA.match(text) else text
    return f"{value:f}" if isinstance(value, Decimal) else value


def unescaped(cell: str) -> str:
    """Without the apostrophe that `write_csv` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
