"""Proposals from a ledger's operations and journal, read on one snapshot."""

import functools
import itertools
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

import sqlalchemy as sa

from budgetguard.config import Config
from budgetguard.endpoints.base import LEAST_OUTPUT
from budgetguard.errors import ConfigError
from budgetguard.ledger import Ledger, task_tree
from budgetguard.ledger.periods import timestamp
from budgetguard.ledger.schema import Record, entries_within, journal, operations, select_rows
from budgetguard.ledger.transaction import Transaction, decode_rows
from budgetguard.money import NANO
from budgetguard.reports.replay.proposals import MOST_PROPOSALS, News, Output, Proposal, own_task, task_node
from budgetguard.spending import new_record
from budgetguard.tasks import Payer

_ENTRY = (journal.c.at, journal.c.action, journal.c.spent + journal.c.held + journal.c.unknown)
_COSTS = ("settled", "corrected", "refunded", "cancelled", "imported")


def read_history(
    ledger: Ledger, config: Config, since: date | None = None, until: date | None = None
) -> list[Proposal]:
    """The operations of these local days, both included, as they would be proposed under `config`."""
    chosen = []
    if since:
        chosen.append(operations.c.reserved_at >= timestamp(since, config.timezone))
    if until and until < date.max:
        chosen.append(operations.c.reserved_at < timestamp(until + timedelta(days=1), config.timezone))
    query = (
        select_rows(Record)
        .add_columns(*_ENTRY)
        .join_from(operations, journal, entries_within(operations.c.key))
        .where(*chosen)
        .order_by(operations.c.key, journal.c.key)
    )
    ledger.catch_up()
    proposals = []
    with ledger.database.snapshot() as connection:
        count = connection.scalar(sa.select(sa.func.count()).select_from(operations).where(*chosen)) or 0
        if count > MOST_PROPOSALS:
            raise ConfigError(
                f"A replay takes at most {MOST_PROPOSALS:,} operations, not {count:,};"
                " choose fewer days with --since and --until"
            )
        lineage_of = functools.cache(functools.partial(_lineage, ledger, ledger.view(connection), config))
        rows = connection.execute(query, execution_options={"yield_per": 5000})
        for _, group in itertools.groupby(rows, lambda row: row[0]):
            own = list(group)
            [record] = decode_rows(Record, [own[0][: -len(_ENTRY)]])
            lineage = lineage_of(record.task)
            if not lineage and record.kind != "import":
                lineage = own_task(record.key, config)
            proposals.append(_proposal(record, lineage, [row[-len(_ENTRY) :] for row in own]))
    return proposals


def _lineage(ledger: Ledger, view: Transaction, config: Config, task: str | None) -> task_tree.Lineage:
    """A root's cap that equals the file's is taken to come from it, and gives way to that of `config`."""
    nodes = []
    for node in task_tree.lineage_of(view, task):
        defaults = {} if node.parent else ledger.config.tasks.cap
        own_caps = {unit: cap for unit, cap in node.caps.items() if defaults.get(unit) != cap}
        nodes.append(task_node(node.key, node.parent, own_caps, config))
    return tuple(nodes)


def _proposal(record: Record, lineage: task_tree.Lineage, entries: list[Sequence[Any]]) -> Proposal:
    news: list[News] = []
    amount = 0
    for at, action, change in entries:
        amount, seconds = amount + change, max(at - record.reserved_at, 0)
        if action == "reserved":  # a purchase that was reserved again starts afresh
            news.clear()
        elif action in ("unknown", "shrunk"):
            news.append(News(seconds, "unknown", amount))
        elif action in ("released", "expired"):
            news.append(News(seconds, "released"))
        elif action in _COSTS:  # but not "assumed": the replay ages unknowns by its own configuration
            news.append(News(seconds, "settled", amount))
    fixed, output = _ask(record)
    payer = Payer(record.tenant, record.user, record.cost_center, lineage)
    return Proposal(
        new_record(record.kind, payer, record.key, record.currency, model=record.model),
        lineage,
        record.reserved_at,
        fixed,
        record.amount,
        tuple(news),
        output,
        is_proven=bool(news) and news[-1].state != "unknown",
    )


def _ask(record: Record) -> tuple[int, Output | None]:
    fixed, unit_price, cap, _, least = map(int, record.details.get("ask") or (0, 0, 0, 0, 0))
    if not (unit_price and cap):
        return record.hold * NANO, None
    written = [(count, rate) for _, unit, count, rate in record.details.get("items", ()) if unit == "output"]
    tokens = min(sum(count for count, _ in written), cap)  # several choices can sum to more
    cost = min(round(sum(count * rate for count, rate in written)), record.amount)
    may_lower = least < cap and record.kind == "call"
    thinking = max(least - LEAST_OUTPUT, 0) if may_lower else 0
    return fixed, Output(unit_price, cap, thinking, may_lower, tokens, cost)
