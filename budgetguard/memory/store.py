"""The `Memory` class: it checks arguments, finds the caller and picks the lock."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

import sqlalchemy as sa

from budgetguard.errors import ConfigError, LimitExceeded, OperationConflict
from budgetguard.ledger import Ledger
from budgetguard.ledger.scopes import checked_name, new_id
from budgetguard.memory import checks, deletion, dialects, quarantine, reading, report, writing
from budgetguard.memory.access import Caller, Work, change, current_caller, read
from budgetguard.memory.entry import Entry, Kind, Reach, load
from budgetguard.memory.quarantine import Quarantine
from budgetguard.memory.report import Report
from budgetguard.memory.schema import IS_KEPT, entries, quarantines
from budgetguard.memory.words import MOST_STEMS, stems_of

if TYPE_CHECKING:
    from budgetguard.guard import Guard

T = TypeVar("T")

_MOST_PARENTS = 100
_MOST_RESULTS = 1000
_LONGEST_QUERY, _MOST_QUERY_WORDS = 4096, 128
_LONGEST_REASON = 1000


class Memory:
    """What agents keep between tasks. Whose it is comes from the current task, never from an argument."""

    def __init__(self, guard: "Guard | None" = None) -> None:
        self._guard = guard

    @property
    def _ledger(self) -> Ledger:
        from budgetguard.default import default_guard  # commands that only read need no guard

        return (self._guard or default_guard()).ledger

    def remember(
        self,
        text: str,
        *,
        kind: Kind,
        source: str,
        ttl: float | timedelta | None = None,
        reach: Reach = "user",
        derived_from: Iterable[str | Entry] = (),
    ) -> Entry:
        """Keep a text for the current task's owner. Without a `ttl`, its kind decides when it expires."""
        ledger = self._ledger
        caller, most = current_caller(ledger), ledger.config.memory.max_entry_bytes
        checks.one_of("kind", kind, Kind)
        checks.one_of("reach", reach, Reach)
        shelf, seconds = caller.shelf(reach), checks.lifetime(ttl, kind)
        text = checks.checked_text("text", text, most, "max_entry_bytes")
        source = checks.checked_text("source", source, checks.LONGEST_SOURCE)
        parents = checks.checked_ids("derived_from", derived_from, _MOST_PARENTS)
        checks.refuse_credentials(text=text, source=source)
        stems = _at_most(MOST_STEMS, stems_of(text), "text")
        draft = writing.Draft(new_id("mem"), text, kind, source, reach, shelf, seconds, parents, stems)
        self._read_and_sweep(lambda *_: None)
        _ = caller.task.id  # stores the task, so that the writer can be traced
        return change(
            ledger,
            caller.owner.lock,
            lambda connection, now: writing.write(connection, now, ledger.config, caller, draft),
        )

    def recall(self, query: str | None = None, *, kind: Kind | None = None, limit: int = 20) -> list[Entry]:
        """Entries with any of the query's words, those with most first. With no query, the newest."""
        caller, stems = current_caller(self._ledger), None
        if kind is not None:
            checks.one_of("kind", kind, Kind)
        if type(limit) is not int or not 0 < limit <= _MOST_RESULTS:
            raise ConfigError(f"limit must be a whole number from 1 to {_MOST_RESULTS}, not {limit!r:.40}")
        if query is not None:
            words = checks.checked_query(query, _LONGEST_QUERY)
            if not (stems := _at_most(_MOST_QUERY_WORDS, stems_of(words, is_query=True), "query")):
                return []
        # The search takes no lock. Handing out applies the rules again, under one.
        ids = self._read_and_sweep(
            lambda connection, now: reading.search(connection, now, caller, stems, kind, limit)
        )
        return self._fetch(caller, ids)

    def fetch(self, ids: Iterable[str | Entry]) -> list[Entry]:
        """Those of the entries that `recall` could return, in the order given. For an index of your own."""
        caller, wanted = current_caller(self._ledger), checks.checked_ids("fetch", ids, _MOST_RESULTS)
        self._read_and_sweep(lambda *_: None)
        return self._fetch(caller, wanted)

    def forget(self, id: str | Entry) -> bool:
        """Delete one of the owner's entries. False if the owner has no such entry."""
        ledger, id = self._ledger, checked_name("id", id.id if isinstance(id, Entry) else id)
        owner = current_caller(ledger).owner
        owned = entries.c.id == id, owner.owns

        def work(connection: sa.Connection, now: float) -> int:
            if connection.scalar(sa.select(entries.c.quarantined_at).where(*owned)) is not None:
                raise OperationConflict(
                    f"The entry {id} is in quarantine and kept as evidence; an operator can lift that,"
                    " or run `budgetguard memory delete`"
                )
            return deletion.delete(connection, now, *owned)

        return bool(self._delete(owner.lock, work))

    def export(self) -> list[Entry]:
        """All that is kept of the owner, oldest first, with quarantined entries marked as such."""
        caller = current_caller(self._ledger)
        self._read_and_sweep(lambda *_: None)
        return self._hand_out(caller, lambda _: caller.owner.owns)

    def erase(self) -> deletion.Erased:
        """Delete all of the owner's entries, except those in quarantine."""
        return deletion.erase(self._ledger, current_caller(self._ledger).owner)

    # The rest is the operator's. It needs no task and reaches every tenant.

    def quarantine(
        self,
        id: str | None = None,
        *,
        source: str | None = None,
        task: str | None = None,
        tenant: str | None = None,
        reason: str,
        by: str | None = None,
    ) -> Quarantine:
        """Hide an entry, or all from a source or a task's subtree, and all that was derived from them.

        Until it is lifted, that source or task can write no more. `tenant` confines a source's to one tenant.
        """
        given = {"entry": id, "source": source, "task": task}
        named = [of for of, target in given.items() if target is not None]
        if len(named) != 1 or (tenant is not None and source is None):
            raise ConfigError("name one of an entry's id, a source (with or without a tenant) and a task")
        of, key, ledger = named[0], new_id("quarantine"), self._ledger
        target = checks.checked_text(of, given[of], checks.LONGEST_SOURCE)
        reason = checks.checked_text("reason", reason, _LONGEST_REASON)
        tenant, by = checks.optional_name("tenant", tenant), checks.optional_name("by", by)

        def work(connection: sa.Connection, now: float) -> Quarantine:
            quarantine.impose(connection, now, key, of, target, tenant=tenant, reason=reason, by=by)
            return quarantine.listed(connection, ledger.config.timezone, quarantines.c.id == key)[0]

        return change(ledger, None, work)

    def lift(self, id: str, *, by: str | None = None) -> int:
        """End a quarantine, by its id or that of the entry it named. Returns how many entries it freed."""
        id, by = checked_name("id", id), checks.optional_name("by", by)
        return change(self._ledger, None, lambda connection, now: quarantine.lift(connection, now, id, by))

    def readers(self, id: str) -> list[str]:
        """The ids of the tasks that read an entry, or any entry of a quarantine, earliest first."""
        return report.readers(self._ledger, checked_name("id", id))

    def report(self, id: str) -> Report:
        """For a quarantine, or an entry and those derived from it: who read them, and paid for what since."""
        return report.report(self._ledger, checked_name("id", id))

    def delete(self, id: str) -> int:
        """Delete any entry, or all of a quarantine's, evidence or not. Returns how many went."""
        id = checked_name("id", id)

        def work(connection: sa.Connection, now: float) -> int:
            ids = report.ids_under(connection, id, derived=False)
            return deletion.delete(connection, now, entries.c.id.in_(ids), IS_KEPT)

        return self._delete(None, work)

    def prune(self) -> int:
        """Do now what use does bit by bit, and compact the index. Returns how many entries expired."""
        ledger, total, more = self._ledger, 0, True
        while more:
            expired, more = change(ledger, None, deletion.sweep)
            total += expired
        more = change(ledger, None, lambda connection, _: dialects.compact_index(connection, first=True))
        while more:
            more = change(ledger, None, lambda connection, _: dialects.compact_index(connection, first=False))
        dialects.empty_log(ledger.database)
        return total

    def _read_and_sweep(self, work: Work[T]) -> T:
        result, is_overdue = read(
            self._ledger,
            lambda connection, now: (work(connection, now), deletion.is_overdue(connection, now)),
        )
        if is_overdue:
            change(self._ledger, None, deletion.sweep)
        return result

    def _fetch(self, caller: Caller, ids: list[str]) -> list[Entry]:
        given = self._hand_out(caller, lambda now: entries.c.id.in_(ids) & caller.can_see(now)) if ids else []
        by_id = {entry.id: entry for entry in given}
        return [by_id[id] for id in ids if id in by_id]

    def _hand_out(self, caller: Caller, which: Callable[[float], sa.ColumnElement[bool]]) -> list[Entry]:
        """The only way by which text reaches a task: in the transaction that logs the read."""
        ledger, task = self._ledger, caller.task.id

        def work(connection: sa.Connection, now: float) -> list[Entry]:
            given = load(connection, ledger.config.timezone, which(now))
            reading.log_reads(connection, now, task, given)
            return given

        return change(ledger, task, work)

    def _delete(self, lock: str | None, work: Work[int]) -> int:
        if deleted := change(self._ledger, lock, work):
            dialects.empty_log(self._ledger.database)
        return deleted


def _at_most(most: int, stems: set[bytes], what: str) -> set[bytes]:
    if len(stems) > most:
        raise LimitExceeded(
            f"The {what} has more than {most} different words", limit=what, remedy="shorten it"
        )
    return stems
