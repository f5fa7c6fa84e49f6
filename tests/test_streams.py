"""However a stream is cut up or left, its usage is exact or its hold is kept."""

import asyncio
import gc
import gzip
import itertools
import tracemalloc

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from budgetguard.endpoints.chat import ChatReader
from budgetguard.endpoints.messages import MessagesReader
from budgetguard.endpoints.responses import ResponsesReader
from budgetguard.endpoints.streams import EventScanner
from budgetguard.testing import Reply, shapes
from tests.support import D, chat, eventually, message, needs_tiktoken, outcome, records, states, used

ANSWER = shapes.Answer("1", "fake-model", 12, 40, 'é "usage": {} [DONE] \n\n message_stop', False, 3)
SSE = {"content-type": "text/event-stream"}
DONE = b"data: [DONE]\n\n"


def events_of(api):
    events = {
        "chat": shapes.chat_events,
        "responses": shapes.response_events,
        "messages": shapes.message_events,
    }
    return [*map(shapes.server_sent, events[api](ANSWER)), *[DONE] * (api == "chat")]


def scan(api, pieces):
    reader = {"chat": ChatReader, "responses": ResponsesReader, "messages": MessagesReader}[api]()
    reader.hides_usage = True
    scanner = EventScanner(reader)
    shown = b"".join(piece if scanner.is_plain(piece) else scanner.feed(piece) for piece in pieces)
    scanner.end()
    usage = reader.usage()
    return shown + scanner.flush(), usage and {unit: n for unit, n in usage.parts[0].counts.items() if n}


every_api = pytest.mark.parametrize("api", ["chat", "responses", "messages"])
every_line_end = pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])


@every_api
@every_line_end
@given(data=st.data())
def test_any_chunking_gives_the_same_usage_and_bytes(api, line_end, data):
    events = [event.replace(b"\n", line_end) for event in events_of(api)]
    whole = b"".join(events)
    near_ends = [end + shift for end in itertools.accumulate(map(len, events)) for shift in range(-4, 1)]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)) | st.sampled_from(near_ends), max_size=30)))
    shown, usage = scan(api, [whole[start:end] for start, end in itertools.pairwise([0, *cuts, len(whole)])])
    assert usage == {"input": 12, "output": 40}
    assert shown == b"".join(event for event in events if b'"choices":[]' not in event)


@every_api
@every_line_end
def test_a_stream_cut_at_any_byte_gives_the_same_usage_or_none(api, line_end):
    whole = b"".join(events_of(api)).replace(b"\n", line_end)
    for length in range(len(whole)):
        shown, usage = scan(api, [whole[: length // 2], whole[length // 2 : length]])
        assert usage in (None, {"input": 12, "output": 40})
        assert shown == whole[:length] or (usage and api == "chat")
    assert scan(api, [bytes([byte]) for byte in whole])[1] == {"input": 12, "output": 40}


def test_a_long_stream_takes_constant_memory():
    first, delta, *rest = events_of("chat")
    scanner, half = EventScanner(ChatReader()), len(delta) // 2
    tracemalloc.start()
    scanner.feed(first)
    for _ in range(20_000):
        scanner.feed(delta[:half])
        scanner.feed(delta[half:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    scanner.feed(b"".join(rest))
    assert peak < 50_000
    assert scanner.reader.usage()


def test_running_totals_are_overlaid_not_added(guard, claude, provider):
    start, *middle, _, stop = shapes.message_events(ANSWER)
    deltas = [
        {
            "type": "message_delta",
            "delta": {"stop_reason": reason},
            "usage": {"output_tokens": n, "input_tokens": None},
        }
        for n, reason in ((2, None), (10, None), (40, "end_turn"))
    ]
    provider.script(
        Reply(content=list(map(shapes.server_sent, [start, *middle, *deltas, stop])), headers=SSE)
    )
    list(message(claude(guard), stream=True))
    assert guard.balance().spent == D("0.000412")


def test_usage_on_every_chunk_is_not_final_until_the_end(guard, gpt, provider):
    *chunks, last = shapes.chat_events(ANSWER)
    pieces = [shapes.server_sent(chunk | {"usage": last["usage"]}) for chunk in chunks]
    provider.script(Reply(content=pieces[:-1], headers=SSE), Reply(content=[*pieces, DONE], headers=SSE))
    assert [len(list(chat(gpt(guard), stream=True))) for _ in range(2)] == [4, 5]
    assert states(guard) == ["unknown", "settled"]


def test_the_usage_chunk_shows_only_to_those_who_asked(guard, gpt):
    assert all(chunk.choices[0] for chunk in chat(gpt(guard), stream=True))
    assert (
        list(chat(gpt(guard), stream=True, stream_options={"include_usage": True}))[
            -1
        ].usage.completion_tokens
        == 100
    )
    assert states(guard) == ["settled"] * 2


def test_a_strict_server_gets_no_stream_options_and_the_hold_is_kept(make_guard, gpt, provider):
    guard = make_guard(stream_usage=False)
    list(chat(gpt(guard), stream=True))
    assert "stream_options" not in provider.requests[0].body
    assert states(guard) == ["unknown"]


def test_compressed_replies_are_read(guard, claude, provider):
    packed = gzip.compress(b"".join(events_of("messages")))
    provider.script(Reply(content=[packed[:50], packed[50:]], headers={**SSE, "content-encoding": "gzip"}))
    assert list(message(claude(guard), stream=True))[-1].type == "message_stop"
    assert guard.balance().spent == D("0.000412")


@pytest.mark.parametrize("fault", ["cut", "malformed", "no_usage"])
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_broken_stream_ends_as_it_would_bare_and_is_unknown(guard, provider, sdk, fault):
    provider.reply = Reply(fault=fault)
    bare = openai.OpenAI(**provider.openai) if sdk == "openai" else anthropic.Anthropic(**provider.anthropic)
    call = chat if sdk == "openai" else message
    endings = [outcome(list, call(client, stream=True)) for client in (bare, guard.wrap(bare))]
    assert type(endings[0]) is type(endings[1])
    assert states(guard) == ["unknown"]


@pytest.mark.parametrize("how", ["close", "break", "never read"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_stream_that_is_left_closes_and_keeps_its_hold(guard, gpt, claude, provider, sdk, is_async, how):
    provider.reply = Reply(text="x" * 5000, chunks=5000, chunk_delay=0.01)
    kinds = {
        "openai": (openai.OpenAI, openai.AsyncOpenAI),
        "anthropic": (anthropic.Anthropic, anthropic.AsyncAnthropic),
    }
    make, call = (gpt, chat) if sdk == "openai" else (claude, message)

    async def leave(client):
        stream = await call(client, stream=True) if is_async else call(client, stream=True)
        if how != "never read":
            await anext(stream) if is_async else next(stream)
        if how == "close":
            await stream.close() if is_async else stream.close()

    async def run():
        await leave(client := make(guard, kinds[sdk][is_async]))
        await asyncio.to_thread(eventually, lambda: (gc.collect(), not provider._server.connections)[1])
        await asyncio.to_thread(eventually, lambda: states(guard) == ["unknown"])
        return client

    asyncio.run(run())
    assert guard.balance().unknown >= provider.bill > 0


def test_a_reader_that_is_cancelled_keeps_the_hold(guard, gpt, provider):
    provider.reply = Reply(fault="stall")

    async def read():
        stream = await chat(gpt(guard, openai.AsyncOpenAI), stream=True)
        async with asyncio.timeout(0.2):
            [chunk async for chunk in stream]

    assert isinstance(outcome(read), TimeoutError)
    assert states(guard) == ["unknown"]


def test_stopped_streams_are_as_tight_as_the_evidence_and_correctable(
    both_databases, guard, claude, provider
):
    client, prompt = claude(guard), [{"role": "user", "content": "word " * 4000}]
    provider.reply = Reply(input_tokens=4010)
    for _ in range(100):
        with message(client, messages=prompt, stream=True) as stream:
            next(stream)
    assert used(guard.balance()) == (0, 0, 100 * (D("0.00401") + D("0.005")))
    guard.admin.settle(
        *(item.id for item in guard.queue()), amount=provider.bill / 100, by="ops", reason="invoice"
    )
    assert used(guard.balance()) == (provider.bill, 0, 0)


@needs_tiktoken
def test_a_lost_calls_hold_shrinks_to_its_counted_input(guard, gpt, provider):
    provider.reply = Reply(fault="drop")
    outcome(
        lambda: chat(
            gpt(guard), model="gpt-4o", messages=[{"role": "user", "content": "word " * 9000}], max_tokens=50
        )
    )
    [record] = records(guard)
    assert 9000 * 4250 < record.amount < record.hold / 4


@pytest.mark.parametrize("how", ["close", "forget", "async close", "async cancel"])
def test_draining_settles_a_stopped_stream_exactly(make_guard, gpt, provider, how):
    guard, provider.reply = make_guard(abandoned_streams="drain"), Reply(chunks=20, chunk_delay=0.02)

    async def stop():
        if how.startswith("async"):
            async with await chat(gpt(guard, openai.AsyncOpenAI), stream=True) as stream:
                await anext(stream)
                if how == "async cancel":
                    reading = asyncio.ensure_future(anext(stream))
                    await asyncio.sleep(0.001)
                    reading.cancel()
                    await asyncio.wait([reading])
        else:
            next(stream := chat(gpt(guard), stream=True))
            stream.close() if how == "close" else None
        del stream
        gc.collect()
        await asyncio.to_thread(eventually, lambda: states(guard) != ["submitted"])

    asyncio.run(stop())
    assert used(guard.balance()) == (provider.bill, 0, 0)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_caller_who_stops_at_the_finish_reason_is_settled_exactly(guard, gpt, provider, is_async):
    provider.reply = Reply(chunk_delay=0.02)

    async def read():
        async with await chat(gpt(guard, openai.AsyncOpenAI), stream=True) as stream:
            await anext(chunk async for chunk in stream if chunk.choices[0].finish_reason)

    if is_async:
        asyncio.run(read())
    else:
        with chat(gpt(guard), stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].finish_reason)
    assert used(guard.balance()) == (provider.bill, 0, 0)
