"""The guard's own run. The ledger's admission and transitions decide; this stands in for their callers."""

import functools
from collections import Counter
from dataclasses import dataclass

import msgspec

from budgetguard.config import Config
from budgetguard.endpoints.base import Endpoint, Site
from budgetguard.errors import ConfigError, Refused
from budgetguard.ledger import transitions
from budgetguard.ledger.admission import Admission, Admitted
from budgetguard.ledger.asks import Ask
from budgetguard.ledger.schema import NEVER, Record
from budgetguard.ledger.scopes import Scope
from budgetguard.ledger.writer import NotYet
from budgetguard.pricing import Prices, Vendor
from budgetguard.reports.replay.proposals import News, Proposal
from budgetguard.reports.replay.runs import LOOK, NEWS, Run, cap_name

MOST_WAITING = 1000  # each settlement has the waiters of its budgets look again
_TICK = 0.001  # so that rounding at the end of a window cannot stop the clock


@dataclass(slots=True, eq=False)
class _Caller:
    proposal: Proposal
    admission: Admission
    since: float
    capped: frozenset[Scope] = frozenset()
    until: float = 0


class _Tokens(Endpoint):
    """A request with no body, which tells how far the configuration lets its output cap be lowered."""

    def find_model(self) -> None:
        return None


class Guarded(Run):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._endpoint = _Tokens(Site(config, Prices(config), Vendor("")), {})
        self._waiting: list[_Caller] = []  # first come, first served
        self._changed: set[Scope] = set()

    def kept(self, state: str) -> Counter[str]:
        """What the ledger still counts without a receipt: "unknown", or "settled" by aging."""
        amounts: Counter[str] = Counter()
        for record in self.tx.rows[Record].values():
            if record.state == state and (record.assumed or state == "unknown"):
                amounts[record.currency] += record.amount
        return amounts

    def decide(self, proposal: Proposal) -> None:
        tx, record = self.tx, proposal.record
        if record.kind == "import":
            transitions.record_spend(tx, [msgspec.structs.replace(record, hold=proposal.cost)], None, None)
            self.send(proposal, self.windows(proposal), proposal.cost)
            return
        admission = Admission(
            record,
            self._ask(proposal),
            proposal.lineage,
            NEVER,  # the proposal's news say when it turns unknown
            0 if record.kind == "purchase" else tx.config.wait_seconds,
            as_asked_only=proposal.counted is not None,
            clock=lambda: tx.now,
        )
        caller = _Caller(proposal, admission, tx.now)
        if self._must_wait(caller):
            caller.capped = frozenset(window.scope for window in self.windows(proposal))
            self._waiting.append(caller)
            if len(self._waiting) > MOST_WAITING:
                raise ConfigError(
                    f"At {record.key}, over {MOST_WAITING:,} calls wait for money at once, which is more"
                    " than a replay takes; raise the cap or lower wait_seconds"
                )

    def _ask(self, proposal: Proposal) -> Ask:
        config, output, endpoint = self.tx.config, proposal.output, self._endpoint
        if output is None:
            return Ask(proposal.fixed)
        cap = config.default_output_tokens if output.cap is None else output.cap
        endpoint.cap, endpoint.thinking = min(cap, config.max_output_tokens or cap), output.thinking
        ask = endpoint.ask([], may_lower=output.may_lower and config.lower_to_fit)
        return ask._replace(fixed=proposal.fixed, unit_price=output.unit_price)

    def _must_wait(self, caller: _Caller) -> bool:
        proposal, admission = caller.proposal, caller.admission
        try:
            while (decision := admission(self.tx)) is None:
                admission.ask, admission.as_asked_only = _counted(proposal, admission.ask), False
        except Refused as refusal:
            budget, period = refusal.budget, refusal.period
            self.refuse(proposal, cap_name(budget, period) if budget and period else type(refusal).__name__)
        else:
            if isinstance(decision, NotYet):
                if (until := max(decision.until, self.tx.now + _TICK)) != caller.until:
                    caller.until = until
                    self.schedule(until, LOOK, self._look)
                return True
            self._dispatch(proposal, admission.ask, decision)
        if self.tx.now > caller.since:
            self.waited[proposal] = self.tx.now - caller.since
        return False

    def _look(self) -> None:
        """Have those decide again whose time is up, or on whose budgets something has ended."""
        changed, self._changed = self._changed, set()
        self._waiting = [
            caller
            for caller in self._waiting
            if (caller.until > self.tx.now and changed.isdisjoint(caller.capped)) or self._must_wait(caller)
        ]

    def _dispatch(self, proposal: Proposal, ask: Ask, admitted: Admitted) -> None:
        tx, output, units = self.tx, proposal.output, admitted.units
        record, unwritten = tx.rows[Record][admitted.record.key], 0
        if record.kind == "purchase":
            transitions.submit(tx, record, "replay", NEVER)
        if units < ask.units:
            self.lowered.add(proposal)
        if output and units < output.tokens:
            self.cut.add(proposal)
            unwritten = output.cost * (output.tokens - units) // output.tokens
        windows = self.windows(proposal)
        cost = proposal.cost - unwritten if proposal.is_proven else min(proposal.cost, record.hold)
        self.send(proposal, windows, cost)
        capped, bound = [window.scope for window in windows], _counted(proposal, ask).amount(units)
        for news in proposal.news:
            if news.state == "unknown":
                news = news._replace(amount=bound if news.amount is None else min(news.amount, bound))
            elif news.amount:
                news = news._replace(amount=max(news.amount - unwritten, 0))
            self.schedule(tx.now + news.seconds, NEWS, functools.partial(self._learn, record, news, capped))

    def _learn(self, record: Record, news: News, capped: list[Scope]) -> None:
        if news.state == "unknown":
            transitions.mark_unknown(self.tx, record, "replayed", news.amount)
        elif record.state == "settled":
            transitions.correct(self.tx, record, news.amount or 0, "corrected", None, None)
        elif news.state == "settled":
            transitions.settle(self.tx, record, news.amount or 0)
        else:
            transitions.release(self.tx, record)
        if self._waiting:
            if not self._changed:
                self.schedule(self.tx.now, LOOK, self._look)
            self._changed.update(capped)


def _counted(proposal: Proposal, ask: Ask) -> Ask:
    return ask if proposal.counted is None else ask._replace(fixed=proposal.counted)
