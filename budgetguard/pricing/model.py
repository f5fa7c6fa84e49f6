"""One model: its limits, and its rate for each unit."""

import bisect
import decimal
import itertools
import json
import time
from decimal import Decimal
from functools import lru_cache

from budgetguard.config import ModelSettings, model_family
from budgetguard.errors import Unbounded
from budgetguard.money import EXACT, NANO
from budgetguard.pricing import table

Rates = dict[str, int]
"""Billionths of a nano-dollar for one of each unit."""

STANDARD = "default"
REGIONAL_PREMIUM = Decimal("1.1")

INPUT_UNITS = ("input", "cache_read", "cache_write", "cache_write_1h", "cache_write_12h", "input_image")
_OUTPUT_UNITS = ("output", "output_image")
_TOKEN_UNITS = (*INPUT_UNITS, *_OUTPUT_UNITS, "input_audio", "output_audio")
_QUOTED_PER = {**dict.fromkeys((*_TOKEN_UNITS, "characters"), 10**6), "audio_minute": 60}
_NEVER_DEARER = {STANDARD, "auto", "standard", "standard_only", "on_demand", "scale", "flex", "batch"}
_DEAREST_KNOWN_TIER = {"priority": Decimal("2.5"), "fast": Decimal(6)}  # as multiples of the standard rate
_PRICES_CHANGE_EVERY = 1800  # dated and time-of-day prices start on the half hour
_LARGEST_WINDOW = 2_000_000


class Model:
    def __init__(self, name: str, vendor: str, settings: ModelSettings, discount: Decimal) -> None:
        self.name, self.vendor = name, vendor
        self._settings, self._share_paid = settings, 1 - discount
        self.listed_as = listed_as = (settings.same_as or name).lower()
        self.family = model_family(listed_as)
        found = table.find_model(vendor, listed_as)
        self._entry = found[0] if found else None
        maker = found[1] if found else None
        facts = table.facts_about(listed_as, *([self._entry.id] if self._entry else []))
        is_known = self._entry is not None or "video_second" in facts["rates"]
        self._gap_rates = facts["rates"] if is_known else {}
        self.is_priced = is_known or bool(settings.rates)
        self.is_configured = bool(settings.rates or settings.same_as or settings.discount)
        self.is_openai = maker in ("openai", "openai-decisions") or (
            maker == "azure" and "max_output" in facts
        )
        self.has_regions = self._entry is not None and facts.get("regional", True)
        self.max_output: int | None = settings.max_output_tokens or facts.get("max_output")
        listed_window = facts.get("context_window") or (self._entry and self._entry.context_window)
        self.context_window: int = settings.context_window or listed_window or _LARGEST_WINDOW
        self.image_tokens: int = facts.get("image_tokens", 36_000)
        self.image_weight: int = facts.get("image_weight", 1)
        self.cap_field = settings.cap_field or ("max_completion_tokens" if self.is_openai else "max_tokens")
        self.thresholds = table.thresholds_of(self._entry) if self._entry else []
        self._tiers = {*settings.tiers, *(table.tiers_of(self._entry) if self._entry else ())}
        self._rates_at = lru_cache(maxsize=64)(self._work_out_rates)
        self._dearest_at = lru_cache(maxsize=64)(self._work_out_dearest)
        self.charges_per_request = "request" in self.rates()

        # Another vendor's chat template adds input that the request does not show.
        has_own_template = self.is_openai or (self._entry is not None and "claude" in self._entry.id)
        template = 0 if has_own_template else 1000 if self._entry else 256
        self.template_tokens = template if settings.template_tokens is None else settings.template_tokens

    def offers(self, tier: str) -> bool:
        return tier in self._tiers

    def knows_price_of(self, tier: str) -> bool:
        # A model that only the user has priced costs the same in every tier that they did not name.
        return tier in _NEVER_DEARER or tier in self._tiers or self._entry is None

    def rates(self, tier: str = STANDARD, prompt_tokens: int = 0, regional: bool = False) -> Rates:
        level = bisect.bisect_left(self.thresholds, prompt_tokens)
        return self._rates_at(tier, level, regional, time.time() // _PRICES_CHANGE_EVERY)

    def dearest(
        self, units: tuple[str, ...], tiers: tuple[str, ...], prompt_tokens: int, regional: bool
    ) -> int:
        level = bisect.bisect_left(self.thresholds, prompt_tokens)
        return self._dearest_at(units, tiers, level, regional, time.time() // _PRICES_CHANGE_EVERY)

    def _work_out_dearest(
        self, units: tuple[str, ...], tiers: tuple[str, ...], level: int, regional: bool, slot: float
    ) -> int:
        for tier in tiers:
            if not self.knows_price_of(tier):
                raise Unbounded(
                    f"The model {self.name!r} has no known price in the tier {tier!r}",
                    remedy=f"give its multiple of the standard rate under [prices.{json.dumps(self.name)}]:"
                    f" tiers = {{ {json.dumps(tier)} = 2 }}",
                )
        # The real prompt may be shorter than its bound, and the next price may start while the call runs.
        choices = itertools.product(tiers, range(level + 1), (regional,), (slot, slot + 1))
        sheets = [self._rates_at(*choice) for choice in choices]
        if missing := next((unit for unit in units if unit not in sheets[0]), None):
            raise self.no_price(missing)
        return max(sheet.get(unit, 0) for sheet in sheets for unit in units)

    def no_price(self, unit: str | None = None) -> Unbounded:
        section = f"[prices.{json.dumps(self.name)}]"
        if unit:
            return Unbounded(
                f"The model {self.name!r} has no price for {unit}",
                remedy=f'set {unit} = "$..." under {section}',
            )
        return Unbounded(
            f"No price is known for the model {self._settings.same_as or self.name!r} at {self.vendor}",
            remedy=f'check its name, or add {section} with input = "$..." and output = "$..." per million'
            ' tokens, or with same_as = "a known model"',
        )

    def _work_out_rates(self, tier: str, level: int, regional: bool, slot: float) -> Rates:
        with decimal.localcontext(EXACT):
            moment = slot * _PRICES_CHANGE_EVERY
            multiple = self._settings.tiers.get(tier)
            listed_tier = STANDARD if multiple else tier
            rates = self._listed(listed_tier, self.thresholds[level - 1] + 1 if level else 0, moment)
            if own := self._settings.rates:
                rates = _with_own_rates(rates, self._listed(STANDARD, 0, moment), own)
            if not self.knows_price_of(tier):
                multiple = _DEAREST_KNOWN_TIER.get(tier, max(_DEAREST_KNOWN_TIER.values()))
            on_tokens = (multiple or 1) * (REGIONAL_PREMIUM if regional and self._entry else 1)
            return {
                unit: int(
                    rate
                    * (on_tokens if unit in _TOKEN_UNITS else 1)
                    * self._share_paid
                    * NANO**2
                    / _QUOTED_PER.get(unit, 1)
                )
                for unit, rate in _filled(rates).items()
            }

    def _listed(self, tier: str, prompt_tokens: int, moment: float) -> dict[str, Decimal]:
        listed = table.rates_of(self._entry, tier, prompt_tokens, moment) if self._entry else {}
        return _filled(self._gap_rates | listed)


def _with_own_rates(
    listed: dict[str, Decimal], standard: dict[str, Decimal], own: dict[str, Decimal]
) -> dict[str, Decimal]:
    """The user's rates replace the standard ones; tiers and cache rates keep their proportion to those."""
    rates = dict(own)
    for unit, rate in listed.items():
        basis = (
            unit
            if unit in own
            else "input"
            if unit in INPUT_UNITS
            else "output"
            if unit in _OUTPUT_UNITS
            else unit
        )
        if basis not in own:
            rates[unit] = rate
        elif standard.get(basis):
            rates[unit] = rate * own[basis] / standard[basis]
    return rates


def _filled(rates: dict[str, Decimal]) -> dict[str, Decimal]:
    """A kind of token with no rate of its own costs what its plain kind does, never nothing."""
    defaults: dict[str, Decimal] = {}
    if "input" in rates:
        defaults |= dict.fromkeys(INPUT_UNITS, rates["input"])
        if rates.get("cache_write", 0) > rates["input"]:
            defaults |= {
                "cache_write_1h": rates["input"] * 2,
                "cache_write_12h": rates["input"] * Decimal("2.5"),
            }
    if "output" in rates:
        defaults["output_image"] = rates["output"]
    if "web_search" in rates:
        defaults["web_search_preview"] = rates["web_search"]
    return defaults | rates
