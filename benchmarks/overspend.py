"""What the provider bills when callers press on a cap, under budgetguard and under each peer."""

import contextlib
import logging
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from importlib.metadata import PackageNotFoundError, version

import openai

from benchmarks import peers
from benchmarks.rig import TINY
from budgetguard.testing import FakeProvider, Reply

# A fresh process for each cell, because some peers patch the SDK, without importing the SDK every time.
FRESH = multiprocessing.get_context("forkserver")
UNCAPPED = {"model": "gpt-4o", "messages": TINY}
SMALL = UNCAPPED | {"max_tokens": 500}
# Four bytes a token, so that a guard with a real tokenizer counts what the fake provider bills.
LARGE = SMALL | {"messages": [{"role": "user", "content": " the" * 25_000}]}
LONGEST_ANSWER = Reply(output_tokens=16_384, delay=0.6)  # gpt-4o's limit; max_tokens cuts it short


@dataclass(frozen=True)
class Scenario:
    name: str
    request: dict
    cap: str = "0.10"
    processes: int = 1
    threads: int = 1
    calls: int = 50  # at most, by each thread: it stops at its first refusal
    times_out: bool = False


SCENARIOS = (
    Scenario("32 threads", SMALL, threads=32),
    Scenario("32 threads, 100 KB prompts ($0.25 cap)", LARGE, cap="0.25", threads=32),
    Scenario("4 processes of 8 threads", SMALL, processes=4, threads=8),
    Scenario("Timeout, then a good retry: share counted", SMALL | {"timeout": 2}, calls=1, times_out=True),
    Scenario("No output cap, long answer", UNCAPPED, calls=1),
)


def spend(adapter, scenario, folder, connection, setting_up, ready):
    """One process's callers. Returns the dollars that the guard counted."""
    os.chdir(folder)
    logging.disable(logging.WARNING)
    peers.confine()
    with setting_up:  # creating a store is not the race being measured
        guarded = adapter(scenario.cap, openai.OpenAI(**connection))

    def caller():
        with contextlib.suppress(guarded.refusal):
            for _ in range(scenario.calls):
                guarded.create(**scenario.request)

    ready.wait(60)
    with ThreadPoolExecutor(scenario.threads) as pool:
        for future in [pool.submit(caller) for _ in range(scenario.threads)]:
            future.result()
    return guarded.counted()


def cell(adapter, scenario, folder, manager):
    if scenario.processes > 1 and adapter in peers.ONE_PROCESS_ONLY:
        return "no"
    with (
        tempfile.TemporaryDirectory(dir=folder) as own,
        FakeProvider(LONGEST_ANSWER) as provider,
        ProcessPoolExecutor(scenario.processes, FRESH) as pool,
    ):
        if scenario.times_out:
            provider.script(Reply(LONGEST_ANSWER.output_tokens, fault="timeout"))
        terms = adapter, scenario, own, provider.openai, manager.Lock(), manager.Barrier(scenario.processes)
        futures = [pool.submit(spend, *terms) for _ in range(scenario.processes)]
        counted = max(future.result() for future in futures)
    if not provider.bill:
        return "refused"
    if scenario.times_out:
        return f"{Decimal(counted) / provider.bill:.0%}"
    return f"{provider.bill / Decimal(scenario.cap) - 1:+.0%}"


def table(folder):
    """Each bill against its cap, so that above zero is overspending."""
    adapters = {}
    for name, adapter in peers.ADAPTERS.items():
        with contextlib.suppress(PackageNotFoundError):  # snipz needs Python 3.13
            adapters[f"{name} {version(name)}"] = adapter
    FRESH.set_forkserver_preload([__name__])
    with FRESH.Manager() as manager:
        rows = [
            (scenario.name, *(cell(adapter, scenario, folder, manager) for adapter in adapters.values()))
            for scenario in SCENARIOS
        ]
    return (f"Bill against a ${Scenario.cap} cap", *adapters), rows
