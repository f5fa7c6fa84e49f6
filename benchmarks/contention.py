"""Many callers on one budget: reserve and settle, with no SDK in between."""

import asyncio
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from benchmarks.rig import TASK, at_least, new_guard
from budgetguard.concurrency import ASYNC, BLOCKING, finish
from budgetguard.ledger.admission import Admission
from budgetguard.ledger.asks import Ask
from budgetguard.spending import Hold, new_record
from budgetguard.tasks import current_payer
from tests.postgres import Postgres

WORKERS, SECONDS, ROUNDS = 32, 1.5, 5


async def life_cycle(guard, runtime):
    """What the ledger does for a model call."""
    payer = current_payer(guard.config)
    record = new_record("call", payer, provider="openai", model="gpt-4o-mini")
    admitted = await guard.spending.admit(runtime, Admission(record, Ask(10**16), payer.lineage, 600))
    await Hold(guard.ledger, admitted.record).settle(runtime, 10**6)


async def rate_of(cycle, workers):
    start, done = time.perf_counter(), itertools.count()

    async def work():
        while time.perf_counter() - start < SECONDS:
            await cycle()
            next(done)

    await workers(work)
    return next(done) / (time.perf_counter() - start)


def threads(count):
    async def run(work):
        with ThreadPoolExecutor(count) as pool:
            for future in [pool.submit(lambda: finish(work())) for _ in range(count)]:
                future.result()

    return run


async def tasks(work):
    await asyncio.gather(*(work() for _ in range(WORKERS)))


async def median_rates(contenders):
    rounds = [{name: await rate_of(*terms) for name, terms in contenders.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(rates[name] for rates in rounds) for name in contenders}


def sqlite(folder):
    guard = new_guard(folder / "threads.db")
    with guard.task(**TASK):
        rates = asyncio.run(
            median_rates({n: (lambda: life_cycle(guard, BLOCKING), threads(n)) for n in (1, WORKERS)})
        )
    detail = f"{rates[WORKERS]:,.0f} a second against {rates[1]:,.0f}"
    yield at_least("32 threads on SQLite", rates[WORKERS] / rates[1], 2, "times one thread's rate", detail)


def postgresql(folder):
    from snipz import Budget, Scope

    async def measure(server):
        guard, peer, scope = (
            new_guard(server.new_database()),
            Budget(server.new_database()),
            Scope("tenant", "t"),
        )
        await peer.migrate()
        await peer.set_limit(scope, Decimal(10**8))

        async def snipz():
            async with await peer.reserve(scope, Decimal(1)) as hold:
                await hold.observe(Decimal("0.1"))

        contenders = {
            "snipz": (snipz, tasks),
            "async tasks": (lambda: life_cycle(guard, ASYNC), tasks),
            "threads": (lambda: life_cycle(guard, BLOCKING), threads(WORKERS)),
        }
        async with guard.task(**TASK):
            rates = await median_rates(contenders)
        await peer.close()
        guard.close()
        return rates

    with Postgres() as server:
        rates = asyncio.run(measure(server))
    for name in ("async tasks", "threads"):
        detail = f"{rates[name]:,.0f} a second against {rates['snipz']:,.0f}"
        yield at_least(
            f"32 {name} on one budget in PostgreSQL",
            rates[name] / rates["snipz"],
            5,
            "times snipz's rate",
            detail,
        )
