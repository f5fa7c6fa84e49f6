"""What is set at run time, for every process at once: caps, kill switches and cancellation."""

from datetime import datetime

from budgetguard.config import PERIODS
from budgetguard.errors import Cancelled, ConfigError
from budgetguard.ledger.budgets import caps_of
from budgetguard.ledger.schema import NEVER, CapChange, Control, Entry, Record, TaskNode, entry_key
from budgetguard.ledger.scopes import Scope, scope, scopes_of, storable
from budgetguard.ledger.transaction import Transaction
from budgetguard.money import USD, Money


def set_cap(
    tx: Transaction,
    target: Scope,
    cap: Money | None,
    period: str | None,
    until: float | None = None,
    by: str | None = None,
    reason: str | None = None,
) -> None:
    """None lifts the cap. A cap with an end lies over the lasting one, which then returns."""
    _require_task(tx, target)
    until = until or NEVER
    if until <= tx.now:
        raise ConfigError("until lies in the past")
    in_force = caps_of(tx, target)
    earlier = tx.get(Control, target.key)
    lifted = {change.period for change in earlier.caps if change.amount is None} if earlier else set()
    period = _period(target, period, {p for p, _ in in_force} - {"per_call"} or lifted - {"per_call"})
    currencies = {cap.currency} if cap else {unit for p, unit in in_force if p == period} or {USD}
    end = (
        f" until {datetime.fromtimestamp(until, tx.config.timezone):%Y-%m-%d %H:%M %Z}"
        if until < NEVER
        else ""
    )
    control = _journal(tx, target, f"{period} cap set to {cap or 'unlimited'}{end}", by, reason)
    kept = [
        old
        for old in control.caps
        if old.until > tx.now
        and not (old.period == period and old.currency in currencies and old.until <= until)
    ]
    control.caps = kept + [CapChange(period, unit, cap.nanos if cap else None, until) for unit in currencies]


def clear_caps(tx: Transaction, target: Scope, by: str | None, reason: str | None) -> None:
    """Go back to the caps of the file, or of the task."""
    _journal(tx, target, "caps cleared", by, reason).caps = []


def set_stopped(tx: Transaction, target: Scope, stopped: bool, by: str | None, reason: str | None) -> None:
    _require_task(tx, target)
    control = tx.get(Control, target.key)
    if stopped != bool(control and control.stopped is not None):
        action = "resumed" if not stopped else "cancelled" if target.kind == "task" else "stopped"
        _journal(tx, target, action, by, reason).stopped = storable(reason or "") if stopped else None


def switches_of(record: Record) -> tuple[Scope, ...]:
    """The scopes that can stop an operation: those that pay, its provider, models and tools."""
    switches = scopes_of(record)
    if record.provider:
        switches += (scope("provider", record.provider),)
    for model in record.details.get("other_models", ()):
        switches += (scope("model", model),)
    for tool in record.details.get("tools", ()):
        switches += (scope("tool", tool),)
    return switches


def refuse_if_stopped(tx: Transaction, record: Record) -> None:
    for switch in switches_of(record):
        if refusal := stop_at(tx, switch):
            raise refusal


def stop_at(tx: Transaction, switch: Scope) -> Cancelled | None:
    control = tx.get(Control, switch.key)
    if control is None or control.stopped is None:
        return None
    why = f" ({control.stopped})" if control.stopped else ""
    if switch.kind == "task":
        return Cancelled(f"The {switch} is cancelled{why}", budget=str(switch), remedy="start a new task")
    remedy = "lift it with `budgetguard resume`"
    return Cancelled(f"The kill switch for {switch} is on{why}", budget=str(switch), remedy=remedy)


def _period(target: Scope, period: str | None, capped: set[str]) -> str:
    allowed = ("total", "per_call") if target.kind == "task" else (*PERIODS, "per_call")
    if period is None and len(capped) > 1:
        raise ConfigError(f"{target} has {' and '.join(sorted(capped))} caps; name the period to set")
    period = period or next(iter(capped), "total")
    if period not in allowed:
        raise ConfigError(f"{period!r} is not a period of {target}; use {', '.join(allowed)}")
    return period


def _require_task(tx: Transaction, target: Scope) -> None:
    if target.kind == "task" and not tx.get(TaskNode, target.name):
        raise ConfigError(f"There is no {target} in the ledger")


def _journal(tx: Transaction, target: Scope, action: str, by: str | None, reason: str | None) -> Control:
    control = tx.save(tx.get(Control, target.key) or Control(*target))
    control.entries += 1
    by, reason = by and storable(by), reason and storable(reason)
    tx.append(Entry(entry_key(target.key, control.entries), target.key, tx.now, action, by=by, reason=reason))
    return control
