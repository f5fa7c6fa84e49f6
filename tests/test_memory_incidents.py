"""Quarantine, the report, deletion and expiry."""

import threading
from pathlib import Path

import pytest
import sqlalchemy as sa

from budgetguard import ConfigError, OperationConflict, Refused
from budgetguard.ledger import Ledger
from budgetguard.memory import Erased, Memory, deletion, quarantined, reading, words, writing
from budgetguard.memory.schema import metadata, totals
from tests.support import Clock, D, eventually, outcome
from tests.test_memory import ANN, BOB, DAY, count, note, texts

pytestmark = pytest.mark.usefixtures("both_databases")


def recalled(guard, owner=ANN):
    with guard.task(**owner):
        return texts(Memory(guard).recall())


def test_a_quarantine_follows_derivation_through_users_and_deleted_entries(guard):
    memory = Memory(guard)
    with guard.task(**ANN):
        page = note(memory, "page", source="evil")
        shared = note(memory, "shared", derived_from=[page], reach="tenant")
        note(memory, "clean")
    with guard.task(**BOB):
        last = note(memory, "bob's", derived_from=[shared])
    with guard.task(**ANN):
        memory.forget(page.id), memory.forget(shared.id)
    made = memory.quarantine(source="evil", reason="injection", by="sam")
    assert (made.entries, made.of, made.by) == (1, "source", "sam")
    assert (recalled(guard), recalled(guard, BOB)) == (["clean"], [])
    [shown] = quarantined(Ledger(guard.config, create=False))
    assert (shown.id, shown.user, shown.reason, shown.quarantined_at) == (
        last.id,
        "bob",
        "injection",
        made.at,
    )
    with pytest.raises(ConfigError, match=made.id):
        memory.lift(last.id)
    assert (memory.lift(made.id), memory.lift(made.id)) == (1, 0)
    assert (recalled(guard, BOB), quarantined(guard.ledger)) == (["bob's"], [])


def test_overlapping_quarantines_are_lifted_one_by_one(guard):
    memory = Memory(guard)
    with guard.task(**ANN):
        first, second = note(memory, "first"), note(memory, "second")
    memory.quarantine(first.id, reason="one")
    wide = memory.quarantine(source="web", reason="all")
    assert [(e.id, e.reason) for e in quarantined(guard.ledger)] == [(second.id, "all"), (first.id, "one")]
    assert [e.id for e in quarantined(guard.ledger, 1)] == [second.id]
    assert (memory.lift(wide.id), recalled(guard)) == (1, ["second"])
    assert (memory.lift(first.id), recalled(guard)) == (1, ["second", "first"])


def test_a_quarantined_source_or_task_writes_no_more(guard, monkeypatch):
    memory, other = Memory(guard), {"tenant": "other", "user": "ann"}
    for owner in (ANN, other):
        with guard.task(**owner):
            note(memory, "early", source="evil")
    by_source = memory.quarantine(source="evil", tenant="acme", reason="test")
    with guard.task(**other):
        note(memory, "late", source="evil")
    assert (recalled(guard), recalled(guard, other)) == ([], ["late", "early"])
    with guard.task(**ANN) as parent:
        with pytest.raises(Refused, match=by_source.id):
            note(memory, source="evil")
        note(memory, "parent's")
        with guard.task() as child, guard.task():
            note(memory, "grandchild's")
            by_task = memory.quarantine(task=child.id, reason="test")
            with pytest.raises(Refused, match="task is in quarantine"):
                note(memory)
        assert texts(memory.recall()) == ["parent's"]
        memory.lift(by_source.id), memory.lift(by_task.id)
        note(memory, source="evil")
    monkeypatch.setattr("budgetguard.memory.quarantine._PAGE", 2)
    assert memory.quarantine(task=parent.id, reason="test").entries == 3


def test_an_operators_typo_is_an_error(guard):
    memory = Memory(guard)
    for terms in ({}, {"id": "x"}, {"task": "x"}, {"id": "x", "source": "y"}, {"task": "x", "tenant": "y"}):
        assert isinstance(outcome(lambda terms=terms: memory.quarantine(**terms, reason="test")), ConfigError)
    for act in (memory.lift, memory.readers, memory.report, memory.delete):
        assert "There is no" in str(outcome(act, "x"))
    assert count(guard, "quarantines") == 0


@pytest.mark.parametrize("step", [(writing, "_insert"), (reading, "log_reads")], ids=["derive", "read"])
def test_a_quarantine_waits_for_a_derivation_or_read_in_progress(guard, monkeypatch, step):
    memory, made, real = Memory(guard), [], getattr(*step)
    operator = threading.Thread(target=lambda: made.append(memory.quarantine(page.id, reason="test")))
    database, is_busy, blocked = guard.ledger.database, guard.ledger.database.is_busy, threading.Event()
    monkeypatch.setattr(database, "is_busy", lambda error: blocked.set() or is_busy(error))

    def is_waiting():
        waiters = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted")
        return database.dialect.engine.name != "sqlite" and database.read(lambda c: c.scalar(waiters))

    def after_the_checks(*args):
        operator.start()
        eventually(lambda: made or blocked.is_set() or is_waiting())
        assert not made
        real(*args)

    with guard.task(**ANN) as task:
        page = note(memory)
        monkeypatch.setattr(*step, after_the_checks)
        note(memory, derived_from=[page]) if step[0] is writing else memory.recall()
        operator.join()
        assert isinstance(outcome(lambda: note(memory, derived_from=[page])), OperationConflict)
    assert (made[0].entries, memory.readers(page.id)) == ((2, []) if step[0] is writing else (1, [task.id]))


def test_the_report_names_readers_and_what_they_paid_afterwards(guard):
    memory = Memory(guard)

    def buy(key, amount):
        guard.reserve(key, amount).submit().settle(amount)

    with guard.task("writer", **ANN):
        page = note(memory, "poison")
        summary = note(memory, "digest", derived_from=[page])
        note(memory, "clean")
        memory.recall("clean")
        buy("by another task", "$64")
    with guard.task("reader", **ANN) as reader:
        buy("before", "$32")
        early = guard.reserve("reserved before", "$1")
        memory.recall("poison")
        early.submit().settle("$1")
        buy("between two reads", "$2")
        memory.recall("poison")
        with guard.task("child") as child:
            memory.fetch([summary.id])
            guard.reserve("by a child", "$4").submit().mark_unknown()
    with guard.task("exporter", **ANN) as exporter:
        memory.export()
    assert memory.readers(page.id) == [reader.id, exporter.id]
    report = memory.report(page.id)
    assert [(r.task, r.name, r.read, [o.name for o in r.operations]) for r in report.readers] == [
        (reader.id, "reader", (page.id,), ["reserved before", "between two reads", "by a child"]),
        (child.id, "child", (summary.id,), ["by a child"]),
        (exporter.id, "exporter", (page.id, summary.id), []),
    ]
    assert (texts(report.entries), report.spent) == (["poison", "digest"], {"USD": D(7)})
    before = guard.balance()
    made = memory.quarantine(page.id, reason="test")
    assert memory.delete(made.id) == 2
    after = memory.report(made.id)
    assert (after.entries, after.spent, guard.balance()) == ((), report.spent, before)


def test_evidence_outlives_expiry_and_its_owners_deletion(guard):
    memory, clock = Memory(guard), Clock(guard)
    with guard.task(**ANN) as task:
        page, _ = note(memory, "poison", ttl=10), note(memory)
        memory.recall()
        made = memory.quarantine(page.id, reason="test")
        with pytest.raises(OperationConflict, match="evidence"):
            memory.forget(page.id)
        assert memory.erase() == Erased(deleted=1, kept_as_evidence=1)
        assert [(entry.text, entry.quarantined) for entry in memory.export()] == [("poison", True)]
    clock.now += 1000 * DAY
    assert memory.prune() == 0
    assert (texts(memory.report(made.id).entries), memory.readers(page.id)) == (["poison"], [task.id])
    memory.lift(made.id)
    assert (recalled(guard), memory.prune()) == ([], 1)


def test_use_sweeps_what_has_expired_and_a_trace_lasts_while_it_is_needed(guard, monkeypatch):
    monkeypatch.setattr(deletion, "_ENTRIES_PER_SWEEP", 2)
    monkeypatch.setattr(deletion, "_READS_PER_SWEEP", 1)
    memory, clock = Memory(guard), Clock(guard)
    with guard.task(**ANN):
        chain = [note(memory, source="evil", ttl=10)]
        for ttl in (10, 10, 10, 500 * DAY):
            chain.append(note(memory, derived_from=chain[-1:], ttl=ttl))
        memory.recall(), memory.recall()
    assert count(guard, "reads") == 5
    clock.now += 10
    assert len(recalled(guard)) == 1
    clock.now += 60
    recalled(guard, BOB), recalled(guard, BOB)
    assert count(guard, "entries WHERE text IS NOT NULL") == 1
    clock.now += 91 * DAY
    memory.prune()
    made = memory.quarantine(source="evil", reason="test")
    assert (made.entries, count(guard, "reads")) == (1, 0)
    memory.lift(made.id)
    for days in (500, 91):
        clock.now += days * DAY
        memory.prune()
    assert [count(guard, table) for table in ("entries", "links", "totals", "holds")] == [0] * 4


def everything_stored(guard):
    """Every memory table; on PostgreSQL also the planner's samples, and on SQLite the files themselves."""

    def dump(connection):
        queries = [table.select() for table in metadata.tables.values()]
        if connection.dialect.name == "postgresql":
            queries.append(sa.text("SELECT s::text FROM pg_stats s WHERE tablename ~ 'budgetguard_memory'"))
        return repr([list(map(tuple, connection.execute(query))) for query in queries]).encode()

    files = [path.read_bytes() for path in Path().glob("ledger.db*") if not path.name.endswith("shm")]
    return b"".join([guard.ledger.database.read(dump), *files])


@pytest.mark.parametrize("how", ["forget", "erase", "delete", "expire"])
def test_deleted_text_is_gone(guard, how):
    memory, clock, database = Memory(guard), Clock(guard), guard.ledger.database
    with guard.task(**ANN):
        note(memory, "unrelated")
        secret = note(memory, "xylophone " * 1500, source="clinic.example", ttl=100)
        note(memory, "short xylophone", ttl=100) if how in ("erase", "expire") else None
        database.exclusively("test", lambda connection: connection.exec_driver_sql("ANALYZE"))
        salts = database.read(lambda connection: connection.scalars(sa.select(totals.c.salt)).all())
        assert b"xylophone" in everything_stored(guard)
        if how == "expire":
            clock.now += 100
            assert memory.prune() == 2
        else:
            memory.erase() if how == "erase" else getattr(memory, how)(secret.id)
        stored = everything_stored(guard)
        assert b"xylophon" not in stored and b"clinic" not in stored
        assert (b"unrelated" in stored, salts[0].encode() in stored) == (how != "erase",) * 2
        assert memory.recall("xylophone") == []
    if database.dialect.engine.name == "sqlite":  # where a word's digest lingers until the index is merged
        memory.prune()
        terms = [words.terms_of(words.stems_of("xylophone"), salt)[0] for salt in salts]
        assert not any(term[3:].encode() in everything_stored(guard) for term in terms)
