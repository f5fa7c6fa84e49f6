"""Memory's tables. They have their own metadata, so that the money path never loads them."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import TSVECTOR

metadata = sa.MetaData()

_KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")  # on SQLite, the row id that FTS5 needs


def _required(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def _optional(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name, kind in types.items()]


def _table(name: str, key: str, *columns: sa.Column[Any]) -> sa.Table:
    primary = sa.PrimaryKeyConstraint(*key.split())
    return sa.Table(f"budgetguard_memory_{name}", metadata, *columns, primary)


def _index(table: sa.Table, name: str, columns: str, where_set: str = "", *, unique: bool = False) -> None:
    where = sa.and_(*(table.c[c].is_not(None) for c in where_set.split())) if where_set else None
    indexed = (table.c[column] for column in columns.split())
    sa.Index(f"{table.name}_{name}", *indexed, unique=unique, sqlite_where=where, postgresql_where=where)


# A deleted entry stays for a while as a stub, with no shelf, user, source, terms or text, so that a
# quarantine still finds what was derived from it. `due_at` is when the sweep next looks at a row.
entries = _table(
    "entries",
    "number",
    *_required(number=_NUMBER, id=_KEY, owner=_KEY, kind=sa.Text, reach=sa.Text, task=_KEY),
    *_required(source_digest=_KEY, bytes=sa.BigInteger, created_at=sa.Double, expires_at=sa.Double),
    *_optional(due_at=sa.Double, quarantined_at=sa.Double, shelf=_KEY, tenant=sa.Text, user=sa.Text),
    *_optional(source=sa.Text, terms=sa.Text().with_variant(TSVECTOR(), "postgresql"), text=sa.Text),
)
_index(entries, "id", "id", unique=True)
_index(entries, "shelf", "shelf created_at number", "shelf")
_index(entries, "written", "owner created_at")
_index(entries, "kept", "owner expires_at", "shelf")
_index(entries, "source", "source_digest")
_index(entries, "task", "task")
_index(entries, "due", "due_at", "due_at")
_index(entries, "quarantined", "quarantined_at number", "quarantined_at shelf")

IS_KEPT = entries.c.shelf.is_not(None)

# One row for each owner and each shelf that has entries. A shelf's salt keys its search terms.
totals = _table(
    "totals", "key", *_required(key=_KEY, entries=sa.BigInteger, bytes=sa.BigInteger, salt=sa.Text)
)

links = _table("links", "child parent", *_required(child=_KEY, parent=_KEY))
_index(links, "parent", "parent")

reads = _table("reads", "entry task", *_required(entry=_KEY, task=_KEY, first_at=sa.Double, due_at=sa.Double))
_index(reads, "due", "due_at")

quarantines = _table(
    "quarantines",
    "id",
    *_required(id=_KEY, of=sa.Text, target=sa.Text, digest=_KEY, reason=sa.Text, at=sa.Double),
    *_optional(tenant=sa.Text, by=sa.Text, lifted_at=sa.Double, lifted_by=sa.Text),
)
_index(quarantines, "digest", "digest")

# Quarantines may overlap, so an entry is hidden until the last of its holds is lifted.
holds = _table("holds", "quarantine entry", *_required(quarantine=_KEY, entry=_KEY))
_index(holds, "entry", "entry")
