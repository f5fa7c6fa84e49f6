"""Where every budget stands. It reads balances, never history, so its cost does not grow with use."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from budgetguard.ledger import Ledger
from budgetguard.ledger.budgets import Balance, caps_of, read_balance
from budgetguard.ledger.schema import Account, Control, operations
from budgetguard.ledger.scopes import SERVICE, Scope, scope
from budgetguard.money import USD
from budgetguard.reports.controls import Switch, switches_on
from budgetguard.reports.operations import pending, waiting
from budgetguard.reports.reading import Snapshot, read

_SHARED_KINDS = ("tenant", "cost_center", "model")  # users can be millions, so they are read on request


@dataclass(frozen=True)
class BudgetView(Balance):
    kind: str
    name: str
    tenant: str | None
    used: float | None
    """The share of the cap that is spent, held or unknown. Above 1 after an overrun."""


@dataclass(frozen=True)
class Status:
    at: datetime
    ledger: str
    mode: str
    budgets: tuple[BudgetView, ...]
    """The service's first, then the fullest."""
    more_budgets: int
    switches: tuple[Switch, ...]
    unknown: int
    reviews: int
    approvals: int


def status(ledger: Ledger, only: Scope = SERVICE, *, users: bool = False, limit: int | None = None) -> Status:
    """Every capped budget, or those of one scope. A tenant's include its users'."""

    def query(snapshot: Snapshot) -> Status:
        now, count = snapshot.tx.now, sa.func.count()
        budgets = sorted(
            _budgets(snapshot, only, users),
            key=lambda b: (b.kind != only.kind, -(b.used or 0), b.kind, b.name, b.period, b.currency),
        )
        waits = sa.select(count, count.filter(operations.c.review)).where(waiting(now))
        queued, reviews = snapshot.connection.execute(waits).one()
        return Status(
            at=snapshot.now,
            ledger=ledger.database.dialect.location,
            mode=ledger.config.mode,
            budgets=tuple(budgets[:limit]),
            more_budgets=len(budgets) - len(budgets[:limit]),
            switches=switches_on(snapshot),
            unknown=queued - reviews,
            reviews=reviews,
            approvals=snapshot.connection.execute(sa.select(count).where(pending(now))).scalar_one(),
        )

    return read(ledger, query)


def _budgets(snapshot: Snapshot, only: Scope, users: bool) -> Iterator[BudgetView]:
    tx, scopes = snapshot.tx, {only}
    prefixes = [scope("user", "", only.name).key] if only.kind == "tenant" else []
    if only == SERVICE:
        prefixes = [f"{kind}:" for kind in (*_SHARED_KINDS, *["user"] * users)]
        for kind in _SHARED_KINDS:  # a section that nothing has used yet has no account
            scopes.update(scope(kind, name) for name in getattr(tx.config, f"{kind}s") if name != "*")
    for prefix in prefixes:
        scopes.update(scope(row.kind, row.name, row.tenant) for row in snapshot.starting(Account, prefix))
        scopes.update(scope(row.kind, row.name, row.tenant) for row in snapshot.starting(Control, prefix))
    tx.load((Control, each.key) for each in scopes)

    slots = {each: [slot for slot in caps_of(tx, each) if slot[0] != "per_call"] for each in scopes}
    # The scope that was asked for shows its month in each currency that it uses, capped or not.
    used = {a.currency for a in snapshot.service_accounts() if tx.get(Account, only.account_key(a.currency))}
    capped = {currency for _, currency in slots[only]}
    slots[only] += [("monthly", currency) for currency in (used | capped or {USD}) - capped]
    tx.load((Account, each.account_key(currency)) for each in scopes for _, currency in slots[each])
    for each in scopes:
        for period, currency in slots[each]:
            balance = read_balance(tx, each, period, currency)
            yield BudgetView(
                **vars(balance), kind=each.kind, name=each.name, tenant=each.tenant, used=share_used(balance)
            )


def share_used(balance: Balance) -> float | None:
    if balance.cap is None:
        return None
    return float((balance.spent + balance.held + balance.unknown) / balance.cap) if balance.cap else 1.0
