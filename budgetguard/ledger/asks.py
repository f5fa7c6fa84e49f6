"""What an operation asks of its budgets, and how long it waits for it."""

from collections.abc import Callable
from typing import NamedTuple

from budgetguard.ledger.budgets import Budget
from budgetguard.ledger.schema import Account, Control
from budgetguard.ledger.transaction import Transaction
from budgetguard.ledger.writer import NotYet
from budgetguard.money import NANO


class Ask(NamedTuple):
    """What an operation wants: a fixed part, and units (output tokens) of which it can do with fewer.

    `fixed` and `unit_price` are in billionths of a nano-unit, because a token can cost less than one.
    """

    fixed: int
    unit_price: int = 0
    units: int = 0
    ample: int = 0  # enough units to go ahead at once, without waiting for more money
    least: int = 0
    purpose: str = ""  # completes "cannot cover $1" when even the least does not fit

    def amount(self, units: int) -> int:
        return -(-(self.fixed + self.unit_price * units) // NANO)

    def units_for(self, money: int) -> int:
        """Negative if the money does not cover the fixed part."""
        left = money * NANO - self.fixed
        return left // self.unit_price if self.unit_price else self.units if left >= 0 else -1


class Patience:
    """One caller's wait for money.

    A model call waits for calls in flight, until `seconds` pass in which none ends. A purchase waits
    `seconds` whatever happens, since someone may raise the cap.
    """

    def __init__(self, ask: Ask, seconds: float, clock: Callable[[], float], *, is_purchase: bool) -> None:
        self._seconds, self._clock, self._is_purchase = seconds, clock, is_purchase
        self._least = ask.amount(ask.least)
        self._give_up_at: float | None = None
        self._finished_seen: tuple[str, int] | None = None
        self._blocked_by: tuple[Budget, int, int] | None = None

    def wait_on(self, tx: Transaction, tightest: Budget, enough: int) -> NotYet | None:
        """None if waiting cannot help, or has gone on too long. `enough` is what would end the wait."""
        self._blocked_by = None
        can_help = tightest.may_come_back > 0 and tightest.available + tightest.may_come_back >= self._least
        if not (can_help or self._is_purchase):
            return None
        now, finished = self._clock(), (tightest.account.key, tightest.account.finished)
        if self._give_up_at is None or (finished != self._finished_seen and not self._is_purchase):
            self._give_up_at, self._finished_seen = now + self._seconds, finished
        if now >= self._give_up_at:
            return None
        self._blocked_by = tightest, enough, tx.controls
        return NotYet(min(self._give_up_at, now + tightest.window.end - tx.now))

    def go_on_waiting(self, tx: Transaction) -> NotYet | None:
        """A quick look, since every commit asks every waiter. None means that the answer may have changed."""
        if self._blocked_by is None:
            return None
        (scope, period, cap, earlier, _), enough, controls = self._blocked_by
        account = tx.get(Account, earlier.key)
        if account is None or controls != tx.controls or tx.changes.get(Control):
            return None
        budget = Budget(scope, period, cap, account, account.windows[period])
        is_blocked = budget.available < enough and tx.now < budget.window.end
        return self.wait_on(tx, budget, enough) if is_blocked else None
