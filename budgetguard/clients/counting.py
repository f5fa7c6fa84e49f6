"""Tightening an input bound: locally where that works, else through the provider's free count route."""

import time

import msgspec

from budgetguard.clients.wire import Sending, Wire, is_signed, with_body
from budgetguard.endpoints.base import Json, reported
from budgetguard.endpoints.counting import count_locally, prompt_text
from budgetguard.endpoints.prompted import Prompted, with_margin
from budgetguard.endpoints.responses import Responses

COUNT_SECONDS = 1.7


async def count_input(endpoint: Prompted, wire: Wire, sending: Sending | None, or_else: int = 0) -> None:
    """Set `endpoint.counted`. If counting fails or is slow, `or_else` or the quick bound stands."""
    deadline = time.monotonic() + COUNT_SECONDS

    async def locally() -> int | None:
        return await wire.runtime.offload(lambda: count_locally(endpoint, deadline))

    async def remotely() -> int | None:
        if sending is None or is_signed(sending.request) or time.monotonic() >= deadline:
            return None
        return await _ask_provider(endpoint, wire, sending, deadline - time.monotonic())

    async def count() -> int | None:
        first, second = (locally, remotely) if endpoint.model.is_openai else (remotely, locally)
        return await first() or await second()

    endpoint.counted = await wire.runtime.within(COUNT_SECONDS, count()) or or_else or endpoint.quick_bound


async def _ask_provider(endpoint: Prompted, wire: Wire, sending: Sending, seconds: float) -> int | None:
    request = sending.request
    path, own_route = request.url.path, endpoint.site.route
    question = await wire.runtime.offload(lambda: _question(endpoint))
    if question is None or not path.endswith(own_route):
        return None
    route, body, uncounted = question
    url = request.url.copy_with(path=path.removesuffix(own_route) + route)
    counting = with_body(request, url, content=msgspec.json.encode(body))
    counting.extensions = {
        **counting.extensions,
        "timeout": dict.fromkeys(("connect", "read", "write", "pool"), seconds),
    }
    response = await wire.send(counting, **sending.options | {"stream": False, "follow_redirects": False})
    tokens = reported(response.json(), "input_tokens") if response.status_code == 200 else 0
    return with_margin(tokens) + uncounted if tokens else None


def _question(endpoint: Prompted) -> tuple[str, Json, int] | None:
    """The count route, what to send it, and the tokens that its answer leaves out."""
    body = endpoint.body
    if endpoint.count_route and not body.get("prompt"):
        fields = {field: body[field] for field in endpoint.count_fields if field in body}
        return endpoint.count_route, fields, endpoint.inputs.allowance
    # Chat has no count route, but its text counts the same at that of responses.
    if endpoint.model.is_openai and not endpoint.inputs.pdfs and (shown := prompt_text(endpoint)):
        return (
            str(Responses.count_route),
            {"model": endpoint.model.name, "input": "\n".join(shown[0])},
            shown[1],
        )
    return None
