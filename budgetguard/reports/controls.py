"""Caps and kill switches: which are set, and who changed them."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import sqlalchemy as sa

from budgetguard.config import Config
from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import NEVER, Control, controls, entries_within, journal, select_rows
from budgetguard.ledger.scopes import Scope, scope
from budgetguard.money import to_decimal
from budgetguard.reports.reading import Snapshot, read

# As two ranges of keys, which skip the cancelled tasks however many there are.
_NOT_A_TASK = (controls.c.key < "task:") | (controls.c.key >= "task;")


@dataclass(frozen=True)
class Switch:
    kind: str
    name: str
    tenant: str | None
    reason: str | None


@dataclass(frozen=True)
class CapView:
    kind: str
    name: str
    tenant: str | None
    period: str
    cap: Decimal | None
    currency: str
    source: str
    """Either "file" or "ledger", which wins."""
    until: datetime | None
    in_force: bool


@dataclass(frozen=True)
class Change:
    at: datetime
    kind: str
    name: str
    tenant: str | None
    action: str
    by: str | None
    reason: str | None


def switches_on(snapshot: Snapshot) -> tuple[Switch, ...]:
    stopped = select_rows(Control).where(_NOT_A_TASK, controls.c.stopped.is_not(None))
    found = sorted(snapshot.rows(Control, stopped), key=lambda control: control.key)
    return tuple(Switch(c.kind, c.name, c.tenant, c.stopped or None) for c in found)


def switches(ledger: Ledger) -> tuple[Switch, ...]:
    return read(ledger, switches_on)


def caps(ledger: Ledger) -> list[CapView]:
    """The file's caps, then those set at run time that have not ended."""

    def query(snapshot: Snapshot) -> list[CapView]:
        set_later, covered = [], set()
        for control in snapshot.rows(Control, select_rows(Control).order_by(controls.c.key)):
            live = [change for change in control.caps if snapshot.tx.now < change.until]
            winners = {(change.period, change.currency): change for change in live}
            covered |= {(control.key, *slot) for slot in winners}
            set_later += [
                CapView(
                    *(control.kind, control.name, control.tenant, change.period),
                    cap=None if change.amount is None else to_decimal(change.amount),
                    currency=change.currency,
                    source="ledger",
                    until=snapshot.local(change.until) if change.until < NEVER else None,
                    in_force=winners[change.period, change.currency] is change,
                )
                for change in live
            ]
        return [*_file_caps(ledger.config, covered), *set_later]

    return read(ledger, query)


def _file_caps(config: Config, covered: set[tuple[str, str, str]]) -> Iterator[CapView]:
    sections = {("service", ""): config.service}
    for kind in ("tenant", "user", "cost_center", "model"):
        sections |= {(kind, name): section for name, section in getattr(config, f"{kind}s").items()}
    for (kind, name), section in sections.items():
        for (period, currency), cap in section.caps.items():
            in_force = (scope(kind, name).key, period, currency) not in covered
            yield CapView(kind, name, None, period, to_decimal(cap), currency, "file", None, in_force)
    for currency, cap in config.tasks.cap.items():
        yield CapView("task", "*", None, "total", to_decimal(cap), currency, "file", None, True)


def history(ledger: Ledger, only: Scope | None = None, *, limit: int | None = None) -> list[Change]:
    """Changes to caps and switches, newest first."""
    names = controls.c.kind, controls.c.name, controls.c.tenant
    found = (
        sa.select(journal.c.at, *names, journal.c.action, journal.c.by, journal.c.reason)
        .join_from(controls, journal, entries_within(controls.c.key))
        .where(controls.c.key == only.key if only else sa.true())
        .order_by(journal.c.at.desc(), journal.c.key.desc())
        .limit(limit)
    )
    return read(
        ledger,
        lambda snapshot: [
            Change(snapshot.local(at), *rest) for at, *rest in snapshot.connection.execute(found)
        ],
    )
