"""Operations, tasks and approvals as people see them: whole currency units, and local times."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from budgetguard.ledger.budgets import Balance


@dataclass(frozen=True)
class JournalLine:
    at: datetime
    action: str
    spent: Decimal
    held: Decimal
    unknown: Decimal
    by: str | None
    reason: str | None


@dataclass(frozen=True)
class OperationView:
    id: str
    kind: str
    name: str | None
    state: str
    basis: str
    hold: Decimal
    amount: Decimal
    currency: str
    provider: str | None
    model: str | None
    tenant: str | None
    user: str | None
    cost_center: str | None
    task: str | None
    owner: str | None
    overrun: bool
    assumed: bool
    review: bool
    reserved_at: datetime
    age: timedelta
    details: dict[str, Any]
    journal: tuple[JournalLine, ...] = ()

    @property
    def remark(self) -> str:
        """What is unusual about it, in words."""
        if self.state == "unknown":
            return str(self.details.get("evidence", ""))
        flags = {"above its hold": self.overrun, "awaits review": self.review, "assumed": self.assumed}
        return ", ".join(word for word, is_set in flags.items() if is_set)


@dataclass(frozen=True)
class TaskView:
    """A task with its subtree. Its balance includes its descendants; its operations are its own."""

    id: str
    name: str | None
    parent: str | None
    tenant: str | None
    user: str | None
    state: str
    limits: dict[str, float]
    created_at: datetime
    balance: Balance
    operations: tuple[OperationView, ...]
    children: tuple["TaskView", ...]
    other_currencies: tuple[Balance, ...] = ()
    is_cut: bool = False  # a limit left out some of its children or operations


@dataclass(frozen=True)
class ApprovalView:
    id: str
    operation: str
    name: str
    provider: str | None
    tenant: str | None
    user: str | None
    task: str | None
    maximum: Decimal
    currency: str
    requested_at: datetime
    expires_at: datetime
