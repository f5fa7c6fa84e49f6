"""`dashboard`: serving the pages on their own."""

import ipaddress
import os
import socket
from typing import Annotated

import typer

from budgetguard.cli.common import AsJson, Location, answer, open_ledger
from budgetguard.errors import ConfigError

app = typer.Typer()

TOKEN_VARIABLE = "BUDGETGUARD_DASHBOARD_TOKEN"  # not an option, which every user of the machine could read


@app.command()
def dashboard(
    context: typer.Context,
    host: Annotated[str, typer.Option(help=f"Other than loopback, it needs {TOKEN_VARIABLE}.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8377,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name under which browsers reach it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Serve the read-only dashboard."""
    token, is_local = os.environ.get(TOKEN_VARIABLE) or None, _is_loopback(host)
    if not (is_local or token):
        raise ConfigError(
            f"listening on {host} would show the ledger to the network; set {TOKEN_VARIABLE} first"
        )
    try:
        import uvicorn

        from budgetguard.dashboard import LOOPBACK, create_app
    except ImportError as error:
        raise ConfigError(f"the dashboard needs {error.name}; install the dashboard extra") from None
    open_ledger(context).read(lambda _: None)

    is_ipv6 = ":" in host
    name, location = f"[{host}]" if is_ipv6 else host, context.ensure_object(Location)
    # With a token, a page of another site gains nothing by pointing its own name here.
    hosts = [*LOOPBACK, name, *(allow_host or ())] if is_local or allow_host else ["*"]
    pages = create_app(location.config, ledger=location.ledger, hosts=hosts, token=token)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"cannot listen on {name}:{port}: {error.strerror}") from None
    with listener:
        url = f"http://{name}:{listener.getsockname()[1]}/"
        answer(as_json, {"url": url}, f"The dashboard is at {url} (Ctrl+C stops it).")
        uvicorn.Server(uvicorn.Config(pages, log_level="warning", server_header=False)).run([listener])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
