"""`reconcile`, `audit` and `prune`: keeping the ledger true and small."""

import importlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from budgetguard.cli import options
from budgetguard.cli.common import AsJson, answer, open_guard, open_ledger, print_json, say, working
from budgetguard.errors import ConfigError
from budgetguard.reports.display import counted, moment

app = typer.Typer()

_CLIENTS = (
    ("openai", "OpenAI", ("OPENAI_API_KEY",)),
    ("openai", "AzureOpenAI", ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN")),
    ("anthropic", "Anthropic", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")),
)
_PROBLEMS_SHOWN = 50


@app.command()
def reconcile(
    context: typer.Context,
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Import a module whose paid tools have look-ups."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Ask providers what became of open operations.

    It asks those whose API key is in the environment, and exits with 1 if a look-up failed.
    """
    guard = open_guard(context)
    for module in modules or ():
        _import(module)
    clients = {name: _client(sdk, name) for sdk, name, keys in _CLIENTS if any(map(os.environ.get, keys))}
    with working("Asking providers"):
        result = guard.admin.reconcile(*clients.values())
    failed = f", of which {counted(result.failed, 'look-up')} failed" * bool(result.failed)
    asked = (
        f"Clients: {', '.join(clients)}." if clients else "No API key is set, so no model call was looked up."
    )
    answer(
        as_json,
        {**vars(result), "clients": list(clients)},
        f"{result.resolved:,} resolved, {result.unresolved:,} still open{failed}. {asked}",
    )
    raise typer.Exit(bool(result.failed))


def _import(module: str) -> None:
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does, and an installed command does not
    try:
        importlib.import_module(module)
    except Exception as error:
        raise ConfigError(f"cannot import {module}: {type(error).__name__}: {error}") from None


def _client(sdk: str, name: str) -> object:
    try:
        return getattr(importlib.import_module(sdk), name)()
    except Exception as error:  # each SDK has its own errors for a setting that is missing
        raise ConfigError(f"cannot make a client of {name} from the environment: {error}") from None


@app.command()
def audit(context: typer.Context, as_json: AsJson = False) -> None:
    """Recompute every balance from the journal.

    It exits with 1 if any disagrees.
    """
    from budgetguard.reports.audit import audit

    with working("Operations checked") as advance:
        result = audit(open_ledger(context), advance)
    if as_json:
        print_json({"ok": result.ok, **vars(result)})
    else:
        for problem in result.problems[:_PROBLEMS_SHOWN]:
            say(problem, "red")
        verdict = "all agree with the journal" if result.ok else counted(len(result.problems), "problem")
        say(
            f"{counted(result.operations, 'operation')} and {counted(result.accounts, 'account')}: {verdict}."
        )
    raise typer.Exit(not result.ok)


@app.command()
def prune(
    context: typer.Context,
    before: Annotated[
        str, typer.Option(metavar="WHEN", help="A day such as 2026-01-01, or an age such as 90d.")
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete old, finished model calls.

    Balances and daily totals stay, and so does everything from this week and this month.
    """
    cutoff, guard = options.parse_moment(before, direction=-1), open_guard(context)
    if not yes:
        if not sys.stdin.isatty():
            raise ConfigError("pruning cannot be undone; pass --yes to go ahead")
        typer.confirm(
            f"Delete the finished calls from before {moment(cutoff)} for good?", abort=True, err=True
        )
    with working("Pruning") as advance:
        count = guard.admin.prune(cutoff, advance)
    answer(as_json, {"pruned": count}, f"Pruned {counted(count, 'call')}.")
