"""For the app's own tenacity loops."""

import tenacity

from budgetguard.errors import BudgetGuardError


def _may_succeed_later(error: BaseException) -> bool:
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:  # frameworks wrap a refusal in errors of their own
        seen.append(cause)
        cause = cause.__cause__
    return isinstance(error, Exception) and not any(isinstance(cause, BudgetGuardError) for cause in seen)


retry_unless_refused = tenacity.retry_if_exception(_may_succeed_later)
"""Retries any exception but ours: another try cannot mend a refusal, a conflict or a setting."""
