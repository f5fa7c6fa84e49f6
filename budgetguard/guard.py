"""Wires the parts together."""

import os
from collections.abc import Callable
from datetime import date
from typing import Any, Literal, TypeVar, Unpack

from budgetguard.clients import everywhere, quotes, seam
from budgetguard.clients.planning import Binding
from budgetguard.concurrency import BLOCKING, finish
from budgetguard.config import EventName, Limits, Period, load_config, validate
from budgetguard.config.loading import Source
from budgetguard.events import Event, Events
from budgetguard.ledger import Ledger, controls
from budgetguard.ledger.budgets import Balance, read_balance
from budgetguard.ledger.periods import timestamp
from budgetguard.ledger.scopes import Scope, checked_name, named_scope
from budgetguard.money import Amount, parse_money
from budgetguard.pricing import Prices
from budgetguard.reports import audit, operations
from budgetguard.spending import Spending
from budgetguard.tasks import Task, TaskLimits, Terms, current_task
from budgetguard.tools import operations as purchases
from budgetguard.tools.admin import Admin
from budgetguard.tools.paid import Lookup, PaidTool

Client = TypeVar("Client")


class Interface:
    """The functions that the module and each `Guard` have in common."""

    def __init__(self, guard: Callable[[], "Guard"]) -> None:
        self._guard = guard

    def wrap(self, client: Client, *, tenant: str | None = None, user: str | None = None) -> Client:
        """A guarded copy of a client, of the same type, optionally bound to a tenant or user."""
        return seam.guarded_copy(client, Binding(self._guard, *_names(tenant=tenant, user=user)))

    def install(self) -> None:
        """Guard every client that this process makes from now on, also those that a framework makes."""
        everywhere.install(Binding(self._guard))

    def uninstall(self) -> None:
        """Undo `install`. Clients that it has guarded stay guarded."""
        everywhere.uninstall()

    def task(
        self,
        name: str | None = None,
        *,
        id: str | None = None,
        cap: Amount | list[Amount] | None = None,
        tenant: str | None = None,
        user: str | None = None,
        cost_center: str | None = None,
        **limits: Unpack[TaskLimits],
    ) -> Task:
        """A unit of work with its own budget, for `with` or `async with`. The same `id` joins it."""
        guard, given = self._guard(), validate(Limits, {"cap": cap, **limits}, "task")
        names = _names(id=id, name=name or None, tenant=tenant, user=user, cost_center=cost_center)
        terms = Terms(given, *names)
        return Task(guard.ledger, terms, guard.spending.report)

    def balance(
        self,
        *,
        tenant: str | None = None,
        user: str | None = None,
        task: str | Task | None = None,
        cost_center: str | None = None,
        model: str | None = None,
        period: Period | None = None,
        currency: str | None = None,
    ) -> Balance:
        """The balance of one scope, or with none named of the whole service."""
        scope = _scope(tenant, user, task, cost_center, model)
        return self._guard().ledger.read_swept(lambda tx: read_balance(tx, scope, period, currency))

    def set_cap(
        self,
        amount: Amount | None,
        *,
        tenant: str | None = None,
        user: str | None = None,
        task: str | Task | None = None,
        cost_center: str | None = None,
        model: str | None = None,
        period: Period | Literal["per_call"] | None = None,
        until: date | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Set a cap for every process at once. It wins over the file, and None is unlimited."""
        guard, scope = self._guard(), _scope(tenant, user, task, cost_center, model)
        cap = None if amount is None else parse_money(amount)
        end = None if until is None else timestamp(until, guard.config.timezone)
        guard.ledger.apply(lambda tx: controls.set_cap(tx, scope, cap, period, end, by, reason))

    def reserve(
        self,
        key: str,
        amount: Amount,
        *,
        provider: str | None = None,
        merchant: str | None = None,
        wait: float = 0,
    ) -> purchases.Operation:
        """Hold money for any paid thing, charged to the current task. The same key is the same operation."""
        spending = self._guard().spending
        return finish(
            purchases.reserve(
                spending, BLOCKING, key, amount, provider=provider, merchant=merchant, wait=wait
            )
        )

    def paid(
        self,
        max_cost: Amount | Callable[..., Amount] | None = None,
        *,
        provider: str | None = None,
        merchant: str | None = None,
        key: Callable[..., str] | None = None,
        cost: Callable[[Any], Amount] | None = None,
        lookup: Lookup | None = None,
        name: str | None = None,
        wait: float = 0,
        timeout: float = purchases.SUBMITTED_SECONDS,
    ) -> PaidTool:
        """Decorate a sync or async tool, so that each call reserves, submits and settles.

        `max_cost` and `key` may be functions of the tool's arguments, and `cost` one of its result.
        """
        return PaidTool(self._guard, max_cost, provider, merchant, key, cost, lookup, name, wait, timeout)

    def quote(self, route: str, /, *, base_url: str | None = None, **request: Any) -> quotes.Quote:
        """What a request to a route such as "chat/completions" would hold, and why. Nothing is sent."""
        guard = self._guard()
        return quotes.quote(guard.config, guard.prices, route, request, base_url)

    def on(self, event: EventName, callback: Callable[[Event], object]) -> None:
        """Call back on an event, from a thread of the callback's own."""
        self._guard().spending.events.on(event, callback)

    def trace(self, id: str) -> operations.TaskView | operations.OperationView:
        """All that a task and its descendants did, or the history of one operation."""
        return operations.trace(self._swept(), id)

    def queue(self, *, tenant: str | None = None) -> list[operations.OperationView]:
        """The operations that wait for evidence or for a person, oldest first."""
        return operations.queue(self._swept(), tenant=tenant)

    def audit(self) -> audit.Audit:
        """Recompute every balance from the journal."""
        return audit.audit(self._guard().ledger)

    def _swept(self) -> Ledger:
        ledger = self._guard().ledger
        ledger.read_swept(lambda _: None)
        return ledger


class Guard(Interface):
    """One configuration and one ledger, for apps that want no global."""

    def __init__(self, config: Source = None, *, ledger: str | os.PathLike[str] | None = None) -> None:
        super().__init__(lambda: self)
        self.config = load_config(config, ledger)
        events = Events(self.config.alerts)
        self.ledger = Ledger(self.config, events.announce)
        self.spending = Spending(self.ledger, events)
        self.prices = Prices(self.config)
        self.admin = Admin(self.ledger, lambda client: seam.fetcher(client, Binding(self._guard)))

    def close(self) -> None:
        """Finish pending writes and close the connections. It happens by itself when Python exits."""
        self.ledger.close()


def _names(**names: str | None) -> Any:
    return [name if name is None else checked_name(what, name) for what, name in names.items()]


def _scope(
    tenant: str | None, user: str | None, task: str | Task | None, cost_center: str | None, model: str | None
) -> Scope:
    if user is not None and tenant is None and (running := current_task()):  # users are inside their tenant
        tenant = running.tenant
    task = task.id if isinstance(task, Task) else task
    return named_scope(tenant=tenant, user=user, task=task, cost_center=cost_center, model=model)
