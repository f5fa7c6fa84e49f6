"""Guarding every client that the process makes, whoever makes it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import wrapt

from budgetguard.clients.planning import Binding
from budgetguard.clients.sdks import OLDEST
from budgetguard.clients.seam import GuardedHttp, attach, binding_of

_installed: list[Binding] = []


def install(binding: Binding) -> None:
    _installed[:] = [binding]
    _patch_constructors()
    _reset_module_client()


def uninstall() -> None:
    _installed.clear()
    _reset_module_client()


def _reset_module_client() -> None:
    """`openai.chat...` uses one hidden client, which is made anew at its next use."""
    if openai := sys.modules.get("openai"):
        openai._reset_client()


def _keep_proxy_on_client(module_client: Any) -> None:
    """That client keeps its HTTP client in the setting `openai.http_client`, which the app may replace."""
    setting = module_client._client

    def read(client: Any) -> Any:
        http, proxy = setting.fget(client), vars(client).get("_budgetguard_proxy")
        if proxy is not None and proxy.__wrapped__ is not http:
            vars(client)["_budgetguard_proxy"] = None
            return attach(client, proxy._self_exchange.binding)._client
        return http if proxy is None else proxy

    def write(client: Any, http: Any) -> None:
        if isinstance(http, GuardedHttp):
            vars(client)["_budgetguard_proxy"], http = http, http.__wrapped__
        setting.fset(client, http)

    module_client._client = property(read, write)


@functools.cache
def _patch_constructors() -> None:
    def construct(wrapped: Callable[..., None], client: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        if _installed:
            attach(client, binding_of(client) or _installed[0])

    def patch(module: Any) -> None:
        for base in ("SyncAPIClient", "AsyncAPIClient"):  # every client class of both SDKs ends up here
            wrapt.wrap_function_wrapper(module, f"{base}.__init__", construct)

    for name in OLDEST:
        wrapt.register_post_import_hook(patch, f"{name}._base_client")
    wrapt.register_post_import_hook(lambda openai: _keep_proxy_on_client(openai._ModuleClient), "openai")
