"""How `status`, the dashboard, a report and an export scale with history.

    python -m benchmarks.reports [--operations 1000000] [--postgres]

Both ledgers hold 30 days of calls by 50 tenants on 6 models, ten calls to a task, with one call in a
thousand still unknown. Commands are timed as whole processes; the page through its ASGI app. Linux only.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from starlette.testclient import TestClient

from budgetguard.config import load_config
from budgetguard.dashboard import create_app
from budgetguard.ledger import Ledger
from budgetguard.ledger.budgets import account_of
from budgetguard.ledger.periods import local_day
from budgetguard.ledger.schema import NEVER, Day, Entry, Record, TaskNode, entry_key
from budgetguard.ledger.scopes import scopes_of
from budgetguard.ledger.transitions import shares_of
from budgetguard.money import USD

CONFIG = '[service]\nmonthly = "$90000"\n[tenants."*"]\ndaily = "$100"\nmonthly = "$2000"\n'
SECONDS = 29 * 86400
HOLD, COST = 9_000_000, 4_321_000
PROGRAM = """
import atexit, sys
atexit.register(lambda: sys.stderr.write(open("/proc/self/status").read()))
import budgetguard.__main__
"""


def call(number, at, zone):
    task, is_lost = number // 10, number % 1000 == 999
    return Record(
        *(f"op_{number:025x}", "call", USD, "openai", f"model-{number % 6}", "chat/completions"),
        *(f"tenant-{task % 50}", f"user-{task % 1000}", None, f"task_{task:025x}", (f"task_{task:025x}",)),
        state="unknown" if is_lost else "settled",
        hold=HOLD,
        amount=HOLD if is_lost else COST,
        day=local_day(at, zone),
        reserved_at=at,
        changed_at=at,
        due_at=NEVER if is_lost else None,
        entries=2,
        details={
            "tier": "default",
            "items": [["model", "input", 1200, 2500.0], ["model", "output", 132, 1e4]],
        },
    )


def insert(tx, numbers, count, end):
    """Write finished rows in bulk, with the balances that admission would have left."""
    records = [call(n, end - SECONDS * (1 - n / count), tx.config.timezone) for n in numbers]
    for record in records:
        key, at, (spent, _, unknown) = record.key, record.reserved_at, shares_of(record)
        tx.append(record)
        tx.append(Entry(entry_key(key, 1), key, at, "submitted", held=HOLD))
        tx.append(Entry(entry_key(key, 2), key, at, record.state, spent, -HOLD, unknown))
        tx.append(TaskNode(record.task, None, "job", record.tenant, record.user, None, {}, {}, at, "done"))
        day = f"{record.day}:{USD}"
        tx.save(tx.get(Day, day) or Day(day, record.day, USD)).spent += spent
        for payer in scopes_of(record):
            for window in tx.save(account_of(tx, payer, USD, end)).windows.values():
                if window.start <= at:
                    window.spent, window.unknown = window.spent + spent, window.unknown + unknown


def build(config, location, count):
    with contextlib.closing(Ledger(load_config(config, location))) as ledger:
        end = time.time()
        for first in range(0, count, 10_000):
            numbers = range(first, min(first + 10_000, count))
            ledger.run(lambda tx, numbers=numbers: insert(tx, numbers, count, end))
        if location.startswith("postgresql"):  # as autovacuum soon would
            ledger.database.exclusively("analyze", lambda connection: connection.exec_driver_sql("ANALYZE"))


def medians_ms(work, subjects, times):
    """In turns, so that other load on the machine slows both alike."""
    runs = [[] for _ in subjects]
    for _ in range(times):
        for subject, own in zip(subjects, runs, strict=True):
            start = time.perf_counter()
            work(subject)
            own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1000 for own in runs]


def measure(config, locations):
    def command(location, *arguments):
        """Returns the process's peak memory in MB, which `ru_maxrss` would inherit from this one."""
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, "--config", config, "--ledger", location, *arguments],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            check=True,
        )
        return int(done.stderr.partition("VmHWM:")[2].split()[0]) / 1024

    report = "report", "--by", "tenant,model", "--since", str(datetime.now(UTC).date() - timedelta(days=30))
    browsers = [TestClient(create_app(config, ledger=where), "http://localhost") for where in locations]
    peaks = []
    return {
        "status, ms": medians_ms(lambda where: command(where, "status"), locations, 9),
        "dashboard's first page, ms": medians_ms(lambda b: b.get("/").raise_for_status(), browsers, 101),
        "report of 30 days, ms": medians_ms(lambda where: command(where, *report), locations, 3),
        "export, ms": medians_ms(lambda where: peaks.append(command(where, "export")), locations, 1),
        "export, peak MB": peaks,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--postgres", action="store_true", help="use a throwaway PostgreSQL server")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (config := folder / "budgetguard.toml").write_text(CONFIG)
        if arguments.postgres:
            from tests.postgres import Postgres

            server = stack.enter_context(Postgres())
        sizes = 1000, arguments.operations
        ledgers = [server.new_database() if arguments.postgres else str(folder / f"{n}.db") for n in sizes]
        for location, count in zip(ledgers, sizes, strict=True):
            build(config, location, count)
        figures = measure(config, ledgers)
    print(f"{'operations':28}{sizes[0]:>10,}{sizes[1]:>12,}   ratio")
    for name, (small, large) in figures.items():
        print(f"{name:28}{small:>10,.1f}{large:>12,.1f}{large / small:>8.2f}")


if __name__ == "__main__":
    main()
