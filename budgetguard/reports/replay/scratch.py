"""A ledger that lives in memory and keeps no journal, on a clock that its owner sets."""

import heapq
from typing import Any, cast

import sqlalchemy as sa

from budgetguard.config import Config
from budgetguard.ledger.schema import NEVER, Record, Row
from budgetguard.ledger.transaction import R, Reads, Transaction
from budgetguard.ledger.transitions import DUE, sweep


class Scratch(Transaction):
    """One endless transaction with no database under it, so a replay cannot write to any."""

    def __init__(self, config: Config) -> None:
        super().__init__(cast(Any, None), None, config, 0.0)
        self._due: list[tuple[float, str]] = []

    def advance(self, now: float) -> None:
        self.now = now
        self.notices.clear()
        if self._due and self._due[0][0] <= now:
            sweep(self)
        self.swept = True

    def get(self, row_type: type[R], key: str) -> R | None:
        return self.rows[row_type].get(key)

    def load(self, reads: Reads) -> None:
        """Every row is in memory."""

    def find(self, row_type: type[R], statement: sa.Select[Any], **values: Any) -> list[R]:
        assert statement is DUE, "the only query that a replay answers"
        keys = {}
        while self._due and self._due[0][0] <= self.now:
            keys[heapq.heappop(self._due)[1]] = True
        return [row for key in keys if (row := self.get(row_type, key))]

    def save(self, row: R) -> R:
        self.rows[type(row)][row.key] = row
        if isinstance(row, Record) and (due_at := row.due_at or NEVER) < NEVER:
            heapq.heappush(self._due, (due_at, row.key))
        return row

    def append(self, row: Row) -> None:
        """No decision reads it."""

    def delete(self, row_type: type[Row], statement: sa.Delete, **values: Any) -> None:
        """Only old incidents are deleted on this path, and no decision reads them."""
