"""A scope's caps, set beside what it has used."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from budgetguard.config import PERIODS, Caps
from budgetguard.errors import BudgetExceeded, ConfigError
from budgetguard.ledger.periods import window_around
from budgetguard.ledger.schema import NEVER, Account, Control, TaskNode, Window
from budgetguard.ledger.scopes import Scope
from budgetguard.ledger.transaction import Transaction
from budgetguard.money import USD, Money, currency_name, to_decimal

_NO_CAPS: Caps = {}


@dataclass(frozen=True)
class Balance:
    """One budget at one moment. `cap` and `available` are None where nothing caps it."""

    cap: Decimal | None
    spent: Decimal
    held: Decimal
    unknown: Decimal
    available: Decimal | None
    currency: str
    resets_at: datetime | None
    period: str
    owner: str | None


class Budget(NamedTuple):
    scope: Scope
    period: str
    cap: int
    account: Account
    window: Window

    @property
    def available(self) -> int:
        return self.cap - self.window.spent - self.window.held - self.window.unknown

    @property
    def may_come_back(self) -> int:
        return min(self.window.held, self.account.in_flight)

    def facts(self, tx: Transaction) -> dict[str, Any]:
        facts = vars(_balance(tx, self.scope, self.period, self.cap, self.account.currency, self.window))
        return {"budget": str(self.scope), **facts}

    def exceeded(
        self, tx: Transaction, asked: int, purpose: str, lineage: tuple[TaskNode, ...]
    ) -> BudgetExceeded:
        node = _node_of(self.scope, lineage)
        payer = f"task {node.name!r}" if node and node.name else self.scope
        facts, window = self.facts(tx), self.window
        cap, spent, held, unknown, amount = (
            Money(nanos, self.account.currency)
            for nanos in (self.cap, window.spent, window.held, window.unknown, asked)
        )
        ways = ["raise the cap" if not facts["owner"] else f"ask {facts['owner']} to raise the cap"]
        if window.unknown:
            ways.append("resolve the unknown operations (`budgetguard queue`)")
        if facts["resets_at"]:
            ways.append(f"wait until it resets at {facts['resets_at']:%Y-%m-%d %H:%M %Z}")
        used = (
            "" if self.period == "per_call" else f", with {spent} spent, {held} held and {unknown} unknown,"
        )
        return BudgetExceeded(
            f"The {self.period.replace('_', '-')} cap of {cap} for {payer}{used}"
            f" cannot cover {amount}{purpose}",
            **facts,
            asked=to_decimal(asked),
            remedy=", or ".join(ways),
        )


def caps_of(tx: Transaction, scope: Scope, lineage: tuple[TaskNode, ...] = ()) -> Caps:
    """The caps in force: those set at run time win over the file's, or the task's own.

    `lineage` supplies tasks that may not be stored yet.
    """
    if scope.kind == "task":
        node = _node_of(scope, lineage) or tx.get(TaskNode, scope.name)
        caps = {("total", currency): cap for currency, cap in node.caps.items()} if node else _NO_CAPS
    else:
        section = tx.config.budget_for(scope.kind, scope.name)
        caps = section.caps if section else _NO_CAPS
    control = tx.get(Control, scope.key)
    if control is None:
        return caps
    changes = {(c.period, c.currency): c.amount for c in control.caps if tx.now < c.until}
    return {slot: cap for slot, cap in (caps | changes).items() if cap is not None}


def _node_of(scope: Scope, lineage: tuple[TaskNode, ...]) -> TaskNode | None:
    for node in lineage if scope.kind == "task" else ():
        if node.key == scope.name:
            return node
    return None


def account_of(tx: Transaction, scope: Scope, currency: str, moment: float) -> Account:
    """The scope's account, with its windows turned forward to `moment`.

    Every period is kept whether it is capped or not, so a cap added later counts what is already spent.
    """
    key, zone = scope.account_key(currency), tx.config.timezone
    account = tx.get(Account, key)
    if account is None:
        periods = ("total",) if scope.kind == "task" else PERIODS
        windows: dict[str, Window] = {
            period: Window(*window_around(period, moment, zone)) for period in periods
        }
        return Account(key, scope.kind, scope.name, scope.tenant, currency, windows)
    for period, window in account.windows.items():
        if moment >= window.end:
            start, end = window_around(period, moment, zone)
            # After a change of time zone the new window starts where the old one ended.
            account.windows[period] = Window(max(start, window.end), end)
    return account


def read_balance(
    tx: Transaction, scope: Scope, period: str | None = None, currency: str | None = None
) -> Balance:
    """With no period named, the capped one with least available."""
    caps = caps_of(tx, scope)
    capped_in = sorted({unit for _, unit in caps})
    currency = currency_name(currency or (USD if USD in capped_in or not caps else capped_in[0]))
    account = account_of(tx, scope, currency, tx.now)
    if period is None:
        budgets = [
            Budget(scope, p, caps[p, currency], account, w)
            for p, w in account.windows.items()
            if (p, currency) in caps
        ]
        period = min(budgets, key=lambda budget: budget.available).period if budgets else "total"
    if period not in account.windows:
        raise ConfigError(f"{scope} has no period {period!r}; use {', '.join(account.windows)}")
    return _balance(tx, scope, period, caps.get((period, currency)), currency, account.windows[period])


def _balance(
    tx: Transaction, scope: Scope, period: str, cap: int | None, currency: str, window: Window
) -> Balance:
    section = None if scope.kind == "task" else tx.config.budget_for(scope.kind, scope.name)
    used = window.spent + window.held + window.unknown
    return Balance(
        cap=None if cap is None else to_decimal(cap),
        spent=to_decimal(window.spent),
        held=to_decimal(window.held),
        unknown=to_decimal(window.unknown),
        available=None if cap is None else to_decimal(max(cap - used, 0)),
        currency=currency,
        resets_at=datetime.fromtimestamp(window.end, tx.config.timezone) if window.end < NEVER else None,
        period=period,
        owner=section.owner if section else None,
    )
