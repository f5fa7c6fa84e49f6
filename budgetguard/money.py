"""Amounts as people write them, and as integers of nano-units."""

import re
from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple

from budgetguard.errors import ConfigError

Amount = str | Decimal | int | float

USD = "USD"
NANO = 10**9
LARGEST_AMOUNT = 10**9  # nine of these fit a 64-bit column of nano-units

EXACT = Context(prec=60, rounding=ROUND_CEILING)  # the app's own decimal context must not round money
_SYMBOLS = {"$": USD, "€": "EUR", "£": "GBP"}
_ALIASES = {"dollar": USD, "dollars": USD, "euro": "EUR", "euros": "EUR", "credit": "credits"}
_UNIT = r"[$€£]|[a-z][a-z_]{2,19}"
_WRITTEN = re.compile(
    rf"(?P<before>{_UNIT})?\s*"
    r"(?P<number>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?(?:e[-+]?\d{1,2})?|\.\d+)"
    rf"\s*(?P<after>{_UNIT})?",
    re.IGNORECASE | re.ASCII,
)


class Money(NamedTuple):
    nanos: int
    currency: str = USD

    def __str__(self) -> str:
        whole, fraction = divmod(abs(self.nanos), NANO)
        sign, digits = "-" * (self.nanos < 0), f"{fraction:09d}".rstrip("0")
        if self.currency == USD:
            return f"{sign}${whole:,}.{digits:0<2}"
        return f"{sign}{whole:,}{'.' * bool(digits)}{digits} {self.currency}"


def parse_money(amount: object) -> Money:
    """Read an amount. A fraction of a nano-unit rounds up."""
    if isinstance(amount, Money):
        return amount
    number, currency = parse_decimal(amount)
    return Money(int(EXACT.to_integral_value(EXACT.multiply(number, NANO))), currency)


def parse_decimal(amount: object) -> tuple[Decimal, str]:
    number, currency = None, USD
    if isinstance(amount, Decimal | int | float) and not isinstance(amount, bool):
        number = Decimal(str(amount))
    elif isinstance(amount, str) and (written := _WRITTEN.fullmatch(" ".join(amount.split()))):
        units = {currency_name(unit) for unit in written.group("before", "after") if unit}
        if len(units) < 2:
            number, currency = Decimal(written["number"].replace(",", "")), next(iter(units), USD)
    if number is None or not number.is_finite() or number < 0:
        raise ConfigError(
            f'{amount!r:.80} is not an amount; write zero or more, as in "$2", "2.50 EUR" or "100 credits"'
        )
    if number > LARGEST_AMOUNT:
        raise ConfigError(f"{amount!r:.80} is above the largest amount, {LARGEST_AMOUNT:,}")
    return number, currency


def currency_name(unit: str) -> str:
    """Three letters are an ISO code; a longer word is the app's own unit."""
    unit = unit.strip().lower()
    return _SYMBOLS.get(unit) or _ALIASES.get(unit) or (unit.upper() if len(unit) == 3 else unit)


def to_decimal(nanos: int) -> Decimal:
    whole, fraction = divmod(abs(nanos), NANO)
    return Decimal(f"{'-' * (nanos < 0)}{whole}.{fraction:09d}".rstrip("0"))
