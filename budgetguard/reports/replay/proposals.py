"""What a replay is made of: attempts to spend, each with its true cost and the news that follows it."""

from typing import Literal, NamedTuple

import msgspec

from budgetguard.config import Config
from budgetguard.ledger.schema import NEVER, Record, TaskNode

MOST_PROPOSALS = 500_000


class News(NamedTuple):
    """What the caller learns about an attempt, some seconds after sending it."""

    seconds: float
    state: Literal["settled", "released", "unknown"]
    amount: int | None = None  # the cost, or the most that an unknown keeps


class Output(NamedTuple):
    """The part of a model call that grows with its answer."""

    unit_price: int  # as in `Ask`
    cap: int | None  # None leaves it to the configuration
    thinking: int
    may_lower: bool
    tokens: int  # of the whole answer
    cost: int  # of those tokens


class Proposal(msgspec.Struct, eq=False, gc=False):
    record: Record  # who pays; its key is unique in the replay
    lineage: tuple[TaskNode, ...]
    at: float
    fixed: int  # as in `Ask`
    cost: int
    news: tuple[News, ...]
    output: Output | None = None
    counted: int | None = None  # `fixed` once the input has been counted
    is_proven: bool = True  # if not, it cost anything from nothing to `cost`
    retry: "Proposal | None" = None  # made only if this one was sent
    is_retry: bool = False

    @property
    def is_request(self) -> bool:
        """Retries are one request, and refusing what would have failed for nothing loses nothing."""
        if self.retry or self.record.kind == "import" or not self.is_proven:
            return False
        return self.cost > 0 or (bool(self.news) and self.news[0].state == "settled")


def task_node(key: str, parent: str | None, own_caps: dict[str, int], config: Config) -> TaskNode:
    """A task that limits money alone."""
    caps = own_caps if parent else config.tasks.cap | own_caps
    return TaskNode(key, parent, None, None, None, None, caps, {}, NEVER)


def own_task(operation: str, config: Config) -> tuple[TaskNode, ...]:
    """Work outside any task is a task of its own."""
    return (task_node(f"of {operation}", None, {}, config),) if config.tasks.cap else ()
