"""Every change to the ledger goes through here, one transaction at a time.

A lone sync caller commits on its own thread. Callers who arrive meanwhile, and all async ones, queue
for one thread that commits them together, so they share the wait for the disk.
"""

import contextlib
import logging
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tenacity

from budgetguard.concurrency import Wake, Worker
from budgetguard.config import Config
from budgetguard.errors import BudgetGuardError, LedgerUnavailable
from budgetguard.ledger.database import BACKOFF, DOWN_SECONDS, Database
from budgetguard.ledger.schema import Control, Head
from budgetguard.ledger.transaction import Notice, Reads, RowCache, Transaction

log = logging.getLogger("budgetguard")

LOOK_SECONDS = 0.25  # how often a process with waiters looks for other processes' commits
_LARGEST_BATCH = 500
_SLOW_COMMIT = 30.0
_CACHED_ROWS = 4096
_NO_HEAD = Head("head", "", -1)


@dataclass(slots=True)
class NotYet:
    """What work returns to be run again when the ledger changes, and at `until` (monotonic) at the latest."""

    until: float


@dataclass(slots=True, eq=False)
class Job:
    work: Callable[[Transaction], Any]
    deadline: float  # when the caller stops waiting for a ledger that cannot be used
    durable: bool = True
    keep: bool = False  # go on trying after the caller has stopped waiting
    takes_money: bool = False  # runs last in a batch, after those that give money back
    reads: Callable[[], Reads] = tuple
    wake: Wake | None = None
    outcome: Any = None
    is_dropped: bool = False

    @property
    def answer_due(self) -> float:
        return (
            max(self.deadline, self.outcome.until + _SLOW_COMMIT)
            if isinstance(self.outcome, NotYet)
            else self.deadline
        )

    def answer(self, outcome: Any) -> None:
        self.outcome, wake, self.wake = outcome, self.wake, None
        if wake:
            wake()


class Writer:
    def __init__(
        self,
        database: Database,
        config: Config,
        housekeep: Callable[[Transaction], None],
        announce: Callable[[Notice], None],
    ) -> None:
        self._database, self._config = database, config
        self._housekeep, self._announce = housekeep, announce
        self._connection: Any = None
        self._cursor: Any = None
        self._rows: RowCache = defaultdict(dict)
        self._head = _NO_HEAD
        self._worker = Worker("ledger", self._step, lambda: bool(self._waiting) or not self._queue.empty())
        self._forget_jobs()
        database.on_disconnect, database.on_fork = self._disconnect, self._forget_jobs

    def _forget_jobs(self) -> None:
        self._queue: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._waiting: list[Job] = []  # first come, first served
        self._threads_inside: set[int] = set()
        self._unfinished: set[Job] = set()
        self._behind = False

    @property
    def would_deadlock(self) -> bool:
        """True for a finalizer or signal handler that runs in the middle of a write."""
        return threading.get_ident() in self._threads_inside

    def run_alone(self, job: Job) -> bool:
        """Commit the job on this thread if nobody else is writing. If not done, it must be queued."""
        # A network can hang without end, and only a caller who waits for the queue can give up.
        if self._behind or self._waiting or not (self._database.dialect.is_local and self._queue.empty()):
            return False
        lock, thread = self._database.lock, threading.get_ident()
        try:  # from before the lock is taken, for KeyboardInterrupt can come between any two steps
            self._threads_inside.add(thread)
            if not lock.acquire(blocking=False):
                return False
            [job.outcome], notices = self._commit([job])
        except self._database.errors:
            return False
        finally:
            try:
                lock.release()
            except RuntimeError:
                pass
            finally:
                self._threads_inside.discard(thread)
        for notice in notices:
            self._announce(notice)
        return not isinstance(job.outcome, NotYet)

    def enqueue(self, job: Job) -> None:
        if job.keep:
            self._unfinished.add(job)
        self._queue.put(job)
        self._worker.wake()

    def drain(self, seconds: float) -> None:
        """Wait until the jobs that must be kept have committed, for `seconds` at most."""
        deadline = time.monotonic() + seconds
        while self._unfinished and time.monotonic() < deadline:
            time.sleep(0.005)

    def _step(self) -> bool:
        self._threads_inside.add(thread := threading.get_ident())
        try:
            due = min((job.outcome.until for job in self._waiting), default=float("inf"))
            try:
                jobs = [self._queue.get(timeout=max(0, min(LOOK_SECONDS, due - time.monotonic())))]
            except queue.Empty:
                if not self._waiting or (time.monotonic() < due and not self._changed_elsewhere()):
                    return False
                jobs = []
            self._behind = True
            self._commit_until_done(jobs)
            return True
        finally:
            self._behind = False
            self._threads_inside.discard(thread)

    def _commit_until_done(self, jobs: list[Job]) -> None:
        for job in self._waiting:
            job.deadline = time.monotonic() + self._database.timeout
        jobs, self._waiting = self._waiting + jobs, []
        try:
            self._commit_batch(jobs)
        except Exception as error:  # most batches never fail, and need not pay for a retry loop
            self._give_up_on_late(jobs, error)
            for attempt in tenacity.Retrying(wait=BACKOFF):
                with attempt:
                    try:
                        self._commit_batch(jobs)
                    except Exception as again:
                        self._give_up_on_late(jobs, again)
                        raise

    def _commit_batch(self, jobs: list[Job]) -> None:
        with self._database.lock:
            while not self._queue.empty():
                jobs.append(self._queue.get())
            jobs.sort(key=lambda job: job.takes_money)
        while jobs:
            self._commit_and_answer(jobs, _LARGEST_BATCH)

    def _commit_and_answer(self, jobs: list[Job], count: int) -> None:
        """Commit the first `count` jobs and take them off the list."""
        batch = jobs[:count]
        try:
            with self._database.lock:
                outcomes, notices = self._commit(batch)
        except Exception as error:
            if self._database.is_outage(error):
                raise
            if len(batch) > 1:  # one of them is at fault, and must not fail the others
                for _ in batch:
                    self._commit_and_answer(jobs, 1)
                return
            log.error("The ledger rejected a change: %s", type(error).__name__)
            is_ours = isinstance(error, self._database.errors)
            outcomes, notices = [self._database.unavailable(error) if is_ours else error], []
        del jobs[:count]
        for notice in notices:
            self._announce(notice)
        for job, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, NotYet):
                job.outcome, job.reads = outcome, tuple
                self._waiting.append(job)
            else:
                self._unfinished.discard(job)
                job.answer(outcome)

    def _give_up_on_late(self, jobs: list[Job], error: Exception) -> None:
        now, is_down = time.monotonic(), not self._database.is_busy(error)
        for job in jobs:
            if is_down:
                job.deadline = min(job.deadline, now + DOWN_SECONDS)
            if now >= job.deadline:
                job.answer(self._database.unavailable(error))
        jobs[:] = [job for job in jobs if job.keep or now < job.deadline]

    def _commit(self, jobs: list[Job]) -> tuple[list[Any], list[Notice]]:
        dialect = self._database.dialect
        try:
            cursor = self._cursor or self._connect()
            token, controls, now = dialect.begin(cursor, self._head, durable=any(job.durable for job in jobs))
            self._drop_stale_rows(token, controls)
            tx = Transaction(dialect, cursor, self._config, now, self._rows)
            tx.controls = controls
            self._housekeep(tx)
            if len(jobs) > 1 or token != self._head.token:
                tx.load(read for job in jobs for read in job.reads())
            outcomes = [_outcome(job, tx) for job in jobs]
            changes_controls = bool(tx.changes.get(Control))
            if tx.changes and not dialect.keeps_own_token:
                token = os.urandom(8).hex()
            self._head = Head("head", token, controls + changes_controls)
            if changes_controls or (tx.changes and not dialect.keeps_own_token):
                tx.append(self._head)
            dialect.commit(cursor, tx.changes)
        except BaseException as error:
            self._forget_rows()
            if self._connection and self._database.is_busy(error):
                self._connection.rollback()
            else:
                self._disconnect()
            raise
        return outcomes, tx.notices

    def _forget_rows(self) -> None:
        self._rows.clear()
        self._head = _NO_HEAD

    def _drop_stale_rows(self, token: str, controls: int) -> None:
        for row_type, rows in self._rows.items():
            is_stale = controls != self._head.controls if row_type is Control else token != self._head.token
            if is_stale or len(rows) > _CACHED_ROWS:
                rows.clear()

    def _changed_elsewhere(self) -> bool:
        try:
            with self._database.lock:
                return self._database.dialect.token(self._cursor or self._connect()) != self._head.token
        except self._database.errors:
            return True

    def _connect(self) -> Any:
        self._database.open()
        pooled = self._database.dialect.engine.raw_connection()
        self._connection = pooled.dbapi_connection
        pooled.detach()
        self._cursor = self._connection.cursor()
        return self._cursor

    def _disconnect(self) -> None:
        connection, self._connection, self._cursor = self._connection, None, None
        self._forget_rows()
        if connection:
            with contextlib.suppress(*self._database.errors):
                connection.rollback()
            connection.close()


def _outcome(job: Job, tx: Transaction) -> Any:
    try:
        return None if job.is_dropped else job.work(tx)
    except LedgerUnavailable:  # from a signal handler, at any point in the work
        raise
    except BudgetGuardError as refusal:
        return refusal.with_traceback(None)
