"""`caps`, `stop`, `resume` and `cancel`: limits that change while the app runs."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from budgetguard.cli import options
from budgetguard.cli.common import (
    AsJson,
    answer,
    has_subcommand,
    open_guard,
    open_ledger,
    print_json,
    print_table,
    say,
    warn,
)
from budgetguard.cli.status import print_switches
from budgetguard.errors import ConfigError
from budgetguard.reports.display import label, moment, money

if TYPE_CHECKING:
    from budgetguard.ledger import Ledger
    from budgetguard.ledger.scopes import Scope
    from budgetguard.reports.controls import CapView

app = typer.Typer()
caps = typer.Typer()
app.add_typer(caps, name="caps")


@caps.callback(invoke_without_command=True)
def caps_group(context: typer.Context, as_json: AsJson = False) -> None:
    """List, set and clear caps."""
    if not has_subcommand(context):
        list_caps(context, as_json)


@caps.command("list")
def list_caps(context: typer.Context, as_json: AsJson = False) -> None:
    """List the file's caps, and those set in the ledger."""
    from budgetguard.reports import controls

    _print_caps(controls.caps(open_ledger(context)), as_json)


@caps.command("set")
def set_cap(
    context: typer.Context,
    amount: Annotated[str, typer.Argument(help="As 50 (dollars), '40 EUR' or unlimited.")],
    tenant: options.Tenant = None,
    user: options.User = None,
    cost_center: options.CostCenter = None,
    model: options.Model = None,
    task: options.Task = None,
    period: Annotated[
        str | None, typer.Option(help="hourly, daily, weekly, monthly, total or per-call.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="When the earlier cap returns: 12h, or 2026-04-01.")
    ] = None,
    by: options.ByOrLogin = None,
    reason: options.MaybeReason = None,
    as_json: AsJson = False,
) -> None:
    """Set a cap for every process at once. With no scope, the service's."""
    names = {"tenant": tenant, "user": user, "cost_center": cost_center, "model": model, "task": task}
    target, guard = _target(names), open_guard(context)
    terms: dict[str, Any] = {
        **names,
        "period": period and period.lower().replace("-", "_"),
        "until": options.parse_moment(until, direction=1) if until is not None else None,
    }
    cap = None if amount.strip().lower() == "unlimited" else amount
    guard.set_cap(cap, **terms, by=options.author(by), reason=reason)
    _warn_if_unheard_of(guard.ledger, target)
    _print_caps_of(guard.ledger, target, as_json)


@caps.command()
def clear(
    context: typer.Context,
    tenant: options.Tenant = None,
    user: options.User = None,
    cost_center: options.CostCenter = None,
    model: options.Model = None,
    task: options.Task = None,
    by: options.ByOrLogin = None,
    reason: options.MaybeReason = None,
    as_json: AsJson = False,
) -> None:
    """Drop the caps set for a scope, so that the file's apply again."""
    names = {"tenant": tenant, "user": user, "cost_center": cost_center, "model": model, "task": task}
    target, guard = _target(names), open_guard(context)
    if not any(cap.source == "ledger" for cap in _caps_of(guard.ledger, target)):
        warn(f"the ledger has no caps for {target}, so nothing changed")
    else:
        guard.admin.clear_caps(by=options.author(by), reason=reason, **names)
    _print_caps_of(guard.ledger, target, as_json)


@caps.command()
def history(
    context: typer.Context,
    tenant: options.Tenant = None,
    user: options.User = None,
    cost_center: options.CostCenter = None,
    model: options.Model = None,
    task: options.Task = None,
    limit: options.Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Show who changed caps and kill switches, newest first."""
    from budgetguard.reports import controls

    target = _target(
        {"tenant": tenant, "user": user, "cost_center": cost_center, "model": model, "task": task}
    )
    only = None if target.kind == "service" else target
    changes = controls.history(open_ledger(context), only, limit=limit or None)
    if as_json:
        print_json(changes)
    elif changes:
        rows = ((moment(c.at), label(c), c.action, c.by, c.reason) for c in changes)
        print_table(("When", "Scope", "Change", "By", "Reason"), rows)
    else:
        say("Nothing was changed.")


@app.command("resume", help="Turn off one kill switch. With no scope, the service's.")
@app.command("stop", help="Turn on a kill switch. With no scope, all spending stops.")
def switch(
    context: typer.Context,
    tenant: options.Tenant = None,
    user: options.User = None,
    cost_center: options.CostCenter = None,
    model: options.Model = None,
    provider: options.Provider = None,
    tool: options.Tool = None,
    by: options.ByOrLogin = None,
    reason: options.MaybeReason = None,
    as_json: AsJson = False,
) -> None:
    from budgetguard.reports import controls

    names = {"tenant": tenant, "user": user, "cost_center": cost_center, "model": model}
    names |= {"provider": provider, "tool": tool}
    target, guard = _target(names), open_guard(context)
    is_stop, before = context.command.name == "stop", controls.switches(guard.ledger)
    (guard.admin.stop if is_stop else guard.admin.resume)(by=options.author(by), reason=reason, **names)
    after = controls.switches(guard.ledger)
    if is_stop:
        _warn_if_unheard_of(guard.ledger, target)
    if is_stop and guard.config.mode == "shadow":
        warn("in shadow mode a kill switch refuses nothing")
    if as_json:
        return print_json({"changed": before != after, "switches": after})
    if not is_stop:
        say(f"Resumed: {label(target)}" if before != after else f"Not stopped: {label(target)}")
    return print_switches(after)


@app.command()
def cancel(
    context: typer.Context,
    task: Annotated[str, typer.Argument(help="The task's id.")],
    by: options.ByOrLogin = None,
    reason: options.MaybeReason = None,
    as_json: AsJson = False,
) -> None:
    """Stop a task and its descendants, in every process."""
    open_guard(context).admin.cancel(task, by=options.author(by), reason=reason)
    answer(as_json, {"cancelled": task}, f"Cancelled task {task}. What it has already sent still counts.")


def _target(names: dict[str, str | None]) -> "Scope":
    from budgetguard.ledger.scopes import named_scope

    if "*" in names.values():
        raise ConfigError('"*" stands for every name only in the file; name one here')
    return named_scope(**names)


def _warn_if_unheard_of(ledger: "Ledger", target: "Scope") -> None:
    from budgetguard.reports.names import doubts_about

    for doubt in doubts_about(ledger, target):
        warn(doubt)


def _caps_of(ledger: "Ledger", target: "Scope") -> list["CapView"]:
    from budgetguard.ledger.scopes import scope
    from budgetguard.reports import controls

    return [
        cap
        for cap in controls.caps(ledger)
        if scope(cap.kind, cap.name, cap.tenant) == target
        or (cap.source == "file" and cap.kind == target.kind and cap.name == target.name)
    ]


def _print_caps_of(ledger: "Ledger", target: "Scope", as_json: bool) -> None:
    found = _caps_of(ledger, target)
    if found or as_json:
        _print_caps(found, as_json)
    else:
        say(f"No cap names {label(target)}.")


def _print_caps(found: list["CapView"], as_json: bool) -> None:
    if as_json:
        print_json(found)
    elif found:
        rows = (
            (
                *(label(cap), cap.period.replace("_", "-"), money(cap.cap, cap.currency), cap.source),
                *(moment(cap.until), "yes" if cap.in_force else "overridden"),
            )
            for cap in found
        )
        print_table(("Scope", "Period", ">Cap", "Set in", "Until", "In force"), rows)
    else:
        say("Nothing is capped.")
