"""What a request is, and its output cap. This happens while the SDK builds it, before any signature."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote, urlsplit

import msgspec

from budgetguard.clients.uploads import BatchUpload
from budgetguard.endpoints import Route, classify
from budgetguard.endpoints.base import Endpoint, Site
from budgetguard.endpoints.bodies import parse_body
from budgetguard.pricing import Prices, Vendor, vendor_at
from budgetguard.spending import Spending
from budgetguard.tasks import Payer, current_payer


class Parts(Protocol):
    """What a client needs of its guard."""

    spending: Spending
    prices: Prices


class Binding(NamedTuple):
    parts: Callable[[], Parts]
    tenant: str | None = None
    user: str | None = None


class Address(NamedTuple):
    route: Route
    path: str  # below the API's root
    vendor: Vendor


class Plan(NamedTuple):
    """A capped request that is ready to be bounded."""

    endpoint: Endpoint
    payer: Payer
    provider: str
    content: bytes | None  # the body as it was when the plan was made


@lru_cache(maxsize=1024)
def address_of(method: str, url: str, base: bytes, sdk: str, default_vendor: str) -> Address:
    """Finds the route behind whatever prefix a gateway or Azure puts before it."""
    full_path = urlsplit(url).path
    prefixes = r"(openai/)?(v1/)?(deployments/[^/]+/)?" if sdk == "openai" else r"(anthropic/)?(v1/)?"
    root = re.sub(r"(?<=/openai/)deployments/[^/]+/$", "", base.decode())  # only some routes go below that
    path = re.sub(f"^{prefixes}", "", full_path.removeprefix(root).strip("/"))
    route = classify(method.upper(), path)
    if sdk == "openai" and (deployment := re.search(r"/deployments/([^/]+)/", full_path)):
        route = route._replace(model=unquote(deployment[1]))
    return Address(route, path, vendor_at(url, default_vendor))


def make_plan(binding: Binding, address: Address, parts: Mapping[str, Any]) -> Plan | BatchUpload | None:
    """`parts` are the arguments of httpx's `build_request`. None means that the request is free."""
    route, fields = address.route, parts.get("data") or {}
    if route.endpoint is None and fields.get("purpose") != "batch":
        return None
    guard, headers = binding.parts(), parts.get("headers")
    betas = (
        headers.get("anthropic-beta", "") if route.name == "messages" and isinstance(headers, Mapping) else ""
    )
    site = Site(guard.spending.config, guard.prices, address.vendor, route.name, route.model, betas)
    payer, content = current_payer(site.config, binding.tenant, binding.user), None
    node = payer.tightest("max_output_tokens")
    most_output = int(node.limits["max_output_tokens"]) if node else None
    if route.endpoint is None:
        return BatchUpload(site, fields, parts["files"], most_output)
    if not route.endpoint.reads_body:
        endpoint = route.endpoint(site, {})
    elif parts.get("files") or fields:
        endpoint = route.endpoint(site, dict(fields), files=parts["files"])
    else:
        content = _content_of(parts)
        endpoint = route.endpoint(site, parse_body(content), content)
    endpoint.prepare(most_output)
    return (
        None
        if endpoint.is_free
        else Plan(endpoint, payer, address.vendor.name, content and endpoint.content())
    )


def _content_of(parts: Mapping[str, Any]) -> Any:
    content = parts.get("content")
    if content is None:
        return msgspec.json.encode(parts.get("json") or {})
    return content.encode() if isinstance(content, str) else content
