"""Quantities to money: the dearest that a request can cost, and what an answer did cost."""

import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from budgetguard.config import Config, ModelSettings, model_family
from budgetguard.errors import Unbounded
from budgetguard.money import NANO
from budgetguard.pricing import table
from budgetguard.pricing.model import INPUT_UNITS, STANDARD, Model

__all__ = ["STANDARD", "Cost", "Model", "Part", "Pass", "Prices", "Usage", "Vendor", "vendor_at"]

_PROMPT_UNITS = frozenset((*INPUT_UNITS, "input_audio"))


class Vendor(NamedTuple):
    name: str
    regional: bool = False  # the address is a regional one, which costs more


@lru_cache(maxsize=256)
def vendor_at(url: str, default: str) -> Vendor:
    """Who bills for an address. A host that we do not know is priced as the client's own vendor."""
    if re.match(r"https://\w+\.api\.openai\.com[:/]", url):
        return Vendor("openai", regional=True)
    name = table.vendor_of(url) or default
    return Vendor(name, regional=name == "google" and bool(re.search(r"/locations/(?!global/)", url)))


@dataclass(slots=True)
class Pass:
    """The most that one run of a model can use."""

    model: Model
    input: int = 0
    capped: int = 0  # how many answers it writes, each up to the request's output cap
    output: int = 0  # output tokens that the cap does not govern
    extra: dict[str, int] = field(default_factory=dict)
    tiers: tuple[str, ...] = (STANDARD,)
    regional: bool = False
    input_units: tuple[str, ...] = ("input", "cache_write")
    output_units: tuple[str, ...] = ("output",)
    prompt: int | None = None  # the size of the largest prompt, if `input` is the sum of several

    def dearest(self, units: tuple[str, ...]) -> int:
        """The highest rate that can apply to something that may be billed as any of `units`."""
        prompt = self.input + self.extra.get("input_audio", 0) if self.prompt is None else self.prompt
        return self.model.dearest(units, self.tiers, prompt, self.regional)

    def items(self) -> list[tuple[str, int, int]]:
        """(unit, count, rate) for all that does not depend on the output cap."""
        items = [(unit, count, self.dearest((unit,))) for unit, count in self.extra.items() if count]
        if self.input:
            items.append(("input", self.input, self.dearest(self.input_units)))
        if self.output:
            items.append(("output", self.output, self.dearest(self.output_units)))
        if self.model.charges_per_request:
            items.append(("request", 1, self.dearest(("request",))))
        return items


class Part(NamedTuple):
    """Units that one model used. They do not overlap: cached tokens are not in "input"."""

    counts: dict[str, int]
    model: str | None = None  # where the reply names one apart from the model that answered


@dataclass(slots=True)
class Usage:
    parts: list[Part]
    model: str | None = None
    tier: str = STANDARD
    regional: bool = False
    was_cut: bool = False  # by the output cap
    is_complete: bool = True  # false if the reply shows work that it gives no quantity for
    is_exact: bool = True  # false if the quantities are an upper estimate
    largest_prompt: int | None = None  # for parts that sum several requests
    billed: Decimal | None = None  # dollars, from a vendor that reports them


class Cost(NamedTuple):
    nanos: int
    assumed: bool
    details: dict[str, Any]


class Prices:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._find = lru_cache(maxsize=1024)(self._make_model)

    def model(self, vendor: str, name: str) -> Model:
        """A model that has a price. An unknown one is refused, never priced at zero."""
        model = self._find(vendor, name)
        if not model.is_priced:
            raise model.no_price()
        return model

    def ceiling(self, name: str, *, is_tool: bool) -> int:
        """What the user lets something that has no bound cost."""
        ceilings = self._config.ceilings
        amount = ceilings.get(name, ceilings.get("*") if is_tool else None)
        if amount is None or amount.currency != "USD":
            key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name)
            raise Unbounded(
                f"The cost of {'the tool ' * is_tool}{name} has no bound",
                remedy=f'allow it with the most that one request may spend on it: [ceilings] {key} = "$1.00"',
            )
        return amount.nanos

    def cost(self, vendor: Vendor, requested: str, usage: Usage, hold: int) -> Cost:
        """The price of the model and tier that answered. What has no price costs the hold, as assumed."""
        asked, total, items = self._find(vendor.name, requested), 0, []
        is_priced, is_exact = usage.is_complete, usage.is_exact
        for counts, named in usage.parts:
            model = self._find(vendor.name, named or usage.model or requested)
            if not model.is_priced or (asked.is_configured and not named and not model.is_configured):
                is_priced &= model.is_priced or not named
                model = asked
            prompt = sum(count for unit, count in counts.items() if unit in _PROMPT_UNITS)
            rates = model.rates(
                usage.tier, min(prompt, usage.largest_prompt or prompt), vendor.regional or usage.regional
            )
            is_exact &= model.knows_price_of(usage.tier)
            total += rates.get("request", 0)
            for unit, count in counts.items():
                if count:
                    is_priced &= unit in rates
                    total += count * rates.get(unit, 0)
                    items.append((model.name, unit, count, rates.get(unit, 0) / NANO))
        nanos = -(-total // NANO)
        if usage.billed is not None and not asked.is_configured:
            nanos, is_priced, is_exact = int(usage.billed * NANO), True, True
        details = {"tier": usage.tier, "items": items if len(items) <= 50 else _summed(items)}
        return Cost(nanos if is_priced else max(nanos, hold), not (is_priced and is_exact), details)

    def _make_model(self, vendor: str, name: str) -> Model:
        prices, nothing = self._config.prices, ModelSettings.model_construct()
        settings = prices.get(name.lower()) or prices.get(model_family(name)) or nothing
        if target := prices.get((settings.same_as or "").lower()):  # an alias of a model with own settings
            own = {key: getattr(settings, key) for key in settings.model_fields_set - {"same_as"}}
            inherited = {key: getattr(target, key) for key in target.model_fields_set}
            merged: dict[str, Any] = {"same_as": settings.same_as} | inherited | own
            settings = ModelSettings.model_construct(**merged)
        provider = self._config.providers.get(vendor)
        discount = settings.discount if settings.discount is not None else provider and provider.discount
        return Model(name, vendor, settings, discount or Decimal(0))


def _summed(items: list[tuple[str, str, int, float]]) -> list[tuple[str, str, int, float]]:
    counts: dict[tuple[str, str, float], int] = {}
    for model, unit, count, rate in items:
        counts[model, unit, rate] = counts.get((model, unit, rate), 0) + count
    return [(model, unit, count, rate) for (model, unit, rate), count in counts.items()]
