"""Alembic's entry point. It runs revisions on the connection that userprio passes, or else on `$USERPRIO_DB`."""

from alembic import context
from sqlalchemy import Connection

from userprio.store import schema
from userprio.store.database import open_writer


def run_migrations(connection: Connection) -> None:
    """Run the requested Alembic command on `connection`."""
    context.configure(
        connection=connection,
        target_metadata=schema.build_schema_with_indexes(connection.dialect.name),
        version_table=schema.VERSION_TABLE_NAME,
        render_as_batch=True,
    )
    context.run_migrations()


if "connection" in context.config.attributes:
    run_migrations(context.config.attributes["connection"])
else:
    with open_writer(None) as writer_connection:
        run_migrations(writer_connection)
        writer_connection.commit()
