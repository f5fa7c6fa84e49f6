"""Spend at a glance, from running totals that no amount of history slows down."""

import calendar
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal

import sqlalchemy as sa

from budgetguard.ledger import Ledger
from budgetguard.ledger.budgets import Balance, account_of, read_balance
from budgetguard.ledger.schema import Account, Incident, Window, days, incidents, select_rows
from budgetguard.ledger.scopes import SERVICE, Scope, scope
from budgetguard.money import USD, to_decimal
from budgetguard.reports.reading import Snapshot, read

CHART_DAYS = 30
_PACE_DAYS = 7
_LEADERS = 6


@dataclass(frozen=True)
class Ranking:
    leaders: list[tuple[str, Decimal]]
    rest: Decimal
    """What the others spent, together with spend that names none."""
    total: Decimal
    since: date | None


@dataclass(frozen=True)
class Overview:
    currency: str
    currencies: list[str]
    month: Balance
    total: Balance
    days: list[tuple[date, Decimal]]
    days_before: Decimal
    """The spend of as many days again, before the first of `days`."""
    projected: Decimal | None
    """The month's spend if it goes on at the pace of the last full days. None before there is one."""
    tenants: Ranking
    models: Ranking


@dataclass(frozen=True)
class IncidentView:
    event: str
    error: str
    budget: str
    message: str
    count: int
    last_at: datetime


def overview(ledger: Ledger, currency: str | None = None, period: str = "monthly") -> Overview:
    """In one currency, for they are never added up. Tenants and models are ranked within `period`."""

    def query(snapshot: Snapshot) -> Overview:
        currencies = sorted((a.currency for a in snapshot.service_accounts()), key=lambda c: (c != USD, c))
        unit = currency if currency in currencies else next(iter(currencies), USD)
        series = _daily(snapshot, unit, 2 * CHART_DAYS)
        month = read_balance(snapshot.tx, SERVICE, "monthly", unit)
        return Overview(
            currency=unit,
            currencies=currencies,
            month=month,
            total=read_balance(snapshot.tx, SERVICE, "total", unit),
            days=series[CHART_DAYS:],
            days_before=sum((spent for _, spent in series[:CHART_DAYS]), Decimal(0)),
            projected=_projected(snapshot.now, month.spent, [spent for _, spent in series[:-1]]),
            tenants=_ranking(snapshot, "tenant", unit, period),
            models=_ranking(snapshot, "model", unit, period),
        )

    return read(ledger, query)


def recent_incidents(ledger: Ledger, event: str, limit: int) -> list[IncidentView]:
    """Refusals or overruns, newest first. Repeats on one budget and day are one row."""
    newest = select_rows(Incident).where(incidents.c.event == event).order_by(incidents.c.last_at.desc())
    return read(
        ledger,
        lambda snapshot: [
            IncidentView(
                row.event, row.error, row.budget, row.message, row.count, snapshot.local(row.last_at)
            )
            for row in snapshot.rows(Incident, newest.limit(limit))
        ],
    )


def _daily(snapshot: Snapshot, currency: str, count: int) -> list[tuple[date, Decimal]]:
    dates = [snapshot.now.date() - timedelta(days=back) for back in reversed(range(count))]
    found = sa.select(days.c.day, days.c.spent).where(
        days.c.key >= str(dates[0]), days.c.currency == currency
    )
    spent = {row.day: row.spent for row in snapshot.connection.execute(found)}
    return [(day, to_decimal(spent.get(str(day), 0))) for day in dates]


def _projected(now: datetime, spent: Decimal, full_days: list[Decimal]) -> Decimal | None:
    first = next((number for number, amount in enumerate(full_days) if amount), None)
    if first is None:
        return None
    recent = full_days[first:][-_PACE_DAYS:]  # days before the first use would understate the pace
    days_left = calendar.monthrange(now.year, now.month)[1] - now.day + 1 - Decimal(now.hour) / 24
    return spent + sum(recent, Decimal(0)) / len(recent) * days_left


def _ranking(snapshot: Snapshot, kind: str, currency: str, period: str) -> Ranking:
    def window(payer: Scope) -> Window:
        return account_of(snapshot.tx, payer, currency, snapshot.tx.now).windows[period]

    names = [
        account.name for account in snapshot.starting(Account, f"{kind}:") if account.currency == currency
    ]
    ranked = sorted(((name, window(scope(kind, name)).spent) for name in names), key=lambda pair: -pair[1])
    leaders, whole = [pair for pair in ranked[:_LEADERS] if pair[1]], window(SERVICE)
    return Ranking(
        leaders=[(name, to_decimal(nanos)) for name, nanos in leaders],
        rest=to_decimal(whole.spent - sum(nanos for _, nanos in leaders)),
        total=to_decimal(whole.spent),
        since=snapshot.local(whole.start).date() if whole.start else None,
    )
