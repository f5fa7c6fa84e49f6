"""Deleting old detail, so that balances and the audit stay right.

Purchases and imported spend stay, for their keys are what stops a repeat. So do tasks with an id of the
app's, whose budgets a retried job must find.
"""

from typing import Any

import sqlalchemy as sa

from budgetguard.ledger.budgets import account_of
from budgetguard.ledger.schema import (
    Account,
    Entry,
    Note,
    Record,
    TaskNode,
    accounts,
    entries_within,
    journal,
    notes,
    operations,
    select_rows,
    tasks,
)
from budgetguard.ledger.scopes import SERVICE, scope, scopes_of
from budgetguard.ledger.transaction import Transaction
from budgetguard.ledger.transitions import DROP_OPERATION
from budgetguard.ledger.writer import NotYet
from budgetguard.money import USD

_PAGE = 500  # each page is a transaction, so calls are not held up for long
_KEY, _AFTER, _BEFORE = (sa.BindParameter[Any](name, required=True) for name in ("row", "after", "before"))

_OLD_CALLS = (
    select_rows(Record)
    .where(operations.c.key > _AFTER, operations.c.reserved_at < _BEFORE, operations.c.due_at.is_(None))
    .where((operations.c.kind == "call") | (operations.c.kind == "job"))
    .order_by(operations.c.key)
    .limit(_PAGE)
)
_children = tasks.alias()
_OLD_LEAVES = (
    select_rows(TaskNode)
    .where(tasks.c.key.like("task#_" + "_" * 25, escape="#"))  # an id that `new_id` made
    .where(tasks.c.created_at < _BEFORE, tasks.c.state != "open")
    .where(
        ~sa.exists().where(operations.c.task == tasks.c.key),
        ~sa.exists().where(_children.c.parent == tasks.c.key),
    )
    .limit(_PAGE)
)
_DROP_ENTRIES = journal.delete().where(entries_within(sa.cast(_KEY, sa.Text)))
_DROP_TASK = tasks.delete().where(tasks.c.key == _KEY)
_DROP_ACCOUNT = accounts.delete().where(accounts.c.key == _KEY)
_DROP_NOTES = notes.delete().where(notes.c.key == _KEY)


def prune_calls(tx: Transaction, before: float, after: str) -> list[str]:
    """Delete a page of finished calls whose ids follow `after`, and return those ids."""
    windows = account_of(tx, SERVICE, USD, tx.now).windows
    before = min(before, windows["weekly"].start, windows["monthly"].start)
    page = [
        r
        for r in tx.find(Record, _OLD_CALLS, before=before, after=after)
        if r.key not in tx.changes.get(Record, ())
    ]
    for record in page:
        for payer in scopes_of(record):
            tx.save(account_of(tx, payer, record.currency, tx.now)).pruned += record.amount
        tx.delete(Record, DROP_OPERATION, row=record.key)
        tx.delete(Entry, _DROP_ENTRIES, row=record.key)
        if route := record.details.get("lookup"):
            tx.delete(Note, _DROP_NOTES, row=f"result:{route}")
    return [record.key for record in page]


def prune_tasks(tx: Transaction, before: float) -> int | NotYet:
    """Delete a page of old, ended tasks that have neither operations nor children left."""
    if tx.changes.get(Record):  # another caller's new operation is not yet there for the query to see
        return NotYet(0)
    page = tx.find(TaskNode, _OLD_LEAVES, before=before)
    for node in page:
        tx.delete(TaskNode, _DROP_TASK, row=node.key)
        tx.delete(Account, _DROP_ACCOUNT, row=scope("task", node.key).account_key(USD))
    return len(page)
