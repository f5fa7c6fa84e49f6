"""Hiding entries, with all that was derived from them, and bringing them back."""

from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any

import sqlalchemy as sa

from budgetguard.errors import ConfigError
from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import tasks
from budgetguard.memory.access import digest, read
from budgetguard.memory.dialects import as_reference
from budgetguard.memory.schema import IS_KEPT, entries, holds, links, quarantines


@dataclass(frozen=True)
class Quarantine:
    id: str
    of: str
    """What `target` is: "entry", "source" or "task"."""
    target: str
    tenant: str | None
    reason: str
    by: str | None
    at: datetime
    entries: int
    lifted_at: datetime | None
    lifted_by: str | None


@dataclass(frozen=True)
class QuarantinedEntry:
    """Without its text, so that it is safe to show."""

    id: str
    kind: str
    source: str
    tenant: str | None
    user: str | None
    reason: str
    quarantined_at: datetime
    quarantine: str


def quarantined(ledger: Ledger, limit: int = 20) -> list[QuarantinedEntry]:
    """The entries that are in quarantine, newest first."""
    c = entries.c
    page = (
        sa.select(c.id, c.kind, c.source, c.tenant, c.user, c.quarantined_at, c.number)
        .where(c.quarantined_at.is_not(None), IS_KEPT)
        .order_by(c.quarantined_at.desc(), c.number.desc())
        .limit(max(limit, 0))
        .subquery()
    )
    reason, quarantine = (_earliest(column, page.c.id) for column in (quarantines.c.reason, quarantines.c.id))
    query = sa.select(page, reason.label("reason"), quarantine.label("quarantine"))
    query = query.order_by(page.c.quarantined_at.desc(), page.c.number.desc())
    return [
        QuarantinedEntry(
            *(row.id, row.kind, row.source, row.tenant, row.user, row.reason),
            datetime.fromtimestamp(row.quarantined_at, ledger.config.timezone),
            row.quarantine,
        )
        for row in read(ledger, lambda connection, _: connection.execute(query).all())
    ]


def _earliest(column: sa.Column[Any], entry: sa.ColumnElement[str]) -> sa.ScalarSelect[Any]:
    """A column of the first quarantine that still holds an entry."""
    holding = (
        sa.select(column).join(holds, holds.c.quarantine == quarantines.c.id).where(holds.c.entry == entry)
    )
    return holding.order_by(quarantines.c.at, quarantines.c.id).limit(1).scalar_subquery()


def standing(ledger: Ledger) -> list[Quarantine]:
    zone = ledger.config.timezone
    return read(ledger, lambda connection, _: listed(connection, zone, quarantines.c.lifted_at.is_(None)))


def listed(connection: sa.Connection, zone: tzinfo, *where: sa.ColumnElement[bool]) -> list[Quarantine]:
    kept = sa.select(sa.func.count()).select_from(holds).join(entries, entries.c.id == holds.c.entry)
    count = kept.where(holds.c.quarantine == quarantines.c.id, IS_KEPT).scalar_subquery()
    query = sa.select(quarantines, count.label("entries")).where(*where).order_by(quarantines.c.at.desc())
    return [
        Quarantine(
            *(row.id, row.of, row.target, row.tenant, row.reason, row.by),
            datetime.fromtimestamp(row.at, zone),
            row.entries,
            row.lifted_at and datetime.fromtimestamp(row.lifted_at, zone),
            row.lifted_by,
        )
        for row in connection.execute(query)
    ]


def with_derived(*where: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """The ids of the entries that match and of all their descendants, also through deleted ones."""
    family = sa.select(entries.c.id).where(*where).cte("family", recursive=True, nesting=True)
    family = family.union(sa.select(links.c.child).join(family, links.c.parent == family.c.id))
    return sa.select(family.c.id)


def held_by(quarantine: str) -> sa.Select[Any]:
    return sa.select(holds.c.entry).where(holds.c.quarantine == quarantine)


def impose(connection: sa.Connection, now: float, id: str, of: str, target: str, **terms: str | None) -> None:
    if connection.scalar(sa.select(quarantines.c.id).where(quarantines.c.id == id)):
        return  # a commit's reply was lost
    named = _named(connection, of, target)
    if terms["tenant"] is not None:
        named &= entries.c.tenant == terms["tenant"]
    row = {"id": id, "of": of, "target": target, "digest": digest(of, target), "at": now}
    connection.execute(quarantines.insert(), row | terms)
    found = with_derived(named).add_columns(sa.literal(id))
    connection.execute(holds.insert().from_select(["entry", "quarantine"], found))
    newly_held = entries.c.id.in_(held_by(id)), entries.c.quarantined_at.is_(None)
    connection.execute(entries.update().where(*newly_held).values(quarantined_at=now))


def _named(connection: sa.Connection, of: str, target: str) -> sa.ColumnElement[bool]:
    if of == "source":  # which may be barred before it has written anything
        return entries.c.source_digest == digest(of, target)
    named = entries.c.id == target
    known: sa.ColumnElement[bool] = sa.exists().where(named)
    if of == "task":
        tree = sa.select(tasks.c.key).where(tasks.c.key == target).cte("tree", recursive=True, nesting=True)
        tree = tree.union_all(
            sa.select(tasks.c.key).join(tree, tasks.c.parent == as_reference(connection, tree.c.key))
        )
        own = sa.select(sa.literal(target))  # the ledger may have pruned the task
        named = entries.c.task.in_(sa.union_all(sa.select(sa.select(tree).subquery()), own))
        known = sa.exists().where(tasks.c.key == target) | sa.exists().where(entries.c.task == target)
    if not connection.scalar(sa.select(known)):
        raise ConfigError(f"There is no {of} {target!r} in the ledger")
    return named


def lift(connection: sa.Connection, now: float, id: str, by: str | None) -> int:
    """Returns how many entries came out of quarantine."""
    is_named = (quarantines.c.id == id) | (quarantines.c.digest == digest("entry", id))
    named = connection.scalars(sa.select(quarantines.c.id).where(is_named)).all()
    if not named:
        other = connection.scalar(sa.select(holds.c.quarantine).where(holds.c.entry == id))
        hint = f"; the entry is held by {other}, so lift that" if other else ""
        raise ConfigError(f"There is no quarantine {id!r}{hint}")
    standing = quarantines.c.id.in_(named), quarantines.c.lifted_at.is_(None)
    connection.execute(quarantines.update().where(*standing).values(lifted_at=now, lifted_by=by))
    is_ours = holds.c.quarantine.in_(named)
    is_held_otherwise = sa.exists().where(holds.c.entry == entries.c.id, ~is_ours)
    freed = entries.c.id.in_(sa.select(holds.c.entry).where(is_ours)), ~is_held_otherwise
    count = connection.execute(sa.select(sa.func.count()).where(*freed, IS_KEPT)).scalar_one()
    woken = sa.func.coalesce(entries.c.due_at, now)  # what fell due meanwhile was left waiting
    connection.execute(entries.update().where(*freed).values(quarantined_at=None, due_at=woken))
    connection.execute(holds.delete().where(is_ours))
    return count
