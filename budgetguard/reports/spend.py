"""Where the money went: operations summed by tenant, model or day, or streamed one by one."""

import calendar
import operator
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from budgetguard.errors import ConfigError
from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import Record, days, operations, select_rows, tasks
from budgetguard.ledger.transaction import decode_rows
from budgetguard.money import to_decimal
from budgetguard.reports.operations import named
from budgetguard.reports.reading import Snapshot, read

DIMENSIONS = ("tenant", "user", "task", "model", "provider", "cost_center", "day", "month")
FIGURES = ("operations", "spent", "assumed", "held", "unknown")
PRUNED = "(pruned)"
EXPORTED = (
    *("id", "reserved_at", "day", "kind", "name", "state", "amount", "hold", "currency", "provider", "model"),
    *("tenant", "user", "cost_center", "task", "overrun", "assumed", "review"),
)

_COLUMNS_OF = {"user": ("tenant", "user"), "task": ("task", "task_name")}  # users are inside their tenant
_ROOT = operations.c.lineage[0].as_string()
_EPOCH = date(1970, 1, 1)
_PAGE = 2000
_exported_fields = operator.attrgetter("key", *EXPORTED[1:], "details")

_Sums = dict[tuple[Any, ...], list[int]]
"""`FIGURES` in nano-units, by a line's names and then its currency."""


@dataclass(frozen=True)
class Selection:
    """Which operations. Both days are included."""

    since: date | None = None
    until: date | None = None
    names: dict[str, str | None] = field(default_factory=dict)
    utc: bool = False  # days turn in UTC, as on a provider's bill, and not in the configured zone

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        conditions = named(**self.names)
        if self.since:
            start = datetime.combine(self.since, time.min, UTC).timestamp()
            conditions += [
                operations.c.reserved_at >= start if self.utc else operations.c.day >= str(self.since)
            ]
        if self.until:
            end = datetime.combine(self.until, time.min, UTC).timestamp() + 86400
            conditions += [
                operations.c.reserved_at < end if self.utc else operations.c.day <= str(self.until)
            ]
        return conditions


@dataclass(frozen=True)
class Line:
    names: dict[str, str | None]
    currency: str
    operations: int
    spent: Decimal
    assumed: Decimal
    """The part of `spent` that no provider has confirmed."""
    held: Decimal
    unknown: Decimal

    def cells(self) -> tuple[object, ...]:
        return *self.names.values(), self.currency, *(getattr(self, figure) for figure in FIGURES)


@dataclass(frozen=True)
class Report:
    since: date | None
    until: date | None
    columns: tuple[str, ...]
    lines: list[Line]
    totals: list[Line]
    """One for each currency."""
    lacks_pruned: bool
    """Some of these days were pruned, and a filter keeps their spend from being shown."""

    @property
    def header(self) -> tuple[str, ...]:
        return *self.columns, "currency", *FIGURES


def day_range(
    since: str | None, until: str | None, month: str | None = None
) -> tuple[date | None, date | None]:
    if month and (since or until):
        raise ConfigError("give a month or a range of days, not both")
    if month:
        first = parse_day(f"{month}-01", f"{month!r:.40} is not a month; write it as 2026-03")
        return first, first.replace(day=calendar.monthrange(first.year, first.month)[1])
    start, end = (parse_day(text) if text else None for text in (since, until))
    if start and end and start > end:
        raise ConfigError(f"the range starts on {start}, after its end on {end}")
    return start, end


def parse_day(text: str, problem: str | None = None) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ConfigError(problem or f"{text!r:.40} is not a day; write it as 2026-03-31") from None


def report(ledger: Ledger, by: Sequence[str], selection: Selection) -> Report:
    """With no days selected, this month so far. A task's line covers its whole tree."""
    if wrong := [name for name in by if name not in DIMENSIONS]:
        raise ConfigError(f"cannot report by {wrong[0]!r:.40}; use {', '.join(DIMENSIONS)}")
    columns = tuple(dict.fromkeys(column for name in by for column in _COLUMNS_OF.get(name, (name,))))

    def query(snapshot: Snapshot) -> Report:
        chosen, today = selection, snapshot.now.date()
        if not (chosen.since or chosen.until):
            chosen = replace(chosen, since=today.replace(day=1), until=today)
        sums, pruned = _sums(snapshot, columns, chosen), _pruned(snapshot, chosen)
        is_filtered = chosen.utc or any(name is not None for name in chosen.names.values())
        for (day, currency), nanos in () if is_filtered else pruned.items():
            names = ({"day": day, "month": day[:7]}.get(column, PRUNED) for column in columns)
            _add(sums, (*names, currency), [0, nanos, 0, 0, 0])
        totals: _Sums = {}
        for key, figures in sums.items():
            _add(totals, key[-1:], figures)
        return Report(
            *(chosen.since, chosen.until, columns, _lines(columns, sums), _lines((), totals)),
            lacks_pruned=is_filtered and bool(pruned),
        )

    return read(ledger, query)


def was_pruned(ledger: Ledger, selection: Selection) -> bool:
    return read(ledger, lambda snapshot: bool(_pruned(snapshot, selection)))


def export(ledger: Ledger, selection: Selection) -> Generator[list[dict[str, Any]], None, None]:
    """Pages of operations from one snapshot, each with `EXPORTED` and its details."""
    zone, found = ledger.config.timezone, select_rows(Record).where(*selection.conditions())
    ledger.catch_up()
    with ledger.database.snapshot() as connection:
        for rows in connection.execute(found, execution_options={"yield_per": _PAGE}).partitions():
            yield [_exported(record, zone) for record in decode_rows(Record, rows)]


def _exported(record: Record, zone: tzinfo) -> dict[str, Any]:
    row = dict(zip((*EXPORTED, "details"), _exported_fields(record), strict=True))
    row["reserved_at"] = datetime.fromtimestamp(record.reserved_at, zone).isoformat()
    row["amount"], row["hold"] = to_decimal(record.amount), to_decimal(record.hold)
    return row


def _sums(snapshot: Snapshot, columns: tuple[str, ...], selection: Selection) -> _Sums:
    def total(*conditions: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
        return sa.func.sum(operations.c.amount).filter(*conditions)

    computed = {"task": _ROOT, "task_name": tasks.c.name, "month": sa.func.substr(operations.c.day, 1, 7)}
    if selection.utc:  # as a count of days, for the databases share no date functions
        computed["day"] = sa.cast(operations.c.reserved_at * 1000, sa.BigInteger) // 86_400_000
    keys = [
        (computed[name] if name in computed else operations.c[name]).label(f"by_{name}")
        for name in (*columns, "currency")
    ]
    state = operations.c.state
    figures = (
        *(sa.func.count(), total(state == "settled"), total(state == "settled", operations.c.assumed)),
        *(total(state.in_(("reserved", "submitted"))), total(state == "unknown")),
    )
    source = operations.outerjoin(tasks, tasks.c.key == _ROOT) if "task" in columns else operations
    found = sa.select(*keys, *figures).select_from(source).where(state != "released", *selection.conditions())
    sums: _Sums = {}
    for row in snapshot.connection.execute(found.group_by(*keys)):
        names = (str(_EPOCH + timedelta(n)) if isinstance(n, int) else n for n in row[: len(keys)])
        sums[tuple(names)] = [int(figure or 0) for figure in row[len(keys) :]]
    return sums


def _pruned(snapshot: Snapshot, selection: Selection) -> Counter[tuple[str, str]]:
    """By day and currency, what the daily totals hold beyond the operations that are left."""
    if not any(account.pruned for account in snapshot.service_accounts()):
        return Counter()
    since, until = selection.since or date.min, selection.until or date.max
    found = sa.select(days.c.day, days.c.currency, days.c.spent).where(
        days.c.day.between(str(since), str(until))
    )
    kept = _sums(snapshot, ("day",), Selection(since, until))
    everything = Counter({(day, unit): spent for day, unit, spent in snapshot.connection.execute(found)})
    return everything - Counter({key: figures[1] for key, figures in kept.items()})


def _add(sums: _Sums, key: tuple[Any, ...], figures: list[int]) -> None:
    sums[key] = [a + b for a, b in zip(sums.get(key, [0] * len(FIGURES)), figures, strict=True)]


def _lines(columns: tuple[str, ...], sums: _Sums) -> list[Line]:
    """Each currency apart; within it by date if there is one, then the dearest first."""
    dated = [number for number, column in enumerate(columns) if column in ("day", "month")]
    ordered = sorted(sums, key=lambda key: (key[-1], [key[n] for n in dated], -sums[key][1], str(key)))
    return [
        Line(
            dict(zip(columns, key[:-1], strict=True)), key[-1], sums[key][0], *map(to_decimal, sums[key][1:])
        )
        for key in ordered
    ]
