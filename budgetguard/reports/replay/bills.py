"""What is really owed in each budget window. It is summed apart from the ledger, whose work it judges."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from budgetguard.ledger.budgets import caps_of
from budgetguard.ledger.periods import window_around
from budgetguard.ledger.schema import Record
from budgetguard.ledger.scopes import Scope, scopes_of
from budgetguard.ledger.transaction import Transaction
from budgetguard.money import to_decimal


class BudgetWindow(NamedTuple):
    scope: Scope
    period: str
    start: float
    cap: int
    currency: str
    call: str | None  # a per-call cap has a window for each operation


@dataclass(frozen=True)
class Leak:
    """One budget window that ended above its cap."""

    budget: str
    period: str
    starts_at: datetime | None
    cap: Decimal
    liability: Decimal
    leakage: Decimal
    currency: str


class Bill:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self.owed: Counter[BudgetWindow] = Counter()
        self.total: Counter[str] = Counter()
        self.leaked: Counter[str] = Counter()

    def windows(self, record: Record, moment: float) -> list[BudgetWindow]:
        """The capped windows that pay for an operation sent at `moment`."""
        zone = self._tx.config.timezone
        return [
            BudgetWindow(scope, period, moment, cap, currency, record.key)
            if period == "per_call"
            else BudgetWindow(scope, period, window_around(period, moment, zone)[0], cap, currency, None)
            for scope in scopes_of(record)
            for (period, currency), cap in caps_of(self._tx, scope).items()
            if currency == record.currency
        ]

    def excess(self, windows: list[BudgetWindow], cost: int) -> int:
        """How much of `cost` would lie above a cap. What lies above several counts once."""
        return min(cost, max([0, *(self.owed[window] + cost - window.cap for window in windows)]))

    def add(self, windows: list[BudgetWindow], cost: int, currency: str) -> None:
        self.leaked[currency] += self.excess(windows, cost)
        self.total[currency] += cost
        for window in windows:
            self.owed[window] += cost

    def leaks(self) -> tuple[Leak, ...]:
        """The largest first."""
        zone = self._tx.config.timezone
        leaks = (
            Leak(
                str(window.scope),
                window.period,
                None if window.period == "total" else datetime.fromtimestamp(window.start, zone),
                to_decimal(window.cap),
                to_decimal(owed),
                to_decimal(owed - window.cap),
                window.currency,
            )
            for window, owed in self.owed.items()
            if owed > window.cap
        )
        return tuple(sorted(leaks, key=lambda leak: leak.leakage, reverse=True))
