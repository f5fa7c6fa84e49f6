"""Who read an entry, and what they paid for afterwards."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from budgetguard.errors import ConfigError
from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import Record, entries_within, journal, operations, select_rows, tasks
from budgetguard.ledger.transaction import decode_rows
from budgetguard.memory.access import read
from budgetguard.memory.entry import Entry, load
from budgetguard.memory.quarantine import held_by, with_derived
from budgetguard.memory.schema import IS_KEPT, entries, quarantines, reads
from budgetguard.reports.operations import OperationView, view_of


@dataclass(frozen=True)
class Reader:
    task: str
    name: str | None
    parent: str | None
    tenant: str | None
    user: str | None
    first_read_at: datetime
    read: tuple[str, ...]
    operations: tuple[OperationView, ...]
    """What it and its descendants reserved or sent after that first read."""


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]
    readers: tuple[Reader, ...]
    spent: dict[str, Decimal]
    """By currency, with each operation once. It includes what is still held or unknown."""


def ids_under(connection: sa.Connection, id: str, *, derived: bool) -> sa.Select[Any]:
    """The entries that the id of a quarantine or of an entry stands for."""
    quarantine = connection.execute(sa.select(quarantines.c.lifted_at).where(quarantines.c.id == id)).first()
    if quarantine and quarantine.lifted_at:
        raise ConfigError(f"The quarantine {id} was lifted, and holds no entries; name an entry")
    if quarantine:
        return held_by(id)
    own = sa.select(entries.c.id).where(entries.c.id == id).correlate(None)
    if not connection.scalar(own):
        raise ConfigError(f"There is no entry or quarantine {id!r} in the ledger")
    return with_derived(entries.c.id == id) if derived else own


def readers(ledger: Ledger, id: str) -> list[str]:
    def work(connection: sa.Connection, _: float) -> list[str]:
        query = sa.select(reads.c.task).where(reads.c.entry.in_(ids_under(connection, id, derived=False)))
        return list(dict.fromkeys(connection.scalars(query.order_by(reads.c.first_at, reads.c.task))))

    return read(ledger, work)


def report(ledger: Ledger, id: str) -> Report:
    zone = ledger.config.timezone

    def work(connection: sa.Connection, _: float) -> Report:
        ids = ids_under(connection, id, derived=True)
        logged = sa.select(reads, *tasks.c["name", "parent", "tenant", "user"]).where(reads.c.entry.in_(ids))
        logged = logged.outerjoin(tasks, tasks.c.key == reads.c.task).order_by(
            reads.c.first_at, reads.c.entry
        )
        by_task = defaultdict(list)
        for row in connection.execute(logged):
            by_task[row.task].append(row)
        paid = _paid_afterwards(connection, ledger, ids)
        spent: dict[str, Decimal] = {}
        for view in {view.id: view for views in paid.values() for view in views}.values():
            spent[view.currency] = spent.get(view.currency, 0) + view.amount
        found = (
            Reader(
                *(task, rows[0].name, rows[0].parent, rows[0].tenant, rows[0].user),
                first_read_at=datetime.fromtimestamp(rows[0].first_at, zone),
                read=tuple(row.entry for row in rows),
                operations=tuple(paid.get(task, ())),
            )
            for task, rows in by_task.items()
        )
        return Report(tuple(load(connection, zone, entries.c.id.in_(ids), IS_KEPT)), tuple(found), spent)

    ledger.catch_up()
    return read(ledger, work)


def _paid_afterwards(
    connection: sa.Connection, ledger: Ledger, ids: sa.Select[Any]
) -> dict[str, list[OperationView]]:
    first = sa.select(reads.c.task.label("reader"), sa.func.min(reads.c.first_at).label("at"), reads.c.task)
    tree = first.where(reads.c.entry.in_(ids)).group_by(reads.c.task).cte("tree", recursive=True)
    children = sa.select(tree.c.reader, tree.c.at, tasks.c.key)
    tree = tree.union_all(children.join(tree, tasks.c.parent == tree.c.task))
    sent_later = sa.exists().where(
        entries_within(operations.c.key), journal.c.action == "submitted", journal.c.at >= tree.c.at
    )
    query = (
        select_rows(Record)
        .add_columns(tree.c.reader)
        .join_from(operations, tree, operations.c.task == tree.c.task)
        .where((operations.c.reserved_at >= tree.c.at) | sent_later)
        .order_by(operations.c.reserved_at)
    )
    rows, tx = connection.execute(query).all(), ledger.view(connection)
    paid = defaultdict(list)
    for row, record in zip(rows, decode_rows(Record, (row[:-1] for row in rows)), strict=True):
        paid[row.reader].append(view_of(tx, record))
    return paid
