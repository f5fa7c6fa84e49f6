"""Deleting text, and sweeping away what has expired."""

from collections import Counter
from dataclasses import dataclass

import sqlalchemy as sa

from budgetguard.ledger import Ledger
from budgetguard.memory import dialects
from budgetguard.memory.access import Owner, change
from budgetguard.memory.schema import IS_KEPT, entries, holds, links, reads, totals

TRACE_SECONDS = 90 * 86_400  # how long reads, and stubs of deleted entries, are there for an inquiry
_SLACK_SECONDS = 60  # lets what is due gather, for a sweep holds up all of memory
_ENTRIES_PER_SWEEP, _READS_PER_SWEEP = 200, 2000  # more than one call adds, so sweeps keep up


@dataclass(frozen=True)
class Erased:
    deleted: int
    kept_as_evidence: int


def delete(connection: sa.Connection, now: float, *where: sa.ColumnElement[bool]) -> int:
    """Turn the entries that match into stubs. The conditions must leave out deleted ones."""
    counts, sizes = Counter[str](), Counter[str]()
    going = sa.select(entries.c.owner, entries.c.shelf, entries.c.bytes).where(*where)
    for owner, shelf, size in (rows := connection.execute(going).all()):
        counts.update((owner, shelf))
        sizes.update({owner: size, shelf: size})
    if not rows:
        return 0
    blanks = dict.fromkeys(("shelf", "user", "source", "terms", "text"), sa.null())
    connection.execute(entries.update().where(*where).values(**blanks, due_at=now + TRACE_SECONDS))
    changes = [{"total": key, "count": count, "size": sizes[key]} for key, count in counts.items()]
    is_it = totals.c.key == sa.bindparam("total")
    less = {
        "entries": totals.c.entries - sa.bindparam("count"),
        "bytes": totals.c.bytes - sa.bindparam("size"),
    }
    connection.execute(totals.update().where(is_it).values(less), changes)
    connection.execute(totals.delete().where(is_it, totals.c.entries == 0), changes)  # and with it the salt
    return len(rows)


def erase(ledger: Ledger, owner: Owner, *, with_evidence: bool = False) -> Erased:
    def work(connection: sa.Connection, now: float) -> Erased:
        deleted = delete(
            connection, now, owner.owns, sa.true() if with_evidence else entries.c.quarantined_at.is_(None)
        )
        return Erased(deleted, connection.execute(sa.select(sa.func.count()).where(owner.owns)).scalar_one())

    erased = change(ledger, owner.lock, work)
    dialects.empty_log(ledger.database)
    return erased


_OVERDUE = sa.select(
    *(
        sa.select(sa.func.min(table.c.due_at)).where(table.c.due_at.is_not(None)).scalar_subquery()
        for table in (entries, reads)
    )
)


def is_overdue(connection: sa.Connection, now: float) -> bool:
    return any(due is not None and due <= now - _SLACK_SECONDS for due in connection.execute(_OVERDUE).one())


def sweep(connection: sa.Connection, now: float) -> tuple[int, bool]:
    """Act on a page of what is due. Returns how many entries expired, and whether anything was due."""
    page = sa.select(entries.c.id).where(entries.c.due_at <= now).order_by(entries.c.due_at)
    due = connection.scalars(page.limit(_ENTRIES_PER_SWEEP)).all()
    expired = 0
    if due:
        is_due = entries.c.id.in_(due)
        # Evidence, and a stub that others were derived from, wait until a lift or a child's end wakes them.
        connection.execute(entries.update().where(is_due).values(due_at=None))
        is_free = is_due & entries.c.quarantined_at.is_(None)
        _drop_stubs(connection, now, is_free)
        expired = delete(connection, now, is_free, entries.c.text.is_not(None))
    return expired, _sweep_reads(connection, now) or bool(due)


def _drop_stubs(connection: sa.Connection, now: float, among: sa.ColumnElement[bool]) -> None:
    is_needed = sa.exists().where(links.c.parent == entries.c.id)
    stubs = connection.scalars(sa.select(entries.c.id).where(among, ~IS_KEPT, ~is_needed)).all()
    parents = sa.select(links.c.parent).where(links.c.child.in_(stubs))
    waiting = entries.c.id.in_(parents), entries.c.due_at.is_(None), ~IS_KEPT
    connection.execute(entries.update().where(*waiting).values(due_at=now))
    connection.execute(links.delete().where(links.c.child.in_(stubs)))
    connection.execute(entries.delete().where(entries.c.id.in_(stubs)))


def _sweep_reads(connection: sa.Connection, now: float) -> bool:
    page = sa.select(reads.c.entry, reads.c.task).where(reads.c.due_at <= now).order_by(reads.c.due_at)
    is_due = sa.tuple_(reads.c.entry, reads.c.task).in_(page.limit(_READS_PER_SWEEP).correlate(None))
    is_evidence = sa.exists().where(holds.c.entry == reads.c.entry)
    kept = connection.execute(reads.update().where(is_due, is_evidence).values(due_at=now + TRACE_SECONDS))
    return bool(kept.rowcount + connection.execute(reads.delete().where(is_due, ~is_evidence)).rowcount)
