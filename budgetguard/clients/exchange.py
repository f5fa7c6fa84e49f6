"""What happens to each request of a guarded client: route, cap, bound, admit, send, settle.

`build_request` plans it. `send` runs once for each attempt, the SDK's own retries included.
"""

import contextvars
from typing import Any

from budgetguard.clients import failures
from budgetguard.clients.attempt import Attempt, admit
from budgetguard.clients.outcomes import Outcome, awaited_operation
from budgetguard.clients.planning import Address, Binding, Plan, address_of, make_plan
from budgetguard.clients.sdks import Sdk
from budgetguard.clients.streams import relayed
from budgetguard.clients.uploads import BatchUpload
from budgetguard.clients.wire import Request, Response, Sending, Wire, with_body
from budgetguard.concurrency import finish
from budgetguard.endpoints import Route
from budgetguard.endpoints.bodies import parse_reply
from budgetguard.endpoints.ceilings import Unmetered
from budgetguard.endpoints.streams import scanner_for
from budgetguard.errors import Refused
from budgetguard.pricing import Vendor
from budgetguard.tasks import Payer, current_task

_PLAN = "budgetguard"  # the key among a request's extensions
_last_payer: contextvars.ContextVar[Payer | None] = contextvars.ContextVar("budgetguard_payer", default=None)


class Exchange:
    def __init__(self, client: Any, sdk: Sdk, wire: Wire, binding: Binding) -> None:
        self.binding, self._client, self._sdk, self._wire = binding, client, sdk, wire
        self._vendor, self._refusals = sdk.vendor_of(client), _Refusals(binding, sdk)

    def build_request(self, method: str, url: object, **parts: Any) -> Request:
        plan, address = None, self._address(method, url)
        with self._refusals:
            plan = make_plan(self.binding, address, parts)
        if isinstance(plan, Plan):
            if self._sdk.bypasses_send(self._client):
                self.charge_ceiling("x509")
            if plan.content is not None:
                parts["content"], parts["json"] = plan.content, None
        request = self._wire.http.build_request(method, url, **parts)
        request.extensions[_PLAN] = plan
        return request

    async def send(self, request: Request, options: dict[str, Any]) -> Response:
        address = self._address(request.method, request.url)
        if self._wire.http.is_closed or (request.method == "GET" and not address.route.result_reader):
            return await self._wire.send(request, **options)
        # A 307 posts again, so each hop is an attempt of its own.
        follows = options.get("follow_redirects", self._wire.http.follow_redirects)
        options = options if request.method == "GET" else options | {"follow_redirects": False}
        for _ in range(self._wire.http.max_redirects + 1):
            response = await self._send_once(address, Sending(request, options), follows)
            if not (follows and response.next_request):
                break
            await self._wire.close(response)
            # httpx has already moved the credentials that may follow to the next request.
            request, options = response.next_request, options | {"auth": None}
            if request.method == "GET" or not request.url.path.rstrip("/").endswith(address.path):
                address = self._address(request.method, request.url)
                request.extensions.pop(_PLAN, None)
        return response

    def charge_ceiling(self, name: str) -> None:
        """For spending that never passes `send`. It is charged its ceiling at once."""
        with self._refusals:
            plan = make_plan(self.binding, Address(Route(name, Unmetered), name, Vendor(self._vendor)), {})
            assert isinstance(plan, Plan)
            attempt = finish(admit(self.binding.parts().spending, plan, Wire(None), None))
            finish(attempt.conclude("it has no usage"))

    def _address(self, method: str, url: object) -> Address:
        base = self._client.base_url.raw_path
        return address_of(method, str(url).partition("?")[0], base, self._sdk.name, self._vendor)

    async def _send_once(self, address: Address, sending: Sending, follows: bool) -> Response:
        request, plan = sending.request, sending.request.extensions.get(_PLAN)
        if address.route.result_reader:
            return await self._fetch_result(address, sending)
        with self._refusals:
            if isinstance(plan, BatchUpload):
                return await plan.send(self.binding.parts().spending.ledger, self._wire, sending)
            is_unplanned = _PLAN not in request.extensions or _body_changed(plan, request)
            if address.route.endpoint and (is_unplanned or isinstance(plan, bytes)):
                content = _body(request) if is_unplanned else plan
                plan = make_plan(self.binding, address, {"headers": request.headers, "content": content})
            if isinstance(plan, Plan):
                # A plan serves one attempt. Sending the request again starts from the caller's body.
                request.extensions[_PLAN] = plan.endpoint.raw or plan
                cap, attempt = plan.endpoint.cap, await self._admit(plan, sending)
                if plan.endpoint.cap != cap or _body_changed(plan, request):
                    sending = sending._replace(request=with_body(request, content=plan.endpoint.content()))
                return await self._send_paid(attempt, plan, sending, follows)
        return await self._wire.send(request, **sending.options)

    async def _admit(self, plan: Plan, sending: Sending) -> Attempt:
        is_retry, is_own_task = False, bool(plan.payer.lineage) and current_task() is None
        if is_own_task or plan.payer.tightest("max_repeats"):
            is_retry = sending.request.headers.get("x-stainless-retry-count", "0") != "0"
            if is_own_task:  # the call, with its retries, is one task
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
            elif response is None and (
                failures.never_left(error)
                or failures.was_turned_down(site.config, plan.provider, error, sending.request)
            ):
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

    async def _fetch_result(self, address: Address, sending: Sending) -> Response:
        parts, wire, route = self.binding.parts(), self._wire, address.route
        hold = await awaited_operation(parts.spending.ledger, wire.runtime, address.path)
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
            if (reply := parse_reply(await wire.read(response))) is not None:
                reader.read(reply)
        await outcome.conclude("the reply has no usage")
        if outcome.refusal:
            outcome.refusal.partial = reader.reply
            raise outcome.refusal
        return response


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


def _body(request: Request) -> object:
    """Bytes, unless the body is a stream that reading would use up."""
    return request.read() if type(request.stream).__name__ == "ByteStream" else request.stream


def _body_changed(plan: object, request: Request) -> bool:
    """Whether something between `build_request` and `send` rewrote what was planned."""
    return isinstance(plan, Plan) and plan.content is not None and plan.content != _body(request)
