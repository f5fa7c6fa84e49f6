"""Agent memory that is bounded and traceable, and never a permission.

`access.py` decides who sees what. Nothing here can change a budget or an approval.
"""

from budgetguard.memory.deletion import Erased
from budgetguard.memory.entry import Entry
from budgetguard.memory.quarantine import Quarantine, QuarantinedEntry, quarantined
from budgetguard.memory.rendering import render
from budgetguard.memory.report import Reader, Report
from budgetguard.memory.store import Memory

__all__ = [
    "Entry",
    "Erased",
    "Memory",
    "Quarantine",
    "QuarantinedEntry",
    "Reader",
    "Report",
    "quarantined",
    "render",
]
