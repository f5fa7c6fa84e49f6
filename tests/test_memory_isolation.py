"""Any sequence of calls, against a model that knows who may see and delete what."""

import itertools
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from budgetguard import OperationConflict, Unattributed
from budgetguard.memory import Memory
from tests.support import outcome

# Among them: one user name in two tenants and in none, and names that would collide if joined.
OWNERS = [
    ("a", "b"),
    ("a", "c"),
    ("a", None),
    ("c", "b"),
    (None, "b"),
    (None, "a"),
    ("a:b", "c"),
    ("a", "b:c"),
]
ACTS = ["user", "user", "tenant", "task", "derive", "forget", "forget", "erase", "quarantine", "lift"]
steps = st.lists(
    st.tuples(st.sampled_from(OWNERS), st.integers(0, 1), st.sampled_from(ACTS), st.integers(0, 20)),
    min_size=8,
    max_size=14,
)


class Place(NamedTuple):
    tenant: str | None
    user: str | None
    root: str


def sees(reader, writer, reach):
    if reader.tenant != writer.tenant:
        return False
    if reach == "task":
        return reader.root == writer.root and writer.user in (reader.user, None)
    return reach == "tenant" or reader.user == writer.user


class Model:
    def __init__(self, memory):
        self.memory, self.made, self.kept, self.quarantines = memory, {}, set(), []

    def is_hidden(self, id):
        return id in self.quarantines or any(map(self.is_hidden, self.made[id][0].derived_from))

    def visible(self, place):
        return [
            entry
            for id, (entry, writer) in reversed(self.made.items())
            if id in self.kept and not self.is_hidden(id) and sees(place, writer, entry.reach)
        ]

    def owned(self, place):
        return [id for id, (_, writer) in self.made.items() if id in self.kept and writer[:2] == place[:2]]

    def write(self, place, reach, parents=()):
        terms = {"kind": "fact", "source": "web", "reach": reach, "derived_from": parents}
        entry = outcome(lambda: self.memory.remember(f"common n{len(self.made)}", **terms))
        if reach != "task" and not getattr(place, reach):
            assert isinstance(entry, Unattributed)
        elif not set(parents) <= {seen.id for seen in self.visible(place)}:
            assert isinstance(entry, OperationConflict)
        else:
            self.made[entry.id] = entry, place
            self.kept.add(entry.id)

    def act(self, place, act, pick):
        id = list(self.made)[pick % len(self.made)] if self.made else "mem_none"
        if act in ("user", "tenant", "task"):
            self.write(place, act)
        elif act == "derive":
            self.write(place, "tenant" if place.tenant else "user", [id])
        elif act == "forget":
            result = outcome(self.memory.forget, id)
            if id in self.owned(place) and self.is_hidden(id):
                assert isinstance(result, OperationConflict)
            else:
                assert result is (id in self.owned(place))
                self.kept -= {id} if result else set()
        elif act == "erase":
            self.memory.erase()
            self.kept -= {id for id in self.owned(place) if not self.is_hidden(id)}
        elif act == "quarantine" and self.made:
            self.memory.quarantine(id, reason="test")
            self.quarantines.append(id)
        elif act == "lift" and self.quarantines:
            lifted = self.quarantines[pick % len(self.quarantines)]
            self.memory.lift(lifted)
            self.quarantines = [id for id in self.quarantines if id != lifted]

    def check(self, place):
        expected = self.visible(place)
        assert self.memory.recall() == self.memory.recall("common") == expected
        assert self.memory.fetch(reversed(self.made)) == expected
        assert [entry.id for entry in self.memory.export()] == self.owned(place)


def test_nobody_reads_changes_or_deletes_what_is_not_theirs(guard, both_databases):
    runs = itertools.count()

    @settings(max_examples=15)
    @given(steps)
    def check(steps):
        model, run = Model(Memory(guard)), next(runs)  # each run has names of its own in the one ledger
        places = []

        def inside(place, work, *args):
            root = {"tenant": place.tenant} if place.tenant else {"user": place.user}
            with guard.task(id=place.root, **root), guard.task(user=place.user):
                work(place, *args)

        for owner, tree, act, pick in steps:
            tenant, user = (name and f"{run}{name}" for name in owner)
            places.append(Place(tenant, user, f"{tenant or [user]} {tree}"))
            inside(places[-1], model.act, act, pick)
        for place in dict.fromkeys(places):
            inside(place, model.check)

    check()
