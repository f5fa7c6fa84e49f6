"""`reserve` and the operation that it returns."""

import asyncio
import hashlib
import json
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Self

from budgetguard.concurrency import BLOCKING, Runtime, finish
from budgetguard.errors import LedgerUnavailable, OperationConflict, Refused
from budgetguard.ledger import task_tree, transitions
from budgetguard.ledger.admission import Admission
from budgetguard.ledger.asks import Ask
from budgetguard.ledger.schema import Record, State
from budgetguard.ledger.scopes import checked_name, new_id
from budgetguard.ledger.transaction import Transaction
from budgetguard.money import NANO, Amount, Money, parse_money, to_decimal
from budgetguard.spending import Hold, Spending, Step, new_record
from budgetguard.tasks import current_payer

SUBMITTED_SECONDS = 600.0


@dataclass(frozen=True)
class Receipt:
    """A provider's word on what an operation cost."""

    _: KW_ONLY
    operation: str
    """The operation's id, which is the idempotency key that the tool was given."""
    origin: str
    """The provider that issued it, as the app has verified."""
    merchant: str
    amount: Amount
    id: str | None = None


def operation_id(tenant: str | None, key: str, kind: str = "purchase") -> str:
    """A key names one operation within a tenant, so every worker derives the same id."""
    return "op_" + hashlib.sha256(json.dumps([kind, tenant, key]).encode()).hexdigest()[:32]


async def reserve(
    spending: Spending,
    runtime: Runtime,
    key: str,
    amount: Amount | Money,
    *,
    provider: str | None = None,
    merchant: str | None = None,
    wait: float = 0,
    tool: str | None = None,
    is_ceiling: bool = False,
) -> "Operation":
    key, money = checked_name("key", key), parse_money(amount)
    provider = provider if provider is None else checked_name("provider", provider)
    details = {"merchant": checked_name("merchant", merchant)} if merchant is not None else {}
    try:
        payer = current_payer(spending.config)
        record = new_record(
            "purchase",
            payer,
            operation_id(payer.tenant, key),
            money.currency,
            name=key,
            provider=provider,
            basis="ceiling" if is_ceiling else "bound",
            details=details | ({"tools": [tool]} if tool else {}),
        )
        lifetime = spending.config.reservation_seconds
        wait = wait if spending.config.mode == "enforce" else 0
        admitted = await spending.admit(
            runtime, Admission(record, Ask(money.nanos * NANO), payer.lineage, lifetime, wait)
        )
    except Refused as refusal:
        spending.report(refusal)
        raise
    assert admitted
    return Operation(Hold(spending.ledger, admitted.record))


class Operation:
    """A hold on money for one paid thing. Its attributes are as of its last step, or `refresh()`."""

    def __init__(self, hold: Hold) -> None:
        self._hold = hold
        self._reserved_at = hold.record.reserved_at
        self._has_submitted = False
        # Such a holder knows nothing of what another worker went on to send, so it cannot release that.
        self._is_bystander = hold.record.state == "reserved"

    def __repr__(self) -> str:
        record = self._hold.record
        return f"<Operation {record.name!r} {record.state} {Money(record.amount, record.currency)}>"

    @property
    def id(self) -> str:
        """The same in every worker. Give it to the provider as the idempotency key."""
        return self._hold.record.key

    @property
    def state(self) -> State:
        return self._hold.record.state

    @property
    def overrun(self) -> bool:
        return self._hold.record.overrun

    @property
    def assumed(self) -> bool:
        """Whether it was settled at its hold for lack of evidence."""
        return self._hold.record.assumed

    @property
    def hold(self) -> Decimal:
        return to_decimal(self._hold.record.hold)

    @property
    def amount(self) -> Decimal:
        """What counts against the budgets now."""
        return to_decimal(self._hold.record.amount)

    def refresh(self) -> Self:
        self._hold.record = (
            self._hold.ledger.read_swept(lambda tx: tx.get(Record, self.id)) or self._hold.record
        )
        return self

    def submit(self, *, timeout: float = SUBMITTED_SECONDS) -> Self:
        """Call just before the effect. With no outcome after `timeout` seconds it turns unknown."""
        return finish(self._submit(BLOCKING, timeout))

    def settle(self, actual: Amount | Receipt) -> Self:
        """Record the real cost. It counts in full, even above the hold or after a release."""
        return finish(self._settle(BLOCKING, actual))

    def release(self, reason: str | None = None) -> Self:
        """Free the hold, because nothing was billed."""
        return finish(self._release(BLOCKING, reason))

    def mark_unknown(self, reason: str = "the caller does not know the outcome") -> Self:
        """Keep the hold until a receipt or a person resolves it."""
        return finish(
            self._conclude(BLOCKING, lambda tx, record: transitions.mark_unknown(tx, record, reason))
        )

    def cancel(self, *, fee: Amount) -> Self:
        """The purchase was called off at a price."""
        cost = self._nanos(fee)
        return finish(
            self._conclude(
                BLOCKING, lambda tx, record: transitions.settle(tx, record, cost, action="cancelled")
            )
        )

    def refund(self, amount: Amount, *, key: str, reason: str | None = None) -> Self:
        """Give money back to the period that paid. The same `key` again changes nothing."""
        nanos, key = self._nanos(amount), checked_name("key", key)
        return self._change(lambda tx, record: transitions.refund(tx, record, nanos, key, None, reason))

    def correct(self, actual: Amount, *, by: str, reason: str) -> Self:
        cost, by = self._nanos(actual), checked_name("by", by)
        return self._change(lambda tx, record: transitions.correct(tx, record, cost, "corrected", by, reason))

    async def _submit(self, runtime: Runtime, timeout: float) -> Self:
        claim, timeout = new_id("claim"), timeout + self._hold.ledger.config.timeout_margin_seconds

        def submit(tx: Transaction, record: Record) -> None:
            if record.state == "reserved" and tx.config.mode == "enforce":
                task_tree.refuse_if_out_of_time(tx, task_tree.lineage_of(tx, record.task))
            transitions.submit(tx, record, claim, timeout)

        def take_back(tx: Transaction, record: Record) -> None:
            if record.state == "submitted" and record.details.get("claim") == claim:
                transitions.release(tx, record, "never sent")

        try:
            await self._hold.change(runtime, submit)
        except OperationConflict:
            self._is_bystander = not self._has_submitted
            raise
        except (LedgerUnavailable, asyncio.CancelledError, KeyboardInterrupt):
            self._hold.conclude_soon(take_back)  # it may commit all the same, but the effect will not follow
            raise
        self._has_submitted, self._is_bystander = True, False
        self._reserved_at = self._hold.record.reserved_at
        return self

    async def _settle(self, runtime: Runtime, actual: Amount | Receipt) -> Self:
        details = {}
        if isinstance(actual, Receipt):
            self._match(actual)
            details = {"receipt": checked_name("receipt id", actual.id)} if actual.id else {}
        cost = self._nanos(actual.amount if isinstance(actual, Receipt) else actual)
        return await self._conclude(
            runtime, lambda tx, record: transitions.settle(tx, record, cost, details=details)
        )

    async def _release(self, runtime: Runtime, reason: str | None) -> Self:
        def release(tx: Transaction, record: Record) -> None:
            is_same_hold = record.reserved_at == self._reserved_at  # it may have been admitted again
            if is_same_hold and not (self._is_bystander and "claim" in record.details):
                transitions.release(tx, record, reason)

        return await self._conclude(runtime, release)

    async def _conclude(self, runtime: Runtime, step: Step) -> Self:
        await self._hold.conclude(runtime, step, durable=True)
        return self

    def _change(self, step: Step) -> Self:
        finish(self._hold.change(BLOCKING, step))
        return self

    def _match(self, receipt: Receipt) -> None:
        record = self._hold.record
        merchant = record.details.get("merchant", record.provider)
        for field, expected in (
            ("operation", record.key),
            ("origin", record.provider),
            ("merchant", merchant),
        ):
            if getattr(receipt, field) != expected:
                raise OperationConflict(
                    f"The receipt does not settle {record.name!r}: its {field} is"
                    f" {getattr(receipt, field)!r}, not {expected!r}"
                )

    def _nanos(self, amount: Amount) -> int:
        return nanos_for(self._hold.record, amount)


def nanos_for(record: Record, amount: Amount) -> int:
    money = parse_money(amount)
    if money.nanos and money.currency != record.currency:
        raise OperationConflict(
            f"{record.name!r} is in {record.currency}, not {money.currency}; nothing is converted"
        )
    return money.nanos
