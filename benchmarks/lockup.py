"""Leakage and lock-up on a generated day of agent traffic. docs/replay.md states the model.

python benchmarks/lockup.py [--seeds 5] [--keep FOLDER]
"""

import argparse
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from math import log
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from budgetguard.clients import failures
from budgetguard.config import Config, load_config
from budgetguard.endpoints import classify
from budgetguard.endpoints.base import Site
from budgetguard.endpoints.counting import with_margin
from budgetguard.endpoints.prompted import Prompted
from budgetguard.money import NANO, Money
from budgetguard.pricing import Part, Prices, Usage, Vendor
from budgetguard.reports.replay import Replay, read_proposals, replay
from budgetguard.reports.replay.labelled import Line

MIDNIGHT = 1_772_409_600  # 2026-03-02, UTC
OUTAGE = MIDNIGHT + 14 * 3600, MIDNIGHT + 14 * 3600 + 600  # at the day's peak
TENANTS = 40
BYTES_PER_TOKEN = 4
CLIENT_TIMEOUT = 120
PAUSES = (0.5, 1, 60, 0.5, 1, 60, 0.5, 1, 0)  # the SDK's two retries, inside the agent's three tries
CAPS = {"tenants": {"*": {"daily": "$10"}}, "tasks": {"cap": "$2"}}
TOOL = {"name": "search", "description": "Search the documents."}
MODELS = (
    ("openai", "chat/completions", {"model": "gpt-5", "tools": [{"type": "function", "function": TOOL}]}),
    (
        "openai",
        "chat/completions",
        {"model": "gpt-5-mini", "tools": [{"type": "function", "function": TOOL}]},
    ),
    ("anthropic", "messages", {"model": "claude-sonnet-4-5", "max_tokens": 8192, "tools": [TOOL]}),
)
OWN_ERROR = b'{"error": {"type": "overloaded_error", "message": "Overloaded"}}'


class Scenario(NamedTuple):
    name: str
    timeouts: float
    outage: int | str | None  # how it shows: an HTTP status, or "timeout"
    settings: dict[str, Any] = {}
    receipt_seconds: float | None = None  # when an unknown is resolved, if ever


TIGHT = {"service_tier": "default", "default_output_tokens": 4096, "max_output_tokens": 4096}
FREE_502 = {"providers": {vendor: {"free_statuses": [502]} for vendor in ("openai", "anthropic")}}
SCENARIOS = (
    Scenario("No faults", 0, None),
    Scenario("2% timeouts, outage as the provider's 503", 0.02, 503),
    Scenario("2% timeouts, outage as a gateway's 502", 0.02, 502),
    Scenario("2% timeouts, outage as timeouts", 0.02, "timeout"),
    Scenario("503, with `service_tier`", 0.02, 503, {"service_tier": "default"}),
    Scenario("503, with `service_tier` and 4,096 output tokens", 0.02, 503, TIGHT),
    Scenario("502, with those and `free_statuses`", 0.02, 502, TIGHT | FREE_502),
    Scenario("503, unknowns resolved within 15 minutes", 0.02, 503, receipt_seconds=900),
    Scenario("502, unknowns resolved within 15 minutes", 0.02, 502, receipt_seconds=900),
)


class Traffic:
    def __init__(self, scenario: Scenario, config: Config, seed: int) -> None:
        self.scenario, self.config, self.prices, self.seed = scenario, config, Prices(config), seed

    def lines(self) -> Iterator[Line]:
        day = random.Random(self.seed)
        for tenant in range(TENANTS):
            for number in range(round(day.lognormvariate(log(20), 1))):
                at, model = MIDNIGHT + day.triangular(6, 22, 14) * 3600, day.choice(MODELS)
                task = f"t{tenant}-{number}"
                for agent in range(4 if day.random() < 0.15 else 1):
                    for line in self._agent(f"{task}-{agent}", at + agent, model):
                        yield msgspec.structs.replace(line, tenant=f"t{tenant}", task=task)

    def _agent(self, name: str, at: float, model: Any) -> Iterator[Line]:
        # Faults draw from a source of their own, so every scenario has the same work to do.
        work, luck = random.Random(f"{self.seed} {name}"), random.Random(f"{self.seed} {name} faults")
        prompt, cached = round(work.uniform(2000, 6000)), 0
        for step in range(min(round(work.lognormvariate(log(8), 0.7)) or 1, 40)):
            output = min(round(work.lognormvariate(log(300), 1)) or 1, 8000)
            answered, previous = self._call(model, prompt, cached, output), None
            for attempt, pause in enumerate(PAUSES):
                line = self._outcome(answered, model[0], at, luck)
                line = msgspec.structs.replace(line, at=at, id=f"{name}-{step}-{attempt}", retry_of=previous)
                if line.outcome == "unknown":
                    line.receipt_seconds = self.scenario.receipt_seconds
                yield line
                at, previous = at + (line.seconds or 0), line.id
                if line.outcome is None:
                    break
                at += pause
            else:
                return
            at += work.expovariate(1 / 3)
            prompt, cached = prompt + output + min(round(work.lognormvariate(log(600), 1)), 10_000), prompt

    def _call(self, model: Any, prompt: int, cached: int, output: int) -> Line:
        """An answered call, bounded and priced by the code that guards real ones."""
        vendor, route, request = model
        body = {**request, "messages": [{"role": "user", "content": "x" * (prompt * BYTES_PER_TOKEN)}]}
        kind = classify("POST", route).endpoint
        assert kind and issubclass(kind, Prompted)
        endpoint = kind(
            Site(self.config, self.prices, Vendor(vendor), route), body, msgspec.json.encode(body)
        )
        endpoint.prepare(None)
        quick, counts_first = endpoint.ask(endpoint.passes(), may_lower=False), endpoint.needs_counting
        endpoint.counted = with_margin(prompt) + endpoint.inputs.allowance
        counted = endpoint.ask(endpoint.passes(), may_lower=False)
        asked = counted if counts_first else quick

        def cost(tokens: int) -> int:
            fresh = "cache_write" if vendor == "anthropic" else "input"
            usage = Usage([Part({fresh: prompt - cached, "cache_read": cached, "output": tokens})])
            return self.prices.cost(Vendor(vendor), request["model"], usage, 0).nanos

        return Line(
            at=0,
            seconds=1 + output / 80,
            model=request["model"],
            hold=str(Money(asked.amount(0))),
            counted_hold=str(Money(counted.amount(0))),
            output_price=str(Money(asked.unit_price * 10**6 // NANO)),
            max_output_tokens=request.get("max_tokens"),
            output_tokens=output,
            cost=str(Money(cost(output))),
            output_cost=str(Money(cost(output) - cost(0))),
        )

    def _outcome(self, answered: Line, vendor: str, at: float, luck: random.Random) -> Line:
        replace, outage = msgspec.structs.replace, self.scenario.outage
        if outage and OUTAGE[0] <= at < OUTAGE[1]:
            unbilled = replace(answered, cost=0, output_cost=0, output_tokens=0)
            if isinstance(outage, str):
                return replace(unbilled, seconds=CLIENT_TIMEOUT, outcome="unknown")
            reply = OWN_ERROR if outage == 503 else b"Bad Gateway"
            is_free = failures.is_unbilled(self.config, vendor, outage, reply)
            return replace(unbilled, seconds=1, outcome="released" if is_free else "unknown")
        if luck.random() < self.scenario.timeouts:  # billed in full
            return replace(answered, seconds=CLIENT_TIMEOUT, outcome="unknown")
        return answered


def measure(scenario: Scenario, seed: int, path: Path) -> Replay:
    config = load_config(CAPS | scenario.settings)
    path.write_bytes(msgspec.json.Encoder().encode_lines(Traffic(scenario, config, seed).lines()))
    return replay(read_proposals(path, config), config)


def print_row(name: str, days: list[Replay]) -> None:
    ours, naive = [day.budgetguard for day in days], [day.check_then_spend for day in days]
    affordable = sum(day.affordable for day in days)
    lock_ups = [result.lock_up for result in ours]
    leaked = [sum(result.leakage.get("USD", 0) for result in results) for results in (ours, naive)]
    locked = [sum(result.affordable_refused for result in results) / affordable for results in (ours, naive)]
    cut = sum(result.affordable_cut for result in ours) / affordable
    print(
        f"| {name} | ${leaked[0]:.2f} | {locked[0]:.2%} ({min(lock_ups):.2%} to {max(lock_ups):.2%})"
        f" | {cut:.2%} | ${leaked[1]:.2f} | {locked[1]:.2%} |",
        flush=True,
    )


def print_traffic(name: str, days: list[Replay]) -> None:
    bound = sum(leak.period == "daily" for day in days for leak in day.check_then_spend.leaks)
    causes = sum((Counter(day.budgetguard.locked_by) for day in days), Counter[str]())
    print(
        f"{name}: {sum(day.requests for day in days):,} requests,"
        f" {sum(day.affordable for day in days):,} affordable;"
        f" {bound} of {TENANTS * len(days)} tenant-days reach the cap;"
        f" ${sum(day.budgetguard.liability['USD'] for day in days):,.2f} billed,"
        f" ${sum(day.unknown.get('USD', 0) for day in days):,.2f} kept as unknown;"
        f" locked up by {dict(causes)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Leakage and lock-up on generated agent traffic.")
    parser.add_argument("--seeds", type=int, default=5, help="how many days to generate")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the proposals")
    options, measured = parser.parse_args(), {}
    print("| Traffic | Leakage | Lock-up (range over days) | Cut | Naive leakage | Naive lock-up |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for number, scenario in enumerate(SCENARIOS, 1):
            measured[scenario.name] = [
                measure(scenario, seed, folder / f"row{number}-seed{seed}.jsonl")
                for seed in range(1, options.seeds + 1)
            ]
            print_row(scenario.name, measured[scenario.name])
    print()
    for name, days in measured.items():
        print_traffic(name, days)


if __name__ == "__main__":
    main()
