"""The promise: an operation is admitted only if, for every budget that applies,

    spent + held + unknown + amount <= cap

and the decision and the hold are one transaction.
"""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from budgetguard.errors import BudgetExceeded, Cancelled, OperationConflict, Refused, Unattributed, Unbounded
from budgetguard.ledger import approvals, task_tree
from budgetguard.ledger.asks import Ask, Patience
from budgetguard.ledger.budgets import Budget, account_of, caps_of
from budgetguard.ledger.controls import refuse_if_stopped, switches_of
from budgetguard.ledger.periods import local_day
from budgetguard.ledger.schema import NEVER, Account, Approval, Control, Note, Record, Row, TaskNode, Window
from budgetguard.ledger.scopes import SERVICE, Scope, named_scope, scopes_of
from budgetguard.ledger.transaction import Transaction
from budgetguard.ledger.transitions import DROP_OPERATION, move, sweep
from budgetguard.ledger.writer import NotYet


class Admitted(NamedTuple):
    record: Record
    units: int
    is_capped: bool = True
    shortage: BudgetExceeded | None = None  # why it got fewer units than it asked for
    overruled: Refused | None = None  # what shadow mode let through


@dataclass(slots=True)
class Admission:
    """One caller's attempt to be admitted. The writer runs it again for as long as it waits."""

    record: Record
    ask: Ask
    lineage: task_tree.Lineage
    timeout: float  # for the hold: until a reservation expires, or a submitted call turns unknown
    wait: float = 0
    fingerprint: str | None = None
    as_asked_only: bool = False  # answer None if it does not fit, for the caller can tighten its ask
    withdrawn: bool = False
    may_have_committed: bool = False
    clock: Callable[[], float] = time.monotonic  # of waiting; a replay brings its own
    _patience: Patience | None = field(default=None, init=False)
    _decision: Admitted | None = field(default=None, init=False)

    def reads(self) -> Iterator[tuple[type[Row], str]]:
        yield from ((Account, scope.account_key(self.record.currency)) for scope in scopes_of(self.record))
        yield from ((Control, switch.key) for switch in switches_of(self.record))
        yield from ((TaskNode, task) for task in self.record.lineage)

    def __call__(self, tx: Transaction) -> Admitted | NotYet | None:
        if self.withdrawn:
            raise Cancelled("The caller stopped waiting")
        earlier = self._earlier(tx)
        if earlier and earlier.state != "released":
            return self._decision or Admitted(copy.copy(earlier), self.ask.units)
        if self._patience and (not_yet := self._patience.go_on_waiting(tx)):
            return not_yet
        # If the clock steps back, the operation still belongs to the windows that are open.
        moment = max(tx.now, account_of(tx, SERVICE, self.record.currency, tx.now).windows["hourly"].start)
        try:
            refuse_if_stopped(tx, self.record)
            steps = task_tree.step_counts(tx, self.lineage, self.fingerprint)
            budgets = self._budgets(tx, moment)
            units = self._fit(tx, budgets)
            if not isinstance(units, int):
                return units
            approval = self._approval(tx, budgets)
        except Refused as refusal:
            if tx.config.mode == "enforce":
                raise
            return self._hold(tx, earlier, moment, Admitted(self.record, self.ask.units, overruled=refusal))
        shortage = None
        if tx.config.mode == "shadow":  # the request goes as it is
            units = self.ask.units
        elif units < self.ask.units:
            tightest = min(budgets, key=lambda budget: budget.available)
            shortage = tightest.exceeded(
                tx, self.ask.amount(self.ask.units), ", so the answer was cut short", self.lineage
            )
        return self._hold(
            tx, earlier, moment, Admitted(self.record, units, bool(budgets), shortage), steps, approval
        )

    def _earlier(self, tx: Transaction) -> Record | None:
        """The operation of the same key. A new id is looked up only after a commit that may have failed."""
        record = self.record
        earlier = tx.get(Record, record.key) if record.kind == "purchase" or self.may_have_committed else None
        if earlier and record.kind == "purchase":
            terms = self.ask.amount(0), record.provider, record.currency
            if (earlier.hold, earlier.provider, earlier.currency) != terms:
                raise OperationConflict(
                    f"The key {record.name!r} already names an operation with another amount, provider or"
                    " currency; use a new key for a new purchase"
                )
        return earlier

    def _budgets(self, tx: Transaction, moment: float) -> list[Budget]:
        record = self.record
        budgets: list[Budget] = []
        unattributed = set(tx.config.required_identities)
        for scope in scopes_of(record):
            caps = caps_of(tx, scope, self.lineage)
            if scope.kind in unattributed and (caps or _is_covered(tx, scope)):
                unattributed.remove(scope.kind)
            if not caps:
                continue
            account, found = account_of(tx, scope, record.currency, moment), len(budgets)
            for (period, currency), cap in caps.items():
                if currency == record.currency:
                    budgets.append(
                        Budget(scope, period, cap, account, account.windows.get(period, _ONE_CALL))
                    )
            if len(budgets) == found:
                raise Unbounded(
                    f"The {scope} is capped in {min(unit for _, unit in caps)}, but not in {record.currency},"
                    " and nothing is converted",
                    budget=str(scope),
                    currency=record.currency,
                    remedy='give it a cap in each currency, as in ["$10", "10 EUR"]',
                )
        if unattributed:
            raise _unattributed(min(unattributed), record)
        for model in record.details.get("other_models", ()):
            _refuse_if_capped(tx, model, record)
        return budgets

    def _fit(self, tx: Transaction, budgets: list[Budget]) -> int | NotYet | None:
        """How many units to hold: as asked, else an ample share, else wait, else what the money buys."""
        ask, amount = self.ask, self.ask.amount(self.ask.units)
        short = [budget for budget in budgets if budget.available < amount]
        if not short:
            return ask.units
        if not tx.swept and sweep(tx):
            return self._fit(tx, budgets)
        if self.as_asked_only:
            return None

        wanted = ask.units
        for budget in short:
            if budget.period == "per_call":  # nobody else shares it, and waiting cannot raise it
                wanted = min(wanted, ask.units_for(budget.cap))
                if wanted < ask.least:
                    raise budget.exceeded(tx, ask.amount(ask.least), ask.purpose, self.lineage)
        short = [budget for budget in short if budget.available < ask.amount(wanted)]
        if not short:
            return wanted
        tightest = min(short, key=lambda budget: budget.available)
        affordable = ask.units_for(tightest.available)
        if affordable >= ask.ample:
            return max(affordable // 2, ask.ample)
        self._patience = self._patience or Patience(
            ask, self.wait, self.clock, is_purchase=self.record.kind == "purchase"
        )
        if not_yet := self._patience.wait_on(tx, tightest, enough=ask.amount(min(wanted, ask.ample))):
            return not_yet
        if affordable >= ask.least:
            return affordable
        raise tightest.exceeded(tx, ask.amount(ask.least), ask.purpose, self.lineage)

    def _approval(self, tx: Transaction, budgets: list[Budget]) -> Approval | None:
        amount = self.ask.amount(0)
        if self.record.kind != "purchase" or not approvals.needs_approval(tx, self.record, amount):
            return None
        task_tree.store(tx, self.lineage)  # the approver may want to see it
        return approvals.granted_for(
            tx, self.record, amount, min((b.window.end for b in budgets), default=NEVER)
        )

    def _hold(
        self,
        tx: Transaction,
        earlier: Record | None,
        moment: float,
        decision: Admitted,
        steps: list[Note] | None = None,
        approval: Approval | None = None,
    ) -> Admitted:
        task_tree.store(tx, self.lineage)  # only now, so that a flood of refusals stores nothing
        record = copy.copy(self.record)  # ours must stay as it is, should the transaction be retried
        record.details = dict(record.details)
        if earlier:  # admitted again, perhaps for another task; its journal goes on
            record.entries = earlier.entries
            tx.delete(Record, DROP_OPERATION, row=record.key)
        record.reserved_at, record.day = moment, local_day(moment, tx.config.timezone)
        record.hold, due_at = self.ask.amount(decision.units), tx.now + self.timeout
        if self.ask.units:  # so that history can be replayed against other caps
            record.details["ask"] = self.ask[:5]
        if decision.overruled:
            record.details["would_refuse"] = type(decision.overruled).__name__
        if approval:
            approvals.use(tx, approval)
            record.details["approval"], due_at = approval.key, min(due_at, approval.expires_at)
        for count in steps or ():
            tx.save(count)
        if record.kind == "purchase":
            move(tx, record, "reserved", record.hold, "reserved", due_at=due_at)
        else:
            move(tx, record, "submitted", record.hold, "submitted", due_at=due_at)
        self.may_have_committed = True
        self._decision = Admitted(copy.copy(record), *decision[1:])
        return self._decision


_ONE_CALL = Window(0, NEVER)


def _is_covered(tx: Transaction, scope: Scope) -> bool:
    """Whether someone chose to leave this tenant or user without a cap."""
    control = tx.get(Control, scope.key)
    was_set = control is not None and any(tx.now < change.until for change in control.caps)
    return was_set or tx.config.budget_for(scope.kind, scope.name) is not None


def _refuse_if_capped(tx: Transaction, model: str, record: Record) -> None:
    """An operation charges one model's budget, so the cap of a second could not hold."""
    if caps_of(tx, other := named_scope(model=model)):
        raise Unbounded(
            f"The {other} is capped, and this request would use it on the budget of {record.model!r}",
            budget=str(other),
            remedy="send its work in a request of its own, or cap a task or tenant in its place",
        )


def _unattributed(kind: str, record: Record) -> Unattributed:
    if (name := getattr(record, kind)) is None:
        problem, remedy = (
            f"this work has no {kind}",
            f"run it in task({kind}=...) or on wrap(client, {kind}=...)",
        )
    else:
        problem, remedy = (
            f"none covers {kind} {name!r}",
            f'add [{kind}s."*"] or a section for it, or call set_cap',
        )
    return Unattributed(
        f"The configuration caps {kind}s, and {problem}", remedy=f"{remedy}, or set allow_unattributed = true"
    )
