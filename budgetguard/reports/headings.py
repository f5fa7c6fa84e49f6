"""Which field a spreadsheet's heading names, and in which currency."""

import re
import unicodedata
from collections.abc import Mapping

import iso4217

from budgetguard.money import currency_name

NAMES = ("id", "tenant", "user", "cost_center", "model", "provider", "description")
HEADINGS = {
    "date": ("date", "day", "usage_date", "timestamp", "start_time_iso"),
    "amount": ("amount", "cost", "spend", "spent", "total", "total_cost", "amount_value"),
    "currency": ("currency", "amount_currency"),
    **{name: (name,) for name in NAMES},
    "cost_center": ("cost_center", "cost_centre"),
    "description": ("description", "memo", "note"),
}
_LAST_WORD = re.compile(
    r"(.+?)(?:[ _]*+[(\[] *+(?:in )?(.+?) *+[)\]]|([ _,])+(?:in[ _])?([^\s_]+))", re.IGNORECASE
)
_US_DOLLAR = re.compile(r"(USD?)? ?\$ ?(USD?)?")


def places_of(header: list[str], columns: Mapping[str, str]) -> dict[str, list[int]]:
    """The columns that could hold each field. A heading that `columns` names is no other field's."""
    chosen = {_spelling(heading): name for name, heading in columns.items() if heading}
    usual = {h: name for name, headings in HEADINGS.items() if name not in columns for h in headings}
    if {"reserved_at", "day"} <= set(header) and "day" in usual:  # our own export, whose day says less
        usual["reserved_at"] = usual.pop("day")
    places: dict[str, list[int]] = {}
    for place, heading in enumerate(header):
        name = chosen.get(_spelling(heading)) or usual.get(_spelling(heading))
        if name is None and usual.get(_spelling(split_unit(heading)[0])) == "amount":
            name = "amount"
        if name:
            places.setdefault(name, []).append(place)
    return places


def split_unit(heading: str) -> tuple[str, str | None]:
    """Headings such as "Cost (eur)" and "cost_chf" name their currency; "Amount (NET)" does not."""
    if not (parts := _LAST_WORD.fullmatch(heading[:200])):
        return heading, None
    field, bracketed, separator, last = parts.groups()
    word = "$" if _US_DOLLAR.fullmatch(bracketed or last) else bracketed or last
    unit = currency_name(word)
    # Many codes are also words, as in "Spend Bob".
    is_marked = bracketed or separator == "_" or word.isupper() or unit in ("USD", "EUR", "GBP")
    is_code = is_marked and unit in iso4217.raw_table and unit != "ALL"
    is_symbol = len(word) <= 3 and "Sc" in map(unicodedata.category, word)
    return (field, word) if is_code or is_symbol or (bracketed and unit == "credits") else (heading, None)


def doubtful_unit(heading: str) -> str | None:
    """What may be a currency though it is no ISO code of one: RMB, but also NET."""
    found = re.search(r"[(\[] *([A-Z]{3}) *[)\]]$", heading)
    return found[1] if found and split_unit(heading)[1] is None else None


def _spelling(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())
