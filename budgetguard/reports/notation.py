"""Dates and amounts as spreadsheets write them.

A column has one notation. Each candidate is tried on the whole column, and if those that fit disagree
about any cell, the reader is asked. So 03/04/2026 is never guessed, but 25/04/2026 below it settles it.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Literal, NamedTuple, TypeVar, get_args

from budgetguard.errors import ConfigError
from budgetguard.money import LARGEST_AMOUNT

T = TypeVar("T")
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]

_LONGEST_CELL = 64
_ANY_ORDER = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_IN_ORDER = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%d %b %y"),
    "ymd": ("%y %m %d",),
}
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")
_UNIT = r"[$€£]|[A-Z]{3}|usd|eur|gbp|credits?"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+(]?) ?(?P<before>{_UNIT})? ?(?P<inner>[-(]?)(?P<number>[\d.,' ]*\d(?:[eE][-+]?\d\d?)?)"
    rf" ?(?P<after>{_UNIT})?(?P<close>\)?)",
    re.ASCII,
)


class Cell(NamedTuple):
    line: int
    text: str


def read_dates(cells: Sequence[Cell], order: DateOrder | None) -> list[datetime]:
    orders = (order,) if order else get_args(DateOrder)
    return _read_column(cells, _date, orders, "a date, such as 2026-03-31", "--date-order", _show_date)


def read_amounts(cells: Sequence[Cell], mark: DecimalMark | None) -> list[tuple[Decimal, str | None]]:
    """Each with the currency that its cell names, if any."""
    marks = (mark,) if mark else get_args(DecimalMark)
    what = f"an amount up to {LARGEST_AMOUNT:,}, such as 12.50"
    return _read_column(cells, _amount, marks, what, "--decimal", lambda amount: f"{amount[0]:f}")


def _read_column(
    cells: Sequence[Cell],
    parse: Callable[[str, str], T | None],
    notations: Sequence[str],
    what: str,
    option: str,
    show: Callable[[T], str],
) -> list[T]:
    parse = functools.cache(parse)
    readings: dict[str, list[T]] = {notation: [] for notation in notations}
    decided_by = None
    for cell in cells:
        text = " ".join(cell.text.split()) if len(cell.text) <= _LONGEST_CELL else ""
        fits = {name: value for name in readings if (value := parse(text, name)) is not None}
        if not fits and decided_by and any(parse(text, name) is not None for name in notations):
            raise ConfigError(
                f"line {cell.line}: {cell.text!r} is written another way than {decided_by.text!r} on line"
                f" {decided_by.line}; use one notation throughout"
            )
        if not fits:
            told = f", with {option} {notations[0]}" if len(notations) == 1 else ""
            raise ConfigError(f"line {cell.line}: {cell.text!r:.70} is not {what}{told}")
        if len(fits) < len(readings):
            readings, decided_by = {name: readings[name] for name in fits}, cell
        for name, value in fits.items():
            readings[name].append(value)
    for cell, *values in zip(cells, *readings.values(), strict=True):
        if len(set(values)) > 1:
            choices = (
                f"{show(value)} ({option} {name})" for name, value in zip(readings, values, strict=True)
            )
            raise ConfigError(f"line {cell.line}: {cell.text!r} could be {' or '.join(choices)}; pass one")
    return next(iter(readings.values()))


def _date(text: str, order: str) -> datetime | None:
    moment = None
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(re.sub(" ?UTC$", "Z", text))
    if moment is None and (parts := re.fullmatch(r"(.+?)(?:,? (\d\d?:\d\d.*))?", text)):
        day = _first_fit(re.sub(r"[-/., ]+", " ", parts[1]).strip(), (*_ANY_ORDER, *_IN_ORDER[order]))
        clock = _first_fit(parts[2] or "0:00", _TIMES)
        moment = day and clock and datetime.combine(day, clock.time())
    return moment if moment and 1971 <= moment.year < 3000 else None


def _first_fit(text: str, formats: Sequence[str]) -> datetime | None:
    for form in formats:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, form)  # noqa: DTZ007 (the caller knows the zone)
    return None


def _show_date(moment: datetime) -> str:
    return str(moment.date())


def _amount(text: str, mark: str) -> tuple[Decimal, str | None] | None:
    # Zero, in the accounting format. A dash with no currency may as well mean that the amount is missing.
    text = re.sub(rf"^(?:({_UNIT}) ?-|- ?({_UNIT}))$", r"\g<1>0\2", text)
    parts = _AMOUNT.fullmatch(text.replace("\u2212", "-").replace("\u2019", "'"))
    if not parts or (parts["before"] and parts["after"]):
        return None
    point, group = (".", ",") if mark == "point" else (",", ".")
    grouped = rf"[1-9]\d{{0,2}}([{group}' ])\d{{3}}(?:\1\d{{3}})*"
    signs = parts["sign"] + parts["inner"] + parts["close"]
    if signs not in ("", "+", "-", "()") or not re.fullmatch(
        rf"(?:{grouped}|\d*)(?:[{point}]\d+)?(?:(?<=\d)[eE].*)?", parts["number"]
    ):
        return None
    number = Decimal(re.sub(f"[{group}' ]", "", parts["number"]).replace(",", "."))
    if number > LARGEST_AMOUNT:
        return None
    return number.copy_negate() if signs in ("-", "()") else number, parts["before"] or parts["after"]
