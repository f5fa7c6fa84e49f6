"""Connections to the ledger: opening it, retrying it, and surviving a fork."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa
import tenacity

from budgetguard.errors import LedgerUnavailable
from budgetguard.ledger.dialects import dialect_for
from budgetguard.ledger.schema import REVISION

T = TypeVar("T")

VERSION_TABLE = "budgetguard_version"
DOWN_SECONDS = 1.0  # how long callers wait for a database that is down, not merely busy
BACKOFF = tenacity.wait_random_exponential(multiplier=0.005, max=0.25)

_migrating = threading.Lock()  # Alembic keeps its context in module globals


class Database:
    def __init__(self, url: str, *, timeout: float, create: bool = True) -> None:
        self.dialect = dialect_for(url, create=create)
        self.timeout = timeout
        driver = self.dialect.engine.dialect.loaded_dbapi
        self.errors: tuple[type[Exception], ...] = (
            driver.Error,
            sa.exc.DBAPIError,
            sa.exc.TimeoutError,
            OSError,
            LedgerUnavailable,
        )
        self._bad_data = driver.DataError, driver.IntegrityError
        self.lock = threading.RLock()  # held by the one write in progress
        self.on_disconnect: Callable[[], None] = lambda: None
        self.on_fork: Callable[[], None] = lambda: None
        self._create, self._ready = create, False
        self._readers: set[object] = set()
        self._no_readers = threading.Condition()
        _databases.add(self)

    def read(self, query: Callable[[sa.Connection], T]) -> T:
        """Run `query` on one snapshot, without the write lock. It may run more than once."""

        def attempt() -> T:
            with self._snapshot() as connection:
                return query(connection)

        return self._retry(attempt)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """One snapshot for a long read that cannot be repeated, such as an export."""
        self.read(lambda _: None)
        try:
            with self._snapshot() as connection:
                yield connection
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise self.unavailable(error) from None

    def exclusively(self, name: str, change: Callable[[sa.Connection], T]) -> T:
        """Commit a change to tables that hold no money, apart from all others of the same name."""

        def attempt() -> T:
            self.open()
            return self._exclusively(name, change)

        return self._retry(attempt)

    def open(self) -> None:
        """Create or migrate the schema, once. A format that we do not know is left untouched."""
        if self._ready:
            return
        if not (self._create or self.dialect.exists()):
            raise self._missing()
        with self._connect() as connection:
            revision = self._revision(connection)
            if revision != REVISION and not self._create:
                raise self._missing()
            if self._create:
                self.dialect.prepare(connection)
        if revision != REVISION:
            self._exclusively("schema", self._migrate)
        self._ready = True

    def close(self) -> None:
        """Close every idle connection. The next use opens new ones."""
        if self.lock.acquire(timeout=DOWN_SECONDS * 5):  # else a write hangs, and must not hang the exit
            try:
                self.on_disconnect()
            finally:
                self.lock.release()
        self.dialect.engine.dispose()

    def is_busy(self, error: BaseException) -> bool:
        return self.dialect.is_busy(getattr(error, "orig", None) or error)

    def is_outage(self, error: BaseException) -> bool:
        """Whether the database is at fault, not the change, so that a later try may work."""
        cause = getattr(error, "orig", None) or error
        return isinstance(cause, self.errors) and not isinstance(cause, self._bad_data)

    def unavailable(self, error: BaseException) -> LedgerUnavailable:
        if isinstance(error, LedgerUnavailable):
            return error
        cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
        if self.is_busy(error):
            cause = "another process has kept it busy for too long"
        return LedgerUnavailable(
            f"The ledger at {self.dialect.location} cannot be used ({cause})",
            remedy="check that it is reachable and writable",
        )

    def _retry(self, attempt: Callable[[], T]) -> T:
        def too_late(state: tenacity.RetryCallState) -> bool:
            error = state.outcome and state.outcome.exception()
            patience = self.timeout if error and self.is_busy(error) else min(self.timeout, DOWN_SECONDS)
            return (state.seconds_since_start or 0) >= patience

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(self.errors)
                & tenacity.retry_if_not_exception_type(LedgerUnavailable),
                wait=BACKOFF,
                stop=too_late,
                reraise=True,
            )(attempt)
        except self.errors as error:
            raise self.unavailable(error) from None

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        reader = object()
        with self._no_readers:
            self._readers.add(reader)
        try:
            with self.dialect.engine.connect() as connection:
                try:
                    yield connection
                finally:
                    if not connection.invalidated:
                        connection.connection.rollback()
        finally:
            with self._no_readers:
                self._readers.discard(reader)
                self._no_readers.notify_all()

    @contextlib.contextmanager
    def _snapshot(self) -> Iterator[sa.Connection]:
        self.open()
        with self._connect() as connection:
            connection.exec_driver_sql(self.dialect.begin_read)
            yield connection

    def _exclusively(self, name: str, change: Callable[[sa.Connection], T]) -> T:
        with self._connect() as connection:
            self.dialect.begin_exclusive(connection, name)
            result = change(connection)
            connection.exec_driver_sql("COMMIT")
            return result

    def _revision(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table(VERSION_TABLE):
            return None
        revision: str | None = connection.scalar(sa.table(VERSION_TABLE, sa.column("version_num")).select())
        if revision and revision > REVISION:
            raise LedgerUnavailable(
                f"The ledger at {self.dialect.location} has format {revision}, newer than {REVISION}",
                remedy="upgrade this library to the release that wrote it",
            )
        return revision

    def _migrate(self, connection: sa.Connection) -> None:
        if self._revision(connection) == REVISION:  # another process was first
            return
        from alembic import command, config

        settings = config.Config(attributes={"connection": connection})
        scripts = str(Path(__file__).with_name("migrations"))
        settings.set_main_option("script_location", scripts.replace("%", "%%"))
        with _migrating:
            command.upgrade(settings, "head")

    def _missing(self) -> LedgerUnavailable:
        return LedgerUnavailable(
            f"There is no ledger at {self.dialect.location}, or only one of an older format",
            remedy="make a guarded call or run `budgetguard migrate` to create or update it",
        )

    def _pause(self) -> None:
        # A child that inherits an open SQLite connection believes it has locks that only the parent
        # has, and can lose commits. So no connection is open during a fork.
        self.lock.acquire()
        self._no_readers.acquire()
        self._no_readers.wait_for(lambda: not self._readers, self.timeout)
        self.close()

    def _resume(self) -> None:
        self._no_readers.release()
        self.lock.release()

    def _restart(self) -> None:
        self.lock, self._no_readers, self._readers = threading.RLock(), threading.Condition(), set()
        self.on_fork()


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.Lock()
_paused: list[Database] = []


def _before_fork() -> None:
    _forking.acquire()
    for database in list(_databases):
        database._pause()
        _paused.append(database)


def _after_fork(step: Callable[[Database], None]) -> None:
    while _paused:
        step(_paused.pop())
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(Database._resume),
        after_in_child=lambda: _after_fork(Database._restart),
    )
