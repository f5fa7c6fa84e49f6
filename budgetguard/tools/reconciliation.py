"""Asking providers what became of the operations that are still open."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tenacity

from budgetguard.concurrency import BLOCKING, finish
from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import Record, operations, select_rows
from budgetguard.ledger.transaction import decode_rows
from budgetguard.spending import Hold
from budgetguard.tools.operations import Operation
from budgetguard.tools.paid import look_up, lookup_for

log = logging.getLogger("budgetguard")

Fetch = Callable[[str], bool]
"""Fetches a route through a guarded client, and says whether its provider knew it."""

_UNRESOLVED = select_rows(Record).where(
    (operations.c.state == "unknown")
    | ((operations.c.state == "submitted") & (operations.c.kind != "call"))
    | (operations.c.assumed & (operations.c.kind == "job"))
)


@dataclass(frozen=True)
class Reconciled:
    resolved: int
    unresolved: int
    failed: int
    """Of the unresolved, those whose look-up raised an error."""


def reconcile(ledger: Ledger, fetchers: Sequence[Fetch]) -> Reconciled:
    ledger.read_swept(lambda _: None)
    records = ledger.database.read(lambda connection: decode_rows(Record, connection.execute(_UNRESOLVED)))
    resolved = failed = 0
    for record in records:
        hold = Hold(ledger, record)
        try:
            _ask_tool(hold) if record.kind == "purchase" else _ask_provider(hold, fetchers)
        except Exception as error:
            log.warning("The look-up of operation %s failed: %s", record.key, type(error).__name__)
            failed += 1
        resolved += hold.record.state in ("settled", "released") and not hold.record.assumed
    return Reconciled(resolved, len(records) - resolved, failed)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(OSError),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_exponential(multiplier=0.2),
    reraise=True,
)
def _ask_tool(hold: Hold) -> None:
    for tool in hold.record.details.get("tools", ()):
        if lookup := lookup_for(hold.record.provider, tool):
            finish(look_up(lookup, Operation(hold), BLOCKING))


def _ask_provider(hold: Hold, fetchers: Sequence[Fetch]) -> None:
    """One answer can point to the next, as a batch does to its file of results. The SDK does the retrying."""
    asked = ""
    while (route := hold.record.details.get("lookup", "")) != asked and any(
        fetch(route) for fetch in fetchers
    ):
        asked = route
        Operation(hold).refresh()
