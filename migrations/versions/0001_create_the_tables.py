"""Create the tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Whole = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "state",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "texts",
        sa.Column("id", Whole, primary_key=True, autoincrement=False),
        sa.Column("text", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "text_digests",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("id", Whole, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "schedds",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("id", Whole, nullable=False),
        sa.Column("newest", Whole, nullable=False),
        sa.Column("first_rank", Whole, nullable=False),
        sa.Column("first_start", Whole, nullable=False),
        sa.Column("queue_read", Whole),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "accounts",
        sa.Column("id", Whole, primary_key=True, autoincrement=False),
        sa.Column("submitter", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("schedd", sa.Text, nullable=False),
        sa.Column("grouped", sa.Boolean, nullable=False),
        sa.Column("uncharged", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "records",
        sa.Column("schedd", Whole, primary_key=True),
        sa.Column("job", sa.Text, primary_key=True),
        sa.Column("kind", Whole, primary_key=True),
        sa.Column("run", Whole, primary_key=True),
        sa.Column("serial", Whole, nullable=False),
        sa.Column("account", Whole, nullable=False),
        sa.Column("tags", Whole, nullable=False),
        sa.Column("time", Whole, nullable=False),
        sa.Column("first_start", Whole),
        sa.Column("run_start", Whole),
        sa.Column("run_end", Whole),
        sa.Column("running", Whole),
        sa.Column("flocked", Whole),
        sa.Column("wall", sa.Double),
        sa.Column("slot", sa.Double),
        sa.Column("committed", sa.Double),
        sa.Column("cpu", sa.Double),
        sa.Column("nodes", Whole),
        sa.Column("weight", sa.Double),
        sa.Column("cores", sa.Double),
        sa.Column("gpus", sa.Double),
        sa.Column("memory", sa.Double),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "spans",
        sa.Column("scale", Whole, primary_key=True),
        sa.Column("end_time", Whole, primary_key=True),
        sa.Column("serial", Whole, primary_key=True),
        sa.Column("part", Whole, primary_key=True),
        sa.Column("tags", Whole, nullable=False),
        sa.Column("running", Whole, nullable=False),
        sa.Column("account", Whole, nullable=False),
        sa.Column("start_time", Whole, nullable=False),
        sa.Column("jobs", Whole, nullable=False),
        sa.Column("slot", Whole, nullable=False),
        sa.Column("wall", Whole, nullable=False),
        sa.Column("core", Whole, nullable=False),
        sa.Column("gpu", Whole, nullable=False),
        sa.Column("memory", Whole, nullable=False),
        sa.Column("waste", Whole, nullable=False),
        sa.Column("cpu", Whole, nullable=False),
        sa.Column("no_cpu", Whole, nullable=False),
        sa.Column("no_gpu", Whole, nullable=False),
        sa.Column("no_waste", Whole, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "sums",
        sa.Column("width", Whole, primary_key=True),
        sa.Column("bucket", Whole, primary_key=True),
        sa.Column("account", Whole, primary_key=True),
        sa.Column("first_use", Whole, nullable=False),
        sa.Column("last_use", Whole, nullable=False),
        sa.Column("jobs", Whole, nullable=False),
        sa.Column("slot", Whole, nullable=False),
        sa.Column("wall", Whole, nullable=False),
        sa.Column("core", Whole, nullable=False),
        sa.Column("gpu", Whole, nullable=False),
        sa.Column("memory", Whole, nullable=False),
        sa.Column("waste", Whole, nullable=False),
        sa.Column("cpu", Whole, nullable=False),
        sa.Column("no_cpu", Whole, nullable=False),
        sa.Column("no_gpu", Whole, nullable=False),
        sa.Column("no_waste", Whole, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "negotiators",
        sa.Column("name", sa.Text, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "configurations",
        sa.Column("negotiator", sa.Text, primary_key=True),
        sa.Column("since", Whole, primary_key=True),
        sa.Column("knobs", Whole, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "pool_sizes",
        sa.Column("time", Whole, primary_key=True),
        sa.Column("negotiator", sa.Text, primary_key=True),
        sa.Column("origin", sa.Text, primary_key=True),
        sa.Column("size", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "samples",
        sa.Column("time", Whole, primary_key=True),
        sa.Column("negotiator", sa.Text, primary_key=True),
        sa.Column("origin", sa.Text, primary_key=True),
        sa.Column("names", Whole, nullable=False),
        sa.Column("figures", sa.LargeBinary, nullable=False),
        sa.Column("quotas", Whole),
    )
    op.create_table(
        "baselines",
        sa.Column("id", Whole, primary_key=True, autoincrement=False),
        sa.Column("records", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "snapshots",
        sa.Column("time", Whole, primary_key=True),
        sa.Column("negotiator", sa.Text, primary_key=True),
        sa.Column("updated", Whole, nullable=False),
        sa.Column("shape", Whole, nullable=False),
        sa.Column("transient", sa.Boolean, nullable=False),
        sa.Column("baseline", Whole, nullable=False),
        sa.Column("changes", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "partials",
        sa.Column("time", Whole, primary_key=True),
        sa.Column("negotiator", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("record", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "counters",
        sa.Column("time", Whole, primary_key=True),
        sa.Column("negotiator", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("edited", sa.Boolean, nullable=False),
        sa.Column("used", sa.Double),
        sa.Column("since", Whole),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "journal",
        sa.Column("id", Whole, primary_key=True, autoincrement=False),
        sa.Column("time", Whole, nullable=False),
        sa.Column("who", sa.Text, nullable=False),
        sa.Column("target", sa.Text, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("submitter", sa.Text),
        sa.Column("value", sa.Double),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "files",
        sa.Column("fingerprint", sa.Text, primary_key=True),
        sa.Column("position", Whole, primary_key=True),
        sa.Column("seam", sa.Text, primary_key=True),
        sa.Column("lines", Whole, nullable=False),
        sa.Column("schedd", sa.Text),
        sa.Column("oldest", Whole),
        sa.Column("newest", Whole),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "paths",
        sa.Column("folder", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("signature", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.Text),
        sa.Column("schedd", sa.Text),
        sa.Column("oldest", Whole),
        sa.Column("newest", Whole),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "trails",
        sa.Column("place", sa.Text, primary_key=True),
        sa.Column("marker", sa.Text, nullable=False),
        sa.Column("schedd", sa.Text, nullable=False),
        sa.Column("oldest", Whole, nullable=False),
        sa.Column("newest", Whole, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "gaps",
        sa.Column("place", sa.Text, primary_key=True),
        sa.Column("start_time", Whole, primary_key=True),
        sa.Column("end_time", Whole, nullable=False),
        sa.Column("schedd", sa.Text, nullable=False),
        sa.Column("marker", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rejects",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("time", Whole, nullable=False),
        sa.Column("place", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("attributes", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "sources",
        sa.Column("place", sa.Text, primary_key=True),
        sa.Column("read_at", Whole, nullable=False),
        sa.Column("newest", Whole),
        sa.Column("error", sa.Text),
        sqlite_with_rowid=False,
    )
