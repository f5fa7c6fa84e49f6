"""The life of an operation. `move` is the only code that changes a balance.

reserved ──> submitted ──> settled
   │             │  └────> released   (proved not billed)
   │             └──> unknown ──> settled | released
   └──> released     (never sent; may also expire)
"""

import copy
from typing import Any

import sqlalchemy as sa

from budgetguard.errors import ConfigError, OperationConflict
from budgetguard.ledger import alerts
from budgetguard.ledger.budgets import account_of
from budgetguard.ledger.controls import refuse_if_stopped
from budgetguard.ledger.periods import local_day
from budgetguard.ledger.schema import NEVER, Day, Entry, Record, State, entry_key, operations, select_rows
from budgetguard.ledger.scopes import scopes_of, storable
from budgetguard.ledger.transaction import Transaction
from budgetguard.money import Money

_CLOCKS_DIFFER = 24 * 3600
_SWEEP_LIMIT = 500
DUE = (
    select_rows(Record)
    .where(operations.c.due_at <= sa.bindparam("now"))
    .order_by(operations.c.due_at)
    .limit(_SWEEP_LIMIT)
)
DROP_OPERATION = operations.delete().where(operations.c.key == sa.bindparam("row"))


def move(
    tx: Transaction,
    record: Record,
    state: State,
    amount: int,
    action: str,
    *,
    due_at: float | None = None,
    by: str | None = None,
    reason: str | None = None,
) -> None:
    """Change an operation, its accounts and the journal together."""
    before, was_in_flight = shares_of(record), _in_flight(record)
    record.state, record.amount, record.changed_at = state, amount, tx.now
    record.due_at = NEVER if record.review and due_at is None else due_at
    after = shares_of(record)
    spent, held, unknown = after[0] - before[0], after[1] - before[1], after[2] - before[2]
    in_flight, moment = _in_flight(record) - was_in_flight, max(tx.now, record.reserved_at)

    for scope in scopes_of(record):
        account = tx.save(account_of(tx, scope, record.currency, moment))
        account.in_flight += in_flight
        account.finished += held < 0
        for window in account.windows.values():
            if window.start <= record.reserved_at:  # else the period in which it reserved is over
                window.spent += spent
                window.held += held
                window.unknown += unknown
        if spent + unknown > 0 and scope.kind != "task":
            alerts.check_thresholds(tx, scope, account)
    if spent:
        key = f"{record.day}:{record.currency}"
        tx.save(tx.get(Day, key) or Day(key, record.day, record.currency)).spent += spent

    record.entries += 1
    key, reason = entry_key(record.key, record.entries), reason and storable(reason)
    tx.append(Entry(key, record.key, tx.now, action, spent, held, unknown, by, reason))
    tx.save(record)


def shares_of(record: Record) -> tuple[int, int, int]:
    """What it adds to spent, held and unknown."""
    if record.state == "settled":
        return record.amount, 0, 0
    if record.state == "unknown":
        return 0, 0, record.amount
    return 0, record.amount, 0  # a released operation's amount is zero


def _in_flight(record: Record) -> int:
    return record.amount if record.state == "submitted" and record.kind == "call" else 0


def submit(tx: Transaction, record: Record, claim: str, timeout: float) -> None:
    """Exactly one claim wins. The same claim again is a transaction that was retried."""
    if record.details.get("claim") == claim:
        return
    if record.state == "reserved" and tx.now >= (record.due_at or NEVER):
        _expire(tx, record)
    if record.state != "reserved":
        remedy = "reserve it again first" if record.state == "released" else "one hold buys once"
        raise OperationConflict(
            f"Operation {record.name!r} is {record.state} and cannot be submitted: {remedy}"
        )
    if tx.config.mode == "enforce":
        refuse_if_stopped(tx, record)
    record.details["claim"] = claim
    move(tx, record, "submitted", record.amount, "submitted", due_at=tx.now + timeout)


def hand_over(tx: Transaction, record: Record, timeout: float) -> None:
    """The provider took a job that it will finish later."""
    if record.state == "submitted":
        move(tx, record, "submitted", record.amount, "accepted", due_at=tx.now + timeout)


def settle(
    tx: Transaction,
    record: Record,
    cost: int,
    *,
    assumed: bool = False,
    details: dict[str, Any] | None = None,
    action: str = "settled",
    by: str | None = None,
    reason: str | None = None,
) -> None:
    """The real cost counts in full: above the hold, above the cap, and after a release."""
    if record.state == "settled" and not (record.assumed and not assumed):
        if assumed or cost in (record.amount, record.details.get("first_cost")):
            return
        raise OperationConflict(
            f"Operation {record.name!r} is already settled at {Money(record.amount, record.currency)};"
            " use refund() or correct() to change that"
        )
    record.details.update(details or {})
    record.assumed = assumed
    _charge(tx, record, cost, action, by, reason)


def correct(
    tx: Transaction, record: Record, cost: int, action: str, by: str | None, reason: str | None
) -> None:
    """Change a settled amount with a new journal entry. The old entries stay."""
    if record.state != "settled":
        raise OperationConflict(
            f"Operation {record.name!r} is {record.state}; only a settled one can be {action}"
        )
    if cost != record.amount or record.assumed:
        record.details.setdefault("first_cost", record.amount)
        record.assumed = False
        _charge(tx, record, cost, action, by, reason)


def refund(
    tx: Transaction, record: Record, amount: int, key: str, by: str | None, reason: str | None
) -> None:
    refunds = record.details.get("refunds", {})
    if refunds.get(key, amount) != amount:
        raise OperationConflict(f"Refund {key!r} was already recorded with another amount")
    if key not in refunds:
        if amount > record.amount:
            raise OperationConflict(f"The refund is more than operation {record.name!r} has cost")
        correct(tx, record, record.amount - amount, "refunded", by, reason)
        tx.save(record).details["refunds"] = {**refunds, key: amount}


def _charge(
    tx: Transaction, record: Record, cost: int, action: str, by: str | None, reason: str | None
) -> None:
    if cost > record.hold and not record.overrun:
        record.overrun, record.review = True, record.kind == "purchase"
        alerts.overrun(tx, record, cost)
    move(tx, record, "settled", cost, action, by=by, reason=reason)


def release(tx: Transaction, record: Record, reason: str | None = None, by: str | None = None) -> None:
    """Free the hold. A release never undoes a settlement."""
    if record.state not in ("settled", "released"):
        move(tx, record, "released", 0, "released", by=by, reason=reason)


def mark_unknown(tx: Transaction, record: Record, reason: str, at_most: int | None = None) -> None:
    """Keep the hold, or the part of it that the evidence still allows."""
    amount = record.amount if at_most is None else min(record.amount, at_most)
    if record.state in ("reserved", "submitted"):
        record.details["evidence"] = storable(reason)
        due_at = NEVER if record.kind == "purchase" else tx.now + tx.config.assume_spent_seconds
        move(tx, record, "unknown", amount, "unknown", due_at=due_at, reason=reason)
        alerts.unknown(tx, record, reason)
    elif record.state == "unknown" and amount < record.amount:
        move(tx, record, "unknown", amount, "shrunk", due_at=record.due_at, reason=reason)


def close_review(tx: Transaction, record: Record, by: str, reason: str) -> None:
    if record.review:
        record.review = False
        move(tx, record, record.state, record.amount, "reviewed", by=by, reason=reason)


def record_spend(tx: Transaction, records: list[Record], by: str | None, reason: str | None) -> int:
    """Count each `hold` as spent elsewhere, at its `reserved_at` or now. Returns how many were new."""
    tx.load((Record, record.key) for record in records)
    new: dict[str, Record] = {}
    for record in records:
        known = tx.get(Record, record.key) or new.setdefault(record.key, record)
        is_same_day = not (record.reserved_at and known.day) or known.day == _day_of(tx, record)
        if _terms(known) != _terms(record) or not is_same_day:
            raise OperationConflict(f"{record.name!r} was already recorded with another amount, day or payer")
        if record.reserved_at > tx.now + _CLOCKS_DIFFER:
            raise ConfigError(f"{record.name!r} is dated in the future")
    for record in map(copy.copy, new.values()):  # the caller's must stay as they are, for a retry
        record.day, record.reserved_at = _day_of(tx, record), min(record.reserved_at or tx.now, tx.now)
        move(tx, record, "settled", record.hold, "imported", by=by, reason=reason)
    return len(new)


def _day_of(tx: Transaction, record: Record) -> str:
    return local_day(record.reserved_at or tx.now, tx.config.timezone)


def _terms(record: Record) -> tuple[object, ...]:
    return record.hold, record.currency, record.provider, scopes_of(record)


def sweep(tx: Transaction) -> bool:
    """Act on what has fallen due. Any process does this in passing, so no daemon is needed."""
    tx.swept = True
    due = [record for record in tx.find(Record, DUE, now=tx.now) if (record.due_at or NEVER) <= tx.now]
    for record in due:
        if record.state == "reserved":
            _expire(tx, record)
        elif record.state == "submitted":
            mark_unknown(tx, record, "no outcome arrived in time")
        else:
            settle(tx, record, record.amount, assumed=True, action="assumed", reason="unknown for too long")
    return bool(due)


def _expire(tx: Transaction, record: Record) -> None:
    move(tx, record, "released", 0, "expired")
