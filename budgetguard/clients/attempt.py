"""One attempt at a paid request: bound it, admit it, and record how it ended."""

import contextlib
import hashlib

from budgetguard.clients.counting import count_input
from budgetguard.clients.outcomes import Outcome
from budgetguard.clients.planning import Plan
from budgetguard.clients.wire import Sending, Wire, is_signed
from budgetguard.concurrency import finish, start_thread
from budgetguard.config import Config, model_family
from budgetguard.endpoints.base import Endpoint
from budgetguard.endpoints.prompted import Prompted
from budgetguard.errors import Refused
from budgetguard.ledger import alerts, task_tree, transitions
from budgetguard.ledger.admission import Admission, Admitted
from budgetguard.ledger.schema import Note, Record
from budgetguard.ledger.transaction import Notice, Transaction
from budgetguard.pricing import Model, Pass, Usage
from budgetguard.spending import Hold, Spending, Step, new_record

_NO_TIMEOUT = 3600.0  # stands in where the client has none
_WORTH_SHRINKING = 4  # a lost call's input is counted unless its output cap is this many times larger


async def admit(
    spending: Spending, plan: Plan, wire: Wire, sending: Sending | None, *, is_retry: bool = False
) -> "Attempt":
    endpoint, payer, config, runtime = plan.endpoint, plan.payer, spending.config, wire.runtime
    node = payer.tightest("max_input_bytes")
    if node and len(endpoint.raw) > node.limits["max_input_bytes"]:
        endpoint.refuse(task_tree.limit_reached(node, "max_input_bytes", f", not {len(endpoint.raw)}"))
    if key := endpoint.needs_note():
        note = await runtime.offload(lambda: spending.ledger.read(lambda tx: tx.get(Note, key)))
        if note:
            endpoint.take_note(note.value)

    passes = await runtime.offload(endpoint.passes) if endpoint.bound_is_slow else endpoint.passes()
    prompted = endpoint if isinstance(endpoint, Prompted) else None
    ours = sending if config.mode == "enforce" else None  # shadow mode neither edits nor adds a request
    # A background job cannot tell its caller that a lowered cap cut it, and a signed body cannot change.
    can_edit = prompted is not None and ours is not None and not is_signed(ours.request)
    may_lower = can_edit and config.lower_to_fit and not endpoint.job_seconds
    if prompted and prompted.needs_counting:
        await count_input(prompted, wire, ours)
        if can_edit:
            prompted.fit_cap_to_window()
        passes = endpoint.passes()

    timeouts = sending.request.extensions.get("timeout", {}) if sending else {}
    timeout = (
        max(timeouts.get("read") or _NO_TIMEOUT, timeouts.get("write") or 0) + config.timeout_margin_seconds
    )
    record, fingerprint = _describe(plan, passes), None if is_retry else _fingerprint(plan)
    while True:
        ask = endpoint.ask(passes, may_lower=may_lower)
        can_tighten = prompted is not None and prompted.is_worth_counting
        wait = config.wait_seconds if config.mode == "enforce" else 0
        if config.mode == "shadow" and config.lower_to_fit:  # judged as it would be if enforced
            ask = ask._replace(least=endpoint.ask(passes, may_lower=True).least)
        admission = Admission(
            record, ask, payer.lineage, timeout, wait, fingerprint, as_asked_only=can_tighten
        )
        if admitted := await spending.admit(runtime, admission):
            break
        assert prompted
        await count_input(prompted, wire, ours, or_else=prompted.bound_if_uncountable)
        passes = endpoint.passes()
    if endpoint.overruled:
        spending.report(endpoint.overruled)
    if prompted and admitted.units < ask.units:
        prompted.set_cap(admitted.units)
    return Attempt(spending, endpoint, admitted, wire, ours)


def _describe(plan: Plan, passes: list[Pass]) -> Record:
    endpoint = plan.endpoint
    site, model, details = endpoint.site, endpoint.model, endpoint.details
    budgeted_as = model and _budget_name(model, site.config)
    if model:
        details["requested"] = model.name
    if others := {_budget_name(one.model, site.config) for one in passes[1:]} - {budgeted_as}:
        details["other_models"] = sorted(others)
    if site.vendor.regional:
        details["regional"] = True
    if site.vendor.name != plan.provider:
        details["priced_by"] = site.vendor.name
    if endpoint.tools:
        details["tools"] = sorted(set(endpoint.tools))
    return new_record(
        "job" if endpoint.job_seconds else "call",
        plan.payer,
        provider=plan.provider,
        model=budgeted_as,
        name=site.route[:256],
        basis="ceiling" if endpoint.ceilings else "bound",
        details=details,
    )


def _budget_name(model: Model, config: Config) -> str:
    is_alias_with_budget = model.listed_as != model.name and model_family(model.name) in config.models
    return model_family(model.name) if is_alias_with_budget else model.family


def _fingerprint(plan: Plan) -> str | None:
    if not plan.payer.tightest("max_repeats"):
        return None
    salt = f"{plan.payer.lineage[0].key}:{plan.endpoint.site.route}:{plan.endpoint.site.model}:".encode()
    return hashlib.sha256(salt + plan.endpoint.raw).hexdigest()[:32] if plan.endpoint.raw else None


class Attempt(Outcome):
    is_live = True

    def __init__(
        self, spending: Spending, endpoint: Endpoint, admitted: Admitted, wire: Wire, sending: Sending | None
    ) -> None:
        super().__init__(
            Hold(spending.ledger, admitted.record), endpoint.site.prices, endpoint.reader(), wire.runtime
        )
        self.job_seconds = endpoint.job_seconds
        self._spending, self._endpoint, self._wire, self._sending = spending, endpoint, wire, sending
        self._shortage, self._spawn = admitted.shortage, wire.spawner()

    async def settle(self, usage: Usage) -> None:
        await super().settle(usage)
        if usage.was_cut and (self._shortage or self._endpoint.cap_source):
            self._report_cut()

    def _report_cut(self) -> None:
        """An answer is never shortened silently."""
        cap, setting = self._endpoint.cap, None if self._shortage else self._endpoint.cap_source
        why = "for lack of money" if self._shortage else f"by the setting {setting}"
        message = f"The answer of operation {self.hold.record.key} was cut at {cap:,} tokens {why}"
        facts = {**alerts.facts_of(self.hold.record), "output_tokens": cap, "setting": setting}
        self._spending.events.announce(Notice("cut", message, facts))
        self.refusal = self._shortage

    async def lose(self, reason: str) -> None:
        """Keep the hold, shrunk to what the evidence allows."""
        await self.hold.conclude(self.runtime, self._unknown(reason))
        if prompted := self._worth_counting():
            await count_input(prompted, self._wire, self._sending)
            await self.hold.conclude(self.runtime, self._unknown("its input was counted"))

    def abandon(self, reason: str) -> None:
        async def shrink(prompted: Prompted, wire: Wire, sending: Sending | None) -> None:
            await count_input(prompted, wire, sending)
            self.hold.conclude_soon(self._unknown("its input was counted"))

        self.hold.conclude_soon(self._unknown(reason))
        if prompted := self._worth_counting():
            with contextlib.suppress(RuntimeError):  # no thread can start at exit
                if prompted.inputs.is_hidden:  # only the provider can count that
                    self._spawn(lambda: shrink(prompted, self._wire, self._sending))
                else:  # on a thread, which outlives an event loop that is ending
                    start_thread(lambda: finish(shrink(prompted, Wire(None), None)), "count")

    def _unknown(self, reason: str) -> Step:
        at_most = None
        with contextlib.suppress(ValueError, Refused):  # evidence that cannot be read or priced
            at_most = self._tightest_hold()

        def mark(tx: Transaction, record: Record) -> None:
            self.link(tx, record)
            transitions.mark_unknown(tx, record, reason, at_most)

        return mark

    def _tightest_hold(self) -> int | None:
        endpoint = self._endpoint
        if not isinstance(endpoint, Prompted):
            return None
        # Where several runs can follow, the first one's figures say nothing about the rest.
        if len(endpoint.passes()) == 1 and not endpoint.ceilings:
            endpoint.known_tier, tokens = self.reader.evidence()
            endpoint.counted = tokens or endpoint.counted
        ask = endpoint.ask(endpoint.passes(), may_lower=False)
        return ask.amount(ask.units)

    def _worth_counting(self) -> Prompted | None:
        endpoint = self._endpoint
        if not isinstance(endpoint, Prompted) or not endpoint.is_worth_counting:
            return None
        return endpoint if endpoint.input_bound * _WORTH_SHRINKING >= (endpoint.cap or 0) else None
