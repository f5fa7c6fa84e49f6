"""Seeded faults: killed workers, timeouts, cut streams, errors, cancellation, a restarted database.

    python -m tests.fault_run --calls 100000 --postgres

The seed fixes the faults and the choices of each worker; the operating system still decides the interleaving.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import random
import tempfile
import time
from collections import Counter
from decimal import Decimal

import anthropic
import openai

from budgetguard import Guard, Refused
from budgetguard.testing import FakeProvider, Reply
from tests.postgres import Postgres
from tests.support import HI, Clock, processes, records, used

WORKERS, CALLS_EACH = 2, 12
FAULTS = {
    "none": (88, Reply(output_tokens=300)),
    "400": (1, Reply(status=400)),
    "500": (2, Reply(status=500, headers={"retry-after-ms": "1"})),
    "502": (2, Reply(status=502, headers={"retry-after-ms": "1"})),
    "timeout": (0.5, Reply(delay=1.2)),
    "drop": (0.5, Reply(fault="drop")),
    "cut": (2, Reply(fault="cut")),
    "no usage": (1, Reply(fault="no_usage")),
    "endless": (1, Reply(output_tokens=10**9)),
}


def work(config, ledger, url, seed):
    logging.disable(logging.WARNING)
    guard, options = Guard(config, ledger=ledger), {"api_key": "key", "timeout": 1, "max_retries": 1}
    gpt = guard.wrap(openai.AsyncOpenAI(base_url=f"{url}/v1", **options))
    claude = guard.wrap(anthropic.AsyncAnthropic(base_url=url, **options))

    async def call(rng, tenant):
        stream, limit = rng.random() < 0.4, rng.choice([400, 2000])
        request = {"model": "fake-model", "stream": stream, "extra_headers": {"x-tenant": tenant}}
        reply = await rng.choice(
            [
                lambda: gpt.chat.completions.create(**request, messages=HI, max_tokens=limit),
                lambda: gpt.responses.create(**request, input="hi", max_output_tokens=limit),
                lambda: claude.messages.create(**request, messages=HI, max_tokens=limit),
            ]
        )()
        if stream:
            async with reply:
                async for _ in reply:
                    if rng.random() < 0.005:
                        raise LookupError("the app's own bug")

    async def keep_calling(rng):
        while True:
            tenant = rng.choice(list(config["tenants"]))
            with contextlib.suppress(
                openai.OpenAIError, anthropic.AnthropicError, Refused, LookupError, TimeoutError
            ):
                async with (
                    guard.task(tenant=tenant),
                    asyncio.timeout(rng.uniform(0, 0.05) if rng.random() < 0.03 else None),
                ):
                    await call(rng, tenant)

    async def swarm():
        await asyncio.gather(*(keep_calling(random.Random(seed * 100 + n)) for n in range(CALLS_EACH)))

    asyncio.run(swarm())


def run(ledger, calls, seed, restart_database=None):
    """Returns the facts of the run, after checking them."""
    caps = {
        f"t{n}": Decimal(calls) * Decimal(share)
        for n, share in enumerate(["0.0001", "0.0003", "0.0006", "1", "1"])
    }
    bills, faults, rng, events = Counter(), Counter(), random.Random(seed), Counter()
    with FakeProvider() as provider:
        config = {
            "tenants": {t: {"total": cap} for t, cap in caps.items()},
            "prices": provider.prices,
            "tiktoken": False,
            "wait_seconds": 0.1,  # or every caller soon waits on a dead worker's holds
            "timeout_margin_seconds": 2,
        }

        def choose(request):
            [name] = rng.choices(list(FAULTS), [weight for weight, _ in FAULTS.values()])
            faults[name] += 1
            return FAULTS[name][1]

        def start_worker():
            events["workers"] += 1
            worker = processes.Process(
                target=work, args=(config, ledger, provider.url, seed * 1000 + events["workers"])
            )
            worker.start()
            return worker

        provider.on_request = choose
        workers, chaos = [start_worker() for _ in range(WORKERS)], random.Random(seed)
        try:
            for count in sorted(chaos.randrange(calls) for _ in range(max(calls // 2000, 4))):
                wait_for(provider, count, workers)
                if restart_database and (not events["restarts"] or chaos.random() < 0.15):
                    restart_database()
                    events["restarts"] += 1
                else:
                    os.kill((victim := workers.pop(0)).pid, 9)
                    victim.join()
                    workers.append(start_worker())
            wait_for(provider, calls, workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        time.sleep(0.5)  # for the provider to bill what was on its way
    for request in provider.requests:
        bills[request.headers["x-tenant"]] += request.cost
    assert sum(bills.values()) == provider.bill

    guard = Guard(config, ledger=ledger)
    Clock(guard).now += 3600  # so the calls of dead workers fall due
    logging.disable(logging.WARNING)
    for tenant, cap in caps.items():
        spent, held, unknown = used(guard.balance(tenant=tenant))
        assert spent <= bills[tenant] <= spent + unknown <= cap and held == 0, (
            tenant,
            bills[tenant],
            spent,
            held,
            unknown,
        )
    logging.disable(logging.NOTSET)
    states = Counter(record.state for record in records(guard))
    assert guard.audit().ok and len(guard.queue()) == states["unknown"]
    balance, full = guard.balance(), sum(guard.balance(tenant=t).available < Decimal("0.003") for t in caps)
    guard.close()
    return {
        "requests": len(provider.requests),
        "kills": events["workers"],
        "restarts": events["restarts"],
        "bill": provider.bill,
        "spent": balance.spent,
        "unknown": balance.unknown,
        "caps reached": full,
        "operations": dict(states),
        "faults": dict(faults),
    }


def wait_for(provider, count, workers):
    while len(provider.requests) < count:
        assert all(worker.is_alive() for worker in workers), "a worker met an error that no SDK raises"
        time.sleep(0.01)


def run_on_postgres(server, calls, seed):
    return run(server.new_database(), calls, seed, lambda: (server.stop(), server.start()))


if __name__ == "__main__":
    from tests import fault_run  # so that workers can find `work`

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true")
    arguments = parser.parse_args()
    with Postgres() if arguments.postgres else tempfile.TemporaryDirectory() as place:
        if arguments.postgres:
            print(fault_run.run_on_postgres(place, arguments.calls, arguments.seed))
        else:
            print(fault_run.run(f"{place}/ledger.db", arguments.calls, arguments.seed))
