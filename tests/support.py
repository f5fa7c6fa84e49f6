"""Helpers that several test modules share."""

import asyncio
import inspect
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from budgetguard.ledger.schema import Record, operations, select_rows
from budgetguard.ledger.transaction import decode_rows

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
HAS_VOCABULARIES = (SHARED / "tiktoken").is_dir()
needs_tiktoken = pytest.mark.skipif(not HAS_VOCABULARIES, reason="tiktoken's vocabularies are not here")

HI = [{"role": "user", "content": "hi"}]
D = Decimal

# Workers fork from a clean server that has the slow imports done.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["openai.resources", "alembic.command", "psycopg", "budgetguard.guard", "pytest"]
)


def require(found, what):
    """Skip where a real component is missing, except in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


def chat(client, **request):
    return client.chat.completions.create(**{"model": "fake-model", "messages": HI, **request})


def message(client, **request):
    return client.messages.create(**{"model": "fake-model", "messages": HI, "max_tokens": 500, **request})


def records(guard):
    guard.ledger.catch_up()
    query = select_rows(Record).order_by(operations.c.reserved_at, operations.c.key)
    return guard.ledger.database.read(lambda connection: decode_rows(Record, connection.execute(query)))


def states(guard):
    return [record.state for record in records(guard)]


def used(balance):
    return balance.spent, balance.held, balance.unknown


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def outcome(work, *args):
    """The result, or the exception."""
    try:
        result = work(*args)
        return asyncio.run(result) if inspect.iscoroutine(result) else result
    except Exception as error:
        return error


def in_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: outcome(work, number), range(count)))


def _report(results, barrier, work, args):
    barrier.wait()
    results.put(outcome(work, *args))


def in_processes(work, arguments):
    """Run `work` once for each tuple of arguments, all released at the same moment."""
    results, barrier = processes.Queue(), processes.Barrier(len(arguments))
    workers = [processes.Process(target=_report, args=(results, barrier, work, args)) for args in arguments]
    for worker in workers:
        worker.start()
    outcomes = [results.get(timeout=150) for _ in workers]
    for worker in workers:
        worker.join()
    return outcomes


class Clock:
    """Sets the ledger's own clock, on either database."""

    def __init__(self, guard, now=None):
        self.now = time.time() if now is None else now
        dialect = guard.ledger.database.dialect
        begin = dialect.begin
        dialect.now = lambda cursor: self.now
        dialect.begin = lambda *args, **options: (*begin(*args, **options)[:2], self.now)
