"""The main promise: the provider's own bill stays under the cap, and equals the ledger."""

import asyncio
import logging
import pickle
import threading

import anthropic
import openai
import pytest
import tenacity

import budgetguard
from budgetguard import BudgetExceeded, Guard, LedgerUnavailable, Unbounded
from budgetguard.testing import Reply
from tests.support import (
    HI,
    D,
    chat,
    eventually,
    in_processes,
    in_threads,
    message,
    outcome,
    records,
    states,
    used,
)

HALF_CENT = Reply(output_tokens=499, input_tokens=10, delay=0.03)


def call_until_refused(client):
    with pytest.raises(BudgetExceeded):
        while True:
            chat(client, max_tokens=500)


def assert_full_but_not_over(guard, provider, cap):
    assert D(cap) * D("0.8") <= provider.bill <= D(cap)
    assert used(guard.balance()) == (provider.bill, 0, 0)
    assert guard.audit().ok


def test_32_threads_fill_the_cap(both_databases, make_guard, gpt, provider):
    provider.reply, guard = HALF_CENT, make_guard(service={"total": "$0.10"})
    client = gpt(guard)
    assert in_threads(32, lambda _: call_until_refused(client)) == [None] * 32
    assert_full_but_not_over(guard, provider, "0.10")


def test_64_async_tasks_fill_the_cap(both_databases, guard, claude, provider):
    provider.reply = HALF_CENT

    async def swarm():
        client = claude(guard, anthropic.AsyncAnthropic)
        async with guard.task(cap="$0.10"):
            return await asyncio.gather(*(message(client) for _ in range(64)), return_exceptions=True)

    assert {type(result).__name__ for result in asyncio.run(swarm())} == {"Message", "BudgetExceeded"}
    assert_full_but_not_over(guard, provider, "0.10")


def worker(config, ledger, options):
    client = Guard(config, ledger=ledger).wrap(openai.OpenAI(**options))
    return in_threads(4, lambda _: call_until_refused(client))


def test_4_processes_fill_the_cap_of_a_ledger_that_they_create(both_databases, ledger, guard, provider):
    provider.reply, config = HALF_CENT, {"service": {"daily": "$0.10"}, "prices": provider.prices}
    assert in_processes(worker, [(config, ledger, provider.openai)] * 4) == [[None] * 4] * 4
    assert_full_but_not_over(guard, provider, "0.10")


def test_twenty_dear_calls_give_three_full_answers(guard, gpt, provider):
    provider.reply, client = Reply(output_tokens=30_000, delay=0.2), gpt(guard)
    with guard.task(cap="$1"):
        results = in_threads(20, lambda _: chat(client, max_tokens=30_000))
    assert sum(isinstance(result, BudgetExceeded) for result in results) == 17
    assert [r.usage.completion_tokens for r in results if not isinstance(r, Exception)] == [30_000] * 3
    assert provider.bill <= 1


def test_overlapping_calls_each_hold_their_forced_cap(make_guard, gpt, provider):
    guard, both_arrived, held = make_guard(service={"total": "$100"}), threading.Barrier(2), []

    def look_while_both_wait(_):
        both_arrived.wait(10)
        held.append(guard.balance().held)
        both_arrived.wait(10)

    provider.on_request = look_while_both_wait
    client = gpt(guard)
    in_threads(2, lambda _: chat(client))
    assert [request.body["max_tokens"] for request in provider.requests] == [16384, 16384]
    assert 2 * D("0.16384") < held[0] < 2 * D("0.165")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_an_endless_answer_stops_at_the_budget_and_says_so(guard, gpt, claude, provider, api, stream):
    provider.reply, cuts, chunks = Reply(output_tokens=10**9), [], []
    guard.on("cut", cuts.append)
    call = {
        "chat": lambda: chat(gpt(guard), stream=stream),
        "responses": lambda: gpt(guard).responses.create(model="fake-model", input="hi", stream=stream),
        "messages": lambda: message(claude(guard), max_tokens=8000, stream=stream),
    }[api]
    with guard.task(cap="$0.05") as job, pytest.raises(BudgetExceeded, match="cut short") as refusal:
        chunks.extend(call())
    assert D("0.045") < provider.bill == job.balance().spent <= D("0.05")
    assert len(chunks) > 4 if stream else "Hello" in str(refusal.value.partial)
    assert "lack of money" in eventually(lambda: cuts)[0].message


def test_a_configured_cap_that_cuts_an_answer_is_named(make_guard, gpt, provider, caplog):
    guard, cuts = make_guard(max_output_tokens=50), []
    guard.on("cut", cuts.append)
    assert chat(gpt(guard), max_tokens=900).choices[0].finish_reason == "length"
    assert eventually(lambda: cuts)[0].setting == "max_output_tokens"
    assert "max_output_tokens" in caplog.text


def test_a_huge_request_is_lowered_to_half_of_what_the_money_buys(guard, claude, provider):
    with guard.task(cap="$1"):
        message(claude(guard, timeout=30), max_tokens=128_000)
    assert 49_000 < provider.requests[0].body["max_tokens"] <= 50_000


def test_lowering_can_be_turned_off(make_guard, gpt, provider):
    guard = make_guard(lower_to_fit=False)
    with guard.task(cap="$1"), pytest.raises(BudgetExceeded):
        chat(gpt(guard), max_tokens=128_000)
    assert provider.requests == []


def test_a_thinking_budget_that_the_money_cannot_buy_is_refused_here(guard, claude, provider):
    with guard.task(cap="$0.03"), pytest.raises(BudgetExceeded, match="thinking budget is 8,000"):
        message(claude(guard), max_tokens=10_000, thinking={"type": "enabled", "budget_tokens": 8000})
    assert provider.requests == []


@pytest.mark.parametrize(
    ("request_", "on_the_wire"),
    [
        ({"model": "gpt-4o"}, {"max_completion_tokens": 16384}),
        ({}, {"max_tokens": 16384}),
        ({"model": "gpt-4o", "max_tokens": 70}, {"max_tokens": 70}),
        ({"max_completion_tokens": 70}, {"max_completion_tokens": 70}),
        ({"max_tokens": 70, "extra_body": {"max_tokens": 900}}, {"max_tokens": 900}),
        ({"max_tokens": 70, "extra_body": {"max_tokens": None}}, {"max_tokens": 16384}),
        (
            {"model": "gpt-4o", "max_tokens": 70, "extra_body": {"max_completion_tokens": 90}},
            {"max_completion_tokens": 70},
        ),
        ({"max_tokens": 70, "max_completion_tokens": None}, {"max_tokens": 70}),
        ({"max_tokens": 0}, {"max_tokens": 16384}),
        ({"max_tokens": 70, "n": 3}, {"max_tokens": 70, "n": 3}),
    ],
)
def test_one_cap_goes_on_the_wire_and_it_is_the_one_reserved(
    make_guard, gpt, provider, request_, on_the_wire
):
    guard, provider.reply = make_guard(service_tier="default"), Reply(output_tokens=10**6)
    chat(gpt(guard), **request_)
    sent, [record] = provider.requests[0].body, records(guard)
    assert {field: sent[field] for field in sent.keys() - {"model", "messages"}} == on_the_wire
    assert 0 <= record.hold - record.amount < 400_000  # the same but for the input's allowance


@pytest.mark.parametrize("cap", [-1, "many", 1.5, True])
def test_a_cap_that_bounds_nothing_is_refused(guard, gpt, provider, cap):
    with pytest.raises(Unbounded, match="max_tokens"):
        chat(gpt(guard), max_tokens=cap)
    assert provider.requests == []


def test_legacy_completions_keep_their_small_default_and_hold_every_choice(guard, gpt, provider):
    gpt(guard).completions.create(model="fake-model", prompt=["a", "b"], best_of=3)
    assert provider.requests[0].body["max_tokens"] == 16
    assert records(guard)[0].hold > 2 * 3 * 16 * 10_000


def test_a_misspelt_model_is_refused_unsent_with_the_way_to_price_it(guard, gpt, provider):
    with pytest.raises(Unbounded, match=r'\[prices."gpt-4o-mnii"\] with input'):
        chat(gpt(guard, max_retries=2), model="gpt-4o-mnii")
    assert provider.requests == []


def test_a_bill_above_the_hold_counts_in_full_and_is_flagged(both_databases, guard, gpt, provider, caplog):
    provider.reply, overruns = Reply(output_tokens=50_000, fault="ignore_cap"), []
    guard.on("overrun", overruns.append)
    with guard.task(cap="$0.10") as job:
        chat(gpt(guard), max_tokens=100)
        with pytest.raises(BudgetExceeded):
            chat(gpt(guard))
    [record] = records(guard)
    assert record.overrun and record.hold < 2_000_000
    assert (job.balance().spent, job.balance().available) == (provider.bill, 0)
    assert eventually(lambda: overruns)[0].amount == provider.bill
    assert any(line.levelno == logging.WARNING and "Overrun" in line.message for line in caplog.records)


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_two_timeouts_and_an_answer_leave_two_unknown_and_one_settled(guard, gpt, claude, provider, sdk):
    provider.script(Reply(fault="timeout"), Reply(fault="timeout"))
    options = {"max_retries": 2, "timeout": 0.7}
    chat(gpt(guard, **options), max_tokens=500) if sdk == "openai" else message(claude(guard, **options))
    assert states(guard) == ["unknown", "unknown", "settled"]
    assert sum(used(guard.balance())) >= provider.bill == 3 * guard.balance().spent


@pytest.mark.parametrize("in_a_task", [True, False])
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_retry_that_the_task_cannot_cover_is_not_sent(make_guard, gpt, claude, provider, sdk, in_a_task):
    guard, provider.reply = make_guard(tasks={"cap": "$0.007"}), Reply(fault="drop")

    def call():
        return (
            chat(gpt(guard, max_retries=5), max_tokens=500)
            if sdk == "openai"
            else message(claude(guard, max_retries=5))
        )

    if in_a_task:
        with guard.task():
            refusal = outcome(call)
    else:
        refusal = outcome(call)
        assert isinstance(outcome(call), BudgetExceeded)  # the next call is a task of its own
    assert isinstance(refusal, BudgetExceeded)
    assert len(provider.requests) == (1 if in_a_task else 2)


def test_a_users_retry_loop_charges_the_task_and_leaves_the_refusal_alone(guard, gpt, provider):
    provider.script(Reply(status=429))
    provider.reply, client, tries = Reply(status=502), gpt(guard), []

    @tenacity.retry(retry=budgetguard.retry_unless_refused, stop=tenacity.stop_after_attempt(20))
    def ask():
        tries.append(1)
        return chat(client, max_tokens=500)

    with guard.task(cap="$0.012"), pytest.raises(BudgetExceeded):
        ask()
    assert states(guard) == ["released", "unknown", "unknown"]
    assert len(tries) == 4


def test_a_refusal_explains_itself_and_pickles(make_guard, gpt):
    guard = make_guard(tenants={"acme": {"daily": "$0.002", "owner": "finance"}})
    with guard.task(tenant="acme"):
        chat(gpt(guard), max_tokens=100)
        raised = outcome(lambda: chat(gpt(guard), max_tokens=100))
    assert isinstance(raised, openai.OpenAIError) and not isinstance(raised, openai.APIError)
    refusal = pickle.loads(pickle.dumps(raised))
    assert type(refusal) is BudgetExceeded and str(refusal) == str(raised)
    assert (refusal.budget, refusal.period, refusal.cap, refusal.held) == (
        "tenant 'acme'",
        "daily",
        D("0.002"),
        0,
    )
    assert refusal.spent + refusal.asked > refusal.cap
    assert refusal.resets_at == guard.balance(tenant="acme").resets_at
    assert "ask finance" in str(refusal)


def test_an_unwritable_ledger_refuses_before_sending(make_guard, gpt, provider, tmp_path):
    (tmp_path / "file").write_text("not a folder, and not a database" * 10)
    for path in (tmp_path / "file" / "ledger.db", tmp_path / "file"):
        with pytest.raises(LedgerUnavailable, match="file"):
            chat(gpt(make_guard(ledger=path, ledger_timeout_seconds=0.1), max_retries=2))
    assert provider.requests == []


def test_with_no_cap_at_all_one_warning_names_the_ledger(guard, gpt, caplog, ledger):
    chat(gpt(guard))
    chat(gpt(guard))
    assert caplog.text.count(ledger) == 1


def test_no_prompt_answer_or_key_is_stored_or_logged(make_guard, gpt, provider, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "budgetguard")
    guard, provider.reply = make_guard(tasks={"max_repeats": 5}), Reply(text="the-answer")
    provider.script(Reply(fault="drop"), Reply(status=400))
    for _ in range(3):
        outcome(lambda: chat(gpt(guard), messages=[{**HI[0], "content": "the-prompt"}]))
    kept = b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*")) + caplog.text.encode()
    assert b"fake-model" in kept
    assert not any(secret in kept for secret in (b"the-prompt", b"the-answer", b"fake-key"))
