"""The one owner of reserve -> send -> settle | release | unknown, for model calls and paid tools alike."""

import contextlib
import copy
import logging
from collections.abc import Callable
from typing import Any

from budgetguard.concurrency import Runtime
from budgetguard.errors import LedgerUnavailable, OperationConflict, Refused
from budgetguard.events import Events, trace_operation
from budgetguard.ledger import Ledger, alerts, transitions
from budgetguard.ledger.admission import Admission, Admitted
from budgetguard.ledger.schema import Kind, Record
from budgetguard.ledger.scopes import new_id
from budgetguard.ledger.transaction import Notice, Transaction
from budgetguard.money import USD
from budgetguard.tasks import Payer

log = logging.getLogger("budgetguard")

Step = Callable[[Transaction, Record], object]


def new_record(
    kind: Kind, payer: Payer, key: str | None = None, currency: str = USD, **fields: Any
) -> Record:
    lineage = tuple(node.key for node in payer.lineage)
    return Record(
        key or new_id("op"),
        kind,
        currency,
        tenant=payer.tenant,
        user=payer.user,
        cost_center=payer.cost_center,
        task=lineage[-1] if lineage else None,
        lineage=lineage,
        **fields,
    )


class Spending:
    def __init__(self, ledger: Ledger, events: Events) -> None:
        self.ledger, self.events, self.config = ledger, events, ledger.config
        self._has_warned = False

    async def admit(self, runtime: Runtime, admission: Admission) -> Admitted | None:
        """Returns once the hold is on disk. None only for an admission that is `as_asked_only`."""
        try:
            admitted = await self.ledger.write(runtime, admission, takes_money=True, reads=admission.reads)
        except BaseException as error:
            self._withdraw(admission, error)
            raise
        if admitted and admitted.overruled:
            self.report(admitted.overruled)
        elif admitted and not (admitted.is_capped or self._has_warned):
            self._has_warned = True
            log.warning(
                "No cap applies to this spending, so it is only metered (configuration: %s; ledger: %s)",
                self.config.path or "no file",
                self.ledger.database.dialect.location,
            )
        return admitted

    def _withdraw(self, admission: Admission, error: BaseException) -> None:
        """Nothing was sent, but the hold may have been taken, or be taken at this very moment."""

        def release_if_held(tx: Transaction) -> None:
            if record := tx.get(Record, admission.record.key):
                transitions.release(tx, record, "never sent")

        admission.withdrawn = True
        was_interrupted = not isinstance(error, Exception)
        # A purchase's hold may be another worker's too; left alone, it expires.
        if admission.record.kind != "purchase" and (was_interrupted or admission.may_have_committed):
            self.ledger.post(release_if_held)

    def report(self, refusal: Refused) -> None:
        """Announce a refusal, and count it in the ledger."""
        is_shadow = self.config.mode == "shadow"
        error, message = type(refusal).__name__, "Would refuse: " * is_shadow + str(refusal)
        self.events.announce(
            Notice("refused", message, {**vars(refusal), "error": error, "shadow": is_shadow})
        )
        if not isinstance(refusal, LedgerUnavailable):
            budget = refusal.budget or ""
            self.ledger.post(
                lambda tx: alerts.count_incident(tx, "refused", error, budget, message), keep=False
            )


class Hold:
    """An admitted operation. `record` is its state as last seen."""

    def __init__(self, ledger: Ledger, record: Record) -> None:
        self.ledger, self.record = ledger, record

    async def change(self, runtime: Runtime, step: Step, *, durable: bool = True, keep: bool = False) -> None:
        reads = [(Record, self.record.key)]
        self.record = await self.ledger.write(
            runtime, self._work(step), durable=durable, keep=keep, reads=lambda: reads
        )

    async def conclude(self, runtime: Runtime, step: Step, *, durable: bool = False) -> None:
        """Record an outcome. A paid result is never lost to a ledger that is down: the write is retried.

        It need not wait for the disk unless it raises the amount, for losing it leaves the larger hold.
        """
        try:
            await self.change(runtime, step, durable=durable, keep=True)
        except LedgerUnavailable as outage:
            log.warning(
                "Operation %s keeps its hold until its outcome is written. %s", self.record.key, outage
            )
        else:
            trace_operation(self.record)

    def conclude_soon(self, step: Step) -> None:
        """For callers that cannot wait: cancelled tasks and finalizers."""
        with contextlib.suppress(RuntimeError):  # no thread can start at exit; the hold then falls due
            self.ledger.post(self._work(step))

    async def settle(self, runtime: Runtime, cost: int, **options: Any) -> None:
        def settle(tx: Transaction, record: Record) -> None:
            is_resolved = record.kind != "purchase" and record.state == "settled" and not record.assumed
            if not is_resolved:
                transitions.settle(tx, record, cost, **options)
            elif not options.get("assumed"):  # a person was first, but the real cost always counts
                transitions.correct(tx, record, cost, "corrected", None, "the provider's usage arrived")

        await self.conclude(
            runtime, settle, durable=cost > self.record.amount or self.record.kind == "purchase"
        )

    async def release(self, runtime: Runtime, reason: str) -> None:
        await self.conclude(runtime, lambda tx, record: transitions.release(tx, record, reason))

    def _work(self, step: Step) -> Callable[[Transaction], Record]:
        key = self.record.key

        def work(tx: Transaction) -> Record:
            record = tx.get(Record, key)
            if record is None:
                raise OperationConflict(f"Operation {key} is not in the ledger")
            step(tx, record)
            return copy.copy(record)

        return work
