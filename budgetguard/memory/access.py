"""Who is asking, what they may see, and under which lock they change it."""

import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from budgetguard.errors import Unattributed
from budgetguard.ledger import Ledger
from budgetguard.memory import dialects
from budgetguard.memory.schema import IS_KEPT, entries
from budgetguard.tasks import Task, current_payer, current_task

T = TypeVar("T")
Work = Callable[[sa.Connection, float], T]
"""Takes a connection and the ledger's time. It may run more than once."""


def digest(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Owner(NamedTuple):
    tenant: str | None
    user: str | None

    def __str__(self) -> str:
        return " of ".join(f"{kind} {name!r}" for kind, name in reversed(self._asdict().items()) if name)

    @property
    def key(self) -> str:
        return digest("owner", *self)

    @property
    def owns(self) -> sa.ColumnElement[bool]:
        return (entries.c.owner == self.key) & IS_KEPT

    @property
    def lock(self) -> str:
        """A tenant's users share a shelf and may derive from it, so they share a lock."""
        return digest(self.tenant, None if self.tenant else self.user)


class Caller(NamedTuple):
    """The running task. Each entry lies on one shelf, which its owner and reach decide."""

    owner: Owner
    task: Task
    lineage: tuple[str, ...]  # task ids from the root down

    def shelf(self, reach: str) -> str:
        tenant, user = self.owner
        if reach == "task":
            return digest(reach, tenant, user, self.lineage[0])
        if getattr(self.owner, reach) is None:
            raise Unattributed(
                f'An entry with reach="{reach}" needs a {reach}, and the task has none',
                remedy=f"give the task a {reach}, or choose another reach",
            )
        return digest(reach, tenant, user if reach == "user" else None)

    @property
    def shelves(self) -> set[str]:
        """Users in one task tree see what the tenant's own tasks keep there, and not each other's."""
        tenant, user = self.owner
        shared = {self.shelf("tenant"), digest("task", tenant, None, self.lineage[0])} if tenant else set()
        return shared | ({self.shelf("user"), self.shelf("task")} if user else set())

    def can_see(self, now: float) -> sa.ColumnElement[bool]:
        # The empty suffix keeps a planner on the ids that were asked for, and off the shelf's index.
        return (entries.c.shelf + "").in_(self.shelves) & is_current(now)


def is_current(now: float) -> sa.ColumnElement[bool]:
    return (entries.c.expires_at > now) & entries.c.quarantined_at.is_(None)


def current_caller(ledger: Ledger) -> Caller:
    task = current_task()
    payer = current_payer(ledger.config) if task else None
    if not (task and payer and (payer.tenant or payer.user)):
        raise Unattributed(
            "Memory belongs to a user or tenant, and this code runs for neither",
            remedy="run it inside task(tenant=..., user=...)",
        )
    return Caller(Owner(payer.tenant, payer.user), task, tuple(node.key for node in payer.lineage))


def read(ledger: Ledger, work: Work[T]) -> T:
    return ledger.database.read(lambda connection: work(connection, ledger.view(connection).now))


def change(ledger: Ledger, lock: str | None, work: Work[T]) -> T:
    """Commit `work` apart from others with the same lock, or with None apart from all of memory.

    Operators take None. So an entry is written or read wholly before a quarantine, which then finds the
    write or the read, or wholly after it.
    """

    def locked(connection: sa.Connection) -> T:
        dialects.begin(connection, alone=lock is None)
        return work(connection, ledger.view(connection).now)

    return ledger.database.exclusively(f"memory:{lock}", locked)
