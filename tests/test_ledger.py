"""The ledger's rules, on both databases."""

import asyncio
import os
import signal
import threading
import time
from datetime import UTC, datetime, timedelta

import openai
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from budgetguard import BudgetExceeded, ConfigError, Guard, LedgerUnavailable, Unattributed
from budgetguard.concurrency import BLOCKING, finish
from budgetguard.ledger import schema
from budgetguard.testing import Reply
from tests.support import Clock, D, chat, eventually, in_processes, in_threads, outcome, records, states, used

pytestmark = pytest.mark.usefixtures("both_databases")


def at(text):
    return datetime.fromisoformat(text).timestamp()


def spend(guard, key, amount, **identity):
    with guard.task(**identity):
        return guard.reserve(key, amount).submit().settle(amount)


def execute(guard, statement):
    guard.ledger.database.exclusively("test", lambda connection: connection.execute(statement))


def test_the_migration_builds_the_schema_that_the_code_uses(guard):
    def is_ours(name, kind, _):
        return kind != "index" and (kind != "table" or name in schema.metadata.tables)

    def differences(connection):
        context = MigrationContext.configure(connection, opts={"include_name": is_ours})
        return compare_metadata(context, schema.metadata), sa.inspect(connection).get_table_names()

    found, tables = guard.ledger.database.read(differences)
    assert found == []
    assert all(name.startswith("budgetguard_") for name in tables)


def test_a_ledger_of_a_newer_format_is_refused_untouched(make_guard):
    guard = make_guard()
    spend(guard, "a", 1)
    execute(guard, sa.text("UPDATE budgetguard_version SET version_num = '9999'"))
    for use in (lambda g: g.reserve("b", 1), Guard.balance):
        with pytest.raises(LedgerUnavailable, match="newer"):
            use(make_guard(ledger_timeout_seconds=0.1))
    assert len(records(guard)) == 1


def reserve_many(config, ledger, number):
    guard = Guard(config, ledger=ledger)
    results = []
    for step in range(12):
        with guard.task(tenant=f"t{(number + step) % 3}", user=f"u{step % 2}", cost_center=f"c{number % 2}"):
            results.append(
                outcome(lambda step=step: guard.reserve(f"{number}-{step}", 1).submit().settle(1).state)
            )
    return [result if isinstance(result, str) else type(result).__name__ for result in results]


def test_16_processes_over_overlapping_new_scopes_admit_an_exact_count(ledger, guard):
    config = {"tenants": {"*": {"total": 30}, "t0": {"total": 10}}, "users": {"*": {"total": 25}}}
    results = [
        r for part in in_processes(reserve_many, [(config, ledger, n) for n in range(16)]) for r in part
    ]
    assert (results.count("settled"), results.count("BudgetExceeded")) == (70, 16 * 12 - 70)
    assert [guard.balance(tenant=f"t{n}").spent for n in range(3)] == [10, 30, 30]
    assert guard.audit().ok


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_share_the_ledger_of_a_busy_parent(guard):
    guard.set_cap(1000)
    stop, made = threading.Event(), []

    def keep_busy():
        while not stop.is_set():
            made.append(guard.reserve(f"parent-{len(made)}", 0).settle(0) and guard.balance())

    (busy := threading.Thread(target=keep_busy)).start()
    children = []
    for number in range(4):
        if (pid := os.fork()) == 0:
            try:
                in_threads(
                    3, lambda n, number=number: [spend(guard, f"{number}-{n}-{i}", 1) for i in range(5)]
                )
            finally:
                os._exit(0)
        children.append(pid)
    stop.set()
    busy.join()
    guard.close()  # which must not take the children's commits with it
    for pid in children:
        os.waitpid(pid, 0)
    assert guard.balance().spent == 60
    assert guard.audit().ok


def test_a_refusal_changes_no_budget(make_guard):
    guard = make_guard(service={"daily": 100}, tenants={"*": {"daily": 5}})
    with guard.task(tenant="acme", cap=50) as job, pytest.raises(BudgetExceeded, match="tenant 'acme'"):
        guard.reserve("big", 6)
    assert used(guard.balance()) == used(job.balance()) == (0, 0, 0)


def test_one_callers_failure_does_not_fail_those_who_commit_with_it(guard):
    guard.set_cap(3)

    def broken(tx):
        tx.save(schema.Day("bad", "day", "USD", 2**70))

    def work(number):
        return finish(guard.ledger.write(BLOCKING, broken)) if number == 3 else guard.reserve(f"k{number}", 1)

    with guard.ledger.database.lock:  # so they all queue up
        batch = threading.Thread(target=lambda: results.extend(in_threads(8, work)))
        results = []
        batch.start()
        eventually(lambda: guard.ledger._writer._queue.qsize() == 7)
    batch.join()
    kinds = [type(result).__name__ for result in results]
    assert (kinds.count("Operation"), kinds.count("BudgetExceeded")) == (3, 4)
    assert guard.audit().ok


@pytest.mark.parametrize("committed", [False, True], ids=["rolled back", "committed unseen"])
def test_a_transaction_that_fails_halfway_counts_once(guard, gpt, provider, monkeypatch, committed):
    dialect, failures = guard.ledger.database.dialect, []
    commit = dialect.commit

    class Dying:
        def __init__(self, cursor):
            self.executemany = cursor.executemany
            self.execute = lambda text, *values: cursor.execute(
                text.removesuffix("COMMIT") or "SELECT 1", *values
            )

    def fail_every_other_time(cursor, changes):
        failures.append(len(failures) % 2 == 0)
        commit(Dying(cursor) if failures[-1] and not committed else cursor, changes)
        if failures[-1]:
            raise ConnectionResetError

    monkeypatch.setattr(dialect, "commit", fail_every_other_time)
    with guard.task(tenant="acme", user="u", max_steps=2) as job:
        chat(gpt(guard))
        guard.reserve("k", 1).submit().settle(1).refund("0.5", key="r")
        monkeypatch.undo()
    assert failures.count(True) >= 6
    assert len(provider.requests) == 1
    for balance in (guard.balance(), guard.balance(tenant="acme", user="u"), job.balance()):
        assert used(balance) == (provider.bill + D("0.5"), 0, 0)
    assert guard.audit().ok


def test_a_paid_answer_is_delivered_while_the_ledger_is_down(make_guard, gpt, provider, monkeypatch):
    guard = make_guard(ledger_timeout_seconds=0.2)

    def down(*_, durable):
        raise ConnectionRefusedError

    provider.on_request = lambda _: monkeypatch.setattr(guard.ledger.database.dialect, "begin", down)
    assert chat(gpt(guard)).choices
    with pytest.raises(LedgerUnavailable):
        chat(gpt(guard))
    assert states(guard) == ["submitted"]
    monkeypatch.undo()
    eventually(lambda: used(guard.balance()) == (provider.bill, 0, 0))


def test_the_hold_is_committed_and_no_lock_is_held_while_the_provider_works(make_guard, gpt, provider):
    guard, other, seen = make_guard(), make_guard(ledger_timeout_seconds=1), []
    provider.on_request = lambda _: seen.append((states(other), other.set_cap(5)))
    chat(gpt(guard))
    assert seen == [(["submitted"], None)]


def test_the_event_loop_runs_while_the_ledger_is_locked(make_guard, gpt):
    guard, other, locked, unlock = make_guard(), make_guard(), threading.Event(), threading.Event()

    async def call_and_unlock():
        async with guard.task(id="job"):
            await asyncio.sleep(0)
            threading.Thread(
                target=other.ledger.run, args=(lambda _: (locked.set(), unlock.wait(20)),)
            ).start()
            locked.wait()
            call = asyncio.create_task(chat(gpt(guard, openai.AsyncOpenAI)))
            await asyncio.sleep(0.5)  # it returns only if the call does not block the loop
            assert not call.done()
            unlock.set()
            await call

    asyncio.run(call_and_unlock())
    assert states(guard) == ["settled"]


def test_a_used_up_day_ends_at_local_midnight_with_no_job(make_guard):
    guard = make_guard(timezone="Asia/Shanghai", service={"daily": 10, "monthly": 100})
    clock = Clock(guard, at("2031-03-04T23:59:58+08:00"))
    late = guard.reserve("late", 10).submit()
    assert guard.balance().resets_at == datetime.fromisoformat("2031-03-05T00:00+08:00")
    with pytest.raises(BudgetExceeded):
        guard.reserve("more", 1)
    clock.now += 3
    guard.reserve("more", 1)
    late.settle(9)  # where it reserved
    assert used(guard.balance(period="daily")) == (0, 1, 0)
    assert used(guard.balance(period="monthly")) == (9, 1, 0)
    assert guard.audit().ok


@pytest.mark.parametrize(
    ("now", "period", "end"),
    [
        ("2031-03-30T00:30+01:00", "daily", "2031-03-31T00:00+02:00"),  # a day of 23 hours
        ("2031-10-26T23:30+01:00", "daily", "2031-10-27T00:00+01:00"),  # and one of 25
        ("2031-10-26T02:30+02:00", "hourly", "2031-10-26T02:00+01:00"),
        ("2031-10-26T02:30+01:00", "hourly", "2031-10-26T03:00+01:00"),
        ("2031-10-26T12:00+01:00", "weekly", "2031-10-27T00:00+01:00"),
        ("2031-12-31T12:00+01:00", "monthly", "2032-01-01T00:00+01:00"),
    ],
)
def test_periods_turn_by_the_local_calendar(make_guard, now, period, end):
    guard = make_guard(timezone="Europe/Berlin")
    Clock(guard, at(now))
    assert guard.balance(period=period).resets_at.timestamp() == at(end)


def test_a_clock_that_steps_back_frees_nothing(make_guard):
    guard = make_guard(service={"daily": 10})
    clock = Clock(guard, at("2031-03-05T00:00:01+00:00"))
    spend(guard, "a", 6)
    clock.now -= 5
    spend(guard, "b", 4)
    assert guard.balance().available == 0
    assert guard.audit().ok


def test_balance_shows_the_period_with_least_available(make_guard):
    guard = make_guard(tenants={"*": {"hourly": 9, "daily": 5, "total": 7, "owner": "sales"}})
    spend(guard, "a", 2, tenant="new")
    balance = guard.balance(tenant="new")
    assert (balance.period, balance.cap, balance.available, balance.owner) == ("daily", 5, 3, "sales")
    assert guard.balance(tenant="new", period="weekly").available is None
    with pytest.raises(ConfigError, match="yearly"):
        guard.balance(period="yearly")


def test_a_cap_set_in_mid_period_counts_what_is_spent_in_every_process(make_guard):
    guard, other = make_guard(), make_guard()
    spend(guard, "a", 4, tenant="acme", user="u")
    other.set_cap(5, tenant="acme", user="u", period="weekly", by="billing", reason="plan")
    with pytest.raises(BudgetExceeded, match=r"weekly cap of \$5\.00 for user 'u' of tenant 'acme'"):
        spend(guard, "b", 2, tenant="acme", user="u")
    spend(guard, "b", 2, tenant="other", user="u")
    [entry] = guard.ledger.database.read(lambda c: c.execute(schema.entries_of("user:4:acme:u")).all())
    assert (entry.action, entry.by, entry.reason) == ("weekly cap set to $5.00", "billing", "plan")


def test_a_top_up_ends_and_the_lasting_cap_returns(make_guard):
    guard = make_guard(tenants={"acme": {"total": 1}})
    clock = Clock(guard)
    guard.set_cap(2, tenant="acme")
    guard.set_cap(9, tenant="acme", until=datetime.now(UTC) + timedelta(hours=1))
    assert guard.balance(tenant="acme").cap == 9
    clock.now += 3700
    assert guard.balance(tenant="acme").cap == 2
    guard.set_cap(None, tenant="acme")
    assert guard.balance(tenant="acme").cap is None
    guard.admin.clear_caps(tenant="acme")
    assert guard.balance(tenant="acme").cap == 1


def test_where_tenants_are_capped_every_call_needs_a_covered_one(make_guard):
    guard = make_guard(tenants={"acme": {"daily": 5}})
    for identity in ({}, {"tenant": "stranger"}):
        with pytest.raises(Unattributed):
            spend(guard, "a", 1, **identity)
    guard.set_cap(5, tenant="stranger")
    spend(guard, "a", 1, tenant="stranger")
    spend(make_guard(tenants={"acme": {"daily": 5}}, allow_unattributed=True), "a", 1)
    assert guard.balance().spent == 2


def test_a_per_call_cap_lowers_one_call_and_never_adds_up(make_guard, gpt, provider):
    guard = make_guard(service={"per_call": "$0.01"})
    for _ in range(12):
        chat(gpt(guard))
    assert all(9_900_000 < record.hold <= 10_000_000 for record in records(guard))
    with pytest.raises(BudgetExceeded, match="per-call"):
        guard.reserve("k", "$0.02")


def test_a_models_budget_covers_its_snapshots_and_aliases(make_guard, gpt):
    guard = make_guard(models={"gpt-4o": {"daily": 0}}, prices={"prod": {"same_as": "gpt-4o"}})
    for model in ("gpt-4o", "GPT-4o-2024-08-06", "prod"):
        with pytest.raises(BudgetExceeded, match="model 'gpt-4o'"):
            chat(gpt(guard), model=model)


def test_different_names_never_share_a_budget(guard):
    names = [
        ("a:b", "c"),
        ("a", "b:c"),
        ("a", "B:c"),
        ("a ", "b:c"),
        ("é", "*"),
        ("e\u0301", "*"),
        (None, "1:a:b:c"),
    ]
    names += [("'; --%s\\", '"'), ("😀" * 256, "🙂" * 256), ("x:USD", "#")]
    for number, (tenant, user) in enumerate(names):
        spend(guard, f"k{number}", number + 1, tenant=tenant, user=user, id=f"{tenant}|{user}"[:256])
    assert [guard.balance(tenant=t, user=u).spent for t, u in names] == list(range(1, len(names) + 1))
    assert guard.audit().ok
    for bad in ("", "x" * 257, "a\0b", "\ud800", 42):
        with pytest.raises(ConfigError, match="tenant"):
            guard.task(tenant=bad)


def wait_in_line(guard, work, results):
    waiting = len(guard.ledger._writer._waiting)
    (thread := threading.Thread(target=lambda: results.append(outcome(work)))).start()
    eventually(lambda: len(guard.ledger._writer._waiting) > waiting)
    return thread


def test_waiters_are_served_in_order(guard):
    guard.set_cap(1)
    holder, served = guard.reserve("first", 1), []
    threads = [
        wait_in_line(guard, lambda n=n: guard.reserve(f"k{n}", 1, wait=30).release().id, served)
        for n in range(5)
    ]
    holder.release()
    for thread in threads:
        thread.join()
    assert [record.name for record in records(guard)] == ["first", "k0", "k1", "k2", "k3", "k4"]


@pytest.mark.parametrize("how", ["release", "raise the cap", "stop"])
def test_another_process_wakes_a_waiter(make_guard, how):
    guard, other, results = make_guard(), make_guard(), []
    other.set_cap(1)
    holder = other.reserve("first", 1)
    thread = wait_in_line(guard, lambda: guard.reserve("second", 1, wait=600), results)
    {"release": holder.release, "raise the cap": lambda: other.set_cap(2), "stop": other.admin.stop}[how]()
    thread.join(30)
    assert type(results[0]).__name__ == ("Cancelled" if how == "stop" else "Operation")


def test_waiting_writes_nothing_and_ends_by_lowering_the_cap(make_guard, gpt, provider, monkeypatch):
    guard = make_guard(service={"total": "$0.009"}, wait_seconds=1)
    provider.script(Reply(fault="stall"))
    in_flight = chat(gpt(guard), max_tokens=500, stream=True)
    begin, transactions = guard.ledger.database.dialect.begin, []
    monkeypatch.setattr(
        guard.ledger.database.dialect, "begin", lambda *a, **k: transactions.append(1) or begin(*a, **k)
    )
    chat(gpt(guard), max_tokens=500)
    assert 256 <= provider.requests[1].body["max_tokens"] < 400
    assert len(transactions) <= 5
    in_flight.close()


def test_a_call_does_not_wait_for_money_that_only_a_purchase_holds(make_guard, gpt):
    guard = make_guard(service={"total": 1}, wait_seconds=10**6)
    guard.reserve("all", 1)
    with pytest.raises(BudgetExceeded):
        chat(gpt(guard))


def test_the_audit_finds_a_tampered_balance_and_a_lost_entry(make_guard):
    guard = make_guard()
    spend(guard, "a", 3, tenant="acme")
    assert guard.audit().ok
    execute(guard, schema.accounts.update().where(schema.accounts.c.kind == "tenant").values(pruned=1))
    assert "tenant:acme" in guard.audit().problems[0]
    execute(guard, schema.journal.delete().where(schema.journal.c.action == "settled"))
    assert "disagrees with its journal" in guard.audit().problems[0]


def test_pruning_drops_old_calls_and_keeps_balances_keys_and_the_audit(guard, gpt, provider):
    clock = Clock(guard, time.time() - 70 * 86400)
    with guard.task(tenant="acme"), guard.task():
        chat(gpt(guard))
    with guard.task(id="lasting", cap=5):
        chat(gpt(guard))
        guard.reserve("order", 1).settle(1)
    guard.ledger.catch_up()
    clock.now = time.time()
    chat(gpt(guard))
    before = guard.balance(), guard.balance(tenant="acme"), guard.balance(task="lasting")
    assert guard.admin.prune(datetime.now(UTC) + timedelta(days=1)) == 2  # never from an open period
    assert (guard.balance(), guard.balance(tenant="acme"), guard.balance(task="lasting")) == before
    assert guard.reserve("order", 1).state == "settled"
    assert guard.ledger.database.read(lambda c: c.scalars(sa.select(schema.tasks.c.key)).all()) == ["lasting"]
    assert guard.audit().ok


def test_a_signal_handler_can_cancel_in_the_middle_of_a_write(guard):
    def interrupted(tx):
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGUSR1)
        else:
            os.kill(os.getpid(), signal.SIGUSR1)

    with guard.task(id="job") as job:
        earlier = signal.signal(signal.SIGUSR1, lambda *_: job.cancel())
        try:
            guard.ledger.run(interrupted)
            eventually(lambda: job.cancelled)
        finally:
            signal.signal(signal.SIGUSR1, earlier)


def test_a_lifted_cap_keeps_its_period(make_guard):
    guard = make_guard(service={"daily": 5})
    guard.set_cap(None)
    guard.set_cap(20)
    assert (guard.balance().period, guard.balance().cap) == ("daily", 20)


def test_usage_that_arrives_after_a_persons_verdict_still_counts(guard, gpt, provider):
    provider.on_request = lambda _: guard.admin.settle(
        records(guard)[0].key, amount=0, by="ops", reason="guess"
    )
    chat(gpt(guard))
    assert guard.balance().spent == provider.bill > 0
