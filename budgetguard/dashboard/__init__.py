"""Read-only pages over a ledger, as an ASGI app.

app.mount("/budgets", create_app(hosts=["admin.example.com"]))  # behind the app's own login
"""

import base64
import contextlib
import os
import secrets
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from budgetguard.config import load_config
from budgetguard.config.loading import Source
from budgetguard.dashboard.pages import Pages
from budgetguard.errors import BudgetGuardError, ConfigError
from budgetguard.ledger import Ledger

__all__ = ["LOOPBACK", "create_app"]

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_SHORTEST_TOKEN = 16


def create_app(
    config: Source = None,
    *,
    ledger: str | os.PathLike[str] | None = None,
    hosts: Sequence[str] = LOOPBACK,
    token: str | None = None,
) -> Starlette:
    """`config` and `ledger` are found as a `Guard` finds them.

    A request for a host that is not among `hosts` is refused, so that another site cannot read the pages
    by pointing its own name at this address. With a `token`, every request must carry it.
    """
    if isinstance(hosts, str) or any("*" in host.removeprefix("*.") and host != "*" for host in hosts):
        raise ConfigError('hosts must be a list of names, such as ["admin.example.com", "*.example.org"]')
    if token is not None and len(token) < _SHORTEST_TOKEN:
        raise ConfigError(f"the dashboard's token needs at least {_SHORTEST_TOKEN} characters")
    pages = Pages(Ledger(load_config(config, ledger), create=False))
    middleware = [Middleware(TrustedHostMiddleware, [host.lower() for host in hosts], www_redirect=False)]
    return Starlette(
        routes=[
            Route("/", pages.overview),
            Route("/report", pages.report),
            Route("/trace", pages.trace),
            Route("/style.css", pages.style),
        ],
        middleware=[*middleware, Middleware(_RequireToken, token)] if token else middleware,
        exception_handlers={BudgetGuardError: pages.problem},
    )


class _RequireToken:
    """As a bearer token, or as the password that a browser asks for. It never goes in a URL."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not secrets.compare_digest(
            _offered(Headers(scope=scope)), self._token
        ):
            challenge = {"www-authenticate": 'Basic realm="budgetguard", charset="UTF-8"'}
            app = PlainTextResponse("Give the dashboard's token as the password.", 401, challenge)
        await app(scope, receive, send)


def _offered(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode("latin-1") if scheme.lower() == "bearer" else b""
