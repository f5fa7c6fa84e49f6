"""Admitting a new entry: one decision over its origins and its owner's limits."""

import os
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from budgetguard.config import Config
from budgetguard.errors import LimitExceeded, OperationConflict, Refused
from budgetguard.memory import deletion, dialects
from budgetguard.memory.access import Caller, Owner, digest
from budgetguard.memory.entry import TRUSTED_KIND, Entry, load
from budgetguard.memory.schema import entries, links, quarantines, totals
from budgetguard.memory.words import terms_of


class Draft(NamedTuple):
    id: str
    text: str
    kind: str
    source: str
    reach: str
    shelf: str
    seconds: float
    parents: list[str]
    stems: set[bytes]

    @property
    def bytes(self) -> int:
        return len(self.text.encode()) + len(self.source.encode())


def write(connection: sa.Connection, now: float, config: Config, caller: Caller, draft: Draft) -> Entry:
    is_it = entries.c.id == draft.id
    if not connection.scalar(sa.select(entries.c.id).where(is_it)):  # else a commit's reply was lost
        _check_origins(connection, now, caller, draft)
        _check_rate(connection, now, config, caller.owner)
        _make_room(connection, now, config, caller.owner, draft.bytes)
        _insert(connection, now, caller, draft)
    return load(connection, config.timezone, is_it)[0]


def _check_origins(connection: sa.Connection, now: float, caller: Caller, draft: Draft) -> None:
    origins = [digest("source", draft.source), *(digest("task", task) for task in caller.lineage)]
    barring = sa.select(quarantines.c.id, quarantines.c.of).where(
        quarantines.c.digest.in_(origins),
        quarantines.c.lifted_at.is_(None),
        quarantines.c.tenant.is_(None) | (quarantines.c.tenant == caller.owner.tenant),
    )
    if bar := connection.execute(barring).first():
        raise Refused(
            f"This {bar.of} is in quarantine, so nothing from it is remembered",
            remedy=f"if it is sound, run `budgetguard memory lift {bar.id}`",
        )
    if not draft.parents:
        return
    visible = sa.select(entries.c.id, entries.c.kind).where(
        entries.c.id.in_(draft.parents), caller.can_see(now)
    )
    kinds = {row.id: row.kind for row in connection.execute(visible)}
    for parent in draft.parents:
        if parent not in kinds:
            raise OperationConflict(
                f"Nothing can be derived from {parent!r}: it is deleted, expired, quarantined or out of"
                " this task's reach; recall again, and derive from what comes back"
            )
        if draft.kind == TRUSTED_KIND != kinds[parent]:
            raise Refused(
                f"A preference cannot be derived from the untrusted {kinds[parent]} {parent}",
                remedy='remember it with kind="summary"',
            )


def _check_rate(connection: sa.Connection, now: float, config: Config, owner: Owner) -> None:
    """Deleted entries count too, so forgetting buys no more writes."""
    recent = sa.select(sa.func.count(), sa.func.min(entries.c.created_at))
    count, oldest = connection.execute(
        recent.where(entries.c.owner == owner.key, entries.c.created_at > now - 60)
    ).one()
    if count >= config.memory.max_writes_per_minute:
        refusal = _limit_reached(config, owner, "max_writes_per_minute", "wait")
        refusal.resets_at = datetime.fromtimestamp(oldest + 60, config.timezone) if count else None
        raise refusal


def _make_room(connection: sa.Connection, now: float, config: Config, owner: Owner, size: int) -> None:
    def limit_passed() -> str | None:
        used = sa.select(totals.c.entries, totals.c.bytes).where(totals.c.key == owner.key)
        count, stored = connection.execute(used).first() or (0, 0)
        if count >= config.memory.max_entries:
            return "max_entries"
        return "max_bytes" if stored + size > config.memory.max_bytes else None

    if limit_passed():
        is_expired = (entries.c.expires_at <= now) & entries.c.quarantined_at.is_(None)
        deletion.delete(connection, now, owner.owns, is_expired)
        if limit := limit_passed():
            raise _limit_reached(config, owner, limit, "forget some entries")


def _limit_reached(config: Config, owner: Owner, limit: str, remedy: str) -> LimitExceeded:
    return LimitExceeded(
        f"The memory of {owner} allows {limit} = {getattr(config.memory, limit)}",
        budget=str(owner),
        limit=limit,
        remedy=f"{remedy}, or raise [memory] {limit}",
    )


def _insert(connection: sa.Connection, now: float, caller: Caller, draft: Draft) -> None:
    more = {"entries": totals.c.entries + 1, "bytes": totals.c.bytes + draft.bytes}
    count = dialects.upsert(connection, totals).on_conflict_do_update(index_elements=["key"], set_=more)
    for key in (caller.owner.key, draft.shelf):
        connection.execute(
            count, {"key": key, "entries": 1, "bytes": draft.bytes, "salt": os.urandom(16).hex()}
        )
    salt = connection.execute(sa.select(totals.c.salt).where(totals.c.key == draft.shelf)).scalar_one()
    connection.execute(entries.insert(), row_of(draft, caller.owner, caller.lineage[-1], salt, now))
    if draft.parents:
        connection.execute(
            links.insert(), [{"child": draft.id, "parent": parent} for parent in draft.parents]
        )


def row_of(draft: Draft, owner: Owner, task: str, salt: str, now: float) -> dict[str, object]:
    return {
        **{
            name: getattr(draft, name) for name in ("id", "text", "kind", "source", "reach", "shelf", "bytes")
        },
        **owner._asdict(),
        "owner": owner.key,
        "task": task,
        "source_digest": digest("source", draft.source),
        "terms": " ".join(terms_of(draft.stems, salt)),
        "created_at": now,
        "expires_at": now + draft.seconds,
        "due_at": now + draft.seconds,
    }
