"""Recomputing every balance from the journal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import Account, Record, entries_within, journal, operations, select_rows
from budgetguard.ledger.scopes import scopes_of
from budgetguard.ledger.transaction import decode_rows
from budgetguard.ledger.transitions import shares_of
from budgetguard.money import Money

_SHARES = ("spent", "held", "unknown")
_PAGE = 5000


@dataclass(frozen=True)
class Audit:
    operations: int
    accounts: int
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems


def audit(ledger: Ledger, advance: Callable[[int], object] = lambda _: None) -> Audit:
    """Take each operation's journal entries out of the balances; all must then be zero.

    `advance` is told how many more operations have been checked.
    """
    ledger.catch_up()
    problems, count = [], 0
    with ledger.database.snapshot() as connection:
        accounts = {row.key: row for row in decode_rows(Account, connection.execute(select_rows(Account)))}
        for page in _journalled(connection):
            for record, shares in page:
                if shares != shares_of(record):
                    problems.append(f"operation {record.key} disagrees with its journal entries")
                problems += _take_out(record, shares, accounts)
            count += len(page)
            advance(len(page))
    for account in accounts.values():
        account.windows["total"].spent -= account.pruned
        for period, window in account.windows.items():
            problems += (
                f"{account.key!r}: {period} {share} is {Money(rest, account.currency)} off the journal"
                for share in _SHARES
                if (rest := getattr(window, share))
            )
    return Audit(count, len(accounts), tuple(problems))


def _journalled(connection: sa.Connection) -> Iterator[list[tuple[Record, tuple[int, ...]]]]:
    own = entries_within(operations.c.key)
    sums = (sa.select(sa.func.sum(journal.c[share])).where(own).scalar_subquery() for share in _SHARES)
    query = select_rows(Record).add_columns(*sums)
    for rows in connection.execute(query, execution_options={"yield_per": _PAGE}).partitions():
        records = decode_rows(Record, (row[:-3] for row in rows))
        yield [
            (record, tuple(int(n or 0) for n in row[-3:])) for record, row in zip(records, rows, strict=True)
        ]


def _take_out(record: Record, shares: tuple[int, ...], accounts: dict[str, Account]) -> Iterator[str]:
    for scope in scopes_of(record):
        account = accounts.get(scope.account_key(record.currency))
        if account is None:
            yield f"{scope} has no balance, but pays for operation {record.key}"
            continue
        for window in account.windows.values():
            if window.start <= record.reserved_at < window.end:
                window.spent -= shares[0]
                window.held -= shares[1]
                window.unknown -= shares[2]
