"""The first format. It is spelled out, so that later changes to `schema.py` cannot alter it."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import TSVECTOR

revision = "0001"
down_revision = None

TEXT, INT, TIME, FLAG, JSON = sa.Text, sa.BigInteger, sa.Double, sa.Boolean, sa.JSON
KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def table(name: str, optional: str = "", /, *, rowid: bool = False, **columns: Any) -> sa.Table:
    return op.create_table(
        f"budgetguard_{name}",
        sa.Column("key", KEY, primary_key=True),
        *(sa.Column(column, kind, nullable=column in optional.split()) for column, kind in columns.items()),
        sqlite_with_rowid=rowid,
    )


def index(name: str, *columns: str, where_set: bool = False) -> None:
    where = sa.text(f"{columns[0]} IS NOT NULL") if where_set else None
    name = f"budgetguard_{name}"
    op.create_index(f"{name}_{columns[0]}", name, list(columns), sqlite_where=where, postgresql_where=where)


def upgrade() -> None:
    head = table("head", token=TEXT, controls=INT)
    op.bulk_insert(head, [{"key": "head", "token": "new", "controls": 0}])
    table(
        "accounts",
        "tenant",
        rowid=True,  # its keys come in any order, and an index of keys alone is a shallower tree
        kind=TEXT,
        name=TEXT,
        tenant=TEXT,
        currency=TEXT,
        windows=JSON,
        in_flight=INT,
        finished=INT,
        pruned=INT,
    )
    index("accounts", "kind")
    table(
        "controls", "tenant stopped", kind=TEXT, name=TEXT, tenant=TEXT, caps=JSON, stopped=TEXT, entries=INT
    )
    table(
        "tasks",
        "parent name tenant user cost_center",
        parent=KEY,
        name=TEXT,
        tenant=TEXT,
        user=TEXT,
        cost_center=TEXT,
        caps=JSON,
        limits=JSON,
        created_at=TIME,
        state=TEXT,
    )
    index("tasks", "parent", "created_at")
    table(
        "operations",
        "provider model name tenant user cost_center task due_at",
        kind=TEXT,
        currency=TEXT,
        provider=TEXT,
        model=TEXT,
        name=TEXT,
        tenant=TEXT,
        user=TEXT,
        cost_center=TEXT,
        task=KEY,
        lineage=JSON,
        state=TEXT,
        basis=TEXT,
        hold=INT,
        amount=INT,
        overrun=FLAG,
        assumed=FLAG,
        review=FLAG,
        day=TEXT,
        reserved_at=TIME,
        changed_at=TIME,
        due_at=TIME,
        entries=INT,
        details=JSON,
    )
    index("operations", "due_at", where_set=True)
    index("operations", "task", where_set=True)
    table(
        "journal",
        "by reason",
        subject=KEY,
        at=TIME,
        action=TEXT,
        spent=INT,
        held=INT,
        unknown=INT,
        by=TEXT,
        reason=TEXT,
    )
    table("days", day=TEXT, currency=TEXT, spent=INT)
    table(
        "approvals",
        "provider tenant user task by reason",
        operation=KEY,
        name=TEXT,
        provider=TEXT,
        tenant=TEXT,
        user=TEXT,
        task=KEY,
        maximum=INT,
        currency=TEXT,
        requested_at=TIME,
        period_ends_at=TIME,
        expires_at=TIME,
        state=TEXT,
        by=TEXT,
        reason=TEXT,
    )
    index("approvals", "operation")
    index("approvals", "state")
    table("incidents", event=TEXT, error=TEXT, budget=TEXT, message=TEXT, last_at=TIME, count=INT)
    index("incidents", "last_at")
    table("notes", at=TIME, value=JSON)
    memory()


def memory_table(name: str, primary: str, optional: str = "", /, **columns: Any) -> None:
    op.create_table(
        f"budgetguard_memory_{name}",
        *(sa.Column(column, kind, nullable=column in optional.split()) for column, kind in columns.items()),
        sa.PrimaryKeyConstraint(*primary.split()),
    )


def memory_index(table: str, name: str, columns: str, where_set: str = "", *, unique: bool = False) -> None:
    where = sa.text(" AND ".join(f"{c} IS NOT NULL" for c in where_set.split())) if where_set else None
    table = f"budgetguard_memory_{table}"
    op.create_index(
        f"{table}_{name}", table, columns.split(), unique=unique, sqlite_where=where, postgresql_where=where
    )


def memory() -> None:
    memory_table(
        "entries",
        "number",
        "due_at quarantined_at shelf tenant user source terms text",
        number=INT().with_variant(sa.Integer(), "sqlite"),
        id=KEY,
        owner=KEY,
        kind=TEXT,
        reach=TEXT,
        task=KEY,
        source_digest=KEY,
        bytes=INT,
        created_at=TIME,
        expires_at=TIME,
        due_at=TIME,
        quarantined_at=TIME,
        shelf=KEY,
        tenant=TEXT,
        user=TEXT,
        source=TEXT,
        terms=TEXT().with_variant(TSVECTOR(), "postgresql"),
        text=TEXT,
    )
    memory_index("entries", "id", "id", unique=True)
    memory_index("entries", "shelf", "shelf created_at number", "shelf")
    memory_index("entries", "written", "owner created_at")
    memory_index("entries", "kept", "owner expires_at", "shelf")
    memory_index("entries", "source", "source_digest")
    memory_index("entries", "task", "task")
    memory_index("entries", "due", "due_at", "due_at")
    memory_index("entries", "quarantined", "quarantined_at number", "quarantined_at shelf")
    memory_table("totals", "key", key=KEY, entries=INT, bytes=INT, salt=TEXT)
    memory_table("links", "child parent", child=KEY, parent=KEY)
    memory_index("links", "parent", "parent")
    memory_table("reads", "entry task", entry=KEY, task=KEY, first_at=TIME, due_at=TIME)
    memory_index("reads", "due", "due_at")
    memory_table(
        "quarantines",
        "id",
        "tenant by lifted_at lifted_by",
        id=KEY,
        of=TEXT,
        target=TEXT,
        digest=KEY,
        reason=TEXT,
        at=TIME,
        tenant=TEXT,
        by=TEXT,
        lifted_at=TIME,
        lifted_by=TEXT,
    )
    memory_index("quarantines", "digest", "digest")
    memory_table("holds", "quarantine entry", quarantine=KEY, entry=KEY)
    memory_index("holds", "entry", "entry")
    for statement in TEXT_SEARCH[op.get_bind().dialect.name]:
        op.execute(statement.format(entries="budgetguard_memory_entries", search="budgetguard_memory_search"))


TEXT_SEARCH = {
    "sqlite": [
        "CREATE VIRTUAL TABLE {search}"
        " USING fts5(terms, content='', detail=none, columnsize=0, tokenize=ascii)",
        "CREATE TRIGGER {search}_add AFTER INSERT ON {entries} BEGIN"
        " INSERT INTO {search}(rowid, terms) VALUES (new.number, new.terms); END",
        # Terms change only once, to NULL, and a row is deleted only after that.
        "CREATE TRIGGER {search}_drop AFTER UPDATE OF terms ON {entries} WHEN old.terms IS NOT NULL BEGIN"
        " INSERT INTO {search}({search}, rowid, terms) VALUES ('delete', old.number, old.terms); END",
    ],
    "postgresql": [
        # Every search would scan the list of pending updates, which holds everybody's terms.
        "CREATE INDEX {search} ON {entries} USING gin (terms) WITH (fastupdate = off)",
        # The planner's statistics keep samples of a column, which would outlive a deletion.
        "ALTER TABLE {entries} ALTER text SET STATISTICS 0, ALTER source SET STATISTICS 0",
        "ALTER TABLE budgetguard_memory_totals ALTER salt SET STATISTICS 0",
    ],
}
