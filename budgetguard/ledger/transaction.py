"""The rows that a transaction has read, and those it will write."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from budgetguard.config import Config
from budgetguard.ledger.dialects import Dialect, keys_parameter
from budgetguard.ledger.schema import TABLES, Row

R = TypeVar("R", bound=Row)

RowCache = defaultdict[type[Row], dict[str, Any]]
Reads = Iterable[tuple[type[Row], str]]


class Notice(NamedTuple):
    """Something to announce once the transaction has committed."""

    event: str
    message: str
    facts: dict[str, Any]


class Transaction:
    """Decisions run on rows in memory, and the changed rows are written together at the commit.

    Several callers' work shares one transaction, so work that refuses must do so before it changes a row.
    """

    def __init__(
        self, dialect: Dialect, cursor: Any, config: Config, now: float, rows: RowCache | None = None
    ) -> None:
        self.config, self.now = config, now
        self.changes: defaultdict[type[Row], dict[str, Row]] = defaultdict(dict)
        self.notices: list[Notice] = []
        self.rows: RowCache = defaultdict(dict) if rows is None else rows
        self.swept = False
        self.controls = 0  # the head's count of changes to caps and stops
        self._dialect, self._cursor = dialect, cursor

    def get(self, row_type: type[R], key: str) -> R | None:
        known = self.rows[row_type]
        if key not in known:
            self.load([(row_type, key)])
        row: R | None = known[key]
        return row

    def load(self, reads: Reads) -> None:
        """Fetch the rows that are not yet in memory, with one query for each table."""
        missing: defaultdict[type[Row], set[str]] = defaultdict(set)
        for row_type, key in reads:
            if key not in self.rows[row_type]:
                missing[row_type].add(key)
        for row_type, keys in missing.items():
            found = self._fetch(row_type, self._dialect.by_keys(row_type), {"keys": keys_parameter(keys)})
            self.rows[row_type].update(dict.fromkeys(keys) | {row.key: row for row in found})

    def find(self, row_type: type[R], statement: sa.Select[Any], **values: Any) -> list[R]:
        """Rows that matched when the transaction began, as they are now. Test them again."""
        known = self.rows[row_type]
        found = (known.setdefault(row.key, row) for row in self._fetch(row_type, statement, values))
        return [row for row in found if row is not None]

    def save(self, row: R) -> R:
        self.rows[type(row)][row.key] = self.changes[type(row)][row.key] = row
        return row

    def append(self, row: Row) -> None:
        """Save a row that no decision reads."""
        self.changes[type(row)][row.key] = row

    def delete(self, row_type: type[Row], statement: sa.Delete, **values: Any) -> None:
        self._dialect.execute(self._cursor, statement, values)
        self.rows[row_type] = dict(self.changes[row_type])

    def _fetch(self, row_type: type[R], statement: sa.Select[Any], values: dict[str, Any]) -> list[R]:
        self._dialect.execute(self._cursor, statement, values)
        return decode_rows(row_type, self._cursor.fetchall())


def decode_rows(row_type: type[R], rows: Iterable[Sequence[Any]]) -> list[R]:
    """Turn the result of `select_rows` into rows."""
    decoders, decoded = _decoders(row_type), []
    for row in rows:
        values = list(row)
        for i, decode in decoders:
            values[i] = decode(values[i])
        decoded.append(row_type(*values))
    return decoded


@cache
def _decoders(row_type: type[Row]) -> list[tuple[int, Callable[[Any], Any]]]:
    columns = zip(TABLES[row_type].c, msgspec.structs.fields(row_type), strict=True)
    return [
        (i, bool if field.type is bool else msgspec.json.Decoder(field.type).decode)
        for i, (column, field) in enumerate(columns)
        if isinstance(column.type, sa.JSON | sa.Boolean)
    ]
