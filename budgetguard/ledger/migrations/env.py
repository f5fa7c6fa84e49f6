"""Alembic runs this on the connection that `Database` has already locked."""

from alembic import context

from budgetguard.ledger.database import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
