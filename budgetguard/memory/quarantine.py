"""Hiding entries, with all that was derived from them, and bringing them back."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any

import sqlalchemy as sa

from budgetguard.errors import ConfigError
from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import tasks
from budgetguard.memory.access import digest, read
from budgetguard.memory.dialects import upsert
from budgetguard.memory.schema import IS_KEPT, entries, holds, links, quarantines

_PAGE = 500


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
    row = {"id": id, "of": of, "target": target, "digest": digest(of, target), "at": now}
    connection.execute(quarantines.insert(), row | terms)
    in_tenant = sa.true() if terms["tenant"] is None else entries.c.tenant == terms["tenant"]
    for named in _named(connection, of, target):
        # Without a WHERE, SQLite would take the ON CONFLICT for part of a join.
        found = with_derived(named, in_tenant).add_columns(sa.literal(id)).where(sa.true())
        hold = upsert(connection, holds).from_select(["entry", "quarantine"], found)
        connection.execute(hold.on_conflict_do_nothing())
    newly_held = entries.c.id.in_(held_by(id)), entries.c.quarantined_at.is_(None)
    connection.execute(entries.update().where(*newly_held).values(quarantined_at=now))


def _named(connection: sa.Connection, of: str, target: str) -> list[sa.ColumnElement[bool]]:
    """Conditions that together match the entries that a quarantine names."""
    if of == "source":  # which may be barred before it has written anything
        return [entries.c.source_digest == digest(of, target)]
    if of == "task" and (subtree := _subtree(connection, target)):
        return [entries.c.task.in_(subtree[i : i + _PAGE]) for i in range(0, len(subtree), _PAGE)]
    named = entries.c["id" if of == "entry" else "task"] == target  # the ledger may have pruned the task
    if not connection.scalar(sa.select(sa.exists().where(named))):
        raise ConfigError(f"There is no {of} {target!r} in the ledger")
    return [named]


def _subtree(connection: sa.Connection, task: str) -> Sequence[str]:
    """Fetched apart, for PostgreSQL would overestimate it and scan every entry."""
    tree = sa.select(tasks.c.key).where(tasks.c.key == task).cte("tree", recursive=True)
    children = sa.select(tasks.c.key).join(tree, tasks.c.parent == tree.c.key)
    return connection.scalars(sa.select(tree.union_all(children))).all()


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
