"""What the ledger tells people about: thresholds, overruns, unknowns and refusals."""

from typing import Any

import sqlalchemy as sa

from budgetguard.ledger.budgets import Budget, caps_of
from budgetguard.ledger.periods import local_day
from budgetguard.ledger.schema import Account, Incident, Note, Record, incidents
from budgetguard.ledger.scopes import Scope, scopes_of, storable
from budgetguard.ledger.transaction import Notice, Transaction
from budgetguard.money import Money, to_decimal

KEPT_INCIDENTS = 1000

_NEWEST = sa.select(incidents.c.key).order_by(incidents.c.last_at.desc()).limit(KEPT_INCIDENTS - 1)
_DROP_OLDEST = incidents.delete().where(incidents.c.key.not_in(_NEWEST))


def facts_of(record: Record) -> dict[str, Any]:
    names = ("tenant", "user", "task", "provider", "model", "currency")
    return {
        "operation": record.key,
        **{name: getattr(record, name) for name in names},
        "hold": to_decimal(record.hold),
        "amount": to_decimal(record.amount),
    }


def check_thresholds(tx: Transaction, scope: Scope, account: Account) -> None:
    """Announce each threshold once for a period and a cap, whichever process crosses it."""
    thresholds = tx.config.alerts.thresholds
    for (period, currency), cap in caps_of(tx, scope).items():
        window = account.windows.get(period)
        if not (window and cap and thresholds and currency == account.currency):
            continue
        used = window.spent + window.unknown
        if used * 100 < cap * min(thresholds):
            continue
        for percent in sorted(percent for percent in thresholds if used * 100 >= cap * percent):
            key = f"alert:{account.key}:{period}:{window.start}:{cap}:{percent}"
            if not tx.get(Note, key):
                tx.save(Note(key, tx.now, percent))
                message = f"{scope} has used {percent}% of its {period} cap of {Money(cap, currency)}"
                facts = Budget(scope, period, cap, account, window).facts(tx)
                tx.notices.append(Notice("threshold", message, {**facts, "percent": percent}))


def overrun(tx: Transaction, record: Record, cost: int) -> None:
    paid, hold = Money(cost, record.currency), Money(record.hold, record.currency)
    message = f"Overrun: operation {record.key} cost {paid}, above its hold of {hold}; it counts in full"
    tx.notices.append(Notice("overrun", message, {**facts_of(record), "amount": to_decimal(cost)}))
    payer = scopes_of(record)[record.tenant is not None]
    count_incident(tx, "overrun", record.model or record.provider or "", str(payer), message)


def unknown(tx: Transaction, record: Record, reason: str) -> None:
    kept = Money(record.amount, record.currency)
    message = f"The outcome of operation {record.key} is unknown ({reason}); {kept} stays counted"
    tx.notices.append(Notice("unknown", message, facts_of(record)))


def count_incident(tx: Transaction, event: str, error: str, budget: str, message: str) -> None:
    """Repeats share a row and only the newest rows stay, so a flood cannot grow the ledger."""
    budget, message = storable(budget, 550), storable(message)
    key = f"{local_day(tx.now, tx.config.timezone)}:{event}:{error}:{budget}"
    incident = tx.get(Incident, key)
    if incident is None:
        tx.delete(Incident, _DROP_OLDEST)
        incident = Incident(key, event, error, budget, message, tx.now)
    incident.count, incident.last_at, incident.message = incident.count + 1, tx.now, message
    tx.save(incident)
