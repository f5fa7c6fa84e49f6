"""A person's permission for one purchase, on fixed terms."""

import hashlib

import sqlalchemy as sa

from budgetguard.errors import ApprovalRequired, OperationConflict
from budgetguard.ledger.alerts import facts_of
from budgetguard.ledger.schema import Approval, Entry, Record, approvals, entry_key, select_rows
from budgetguard.ledger.scopes import storable
from budgetguard.ledger.transaction import Notice, Transaction
from budgetguard.money import Money, to_decimal

_OF_OPERATION = select_rows(Approval).where(approvals.c.operation == sa.bindparam("operation"))
_REPEAT_SECONDS = 60  # within which the same grant again is a retry
_STEPS = {"requested": 1, "granted": 2, "denied": 3, "used": 4}


def needs_approval(tx: Transaction, record: Record, amount: int) -> bool:
    rules = tx.config.approvals
    # Nothing is converted, so a currency with no threshold of its own cannot be shown to be below it.
    is_large = bool(rules.above) and amount > rules.above.get(record.currency, -1)
    return is_large or (record.provider or "").lower() in map(str.lower, rules.providers)


def granted_for(tx: Transaction, record: Record, amount: int, period_ends_at: float) -> Approval:
    """The grant that covers this purchase. Without one, ask for it and refuse."""
    unsaved = [row for row in tx.changes.get(Approval, {}).values() if isinstance(row, Approval)]
    found = {row.key: row for row in (*tx.find(Approval, _OF_OPERATION, operation=record.key), *unsaved)}
    earlier = [approval for approval in found.values() if approval.operation == record.key]
    live = [
        approval
        for approval in earlier
        if (approval.provider, approval.currency) == (record.provider, record.currency)
        and tx.now < min(approval.expires_at, approval.period_ends_at)
        and approval.state != "used"
    ]
    for approval in live:
        if approval.state == "granted" and amount <= approval.maximum:
            return approval
    asked = next((approval for approval in live if approval.maximum == amount), None)
    asked = asked or _request(tx, record, amount, period_ends_at, len(earlier))
    purchase = f"The purchase {record.name!r} of {Money(amount, record.currency)}"
    facts = {"approval": asked.key, "asked": to_decimal(amount), "currency": record.currency}
    if asked.state == "denied":
        raise ApprovalRequired(f"{purchase} was denied by {asked.by}", **facts, remedy="do not retry it")
    remedy = f"run `budgetguard approvals grant {asked.key} --by NAME`, then try again"
    raise ApprovalRequired(f"{purchase} needs approval", **facts, remedy=remedy)


def decide(
    tx: Transaction, approval_id: str, grant: bool, by: str, reason: str | None, seconds: float | None
) -> None:
    """Grant or deny a request. A grant that is not yet used can still be denied."""
    approval = tx.get(Approval, approval_id)
    if approval is None:
        raise OperationConflict(f"There is no approval request {approval_id!r}")
    if approval.state == "denied" and not grant:
        return
    if approval.state in ("used", "denied"):
        raise OperationConflict(f"Approval {approval_id} is already {approval.state}")
    if tx.now >= min(approval.expires_at, approval.period_ends_at):
        raise OperationConflict(f"Approval {approval_id} has expired; the purchase must ask again")
    if approval.state == "granted" and grant:
        if seconds is not None and abs(tx.now + seconds - approval.expires_at) > _REPEAT_SECONDS:
            raise OperationConflict(f"Approval {approval_id} is already granted, and its end cannot change")
        return
    approval.state = "granted" if grant else "denied"
    approval.by, approval.reason = by, reason and storable(reason)
    approval.expires_at = tx.now + (tx.config.approvals.valid_seconds if seconds is None else seconds)
    _save(tx, approval)


def use(tx: Transaction, approval: Approval) -> None:
    approval.state = "used"
    _save(tx, approval)


def _request(tx: Transaction, record: Record, amount: int, period_ends_at: float, number: int) -> Approval:
    approval = Approval(
        key="ap_" + hashlib.sha256(f"{record.key}:{number}:{tx.now}".encode()).hexdigest()[:16],
        operation=record.key,
        name=record.name or "",
        provider=record.provider,
        tenant=record.tenant,
        user=record.user,
        task=record.task,
        maximum=amount,
        currency=record.currency,
        requested_at=tx.now,
        period_ends_at=period_ends_at,
        expires_at=tx.now + tx.config.approvals.valid_seconds,
    )
    _save(tx, approval)
    message = f"Approval {approval.key} is needed for {record.name!r}, up to {Money(amount, record.currency)}"
    facts = {**facts_of(record), "approval": approval.key, "amount": to_decimal(amount)}
    tx.notices.append(Notice("approval", message, facts))
    return approval


def _save(tx: Transaction, approval: Approval) -> None:
    key = entry_key(approval.key, _STEPS[approval.state])
    tx.append(Entry(key, approval.key, tx.now, approval.state, by=approval.by, reason=approval.reason))
    tx.save(approval)
