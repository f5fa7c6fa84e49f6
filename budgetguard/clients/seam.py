"""A proxy around an SDK client's HTTP client, which sees the final body of every attempt."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import wrapt

from budgetguard.clients.exchange import Exchange
from budgetguard.clients.planning import Binding
from budgetguard.clients.sdks import sdk_of
from budgetguard.clients.wire import AsyncWire, Request, Response, Wire
from budgetguard.concurrency import finish
from budgetguard.errors import ConfigError

Client = TypeVar("Client")

WEBSOCKET_MODULES = tuple(
    f"openai.resources.{name}"
    for name in (
        *("realtime.realtime", "realtime.translations.translations", "responses.responses"),
        *("live.live", "live.forks", "live.sideband", "beta.realtime.realtime", "beta.responses.responses"),
    )
)


class GuardedHttp(wrapt.ObjectProxy[Any]):
    def __init__(self, http: Any, exchange: Exchange) -> None:
        super().__init__(http)
        self._self_exchange = exchange

    def build_request(self, method: str, url: object, **parts: Any) -> Request:
        return self._self_exchange.build_request(method, url, **parts)

    def send(self, request: Request, **options: Any) -> Response:
        return finish(self._self_exchange.send(request, options))


class GuardedAsyncHttp(GuardedHttp):
    async def send(self, request: Request, **options: Any) -> Response:
        return await self._self_exchange.send(request, options)


def binding_of(client: Any) -> Binding | None:
    http = getattr(client, "_client", None)
    return http._self_exchange.binding if isinstance(http, GuardedHttp) else None


def attach(client: Client, binding: Binding) -> Client:
    """Guard a client in place. An earlier guard is replaced, so no call is charged twice."""
    sdk, http = sdk_of(client), getattr(client, "_client", None)
    http = http.__wrapped__ if isinstance(http, GuardedHttp) else http
    if not (hasattr(http, "build_request") and hasattr(http, "send")):
        raise ConfigError(
            f"This release of {sdk.name} keeps its HTTP client elsewhere; upgrade budgetguard-llm"
        )
    if inspect.iscoroutinefunction(getattr(http, "aclose", None)):
        proxy: GuardedHttp = GuardedAsyncHttp(http, Exchange(client, sdk, AsyncWire(http), binding))
    else:
        proxy = GuardedHttp(http, Exchange(client, sdk, Wire(http), binding))
    copy = functools.partial(_guarded_copy, client, binding)
    for name, value in (("_client", proxy), ("copy", copy), ("with_options", copy)):
        setattr(client, name, value)
    if sdk.name == "openai":
        _guard_websockets()
    return client


def guarded_copy(client: Client, binding: Binding) -> Client:
    """A copy that shares the client's connections. It keeps a tenant or user that it was bound to."""
    sdk_of(client)
    if earlier := binding_of(client):
        if any(old and new and old != new for old, new in zip(earlier[1:], binding[1:], strict=True)):
            raise ConfigError("The client is already bound to another tenant or user; wrap one that is not")
        binding = Binding(binding.parts, binding.tenant or earlier.tenant, binding.user or earlier.user)
    return _guarded_copy(client, binding)


def _guarded_copy(client: Client, binding: Binding, /, **options: Any) -> Client:
    copied: Client = type(client).copy(client, **options)  # type: ignore[attr-defined]
    return attach(copied, binding)


def fetcher(client: Any, binding: Binding) -> Callable[[str], bool]:
    """Fetches results through a guarded copy of the client, which settles from what it sees."""
    guarded, is_anthropic = guarded_copy(client, binding), sdk_of(client).name == "anthropic"
    if isinstance(guarded._client, GuardedAsyncHttp):
        raise ConfigError("reconcile takes sync clients")

    def fetch(route: str) -> bool:
        if route.startswith("messages/") != is_anthropic:
            return False
        try:
            guarded.get(f"/v1/{route}" if is_anthropic else f"/{route}", cast_to=str)
        except Exception as error:
            if getattr(error, "status_code", None) == 404:  # another account's, or not ready
                return False
            raise
        return True

    return fetch


def drop_in(real: type, binding: Binding) -> type:
    """A class that makes guarded instances of `real` itself, because Anthropic tests the exact type."""

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is guarded else bool(super().__instancecheck__(instance))

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            make = real if cls is guarded else super().__call__  # the latter for the app's own subclass
            return attach(make(*args, **kwargs), binding)

    guarded: type = Meta(real.__name__, (real,), {"__module__": "budgetguard", "__doc__": real.__doc__})
    guarded.__signature__ = inspect.signature(real)  # type: ignore[attr-defined]
    return guarded


@functools.cache
def _guard_websockets() -> None:
    """They open sockets of their own. Each module is patched if and when the app imports it."""

    def connect(wrapped: Callable[..., Any], resource: Any, args: Any, kwargs: Any) -> Any:
        if binding_of(resource._client):
            resource._client._client._self_exchange.charge_ceiling("websocket")
        return wrapped(*args, **kwargs)

    def patch(module: Any) -> None:
        for kind in list(vars(module).values()):
            if isinstance(kind, type) and kind.__module__ == module.__name__ and "connect" in vars(kind):
                wrapt.wrap_function_wrapper(kind, "connect", connect)

    for name in WEBSOCKET_MODULES:
        wrapt.register_post_import_hook(patch, name)
