"""Finding operations: one by one, in the queues, and as the trace of a task."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from budgetguard.config import model_family
from budgetguard.errors import ConfigError
from budgetguard.ledger import Ledger, controls
from budgetguard.ledger.budgets import read_balance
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
from budgetguard.ledger.transaction import Transaction
from budgetguard.money import to_decimal
from budgetguard.reports.reading import R, Snapshot, local, read
from budgetguard.reports.views import ApprovalView as ApprovalView
from budgetguard.reports.views import JournalLine as JournalLine
from budgetguard.reports.views import OperationView as OperationView
from budgetguard.reports.views import TaskView as TaskView

_SAME_AS_RECORD = (
    *("kind", "name", "state", "basis", "currency", "provider", "model", "tenant", "user", "cost_center"),
    *("task", "overrun", "assumed", "review", "details"),
)


def waiting(now: float) -> sa.ColumnElement[bool]:
    """A dead worker's operation turns unknown only at the next write, which a reader does not make."""
    is_overdue = (operations.c.state == "submitted") & (operations.c.due_at <= now)
    return operations.c.due_at.is_not(None) & (
        (operations.c.state == "unknown") | operations.c.review | is_overdue
    )


def queue(
    ledger: Ledger,
    *,
    tenant: str | None = None,
    provider: str | None = None,
    model: str | None = None,
    older_than: timedelta | None = None,
    review: bool | None = None,
    limit: int | None = None,
) -> list[OperationView]:
    """What waits for evidence or a person, oldest first: unknown outcomes, and purchases above their hold."""

    def query(snapshot: Snapshot) -> list[OperationView]:
        now = snapshot.tx.now
        found = select_rows(Record).where(waiting(now), *named(tenant=tenant, provider=provider, model=model))
        if older_than is not None:
            found = found.where(operations.c.reserved_at <= now - older_than.total_seconds())
        if review is not None:
            found = found.where(operations.c.review == review)
        records = snapshot.rows(Record, found.order_by(operations.c.reserved_at).limit(limit))
        return [view_of(snapshot.tx, record) for record in records]

    return read(ledger, query)


def by_ids(ledger: Ledger, ids: Sequence[str]) -> list[OperationView]:
    def query(snapshot: Snapshot) -> list[OperationView]:
        snapshot.tx.load((Record, storable(id)) for id in ids)
        records = {id: snapshot.tx.get(Record, storable(id)) for id in ids}
        if missing := [id for id, record in records.items() if not record]:
            raise ConfigError(f"There is no operation {missing[0]!r} in the ledger")
        return [view_of(snapshot.tx, record) for record in records.values() if record]

    return read(ledger, query)


def named(**names: str | None) -> list[sa.ColumnElement[bool]]:
    """Conditions on an operation's tenant, model and so on, which match as budgets and switches do."""
    given = {column: storable(name) for column, name in names.items() if name is not None}
    return [
        sa.func.lower(operations.c.provider) == sa.func.lower(name)
        if column == "provider"
        else operations.c[column] == (model_family(name) if column == "model" else name)
        for column, name in given.items()
    ]


def pending(now: float) -> sa.ColumnElement[bool]:
    is_live = (approvals.c.expires_at > now) & (approvals.c.period_ends_at > now)
    return (approvals.c.state == "requested") & is_live


def pending_approvals(ledger: Ledger, *, limit: int | None = None) -> list[ApprovalView]:
    def query(snapshot: Snapshot) -> list[ApprovalView]:
        found = select_rows(Approval).where(pending(snapshot.tx.now)).order_by(approvals.c.requested_at)
        return [
            ApprovalView(
                *(row.key, row.operation, row.name, row.provider, row.tenant, row.user, row.task),
                *(to_decimal(row.maximum), row.currency, snapshot.local(row.requested_at)),
                snapshot.local(min(row.expires_at, row.period_ends_at)),
            )
            for row in snapshot.rows(Approval, found.limit(limit))
        ]

    return read(ledger, query)


def trace(
    ledger: Ledger, id: str, *, with_operations: bool = True, limit: int | None = None
) -> TaskView | OperationView:
    """All that a task and its descendants did, or the history of one operation.

    `limit` bounds the descendants and operations together.
    """

    def query(snapshot: Snapshot) -> TaskView | OperationView:
        tx = snapshot.tx
        if lineage := lineage_of(tx, storable(id)):
            is_cancelled = any(controls.stop_at(tx, scope("task", node.key)) for node in lineage[:-1])
            return _Walk(snapshot, with_operations, limit).view(lineage[-1], is_cancelled)
        if record := tx.get(Record, storable(id)):
            return view_of(snapshot.tx, record, _journal(snapshot, record.key))
        raise ConfigError(f"There is no task or operation {id!r} in the ledger")

    return read(ledger, query)


def recent_tasks(ledger: Ledger, limit: int | None) -> list[TaskView]:
    """The newest root tasks, without their subtrees."""
    # Ordering by the parent too lets PostgreSQL walk the index, where it would otherwise sort every root.
    newest = tasks.c.parent.desc(), tasks.c.created_at.desc()
    roots = select_rows(TaskNode).where(tasks.c.parent.is_(None)).order_by(*newest).limit(limit)

    def query(snapshot: Snapshot) -> list[TaskView]:
        walk = _Walk(snapshot, with_operations=False, room=0)
        return walk.views(snapshot.rows(TaskNode, roots), is_cancelled=False)

    return read(ledger, query)


class _Walk:
    """Reads subtrees until it has no room for more rows."""

    def __init__(self, snapshot: Snapshot, with_operations: bool, room: int | None) -> None:
        self._snapshot, self._with_operations, self._room = snapshot, with_operations, room
        self._currencies = [account.currency for account in snapshot.service_accounts()]

    def views(self, nodes: list[TaskNode], is_cancelled: bool) -> list[TaskView]:
        scopes = [scope("task", node.key) for node in nodes]
        self._snapshot.tx.load((Control, own.key) for own in scopes)
        self._snapshot.tx.load((Account, own.account_key(c)) for own in scopes for c in self._currencies)
        return [self.view(node, is_cancelled) for node in nodes]

    def view(self, node: TaskNode, is_cancelled: bool) -> TaskView:
        snapshot, tx, own = self._snapshot, self._snapshot.tx, scope("task", node.key)
        is_cancelled = is_cancelled or bool(controls.stop_at(tx, own))
        below = select_rows(TaskNode).where(tasks.c.parent == node.key).order_by(tasks.c.created_at)
        done = select_rows(Record).where(operations.c.task == node.key).order_by(operations.c.reserved_at)
        children, more_children = self._take(TaskNode, below)
        records, more_records = self._take(Record, done) if self._with_operations else ([], False)
        balance = read_balance(tx, own)
        others = (
            c for c in self._currencies if c != balance.currency and tx.get(Account, own.account_key(c))
        )
        return TaskView(
            *(node.key, node.name, node.parent, node.tenant, node.user),
            state="cancelled" if is_cancelled else node.state,
            limits=node.limits,
            created_at=snapshot.local(node.created_at),
            balance=balance,
            operations=tuple(view_of(snapshot.tx, r, _journal(snapshot, r.key)) for r in records),
            children=tuple(self.views(children, is_cancelled)),
            other_currencies=tuple(read_balance(tx, own, currency=currency) for currency in others),
            is_cut=more_children or more_records,
        )

    def _take(self, row_type: type[R], query: sa.Select[Any]) -> tuple[list[R], bool]:
        if self._room is None:
            return self._snapshot.rows(row_type, query), False
        found = self._snapshot.rows(row_type, query.limit(self._room + 1))
        taken = found[: self._room]
        self._room -= len(taken)
        return taken, len(found) > len(taken)


def view_of(tx: Transaction, record: Record, journal: Sequence[JournalLine] = ()) -> OperationView:
    sections = (tx.config.budget_for(s.kind, s.name) for s in reversed(scopes_of(record)) if s.kind != "task")
    return OperationView(
        id=record.key,
        **{field: getattr(record, field) for field in _SAME_AS_RECORD},
        hold=to_decimal(record.hold),
        amount=to_decimal(record.amount),
        owner=next((section.owner for section in sections if section and section.owner), None),
        reserved_at=local(tx, record.reserved_at),
        age=timedelta(seconds=round(max(tx.now - record.reserved_at, 0))),
        journal=tuple(journal),
    )


def _journal(snapshot: Snapshot, subject: str) -> tuple[JournalLine, ...]:
    return tuple(
        JournalLine(
            *(snapshot.local(e.at), e.action, to_decimal(e.spent), to_decimal(e.held), to_decimal(e.unknown)),
            *(e.by, e.reason),
        )
        for e in snapshot.rows(Entry, entries_of(subject))
    )
