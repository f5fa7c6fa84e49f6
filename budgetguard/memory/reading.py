"""Finding entries, and logging who was given them."""

from collections.abc import Iterable

import sqlalchemy as sa

from budgetguard.memory import dialects
from budgetguard.memory.access import Caller, is_current
from budgetguard.memory.deletion import TRACE_SECONDS
from budgetguard.memory.entry import Entry
from budgetguard.memory.schema import entries, reads, totals
from budgetguard.memory.words import terms_of


def search(
    connection: sa.Connection,
    now: float,
    caller: Caller,
    stems: set[bytes] | None,
    kind: str | None,
    limit: int,
) -> list[str]:
    """Ids of the entries with most of the stems, and among equals the newest. None matches every entry."""
    order = ["created_at", "number"] if stems is None else ["hits", "created_at", "number"]
    base = sa.select(entries.c.id, entries.c.created_at, entries.c.number).where(is_current(now))
    base = base.order_by(*map(sa.desc, order)).limit(limit)
    if kind:
        base = base.where(entries.c.kind == kind)
    shelves = sa.select(totals.c.key, totals.c.salt).where(totals.c.key.in_(caller.shelves))
    found: list[sa.RowMapping] = []
    # Shelf by shelf, for each has its own terms, and its own index range in the right order.
    for shelf, salt in connection.execute(shelves).all():
        query = base.where(entries.c.shelf == shelf)
        if stems is not None:
            query = dialects.with_terms(connection, query, terms_of(stems, salt))
        found += connection.execute(query).mappings().all()
    found.sort(key=lambda row: [row[name] for name in order], reverse=True)
    return [row["id"] for row in found[:limit]]


def log_reads(connection: sa.Connection, now: float, task: str, given: Iterable[Entry]) -> None:
    """One row for each entry and task, however often the task reads it."""
    insert = dialects.upsert(connection, reads)
    later = {"due_at": insert.excluded.due_at}
    rows = [
        {"entry": entry.id, "task": task, "first_at": now, "due_at": now + TRACE_SECONDS} for entry in given
    ]
    if rows:
        connection.execute(insert.on_conflict_do_update(index_elements=["entry", "task"], set_=later), rows)
