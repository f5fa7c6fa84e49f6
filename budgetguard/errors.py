"""Everything that budgetguard raises."""

from datetime import datetime
from decimal import Decimal
from typing import Any


class BudgetGuardError(Exception):
    """The root of every error of this library."""


class ConfigError(BudgetGuardError, ValueError):
    """A setting, an amount or a name cannot be used."""


class OperationConflict(BudgetGuardError):
    """A key, task id or receipt disagrees with what the ledger already holds."""


class NotCharged(BudgetGuardError):
    """Raised by a paid tool or its look-up to state that nothing was bought. It frees the hold."""


class Refused(BudgetGuardError):
    """The guard stopped the work. Attributes that do not apply to a refusal are None."""

    budget: str | None = None
    period: str | None = None
    owner: str | None = None
    cap: Decimal | None = None
    spent: Decimal | None = None
    held: Decimal | None = None
    unknown: Decimal | None = None
    asked: Decimal | None = None
    currency: str | None = None
    resets_at: datetime | None = None
    remedy: str | None = None

    def __init__(self, message: str, **facts: Any) -> None:
        remedy = facts.get("remedy")
        super().__init__(f"{message}; {remedy}." if remedy else message)
        vars(self).update(facts)

    def __reduce__(self) -> tuple[Any, ...]:
        # A client adds its SDK's error as a base class, which the receiver may not have loaded.
        own_class = next(cls for cls in type(self).__mro__ if not vars(cls).get("_sdk_flavour"))
        return own_class, self.args, vars(self)


class BudgetExceeded(Refused):
    """A budget cannot cover the work."""

    partial: dict[str, Any] | None = None
    """The provider's reply, when a cap lowered for lack of money cut a plain (not streamed) answer."""


class LimitExceeded(Refused):
    """A limit other than money is reached."""

    limit: str | None = None


class Cancelled(Refused):
    """The task is cancelled, or a kill switch is on."""


class Unbounded(Refused):
    """The work has no known price or no bound."""


class Unattributed(Refused):
    """It is unclear whose budget should pay."""


class ApprovalRequired(Refused):
    """A person must approve the purchase first."""

    approval: str | None = None


class LedgerUnavailable(Refused):
    """The ledger cannot be used, so nothing is sent."""
