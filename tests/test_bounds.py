"""Input bounds are never low, and are tightened when that matters."""

import asyncio
import base64
import io
import json
import threading
import unicodedata

import anthropic
import openai
import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from budgetguard import BudgetExceeded, Unbounded
from budgetguard.endpoints import counting
from budgetguard.testing import Reply
from budgetguard.testing.server import Sent
from tests.support import HI, D, chat, message, needs_tiktoken, records

PROSE = "The committee reviewed the quarterly budget, and agreed that travel costs had risen too fast. "
LONG = [{"role": "user", "content": PROSE * 1070}]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def pdf_of(pages):
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(200, 200)
    writer.write(file)
    return {
        "type": "file",
        "file": {"file_data": f"data:application/pdf;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


@needs_tiktoken
@given(st.lists(st.text() | st.just("<|endoftext|>" * 50) | st.just(" " * 9000), min_size=1, max_size=5))
def test_no_text_counts_above_either_bound(guard, texts):
    import tiktoken

    messages = [{"role": "user", "content": text} for text in texts]
    quote = guard.quote(
        "chat/completions", model="gpt-4o", messages=messages, max_tokens=1, service_tier="default"
    )
    tokens = 3 + sum(4 + len(tiktoken.get_encoding("o200k_base").encode_ordinary(text)) for text in texts)
    assert quote.hold >= quote.counted_hold >= (tokens * D("2.5") + 10) / 10**6


def test_text_that_grows_when_normalised_is_covered(guard):
    text = "\ufdfa" * 1000
    quote = guard.quote("messages", model="claude-haiku-4-5", messages=[{"role": "user", "content": text}])
    assert quote.input_tokens >= len(unicodedata.normalize("NFKC", text).encode())


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 900_000}}


@pytest.mark.parametrize(
    ("route", "request_", "at_least", "at_most"),
    [
        ("chat/completions", {"model": "gpt-4o", "messages": user(IMAGE)}, 1445, 6000),
        (
            "chat/completions",
            {"model": "gpt-4o-mini", "messages": user(IMAGE, IMAGE)},
            2 * (2833 + 8 * 5667),
            100_000,
        ),
        (
            "responses",
            {"model": "gpt-6-sol", "input": user({"type": "input_image", "file_id": "f"})},
            36_000,
            37_000,
        ),
        (
            "responses",
            {"model": "gpt-4o", "input": user({"type": "input_file", "file_url": "https://x/y"})},
            128_000,
            128_000,
        ),
        ("responses", {"model": "gpt-4.1", "previous_response_id": "resp_1"}, 1_047_576, 1_047_576),
        ("responses", {"model": "gpt-4o", "conversation": "conv_1"}, 128_000, 128_000),
        ("responses", {"model": "gpt-4o", "input": [{"id": "msg_1"}]}, 128_000, 128_000),
        ("responses", {"model": "gpt-5", "input": [{"type": "reasoning", "id": "rs_1"}]}, 400_000, 400_000),
        ("responses", {"model": "gpt-4o", "input": user({"type": "a_kind_of_next_year"})}, 128_000, 128_000),
        (
            "responses",
            {
                "model": "gpt-4o",
                "input": [
                    {"type": "function_call_output", "output": [{"type": "input_file", "file_id": "f"}]}
                ],
            },
            128_000,
            128_000,
        ),
        ("chat/completions", {"model": "gpt-4o", "messages": user(pdf_of(3))}, 128_000, 128_000),
        ("chat/completions", {"model": "fake-model", "messages": HI}, 31 + 50, 500),
        (
            "messages",
            {
                "model": "claude-haiku-4-5",
                "messages": user(
                    {
                        "type": "tool_result",
                        "content": [{"type": "image", "source": {"type": "url", "url": "https://x"}}],
                    }
                ),
            },
            4784,
            6000,
        ),
        (
            "messages",
            {
                "model": "claude-haiku-4-5",
                "messages": user({"type": "document", "source": {"type": "file", "file_id": "f"}}),
            },
            200_000,
            200_000,
        ),
        (
            "messages",
            {"model": "claude-haiku-4-5", "thread": {"type": "continue", "previous_message_id": "m"}},
            200_000,
            200_000,
        ),
        (
            "messages",
            {"model": "claude-haiku-4-5", "tools": [{"type": "browser_toolset_20260801"}]},
            6600,
            10_000,
        ),
        # A tool's arguments are text, whatever they look like.
        (
            "messages",
            {"model": "claude-haiku-4-5", "messages": user({"type": "tool_use", "input": IMAGE})},
            900_000,
            901_000,
        ),
    ],
)
def test_the_quick_bound(guard, route, request_, at_least, at_most):
    assert at_least <= guard.quote(route, **request_).input_tokens <= at_most


def test_audio_is_held_by_its_length_at_the_audio_rate(guard):
    minute = {"type": "input_audio", "input_audio": {"data": "A" * 80_000, "format": "mp3"}}  # at 8 kbit/s
    hold = guard.quote("chat/completions", model="gpt-audio", messages=user(minute), max_tokens=1).hold
    assert 600 * 32 < hold * 10**6 < 800 * 32


def test_a_pdf_is_counted_by_its_pages(guard):
    holds = [
        guard.quote("chat/completions", model="gpt-4.1", messages=user(pdf_of(n)), max_tokens=1)
        for n in (1, 40)
    ]
    assert 2509 * D("3.5e-6") < holds[0].counted_hold < holds[0].hold / 100
    assert 40 * 2509 * D("3.5e-6") < holds[1].counted_hold < holds[1].hold


@needs_tiktoken
@pytest.mark.parametrize("model", ["gpt-4o", "gpt-6-luna"], ids=["tiktoken", "count route"])
@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
def test_a_100_kb_prompt_fits_in_1_2_times_its_true_worst_case(make_guard, gpt, provider, model, kind):
    import tiktoken

    tokens = 7 + len(tiktoken.get_encoding("o200k_base").encode(LONG[0]["content"]))
    rates = {"gpt-4o": (D("2.5"), 10), "gpt-6-luna": (D("0.125"), D("0.5"))}[model]
    guard, provider.reply = make_guard(lower_to_fit=False), Reply(input_tokens=tokens, content={})
    with guard.task(cap=D("1.2") * (tokens * rates[0] + 100 * rates[1]) / 10**6):
        call = chat(gpt(guard, kind), model=model, messages=LONG, max_tokens=100, service_tier="default")
        asyncio.run(call) if kind is openai.AsyncOpenAI else None
    assert records(guard)[0].hold >= (tokens * rates[0] + 100 * rates[1]) * 1000
    assert len(provider.counts) == (model != "gpt-4o")


def test_hidden_input_is_counted_by_the_provider_only_when_money_is_tight(guard, gpt, claude, provider):
    provider.reply = Reply(input_tokens=7000)
    document = user({"type": "document", "source": {"type": "url", "url": "https://x"}})
    for cap, counts in (("$100", 0), ("$0.1", 2)):
        with guard.task(cap=cap):
            gpt(guard).responses.create(model="gpt-4o", previous_response_id="r", max_output_tokens=500)
            message(claude(guard), model="claude-haiku-4-5", messages=document)
        assert len(provider.counts) == counts
    assert all(record.hold >= record.amount > 0 for record in records(guard))
    assert provider.counts[0].body == {"model": "gpt-4o", "previous_response_id": "r"}
    assert "fake-key" in str(provider.counts[1].headers)


def test_hidden_images_that_bill_past_the_window_stay_within_the_cap(guard, gpt, provider):
    provider.reply = Reply(input_tokens=2_000_000)
    request = {"model": "gpt-4o-mini", "previous_response_id": "r", "max_output_tokens": 500}
    with guard.task(cap="$5"):
        gpt(guard).responses.create(**request)
    with guard.task(cap="$0.1"), pytest.raises(BudgetExceeded):
        gpt(guard).responses.create(**request)
    [record] = records(guard)
    assert record.hold >= record.amount > 300_000_000


def test_hidden_input_that_nothing_can_count_is_held_as_one_window(guard, gpt):
    with guard.task(cap="$0.1"):
        chat(gpt(guard), model="gpt-4o-mini", messages=user({"type": "file", "file": {"file_id": "f"}}))
    assert records(guard)[0].hold > 128_000 * 150


def test_a_bound_that_crosses_a_price_tier_is_counted(guard, claude, provider):
    provider.reply = Reply(content={})
    message(claude(guard), model="claude-haiku-5-5", messages=LONG)
    assert len(provider.counts) == 1
    assert records(guard)[0].hold < 4_000_000


@needs_tiktoken
def test_the_forced_cap_fits_the_model_and_what_the_prompt_leaves_of_its_window(guard, gpt, provider):
    provider.reply = Reply(content={})
    for repeats in (1, 300):
        chat(gpt(guard), model="gpt-4", messages=[{"role": "user", "content": PROSE * repeats}])
    short, long = (request.body["max_completion_tokens"] for request in provider.requests)
    assert short == 4096
    assert 2000 < long < 8192 - 300 * 16


@pytest.mark.parametrize("failure", ["hangs", "raises", "panics"])
def test_with_no_vocabulary_and_no_count_route_the_quick_bound_stands(
    make_guard, gpt, provider, monkeypatch, failure
):
    class Panicking:
        def encode_ordinary(self, text):
            raise BaseException("a panic")

    def get_encoding(name):
        ended.wait(60 * (failure == "hangs"))
        return Panicking() if failure == "panics" else open("/nonexistent")  # noqa: PTH123

    ended, guard = threading.Event(), make_guard(tiktoken=True)
    monkeypatch.setattr("tiktoken.get_encoding", get_encoding)
    monkeypatch.setattr(counting, "_start_loading", counting._start_loading.__wrapped__)
    monkeypatch.setattr(provider._server, "respond", lambda request: (ended.wait(60), Sent(404, b""))[1])
    with guard.task(cap="$0.2"), pytest.raises(BudgetExceeded) as refusal:
        chat(gpt(guard), model="gpt-4o", messages=LONG)
    ended.set()
    assert refusal.value.asked > len(LONG[0]["content"]) * D("4.25e-6")


def test_a_count_route_that_hangs_does_not_hold_up_an_async_call(guard, claude, provider, monkeypatch):
    ended, respond = threading.Event(), provider._server.respond
    monkeypatch.setattr(
        provider._server, "respond", lambda r: ("count" in r.path and ended.wait(60), respond(r))[1]
    )
    with guard.task(cap="$0.11"):
        asyncio.run(message(claude(guard, anthropic.AsyncAnthropic), messages=LONG, max_tokens=5000))
    assert provider.counts == []
    ended.set()
    assert provider.requests[0].body["max_tokens"] < 1000


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("responses", {"tools": [{"type": "web_search_preview_2025_03_11"}]}, "web_search"),
        ("responses", {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "shell"),
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}, "mcp"),
        ("responses", {"multi_agent": {"enabled": True}}, "multi_agent"),
        ("responses", {"tools": [{"type": "tool_of_next_year"}]}, "tool_of_next_year"),
        ("chat/completions", {"web_search_options": {}}, "web_search"),
        ("messages", {"tools": [{"type": "web_search_20260318", "max_uses": 1}]}, "web_search"),
        ("messages", {"tools": [{"type": "tool_search_tool_bm25_20251119"}]}, "tool_search"),
        ("messages", {"tools": [{"type": "advisor_20260301", "model": "claude-opus-5-5"}]}, "advisor"),
        ("messages", {"mcp_servers": [{}], "tools": [{"type": "mcp_toolset"}]}, "mcp"),
        ("messages", {"fallbacks": "default"}, "fallbacks"),
        (
            "messages",
            {"system": [{"type": "tool_addition", "tool": {"definition": {"type": "web_fetch_20260318"}}}]},
            "web_fetch",
        ),
        (
            "responses",
            {
                "input": [
                    {"type": "configuration_update", "tools": {"add": [{"definition": {"type": "mcp"}}]}}
                ]
            },
            "mcp",
        ),
    ],
)
def test_what_has_no_bound_is_refused_with_the_line_that_allows_it(make_guard, route, fields, name):
    with pytest.raises(Unbounded, match=rf'\[ceilings\] {name} = "'):
        make_guard().quote(route, model="fake-model", **fields)
    for key in (name, "*"):
        quote = make_guard(ceilings={key: "$3"}).quote(route, model="fake-model", **fields)
        assert (quote.basis, int(quote.hold)) == ("ceiling", 3)
        assert f"$3.00 as the ceiling for {name}" in str(quote)


@pytest.mark.parametrize(
    ("fields", "dollars_of_output"),
    [
        (
            {
                "tools": [
                    {
                        "type": "advisor_20260301",
                        "model": "claude-opus-4-5",
                        "max_uses": 2,
                        "max_tokens": 2000,
                    }
                ]
            },
            3 * 0.005 + 2 * 0.05,
        ),
        (
            {"fallbacks": [{"model": "claude-opus-4-5"}, {"model": "claude-opus-4-5", "max_tokens": 4000}]},
            0.005 + 0.025 + 0.1,
        ),
        ({"context_management": {"edits": [{"type": "compact_20260112", "trigger": {"value": 50}}]}}, 0.01),
    ],
)
def test_several_runs_are_bounded_where_their_parameters_allow(guard, fields, dollars_of_output):
    quote = guard.quote("messages", model="claude-haiku-4-5", max_tokens=1000, messages=HI, **fields)
    assert quote.basis == "bound" and dollars_of_output < quote.hold < 3 * dollars_of_output


def test_the_configuration_can_limit_the_calls_of_server_tools(make_guard, gpt, claude, provider):
    guard = make_guard(ceilings={"*": 1}, max_tool_calls=3)
    gpt(guard).responses.create(model="fake-model", input="hi", tools=[{"type": "web_search"}])
    message(claude(guard), tools=[{"type": "web_search_20250305", "name": "web_search", "max_uses": 9}])
    assert (
        provider.requests[0].body["max_tool_calls"] == provider.requests[1].body["tools"][0]["max_uses"] == 3
    )
    assert [record.basis for record in records(guard)] == ["ceiling"] * 2


@pytest.mark.parametrize("depth", [250, 100_000])
def test_json_nested_too_deeply_is_refused(guard, gpt, provider, depth):
    content = json.dumps({"model": "fake-model", "x": None}).replace("null", "[" * depth + "]" * depth)
    with pytest.raises(Unbounded, match="more than 200 levels"):
        gpt(guard).post("/chat/completions", content=content.encode(), cast_to=object)
    assert provider.requests == []


@pytest.mark.parametrize("tiktoken", [False, pytest.param(True, marks=needs_tiktoken)])
def test_a_bound_that_only_seems_to_fill_the_window_does_not_shorten_the_answer(
    make_guard, gpt, provider, tiktoken
):
    tools = [
        {"type": "function", "function": {"name": f"t{n}", "description": PROSE * 11}} for n in range(110)
    ]
    guard, provider.reply = make_guard(tiktoken=tiktoken), Reply(content={})
    chat(gpt(guard), model="gpt-4o", tools=tools)
    chat(gpt(guard), model="gpt-4o", messages=[{"role": "user", "content": PROSE * 1400}])
    assert [request.body["max_completion_tokens"] for request in provider.requests] == [16384, 16384]


def test_a_batch_holds_its_pdfs_by_their_pages(guard):
    source = {"type": "base64", "data": pdf_of(2)["file"]["file_data"].partition(",")[2]}
    params = {
        "model": "claude-sonnet-4-6",
        "max_tokens": 100,
        "messages": user({"type": "document", "source": source}),
    }
    assert D("0.015") < guard.quote("messages/batches", requests=[{"params": params}]).hold < D("0.03")
