"""What the benchmarks share: canned providers in this process, guards, and interleaved timing."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass

import anthropic
import httpx2
import openai

from budgetguard import Guard
from budgetguard.testing import shapes

GPT, CLAUDE = "gpt-4o-mini", "claude-haiku-4-5"
PLENTY = {"daily": "$1,000,000"}
CONFIG = {"service": PLENTY, "tenants": {"*": PLENTY}, "users": {"*": PLENTY}, "tiktoken": False}
TASK = {"tenant": "acme", "user": "u1", "cap": "$1,000,000"}
TINY = [{"role": "user", "content": "Say hello."}]


@dataclass
class Row:
    work: str
    ratio: float
    target: str
    met: bool
    detail: str
    share_of_limit: float | None = None


def at_most(work, ratio, limit, of, detail):
    return Row(work, ratio, f"at most {limit:.2f} {of}", ratio <= limit, detail, ratio / limit)


def at_least(work, ratio, limit, of, detail):
    return Row(work, ratio, f"at least {limit:g} {of}", ratio >= limit, detail, limit / ratio)


def client(kind, chunks=0):
    """A real SDK client whose transport answers at once, so that only the callers' own time is measured."""
    model = CLAUDE if "Anthropic" in kind.__name__ else GPT
    answer = shapes.Answer("1", model, 12, 20, "word " * (chunks or 5), False, chunks or 1)
    plain = {"completions": shapes.chat, "responses": shapes.response, "messages": shapes.message}
    bodies = {route: json.dumps(shape(answer)).encode() for route, shape in plain.items()}
    events = shapes.message_events if model == CLAUDE else shapes.chat_events
    pieces = [*map(shapes.server_sent, events(answer)), *[b"data: [DONE]\n\n"] * (model == GPT)]

    async def one_by_one():
        for piece in pieces:
            yield piece

    def respond(request):
        if chunks:
            content = one_by_one() if is_async else iter(pieces)
            return httpx2.Response(200, content=content, headers={"content-type": "text/event-stream"})
        body = bodies[request.url.path.rpartition("/")[2]]
        return httpx2.Response(200, content=body, headers={"content-type": "application/json"})

    is_async = issubclass(kind, openai.AsyncOpenAI | anthropic.AsyncAnthropic)
    http = (httpx2.AsyncClient if is_async else httpx2.Client)(transport=httpx2.MockTransport(respond))
    return kind(api_key="key", base_url="http://127.0.0.1/", http_client=http)


def new_guard(ledger):
    return Guard(CONFIG, ledger=ledger)


async def interleave(calls, rounds, size, clock=time.perf_counter):
    """Seconds per call of each: the median over rounds of the mean of `size` calls, in shuffled order.

    The mean within a round keeps the costs that only some calls pay, such as a checkpoint.
    """
    order, samples = list(calls), {name: [] for name in calls}
    shuffle = random.Random(1).shuffle
    for _ in range(rounds + 1):
        shuffle(order)
        for name in order:
            call, start = calls[name], clock()
            for _ in range(size):
                if asyncio.iscoroutine(result := call()):
                    await result
            samples[name].append((clock() - start) / size)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
