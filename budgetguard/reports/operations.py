"""Operations as people see them: one by one, in the queues, and as the trace of a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, TypeVar

import sqlalchemy as sa

from budgetguard.errors import ConfigError
from budgetguard.ledger import Ledger, controls
from budgetguard.ledger.budgets import Balance, read_balance
from budgetguard.ledger.schema import (
    Account,
    Approval,
    Control,
    Entry,
    Record,
    TaskNode,
    approvals,
    entries_of,
    operations,
    select_rows,
    tasks,
)
from budgetguard.ledger.scopes import scope, scopes_of, storable
from budgetguard.ledger.task_tree import lineage_of
from budgetguard.ledger.transaction import Transaction, decode_rows
from budgetguard.money import USD, to_decimal

T = TypeVar("T")


@dataclass(frozen=True)
class JournalLine:
    at: datetime
    action: str
    spent: Decimal
    held: Decimal
    unknown: Decimal
    by: str | None
    reason: str | None


@dataclass(frozen=True)
class OperationView:
    id: str
    kind: str
    name: str | None
    state: str
    basis: str
    hold: Decimal
    amount: Decimal
    currency: str
    provider: str | None
    model: str | None
    tenant: str | None
    user: str | None
    cost_center: str | None
    task: str | None
    owner: str | None
    overrun: bool
    assumed: bool
    review: bool
    reserved_at: datetime
    age: timedelta
    details: dict[str, Any]
    journal: tuple[JournalLine, ...] = ()


@dataclass(frozen=True)
class TaskView:
    """A task with its subtree. Its balance includes its descendants; its operations are its own."""

    id: str
    name: str | None
    parent: str | None
    tenant: str | None
    user: str | None
    state: str
    limits: dict[str, float]
    created_at: datetime
    balance: Balance
    operations: tuple[OperationView, ...]
    children: tuple["TaskView", ...]


@dataclass(frozen=True)
class ApprovalView:
    id: str
    operation: str
    name: str
    provider: str | None
    tenant: str | None
    user: str | None
    task: str | None
    maximum: Decimal
    currency: str
    requested_at: datetime
    expires_at: datetime


def queue(ledger: Ledger, *, tenant: str | None = None, limit: int | None = None) -> list[OperationView]:
    """What waits for evidence or a person, oldest first: unknown outcomes, and purchases above their hold."""
    waits = operations.c.due_at.is_not(None) & ((operations.c.state == "unknown") | operations.c.review)
    query = select_rows(Record).where(waits).order_by(operations.c.reserved_at).limit(limit)
    if tenant is not None:
        query = query.where(operations.c.tenant == storable(tenant))

    def read(connection: sa.Connection) -> list[OperationView]:
        tx = ledger.view(connection)
        return [view_of(tx, record) for record in decode_rows(Record, connection.execute(query))]

    return _read(ledger, read)


def pending_approvals(ledger: Ledger) -> list[ApprovalView]:
    def read(connection: sa.Connection) -> list[ApprovalView]:
        tx = ledger.view(connection)
        is_live = (approvals.c.expires_at > tx.now) & (approvals.c.period_ends_at > tx.now)
        query = (
            select_rows(Approval)
            .where(approvals.c.state == "requested", is_live)
            .order_by(approvals.c.requested_at)
        )
        return [
            ApprovalView(
                *(row.key, row.operation, row.name, row.provider, row.tenant, row.user, row.task),
                *(to_decimal(row.maximum), row.currency, _local(tx, row.requested_at)),
                _local(tx, min(row.expires_at, row.period_ends_at)),
            )
            for row in decode_rows(Approval, connection.execute(query))
        ]

    return _read(ledger, read)


def journal_of(ledger: Ledger, subject: str) -> tuple[JournalLine, ...]:
    """The entries of an operation or approval, by id, or of a scope, by its key."""
    return _read(ledger, lambda connection: _journal(connection, ledger.view(connection), subject))


def trace(ledger: Ledger, id: str, *, with_operations: bool = True) -> TaskView | OperationView:
    """All that a task and its descendants did, or the history of one operation."""

    def read(connection: sa.Connection) -> TaskView | OperationView:
        tx = ledger.view(connection)
        if lineage := lineage_of(tx, storable(id)):
            is_cancelled = any(controls.stop_at(tx, scope("task", node.key)) for node in lineage[:-1])
            return _task_view(connection, tx, lineage[-1], is_cancelled, with_operations)
        if record := tx.get(Record, storable(id)):
            return view_of(tx, record, _journal(connection, tx, record.key))
        raise ConfigError(f"There is no task or operation {id!r} in the ledger")

    return _read(ledger, read)


def view_of(tx: Transaction, record: Record, journal: Sequence[JournalLine] = ()) -> OperationView:
    sections = (tx.config.budget_for(s.kind, s.name) for s in reversed(scopes_of(record)) if s.kind != "task")
    same = (
        "kind",
        "name",
        "state",
        "basis",
        "currency",
        "provider",
        "model",
        "tenant",
        "user",
        "cost_center",
    )
    return OperationView(
        id=record.key,
        **{
            field: getattr(record, field)
            for field in (*same, "task", "overrun", "assumed", "review", "details")
        },
        hold=to_decimal(record.hold),
        amount=to_decimal(record.amount),
        owner=next((section.owner for section in sections if section and section.owner), None),
        reserved_at=_local(tx, record.reserved_at),
        age=timedelta(seconds=round(max(tx.now - record.reserved_at, 0))),
        journal=tuple(journal),
    )


def _task_view(
    connection: sa.Connection, tx: Transaction, node: TaskNode, is_cancelled: bool, with_operations: bool
) -> TaskView:
    own = scope("task", node.key)
    is_cancelled = is_cancelled or bool(controls.stop_at(tx, own))
    below = select_rows(TaskNode).where(tasks.c.parent == node.key).order_by(tasks.c.created_at)
    children = decode_rows(TaskNode, connection.execute(below))
    scopes = [scope("task", child.key) for child in children]
    tx.load(
        read for s in scopes for read in ((TaskNode, s.name), (Control, s.key), (Account, s.account_key(USD)))
    )
    done = select_rows(Record).where(operations.c.task == node.key).order_by(operations.c.reserved_at)
    records = decode_rows(Record, connection.execute(done)) if with_operations else []
    return TaskView(
        *(node.key, node.name, node.parent, node.tenant, node.user),
        state="cancelled" if is_cancelled else node.state,
        limits=node.limits,
        created_at=_local(tx, node.created_at),
        balance=read_balance(tx, own),
        operations=tuple(view_of(tx, record, _journal(connection, tx, record.key)) for record in records),
        children=tuple(
            _task_view(connection, tx, child, is_cancelled, with_operations) for child in children
        ),
    )


def _journal(connection: sa.Connection, tx: Transaction, subject: str) -> tuple[JournalLine, ...]:
    return tuple(
        JournalLine(
            _local(tx, e.at),
            e.action,
            to_decimal(e.spent),
            to_decimal(e.held),
            to_decimal(e.unknown),
            e.by,
            e.reason,
        )
        for e in decode_rows(Entry, connection.execute(entries_of(subject)))
    )


def _local(tx: Transaction, moment: float) -> datetime:
    return datetime.fromtimestamp(moment, tx.config.timezone)


def _read(ledger: Ledger, query: Callable[[sa.Connection], T]) -> T:
    ledger.catch_up()
    return ledger.database.read(query)
