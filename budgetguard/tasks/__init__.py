"""Tasks: who pays for the running code, and under which limits."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, Self

from budgetguard.concurrency import ASYNC, BLOCKING, Runtime, finish
from budgetguard.config import Config, Limits, load_config
from budgetguard.errors import (
    Cancelled,
    LedgerUnavailable,
    LimitExceeded,
    OperationConflict,
    Refused,
    Unattributed,
)
from budgetguard.ledger import Ledger, controls, task_tree
from budgetguard.ledger.budgets import Balance, read_balance
from budgetguard.ledger.schema import TaskNode
from budgetguard.ledger.scopes import new_id, scope
from budgetguard.ledger.task_tree import Lineage
from budgetguard.ledger.transaction import Transaction
from budgetguard.tasks import context
from budgetguard.tasks.context import Block, current_block
from budgetguard.tasks.following import follow_asyncio, follow_threads
from budgetguard.tasks.payer import Payer, current_payer
from budgetguard.tasks.terms import TaskLimits, Terms, within_depth

__all__ = [
    "Config",
    "Limits",
    "OperationConflict",
    "Payer",
    "Task",
    "TaskLimits",
    "Terms",
    "Unattributed",
    "current_payer",
    "current_task",
]


class Task:
    """A unit of work with its own budget. Use it in `with` or `async with`."""

    def __init__(self, ledger: Ledger, terms: Terms, on_refusal: Callable[[Refused], None]) -> None:
        self._ledger, self._terms, self._on_refusal = ledger, terms, on_refusal
        self._key = terms.id or new_id("task")
        self._lineage: Lineage = ()
        # A task with no id of the user's needs no decision from the ledger. It is written with its first
        # operation, or when its id is asked for, so opening one costs no transaction.
        self._is_stored = self._has_spent = False
        self._holder = ""
        self._blocks: list[Block] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """How a process pool carries it."""
        self._has_spent = True
        return _carried, (self._ledger.config.ledger, self._terms, self._lineage, bool(self._blocks))

    def __repr__(self) -> str:
        return f"<Task {self._key!r} {self._terms.name!r}>"

    @property
    def id(self) -> str:
        """The id by which any process can join this task."""
        if not (self._lineage or self._terms.id):  # not yet entered; its terms must be there to be joined
            self._lineage = self._new_lineage(self._above(current_block()))
        if self._lineage and not self._is_stored:
            self._change(lambda _: None)
        return self._key

    @property
    def tenant(self) -> str | None:
        return self._lineage[-1].tenant if self._lineage else self._terms.tenant

    def balance(self, currency: str | None = None) -> Balance:
        def query(tx: Transaction) -> Balance:
            task_tree.store(tx, self._lineage)
            return read_balance(tx, scope("task", self._key), currency=currency)

        return self._ledger.read_swept(query)

    def cancel(self, reason: str | None = None) -> None:
        """Stop new dispatch in this subtree, in every process. What was already sent still counts."""
        self._change(lambda tx: controls.set_stopped(tx, scope("task", self._key), True, None, reason))

    @property
    def cancelled(self) -> bool:
        return self._cancellation() is not None

    def raise_if_cancelled(self) -> None:
        """For a tool or worker to call between the steps of long work."""
        if refusal := self._cancellation():
            raise refusal

    def __enter__(self) -> Self:
        return finish(self._enter(BLOCKING, sys._getframe(1)))

    async def __aenter__(self) -> Self:
        return await self._enter(ASYNC, sys._getframe(1))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        around = current_block()
        block = around if around in self._blocks else self._blocks[-1]
        self._blocks.remove(block)
        context.leave(block)
        if not self._blocks:
            self._leave(failed=error is not None)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, trace)

    async def _enter(self, runtime: Runtime, caller: FrameType) -> Self:
        config, block = self._ledger.config, current_block()
        if config.follow_threads:
            follow_threads()
        if not self._blocks:
            above = self._above(block)
            try:
                await self._open(runtime, above, is_inherited=bool(block and block.inherited))
            except (LimitExceeded, LedgerUnavailable) as refusal:
                self._on_refusal(refusal)
                if config.mode == "enforce":
                    raise
                self._lineage = self._new_lineage(above)
        self._blocks.append(entered := context.enter(self, block, caller))
        if entered.generator and config.follow_threads:
            follow_asyncio()
        return self

    def _above(self, block: Block | None) -> Lineage:
        """A thread that only inherited its task may be a long-lived worker, which starts roots of its own."""
        if block is None:
            return ()
        lineage = block.task._lineage
        changed = self._terms.differences(lineage[-1], adding_allowed=True)
        is_its_own = not block.task._blocks or "tenant" in changed or "user" in changed
        return () if block.inherited and is_its_own else lineage

    async def _open(self, runtime: Runtime, above: Lineage, *, is_inherited: bool) -> None:
        if self._terms.id is None and not self._lineage and not _limits_children(above):
            self._lineage = within_depth(self._new_lineage(above))
            return
        seconds, self._holder = self._ledger.config.child_lease_seconds, new_id("slot")

        def join(tx: Transaction) -> Lineage:
            task_tree.store(tx, self._lineage)
            stored = task_tree.lineage_of(tx, self._key)
            lineage = (
                self._terms.joined(stored, () if is_inherited else above)
                if stored
                else within_depth(self._new_lineage(above))
            )
            task_tree.lease_slots(tx, lineage, self._holder, seconds, check=True)
            task_tree.store(tx, lineage)
            task_tree.set_state(tx, self._key, "open")
            return lineage

        self._lineage = await self._ledger.write(runtime, join, durable=False)
        self._is_stored = True
        if _limits_children(self._lineage[:-1]):
            self._ledger.watch.every(seconds / 3, self._renew_slot)

    def _new_lineage(self, above: Lineage) -> Lineage:
        return self._terms.new_lineage(self._key, above, self._ledger.config)

    def _renew_slot(self) -> None:
        seconds = self._ledger.config.child_lease_seconds if self._blocks else 0
        if not seconds:
            self._ledger.watch.forget(self._renew_slot)
        self._ledger.post(
            lambda tx: task_tree.lease_slots(tx, self._lineage, self._holder, seconds), keep=False
        )

    def _leave(self, *, failed: bool) -> None:
        def close(tx: Transaction) -> None:
            if tx.get(TaskNode, self._lineage[0].key):  # a tree that never spent leaves no rows
                task_tree.store(tx, self._lineage)
                task_tree.set_state(tx, self._key, "failed" if failed else "done")

        if _limits_children(self._lineage[:-1]):
            self._renew_slot()
        if self._is_stored or self._has_spent or len(self._lineage) > 1:
            self._ledger.post(close, keep=False)

    def _change(self, work: Callable[[Transaction], None]) -> None:
        def store_first(tx: Transaction) -> None:
            task_tree.store(tx, self._lineage)
            work(tx)

        self._ledger.apply(store_first)
        self._is_stored = True

    def _cancellation(self) -> Cancelled | None:
        def first_stop(tx: Transaction) -> Cancelled | None:
            lineage = self._lineage or task_tree.lineage_of(tx, self._key)
            return next(filter(None, (controls.stop_at(tx, scope("task", n.key)) for n in lineage)), None)

        return self._ledger.read(first_stop)


def _carried(url: str, terms: Terms, lineage: Lineage, is_open: bool) -> Task:
    task = Task(_ledger_at(url), terms._replace(id=lineage[-1].key) if lineage else terms, lambda _: None)
    task._lineage, task._blocks = lineage, [Block(task)] * is_open
    return task


@functools.cache
def _ledger_at(url: str) -> Ledger:
    return Ledger(load_config({}, url))


def current_task() -> Task | None:
    """The task that the running code is charged to."""
    block = current_block()
    return block.task if block else None


def _limits_children(lineage: Lineage) -> bool:
    return any("max_children" in node.limits for node in lineage)
