"""An entry as apps see it."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Literal

import sqlalchemy as sa

from budgetguard.memory.schema import entries, links

Kind = Literal["preference", "fact", "summary"]
Reach = Literal["task", "user", "tenant"]

TRUSTED_KIND = "preference"
_AS_STORED = ("id", "text", "kind", "source", "reach", "tenant", "user", "task")


@dataclass(frozen=True, kw_only=True)
class Entry:
    id: str
    text: str
    kind: Kind
    source: str
    trusted: bool
    """Whether the app vouches that the user said it. Even then it permits nothing."""
    reach: Reach
    tenant: str | None
    user: str | None
    task: str
    derived_from: tuple[str, ...]
    created_at: datetime
    expires_at: datetime
    quarantined: bool


def load(connection: sa.Connection, zone: tzinfo, *where: sa.ColumnElement[bool]) -> list[Entry]:
    """The entries that match, oldest first. The conditions must leave out deleted ones."""
    columns = (entries.c[name] for name in (*_AS_STORED, "created_at", "expires_at", "quarantined_at"))
    query = sa.select(entries.c.number, *columns).where(*where)
    rows = sorted(connection.execute(query), key=lambda row: row.number)
    parents = defaultdict(list)
    for child, parent in connection.execute(
        sa.select(links).join(entries, entries.c.id == links.c.child).where(*where)
    ):
        parents[child].append(parent)
    return [
        Entry(
            **{name: getattr(row, name) for name in _AS_STORED},
            trusted=row.kind == TRUSTED_KIND,
            derived_from=tuple(sorted(parents[row.id])),
            created_at=datetime.fromtimestamp(row.created_at, zone),
            expires_at=datetime.fromtimestamp(row.expires_at, zone),
            quarantined=row.quarantined_at is not None,
        )
        for row in rows
    ]
