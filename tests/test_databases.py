"""What is particular to each database."""

import logging
import os
import signal
import sqlite3
import threading
import time

import pytest

from budgetguard import LedgerUnavailable
from budgetguard.testing import Reply
from tests.postgres import PASSWORD, find_program, free_port
from tests.support import chat, eventually, in_threads, outcome, require, used


def test_sqlite_waits_for_the_disk_for_holds_and_overruns_only(guard, gpt, provider):
    guard.set_cap(5)
    statements = []
    guard.ledger._writer._connection.set_trace_callback(statements.append)
    provider.script(Reply(), Reply(output_tokens=900, fault="ignore_cap"))
    chat(gpt(guard), max_tokens=200)
    chat(gpt(guard), max_tokens=200)
    level, levels = "FULL", []
    for statement in statements:
        level = statement.split()[-1] if statement.startswith("PRAGMA synchronous") else level
        levels += [level] * (statement == "COMMIT")
    assert levels == ["FULL", "NORMAL", "FULL", "FULL"]


def test_sqlite_that_stays_locked_refuses_with_the_cause(make_guard, ledger):
    guard = make_guard(ledger_timeout_seconds=0.3)
    guard.set_cap(5)
    (other := sqlite3.connect(ledger)).execute("BEGIN IMMEDIATE")
    with pytest.raises(LedgerUnavailable, match="busy"):
        guard.reserve("k", 1)
    assert guard.balance().available == 5  # reads go on
    other.close()


def test_postgres_stopped_in_mid_run_ends_equal_to_the_bill(postgres, make_guard, gpt, provider, caplog):
    guard, done, results = make_guard(ledger=postgres.new_database()), threading.Event(), []
    provider.reply, client = Reply(delay=0.1), gpt(guard)

    def keep_calling(_):
        while not done.is_set():
            results.append(type(outcome(lambda: chat(client, max_tokens=200))).__name__)

    (workers := threading.Thread(target=in_threads, args=(8, keep_calling))).start()
    try:
        eventually(lambda: len(results) > 20)
        postgres.stop()
        try:
            eventually(lambda: results.count("LedgerUnavailable") >= 8)
        finally:
            postgres.start()
        eventually(lambda: results[-5:] == ["ChatCompletion"] * 5)
    finally:
        done.set()
        workers.join()
    assert set(results) == {"ChatCompletion", "LedgerUnavailable"}
    assert results.count("ChatCompletion") == len(provider.requests)
    eventually(lambda: used(guard.balance()) == (provider.bill, 0, 0))
    assert guard.audit().ok
    assert "keeps its hold" in caplog.text and PASSWORD not in caplog.text


def test_reservations_work_through_pgbouncer_in_transaction_mode(postgres, make_guard):
    require(find_program("pgbouncer"), "PgBouncer")
    url = postgres.through_pgbouncer(postgres.new_database())
    guards = [make_guard(ledger=url, service={"total": 50}) for _ in range(5)]
    results = in_threads(60, lambda n: guards[n % 5].reserve(f"k{n}", 1).submit().settle(1).state)
    assert results.count("settled") == 50
    assert guards[0].balance().spent == 50
    assert guards[0].audit().ok


def test_machines_with_skewed_clocks_agree_on_the_period(postgres, make_guard, monkeypatch):
    guard = make_guard(ledger=postgres.new_database(), service={"monthly": 5})
    guard.reserve("a", 5).settle(5)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 40 * 86400)
    assert type(outcome(guard.reserve, "b", 1)).__name__ == "BudgetExceeded"


def test_no_message_shows_the_password(postgres, make_guard, caplog):
    caplog.set_level(logging.DEBUG)
    for url in (
        postgres.url(port=free_port()),
        postgres.url("missing"),
        f"postgresql://127.0.0.1:{free_port()}/x?password={PASSWORD}",
    ):
        guard = make_guard(ledger=url, ledger_timeout_seconds=0.1)
        for error in (outcome(guard.reserve, "k", 1), outcome(guard.balance)):
            assert isinstance(error, LedgerUnavailable) and error.__cause__ is None
            assert PASSWORD not in str(error) + repr(guard.config) + caplog.text


def test_a_database_that_hangs_withholds_no_paid_answer(postgres, make_guard, gpt, provider):
    guard = make_guard(ledger=postgres.new_database(), ledger_timeout_seconds=0.5)
    guard.set_cap(5)
    backend = guard.ledger._writer._connection.info.backend_pid
    provider.on_request = lambda _: os.kill(backend, signal.SIGSTOP)
    try:
        assert chat(gpt(guard)).choices
        with pytest.raises(LedgerUnavailable, match="does not answer"):
            chat(gpt(guard))
    finally:
        os.kill(backend, signal.SIGCONT)
    eventually(lambda: used(guard.balance()) == (provider.bill, 0, 0))
