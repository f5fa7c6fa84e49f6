"""Whether a name matches anything in the ledger. A cap or switch on a mistyped one does nothing."""

import itertools
import json

import sqlalchemy as sa

from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import Account, accounts, operations, select_rows
from budgetguard.ledger.scopes import Scope, scope
from budgetguard.reports.reading import Snapshot, read

_MOST_DOUBTS = 3  # the advice for each takes a scan


def doubts_about(ledger: Ledger, *targets: Scope) -> list[str]:
    """A sentence for the first few scopes that have never spent, with the one that may have been meant."""

    def query(snapshot: Snapshot) -> list[str]:
        unspent = (t for t in targets if t.kind not in ("service", "task") and not _has_spent(snapshot, t))
        return [
            f"{target} has never spent anything; {_advice(snapshot, target)}"
            for target in itertools.islice(unspent, _MOST_DOUBTS)
        ]

    return read(ledger, query)


def _has_spent(snapshot: Snapshot, target: Scope) -> bool:
    if target.kind == "provider":
        uses = sa.func.lower(operations.c.provider) == target.name.lower()
    elif target.kind == "tool":
        name = json.dumps(target.name.lower(), ensure_ascii=False)
        uses = sa.cast(operations.c.details["tools"], sa.Text).icontains(name, autoescape=True)
    else:
        return bool(snapshot.starting(Account, f"{target.key}:"))
    return snapshot.connection.scalar(sa.select(operations.c.key).where(uses).limit(1)) is not None


def _advice(snapshot: Snapshot, target: Scope) -> str:
    alike = accounts.c.kind == target.kind, sa.func.lower(accounts.c.name) == target.name.strip().lower()
    for account in snapshot.rows(Account, select_rows(Account).where(*alike).limit(1)):
        return f"did you mean {scope(account.kind, account.name, account.tenant)}?"
    return "check the name"
