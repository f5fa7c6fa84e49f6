"""Which failures prove that nothing was billed. Any other leaves the outcome unknown."""

import msgspec

from budgetguard.config import Config

# By name, because httpx2 and httpx each have their own. An SDK's error here comes from its sign-in flow.
_BEFORE_SENDING = {
    *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"),
    *("OpenAIError", "AnthropicError"),
}
_AIOHTTP_BEFORE_SENDING = {"ClientConnectorError", "ConnectionTimeoutError"}
_MAY_HAVE_RUN = (408, 409, 499)
_OUTAGES = (500, 503, 529)
_SENT_ELSEWHERE = (307, 308)


def never_left(error: BaseException) -> bool:
    if type(error).__name__ == "LocalProtocolError":  # such as a key that ends in a line break
        return str(error).startswith("Illegal header")
    cause = error.__cause__
    # The SDKs' aiohttp transports report a connection that dropped after sending as a failure to connect.
    if cause is not None and type(cause).__module__.startswith("aiohttp"):
        return any(kind.__name__ in _AIOHTTP_BEFORE_SENDING for kind in type(cause).__mro__)
    return any(kind.__name__ in _BEFORE_SENDING for kind in type(error).__mro__)


def was_turned_down(config: Config, vendor: str, error: BaseException, request: object) -> bool:
    """A response hook of the app's can raise for a status, before we see the reply or its body."""
    # The hook may also have sent a request of its own, whose status says nothing about ours.
    if type(error).__name__ != "HTTPStatusError" or getattr(error, "request", None) is not request:
        return False
    status = vars(error)["response"].status_code
    return not body_matters(status, vendor) and is_unbilled(config, vendor, status, b"")


def body_matters(status: int, vendor: str) -> bool:
    return status in _OUTAGES or (status == 400 and vendor == "azure")


def is_unbilled(config: Config, vendor: str, status: int, body: bytes) -> bool:
    if settings := config.providers.get(vendor):
        if status in settings.billed_statuses:
            return False
        if status in settings.free_statuses:
            return True
    if vendor == "azure" and (status >= 500 or b"content_filter" in body):
        return False
    if status in _OUTAGES:
        return _is_providers_own(body)
    return status in _SENT_ELSEWHERE or (400 <= status < 500 and status not in _MAY_HAVE_RUN)


class _Error(msgspec.Struct):
    type: str
    message: str


class _ErrorBody(msgspec.Struct):
    error: _Error


def _is_providers_own(body: bytes) -> bool:
    """A gateway's error page says nothing about the provider behind it."""
    try:
        return bool(msgspec.json.decode(body, type=_ErrorBody))
    except (ValueError, RecursionError):
        return False
