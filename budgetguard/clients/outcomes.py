"""From what a reply said to what the ledger records."""

import contextlib

from budgetguard.concurrency import Runtime
from budgetguard.endpoints.base import Reader
from budgetguard.errors import BudgetExceeded, LedgerUnavailable
from budgetguard.ledger import Ledger, transitions
from budgetguard.ledger.schema import Note, Record
from budgetguard.ledger.transaction import Transaction
from budgetguard.pricing import Prices, Usage, Vendor
from budgetguard.spending import Hold


class Outcome:
    """What a reply in progress will be recorded as. This base serves replies that are fetched later."""

    is_live = False  # whether reading it further spends money

    def __init__(self, hold: Hold, prices: Prices, reader: Reader, runtime: Runtime) -> None:
        self.hold, self.prices, self.reader, self.runtime = hold, prices, reader, runtime
        self.job_seconds = 0.0
        self.refusal: BudgetExceeded | None = None  # to raise once the caller has what was paid for

    async def conclude(self, reason: str) -> None:
        """Record what the reader knows. `reason` says why that may not be enough."""
        usage, is_void = None, False
        with contextlib.suppress(ValueError, TypeError):  # a malformed reply proves nothing
            usage, is_void = self.reader.usage(), self.reader.is_void()
        if usage:
            await self.settle(usage)
        elif is_void:
            await self.hold.release(self.runtime, "the provider reports that it did not run")
        elif self.reader.is_pending():
            await self._hand_over()
        else:
            await self.lose(reason)

    async def settle(self, usage: Usage) -> None:
        record = self.hold.record
        vendor = Vendor(
            record.details.get("priced_by") or str(record.provider), record.details.get("regional", False)
        )
        cost = self.prices.cost(vendor, record.details.get("requested", ""), usage, record.hold)
        await self.hold.settle(self.runtime, cost.nanos, assumed=cost.assumed, details=cost.details)
        if cost.assumed and self.reader.lookup():  # which can correct it
            await self.hold.conclude(self.runtime, self.link)

    async def lose(self, reason: str) -> None:
        if self.reader.ended and not self.reader.is_lines:  # else only this look at the outcome failed
            await self.hold.conclude(
                self.runtime, lambda tx, record: transitions.mark_unknown(tx, record, reason)
            )

    def abandon(self, reason: str) -> None:
        """Like `lose`, for callers that cannot wait."""

    def link(self, tx: Transaction, record: Record) -> None:
        """Let any process find this operation from the route at which its outcome can be fetched."""
        if route := self.reader.lookup():
            tx.save(record).details["lookup"] = route
            tx.save(Note(_link_key(route), tx.now, record.key))

    async def _hand_over(self) -> None:
        def hand_over(tx: Transaction, record: Record) -> None:
            self.link(tx, record)
            if self.job_seconds:
                transitions.hand_over(tx, record, self.job_seconds)

        if self.reader.lookup() != self.hold.record.details.get("lookup"):
            await self.hold.conclude(self.runtime, hand_over, durable=True)


async def awaited_operation(ledger: Ledger, runtime: Runtime, route: str) -> Hold | None:
    """The operation whose outcome a reply from this route tells, if it still needs one."""

    def find(tx: Transaction) -> Record | None:
        link = tx.get(Note, _link_key(route.removesuffix("/cancel")))
        return tx.get(Record, link.value) if link else None

    with contextlib.suppress(LedgerUnavailable):  # reading a result is free; a later look can settle it
        record = await runtime.offload(lambda: ledger.read(find))
        if record and (record.state != "settled" or record.assumed):
            return Hold(ledger, record)
    return None


def _link_key(route: str) -> str:
    return f"result:{route}"
