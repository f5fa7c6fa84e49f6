"""`queue` and `approvals`: what waits for evidence or for a person."""

from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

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
from budgetguard.errors import ConfigError, OperationConflict
from budgetguard.money import to_decimal
from budgetguard.reports.display import counted, moment, money, span, totals

if TYPE_CHECKING:
    from budgetguard.ledger import Ledger
    from budgetguard.reports.operations import OperationView

app = typer.Typer()
queue = typer.Typer()
approvals = typer.Typer()
app.add_typer(queue, name="queue")
app.add_typer(approvals, name="approvals")

MOST_AT_ONCE = 10_000  # one transaction, for which calls wait

Ids = Annotated[
    list[str] | None, typer.Argument(help="Operations' ids. Without any, give a filter or --all.")
]
OlderThan = Annotated[str | None, typer.Option(metavar="AGE", help="At least this old, as 30m, 12h or 7d.")]
All = Annotated[bool, typer.Option("--all", help="Every unknown outcome.")]
ApprovalId = Annotated[str, typer.Argument(help="The request's id.")]


@queue.command("list", help="List unknown outcomes and reviews, oldest first.")
@queue.callback(invoke_without_command=True, help="List and resolve unknown outcomes and reviews.")
def list_queue(
    context: typer.Context,
    tenant: options.Tenant = None,
    provider: options.Provider = None,
    model: options.Model = None,
    older_than: OlderThan = None,
    limit: options.Limit = 50,
    as_json: AsJson = False,
) -> None:
    from budgetguard.reports import operations

    if has_subcommand(context):
        return None
    age = None if older_than is None else options.parse_duration(older_than)
    found = operations.queue(
        open_ledger(context),
        tenant=tenant,
        provider=provider,
        model=model,
        older_than=age,
        limit=limit + 1 if limit else None,
    )
    shown = found[: limit or None]
    if len(found) > len(shown):
        warn(f"only the oldest {limit:,} are shown; --limit 0 shows all")
    if as_json:
        return print_json(shown)
    return _print_operations(shown) if shown else say("Nothing is waiting.")


@queue.command()
def settle(
    context: typer.Context,
    by: options.By,
    reason: options.Reason,
    ids: Ids = None,
    amount: Annotated[str | None, typer.Option(help="What each cost; by default what it counts for.")] = None,
    tenant: options.Tenant = None,
    provider: options.Provider = None,
    model: options.Model = None,
    older_than: OlderThan = None,
    everything: All = False,
    dry_run: options.DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Record that operations were billed. This also corrects a settled amount."""
    guard = open_guard(context)
    chosen = _choose(guard.ledger, ids, everything, older_than, tenant, provider, model)
    if dry_run:
        return _preview(guard.ledger, "settled", chosen, amount, as_json)
    guard.admin.settle(*chosen, amount=amount, by=by, reason=reason)
    return _print_resolved(guard.ledger, "settled", chosen, as_json)


@queue.command()
def release(
    context: typer.Context,
    by: options.By,
    reason: options.Reason,
    ids: Ids = None,
    tenant: options.Tenant = None,
    provider: options.Provider = None,
    model: options.Model = None,
    older_than: OlderThan = None,
    everything: All = False,
    dry_run: options.DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Record that operations were not billed, which frees their money."""
    guard = open_guard(context)
    chosen = _choose(guard.ledger, ids, everything, older_than, tenant, provider, model)
    if dry_run:
        return _preview(guard.ledger, "released", chosen, None, as_json)
    guard.admin.release(*chosen, by=by, reason=reason)
    return _print_resolved(guard.ledger, "released", chosen, as_json)


@queue.command()
def accept(
    context: typer.Context,
    ids: Annotated[list[str], typer.Argument(help="Operations' ids.")],
    by: options.By,
    reason: options.Reason,
    as_json: AsJson = False,
) -> None:
    """Close the review of purchases that cost more than their hold."""
    from budgetguard.reports import operations

    guard, chosen = open_guard(context), list(dict.fromkeys(ids))
    if wrong := next((op for op in operations.by_ids(guard.ledger, chosen) if not op.review), None):
        raise OperationConflict(f"Operation {wrong.id} is {wrong.state} and awaits no review")
    guard.admin.settle(*chosen, by=by, reason=reason)
    _print_resolved(guard.ledger, "accepted", chosen, as_json)


def _choose(
    ledger: "Ledger",
    ids: list[str] | None,
    everything: bool,
    older_than: str | None,
    tenant: str | None,
    provider: str | None,
    model: str | None,
) -> list[str]:
    """A filter takes only unknown outcomes: each review deserves a look of its own."""
    from budgetguard.reports import operations

    is_bulk = everything or any(value is not None for value in (older_than, tenant, provider, model))
    if bool(ids) == is_bulk:
        raise ConfigError("give either ids, or a filter such as --tenant or --older-than, or --all")
    if ids:
        return list(dict.fromkeys(ids))
    age = None if older_than is None else options.parse_duration(older_than)
    found = operations.queue(
        ledger,
        tenant=tenant,
        provider=provider,
        model=model,
        older_than=age,
        review=False,
        limit=MOST_AT_ONCE + 1,
    )
    if len(found) > MOST_AT_ONCE:
        warn(f"only the oldest {MOST_AT_ONCE:,} are taken; run it again for the rest")
    return [op.id for op in found[:MOST_AT_ONCE]]


def _preview(ledger: "Ledger", verb: str, ids: list[str], amount: str | None, as_json: bool) -> None:
    from budgetguard.reports import operations
    from budgetguard.tools.admin import final_costs

    costs = ledger.read(lambda tx: final_costs(tx, ids, amount, release=verb == "released"))
    found = operations.by_ids(ledger, ids)
    if as_json:
        return print_json({"dry_run": True, verb: found})
    if found:
        _print_operations(found)
    return _say_resolved(f"would be {verb}", [(to_decimal(cost), record.currency) for record, cost in costs])


def _print_resolved(ledger: "Ledger", verb: str, ids: list[str], as_json: bool) -> None:
    from budgetguard.reports import operations

    found = operations.by_ids(ledger, ids)
    if as_json:
        return print_json({"dry_run": False, verb: found})
    return _say_resolved(verb, [(op.amount, op.currency) for op in found])


def _say_resolved(verb: str, costs: list[tuple[Decimal, str]]) -> None:
    total = f" at {totals(costs)}" if costs and not verb.endswith("released") else ""
    say(f"{counted(len(costs), 'operation')} {verb}{total}.")


def _print_operations(found: list["OperationView"]) -> None:
    print_table(
        ("Id", ">Age", ">Amount", "Tenant", "For", "Why"),
        (
            (
                op.id,
                span(op.age),
                money(op.amount, op.currency),
                op.tenant,
                op.model or op.name,
                op.remark or "no outcome yet",
            )
            for op in found
        ),
    )


@approvals.command("list", help="List the purchases that wait for approval.")
@approvals.callback(invoke_without_command=True, help="List, grant and deny approvals.")
def list_approvals(context: typer.Context, as_json: AsJson = False) -> None:
    from budgetguard.reports.operations import pending_approvals

    if has_subcommand(context):
        return
    found = pending_approvals(open_ledger(context))
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ("Id", "Purchase", "Provider", "Tenant", ">Up to", "Expires"),
            (
                (a.id, a.name, a.provider, a.tenant, money(a.maximum, a.currency), moment(a.expires_at))
                for a in found
            ),
        )
    else:
        say("No approval is waiting.")


@approvals.command()
def grant(
    context: typer.Context,
    id: ApprovalId,
    by: options.By,
    reason: options.MaybeReason = None,
    valid_for: Annotated[str | None, typer.Option(metavar="TIME", help="How long it holds, as 2h.")] = None,
    as_json: AsJson = False,
) -> None:
    """Allow one purchase, on the terms that it asked for."""
    seconds = None if valid_for is None else options.parse_duration(valid_for).total_seconds()
    open_guard(context).admin.approve(id, by=by, reason=reason, seconds=seconds)
    answer(as_json, {"granted": id}, f"Granted {id}. The purchase goes ahead when it is tried again.")


@approvals.command()
def deny(
    context: typer.Context,
    id: ApprovalId,
    by: options.By,
    reason: options.MaybeReason = None,
    as_json: AsJson = False,
) -> None:
    """Refuse a purchase, or take back a grant that is not yet used."""
    open_guard(context).admin.deny(id, by=by, reason=reason)
    answer(as_json, {"denied": id}, f"Denied {id}.")
