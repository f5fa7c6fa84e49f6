"""The dearest rate in the hold, and the true rate in the settlement. Rates are per million tokens."""

from datetime import UTC, datetime

import anthropic
import httpx2
import openai
import pytest

from budgetguard import Unbounded
from budgetguard.testing import Reply
from tests.support import HI, D, chat, message, records

MILLION = D(10**6)


def answering(guard, reply, base_url="http://127.0.0.1/v1", kind=openai.OpenAI):
    """A client for any address, whose transport answers without a socket."""
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=reply))
    return guard.wrap(kind(base_url=base_url, api_key="key", http_client=httpx2.Client(transport=transport)))


def chat_reply(prompt=1000, output=100, inside=None, **fields):
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "prompt_tokens_details": inside}
    return {"usage": usage | fields.pop("usage", {}), **fields}


def paid(guard):
    """Millionths of a dollar, for the one exact settlement."""
    [record] = records(guard)
    assert record.state == "settled" and not record.assumed
    return D(record.amount) / 1000


def prompt_of(size):
    return [{"role": "user", "content": "x" * size}]


@pytest.mark.parametrize(
    ("model", "reply", "cost"),
    [
        ("gpt-4o", chat_reply(10_000, 0, {"cached_tokens": 9000}), 1000 * 2.5 + 9000 * 1.25),
        ("gpt-4o", chat_reply(service_tier="priority"), 1000 * 4.25 + 100 * 17),
        ("gpt-5", chat_reply(service_tier="flex"), 1000 * 0.625 + 100 * 5),
        ("gpt-4o", chat_reply(model="gpt-4o-2024-05-13"), 1000 * 5 + 100 * 15),
        ("gpt-4o", chat_reply(model="a gateway's name"), 1000 * 2.5 + 100 * 10),
        ("gpt-4o", chat_reply(usage={"total_tokens": 1500}), 1000 * 2.5 + 500 * 10),
        ("gpt-6-sol", chat_reply(inside={"cache_write_tokens": 600}), 400 * 2 + 600 * 2.5 + 100 * 10),
        (
            "gpt-6-sol",
            chat_reply(
                inside={"cache_write_tokens": 600, "cache_write_tokens_details": {"ttl_12h_tokens": 500}}
            ),
            400 * 2 + 100 * 2.5 + 500 * 5 + 100 * 10,
        ),
        ("gpt-6-sol", chat_reply(272_000), 272_000 * 2 + 100 * 10),
        ("gpt-6-sol", chat_reply(272_001, 100, {"cache_write_tokens": 1}), 272_000 * 4 + 5 + 100 * 15),
        (
            "gpt-4o-audio-preview",
            chat_reply(
                inside={"audio_tokens": 400}, usage={"completion_tokens_details": {"audio_tokens": 90}}
            ),
            600 * 2.5 + 400 * 40 + 10 * 10 + 90 * 80,
        ),
    ],
)
def test_openai_settlements(guard, model, reply, cost):
    chat(answering(guard, reply), model=model)
    assert paid(guard) == D(str(cost))


@pytest.mark.parametrize(
    ("model", "usage", "cost"),
    [
        ("claude-haiku-4-5", {"cache_read_input_tokens": 9000}, 1000 + 900 + 500),
        (
            "claude-haiku-4-5",
            {
                "cache_creation_input_tokens": 900,
                "cache_creation": {"ephemeral_1h_input_tokens": 100, "ephemeral_5m_input_tokens": 0},
            },
            1000 + 100 * 2 + 800 * 1.25 + 500,
        ),
        ("claude-opus-5-5", {"speed": "fast"}, 1000 * 8 + 100 * 40),
        (
            "claude-opus-5-5",
            {"inference_geo": "us", "server_tool_use": {"web_search_requests": 2}},
            6600 + 20_000,
        ),
        (
            "claude-haiku-5-5",
            {"cache_creation_input_tokens": 99_001},
            1000 * 0.5 + 99_001 * 0.625 + 100 * 2.5,
        ),
        (
            "claude-haiku-4-5",
            {
                "iterations": [
                    {"type": "compaction", "input_tokens": 150_000, "output_tokens": 10},
                    {
                        "type": "advisor_message",
                        "model": "claude-opus-5-5",
                        "input_tokens": 50,
                        "output_tokens": 1,
                    },
                    {"type": "message", "input_tokens": 1000, "output_tokens": 100},
                ]
            },
            150_050 + 220 + 1500,
        ),
    ],
)
def test_anthropic_settlements(guard, model, usage, cost):
    reply = {"model": model, "usage": {"input_tokens": 1000, "output_tokens": 100, **usage}}
    message(answering(guard, reply, "http://127.0.0.1", anthropic.Anthropic), model=model)
    assert paid(guard) == D(str(cost))


@pytest.mark.parametrize(
    ("route", "request_", "config", "input_rate", "output_rate"),
    [
        ("chat/completions", {"model": "gpt-4o"}, {}, "4.25", "17"),
        ("chat/completions", {"model": "gpt-4o", "service_tier": "default"}, {}, "2.5", "10"),
        ("chat/completions", {"model": "gpt-4o"}, {"service_tier": "default"}, "2.5", "10"),
        ("chat/completions", {"model": "gpt-6-sol", "service_tier": "fast"}, {}, "5", "20"),
        ("chat/completions", {"model": "gpt-6-sol", "prompt_cache_options": {"ttl": "12h"}}, {}, "10", "20"),
        (
            "chat/completions",
            {"model": "gpt-6-sol", "messages": prompt_of(272_000)},
            {"service_tier": "default"},
            "5",
            "15",
        ),
        ("chat/completions", {"model": "gpt-audio", "modalities": ["text", "audio"]}, {}, "2.5", "64"),
        ("messages", {"model": "claude-haiku-4-5"}, {}, "1", "5"),
        ("messages", {"model": "claude-haiku-4-5", "cache_control": {"type": "ephemeral"}}, {}, "1.25", "5"),
        (
            "messages",
            {
                "model": "claude-haiku-4-5",
                "system": [{"type": "text", "text": "x", "cache_control": {"ttl": "1h"}}],
            },
            {},
            "2",
            "5",
        ),
        ("messages", {"model": "claude-opus-5-5"}, {}, "4.4", "22"),
        ("messages", {"model": "claude-opus-5-5", "inference_geo": "global", "speed": "fast"}, {}, "8", "40"),
        (
            "messages",
            {
                "model": "claude-haiku-5-5",
                "inference_geo": "global",
                "messages": prompt_of(100_000),
                "cache_control": {"type": "ephemeral"},
            },
            {},
            "0.625",
            "2.5",
        ),
    ],
)
def test_holds_use_the_dearest_rate_that_can_apply(
    make_guard, route, request_, config, input_rate, output_rate
):
    quote = make_guard(tiktoken=False, **config).quote(
        route, **{"messages": HI, "max_tokens": 1000, **request_}
    )
    assert quote.hold == (quote.input_tokens * D(input_rate) + 1000 * D(output_rate)) / MILLION


@pytest.mark.parametrize(
    ("base_url", "model", "reply", "cost"),
    [
        ("https://eu.api.openai.com/v1", "gpt-5.4", chat_reply(), 4400),
        ("https://api.groq.com/openai/v1", "llama-3.3-70b-versatile", chat_reply(), 590 + 79),
        ("https://openrouter.ai/api/v1", "openai/gpt-4o", chat_reply(usage={"cost": 0.0042}), 4200),
        ("https://gateway.example/team/v1", "gpt-4o", chat_reply(usage={"cost": 0.0042}), 3500),
    ],
)
def test_a_vendor_is_priced_by_its_address(guard, base_url, model, reply, cost):
    chat(answering(guard, reply, base_url), model=model)
    assert paid(guard) == cost


def test_a_price_that_rises_within_the_half_hour_is_held(guard, monkeypatch):
    def hold_at(hour, minute):
        monkeypatch.setattr("time.time", datetime(2025, 3, 1, hour, minute, tzinfo=UTC).timestamp)
        return guard.quote(
            "chat/completions", base_url="https://api.deepseek.com", model="deepseek-chat"
        ).hold

    assert hold_at(20, 0) < hold_at(0, 29) == hold_at(12, 0)


@pytest.mark.parametrize(
    ("config", "model", "cost"),
    [
        ({"prices": {"prod": {"same_as": "gpt-4o"}}}, "prod", 500 * 2.5 + 500 * 1.25 + 1000),
        ({"prices": {"Prod": {"same_as": "fake-model", "output": 20}}}, "prod", 1000 + 2000),
        ({"prices": {"gpt-4o": {"input": 2, "output": 8}}}, "gpt-4o", 500 * 2 + 500 * 1 + 800),
        ({"prices": {"gpt-4o": {"discount": "20%"}}}, "gpt-4o", 2300),
        ({"providers": {"openai": {"discount": "20%"}}}, "gpt-4o", 2300),
        (
            {"prices": {"ft:x": {"input": 1, "output": 2, "cache_read": 0, "request": "$0.01"}}},
            "ft:x",
            10_700,
        ),
    ],
)
def test_the_users_prices(make_guard, config, model, cost):
    guard = make_guard(**config)
    chat(answering(guard, chat_reply(inside={"cached_tokens": 500}, model="gpt-4o-2024-08-06")), model=model)
    assert paid(guard) == D(str(cost))


@pytest.mark.parametrize(
    "model",
    ["claude-haiku-4-5-pro", "claude-haiku-4-5-1", "claude-opus-4-10", "gpt-5-nano-max", "my-deployment"],
)
def test_a_name_that_only_extends_a_known_one_is_refused(guard, model):
    with pytest.raises(Unbounded, match="same_as"):
        guard.quote("messages" if "claude" in model else "responses", model=model)


def test_every_model_that_the_table_lists_under_its_own_id_and_date_is_priced(guard):
    names = [
        "claude-haiku-4-5-20251001",
        "claude-3-5-haiku-latest",
        "claude-sonnet-4-20250514",
        "claude-opus-5-6",
    ]
    assert all(guard.quote("messages", model=name).hold > 0 for name in names)
    assert guard.quote("responses", model="ft:gpt-4o-mini-2024-07-18:org::abc").hold > 0


@pytest.mark.parametrize(
    ("route", "request_", "setting"),
    [
        ("chat/completions", {"model": "whisper-1"}, "input ="),
        ("chat/completions", {"model": "text-embedding-3-small"}, "output ="),
        ("chat/completions", {"model": "gpt-5-nano", "service_tier": "priority"}, "tiers ="),
        ("messages", {"model": "claude-opus-4-6", "speed": "fast"}, "tiers ="),
        ("chat/completions", {"model": "fake-model", "modalities": ["audio"]}, "output_audio ="),
    ],
)
def test_a_unit_or_tier_with_no_price_is_refused_never_free(guard, route, request_, setting):
    with pytest.raises(Unbounded, match=setting):
        guard.quote(route, **request_)


def test_a_tier_can_be_priced_by_its_multiple(make_guard):
    guard = make_guard(prices={"gpt-5-nano": {"tiers": {"priority": 3}}})
    chat(answering(guard, chat_reply(service_tier="priority")), model="gpt-5-nano", service_tier="priority")
    assert paid(guard) == 3 * (50 + 40)


def test_an_answer_with_an_unpriced_part_is_charged_high_and_marked(guard, gpt, provider):
    provider.script(
        Reply(content=chat_reply(service_tier="priority")),
        Reply(content=chat_reply(inside={"audio_tokens": 5})),
    )
    chat(gpt(guard), model="gpt-5-nano")
    chat(gpt(guard))
    tier, audio = records(guard)
    assert tier.assumed and tier.amount == 2.5 * 90_000
    assert audio.assumed and audio.amount == audio.hold


def test_a_model_that_the_table_lists_as_free_is_not_refused(guard):
    request = {"base_url": "https://openrouter.ai/api/v1", "model": "deepseek/deepseek-r1:free"}
    assert guard.quote("chat/completions", **request).hold == 0
