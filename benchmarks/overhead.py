"""The time that a guard adds to a call, beside floe-guard on its SQLite store."""

import asyncio
import contextvars
import functools
import time

import anthropic
import openai
from floe_guard import BudgetGuard, SqliteStore
from floe_guard.integrations.openai import guarded_completion

from benchmarks.rig import CLAUDE, GPT, TASK, TINY, Row, at_most, client, interleave, new_guard

SENTENCE = "The quarterly review covered travel, tooling and hiring, in that order. "
PROMPTS = {
    "tiny prompt": TINY,
    "100 KB prompt": [{"role": "user", "content": SENTENCE * 1400}],
    "200 messages": [{"role": ("user", "assistant")[n % 2], "content": SENTENCE * 3} for n in range(200)],
}
APIS = {
    "chat": lambda c, messages=TINY, **more: c.chat.completions.create(model=GPT, messages=messages, **more),
    "responses": lambda c: c.responses.create(model=GPT, input="Say hello."),
    "messages": lambda c, **more: c.messages.create(model=CLAUDE, messages=TINY, max_tokens=500, **more),
}
OTHERS = {
    "responses": ("responses", openai.OpenAI),
    "Anthropic messages": ("messages", anthropic.Anthropic),
    "async chat": ("chat", openai.AsyncOpenAI),
    "async responses": ("responses", openai.AsyncOpenAI),
    "async Anthropic messages": ("messages", anthropic.AsyncAnthropic),
}


def added_time(folder, rounds=11):
    guard, bare = new_guard(folder / "calls.db"), client(openai.OpenAI)
    ours = guard.wrap(bare)
    floe = BudgetGuard(1e6, window="utc-day", store=SqliteStore(str(folder / "floe.db")))

    def web_request():
        with guard.task(**TASK):
            APIS["chat"](ours)

    calls = {("web request", "ours"): lambda: contextvars.Context().run(web_request)}
    for name, messages in PROMPTS.items():
        calls[name, "bare"] = functools.partial(APIS["chat"], bare, messages)
        calls[name, "ours"] = functools.partial(APIS["chat"], ours, messages)
        calls[name, "floe"] = functools.partial(guarded_completion, floe, bare, model=GPT, messages=messages)
    for name, (api, kind) in OTHERS.items():
        calls[name, "bare"] = functools.partial(APIS[api], client(kind))
        calls[name, "ours"] = functools.partial(APIS[api], guard.wrap(client(kind)))
    with guard.task(**TASK):
        seconds = asyncio.run(interleave(calls, rounds, 160))
    seconds["web request", "bare"], seconds["web request", "floe"] = (
        seconds["tiny prompt", who] for who in ("bare", "floe")
    )

    def added(name, who="ours"):
        return (seconds[name, who] - seconds[name, "bare"]) * 1e6

    for name, limit in (
        ("tiny prompt", 1 / 4),
        ("100 KB prompt", 1 / 3),
        ("200 messages", 1 / 3),
        ("web request", 1 / 2),
    ):
        detail = f"{added(name):.0f} µs against {added(name, 'floe'):.0f}"
        yield at_most(
            f"Added time: {name}", added(name) / added(name, "floe"), limit, "of floe-guard's", detail
        )
    for name in OTHERS:
        yield at_most(
            f"Added time: {name}",
            added(name) / added("tiny prompt"),
            1.5,
            "of sync chat",
            f"{added(name):.0f} µs",
        )


def streams(folder):
    guard, calls = new_guard(folder / "streams.db"), {}

    async def read(api, streaming):
        stream = APIS[api](streaming, stream=True)
        if not asyncio.iscoroutine(stream):
            return sum(1 for _ in stream)
        return len([None async for _ in await stream])

    kinds = {
        "chat": ("chat", openai.OpenAI),
        **{name: OTHERS[name] for name in ("Anthropic messages", "async chat")},
    }
    for name, (api, kind) in kinds.items():
        calls[name, "bare"] = functools.partial(read, api, client(kind, 2000))
        calls[name, "ours"] = functools.partial(read, api, guard.wrap(client(kind, 2000)))
    with guard.task(**TASK):
        seconds = asyncio.run(interleave(calls, 15, 1, time.process_time))
    for name in kinds:
        ours, bare = seconds[name, "ours"], seconds[name, "bare"]
        detail = f"{ours * 1e3:.0f} ms against {bare * 1e3:.0f}"
        yield at_most(f"CPU of a 2,000-chunk stream: {name}", ours / bare, 1.1, "of the bare SDK's", detail)


def large_inputs(folder):
    """Time for each byte or chunk, at a large size over a tenth of it."""
    guard = new_guard(folder / "large.db")
    ours = guard.wrap(client(openai.OpenAI))
    prompts = {size: [{"role": "user", "content": SENTENCE * 14}] * (size * 1000) for size in (3, 30)}
    streaming = {count: guard.wrap(client(openai.OpenAI, count)) for count in (100_000, 1_000_000)}

    def relay(count):
        with streaming[count].chat.completions.with_streaming_response.create(
            model=GPT, messages=TINY, stream=True
        ) as reply:
            return sum(map(len, reply.iter_bytes()))

    def post(size):
        return ours.post(
            "/chat/completions",
            body={"model": GPT, "messages": prompts[size], "max_tokens": 9},
            cast_to=object,
        )

    for work, call, small, large in (
        ("30 MB request", post, 3, 30),
        ("Million-chunk stream", relay, 100_000, 1_000_000),
    ):
        with guard.task(**TASK):
            seconds = asyncio.run(interleave({n: functools.partial(call, n) for n in (small, large)}, 3, 1))
        ratio = seconds[large] / seconds[small] / 10
        yield Row(
            f"{work}, time per unit",
            ratio,
            "in proportion to a tenth of it",
            ratio < 2,
            f"{seconds[large]:.2f} s",
        )
