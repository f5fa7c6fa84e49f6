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
    """`openai.chat...` uses one hidden client, which keeps its HTTP client in a public setting."""
    if openai := sys.modules.get("openai"):
        if isinstance(openai.http_client, GuardedHttp):
            vars(openai)["http_client"] = openai.http_client.__wrapped__
        openai._reset_client()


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
