import json
import random
import runpy
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from budgetguard import BudgetExceeded, ConfigError, LedgerUnavailable
from budgetguard.cli import locate
from budgetguard.cli.replay import replay as command
from budgetguard.config import load_config
from budgetguard.ledger import transitions
from budgetguard.ledger.admission import Admission
from budgetguard.ledger.asks import Ask
from budgetguard.ledger.schema import TABLES, Record
from budgetguard.money import NANO
from budgetguard.reports.replay import guarded, history, labelled, read_history, read_proposals, replay
from budgetguard.testing import Reply
from tests.support import ROOT, Clock, D, chat, outcome

DAY = 86400
NOON = datetime(2026, 3, 2, 12, tzinfo=UTC).timestamp()
DOLLAR_A_DAY = {"service": {"daily": "$1"}}
TOKENS = {"hold": 0, "output_price": "$100"}  # a dollar buys 10,000


def write(*lines):
    path = Path("proposals.jsonl")
    texts = (line if isinstance(line, str) else json.dumps({"at": 0, **line}) for line in lines)
    path.write_text("\n".join(texts), encoding="utf-8")
    return path


def play(*lines, **settings):
    config = load_config(DOLLAR_A_DAY | settings)
    return replay(read_proposals(write(*lines), config), config)


def play_history(guard, since=None, until=None, **settings):
    config = load_config(settings)
    return replay(read_history(guard.ledger, config, since, until), config)


def usd(amount):
    return {"USD": D(amount)}


def test_overlapping_proposals_leak_only_through_check_then_spend():
    report = play(*[{"hold": 0.4, "cost": 0.4, "seconds": 5}] * 3)
    ours, naive = report.budgetguard, report.check_then_spend
    assert (report.requests, report.affordable) == (3, 2)
    assert (ours.liability, ours.leakage, ours.refused, ours.lock_up) == (usd("0.8"), {}, 1, 0)
    [leak] = naive.leaks
    assert (leak.budget, leak.period, leak.liability, leak.leakage) == (
        "service",
        "daily",
        D("1.2"),
        D("0.2"),
    )


def test_check_then_spend_stops_once_it_has_the_receipts():
    lost = {"hold": 1, "cost": 1, "outcome": "unknown", "receipt_seconds": 100}
    report = play(lost, {"at": 99, "hold": 1, "cost": 0.3}, {"at": 100, "hold": 1, "cost": 0.4})
    assert (report.check_then_spend.leakage, report.check_then_spend.refused) == (usd("0.3"), 1)


def test_an_overrun_leaks_in_the_window_that_reserved_and_counts_once():
    late = {"at": DAY - 1, "tenant": "a", "hold": 0.5, "cost": 1.5, "seconds": 60}
    fresh = {"at": DAY + 100, "tenant": "a", "hold": 0.5, "cost": 0.5}
    ours = play(late, fresh, tenants={"a": {"daily": "$0.75"}}).budgetguard
    assert [(leak.starts_at.day, leak.leakage) for leak in ours.leaks] == [(1, D("0.75")), (1, D("0.5"))]
    assert (ours.leakage, ours.refused) == (usd("0.75"), 0)


@pytest.mark.parametrize(("wait", "lock_up", "longest"), [(30, 0, 19), (5, 0.5, 5)])
def test_a_call_waits_on_the_simulated_clock(wait, lock_up, longest):
    call = {"hold": 0.8, "cost": 0.1, "seconds": 20}
    ours = play(call, {**call, "at": 1}, wait_seconds=wait).budgetguard
    assert (ours.lock_up, ours.waited, ours.longest_wait_seconds) == (lock_up, 1, longest)


def test_waiters_go_before_a_newcomer():
    first, waiter = {"hold": 1, "cost": 0, "seconds": 10}, {"at": 1, "hold": 0.9, "cost": 0.9}
    assert play(first, waiter, {"at": 10, "hold": 0.8, "cost": 0.8}).budgetguard.liability == usd("0.9")


def test_a_waiter_goes_when_the_window_turns():
    slow = {"at": DAY - 10.1, "hold": 1, "cost": 1, "seconds": 600}
    ours = play(slow, {"at": DAY - 3.3, "hold": 1, "cost": 1}).budgetguard
    assert (ours.liability, ours.leakage, round(ours.longest_wait_seconds, 1)) == (usd("2"), {}, 3.3)


def test_an_answer_cut_by_a_lowered_cap_is_counted():
    # The hold is at twice the rate that is billed, so the whole answer would have fitted.
    long = {**TOKENS, "output_tokens": 16_000, "cost": 0.8}
    ours = play(long).budgetguard
    assert (ours.lowered, ours.cut, ours.liability) == (1, 1, usd("0.5"))
    assert (ours.lock_up, ours.lock_up_with_cut) == (0, 1)
    assert play(long, lower_to_fit=False).budgetguard.locked_by == {"service daily cap": 1}


@pytest.mark.parametrize("setting", ["default_output_tokens", "max_output_tokens"])
def test_the_configured_output_cap_applies(setting):
    ours = play({**TOKENS, "output_tokens": 2000, "cost": 0.2}, **{setting: 1000}).budgetguard
    assert (ours.lowered, ours.cut, ours.liability) == (0, 1, usd("0.1"))


def test_counting_tightens_a_hold_and_shrinks_an_unknown():
    lost = {"hold": 0.9, "counted_hold": 0.3, "cost": 0.1, "outcome": "unknown"}
    report = play(lost, {"at": 1, "hold": 2, "counted_hold": 0.7, "cost": 0.1})
    assert (report.unknown, report.budgetguard.refused) == (usd("0.3"), 0)


def test_an_unknown_locks_money_up_until_its_receipt_even_after_aging():
    lost, call = {"hold": 0.9, "cost": 0.1, "outcome": "unknown"}, {"hold": 0.5, "cost": 0.1}
    calls = [{**call, "at": 200}, {**call, "at": 400}]
    never = play(lost, *calls, assume_spent_seconds=100)
    assert (never.budgetguard.affordable_refused, never.unknown, never.assumed) == (2, {}, usd("0.9"))
    late = play({**lost, "receipt_seconds": 300}, *calls, assume_spent_seconds=100)
    assert (late.budgetguard.affordable_refused, late.assumed) == (1, {})


def test_retries_are_one_request_and_one_task_that_a_refusal_ends():
    lost = {"hold": 0.3, "cost": 0, "outcome": "unknown"}
    attempts = (
        {**lost, "id": 1},
        {**lost, "at": 1, "id": 2, "retry_of": 1},
        {"at": 2, "retry_of": 2, "hold": 0.1, "cost": 0.1},
    )
    report = play(*attempts, tasks={"cap": "$0.50"})
    assert (report.requests, report.budgetguard.locked_by) == (1, {"task cap": 1})
    assert report.budgetguard.liability == {}


def test_a_free_failure_does_not_thin_out_the_lock_up():
    report = play({"hold": 0.1, "cost": 0, "outcome": "released"}, {"hold": 2, "cost": 0.1})
    assert (report.affordable, report.budgetguard.lock_up) == (1, 1)


def test_affordable_requests_fit_together_not_only_one_by_one():
    assert play(*[{"hold": 2, "cost": 0.3}] * 10).affordable == 3


def test_a_shadow_configuration_is_replayed_as_enforced():
    report = play({"hold": 0.1, "cost": 0.1}, mode="shadow", tenants={"*": {"daily": 1}})
    assert report.budgetguard.locked_by == {"Unattributed": 1}


@pytest.mark.parametrize("seed", range(3))
def test_nothing_leaks_while_costs_stay_within_their_holds(seed):
    luck, lines = random.Random(seed), []
    for _ in range(400):
        tokens, fixed = luck.randrange(3000), luck.randrange(10) / 100
        line = {"at": luck.uniform(3000, 4200), "tenant": luck.choice("abc"), "seconds": luck.uniform(0, 90)}
        line |= {**TOKENS, "hold": fixed, "output_tokens": tokens, "cost": round(fixed + tokens / 1e4, 4)}
        lines.append(line | ({"outcome": "unknown", "receipt_seconds": 300} if luck.random() < 0.2 else {}))
    report = play(*lines, service={"daily": 20}, tenants={"*": {"hourly": 4, "per_call": 0.3}})
    assert report.budgetguard.leaks == ()
    assert report.budgetguard.cut and report.budgetguard.waited and report.check_then_spend.leaks


def dump(guard):
    guard.ledger.catch_up()
    return guard.ledger.database.read(
        lambda connection: [set(map(str, connection.execute(table.select()))) for table in TABLES.values()]
    )


def test_shadow_history_is_replayed_and_the_ledger_left_alone(both_databases, make_guard, gpt, provider):
    guard = make_guard(mode="shadow", lower_to_fit=False, **DOLLAR_A_DAY)
    clock, client = Clock(guard, NOON), gpt(guard)
    provider.reply = Reply(input_tokens=10, output_tokens=40_000)
    for _ in range(4):
        chat(client, max_tokens=40_000)
        clock.now += 60
    before = dump(guard)
    report = play_history(guard, lower_to_fit=False, **DOLLAR_A_DAY)
    assert (report.affordable, report.budgetguard.refused, report.budgetguard.leakage) == (2, 2, {})
    assert report.check_then_spend.leakage == usd("0.20003")
    assert play_history(guard).budgetguard.liability == {"USD": provider.bill}
    assert dump(guard) == before


def test_history_keeps_late_receipts_refunds_and_unknowns(both_databases, guard):
    clock = Clock(guard, NOON)
    late = guard.reserve("late", "$0.90").submit().mark_unknown()
    clock.now += 100
    guard.reserve("meanwhile", "$0.20").submit().settle("$0.20")
    clock.now += 100
    late.settle("$0.90")
    clock.now += 100
    late.refund("$0.60", key="refund")
    clock.now += 100
    guard.reserve("after", "$0.50").submit().settle("$0.40")
    clock.now += 100
    guard.reserve("never sent", "$0.10").release()
    guard.reserve("lost", "$0.25").submit().mark_unknown()
    report = play_history(guard, service={"daily": "$1.05"}, approvals={"above": "$0.01"})
    assert (report.proposals, report.affordable, report.unproven) == (5, 3, 1)
    assert (report.budgetguard.affordable_refused, report.unknown) == (1, usd("0.25"))
    assert report.budgetguard.liability == usd("0.95")


def test_history_is_lowered_by_the_ask_that_it_recorded(both_databases, guard):
    ask = Ask(10**8 * NANO, 10**5 * NANO, 100_000, 100_001, 256)
    details = {"ask": [str(ask.fixed), *ask[1:5]], "items": [("m", "output", 12_000, 5e4)]}
    guard.ledger.run(Admission(Record("op", "call", "USD", details=details), ask, (), 600))
    guard.ledger.run(lambda tx: transitions.settle(tx, tx.get(Record, "op"), 7 * 10**8))
    ours = play_history(guard, **DOLLAR_A_DAY).budgetguard
    assert (ours.lowered, ours.cut, ours.liability) == (1, 1, usd("0.55"))  # 9,000 of its 12,000 tokens


def test_a_replay_under_the_same_caps_admits_what_the_guard_admitted(make_guard, gpt, provider):
    guard = make_guard(lower_to_fit=False, **DOLLAR_A_DAY)
    clock, client = Clock(guard, NOON), gpt(guard)
    provider.reply = Reply(output_tokens=5000)
    provider.script(Reply(status=502), Reply(status=503))
    while not isinstance(outcome(lambda: chat(client)), BudgetExceeded):
        clock.now += 10
    report = play_history(guard, lower_to_fit=False, **DOLLAR_A_DAY)
    balance = guard.balance()
    assert (report.budgetguard.refused, report.unknown) == (0, usd(balance.unknown))
    assert report.budgetguard.liability == usd(balance.spent + balance.unknown)
    assert play_history(guard, lower_to_fit=False, service={"daily": "$0.90"}).budgetguard.refused


def test_a_task_keeps_its_own_cap_but_not_the_old_files(make_guard):
    guard = make_guard(tasks={"cap": "$2"})
    for cap in (None, "$3"):
        with guard.task(cap=cap), guard.task():
            guard.reserve(f"under {cap}", "$1").settle("$1" if cap else "$0.90")
    ours = play_history(guard, tasks={"cap": "$0.95"}).budgetguard
    assert (ours.locked_by, ours.liability) == ({"task cap": 1}, usd("1"))


def test_outside_spend_counts_and_days_can_be_chosen(guard, monkeypatch):
    clock = Clock(guard, NOON)
    outside = Record("outside", "import", "USD", hold=2 * NANO)
    guard.ledger.run(lambda tx: transitions.record_spend(tx, [outside], None, None))
    for key in ("today", "tomorrow"):
        clock.now += 60
        guard.reserve(key, "$0.50").settle("$0.50")
        clock.now += DAY
    first = play_history(guard, until=date(2026, 3, 2), **DOLLAR_A_DAY)
    assert (first.requests, first.budgetguard.refused, first.budgetguard.leakage) == (1, 1, usd("1"))
    monkeypatch.setattr(history, "MOST_PROPOSALS", 2)
    assert play_history(guard, since=date(2026, 3, 3)).proposals == 1
    with pytest.raises(ConfigError, match="at most 2 operations, not 3"):
        play_history(guard)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "one whole JSON object"),
        ("x" * 20_000, "over 10,000 characters"),
        ({"cots": 1}, "unknown field `cots`"),
        ({"cost": "1,5"}, "cost: '1,5' is not an amount"),
        ({"cost": "1 EUR"}, "mixes EUR and USD"),
        ({"at": "02/03/2026"}, "is not a time"),
        ({"at": NOON * 1000}, "is not a time"),
        ({"seconds": -1}, "`seconds`"),
        ({"tenant": ""}, "tenant must have"),
        ({"id": "a"}, "already used on line 1"),
        ({"retry_of": "b"}, "not the id of an earlier"),
        ({"outcome": "released"}, "costs nothing"),
        ({"receipt_seconds": 1}, "needs the outcome"),
        ({"outcome": "unknown", "seconds": 2, "receipt_seconds": 1}, "below seconds"),
        ({"counted_hold": 2}, "above hold"),
        ({"output_tokens": 5}, "need output_price"),
        ({"output_price": 5}, "needs output_tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_with_its_cause(line, cause):
    good = {"hold": 1, "cost": 1}
    with pytest.raises(ConfigError, match=f"line 3: .*{cause}"):
        play({**good, "id": "a"}, "", line if isinstance(line, str) else good | line)


def test_files_as_people_save_them(caplog):
    config = load_config({"timezone": "Europe/Berlin"})
    lines = [
        {"at": "2026-03-02 13:00", "tenant": "acme"},
        {"at": str(NOON), "tenant": "Acme ", "seconds": "2"},
    ]
    text = "".join(json.dumps({"hold": "$1", "cost": 1, **line}) + "\r\n\r\n" for line in lines)
    (path := write()).write_bytes(text.encode("utf-8-sig"))
    assert [proposal.at for proposal in read_proposals(path, config)] == [NOON, NOON]
    assert "'acme' and 'Acme ' look alike" in caplog.text
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        read_proposals(path, config)


@pytest.mark.parametrize(("module", "limit"), [(labelled, "MOST_PROPOSALS"), (guarded, "MOST_WAITING")])
def test_a_replay_past_its_limits_is_refused(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(ConfigError, match=r"line [34]"):
        play(*[{"hold": 1, "cost": 0.1, "seconds": 5}] * 4)


def run(*arguments):
    app = typer.Typer()
    app.callback()(locate)
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_the_command_prints_the_example_as_the_docs_show_it():
    Path("new.toml").write_text('[tenants."*"]\ndaily = "$1"')
    printed = run("replay", ROOT / "examples/proposals.jsonl", "--against", "new.toml")
    assert "\n".join(map(str.rstrip, printed.splitlines())) in (ROOT / "docs/replay.md").read_text()
    assert [path.name for path in Path().iterdir()] == ["new.toml"]


def test_the_command_replays_history_and_keeps_names_as_text(guard, ledger):
    with guard.task(tenant="[red]\x1b[2J"):
        guard.reserve("overrun", "$1").settle("$3")
    guard.close()
    Path("budgetguard.toml").write_text('[tenants."*"]\ntotal = "$1"')
    printed = run("--ledger", ledger, "replay")
    assert r"[red]\x1b[2J" in printed and "\x1b" not in printed
    assert json.loads(run("--ledger", ledger, "replay", "--json"))["budgetguard"]["leakage"] == {"USD": "2"}
    with pytest.raises(LedgerUnavailable, match="no ledger"):
        run("replay")
    assert not Path("budgetguard.db").exists()


def test_the_benchmarks_traffic_meets_its_caps_and_leaks_nothing():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/lockup.py"))
    benchmark["measure"].__globals__.update(TENANTS=4, CAPS={"tenants": {"*": {"daily": "$1"}}})
    report = benchmark["measure"](benchmark["SCENARIOS"][2], 1, Path("day.jsonl"))
    assert report.budgetguard.leaks == ()
    assert report.check_then_spend.leaks and report.unknown and report.affordable < report.requests
