"""Every route is metered, free or refused."""

import asyncio
import io
import json
import re
import wave
from pathlib import Path

import anthropic
import openai
import pytest

from budgetguard import BudgetExceeded, Cancelled, Unbounded
from budgetguard.clients.seam import WEBSOCKET_MODULES
from budgetguard.endpoints import classify
from budgetguard.testing import Reply
from tests.support import HI, D, chat, message, outcome, records, states, used

WRITE = re.compile(r"""\b_?(?:post|put|patch)\(\s*(?:path_template\(\s*)?f?"(/[^"?]+)""")


def sources(sdk):
    root = Path(sdk.__file__).parent
    return {
        path.relative_to(root.parent): path.read_text("utf-8")
        for part in ("resources", "lib")
        for path in (root / part).rglob("*.py")
    }


@pytest.mark.parametrize("sdk", [openai, anthropic], ids=["openai", "anthropic"])
def test_every_write_route_of_the_sdk_is_classed(sdk):
    routes = {
        re.sub(r"\{\w+\}", "id_1", path) for text in sources(sdk).values() for path in WRITE.findall(text)
    }
    assert len(routes) > 40
    assert [
        path for path in sorted(routes) if not classify("POST", path.removeprefix("/v1").strip("/")).is_known
    ] == []


def test_every_websocket_of_the_sdk_is_covered():
    found = {
        ".".join(path.with_suffix("").parts)
        for path, text in sources(openai).items()
        if "    def connect(" in text
    }
    assert found and found <= set(WEBSOCKET_MODULES)


@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
def test_a_websocket_needs_a_ceiling_and_is_charged_it(make_guard, gpt, provider, kind):
    for connect in (lambda c: c.realtime.connect(model="gpt-realtime"), lambda c: c.responses.connect()):
        with pytest.raises(Unbounded, match="websocket ="):
            connect(gpt(make_guard(ceilings={"*": 1}), kind))
        connect(gpt(guard := make_guard(ceilings={"websocket": 2}), kind))
        connect(kind(**provider.openai))
    assert guard.balance().spent == 4


def test_an_x509_client_needs_a_ceiling(guard):
    identity = {"type": "x509", "identity_provider_id": "idp", "service_account_id": "account"}
    client = guard.wrap(openai.OpenAI(workload_identity=identity, base_url="https://127.0.0.1:1/v1"))
    with pytest.raises(Unbounded, match="x509 ="):
        chat(client)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda c: c.fine_tuning.jobs.create(model="gpt-4o", training_file="f"), "fine_tuning/jobs"),
        (lambda c: c.post("/evals/eval_1/runs", cast_to=object), "evals/*/runs"),
        (lambda c: c.put("/never/seen", content=iter([b"{}"]), cast_to=object), "never/seen"),
        (
            lambda c: c.batches.create(
                input_file_id="unseen", endpoint="/v1/responses", completion_window="24h"
            ),
            "batches",
        ),
        (lambda c: c.audio.speech.create(model="gpt-4o-mini-tts", input="hi", voice="ash"), "audio/speech"),
        (lambda c: c.images.generate(model="gpt-image-2", prompt="hi"), "images/generations"),
    ],
)
def test_what_can_spend_without_a_bound_needs_its_own_ceiling(make_guard, gpt, provider, call, name):
    provider.reply = Reply(content={"id": "x"})
    with pytest.raises(Unbounded, match=re.escape(name) + '"? = "'):
        call(gpt(make_guard(ceilings={"*": 1})))
    assert provider.requests == []
    call(gpt(guard := make_guard(ceilings={f"/v1/{name}": 7})))
    [record] = records(guard)
    assert (record.basis, sum(used(guard.balance()))) == ("ceiling", 7)
    assert record.assumed or record.state != "settled"


def test_a_sessions_own_budget_is_set_from_the_ceiling_and_cannot_be_removed(
    make_guard, gpt, claude, provider
):
    guard, provider.reply = (
        make_guard(ceilings={"agents/sessions": "$2.50", "sessions": "$3"}),
        Reply(content={}),
    )
    gpt(guard).post("/agents/sessions", body={"spend_control": {"limit": 9999}}, cast_to=object)
    claude(guard).post("/v1/sessions", body={}, cast_to=object)
    claude(guard).post("/v1/sessions/s1", body={"title": "free"}, cast_to=object)
    with pytest.raises(Unbounded):
        claude(guard).post("/v1/sessions/s1", body={"budget": None}, cast_to=object)
    assert [request.body for request in provider.requests] == [
        {"spend_control": {"limit": 250}},
        {"budget": {"type": "limit", "max_list_cost": {"amount": "300", "currency": "USD"}}},
        {"title": "free"},
    ]
    assert guard.balance().spent == D("5.5")


def test_free_routes_pass_untouched_and_unbuffered_with_no_ledger(
    make_guard, gpt, claude, provider, tmp_path
):
    class Upload(io.BytesIO):
        def read(self, size=-1):
            assert 0 < size < 10**6
            return super().read(size)

    (tmp_path / "file").touch()
    guard = make_guard(ledger=tmp_path / "file" / "ledger.db", service={"total": 0}, ledger_timeout_seconds=0)
    client = gpt(guard)
    file = client.files.create(file=("big.bin", Upload(b"x" * 3_000_000)), purpose="user_data")
    with client.files.with_streaming_response.content(file.id) as download:
        assert not download.http_response.is_closed
        assert download.read() == b"x" * 3_000_000
    assert claude(guard).messages.count_tokens(model="anything", messages=HI).input_tokens
    provider.reply = Reply(content={"data": []})
    client.models.list()
    client.moderations.create(input="hi")
    client.batches.cancel("batch_1")
    assert provider.requests[-2].body == {"input": "hi"}


def batch_file(*bodies):
    lines = [
        {"custom_id": str(n), "method": "POST", "url": "/v1/chat/completions", "body": body}
        for n, body in enumerate(bodies)
    ]
    return ("in.jsonl", "\r\n\r\n".join(map(json.dumps, lines)).encode("utf-8-sig"))


@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
def test_an_openai_batch_is_capped_held_and_settled_by_another_process(
    both_databases, make_guard, gpt, provider, kind
):
    guard, later = make_guard(), make_guard()

    async def got(value):
        return await value if kind is openai.AsyncOpenAI else value

    async def run():
        client, other = gpt(guard, kind), gpt(later, kind)
        lines = batch_file(
            {"model": "gpt-4o", "messages": HI}, {"model": "gpt-4o", "messages": HI, "max_tokens": 50}
        )
        file = await got(client.files.create(file=lines, purpose="batch"))
        assert b'"max_completion_tokens":16384' in provider.requests[0].content
        terms = {"input_file_id": file.id, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
        with guard.task(cap="$0.05"), pytest.raises(BudgetExceeded):
            await got(client.batches.create(**terms))
        batch = await got(client.batches.create(**terms))
        await got(other.batches.retrieve(batch.id))
        assert 16_434 * 5 < guard.balance().held * 10**6 < 16_434 * 5 + 300
        provider.finish_jobs()
        batch = await got(other.batches.retrieve(batch.id))
        assert records(guard)[0].assumed and used(guard.balance()) == (provider.bill, 0, 0)
        for _ in range(2):
            assert len((await got(other.files.content(batch.output_file_id))).text.splitlines()) == 2

    asyncio.run(run())
    assert not records(guard)[0].assumed and used(guard.balance()) == (provider.bill, 0, 0)


def test_a_batch_file_with_a_bad_line_is_not_uploaded(guard, gpt, provider):
    with pytest.raises(Unbounded, match=r"Line 3 .*gpt-nope"):
        gpt(guard).files.create(file=batch_file({"model": "gpt-4o"}, {"model": "gpt-nope"}), purpose="batch")
    assert provider.requests == []


def test_a_batch_file_keeps_to_its_tasks_output_limit(guard, gpt, provider):
    with guard.task(max_output_tokens=100):
        gpt(guard).files.create(file=batch_file({"model": "gpt-4o", "messages": HI}), purpose="batch")
    assert b'"max_completion_tokens":100}' in provider.requests[0].content


def test_a_stored_prompt_needs_a_ceiling_for_the_tools_that_it_may_bring(make_guard, gpt):
    request = {"model": "gpt-4o", "prompt": {"id": "pmpt_1"}}
    with pytest.raises(Unbounded, match="stored_prompt ="):
        gpt(make_guard()).responses.create(**request)
    gpt(guard := make_guard(ceilings={"stored_prompt": "$0"})).responses.create(**request)
    assert records(guard)[0].basis == "ceiling"


@pytest.mark.parametrize("way", ["batch", "fallback"])
def test_a_second_model_cannot_pass_its_cap_or_its_kill_switch(make_guard, claude, provider, way):
    first, second = "claude-haiku-4-5", "claude-sonnet-4-6"

    def send(guard):
        if way == "fallback":
            return message(claude(guard), model=first, extra_body={"fallbacks": [{"model": second}]})
        params = ({"model": model, "messages": HI, "max_tokens": 500} for model in (first, second))
        return claude(guard).messages.batches.create(
            requests=[{"custom_id": one["model"], "params": one} for one in params]
        )

    with pytest.raises(Unbounded, match=f"{second}' is capped"):
        send(make_guard(models={second: {"daily": "$0.01"}}))
    (guard := make_guard()).admin.stop(model=second)
    with pytest.raises(Cancelled, match=second):
        send(guard)
    assert provider.requests == []


def test_an_anthropic_batch_is_settled_from_its_results_at_batch_prices(make_guard, claude, provider):
    guard = make_guard(max_output_tokens=80)
    models = ("claude-haiku-4-5", "claude-sonnet-4-6")
    requests = [{"custom_id": m, "params": {"model": m, "messages": HI, "max_tokens": 500}} for m in models]
    batch = claude(guard).messages.batches.create(requests=requests)
    assert [line["params"]["max_tokens"] for line in provider.requests[0].body["requests"]] == [80, 80]
    provider.finish_jobs()
    assert provider.bill < guard.balance().held < 2 * provider.bill
    assert len(list(claude(make_guard()).messages.batches.results(batch.id))) == 2
    assert used(guard.balance()) == (provider.bill, 0, 0)


def test_a_background_response_is_held_until_it_is_retrieved_or_cancelled(guard, gpt, provider):
    client = gpt(guard)
    done, stopped, uncounted = (
        client.responses.create(model="fake-model", input="hi", background=True) for _ in range(3)
    )
    client.responses.retrieve(done.id)
    assert states(guard) == ["submitted"] * 3
    provider.finish_jobs()
    client.responses.retrieve(done.id)
    usage = {"input_tokens": 1, "output_tokens": 10}
    provider.script(*(Reply(content={"status": "cancelled", "usage": u}) for u in (usage, None)))
    client.responses.cancel(stopped.id)
    client.responses.cancel(uncounted.id)
    assert states(guard) == ["settled", "settled", "unknown"]
    assert guard.balance().spent == provider.bill / 3 + D("0.000101")


def test_reconcile_looks_up_what_it_can_and_leaves_the_rest(both_databases, guard, gpt, claude, provider):
    client, provider.reply = gpt(guard), Reply(fault="cut")
    outcome(list, client.responses.create(model="fake-model", input="hi", stream=True))
    outcome(list, chat(client, stream=True, store=True))
    file = client.files.create(file=batch_file({"model": "gpt-4o", "messages": HI}), purpose="batch")
    client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    params = {"model": "claude-haiku-4-5", "messages": HI, "max_tokens": 500}
    claude(guard).messages.batches.create(requests=[{"custom_id": "a", "params": params}])
    provider.finish_jobs()
    resolvable = provider.bill
    outcome(list, chat(client, stream=True))
    result = guard.admin.reconcile(
        openai.OpenAI(**provider.openai), anthropic.Anthropic(**provider.anthropic)
    )
    assert (result.resolved, result.unresolved, result.failed) == (4, 1, 0)
    assert guard.balance().spent == resolvable
    assert len(guard.queue()) == 1


def wav_of(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000 * seconds))
    return ("speech.wav", file)


IMAGE_USAGE = {"input_tokens": 310, "output_tokens": 4160, "input_tokens_details": {"image_tokens": 300}}
TOKENS = {
    "type": "tokens",
    "input_tokens": 100,
    "output_tokens": 10,
    "input_token_details": {"audio_tokens": 100},
}


@pytest.mark.parametrize(
    ("call", "reply", "cost", "most_held"),
    [
        (
            lambda c: c.images.generate(model="gpt-image-1", prompt="a cat"),
            {"usage": IMAGE_USAGE},
            "0.16945",
            0.4,
        ),
        (
            lambda c: c.images.edit(model="gpt-image-1.5", prompt="x", image=("a.png", b"png")),
            {"usage": IMAGE_USAGE},
            "0.13557",
            0.4,
        ),
        (
            lambda c: c.images.edit(model="gpt-image-1.5", prompt="x", images=[{"file_id": "f"}]),
            {"usage": IMAGE_USAGE},
            "0.13557",
            0.4,
        ),
        (lambda c: c.images.generate(model="painter", prompt="a cat", n=3), {}, "0.12", 0.12),
        (
            lambda c: c.audio.speech.create(model="tts-1", input="é" * 1000, voice="ash"),
            b"audio",
            "0.015",
            0.015,
        ),
        (
            lambda c: c.audio.transcriptions.create(model="whisper-1", file=wav_of(60)),
            {"text": "", "usage": {"seconds": 60}},
            "0.006",
            0.007,
        ),
        (
            lambda c: c.audio.transcriptions.create(model="gpt-4o-transcribe", file=wav_of(5)),
            {"usage": TOKENS},
            "0.0007",
            0.2,
        ),
        (
            lambda c: c.responses.compact(model="gpt-4o", input="hi"),
            {"usage": {"input_tokens": 10, "output_tokens": 10}},
            "0.000125",
            0.3,
        ),
        (
            lambda c: c.post("/decisions", body={"model": "gpt-6-luna", "input": "hi"}, cast_to=object),
            {"usage": {"input_tokens": 90, "output_tokens": 3}},
            "0.000009",
            0.001,
        ),
    ],
)
def test_other_paid_routes_are_bounded_and_settled(make_guard, gpt, provider, call, reply, cost, most_held):
    guard, provider.reply = make_guard(prices={"painter": {"image": "$0.04"}}), Reply(content=reply)
    call(gpt(guard))
    [record] = records(guard)
    assert (guard.balance().spent, record.assumed, record.basis) == (D(cost), False, "bound")
    assert record.amount <= record.hold <= most_held * 10**9


def test_a_transcript_with_no_usage_costs_the_files_length_and_the_file_arrives_whole(guard, gpt, provider):
    provider.reply = Reply(content=b"words", headers={"content-type": "text/plain"})
    assert (
        gpt(guard).audio.transcriptions.create(model="whisper-1", file=wav_of(60), response_format="text")
        == "words"
    )
    assert len(provider.requests[0].content) > 960_000
    assert D("0.006") <= guard.balance().spent < D("0.0065") and records(guard)[0].assumed


@pytest.mark.parametrize(("status", "spent"), [("completed", 4), ("failed", 0)])
def test_a_video_is_held_until_its_job_ends(guard, gpt, provider, status, spent):
    video = {"id": "video_1", "model": "sora-2-pro", "seconds": "8", "size": "1792x1024"}
    provider.script(Reply(content=video | {"status": "queued"}), Reply(content=video | {"status": status}))
    gpt(guard).videos.create(prompt="waves", model="sora-2-pro", seconds="8", size="1792x1024")
    assert used(guard.balance()) == (0, 4, 0)
    gpt(guard).videos.retrieve("video_1")
    assert used(guard.balance()) == (spent, 0, 0)
