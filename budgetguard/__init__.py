"""Swap one import and your OpenAI or Anthropic bill stays under the cap.

The names load on first use, so importing this package loads no SDK and no database code.
"""

import importlib
from typing import TYPE_CHECKING, Any

from budgetguard.errors import (
    ApprovalRequired,
    BudgetExceeded,
    BudgetGuardError,
    Cancelled,
    ConfigError,
    LedgerUnavailable,
    LimitExceeded,
    NotCharged,
    OperationConflict,
    Refused,
    Unattributed,
    Unbounded,
)

_LAZY = {
    "anthropic": "Anthropic AsyncAnthropic",
    "default": "admin audit balance install on paid queue quote reserve set_cap task trace uninstall wrap",
    "events": "Event",
    "guard": "Guard",
    "ledger.budgets": "Balance",
    "openai": "AsyncAzureOpenAI AsyncOpenAI AzureOpenAI OpenAI",
    "retries": "retry_unless_refused",
    "tasks": "Task current_task",
    "tools.admin": "OutsideSpend",
    "tools.operations": "Operation Receipt",
}

if TYPE_CHECKING:
    import anthropic as anthropic
    import openai as openai
    from anthropic import Anthropic, AsyncAnthropic
    from openai import AsyncAzureOpenAI, AsyncOpenAI, AzureOpenAI, OpenAI

    from budgetguard.default import (
        admin,
        audit,
        balance,
        install,
        on,
        paid,
        queue,
        quote,
        reserve,
        set_cap,
        task,
        trace,
        uninstall,
        wrap,
    )
    from budgetguard.events import Event
    from budgetguard.guard import Guard
    from budgetguard.ledger.budgets import Balance
    from budgetguard.retries import retry_unless_refused
    from budgetguard.tasks import Task, current_task
    from budgetguard.tools.admin import OutsideSpend
    from budgetguard.tools.operations import Operation, Receipt
else:

    def __getattr__(name: str) -> Any:
        if name in ("anthropic", "memory", "openai", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _LAZY.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Anthropic", "ApprovalRequired", "AsyncAnthropic", "AsyncAzureOpenAI", "AsyncOpenAI", "AzureOpenAI",
    "Balance", "BudgetExceeded", "BudgetGuardError", "Cancelled", "ConfigError", "Event", "Guard",
    "LedgerUnavailable", "LimitExceeded", "NotCharged", "OpenAI", "Operation", "OperationConflict",
    "OutsideSpend", "Receipt", "Refused", "Task", "Unattributed", "Unbounded",
    "admin", "audit", "balance", "current_task", "install", "on", "paid", "queue", "quote", "reserve",
    "retry_unless_refused", "set_cap", "task", "trace", "uninstall", "wrap",
]  # fmt: skip
