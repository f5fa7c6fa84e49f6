"""The same concurrent, retrying calls through both SDKs, with and without the guard."""

import contextlib
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import anthropic
import openai

from budgetguard.errors import Refused
from budgetguard.guard import Guard
from budgetguard.testing import FakeProvider, Received, Reply

CAP = Decimal("1.00")
WORKERS, CALLS, FAULT_EVERY = 16, 12, 6

_TOKENS = 2000
_REQUEST: dict[str, Any] = {
    "model": "fake-model",
    "max_tokens": _TOKENS,
    "messages": [{"role": "user", "content": "Keep working on the report."}],
}
_ANSWER = Reply(output_tokens=_TOKENS - 100, delay=0.02)
_BILLED_FAILURE = Reply(output_tokens=_TOKENS - 100, status=502, headers={"retry-after-ms": "10"})


@dataclass(frozen=True)
class Run:
    sdk: str
    guarded: bool
    cap: Decimal
    bill: Decimal
    """By the provider's own count, which knows nothing of the ledger."""
    answers: int
    retries: int
    refused: int
    refusal: str | None


def run_all(guard: Guard) -> list[Run]:
    return [_run(sdk, chosen) for sdk in ("openai", "anthropic") for chosen in (None, guard)]


def _run(sdk: str, guard: Guard | None) -> Run:
    with contextlib.ExitStack() as stack:
        provider, calls = stack.enter_context(FakeProvider(_ANSWER)), itertools.count(1)
        provider.on_request = lambda got: (
            None if _is_retry(got) or next(calls) % FAULT_EVERY else _BILLED_FAILURE
        )
        client = stack.enter_context(_client(sdk, provider))
        if guard:
            client = guard.wrap(client)
            stack.enter_context(guard.task(f"{sdk} swarm", id=f"swarm-{sdk}", cap=CAP, tenant="demo"))
        create = client.chat.completions.create if sdk == "openai" else client.messages.create
        with ThreadPoolExecutor(WORKERS) as pool:
            outcomes = list(pool.map(_call, [create] * (WORKERS * CALLS)))
        refusals = [outcome for outcome in outcomes if outcome]
        return Run(
            *(sdk, guard is not None, CAP, provider.bill),
            answers=len(outcomes) - len(refusals),
            retries=sum(map(_is_retry, provider.requests)),
            refused=len(refusals),
            refusal=str(refusals[-1]) if refusals else None,
        )


def _is_retry(request: Received) -> bool:
    return request.headers["x-stainless-retry-count"] != "0"


def _client(sdk: str, provider: FakeProvider) -> Any:
    """It ignores the environment's proxy, which could not reach this machine's loopback."""
    if sdk == "openai":
        return openai.OpenAI(**provider.openai, http_client=openai.DefaultHttpxClient(trust_env=False))
    return anthropic.Anthropic(
        **provider.anthropic, http_client=anthropic.DefaultHttpxClient(trust_env=False)
    )


def _call(create: Callable[..., object]) -> Refused | None:
    try:
        create(**_REQUEST)
    except Refused as refusal:
        return refusal
    return None
