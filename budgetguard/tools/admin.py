"""What an operator changes. Each change says who made it, and goes into the journal."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from budgetguard.config import model_family
from budgetguard.errors import OperationConflict
from budgetguard.ledger import Ledger, approvals, controls, pruning, transitions
from budgetguard.ledger.periods import timestamp
from budgetguard.ledger.schema import Record
from budgetguard.ledger.scopes import checked_name, named_scope, storable
from budgetguard.ledger.transaction import Transaction
from budgetguard.money import Amount, parse_money
from budgetguard.spending import Hold
from budgetguard.tools.operations import Operation, nanos_for, operation_id
from budgetguard.tools.reconciliation import Fetch, Reconciled, reconcile


@dataclass(frozen=True)
class OutsideSpend:
    """Money spent where no guard saw it. `key` makes recording it twice harmless."""

    key: str
    amount: Amount
    at: date | None = None
    tenant: str | None = None
    user: str | None = None
    cost_center: str | None = None
    model: str | None = None
    provider: str | None = None


class Admin:
    def __init__(self, ledger: Ledger, fetcher: Callable[[Any], Fetch]) -> None:
        self._ledger, self._fetcher = ledger, fetcher

    def cancel(self, task: str, *, by: str | None = None, reason: str | None = None) -> None:
        target = named_scope(task=task)
        self._ledger.apply(lambda tx: controls.set_stopped(tx, target, True, by, reason))

    def stop(self, *, by: str | None = None, reason: str | None = None, **scope: str | None) -> None:
        """Turn on the kill switch for one scope, `provider` or `tool`, or with none named for all."""
        target = named_scope(**scope)
        self._ledger.apply(lambda tx: controls.set_stopped(tx, target, True, by, reason))

    def resume(self, *, by: str | None = None, reason: str | None = None, **scope: str | None) -> None:
        target = named_scope(**scope)
        self._ledger.apply(lambda tx: controls.set_stopped(tx, target, False, by, reason))

    def clear_caps(self, *, by: str | None = None, reason: str | None = None, **scope: str | None) -> None:
        """Drop what `set_cap` set for a scope, so that the file's caps apply again."""
        target = named_scope(**scope)
        self._ledger.apply(lambda tx: controls.clear_caps(tx, target, by, reason))

    def approve(
        self, approval: str, *, by: str, reason: str | None = None, seconds: float | None = None
    ) -> None:
        by = checked_name("by", by)
        self._ledger.run(lambda tx: approvals.decide(tx, approval, True, by, reason, seconds))

    def deny(self, approval: str, *, by: str, reason: str | None = None) -> None:
        by = checked_name("by", by)
        self._ledger.run(lambda tx: approvals.decide(tx, approval, False, by, reason, None))

    def operation(self, id: str) -> Operation:
        """Any operation by its id, for example to settle it when a receipt arrives."""
        return Operation(Hold(self._ledger, self._ledger.read_swept(lambda tx: _existing(tx, id))))

    def settle(self, *ids: str, amount: Amount | None = None, by: str, reason: str) -> None:
        """Settle each at `amount`, or at what it now counts for. This also corrects, and closes a review."""
        self._resolve(ids, amount, checked_name("by", by), reason, release=False)

    def release(self, *ids: str, by: str, reason: str) -> None:
        """State that each was not billed. One that was only assumed spent is corrected to nothing."""
        self._resolve(ids, None, checked_name("by", by), reason, release=True)

    def _resolve(
        self, ids: Sequence[str], amount: Amount | None, by: str, reason: str, *, release: bool
    ) -> None:
        def resolve_all(tx: Transaction) -> None:
            for record, cost in final_costs(tx, ids, amount, release=release):
                if record.state == "settled":
                    transitions.correct(tx, record, cost, "corrected", by, reason)
                elif release:
                    transitions.release(tx, record, reason, by)
                else:
                    transitions.settle(tx, record, cost, by=by, reason=reason)
                transitions.close_review(tx, record, by, reason)

        self._ledger.run(resolve_all)

    def record(
        self, spends: Iterable[OutsideSpend], *, by: str | None = None, reason: str | None = None
    ) -> int:
        """Count spend made elsewhere, all or none. Returns how many were new."""
        records = [self._outside_record(spend) for spend in spends]
        return self._ledger.run(lambda tx: transitions.record_spend(tx, records, by, reason))

    def reconcile(self, *clients: Any) -> Reconciled:
        """Act on what has fallen due, then ask providers about what is still open.

        Model calls are looked up through the given sync clients, purchases through the look-ups of the
        `paid` tools that this process has imported.
        """
        return reconcile(self._ledger, [self._fetcher(client) for client in clients])

    def prune(self, before: date, advance: Callable[[int], object] = lambda _: None) -> int:
        """Delete finished model calls from before a day or moment. Returns how many went.

        `advance` is told how many more have gone.
        """
        cutoff, pruned, after = timestamp(before, self._ledger.config.timezone), 0, ""
        while page := self._ledger.run(functools.partial(pruning.prune_calls, before=cutoff, after=after)):
            pruned, after = pruned + len(page), page[-1]
            advance(len(page))
        while self._ledger.run(functools.partial(pruning.prune_tasks, before=cutoff)):
            pass
        return pruned

    def _outside_record(self, spend: OutsideSpend) -> Record:
        money, key = parse_money(spend.amount), checked_name("key", spend.key)
        names: dict[str, Any] = {
            field: checked_name(field, name)
            for field in ("tenant", "user", "cost_center", "model", "provider")
            if (name := getattr(spend, field)) is not None
        }
        if "model" in names:
            names["model"] = model_family(names["model"])
        return Record(
            operation_id(spend.tenant, key, "import"),
            "import",
            money.currency,
            name=key,
            **names,
            hold=money.nanos,
            reserved_at=timestamp(spend.at, self._ledger.config.timezone) if spend.at else 0,
        )


def final_costs(
    tx: Transaction, ids: Sequence[str], amount: Amount | None, *, release: bool
) -> list[tuple[Record, int]]:
    """What resolving would make each operation cost. It refuses before anything changes: all or none."""
    tx.load((Record, key) for key in ids)
    records = [_existing(tx, key) for key in dict.fromkeys(ids)]
    for record in records:
        if release and record.state == "settled" and record.amount and not record.assumed:
            raise OperationConflict(f"Operation {record.key} is settled; correct its amount instead")
        if not release and record.state == "released" and amount is None:
            raise OperationConflict(f"Operation {record.key} was released; give the amount that it cost")
    return [(r, 0 if release else r.amount if amount is None else nanos_for(r, amount)) for r in records]


def _existing(tx: Transaction, key: str) -> Record:
    if record := tx.get(Record, storable(key)):
        return record
    raise OperationConflict(f"There is no operation {key!r} in the ledger")
