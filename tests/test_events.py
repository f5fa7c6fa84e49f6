"""Events, their listeners, and shadow mode."""

import base64
import hmac
import subprocess
import sys
import threading

import pytest
import sqlalchemy as sa

from budgetguard import ConfigError
from budgetguard.ledger import alerts, schema
from budgetguard.testing import FakeProvider, Reply
from tests.support import ROOT, Clock, chat, eventually, message, needs_tiktoken, outcome, records, used


def incidents(guard):
    guard.ledger.catch_up()
    return guard.ledger.database.read(
        lambda connection: connection.execute(sa.select(schema.incidents)).all()
    )


def test_a_threshold_is_announced_once_a_period_across_processes(both_databases, make_guard):
    guards, heard = [make_guard(service={"daily": 10}, alerts={"thresholds": [50, 90]}) for _ in range(2)], []
    clocks = [Clock(guard) for guard in guards]
    for guard in guards:
        guard.on("threshold", lambda event: heard.append((event.budget, event.percent)))
    guards[0].reserve("a", 6).settle(6).refund(3, key="r")
    guards[1].reserve("b", 3).settle(3)
    guards[1].reserve("c", 3).submit().mark_unknown()
    clocks[0].now += 86400
    guards[0].reserve("d", 5).settle(5)
    eventually(lambda: len(heard) >= 3)
    assert sorted(heard) == [("service", 50), ("service", 50), ("service", 90)]


def test_a_stuck_or_failing_listener_harms_no_call_and_no_other_listener(guard, gpt, provider, caplog):
    stuck, heard = threading.Event(), []

    async def listen(event):
        heard.append((event.name, guard.balance().unknown))

    for listener in (lambda event: stuck.wait(600), lambda event: 1 / 0, listen):
        guard.on("unknown", listener)
    provider.reply = Reply(fault="no_usage")
    for _ in range(3):
        chat(gpt(guard))
    eventually(lambda: len(heard) == 3 and "ZeroDivisionError" in caplog.text)
    stuck.set()
    with pytest.raises(ConfigError, match="overrun"):
        guard.on("overun", print)


def test_a_flood_of_refusals_does_not_grow_the_ledger(make_guard):
    guard, heard = make_guard(tenants={"*": {"daily": 0}}), []
    guard.on("refused", heard.append)
    for number in [*range(alerts.KEPT_INCIDENTS + 300), *[7] * 50]:
        with guard.task(tenant=f"t{number}"):
            outcome(guard.reserve, "k", 1)
    rows = incidents(guard)
    assert len(rows) < alerts.KEPT_INCIDENTS + 100
    assert max(row.count for row in rows) == 50
    assert (
        guard.ledger.database.read(lambda c: c.scalar(sa.select(sa.func.count()).select_from(schema.tasks)))
        == 0
    )
    assert (heard[0].error, heard[0].budget, heard[0].cap) == ("BudgetExceeded", "tenant 't0'", 0)


def test_the_webhook_is_signed_retried_and_keeps_names_as_text(make_guard, monkeypatch):
    monkeypatch.setenv("BUDGETGUARD_WEBHOOK_SECRET", "whsec_" + base64.b64encode(b"secret").decode())
    with FakeProvider(Reply(content=b"ok")) as receiver:
        receiver.script(Reply(status=503))
        guard = make_guard(alerts={"webhook": f"{receiver.url}/hook"}, tenants={"*": {"daily": 0}})
        for tenant in ["<!channel>"] * 20 + ["last"]:
            with guard.task(tenant=tenant):
                outcome(guard.reserve, "k", 1)
        eventually(lambda: any(b"last" in request.content for request in receiver.requests))
    failed, post, _ = receiver.requests
    signed = f"{post.headers['webhook-id']}.{post.headers['webhook-timestamp']}.".encode() + post.content
    assert (
        post.headers["webhook-signature"]
        == "v1," + base64.b64encode(hmac.digest(b"secret", signed, "sha256")).decode()
    )
    assert failed.headers["webhook-id"] == post.headers["webhook-id"]
    assert "&lt;!channel&gt;" in post.body["text"] and post.body["type"] == "refused"


def test_the_webhook_tells_each_cause_of_a_flood_once(make_guard, gpt):
    with FakeProvider(Reply(content=b"ok")) as receiver:
        guard = make_guard(alerts={"webhook": receiver.url}, tasks={"cap": 0}, approvals={"above": 1})
        for _ in range(20):
            outcome(chat, gpt(guard))
        outcome(lambda: chat(gpt(guard), model="unpriced"))
        with guard.task(cap=10):
            outcome(guard.reserve, "k", 5)
        eventually(lambda: any(b"ApprovalRequired" in post.content for post in receiver.requests))
    errors = [post.body["data"]["error"] for post in receiver.requests if post.body["type"] == "refused"]
    assert errors == ["BudgetExceeded", "Unbounded", "ApprovalRequired"]


TELEMETRY = """
import openai
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.trace import TracerProvider
from budgetguard import Guard
from budgetguard.testing import FakeProvider, Reply

metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
tracer = TracerProvider().get_tracer("app")
with FakeProvider(Reply(fault="ignore_cap")) as provider, tracer.start_as_current_span("request") as span:
    client = Guard({}, ledger=LEDGER).wrap(openai.OpenAI(**provider.openai), tenant="acme")
    client.chat.completions.create(model="gpt-4o", messages=[], max_tokens=1)
[ours] = reader.get_metrics_data().resource_metrics[0].scope_metrics
seen = {metric.name: metric.data.data_points[0].value for metric in ours.metrics}
print(seen == {"budgetguard.spent": float(provider.bill), "budgetguard.events": 1})
print(span.attributes["budgetguard.tenant"])
"""


def test_opentelemetry_gets_metrics_and_span_attributes(ledger):
    script = TELEMETRY.replace("LEDGER", repr(ledger))  # in a process of its own: a provider is set only once
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split() == [
        "True",
        "acme",
    ]


def test_shadow_mode_meters_and_records_but_refuses_and_changes_nothing(make_guard, gpt, claude, provider):
    guard, heard = make_guard(mode="shadow", tenants={"*": {"daily": "$0.001"}}, max_output_tokens=10), []
    guard.on("refused", lambda event: heard.append((event.error, event.shadow)))
    with guard.task(tenant="acme", max_depth=0), guard.task():
        chat(gpt(guard))
        list(chat(gpt(guard), stream=True))
        message(claude(guard))
    chat(gpt(guard))
    assert used(guard.balance()) == (provider.bill, 0, 0)
    assert [sorted(request.body.keys() - {"model", "messages"}) for request in provider.requests] == [
        [],
        ["stream", "stream_options"],
        ["max_tokens"],
        [],
    ]
    assert provider.requests[2].body["max_tokens"] == 500
    assert [record.details["would_refuse"] for record in records(guard)] == ["BudgetExceeded"] * 3 + [
        "Unattributed"
    ]
    provider.script(Reply(content={}))
    chat(gpt(guard), model="unpriced")
    eventually(lambda: len(heard) == 6)
    assert (heard[0], heard[-1]) == (("LimitExceeded", True), ("Unbounded", True))
    assert sum(row.count for row in incidents(guard)) == 6


def test_shadow_mode_meters_what_a_limit_or_a_missing_ceiling_would_refuse(make_guard, gpt, provider):
    guard = make_guard(mode="shadow")
    with guard.task(max_input_bytes=1):
        chat(gpt(guard))
    gpt(guard).responses.create(model="fake-model", input="hi", tools=[{"type": "web_search"}])
    assert used(guard.balance()) == (provider.bill, 0, 0)
    assert {row.error for row in incidents(guard)} == {"LimitExceeded", "Unbounded"}


@needs_tiktoken
def test_shadow_mode_counts_a_long_prompt_before_it_would_refuse(make_guard, gpt, provider):
    guard, provider.reply = make_guard(mode="shadow"), Reply(input_tokens=20_000)
    prompt = [{"role": "user", "content": "word " * 20_000}]
    for cap in ("$0.12", "$0.01"):
        with guard.task(cap=cap):
            chat(gpt(guard), model="gpt-4o", messages=prompt, max_tokens=100)
    assert [record.details.get("would_refuse") for record in records(guard)] == [None, "BudgetExceeded"]


def test_shadow_mode_goes_on_without_its_ledger(make_guard, gpt, tmp_path):
    (tmp_path / "file").touch()
    guard = make_guard(mode="shadow", ledger=tmp_path / "file" / "x.db", ledger_timeout_seconds=0)
    with guard.task(id="job"):
        assert chat(gpt(guard)).choices


def test_shadow_mode_holds_all_that_an_unlowered_request_can_cost(make_guard, gpt, provider):
    guard, provider.reply = make_guard(mode="shadow", service={"total": "$0.2"}), Reply(output_tokens=40_000)
    chat(gpt(guard), max_tokens=40_000)
    [record] = records(guard)
    assert not record.overrun and "would_refuse" not in record.details
