"""Tasks in the ledger: joining by id, and the limits that count a whole subtree."""

import time
from typing import Literal

import msgspec

from budgetguard.errors import LimitExceeded
from budgetguard.ledger.schema import Note, TaskNode
from budgetguard.ledger.scopes import scope
from budgetguard.ledger.transaction import Transaction

Lineage = tuple[TaskNode, ...]
"""A task with its ancestors, the root first."""


def store(tx: Transaction, lineage: Lineage) -> None:
    """Write the nodes that so far exist only in their process."""
    for node in lineage:
        if tx.get(TaskNode, node.key) is None:
            on_ledger_clock = node.created_at + tx.now - time.time()
            tx.save(msgspec.structs.replace(node, created_at=on_ledger_clock))


def lineage_of(tx: Transaction, task_id: str | None) -> Lineage:
    nodes: list[TaskNode] = []
    while task_id and (node := tx.get(TaskNode, task_id)):
        nodes.append(node)
        task_id = node.parent
    return tuple(reversed(nodes))


def set_state(tx: Transaction, task_id: str, state: Literal["open", "done", "failed"]) -> None:
    node = tx.get(TaskNode, task_id)
    if node and node.state != state:
        tx.save(node).state = state


def limit_reached(node: TaskNode, limit: str, detail: str = "") -> LimitExceeded:
    task, label = scope("task", node.key), f" ({node.name})" if node.name else ""
    return LimitExceeded(
        f"The {task}{label} allows {limit} = {node.limits[limit]:.15g}{detail}",
        budget=str(task),
        limit=limit,
        remedy=f"start a task with a higher {limit}",
    )


def refuse_if_out_of_time(tx: Transaction, lineage: Lineage) -> None:
    for node in lineage:
        if "max_seconds" in node.limits:
            stored = tx.get(TaskNode, node.key)
            elapsed = tx.now - stored.created_at if stored else time.time() - node.created_at
            if elapsed >= node.limits["max_seconds"]:
                raise limit_reached(node, "max_seconds")


def step_counts(tx: Transaction, lineage: Lineage, fingerprint: str | None) -> list[Note]:
    """The counts to save if one more step is taken. Refuses if a limit forbids it."""
    counts = []
    refuse_if_out_of_time(tx, lineage)
    for node in lineage:
        if not node.limits:
            continue
        # The first request of its kind is not yet a repeat.
        for limit, subject, free in (("max_steps", "", 0), ("max_repeats", fingerprint, 1)):
            if limit in node.limits and subject is not None:
                key = f"{limit}:{subject}:{node.key}"
                count = (note.value if (note := tx.get(Note, key)) else 0) + 1
                if count - free > node.limits[limit]:
                    raise limit_reached(node, limit)
                counts.append(Note(key, tx.now, count))
    return counts


def lease_slots(
    tx: Transaction, lineage: Lineage, holder: str, seconds: float, *, check: bool = False
) -> None:
    """Take, renew or (with no seconds) return a child's slot under each ancestor that limits them.

    A slot is a lease, so that of a dead worker runs out.
    """
    child, notes = lineage[-1].key, []
    for node in lineage[:-1]:
        if "max_children" not in node.limits:
            continue
        key = f"max_children::{node.key}"
        leases = note.value if (note := tx.get(Note, key)) else {}
        leases = {name: lease for name, lease in leases.items() if lease[1] > tx.now and name != holder}
        if check and len({child, *(task for task, _ in leases.values())}) > node.limits["max_children"]:
            raise limit_reached(node, "max_children", " at a time")
        notes.append(Note(key, tx.now, leases | {holder: [child, tx.now + seconds]} if seconds else leases))
    for note in notes:
        tx.save(note)
