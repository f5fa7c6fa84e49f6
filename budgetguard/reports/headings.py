"""Which field a spreadsheet's heading names, and in which currency."""

import re
import unicodedata
from collections.abc import Mapping

import iso4217

from budgetguard.money import currency_name

NAMES = ("id", "tenant", "user", "cost_center", "model", "provider", "description")
HEADINGS = {
    "date": ("date", "day", "usage_date", "timestamp", "start_time_iso", "reserved_at"),
    "amount": ("amount", "cost", "spend", "spent", "total", "total_cost", "amount_value"),
    "currency": ("currency", "amount_currency"),
    **{name: (name,) for name in NAMES},
    "cost_center": ("cost_center", "cost_centre"),
    "description": ("description", "memo", "note"),
}
_LAST_WORD = re.compile(
    r"(.+?)(?:[ _]*[(\[] *(?:in )?(\S+?) *[)\]]|[ _,]+(?:in[ _])?([^\s_]+))", re.IGNORECASE
)


def places_of(header: list[str], columns: Mapping[str, str]) -> dict[str, list[int]]:
    """The columns that could hold each field. A heading that `columns` names is no other field's."""
    chosen = {_spelling(heading): name for name, heading in columns.items() if heading}
    usual = {h: name for name, headings in HEADINGS.items() if name not in columns for h in headings}
    if "reserved_at" in header:  # our own export, whose day says less
        usual.pop("day", None)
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
    if parts := _LAST_WORD.fullmatch(heading[:200]):
        word = (parts[2] or parts[3]).replace("US$", "$")
        is_code = currency_name(word) in iso4217.raw_table and word not in ("all", "All")
        has_symbol = "Sc" in map(unicodedata.category, word)
        if is_code or has_symbol or (parts[2] and currency_name(word) == "credits"):
            return parts[1], word
    return heading, None


def _spelling(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())
