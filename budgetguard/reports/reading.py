"""What every query starts from: one snapshot, and rows by key or by kind."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import sqlalchemy as sa

from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import TABLES, Account, Row, select_rows
from budgetguard.ledger.transaction import Transaction, decode_rows

T = TypeVar("T")
R = TypeVar("R", bound=Row)


class Snapshot:
    def __init__(self, ledger: Ledger, connection: sa.Connection) -> None:
        self.connection, self.tx = connection, ledger.view(connection)
        self.now = self.local(self.tx.now)

    def local(self, moment: float) -> datetime:
        return local(self.tx, moment)

    def rows(self, row_type: type[R], query: sa.Select[Any]) -> list[R]:
        """Later look-ups by key find these rows without another query."""
        found = decode_rows(row_type, self.connection.execute(query))
        self.tx.rows[row_type].update((row.key, row) for row in found)
        return found

    def starting(self, row_type: type[R], prefix: str) -> list[R]:
        """The rows whose key starts with a prefix that ends in a colon, read as one range."""
        key = TABLES[row_type].c.key
        return self.rows(row_type, select_rows(row_type).where(key >= prefix, key < f"{prefix[:-1]};"))

    def service_accounts(self) -> list[Account]:
        """One for each currency in which anything was ever held."""
        return self.starting(Account, "service:")


def local(tx: Transaction, moment: float) -> datetime:
    return datetime.fromtimestamp(moment, tx.config.timezone)


def read(ledger: Ledger, query: Callable[[Snapshot], T]) -> T:
    ledger.catch_up()
    return ledger.database.read(lambda connection: query(Snapshot(ledger, connection)))
