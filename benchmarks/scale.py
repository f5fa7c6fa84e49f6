"""Whether history, a locked ledger, start-up or a long life cost anything."""

import asyncio
import compileall
import functools
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import openai

import budgetguard
from benchmarks.rig import GPT, TASK, TINY, Row, at_most, client, interleave, new_guard
from budgetguard.ledger import transitions
from budgetguard.ledger.schema import Record
from budgetguard.ledger.scopes import new_id
from budgetguard.testing import FakeProvider

TENANTS = 100_000


def fill(guard, operations):
    """History through the ledger's own transitions, many to a transaction."""
    with guard.task(**TASK):
        guard.wrap(client(openai.OpenAI)).chat.completions.create(model=GPT, messages=TINY)
    task = guard.ledger.run(lambda tx: next(iter(tx.rows[Record].values())))

    def add(first, tx):
        for number in range(first, first + 2000):
            tenant = f"tenant-{number // 10 % TENANTS}"
            record = msgspec.structs.replace(
                task, key=new_id("op"), tenant=tenant, state="released", amount=0, entries=0
            )
            transitions.move(tx, record, "submitted", record.hold, "submitted", due_at=tx.now + 600)
            transitions.move(tx, record, "settled", task.amount, "settled")

    for first in range(0, operations, 2000):
        guard.ledger.run(functools.partial(add, first))


def history(folder):
    guards = {"empty": new_guard(folder / "empty.db"), "full": new_guard(folder / "full.db")}
    fill(guards["full"], 1_000_000)
    calls, pick = {}, random.Random(1).randrange
    for name, guard in guards.items():
        ours, tenants = guard.wrap(client(openai.OpenAI)), TENANTS if name == "full" else 1

        def call(guard=guard, ours=ours, tenants=tenants):
            with guard.task(**TASK | {"tenant": f"tenant-{pick(tenants)}"}):
                ours.chat.completions.create(model=GPT, messages=TINY)

        calls["a call", name] = call
        calls["balance", name] = lambda guard=guard, tenants=tenants: guard.balance(
            tenant=f"tenant-{pick(tenants)}"
        )
    seconds = asyncio.run(interleave(calls, 25, 100))
    for work in ("a call", "balance"):
        full, empty = seconds[work, "full"], seconds[work, "empty"]
        detail = f"{full * 1e6:.0f} µs against {empty * 1e6:.0f}"
        yield at_most(
            f"1,000,000 operations, 100,000 tenants: {work}",
            full / empty,
            1.2,
            "of an empty ledger's",
            detail,
        )


def locked_ledger(folder):
    guard = new_guard(path := folder / "locked.db")
    ours = guard.wrap(client(openai.AsyncOpenAI))

    async def request():
        async with guard.task(**TASK):
            await ours.chat.completions.create(model=GPT, messages=TINY)

    async def longest_stall():
        await request()
        (other := sqlite3.connect(path, check_same_thread=False)).execute("BEGIN IMMEDIATE")
        threading.Timer(2, other.close).start()
        calls, stall = [], 0.0
        while len(calls) < 20 or not all(call.done() for call in calls):
            if len(calls) < 20:
                calls.append(asyncio.create_task(request()))
            start = time.perf_counter()
            await asyncio.sleep(0.001)
            stall = max(stall, time.perf_counter() - start - 0.001)
        await asyncio.gather(*calls)
        return stall * 1e3

    stall = asyncio.run(longest_stall())
    yield at_most(
        "Event loop while the ledger is locked for 2 s",
        stall / 10,
        1,
        "of 10 ms",
        f"longest stall {stall:.1f} ms",
    )


def start_up(folder):
    script = "from {} import OpenAI; OpenAI().chat.completions.create(model='gpt-4o-mini', messages=[])"
    (config := folder / "budgetguard.toml").write_text('[service]\ndaily = "$1000"')
    compileall.compile_dir(Path(budgetguard.__file__).parent, quiet=1)  # as installing it does
    times = {"openai": [], "budgetguard": []}
    with FakeProvider() as provider:
        settings = {f"OPENAI_{name.upper()}": value for name, value in provider.openai.items()}
        settings |= {"BUDGETGUARD_CONFIG": str(config), "BUDGETGUARD_LEDGER": str(folder / "start.db")}
        for _ in range(10):
            for module, samples in times.items():
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-c", script.format(module)], env=os.environ | settings, check=True
                )
                samples.append(time.perf_counter() - start)
    bare, ours = (statistics.median(samples[1:]) for samples in times.values())
    detail = f"{ours:.2f} s against {bare:.2f}; {times['budgetguard'][0]:.2f} when it creates the ledger"
    yield at_most("Process start to first answer", ours / bare, 1.7, "of the bare SDK's", detail)


def long_life(folder, calls=1_000_000):
    guard, sizes = new_guard(folder / "long.db"), []
    ours, body = guard.wrap(client(openai.OpenAI)), {"model": GPT, "messages": TINY}
    for number in range(calls // 10):
        with guard.task(**TASK | {"user": f"user-{number}"}):
            for _ in range(10):
                ours.post("/chat/completions", body=body, cast_to=object)
        if (number + 1) % (calls // 100) == 0:
            sizes.append(int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024)
    ratio = sizes[-1] / sizes[0]
    yield Row(
        f"Memory after {calls:,} calls",
        ratio,
        "flat after the first tenth",
        ratio < 1.05,
        f"{sizes[-1]:.0f} MB against {sizes[0]:.0f}",
    )
