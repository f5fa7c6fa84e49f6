"""All that differs between SQLite and PostgreSQL.

Statements are SQLAlchemy's, compiled once and run on the driver's own cursor: executing them the usual
way would cost more than the rest of a guarded call.
"""

import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa

from budgetguard.errors import ConfigError
from budgetguard.ledger.schema import TABLES, Head, Row, head, select_rows

Changes = Mapping[type[Row], Mapping[str, Row]]

_encode = msgspec.json.Encoder().encode


class Dialect(ABC):
    engine: sa.Engine
    location: str  # safe to show: it has no password
    begin_read: str
    is_local: bool
    keeps_own_token: bool  # else each commit must write a new one to the head

    def __init__(self) -> None:
        self._compiled: dict[sa.ClauseElement, Any] = {}
        self._upserts: dict[type[Row], Any] = {}
        self._selects: dict[type[Row], sa.Select[Any]] = {}

    def execute(self, cursor: Any, statement: sa.ClauseElement, values: Mapping[str, Any]) -> None:
        """Run a statement that lives as long as its module, for it is cached by identity."""
        if statement not in self._compiled:
            compiled = statement.compile(dialect=self.engine.dialect)
            self._compiled[statement] = str(compiled), compiled.params
        text, constants = self._compiled[statement]
        cursor.execute(text, constants | values)

    def by_keys(self, row_type: type[Row]) -> sa.Select[Any]:
        """Selects the rows named by the parameter `keys`, a JSON array."""
        if row_type not in self._selects:
            self._selects[row_type] = select_rows(row_type).where(self._among_keys(TABLES[row_type].c.key))
        return self._selects[row_type]

    def _upsert(self, insert: Any) -> Any:
        fixed = insert.table.info["fixed"]
        changing = {c.name: insert.excluded[c.name] for c in insert.table.c if c.name not in fixed}
        return insert.on_conflict_do_update(index_elements=["key"], set_=changing)

    @abstractmethod
    def now(self, cursor: Any) -> float:
        """The ledger's clock, which every process that shares the ledger agrees on."""

    @abstractmethod
    def begin(self, cursor: Any, last: Head, *, durable: bool) -> tuple[str, int, float]:
        """Take the write lock. Returns the token, the head's count of controls, and the time.

        `last` is the head as this connection's last commit left it.
        """

    @abstractmethod
    def token(self, cursor: Any) -> str:
        """A value that changes when another connection commits."""

    @abstractmethod
    def commit(self, cursor: Any, changes: Changes) -> None: ...

    @abstractmethod
    def begin_exclusive(self, connection: sa.Connection, name: str) -> None:
        """Start a transaction that excludes every other of the same name."""

    @abstractmethod
    def _among_keys(self, column: sa.ColumnElement[str]) -> sa.ColumnElement[bool]: ...

    @abstractmethod
    def is_busy(self, error: BaseException) -> bool:
        """Whether the database works, and only someone else has the lock."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def prepare(self, connection: sa.Connection) -> None:
        """Set up a database whose format we know, or an empty one."""


class SQLite(Dialect):
    begin_read = "BEGIN"
    is_local = keeps_own_token = True

    def __init__(self, path: Path, *, create: bool) -> None:
        super().__init__()
        self._path, self._create, self.location = path, create, str(path)
        self._synchronous: tuple[Any, bool] | None = None
        self.engine = sa.create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=sa.QueuePool,
            max_overflow=-1,
            paramstyle="named",
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
        )
        self._read_controls = str(sa.select(head.c.controls))

    def _connect(self) -> sqlite3.Connection:
        if self._create:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        # The wait is short because SQLite backs off as it waits, and a long waiter would starve.
        uri = f"{self._path.as_uri()}?mode={'rwc' if self._create else 'rw'}"
        connection = sqlite3.connect(uri, uri=True, timeout=0.25, check_same_thread=False)
        connection.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync does not reach the disk
        connection.execute("PRAGMA secure_delete = FAST")
        return connection

    def exists(self) -> bool:
        return self._path.exists()

    def prepare(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    def now(self, cursor: Any) -> float:
        return time.time()

    def begin(self, cursor: Any, last: Head, *, durable: bool) -> tuple[str, int, float]:
        if self._synchronous != (cursor, durable):
            cursor.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
            self._synchronous = cursor, durable
        cursor.execute("BEGIN IMMEDIATE")
        token, controls = self.token(cursor), last.controls
        if token != last.token:
            [(controls,)] = cursor.execute(self._read_controls).fetchall()
        return token, controls, self.now(cursor)

    def token(self, cursor: Any) -> str:
        return str(cursor.execute("PRAGMA data_version").fetchall())

    def commit(self, cursor: Any, changes: Changes) -> None:
        for row_type, rows in changes.items():
            text, flatten = self._upserts.get(row_type) or self._compile_upsert(row_type)
            cursor.executemany(text, map(flatten, rows.values()))
        cursor.execute("COMMIT")

    def _compile_upsert(self, row_type: type[Row]) -> tuple[str, Callable[[Row], Sequence[Any]]]:
        from sqlalchemy.dialects import sqlite

        table = TABLES[row_type]
        nested = [i for i, column in enumerate(table.c) if isinstance(column.type, sa.JSON)]

        def flatten(row: Row) -> list[Any]:
            values = list(msgspec.structs.astuple(row))
            for i in nested:
                values[i] = _encode(values[i]).decode()
            return values

        text = str(self._upsert(sqlite.insert(table)).compile(dialect=sqlite.dialect(paramstyle="qmark")))
        self._upserts[row_type] = text, flatten
        return text, flatten

    def begin_exclusive(self, connection: sa.Connection, name: str) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _among_keys(self, column: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
        keys = sa.func.json_each(sa.bindparam("keys")).table_valued("value")
        return column.in_(sa.select(keys.c.value))

    def is_busy(self, error: BaseException) -> bool:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


class PostgreSQL(Dialect):
    """Keeps no session state (prepared statements, settings, locks), so PgBouncer may pool by transaction."""

    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    is_local = keeps_own_token = False

    _CLOCK = "extract(epoch FROM clock_timestamp())::float8"
    # A worker that freezes while it has the lock is thrown out, in place of stopping the whole fleet.
    _BEGIN = (
        "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT set_config('lock_timeout', '2s', true),"
        " set_config('idle_in_transaction_session_timeout', '15s', true),"
        " set_config('synchronous_commit', CASE current_setting('synchronous_commit')"
        " WHEN 'off' THEN 'on' ELSE current_setting('synchronous_commit') END, true)"
    )

    def __init__(self, url: sa.URL) -> None:
        super().__init__()
        try:
            import psycopg
        except ImportError:
            raise ConfigError("a PostgreSQL ledger needs psycopg; install the postgres extra") from None
        self.location = url.set(query={}).render_as_string(hide_password=True)
        # Without these a dead host is noticed only after minutes.
        network = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 5}
        self.engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={
                **{name: value for name, value in network.items() if name not in url.query},
                "prepare_threshold": None,
                "client_encoding": "utf8",
                "cursor_factory": psycopg.ClientCursor,  # which can send several statements in one trip
            },
            isolation_level="AUTOCOMMIT",
            pool_size=3,
            hide_parameters=True,
        )
        lock: Any = sa.select(head.c.token, head.c.controls, sa.text(self._CLOCK)).with_for_update()
        self._lock_head = f"{self._BEGIN}; {lock}"
        self._read_token = str(sa.select(head.c.token))

    def exists(self) -> bool:
        return True

    def prepare(self, connection: sa.Connection) -> None:
        """Nothing to set: its defaults are durable."""

    def now(self, cursor: Any) -> float:
        return float(cursor.execute(f"SELECT {self._CLOCK}").fetchone()[0])

    def begin(self, cursor: Any, last: Head, *, durable: bool) -> tuple[str, int, float]:
        # Every commit is durable here: the server can crash alone, and its clients would never know.
        cursor.execute(self._lock_head)
        while cursor.nextset():
            pass
        token, controls, now = cursor.fetchone()
        return token, controls, now

    def token(self, cursor: Any) -> str:
        return str(cursor.execute(self._read_token).fetchone()[0])

    def commit(self, cursor: Any, changes: Changes) -> None:
        texts = [self._upserts.get(row_type) or self._compile_upsert(row_type) for row_type in changes]
        rows = {TABLES[kind].name: _encode(list(rows.values())).decode() for kind, rows in changes.items()}
        cursor.execute("; ".join([*texts, "COMMIT"]), rows)

    def _compile_upsert(self, row_type: type[Row]) -> str:
        from sqlalchemy.dialects import postgresql

        table = TABLES[row_type]
        names = table.c.keys()
        rows = sa.func.json_populate_recordset(
            sa.literal_column(f"NULL::{table.name}"), sa.bindparam(table.name)
        ).table_valued(*names)
        insert = postgresql.insert(table).from_select(names, sa.select(rows))
        self._upserts[row_type] = text = str(self._upsert(insert).compile(dialect=self.engine.dialect))
        return text

    def begin_exclusive(self, connection: sa.Connection, name: str) -> None:
        connection.exec_driver_sql(self._BEGIN)
        key = sa.func.hashtextextended(f"budgetguard:{name}", sa.literal_column("0"))
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))

    def _among_keys(self, column: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
        keys = sa.select(sa.func.json_array_elements_text(sa.bindparam("keys"))).scalar_subquery()
        return column == sa.any_(sa.func.array(keys))

    def is_busy(self, error: BaseException) -> bool:
        # Lock timeout, deadlock, serialization failure.
        return getattr(error, "sqlstate", None) in ("55P03", "40P01", "40001")


def dialect_for(url: str, *, create: bool) -> Dialect:
    if url.startswith("sqlite:///"):
        return SQLite(Path(url.removeprefix("sqlite:///")), create=create)
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        parsed = None
    # An @ in the host is the tail of a password that was not escaped, and must not reach a message.
    if (
        not parsed
        or parsed.get_backend_name() not in ("postgresql", "postgres")
        or "@" in (parsed.host or "")
    ):
        raise ConfigError(
            "ledger: name a file, or a URL such as postgresql://user:password@host:5432/database"
            " (percent-encode any @ in the password)"
        )
    return PostgreSQL(parsed.set(drivername="postgresql"))


def keys_parameter(keys: Iterable[str]) -> str:
    return _encode(list(keys)).decode()
