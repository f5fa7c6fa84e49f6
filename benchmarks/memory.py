"""Recall for one user among 1,000,000 entries, against the same among 1,000.

Run `python -m benchmarks.memory` from the checkout. It starts a throwaway PostgreSQL.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import sqlalchemy as sa

from budgetguard import Guard
from budgetguard.ledger.scopes import new_id
from budgetguard.memory import Memory, access, reading, words, writing
from budgetguard.memory.schema import entries, totals
from tests.postgres import Postgres

PER_USER, SMALL, ROUNDS = 100, 1000, 300
COMMON = ["invoice", "report", "meeting"]  # in every entry of every user
VOCABULARY = [f"topic{number}" for number in range(5000)]
QUERIES = {
    "no words": None,
    "a rare word": "needle",
    "a word in every entry": "invoice",
    "three such, and a rare one": "invoice report meeting needle",
    "a word in no entry": "absent",
}


def rows_of(users: int) -> Iterator[dict[str, object]]:
    """Users take turns, so that each one's entries are spread over the whole table."""
    stems = {word: words.stems_of(word).pop() for word in (*COMMON, *VOCABULARY, "needle")}
    owners = [access.Owner("acme", f"u{number}") for number in range(users)]
    shelves = [access.digest("user", *owner) for owner in owners]
    chance, now = random.Random(0), time.time() - 3600
    for turn in range(PER_USER):
        for owner, shelf in zip(owners, shelves, strict=True):
            said = [*COMMON, *chance.sample(VOCABULARY, 5), *["needle"] * (turn % 20 == 0)]
            fields = " ".join(said), "fact", "web", "user", shelf, 86_400.0, [], {stems[w] for w in said}
            yield writing.row_of(writing.Draft(new_id("mem"), *fields), owner, "load", shelf, now + turn)


def fill(guard: Guard, count: int) -> None:
    """Loads in bulk the rows that `remember` would write."""

    def load(connection: sa.Connection) -> None:
        rows = rows_of(count // PER_USER)
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA cache_size = -500000")
            while page := list(itertools.islice(rows, 10_000)):
                connection.execute(entries.insert(), page)
        else:
            copy_in(connection, rows)
        for key in (entries.c.owner, entries.c.shelf):
            sums = sa.select(key, sa.func.count(), sa.func.sum(entries.c.bytes), key.label("salt"))
            connection.execute(totals.insert().from_select(totals.c.keys(), sums.group_by(key)))

    guard.ledger.database.exclusively("load", load)
    guard.ledger.database.close()  # measure on fresh connections, with the usual cache


def copy_in(connection: sa.Connection, rows: Iterator[dict[str, object]]) -> None:
    run, first = connection.exec_driver_sql, next(rows)
    index = run("SELECT pg_get_indexdef('budgetguard_memory_search'::regclass)").scalar_one()
    run("DROP INDEX budgetguard_memory_search")
    names = ", ".join(f'"{name}"' for name in first)
    with connection.connection.cursor().copy(f"COPY {entries.name} ({names}) FROM STDIN") as copy:
        for row in itertools.chain([first], rows):
            copy.write_row(list(row.values()))
    run(index)
    run(f"ANALYZE {entries.name}")  # as autovacuum would


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def measure(guard: Guard, user: str, query: str | None) -> tuple[float, float]:
    """Milliseconds for a whole recall, and for its search alone, which no wait for the disk can hide."""
    memory, stems = Memory(guard), None if query is None else words.stems_of(query)
    with guard.task(tenant="acme", user=user) as task:
        assert task.id  # stored beforehand; each task is new, so each recall writes to the read log
        found: list[object] = []
        whole = timed(lambda: found.extend(memory.recall(query)))
        assert len(found) == {"needle": 5, "absent": 0}.get(query or "", 20)
        search = partial(reading.search, caller=access.current_caller(guard.ledger), stems=stems)
        return whole, timed(lambda: access.read(guard.ledger, partial(search, kind=None, limit=20)))


def compare(name: str, urls: list[str], large: int) -> None:
    stores = {
        size: Guard({"tiktoken": False}, ledger=url) for size, url in zip((SMALL, large), urls, strict=True)
    }
    for size, guard in stores.items():
        fill(guard, size)
    print(f"\n{name}: median ms among {SMALL:,} and {large:,} entries, and their ratio")
    chance = random.Random(1)
    for label, query in QUERIES.items():
        # The two stores take turns, so that both meet the same noise.
        rounds = [
            [
                measure(guard, f"u{chance.randrange(size // PER_USER)}", query)
                for size, guard in stores.items()
            ]
            for _ in range(ROUNDS)
        ]
        line = f"{label:28}"
        for part, title in enumerate(("recall", "search alone")):
            few, many = (statistics.median(pair[side][part] for pair in rounds) for side in (0, 1))
            line += f"  {title} {few:5.2f} {many:5.2f} x{many / few:.2f}"
        print(line, flush=True)
    for guard in stores.values():
        guard.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000, help="in the larger store")
    large = parser.parse_args().entries
    if large <= SMALL:
        parser.error(f"--entries must be above {SMALL}")
    with tempfile.TemporaryDirectory() as folder:
        compare("SQLite", [f"{folder}/small.db", f"{folder}/large.db"], large)
    with Postgres() as server:
        compare("PostgreSQL", [server.new_database(), server.new_database()], large)


if __name__ == "__main__":
    main()
