"""Looking at the ledger on behalf of live streams and open leases, with one thread for all of them."""

import contextlib
import os
import time
from collections.abc import Callable

from budgetguard.concurrency import Worker
from budgetguard.errors import Cancelled, LedgerUnavailable
from budgetguard.ledger.controls import stop_at
from budgetguard.ledger.schema import Control
from budgetguard.ledger.scopes import scope
from budgetguard.ledger.transaction import Transaction

_TICK_SECONDS = 0.4

OnCancel = Callable[[Cancelled], None]


class Watch:
    def __init__(self, read: Callable[[Callable[[Transaction], None]], None]) -> None:
        self._read, self._pid = read, os.getpid()
        self._streams: dict[OnCancel, tuple[str, ...]] = {}
        self._chores: dict[Callable[[], None], tuple[float, float]] = {}
        self._worker = Worker("watch", self._tick, lambda: bool(self._streams or self._chores))

    def on_cancel(self, lineage: tuple[str, ...], callback: OnCancel) -> None:
        """Call back when one of these tasks is cancelled, by any process."""
        self._forget_parents_work()
        self._streams[callback] = lineage
        self._worker.wake()

    def every(self, seconds: float, chore: Callable[[], None]) -> None:
        self._forget_parents_work()
        self._chores[chore] = seconds, time.monotonic() + seconds
        self._worker.wake()

    def forget(self, callback: Callable[..., None]) -> None:
        self._streams.pop(callback, None)
        self._chores.pop(callback, None)

    def _forget_parents_work(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._streams, self._chores = os.getpid(), {}, {}

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        for chore, (seconds, due) in self._chores.copy().items():
            if time.monotonic() >= due and chore in self._chores:
                self._chores[chore] = seconds, time.monotonic() + seconds
                chore()
        if self._streams:
            with contextlib.suppress(LedgerUnavailable):  # what is paid for goes on
                self._read(self._report_cancelled)

    def _report_cancelled(self, tx: Transaction) -> None:
        streams = self._streams.copy()
        tx.load((Control, scope("task", task).key) for lineage in streams.values() for task in lineage)
        for callback, lineage in streams.items():
            refusal = next(filter(None, (stop_at(tx, scope("task", task)) for task in lineage)), None)
            if refusal and self._streams.pop(callback, None):
                callback(refusal)
