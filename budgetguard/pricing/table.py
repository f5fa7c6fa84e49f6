"""Look-ups in genai-prices and in our own small table, put into our units."""

import fnmatch
import re
import tomllib
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from genai_prices import types

from budgetguard.pricing.snapshot import current_snapshot

_OUR_UNITS = {
    "input_mtok": ("input", 1),
    "output_mtok": ("output", 1),
    "cache_read_mtok": ("cache_read", 1),
    "cache_write_mtok": ("cache_write", 1),
    "cache_write_5m_mtok": ("cache_write", 1),
    "cache_write_1h_mtok": ("cache_write_1h", 1),
    "input_audio_mtok": ("input_audio", 1),
    "output_audio_mtok": ("output_audio", 1),
    "input_image_mtok": ("input_image", 1),
    "output_image_mtok": ("output_image", 1),
    "output_reasoning_mtok": ("output", 1),
    "input_mchars": ("characters", 1),
    "audio_hours": ("audio_minute", 60),
    "input_audio_hours": ("audio_minute", 60),
    "web_searches_kcount": ("web_search", 1000),
    "storage_searches_kcount": ("file_search", 1000),
    "requests_kcount": ("request", 1000),
}
_VERSION_ONLY = re.compile(r"(?:[-@:]?(?:latest|preview|v\d++)|[-@]?\d\d++|(?:-1)?:\d)*+")


def vendor_of(url: str) -> str | None:
    return next((p.id for p in current_snapshot().providers if re.match(p.api_pattern, url)), None)


def find_model(vendor: str, name: str) -> tuple[types.ModelInfo, str] | None:
    """The table's entry for a name, and the vendor whose model it is."""
    providers = current_snapshot().providers
    provider = next((p for p in providers if p.id == vendor), None)
    entry = provider.find_model(name, all_providers=providers) if provider else None
    if entry is None or not (name == entry.id or name.startswith("ft:") or _names_exactly(entry.match, name)):
        return None
    maker = next(p.id for p in providers if any(model is entry for model in p.models))
    return entry, maker


def _names_exactly(clause: Any, name: str) -> bool:
    """The table matches by prefix, which would give a new model the price of an older namesake."""
    if isinstance(clause, types.ClauseOr):
        return any(_names_exactly(part, name) for part in clause.or_)
    if isinstance(clause, types.ClauseStartsWith | types.ClauseContains):
        [literal] = vars(clause).values()
        return clause.is_match(name) and bool(_VERSION_ONLY.fullmatch(name.partition(literal.lower())[2]))
    if isinstance(clause, types.ClauseEquals):  # the table itself also reads compact dates
        return clause.equals.lower().replace("-", "") == name.replace("-", "")
    return bool(clause.is_match(name))


def rates_of(entry: types.ModelInfo, tier: str, prompt_tokens: int, moment: float) -> dict[str, Decimal]:
    context = {"processing": "batch"} if tier == "batch" else {"service_tier": tier, "speed": tier}
    rates = dict.fromkeys(("input", "output"), Decimal(0)) if entry.id.endswith(":free") else {}
    for key, price in vars(entry.get_prices(datetime.fromtimestamp(moment, UTC), context)).items():
        if key in _OUR_UNITS and price is not None:
            unit, per = _OUR_UNITS[key]
            rate = types.calc_unit_price(price, 1, prompt_tokens, per)
            rates[unit] = max(rate, rates.get(unit, rate))
    return rates


def tiers_of(entry: types.ModelInfo) -> set[str]:
    return {tier for variant in entry.price_variants or () for tier in variant.when.values()}


def thresholds_of(entry: types.ModelInfo) -> list[int]:
    """The prompt sizes above which a whole request is repriced."""
    prices = (price for sheet in _price_sheets(entry) for price in vars(sheet).values())
    return sorted({tier.start for price in prices for tier in getattr(price, "tiers", ())})


def _price_sheets(entry: types.ModelInfo) -> Iterator[types.ModelPrice]:
    yield from [dated.prices for dated in entry.prices] if isinstance(entry.prices, list) else [entry.prices]
    yield from (variant.prices for variant in entry.price_variants or ())


@lru_cache(maxsize=1024)
def facts_about(*names: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"rates": {}}
    for entry in _our_table():
        if any(fnmatch.filter(names, pattern) for pattern in entry["match"]):
            rates = {unit: Decimal(rate) for unit, rate in entry.get("rates", {}).items()}
            facts = {**facts, **entry, "rates": facts["rates"] | rates}
    return facts


@cache
def _our_table() -> list[dict[str, Any]]:
    return list(tomllib.loads(Path(__file__).with_name("models.toml").read_text("utf-8"))["models"])
