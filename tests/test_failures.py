"""Which failures free a hold, and which keep it."""

import asyncio

import anthropic
import httpx2
import openai
import pytest

from budgetguard import BudgetExceeded, Unbounded
from budgetguard.testing import FakeProvider, Reply
from tests.postgres import free_port
from tests.support import D, chat, eventually, message, outcome, states, used


@pytest.fixture(params=["openai", "anthropic"])
def call(request, gpt, claude):
    if request.param == "openai":
        return lambda guard, **options: chat(gpt(guard, **options))
    return lambda guard, **options: message(claude(guard, **options))


def test_the_failure_table(guard, provider, call):
    table = [
        *((Reply(status=status), "released") for status in (400, 401, 404, 429, 500, 503, 529)),
        *((Reply(status=status), "unknown") for status in (408, 409, 499, 502, 504)),
        (Reply(status=503, content=b"<html>upstream failed</html>"), "unknown"),
        *((Reply(fault=fault), "unknown") for fault in ("drop", "cut")),
    ]
    for reply, _ in table:
        provider.script(reply)
        assert isinstance(outcome(call, guard), openai.APIError | anthropic.APIError)
    assert states(guard) == [state for _, state in table]
    assert guard.balance().unknown >= provider.bill > 0


def test_a_connection_that_was_never_made_is_free(guard, call):
    error = outcome(lambda: call(guard, base_url=f"http://127.0.0.1:{free_port()}"))
    assert type(error).__name__ == "APIConnectionError"
    assert states(guard) == ["released"]


def test_the_table_can_be_changed_for_each_provider(make_guard, provider, gpt, claude):
    guard = make_guard(providers={"openai": {"billed_statuses": [500], "free_statuses": [502]}})
    provider.script(Reply(status=500), Reply(status=502), Reply(status=500))
    for attempt in (lambda: chat(gpt(guard)), lambda: chat(gpt(guard)), lambda: message(claude(guard))):
        outcome(attempt)
    assert states(guard) == ["unknown", "released", "released"]


def test_azure_bills_filtered_requests_and_may_bill_its_errors(guard, provider):
    client = guard.wrap(
        openai.AzureOpenAI(azure_endpoint=provider.url, api_key="key", api_version="1", max_retries=0)
    )
    provider.script(
        Reply(status=400, content={"error": {"code": "content_filter"}}), Reply(status=400), Reply(status=500)
    )
    for _ in range(3):
        outcome(lambda: chat(client))
    assert states(guard) == ["unknown", "released", "unknown"]


def test_aiohttp_calls_a_dropped_connection_a_failure_to_connect(guard, provider, gpt):
    if isinstance(outcome(openai.DefaultAioHttpClient), RuntimeError):
        pytest.skip("this SDK needs an extra for aiohttp")
    provider.script(Reply(fault="drop"))

    async def call(**options):
        async with gpt(
            guard, openai.AsyncOpenAI, http_client=openai.DefaultAioHttpClient(), **options
        ) as client:
            await chat(client)

    outcome(call)
    outcome(lambda: call(base_url=f"http://127.0.0.1:{free_port()}"))
    assert states(guard) == ["unknown", "released"]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(fault="malformed"),
        Reply(fault="no_usage"),
        Reply(content=b"[1, 2]"),
        Reply(content=b"[" * 5000),
        *(
            Reply(
                content={
                    "usage": dict.fromkeys(
                        ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens"), count
                    )
                }
            )
            for count in (0, -5, "many", 10**30, None, [])
        ),
    ],
)
def test_a_malformed_reply_arrives_as_it_would_bare_and_is_unknown(guard, provider, call, reply):
    class Bare:
        wrap = staticmethod(lambda client: client)

    provider.reply = reply
    assert type(outcome(call, guard)) is type(outcome(call, Bare))
    assert states(guard) == ["unknown"]


def test_parse_failing_after_a_billed_answer_is_still_settled(guard, gpt, provider):
    class Shape(openai.BaseModel):
        name: str

    with pytest.raises(ValueError, match="Invalid JSON"):
        gpt(guard).responses.parse(model="fake-model", input="hi", text_format=Shape)
    assert used(guard.balance()) == (provider.bill, 0, 0)


def test_a_call_cancelled_in_flight_is_unknown(guard, gpt, provider):
    provider.reply = Reply(fault="timeout")

    async def cancel_in_flight():
        call = asyncio.create_task(chat(gpt(guard, openai.AsyncOpenAI)))
        await asyncio.to_thread(eventually, lambda: provider.requests)
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(cancel_in_flight())
    assert states(guard) == ["unknown"]


def test_a_cancelled_calls_hidden_input_shrinks_only_to_what_the_provider_counts(guard, gpt, provider):
    provider.reply = Reply(fault="timeout", input_tokens=1_000_000)

    async def cancel_in_flight():
        client = gpt(guard, openai.AsyncOpenAI)
        call = asyncio.create_task(client.responses.create(model="gpt-4o-mini", previous_response_id="r"))
        await asyncio.to_thread(eventually, lambda: provider.requests)
        held = guard.balance().held
        call.cancel()
        await asyncio.to_thread(eventually, lambda: 0 < guard.balance().unknown < held)

    asyncio.run(cancel_in_flight())
    assert guard.balance().unknown > D("0.15")


@pytest.mark.parametrize(("status", "state"), [(429, "released"), (502, "unknown"), (503, "unknown")])
def test_a_hook_that_raises_for_a_status_leaves_what_the_status_alone_proves(
    guard, gpt, provider, status, state
):
    provider.reply = Reply(status=status)
    http = httpx2.Client(event_hooks={"response": [httpx2.Response.raise_for_status]})
    assert isinstance(outcome(chat, gpt(guard, http_client=http)), Exception)
    assert states(guard) == [state]


def test_a_hook_whose_own_request_is_turned_down_does_not_free_a_billed_call(guard, gpt, provider):
    def report_elsewhere(_):
        httpx2.Response(429, request=httpx2.Request("POST", "http://127.0.0.1/log")).raise_for_status()

    http = httpx2.Client(event_hooks={"response": [report_elsewhere]})
    assert isinstance(outcome(chat, gpt(guard, http_client=http)), Exception)
    assert guard.balance().unknown >= provider.bill > 0


def test_a_call_cancelled_at_any_moment_never_leaves_money_held(guard, gpt, provider):
    async def cancel_ever_later():
        client = gpt(guard, openai.AsyncOpenAI)
        for turns in range(60):
            call = asyncio.create_task(chat(client, max_tokens=500))
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])

    asyncio.run(cancel_ever_later())
    eventually(lambda: guard.balance().held == 0)
    assert sum(used(guard.balance())) >= provider.bill
    assert guard.audit().ok


def test_a_redirect_posts_again_only_under_a_hold_of_its_own(guard, gpt, provider):
    with FakeProvider() as elsewhere:
        provider.reply = Reply(
            status=307, content=b"", headers={"location": f"{elsewhere.url}/v1/chat/completions"}
        )
        chat(gpt(guard))
        assert "authorization" not in elsewhere.requests[0].headers
        assert states(guard) == ["released", "settled"]
        assert guard.balance().spent == elsewhere.bill


def test_a_free_route_cannot_redirect_to_a_paid_one(guard, gpt, provider):
    provider.script(Reply(status=308, content=b"", headers={"location": "/v1/chat/completions"}))
    with guard.task(cap=0), pytest.raises(BudgetExceeded):
        gpt(guard).moderations.create(model="fake-model", input="hi")
    assert len(provider.requests) == 1


def test_a_body_that_cannot_be_read_in_advance_is_refused(guard, gpt, provider):
    with pytest.raises(Unbounded, match="in advance"):
        gpt(guard).post("/chat/completions", content=iter([b"{}"]), cast_to=httpx2.Response)
    assert provider.requests == []


def test_a_request_with_an_illegal_header_never_left(guard, gpt, provider):
    assert isinstance(outcome(lambda: chat(gpt(guard, api_key="key\n"))), Exception)
    assert provider.requests == [] and used(guard.balance()) == (0, 0, 0)


def test_half_a_surrogate_pair_in_an_answer_does_not_hide_its_usage(guard, provider, call):
    provider.reply = Reply(text="\ud83d")
    call(guard)
    assert guard.balance().spent == provider.bill
