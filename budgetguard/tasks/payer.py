"""Whose budgets the running code charges."""

from typing import NamedTuple

from budgetguard.config import Config
from budgetguard.errors import Unattributed
from budgetguard.ledger.schema import TaskNode
from budgetguard.ledger.scopes import new_id
from budgetguard.ledger.task_tree import Lineage
from budgetguard.tasks.context import current_block
from budgetguard.tasks.terms import Terms


class Payer(NamedTuple):
    """Whose budgets an operation charges. It comes from the program, never from a request."""

    tenant: str | None = None
    user: str | None = None
    cost_center: str | None = None
    lineage: Lineage = ()

    def tightest(self, limit: str) -> TaskNode | None:
        limiting = [node for node in self.lineage if limit in node.limits]
        return min(limiting, key=lambda node: node.limits[limit]) if limiting else None


def current_payer(config: Config, tenant: str | None = None, user: str | None = None) -> Payer:
    """The payer for work done now, by a client that may be bound to a tenant or user."""
    block = current_block()
    if block is None:
        if not (config.tasks.cap or config.tasks.counts):
            return Payer(tenant, user)
        terms = Terms(config.tasks, None, None, tenant, user, None)
        [node] = terms.new_lineage(new_id("task"), (), config)  # work outside any task is a task of its own
        node.state = "done"
        return Payer(tenant, user, None, (node,))
    if block.inherited and not block.task._blocks:
        raise Unattributed(
            "This thread was started inside a task that has ended",
            remedy="open a task in the thread, or join the thread before the block ends",
        )
    node = block.task._lineage[-1]
    for kind, bound, own in (("tenant", tenant, node.tenant), ("user", user, node.user)):
        if bound and own and bound != own:
            raise Unattributed(
                f"The client is bound to {kind} {bound!r}, but the task is for {own!r}",
                remedy=f"use a client of that {kind}, or one that is not bound",
            )
    for around in block.and_outer():  # so that each records how it ended
        around.task._has_spent = True
    return Payer(tenant or node.tenant, user or node.user, node.cost_center, block.task._lineage)
