"""`status`, `tree` and `trace`: where things stand."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from budgetguard.cli import options
from budgetguard.cli.common import AsJson, console, open_ledger, plain, print_json, print_table, say
from budgetguard.errors import ConfigError
from budgetguard.reports.display import counted, label, moment, money

if TYPE_CHECKING:
    from budgetguard.reports.controls import Switch
    from budgetguard.reports.operations import OperationView, TaskView
    from budgetguard.reports.status import BudgetView

app = typer.Typer()

_BAR = 10


@app.command()
def status(
    context: typer.Context,
    tenant: options.Tenant = None,
    user: options.User = None,
    cost_center: options.CostCenter = None,
    model: options.Model = None,
    users: Annotated[bool, typer.Option("--users", help="Include every user's budgets.")] = False,
    limit: options.Limit = 30,
    as_json: AsJson = False,
) -> None:
    """Show how full each budget is, and what waits for a person."""
    from budgetguard.ledger.scopes import named_scope
    from budgetguard.reports.status import status

    only = named_scope(tenant=tenant, user=user, cost_center=cost_center, model=model)
    found = status(open_ledger(context), only, users=users, limit=limit or None)
    if as_json:
        return print_json(found)
    print_table(
        ("Budget", "Period", "Used", ">Spent", ">Held", ">Unknown", ">Cap"),
        (
            (
                label(b),
                b.period,
                _bar(b),
                *(money(n, b.currency) for n in (b.spent, b.held, b.unknown, b.cap)),
            )
            for b in found.budgets
        ),
    )
    if found.more_budgets:
        say(f"and {found.more_budgets:,} more (--limit 0 shows all)", "dim")
    if found.mode == "shadow":
        say("Shadow mode: these caps refuse nothing.", "yellow")
    print_switches(found.switches)
    for count, noun, command in (
        (found.unknown, "unknown outcome", "queue"),
        (found.reviews, "review", "queue"),
        (found.approvals, "approval", "approvals"),
    ):
        if count:
            say(f"{counted(count, noun)} waiting: budgetguard {command}", "yellow")
    return None


def print_switches(switches: Sequence["Switch"]) -> None:
    for switch in switches:
        say(f"Stopped: {label(switch)}{f' ({switch.reason})' if switch.reason else ''}", "bold red")


def _bar(budget: "BudgetView") -> Text:
    if budget.used is None:
        return Text()
    used = min(round(budget.used * _BAR), _BAR)
    spent = min(round(budget.spent / budget.cap * _BAR), used) if budget.cap else used
    colour = "red" if budget.used >= 0.95 else "yellow" if budget.used >= 0.8 else "green"
    filled = "█" * spent + "▒" * (used - spent)
    return Text.assemble((filled, colour), ("·" * (_BAR - used), "dim"), f"\xa0{budget.used:\xa0>4.0%}")


@app.command()
def tree(
    context: typer.Context,
    task: Annotated[str | None, typer.Argument(help="A task's id. Without one, the newest tasks.")] = None,
    limit: options.Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Show a task and its descendants, with what each has spent."""
    from budgetguard.reports import operations

    ledger = open_ledger(context)
    if task is None:
        found = operations.recent_tasks(ledger, limit or None)
    elif isinstance(
        root := operations.trace(ledger, task, with_operations=False, limit=limit or None),
        operations.TaskView,
    ):
        found = [root]
    else:
        raise ConfigError(f"{task} is an operation, not a task; see `budgetguard trace {task}`")
    if as_json:
        return print_json(found[0] if task else found)
    if not found:
        return say("There are no tasks.")
    return _print_trees(found, is_whole=task is not None)


@app.command()
def trace(
    context: typer.Context,
    id: Annotated[str, typer.Argument(help="A task's or an operation's id.")],
    limit: options.Limit = 200,
    as_json: AsJson = False,
) -> None:
    """Show a task's operations, or one operation's journal."""
    from budgetguard.reports import operations

    found = operations.trace(open_ledger(context), id, limit=limit or None)
    if as_json:
        print_json(found)
    elif isinstance(found, operations.TaskView):
        _print_trees([found], is_whole=True)
    else:
        _print_operation(found)


def _print_trees(roots: Sequence["TaskView"], *, is_whole: bool) -> None:
    """Lines and not a table, which in a narrow terminal would fold the names and break the ids."""
    lines: list[tuple[tuple[str, ...], Text]] = [(("Spent", "Open", "Cap"), plain("Task"))]
    lines += [line for root in roots for line in _lines(root, "", is_whole)]
    widths = [max(len(amounts[column]) for amounts, _ in lines) for column in range(3)]
    screen = console()
    for amounts, text in lines:
        figures = "".join(f"{amount:>{width}}  " for amount, width in zip(amounts, widths, strict=True))
        screen.print(plain(figures) + text, soft_wrap=True)


def _lines(task: "TaskView", indent: str, is_whole: bool) -> Iterator[tuple[tuple[str, ...], Text]]:
    def describe(name: Text, *facts: str | None) -> Text:
        return Text.assemble(indent, name, "  ", plain("  ".join(filter(None, facts)), "dim"))

    origin = () if indent else (task.tenant, moment(task.created_at))
    text = describe(plain(task.name or "(unnamed)", "bold"), task.state, *origin, task.id)
    for b in (task.balance, *task.other_currencies):
        amounts = b.spent, b.held + b.unknown or None, b.cap
        yield tuple("" if amount is None else money(amount, b.currency) for amount in amounts), text
        text = Text()
    for op in task.operations:
        amount, is_final = money(op.amount, op.currency), op.state in ("settled", "released")
        state = None if op.state == "settled" else op.state
        text = describe(plain(f"  · {op.model or op.name}"), state, op.remark and f"({op.remark})", op.id)
        yield (amount, "", "") if is_final else ("", amount, ""), text
    for child in task.children:
        yield from _lines(child, indent + "  ", is_whole)
    if task.is_cut and is_whole:
        yield ("", "", ""), plain(f"{indent}  and more (--limit 0 shows all)", "dim")


def _print_operation(op: "OperationView") -> None:
    facts = {name: getattr(op, name) for name in ("kind", "name", "state", "remark", "provider", "model")}
    facts |= {"hold": money(op.hold, op.currency), "amount": money(op.amount, op.currency)}
    facts |= {name: getattr(op, name) for name in ("tenant", "user", "cost_center", "task", "owner")}
    details = ((k, v if isinstance(v, str) else json.dumps(v)) for k, v in op.details.items())
    print_table(("Operation", op.id), (fact for fact in (*facts.items(), *details) if fact[1]))
    say()
    print_table(
        ("When", "Entry", ">Spent", ">Held", ">Unknown", "By", "Reason"),
        (
            (
                *(f"{line.at:%Y-%m-%d %H:%M:%S}", line.action),
                *(money(n, op.currency) if n else "" for n in (line.spent, line.held, line.unknown)),
                *(line.by, line.reason),
            )
            for line in op.journal
        ),
    )
