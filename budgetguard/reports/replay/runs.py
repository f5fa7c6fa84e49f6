"""Playing proposals in order of time, and the two yardsticks that the guard is set beside."""

import heapq
import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from budgetguard.config import Config
from budgetguard.ledger.schema import TaskNode
from budgetguard.reports.replay.bills import Bill, BudgetWindow
from budgetguard.reports.replay.proposals import Proposal
from budgetguard.reports.replay.scratch import Scratch

NEWS, LOOK, ARRIVAL = range(3)
"""The order within one moment, as in the writer: money comes back, then waiters go, then newcomers."""


class Run(ABC):
    """One way to decide, played over all proposals."""

    def __init__(self, config: Config) -> None:
        self.tx = Scratch(config)
        self.bill = Bill(self.tx)
        self.refused: dict[Proposal, str] = {}  # with the cause
        self.lowered: set[Proposal] = set()
        self.cut: set[Proposal] = set()
        self.waited: dict[Proposal, float] = {}
        self._events: list[tuple[float, int, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def play(self, proposals: Sequence[Proposal], advance: Callable[[int], object]) -> Self:
        """`proposals` are in order of time."""
        for proposal in proposals:
            if not proposal.is_retry:
                self._play_until(proposal.at)
                self.tx.advance(proposal.at)
                self._arrive(proposal)
            advance(1)
        self._play_until(float("inf"))
        return self

    @abstractmethod
    def decide(self, proposal: Proposal) -> None:
        """Call `send` or `refuse`, now or later."""

    def schedule(self, moment: float, rank: int, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, rank, next(self._numbers), event))

    def windows(self, proposal: Proposal) -> list[BudgetWindow]:
        return self.bill.windows(proposal.record, self.tx.now)

    def send(self, proposal: Proposal, windows: list[BudgetWindow], cost: int) -> None:
        self.bill.add(windows, cost, proposal.record.currency)
        if retry := proposal.retry:  # it comes as much later as this one did
            self.schedule(self.tx.now + (retry.at - proposal.at), ARRIVAL, partial(self._arrive, retry))

    def refuse(self, proposal: Proposal, cause: str) -> None:
        """A refusal is not retried, so it ends the whole request."""
        while proposal.retry:
            proposal = proposal.retry
        self.refused[proposal] = cause

    def _arrive(self, proposal: Proposal) -> None:
        self.tx.rows[TaskNode].update((node.key, node) for node in proposal.lineage)
        self.decide(proposal)

    def _play_until(self, moment: float) -> None:
        while self._events and self._events[0][0] <= moment:
            now, _, _, event = heapq.heappop(self._events)
            self.tx.advance(now)
            event()


class Foresight(Run):
    """Knows each true cost in advance, and sends what fits. What it sends is affordable."""

    def decide(self, proposal: Proposal) -> None:
        windows, cost = self.windows(proposal), proposal.cost if proposal.is_proven else 0
        if proposal.record.kind != "import" and self.bill.excess(windows, cost):
            self.refuse(proposal, "true cost")
        else:
            self.send(proposal, windows, cost)


class CheckThenSpend(Run):
    """Sends while the receipts that have arrived are below every cap. It holds nothing."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._seen: Counter[BudgetWindow] = Counter()

    def decide(self, proposal: Proposal) -> None:
        windows = self.windows(proposal)
        full = next((window for window in windows if self._seen[window] >= window.cap), None)
        if full and proposal.record.kind != "import":
            self.refuse(proposal, cap_name(str(full.scope), full.period))
            return
        self.send(proposal, windows, proposal.cost)
        counted = 0
        for seconds, state, amount in proposal.news:
            if state == "settled" and amount is not None:
                self.schedule(self.tx.now + seconds, NEWS, partial(self._count, windows, amount - counted))
                counted = amount

    def _count(self, windows: list[BudgetWindow], amount: int) -> None:
        for window in windows:
            self._seen[window] += amount


def cap_name(budget: str, period: str) -> str:
    """Such as "tenant daily cap": the kind of a budget, without the name of its owner."""
    kind = re.sub(" ['\"].*", "", budget)
    return "task cap" if (kind, period) == ("task", "total") else f"{kind} {period.replace('_', '-')} cap"
