"""The ledger knows money, budgets, tasks and operations, and nothing about models.

`admission.py` holds its promise and `transitions.py` the life of an operation.
"""

import atexit
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import sqlalchemy as sa

from budgetguard.concurrency import BLOCKING, Runtime, finish
from budgetguard.config import Config
from budgetguard.ledger.database import Database
from budgetguard.ledger.schema import Record
from budgetguard.ledger.transaction import Notice, Reads, Transaction
from budgetguard.ledger.transitions import DUE, sweep
from budgetguard.ledger.watch import Watch
from budgetguard.ledger.writer import Job, NotYet, Writer

T = TypeVar("T")
Work = Callable[[Transaction], T | NotYet]

KEEP_SECONDS = 5.0  # how long a paid answer waits for a busy ledger before it is delivered anyway
_GRACE_SECONDS = 2.0
_SWEEP_SECONDS = 10.0


class Ledger:
    def __init__(
        self, config: Config, announce: Callable[[Notice], None] = lambda _: None, *, create: bool = True
    ) -> None:
        self.config = config
        self.database = Database(config.ledger, timeout=config.ledger_timeout_seconds, create=create)
        self.watch = Watch(self.read)
        self._writer = Writer(self.database, config, self._sweep_now_and_then, announce)
        self._swept_at = 0.0
        self._last_posted: threading.Event | None = None
        _ledgers.add(self)

    async def write(
        self,
        runtime: Runtime,
        work: Work[T],
        *,
        durable: bool = True,
        keep: bool = False,
        takes_money: bool = False,
        reads: Callable[[], Reads] = tuple,
    ) -> T:
        """Commit `work`, which may run more than once, and return its result.

        With `keep`, it is retried until it commits, even after this has raised `LedgerUnavailable`.
        """
        patience = min(KEEP_SECONDS, self.database.timeout) if keep else self.database.timeout
        job = Job(work, time.monotonic() + patience, durable, keep, takes_money, reads)
        if runtime.blocks and self._writer.would_deadlock:
            if keep:
                self._writer.enqueue(job)
            raise self.database.unavailable(OSError("it was called from inside one of its own writes"))
        if not (runtime.blocks and self._writer.run_alone(job)):
            job.wake, wait = runtime.signal()
            self._writer.enqueue(job)
            # The writer answers by the deadline, unless it hangs on a database that does not answer at all.
            while not await wait(max(job.answer_due - time.monotonic(), 0) + _GRACE_SECONDS):
                if time.monotonic() >= job.answer_due + _GRACE_SECONDS:
                    job.is_dropped = not keep
                    raise self.database.unavailable(OSError("it does not answer"))
        if isinstance(job.outcome, BaseException):
            raise job.outcome
        result: T = job.outcome
        return result

    def run(self, work: Work[T]) -> T:
        return finish(self.write(BLOCKING, work))

    def apply(self, work: Work[None]) -> None:
        """Like `run`, and safe in a signal handler that has interrupted a write."""
        if self._writer.would_deadlock:
            self.post(work)
        else:
            self.run(work)

    def post(self, work: Work[Any], *, keep: bool = True) -> None:
        """Commit `work` soon, without waiting. This process's later reads see it."""
        _close_at_exit_of(os.getpid())
        done = self._last_posted = threading.Event()
        deadline = time.monotonic() + KEEP_SECONDS
        self._writer.enqueue(Job(work, deadline, durable=False, keep=keep, wake=done.set))

    def read(self, query: Callable[[Transaction], T]) -> T:
        """Run `query` on a snapshot. It takes no lock, and what it changes is not kept."""
        self.catch_up()
        return self.database.read(lambda connection: query(self.view(connection)))

    def read_swept(self, query: Callable[[Transaction], T]) -> T:
        """Like `read`, after acting on whatever has fallen due."""
        while True:
            results = self.read(lambda tx: [] if tx.find(Record, DUE, now=tx.now) else [query(tx)])
            if results:
                return results[0]
            self.run(sweep)

    def view(self, connection: sa.Connection) -> Transaction:
        """Rows by key and the ledger's clock, within a snapshot of `database`."""
        dialect, cursor = self.database.dialect, connection.connection.cursor()
        return Transaction(dialect, cursor, self.config, dialect.now(cursor))

    def catch_up(self) -> None:
        if posted := self._last_posted:
            posted.wait(KEEP_SECONDS)
            posted.set()  # one posted before a fork never finishes in the child

    def close(self) -> None:
        """Give late settlements a last chance, and close the connections."""
        self.catch_up()
        self._writer.drain(KEEP_SECONDS)
        self.database.close()

    def _sweep_now_and_then(self, tx: Transaction) -> None:
        if abs(tx.now - self._swept_at) >= _SWEEP_SECONDS and not sweep(tx):
            self._swept_at = tx.now


_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for ledger in list(_ledgers):
        ledger.close()


@functools.cache
def _close_at_exit_of(pid: int) -> None:
    """A child of multiprocessing ends without running atexit."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _close_all, exitpriority=0)
