"""The ledger's rows. Each class is a table, keyed by its first field.

Amounts are nano-units, and times are seconds since the epoch on the ledger's clock. Indexes and storage
are in the migrations alone.
"""

from typing import Any, Literal, get_args, get_origin

import msgspec
import sqlalchemy as sa

State = Literal["reserved", "submitted", "settled", "released", "unknown"]
Kind = Literal["call", "job", "purchase", "import"]
"""A model call, a provider job that ends later (a batch), any other paid thing, or spend made elsewhere."""

REVISION = "0001"
NEVER = 1e11


class Row(msgspec.Struct, gc=False):
    key: str


class Head(Row):
    """The single row that every write locks first on PostgreSQL, so writes take turns there as on SQLite."""

    token: str  # new with each commit: a process that finds its own can trust the rows it has cached
    controls: int  # counts changes to caps and stops


class Window(msgspec.Struct, array_like=True, gc=False):
    start: float
    end: float
    spent: int = 0
    held: int = 0
    unknown: int = 0


class Account(Row):
    """What one scope has used, in one currency, in the current window of each period."""

    kind: str
    name: str
    tenant: str | None
    currency: str
    windows: dict[str, Window]
    in_flight: int = 0  # the part of what is held that model calls may soon give back
    finished: int = 0  # counts holds that ended, which tells a waiter that things move
    pruned: int = 0  # spend whose operations were pruned


class CapChange(msgspec.Struct):
    period: str
    currency: str
    amount: int | None
    until: float = NEVER


class Control(Row):
    """What was set for a scope at run time."""

    kind: str
    name: str
    tenant: str | None
    caps: list[CapChange] = []
    stopped: str | None = None  # the reason
    entries: int = 0


class TaskNode(Row):
    parent: str | None
    name: str | None
    tenant: str | None
    user: str | None
    cost_center: str | None
    caps: dict[str, int]
    limits: dict[str, float]
    created_at: float
    state: Literal["open", "done", "failed"] = "open"


class Record(Row):
    """One operation. `hold` is never rewritten; `amount` is what counts against budgets now."""

    kind: Kind
    currency: str
    provider: str | None = None
    model: str | None = None
    name: str | None = None  # the caller's key, or the route of a model call
    tenant: str | None = None
    user: str | None = None
    cost_center: str | None = None
    task: str | None = None
    lineage: tuple[str, ...] = ()  # task ids from the root down
    state: State = "released"
    basis: Literal["bound", "ceiling"] = "bound"
    hold: int = 0
    amount: int = 0
    overrun: bool = False
    assumed: bool = False
    review: bool = False
    day: str = ""
    reserved_at: float = 0.0
    changed_at: float = 0.0
    due_at: float | None = None  # when it next needs attention; None once it is final
    entries: int = 0
    details: dict[str, Any] = {}


class Entry(Row):
    """One line of the journal: what happened to an operation or a scope, and how balances moved."""

    subject: str
    at: float
    action: str
    spent: int = 0
    held: int = 0
    unknown: int = 0
    by: str | None = None
    reason: str | None = None


class Day(Row):
    """The service's spend on one local day, which outlives pruning."""

    day: str
    currency: str
    spent: int = 0


class Approval(Row):
    operation: str
    name: str
    provider: str | None
    tenant: str | None
    user: str | None
    task: str | None
    maximum: int
    currency: str
    requested_at: float
    period_ends_at: float
    expires_at: float
    state: Literal["requested", "granted", "denied", "used"] = "requested"
    by: str | None = None
    reason: str | None = None


class Incident(Row):
    """Refusals or overruns of one kind, on one budget and day."""

    event: str
    error: str
    budget: str
    message: str
    last_at: float
    count: int = 0


class Note(Row):
    """Small state that is found by key alone: counts, leases, alerts sent, and links to provider jobs."""

    at: float
    value: Any


metadata = sa.MetaData()
_KEYS = ("key", "parent", "task", "subject", "operation")
_SCALARS: dict[Any, Any] = {str: sa.Text, int: sa.BigInteger, float: sa.Double, bool: sa.Boolean}


def _table(name: str, row: type[Row], *, fixed: tuple[str, ...] = ()) -> sa.Table:
    """`fixed` columns never change, so an update leaves them and their indexes alone."""
    columns = []
    for field in msgspec.structs.fields(row):
        nullable = type(None) in get_args(field.type)
        plain = get_args(field.type)[0] if nullable else field.type
        column_type = _SCALARS.get(str if get_origin(plain) is Literal else plain, sa.JSON)
        if field.name in _KEYS:  # byte order, so that a range of keys means the same everywhere
            column_type = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
        columns.append(sa.Column(field.name, column_type, nullable=nullable, primary_key=field.name == "key"))
    TABLES[row] = sa.Table(f"budgetguard_{name}", metadata, *columns, info={"fixed": ("key", *fixed)})
    return TABLES[row]


TABLES: dict[type[Row], sa.Table] = {}

head = _table("head", Head)
accounts = _table("accounts", Account, fixed=("kind", "name", "tenant", "currency"))
controls = _table("controls", Control)
tasks = _table("tasks", TaskNode, fixed=("parent", "created_at"))
operations = _table("operations", Record, fixed=("task",))
journal = _table("journal", Entry)
days = _table("days", Day)
approvals = _table("approvals", Approval)
incidents = _table("incidents", Incident)
notes = _table("notes", Note)


def entry_key(subject: str, number: int) -> str:
    """A subject's entries sort together and in order, so the journal needs no second index."""
    return f"{subject}#{number:06d}"


def entries_within(subject: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    in_range = (journal.c.key > subject + "#") & (journal.c.key < subject + "$")
    return in_range & (journal.c.subject == subject)


def entries_of(subject: str) -> sa.Select[Any]:
    return select_rows(Entry).where(entries_within(sa.literal(subject))).order_by(journal.c.key)


def select_rows(row: type[Row]) -> sa.Select[Any]:
    """Select whole rows, with JSON as text so that both drivers return the same."""
    return sa.select(*(sa.cast(c, sa.Text) if isinstance(c.type, sa.JSON) else c for c in TABLES[row].c))
