"""All that differs between SQLite and PostgreSQL for memory."""

import json
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from budgetguard.ledger.database import Database
from budgetguard.memory.schema import entries, quarantines

_FTS = "budgetguard_memory_search"  # SQLite's index of `terms`, which triggers keep up to date
_MERGED_PAGES = 500


def _is_sqlite(connection: sa.Connection) -> bool:
    return connection.dialect.name == "sqlite"


def begin(connection: sa.Connection, *, alone: bool) -> None:
    """Start a change. One that runs `alone` excludes those of all tenants, as each does on SQLite."""
    if _is_sqlite(connection):
        # The ledger's FAST leaves whole freed pages as they were, and long texts fill whole pages.
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
    else:
        mode = "EXCLUSIVE" if alone else "ROW SHARE"
        connection.exec_driver_sql(f"LOCK TABLE {quarantines.name} IN {mode} MODE")


def upsert(connection: sa.Connection, table: sa.Table) -> Any:
    return (sqlite if _is_sqlite(connection) else postgresql).insert(table)


def with_terms(connection: sa.Connection, query: sa.Select[Any], terms: Iterable[str]) -> sa.Select[Any]:
    """Narrow a query of entries to those with any of the terms, and add their number as `hits`."""
    terms = list(terms)
    if _is_sqlite(connection):
        asked = sa.func.json_each(json.dumps(terms)).table_valued("value")
        index = sa.table(_FTS, sa.column("rowid"), sa.column(_FTS))
        found = (
            sa.select(index.c.rowid, sa.func.count().label("hits"))
            .join_from(asked, index, index.c[_FTS].match(asked.c.value))
            .group_by(index.c.rowid)
            .subquery()
        )
        return query.add_columns(found.c.hits).join(found, found.c.rowid == entries.c.number)
    others = sa.func.ts_delete(entries.c.terms, sa.cast(terms, postgresql.ARRAY(sa.Text)))
    hits = sa.func.length(entries.c.terms) - sa.func.length(others)
    any_term = sa.cast(" | ".join(terms), postgresql.TSQUERY)
    return query.add_columns(hits.label("hits")).where(entries.c.terms.bool_op("@@")(any_term))


def compact_index(connection: sa.Connection, *, first: bool) -> bool:
    """One step of dropping deleted terms from FTS5's segments. Returns whether to go on."""
    if not _is_sqlite(connection):
        return False  # autovacuum does it
    changes = sa.select(sa.func.total_changes())
    before = connection.execute(changes).scalar_one()
    pages = -_MERGED_PAGES if first else _MERGED_PAGES  # a negative number starts a full merge
    connection.exec_driver_sql(f"INSERT INTO {_FTS}({_FTS}, rank) VALUES ('merge', {pages})")
    return bool(connection.execute(changes).scalar_one() - before > 1)


def empty_log(database: Database) -> None:
    """SQLite's write-ahead log keeps old copies of pages. A long reader can put this off."""

    def checkpoint(connection: sa.Connection) -> None:
        connection.exec_driver_sql("COMMIT")  # a checkpoint cannot run inside the snapshot
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()

    if database.dialect.engine.name == "sqlite":
        database.read(checkpoint)
