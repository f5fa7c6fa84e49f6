"""What happens to each request of a guarded client: route, cap, bound, admit, send, settle.

`plan` runs while the SDK builds the request, before any signature. `send` runs once for each attempt.
"""

import contextlib
import contextvars
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote, urlsplit

import msgspec

from budgetguard.clients import failures
from budgetguard.clients.attempt import Attempt, Plan, admit
from budgetguard.clients.outcomes import Outcome, awaited_operation
from budgetguard.clients.sdks import Sdk
from budgetguard.clients.streams import relayed
from budgetguard.clients.uploads import BatchUpload
from budgetguard.clients.wire import Request, Response, Sending, Wire, with_body
from budgetguard.concurrency import finish
from budgetguard.endpoints import Route, classify
from budgetguard.endpoints.base import Site
from budgetguard.endpoints.bodies import parse_body
from budgetguard.endpoints.ceilings import Unmetered
from budgetguard.endpoints.streams import scanner_for
from budgetguard.errors import Refused
from budgetguard.pricing import Prices, vendor_at
from budgetguard.spending import Spending
from budgetguard.tasks import Payer, current_payer, current_task

_PLAN = "budgetguard"  # the key among a request's extensions
_last_payer: contextvars.ContextVar[Payer | None] = contextvars.ContextVar("budgetguard_payer", default=None)
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class Parts(Protocol):
    """What a client needs of its guard."""

    spending: Spending
    prices: Prices


class Binding(NamedTuple):
    parts: Callable[[], Parts]
    tenant: str | None = None
    user: str | None = None


class Exchange:
    def __init__(self, client: Any, sdk: Sdk, wire: Wire, binding: Binding) -> None:
        self.binding, self._client, self._sdk, self._wire = binding, client, sdk, wire
        self._vendor = sdk.vendor_of(client)

    def build_request(self, method: str, url: object, **parts: Any) -> Request:
        plan, route = None, self._route(method, url)[0]
        if route.endpoint or route.name == "files":
            with self._refusals():
                plan = self._plan(method, url, parts)
        if isinstance(plan, Plan):
            if self._sdk.bypasses_send(self._client):
                self.charge_ceiling("x509")
            if plan.content is not None:
                parts["content"], parts["json"] = plan.content, None
        request = self._wire.http.build_request(method, url, **parts)
        request.extensions[_PLAN] = plan
        return request

    async def send(self, request: Request, options: dict[str, Any]) -> Response:
        route, path = self._route(request.method, request.url)
        if self._wire.http.is_closed or (request.method == "GET" and not route.result_reader):
            return await self._wire.send(request, **options)
        # A 307 posts again, so each hop is an attempt of its own.
        follows = options.get("follow_redirects", self._wire.http.follow_redirects)
        options = options if request.method == "GET" else options | {"follow_redirects": False}
        for _ in range(self._wire.http.max_redirects + 1):
            response = await self._send_once(route, path, Sending(request, options), follows)
            if not (follows and response.next_request):
                break
            await self._wire.close(response)
            # httpx has already moved the credentials that may follow to the next request.
            request, options = response.next_request, options | {"auth": None}
            if request.method == "GET" or not request.url.path.rstrip("/").endswith(path):
                route, path = self._route(request.method, request.url)
                request.extensions.pop(_PLAN, None)
        return response

    def charge_ceiling(self, name: str) -> None:
        """For spending that never passes `send`. It is charged its ceiling at once."""
        parts = self.binding.parts()
        with self._refusals():
            site = Site(parts.spending.config, parts.prices, vendor_at("", self._vendor), name)
            plan = Plan(Unmetered(site, {}), self._payer(site), self._vendor, None)
            attempt = finish(admit(parts.spending, plan, Wire(None), None))
            finish(attempt.conclude("it has no usage"))

    def _route(self, method: str, url: object) -> tuple[Route, str]:
        return _route_of(
            method.upper(), str(url).partition("?")[0], self._client.base_url.raw_path, self._sdk.name
        )

    def _plan(self, method: str, url: object, parts: Mapping[str, Any]) -> Plan | BatchUpload | None:
        route, fields = self._route(method, url)[0], parts.get("data") or {}
        if route.endpoint is None and fields.get("purpose") != "batch":
            return None
        guard = self.binding.parts()
        vendor = vendor_at(str(url).partition("?")[0], self._vendor)
        betas = parts["headers"].get("anthropic-beta", "") if self._sdk.name == "anthropic" else ""
        site = Site(guard.spending.config, guard.prices, vendor, route.name, route.model, betas)
        if route.endpoint is None:
            return BatchUpload(site, fields, parts["files"], site.config.max_output_tokens)
        payer = self._payer(site)
        content = None
        if not route.endpoint.reads_body:
            endpoint = route.endpoint(site, {})
        elif parts.get("files") is not None or fields:
            endpoint = route.endpoint(site, dict(fields), files=parts["files"])
        else:
            content = _content_of(parts)
            endpoint = route.endpoint(site, parse_body(content), content)
        node = payer.tightest("max_output_tokens")
        endpoint.prepare(int(node.limits["max_output_tokens"]) if node else None)
        if endpoint.is_edited and content is not None:
            content, endpoint.is_edited = msgspec.json.encode(endpoint.body), False
        return None if endpoint.is_free else Plan(endpoint, payer, vendor.name, content)

    def _payer(self, site: Site) -> Payer:
        return current_payer(site.config, self.binding.tenant, self.binding.user)

    async def _send_once(self, route: Route, path: str, sending: Sending, follows: bool) -> Response:
        request, plan = sending.request, sending.request.extensions.get(_PLAN)
        if route.result_reader:
            return await self._fetch_result(route, path, sending)
        with self._refusals():
            if isinstance(plan, BatchUpload):
                return await plan.send(self.binding.parts().spending.ledger, self._wire, sending)
            is_unplanned = _PLAN not in request.extensions or _body_changed(plan, request)
            if route.endpoint and (is_unplanned or isinstance(plan, bytes)):
                content = _body(request) if is_unplanned else plan
                plan = self._plan(
                    request.method, request.url, {"headers": request.headers, "content": content}
                )
            if isinstance(plan, Plan):
                # A plan serves one attempt. Sending the request again starts from the caller's body.
                request.extensions[_PLAN] = plan.endpoint.raw or plan
                attempt = await self._admit(plan, sending)
                if plan.endpoint.is_edited or _body_changed(plan, request):
                    request = with_body(request, content=msgspec.json.encode(plan.endpoint.body))
                return await self._send_paid(attempt, plan, Sending(request, sending.options), follows)
        return await self._wire.send(request, **sending.options)

    async def _admit(self, plan: Plan, sending: Sending) -> Attempt:
        is_retry = False
        if plan.payer.lineage:
            is_retry = sending.request.headers.get("x-stainless-retry-count", "0") != "0"
            if current_task() is None:  # the call, with its retries, is one task
                plan = plan._replace(payer=(is_retry and _last_payer.get()) or plan.payer)
                _last_payer.set(plan.payer)
        return await admit(self.binding.parts().spending, plan, self._wire, sending, is_retry=is_retry)

    async def _send_paid(self, attempt: Attempt, plan: Plan, sending: Sending, follows: bool) -> Response:
        wire, site, response = self._wire, plan.endpoint.site, None
        try:
            response = await wire.send(sending.request, **sending.options)
            if follows and response.next_request and response.next_request.method == "GET":
                await wire.close(response)  # the post was taken, and its answer is elsewhere
                options = sending.options | {"auth": None, "follow_redirects": True}
                response = await wire.send(response.next_request, **options)
            if response.is_success:
                asked_to_stream = plan.endpoint.body.get("stream") in (True, "true")
                return await self._deliver(response, attempt, sending, asked_to_stream=asked_to_stream)
            status = response.status_code
            body = await wire.read(response) if failures.body_matters(status, plan.provider) else b""
        except Refused:
            raise
        except BaseException as error:
            reason = type(error).__name__
            if not isinstance(error, Exception):
                attempt.abandon(reason)
            elif response is None and failures.never_left(error):
                await attempt.hold.release(wire.runtime, reason)
            else:
                await attempt.lose(reason)
            if response is not None:
                await wire.close(response)
            raise
        if failures.is_unbilled(site.config, plan.provider, status, body):
            await attempt.hold.release(wire.runtime, f"HTTP {status}")
        else:
            await attempt.lose(f"HTTP {status}")
        return response

    async def _fetch_result(self, route: Route, path: str, sending: Sending) -> Response:
        parts, wire = self.binding.parts(), self._wire
        hold = await awaited_operation(parts.spending.ledger, wire.runtime, path)
        response = await wire.send(sending.request, **sending.options)
        if not (hold and route.result_reader and response.status_code == 200):
            return response
        outcome = Outcome(hold, parts.prices, route.result_reader(hold.record.details), wire.runtime)
        return await self._deliver(response, outcome, sending, asked_to_stream=False)

    async def _deliver(
        self, response: Response, outcome: Outcome, sending: Sending, *, asked_to_stream: bool
    ) -> Response:
        reader, wire = outcome.reader, self._wire
        if not reader.is_in_status:
            content_type = response.headers.get("content-type", "")
            if scanner := scanner_for(reader, content_type, asked_to_stream=asked_to_stream):
                response = relayed(response, scanner, outcome, wire, self._sdk.flavour)
                if not sending.options.get("stream"):
                    await wire.read(response)
                return response
            content = await wire.read(response)
            with contextlib.suppress(ValueError, RecursionError):  # the SDK reports a malformed reply
                reader.read(_decode(content))
        await outcome.conclude("the reply has no usage")
        if outcome.refusal:
            outcome.refusal.partial = reader.reply
            raise outcome.refusal
        return response

    def _refusals(self) -> "_Refusals":
        return _Refusals(self.binding, self._sdk)


class _Refusals:
    """Reports a refusal. Shadow mode then goes on without it; otherwise it is raised in the SDK's flavour."""

    def __init__(self, binding: Binding, sdk: Sdk) -> None:
        self._binding, self._sdk = binding, sdk

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Refused) or isinstance(error, self._sdk.error):
            return False
        spending = self._binding.parts().spending
        if getattr(error, "partial", None) is None:
            spending.report(error)
        if spending.config.mode == "shadow":
            return True
        raise self._sdk.flavour(error) from None


@lru_cache(maxsize=1024)
def _route_of(method: str, url: str, base: bytes, sdk: str) -> tuple[Route, str]:
    """The route, and its path below the API's root, whatever prefix a gateway or Azure puts before it."""
    full_path = urlsplit(url).path
    prefixes = r"(openai/)?(v1/)?(deployments/[^/]+/)?" if sdk == "openai" else r"(anthropic/)?(v1/)?"
    path = re.sub(f"^{prefixes}", "", full_path.removeprefix(base.decode()).strip("/"))
    route = classify(method, path)
    if sdk == "openai" and (deployment := re.search(r"/deployments/([^/]+)/", full_path)):
        route = route._replace(model=unquote(deployment[1]))
    return route, path


def _content_of(parts: Mapping[str, Any]) -> Any:
    content = parts.get("content")
    if content is None:
        return msgspec.json.encode(parts.get("json") or {})
    return content.encode() if isinstance(content, str) else content


def _body(request: Request) -> object:
    """Bytes, unless the body is a stream that reading would use up."""
    return request.read() if type(request.stream).__name__ == "ByteStream" else request.stream


def _body_changed(plan: object, request: Request) -> bool:
    """Whether something between `build_request` and `send` rewrote what was planned."""
    return isinstance(plan, Plan) and plan.content is not None and plan.content != _body(request)
