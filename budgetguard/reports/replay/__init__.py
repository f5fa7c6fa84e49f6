"""What a configuration would have done to recorded or labelled traffic: its leakage and its lock-up."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal

from budgetguard.config import Config
from budgetguard.config.settings import AlertSettings, ApprovalSettings
from budgetguard.money import to_decimal
from budgetguard.reports.replay.bills import Leak
from budgetguard.reports.replay.guarded import Guarded
from budgetguard.reports.replay.history import read_history
from budgetguard.reports.replay.labelled import read_proposals
from budgetguard.reports.replay.proposals import Proposal
from budgetguard.reports.replay.runs import CheckThenSpend, Foresight, Run

__all__ = ["PASSES", "Replay", "Result", "read_history", "read_proposals", "replay"]

PASSES = 3

Amounts = dict[str, Decimal]
"""By currency."""


@dataclass(frozen=True)
class Result:
    """What one way of deciding did."""

    liability: Amounts
    leakage: Amounts
    leaks: tuple[Leak, ...]
    refused: int
    affordable_refused: int
    lock_up: float
    locked_by: dict[str, int]
    """The affordable requests that were refused, by cause."""
    lowered: int
    cut: int
    affordable_cut: int
    lock_up_with_cut: float
    waited: int
    longest_wait_seconds: float


@dataclass(frozen=True)
class Replay:
    proposals: int
    requests: int
    affordable: int
    unproven: int
    """Recorded operations whose true cost the ledger never learned."""
    budgetguard: Result
    check_then_spend: Result
    unknown: Amounts
    """What the guard still holds at the end for unknown outcomes."""
    assumed: Amounts
    """What it has aged from unknown to spent."""


def replay(
    proposals: Iterable[Proposal], config: Config, advance: Callable[[int], object] = lambda _: None
) -> Replay:
    """`advance` is told of each proposal in each of the `PASSES`."""
    # Nobody is there to approve a purchase or to hear an alert.
    config = config.model_copy(
        update={"mode": "enforce", "approvals": ApprovalSettings(), "alerts": AlertSettings(thresholds=[])}
    )
    ordered = sorted(proposals, key=lambda proposal: proposal.at)
    requests = {proposal for proposal in ordered if proposal.is_request}
    affordable = requests.difference(Foresight(config).play(ordered, advance).refused)
    naive = _result(CheckThenSpend(config).play(ordered, advance), requests, affordable)
    guarded = Guarded(config).play(ordered, advance)
    return Replay(
        proposals=len(ordered),
        requests=len(requests),
        affordable=len(affordable),
        unproven=sum(not proposal.is_proven for proposal in ordered),
        budgetguard=_result(guarded, requests, affordable),
        check_then_spend=naive,
        unknown=_amounts(guarded.kept("unknown")),
        assumed=_amounts(guarded.kept("settled")),
    )


def _result(run: Run, requests: set[Proposal], affordable: set[Proposal]) -> Result:
    causes = Counter(cause for proposal, cause in run.refused.items() if proposal in affordable)
    locked, cut, whole = causes.total(), len(run.cut & affordable), len(affordable) or 1
    return Result(
        liability=_amounts(run.bill.total),
        leakage=_amounts(run.bill.leaked),
        leaks=run.bill.leaks(),
        refused=len(requests.intersection(run.refused)),
        affordable_refused=locked,
        lock_up=locked / whole,
        locked_by=dict(causes.most_common()),
        lowered=len(run.lowered & requests),
        cut=len(run.cut & requests),
        affordable_cut=cut,
        lock_up_with_cut=(locked + cut) / whole,
        waited=len(run.waited),
        longest_wait_seconds=round(max(run.waited.values(), default=0.0), 3),
    )


def _amounts(nanos: Mapping[str, int]) -> Amounts:
    return {currency: to_decimal(amount) for currency, amount in sorted(nanos.items()) if amount}
