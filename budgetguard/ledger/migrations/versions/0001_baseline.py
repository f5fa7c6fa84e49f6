"""The first format. It is spelled out, so that later changes to `schema.py` cannot alter it."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT, INT, TIME, FLAG, JSON = sa.Text, sa.BigInteger, sa.Double, sa.Boolean, sa.JSON


def table(name: str, optional: str = "", /, **columns: Any) -> sa.Table:
    key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    return op.create_table(
        f"budgetguard_{name}",
        sa.Column("key", key, primary_key=True),
        *(sa.Column(column, kind, nullable=column in optional.split()) for column, kind in columns.items()),
        sqlite_with_rowid=False,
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
        parent=TEXT,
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
        task=TEXT,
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
        subject=TEXT,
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
        operation=TEXT,
        name=TEXT,
        provider=TEXT,
        tenant=TEXT,
        user=TEXT,
        task=TEXT,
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
