"""What a request would hold, and why, without sending it."""

import time
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec

from budgetguard.config import Config
from budgetguard.endpoints import classify
from budgetguard.endpoints.base import Site
from budgetguard.endpoints.bodies import parse_body
from budgetguard.endpoints.counting import count_locally
from budgetguard.endpoints.prompted import Prompted
from budgetguard.money import NANO, Money, to_decimal
from budgetguard.pricing import Prices, vendor_at


@dataclass(frozen=True)
class Quote:
    hold: Decimal
    """Dollars held if that fits."""
    counted_hold: Decimal
    """Dollars held when money is tight, as far as this machine can count the input."""
    basis: str
    """"bound", or "ceiling" where a part of the hold rests on one."""
    input_tokens: int | None
    output_tokens: int | None
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(
            (f"Holds ${self.hold:f} ({self.basis}):", *(f"  {reason}" for reason in self.reasons))
        )


def quote(config: Config, prices: Prices, route: str, request: dict[str, Any], base_url: str | None) -> Quote:
    found = classify("POST", route.removeprefix("/").removeprefix("v1/"))
    if found.endpoint is None:
        return Quote(Decimal(0), Decimal(0), "bound", None, None, ("the route is free",))
    vendor = vendor_at(f"{base_url or ''}/", "anthropic" if found.name.startswith("messages") else "openai")
    raw = msgspec.json.encode(request)
    endpoint = found.endpoint(Site(config, prices, vendor, found.name), parse_body(raw), raw)
    endpoint.prepare(None)

    def hold() -> Decimal:
        ask = endpoint.ask(endpoint.passes(), may_lower=False)
        return to_decimal(ask.amount(ask.units))

    reasons = []
    for one in endpoint.passes():
        items = one.items()
        if one.capped:
            items.append(("output", one.capped * (endpoint.cap or 0), one.dearest(one.output_units)))
        terms = ", ".join((one.model.name, f"tier {' or '.join(one.tiers)}", *["regional"] * one.regional))
        reasons += [
            f"{Money(-(-count * rate // NANO))} for {count:,} {unit} ({terms})" for unit, count, rate in items
        ]
    reasons += [f"{Money(nanos)} as the ceiling for {name}" for name, nanos in endpoint.ceilings.items()]
    reasons += [f"{Money(endpoint.fixed_hold)} for the requests in the batch"] * bool(endpoint.fixed_hold)
    reasons += [f"the output cap comes from {endpoint.cap_source}"] * bool(endpoint.cap_source)
    quick, tokens = hold(), None
    if isinstance(endpoint, Prompted):
        tokens, endpoint.counted = endpoint.quick_bound, count_locally(endpoint, time.monotonic() + 10)
        if endpoint.inputs.is_hidden or endpoint.inputs.pdfs:
            reasons.append("the request does not show all its input, so the context window bounds that")
    return Quote(
        quick, hold(), "ceiling" if endpoint.ceilings else "bound", tokens, endpoint.cap, tuple(reasons)
    )
