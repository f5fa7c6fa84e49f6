"""What a task is opened with, and how that combines with its parent's terms or its own stored ones."""

import time
from typing import NamedTuple, TypedDict

from budgetguard.config import Config, Limits
from budgetguard.errors import LimitExceeded, OperationConflict
from budgetguard.ledger import task_tree
from budgetguard.ledger.schema import TaskNode
from budgetguard.ledger.task_tree import Lineage

DEEPEST = 100
_IDENTITY = ("tenant", "user", "cost_center")


class TaskLimits(TypedDict, total=False):
    max_steps: int | None
    max_seconds: float | None
    max_depth: int | None
    max_children: int | None
    max_input_bytes: int | None
    max_output_tokens: int | None
    max_repeats: int | None


class Terms(NamedTuple):
    """What `task(...)` was given."""

    limits: Limits
    id: str | None
    name: str | None
    tenant: str | None
    user: str | None
    cost_center: str | None

    def new_lineage(self, key: str, above: Lineage, config: Config) -> Lineage:
        if not above:
            caps, limits = config.tasks.cap | self.limits.cap, config.tasks.counts | self.limits.counts
            identity = self.tenant, self.user, self.cost_center
            return (TaskNode(key, None, self.name, *identity, caps, limits, time.time()),)
        if changed := self.differences(above[-1], adding_allowed=True):
            raise OperationConflict(f"A child task may add a {changed[0]}, but not change its parent's")
        tenant, user, cost_center = (getattr(self, name) or getattr(above[-1], name) for name in _IDENTITY)
        caps, limits = self.limits.cap, self.limits.counts
        node = TaskNode(key, above[-1].key, self.name, tenant, user, cost_center, caps, limits, time.time())
        return (*above, node)

    def joined(self, stored: Lineage, above: Lineage) -> Lineage:
        node, asked = stored[-1], self.limits
        changed = self.differences(node, adding_allowed=False)
        changed += [name for name, value in asked.counts.items() if node.limits.get(name) != value]
        changed += ["cap"] if asked.cap and asked.cap != node.caps else []
        changed += ["parent"] if above and above[-1].key not in (n.key for n in stored) else []
        if changed:
            raise OperationConflict(
                f"The task {node.key!r} exists with another {' and '.join(changed)};"
                " leave a term out to inherit it, or use another id"
            )
        return stored

    def differences(self, node: TaskNode, *, adding_allowed: bool) -> list[str]:
        return [
            name
            for name in _IDENTITY
            if getattr(self, name) not in (None, getattr(node, name))
            and (getattr(node, name) or not adding_allowed)
        ]


def within_depth(lineage: Lineage) -> Lineage:
    if len(lineage) > DEEPEST:
        raise LimitExceeded(
            f"Tasks nest at most {DEEPEST} deep", limit="max_depth", remedy="check for recursion"
        )
    for depth, node in enumerate(reversed(lineage)):
        if depth > node.limits.get("max_depth", DEEPEST):
            raise task_tree.limit_reached(node, "max_depth")
    return lineage
