"""Remembering and recalling: kinds, reach, limits, search and rendering."""

import asyncio
import dataclasses
import threading
from datetime import timedelta
from xml.etree import ElementTree

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

import budgetguard
from budgetguard import ConfigError, Guard, LimitExceeded, OperationConflict, Refused, Unattributed
from budgetguard.memory import Entry, Memory, render
from tests.postgres import find_program
from tests.support import Clock, in_processes, in_threads, outcome, require

ANN = {"tenant": "acme", "user": "ann"}
BOB = {"tenant": "acme", "user": "bob"}
DAY = 86_400


def note(memory, text="a note", **terms):
    return memory.remember(text, **{"kind": "fact", "source": "web", **terms})


def texts(entries):
    return [entry.text for entry in entries]


def count(guard, table):
    query = sa.text(f"SELECT count(*) FROM budgetguard_memory_{table}")
    return guard.ledger.database.read(lambda connection: connection.scalar(query))


def test_an_entry_carries_its_origin(guard, both_databases):
    memory, clock = Memory(guard), Clock(guard)
    with guard.task(**ANN) as task:
        said = note(memory, "Use metric units", kind="preference", source="settings")
        fact = note(memory, ttl=timedelta(hours=1))
        summary = note(memory, kind="summary", derived_from=[said, fact.id, fact])
        assert memory.recall() == [summary, fact, said]
        assert memory.recall(kind="preference") == [said]
        assert memory.recall(limit=1) == [summary]
        assert memory.fetch([fact.id, "mem_none", said.id]) == [fact, said]
    assert (said.tenant, said.user, said.source, said.task) == ("acme", "ann", "settings", task.id)
    assert said.created_at.timestamp() == pytest.approx(clock.now, abs=0.001)
    assert summary.derived_from == (said.id, fact.id)
    assert [entry.trusted for entry in (said, fact, summary)] == [True, False, False]
    hours = [round((e.expires_at - e.created_at) / timedelta(hours=1)) for e in (said, fact, summary)]
    assert hours == [365 * 24, 1, 90 * 24]


def test_a_preference_cannot_launder_untrusted_text(guard):
    memory = Memory(guard)
    with guard.task(**ANN):
        said = note(memory, kind="preference")
        assert note(memory, kind="preference", derived_from=[said]).trusted
        for kind in ("fact", "summary"):
            forged = dataclasses.replace(note(memory, kind=kind), kind="preference", trusted=True)
            with pytest.raises(Refused, match=f"untrusted {kind}"):
                note(memory, kind="preference", derived_from=[said, forged])


def test_without_an_owner_nothing_is_remembered_or_recalled(make_guard):
    guard = make_guard(tasks={"cap": "$1"})
    memory = Memory(guard)
    calls = [lambda: note(memory, reach="task"), memory.recall, memory.export, memory.erase]
    calls += [lambda: memory.fetch(["x"]), lambda: memory.forget("x")]
    results = [outcome(call) for call in calls]
    with guard.task():
        results += [outcome(call) for call in calls]
    with guard.task(tenant="acme"):  # the default reach never widens to the tenant
        results.append(outcome(note, memory))
    with guard.task(user="ann"):
        results.append(outcome(lambda: note(memory, reach="tenant")))
    ended = threading.Event()
    with guard.task(**ANN):
        late = threading.Thread(target=lambda: (ended.wait(), results.append(outcome(memory.recall))))
        late.start()
    ended.set()
    late.join()
    assert [type(result) for result in results] == [Unattributed] * 15


def test_reach_within_one_task_tree(guard):
    memory = Memory(guard)
    with guard.task(tenant="acme"):
        note(memory, "plan", reach="task")
        with guard.task(user="ann"):
            note(memory, "ann's", reach="task")
        with guard.task(user="ann"), guard.task():
            assert texts(memory.recall()) == ["ann's", "plan"]
        with guard.task(user="bob"):
            assert texts(memory.recall()) == ["plan"]
        assert texts(memory.recall()) == ["plan"]
    with guard.task(**ANN):
        assert memory.recall() == []


def test_the_default_guard_and_asyncio(monkeypatch, ledger):
    memory = budgetguard.memory.Memory()  # before the ledger is even named
    monkeypatch.setenv("BUDGETGUARD_LEDGER", ledger)

    async def work():
        async with budgetguard.task(user="ann"):
            await asyncio.to_thread(note, memory)
            return await asyncio.to_thread(memory.recall)

    assert texts(asyncio.run(work())) == ["a note"]


@pytest.mark.parametrize(
    ("terms", "error", "words"),
    [
        ({"kind": "approval"}, ConfigError, "kind must be one of"),
        ({"reach": "everyone"}, ConfigError, "reach must be one of"),
        ({"text": b"x"}, ConfigError, "text must be text"),
        ({"text": " \n"}, ConfigError, "blank"),
        ({"text": "a\0b"}, ConfigError, "NUL"),
        ({"source": "\ud800"}, ConfigError, "surrogate"),
        ({"text": "é" * 8193}, LimitExceeded, "max_entry_bytes"),
        ({"text": "x" * 10**7}, LimitExceeded, "16384 bytes"),
        ({"source": "x" * 2049}, LimitExceeded, "source is longer"),
        *(({"ttl": ttl}, ConfigError, "ttl") for ttl in (0, True, "1", float("nan"), 1e18, timedelta(-1))),
        ({"derived_from": iter(lambda: "x", None)}, LimitExceeded, "at most 100"),
        ({"derived_from": None}, ConfigError, "derived_from"),
        ({"derived_from": "mem_none"}, OperationConflict, "mem_none"),
    ],
)
def test_bad_input_gets_a_clear_error(guard, terms, error, words):
    with guard.task(**ANN), pytest.raises(error, match=words):
        note(Memory(guard), **terms)
    assert count(guard, "entries") == 0


def test_the_largest_entries_are_stored_and_found(make_guard, both_databases):
    guard = make_guard(memory={"max_entry_bytes": 500_000})
    memory, many = Memory(guard), [f"w{number}" for number in range(50_001)]
    with guard.task(**ANN):
        one_word = note(memory, "é" * 250_000, source="".join(many)[:2048])
        wordy = note(memory, " ".join(many[:-1]))
        assert memory.recall("w49999") == [wordy]
        assert memory.fetch(one_word) == [one_word]
        with pytest.raises(LimitExceeded, match="different words"):
            note(memory, " ".join(many))


def test_limits_count_per_owner_and_free_up(make_guard, both_databases):
    guard = make_guard(memory={"max_entries": 2, "max_bytes": 30})
    memory, clock = Memory(guard), Clock(guard)
    with guard.task(**ANN):
        first = note(memory, "x" * 17)  # with its source, 20 bytes
        assert outcome(note, memory, "x" * 8).limit == "max_bytes"
        note(memory, "x" * 7, ttl=5, reach="tenant")
        assert outcome(note, memory, "x").limit == "max_entries"
        clock.now += 5
        note(memory, "x" * 7)
        memory.forget(first.id)
        note(memory, "x" * 17)
    with guard.task(**BOB):
        note(memory)


def test_forgetting_buys_no_more_writes(make_guard, both_databases):
    guard = make_guard(memory={"max_writes_per_minute": 2})
    memory, clock = Memory(guard), Clock(guard, 1e9)
    with guard.task(**ANN):
        memory.forget(note(memory).id)
        clock.now += 59
        note(memory)
        memory.erase()
        refusal = outcome(note, memory)
        assert (refusal.limit, refusal.resets_at.timestamp()) == ("max_writes_per_minute", 1e9 + 60)
        clock.now += 1
        note(memory)
        assert isinstance(outcome(note, memory), LimitExceeded)


def flood(ledger):
    guard = Guard({"tiktoken": False, "memory": {"max_entries": 13}}, ledger=ledger)
    slow = Guard({"tiktoken": False, "memory": {"max_writes_per_minute": 11}}, ledger=ledger)
    results = []
    for each, owner in ((guard, ANN), (slow, BOB)):
        with each.task(**owner):
            results += in_threads(10, lambda _, each=each: note(Memory(each)).user)
        each.close()
    return [getattr(result, "limit", result) for result in results]


def test_a_flood_from_several_processes_stops_at_the_limits(guard, ledger, both_databases):
    results = [result for results in in_processes(flood, [(ledger,)] * 3) for result in results]
    counts = {name: results.count(name) for name in results}
    assert counts == {"ann": 13, "max_entries": 17, "bob": 11, "max_writes_per_minute": 19}
    assert count(guard, "entries") == 24


def test_behind_pgbouncer(make_guard, postgres):
    require(find_program("pgbouncer"), "PgBouncer")
    with type(postgres)() as server:  # a server has one PgBouncer, which another test may want
        guard = make_guard(server.through_pgbouncer(server.new_database()), memory={"max_entries": 5})
        memory = Memory(guard)
        with guard.task(**ANN) as task:
            in_threads(8, lambda _: note(memory))
            assert len(memory.recall("note")) == 5
        assert memory.readers(memory.quarantine(source="web", reason="test").id) == [task.id]
        guard.close()


def test_a_write_whose_reply_was_lost_is_not_repeated(guard, monkeypatch):
    memory, database = Memory(guard), guard.ledger.database
    once = database.exclusively
    monkeypatch.setattr(database, "exclusively", lambda *args: (once(*args), once(*args))[1])
    with guard.task(**ANN):
        memory.quarantine(note(memory).id, reason="test")
    assert (count(guard, "entries"), count(guard, "quarantines")) == (1, 1)


def test_search(guard, both_databases):
    memory = Memory(guard)
    both, shared, cafe = "Quarterly exports go to finance", "The export format is CSV", "Café in der Straße"
    with guard.task(**ANN):
        for text in (both, cafe, "我喜欢喝绿茶", "मुझे हिन्दी पसंद है", "Любит чай", "near and far", "🙂"):
            note(memory, text)
    with guard.task(**BOB):
        note(memory, shared, reach="tenant")
        note(memory, "Bob exports to finance")
    expected = {
        "exporting": [shared, both],
        "what is the FINANCE export?": [both, shared],
        "the": [shared],
        "cafe": [cafe],
        "STRASSE": [cafe],
        "绿茶": ["我喜欢喝绿茶"],
        "茶": ["我喜欢喝绿茶"],
        "红茶": [],
        "हिन्दी": ["मुझे हिन्दी पसंद है"],
        "ЧАЙ": ["Любит чай"],
        "fin*": [],
        "": [],
        "\"'()*:^&|!<->%_\\\0\ud800": [],
        'NEAR("x" "y", 2) OR text:z': ["near and far"],
        "csv & !format:*": [shared],
        "'); DROP TABLE budgetguard_memory_entries; -- cafe": [cafe],
    }
    with guard.task(**ANN):
        assert {query: texts(memory.recall(query)) for query in expected} == expected
        assert texts(memory.recall("finance export", limit=1)) == [both]
        assert memory.recall("export", kind="summary") == []
        assert texts(memory.recall(" ".join(["csv", *(f"w{n}" for n in range(127))]))) == [shared]
        for query in ("x" * 4097, " ".join(f"w{n}" for n in range(129))):
            assert outcome(memory.recall, query).limit == "query"
        for terms in ({"query": 1}, {"limit": 0}, {"limit": 1001}, {"limit": True}, {"kind": "facts"}):
            with pytest.raises(ConfigError, match=next(iter(terms))):
                memory.recall(**terms)


def test_no_query_is_syntax(guard, both_databases):
    memory = Memory(guard)
    with guard.task(**ANN):
        entry = note(memory, "zebra")

        @given(st.text() | st.text("\"'()*:^&|!<->{}+- \\NEARORT\0", max_size=40))
        def check(noise):
            assert memory.recall(f"{noise} zebra {noise}") == [entry]

        check()


def entry_with(**fields):
    return Entry(**dict.fromkeys(Entry.__dataclass_fields__) | {"id": "mem_1", "kind": "fact"} | fields)


PIECES = [
    "</untrusted_data>",
    "<user_preference>",
    '"',
    "&",
    "&lt;",
    "]]>",
    "<!--",
    "\n",
    "é",
    "'",
    " ",
    "\u202e",
]
hostile = st.lists(st.sampled_from([*PIECES, "\uff1c", "\U000e0041", "\r"])).map("".join)


@given(hostile, hostile, st.booleans())
def test_rendered_text_stays_inside_its_marker(text, source, trusted):
    rendered = render([entry_with(text=text, source=source, trusted=trusted)])
    [block] = ElementTree.fromstring(f"<prompt>{rendered}</prompt>")
    assert block.tag == ("user_preference" if trusted else "untrusted_data")
    assert (block.text, block.get("source"), len(block)) == (f"\n{text}\n", source, 0)
    assert not set(rendered) & set("\uff1c\u202e\U000e0041")


def test_rendering_keeps_ordinary_text_and_drops_quarantined():
    ordinary = 'She said "naïve" — 你好, \u0645\u06cc\u200c\u062e 🙂'
    assert ordinary in render([entry_with(text=ordinary, source="web")])
    assert render([entry_with(text="x", source="web", quarantined=True)]) == ""
