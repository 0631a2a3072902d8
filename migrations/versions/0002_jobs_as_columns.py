"""Keep more of each job, make all sums a cache of the records, and judge coverage for each schedd.

The caches are left empty. With no version of the rules stored, they are rebuilt in the same transaction.
"""

import collections
import hashlib
import re
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import context, op, util

revision = "0002"
down_revision = "0001"

Whole = sa.BigInteger().with_variant(sa.Integer, "sqlite")

_FOREVER = 7_258_118_400
_OLD_QUEUE, _OLD_EPOCH, _OLD_HISTORY = range(3)
_WAITING, _RUNNING, _EPOCH, _HISTORY = range(4)
_ROUTED = 1
_AT_A_TIME = 20_000
_SLACK = 10


def upgrade() -> None:
    connection = op.get_bind()
    names = ("schedds", "accounts", "files", "trails", "gaps", "sources")
    old = {name: list(connection.execute(sa.text(f"SELECT * FROM {name}"))) for name in names}
    for name in (*names, "spans", "sums", "paths"):
        op.drop_table(name)
    op.rename_table("records", "old_records")
    if connection.dialect.name != "sqlite":
        op.execute("ALTER TABLE old_records RENAME CONSTRAINT records_pkey TO old_records_pkey")
    op.add_column("configurations", sa.Column("grouping", Whole))
    op.execute("DELETE FROM state WHERE name = 'serial'")
    new = _create_tables()
    if connection.dialect.name != "sqlite":
        op.execute("ALTER TABLE sums ALTER block SET STORAGE EXTERNAL")

    def fill(name: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            connection.execute(new[name].insert(), rows)

    accounts, flocked = _accounts(connection, old["accounts"])
    fill("accounts", accounts)
    _convert_records(
        connection, new["records"], flocked, {row.id for row in old["accounts"] if row.uncharged == "routed"}
    )
    op.drop_table("old_records")
    coverage = util.load_python_file(Path(__file__).parent.parent, "coverage_of_0001.py")
    for name, rows in coverage.tables(connection, old).items():
        fill(name, rows)


def _create_tables() -> dict[str, sa.Table]:
    def key(kind: Any, names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind, primary_key=True, autoincrement=False) for name in names.split()]

    def required(kind: Any, names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind, nullable=False) for name in names.split()]

    def optional(kind: Any, names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind) for name in names.split()]

    columns = {
        "schedds": [
            *key(Whole, "id"),
            *required(sa.Text, "name habits"),
            *required(sa.Boolean, "is_new"),
            *required(Whole, "usual_length longest_length"),
            *optional(Whole, "queue_read read_through"),
        ],
        "accounts": [
            *key(Whole, "id"),
            *required(sa.Text, "submitter owner schedd"),
            *required(sa.Boolean, "grouped"),
            *required(sa.Text, "exempt pool acct_group acct_user uncharged"),
            *optional(sa.Text, "domain"),
        ],
        "memberships": [*key(Whole, "account"), *required(sa.Text, "submitter group_name")],
        "records": [
            *key(Whole, "schedd cluster proc stamp part"),
            *required(Whole, "kind account kept time"),
            *optional(Whole, "submitted first_start start shadow_start"),
            *optional(sa.Double, "last_wall wall slot committed cpu"),
            *optional(Whole, "nodes"),
            *optional(sa.Double, "weight cores requested_cores gpus memory requested_memory peak_memory"),
            *optional(Whole, "status exit_code runs mark scale until length doubt"),
            *optional(sa.Double, "charged"),
        ],
        "sums": [*key(Whole, "width start"), *required(sa.LargeBinary, "block")],
        "demand_days": [
            *key(Whole, "day"),
            *key(sa.Text, "negotiator"),
            *optional(Whole, "names"),
            *optional(sa.LargeBinary, "block"),
        ],
        "machines": [*key(Whole, "time"), *key(sa.Text, "negotiator"), *required(sa.Text, "sizes")],
        "replaced": [*key(sa.Text, "negotiator"), *key(Whole, "since knobs"), *required(Whole, "turns")],
        "stamps": [*key(sa.Text, "subject"), *key(Whole, "hour"), *required(Whole, "stamp")],
        "copied": [*key(sa.Text, "place subject"), *key(Whole, "hour"), *required(Whole, "stamp")],
        "files": [
            *key(sa.Text, "fingerprint"),
            *key(Whole, "position"),
            *key(sa.Text, "seam"),
            *required(Whole, "lines"),
        ],
        "paths": [*key(sa.Text, "folder name"), *required(sa.Text, "signature"), *optional(sa.Text, "fingerprint")],
        "cursors": [*key(sa.Text, "schedd"), *required(sa.Text, "marker")],
        "reaches": [
            *key(sa.Text, "source schedd"),
            *required(sa.Text, "kind"),
            *required(Whole, "records"),
            *required(sa.Text, "first_ends"),
            *required(Whole, "ends first_start earliest_start"),
            *required(sa.Boolean, "holds_first_job"),
            *required(sa.Text, "steps"),
            *optional(Whole, "step rotated"),
        ],
        "sources": [
            *key(sa.Text, "place"),
            *required(Whole, "read_at"),
            *optional(sa.Text, "error"),
            *optional(Whole, "tried_at"),
        ],
    }
    tables = {
        name: op.create_table(name, *own, sqlite_with_rowid=any(isinstance(each.type, sa.LargeBinary) for each in own))
        for name, own in columns.items()
    }
    for index, indexed in {"records_by_time": ["scale", "until", "account"], "doubtful_records": ["doubt"]}.items():
        where = sa.text(f"{indexed[0]} IS NOT NULL")
        op.create_index(index, "records", indexed, sqlite_where=where, postgresql_where=where)
    return tables


def _accounts(connection: sa.Connection, old: list[Any]) -> tuple[list[dict[str, Any]], dict[int, int]]:
    """Return the accounts, and for each that has flocked runs the id of the one that those now have."""
    rows = {
        row.id: {"id": row.id, "submitter": row.submitter, "owner": row.owner, "schedd": row.schedd}
        | {"grouped": bool(row.grouped), "exempt": row.uncharged, "uncharged": row.uncharged}
        | {"pool": "", "acct_group": "", "acct_user": ""}
        for row in old
    }
    for row in rows.values():
        if row["exempt"] == "flocked":
            row |= {"exempt": "", "pool": "?"}
    flocked = {}
    for number in connection.scalars(sa.text("SELECT DISTINCT account FROM old_records WHERE flocked = 1")).all():
        flocked[number] = max(rows) + 1
        rows[flocked[number]] = rows[number] | {"id": flocked[number], "pool": "?"}
    return list(rows.values()), flocked


def _convert_records(connection: sa.Connection, table: sa.Table, flocked: dict[int, int], routed: set[int]) -> None:
    on_progress = context.config.attributes.get("on_progress", lambda *_: None)
    whole, done = connection.scalar(sa.text("SELECT count(*) FROM old_records")), 0
    on_progress("upgrading", done, whole)
    old = sa.Table("old_records", sa.MetaData(), autoload_with=connection)
    key, later = list(old.primary_key), sa.true()
    fields: Any = collections.namedtuple("fields", old.c.keys())  # type: ignore[misc]  # quicker than a Row
    while rows := connection.execute(sa.select(old).where(later).order_by(*key).limit(_AT_A_TIME)).all():
        # Any number that no other record of the job has will do for `part`, until the rebuild puts them in order.
        _insert(connection, table, [_record(fields(*row), done + n, flocked, routed) for n, row in enumerate(rows)])
        later = sa.tuple_(*key) > tuple(rows[-1][: len(key)])  # type: ignore[assignment]
        on_progress("upgrading", done := done + len(rows), whole)


def _insert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    """The driver takes tuples many times faster than SQLAlchemy binds names."""
    names = ", ".join(map(connection.dialect.identifier_preparer.quote, rows[0]))
    values = [tuple(row.values()) for row in rows]
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(
            f"INSERT INTO {table.name} ({names}) VALUES ({','.join('?' * len(rows[0]))})", values
        )
        return
    cursor: Any = connection.connection.cursor()
    with cursor, cursor.copy(f"COPY {table.name} ({names}) FROM STDIN") as copy:
        for row in values:
            copy.write_row(row)


def _record(old: Any, part: int, flocked: dict[int, int], routed: set[int]) -> dict[str, Any]:
    """The old totals were for all nodes, and held the run in hand."""
    kind = {_OLD_QUEUE: _RUNNING if old.running else _WAITING, _OLD_EPOCH: _EPOCH, _OLD_HISTORY: _HISTORY}[old.kind]
    length = None if old.run_start is None else old.run_end - old.run_start
    in_hand = (length or 0) if kind in (_RUNNING, _EPOCH) else 0
    cluster, proc, stamp = _identity(old.job)
    nodes = max(old.nodes, 1)
    wall = max(old.wall / nodes - in_hand, 0)
    return {
        "schedd": old.schedd,
        "cluster": cluster,
        "proc": proc,
        "stamp": stamp,
        "part": part,
        "kind": kind,
        "account": flocked[old.account] if old.flocked else old.account,
        "kept": old.tags,
        "time": old.time,
        "first_start": old.first_start,
        "start": old.run_start,
        "shadow_start": _reconnection(old, wall) if kind == _EPOCH else None,
        "last_wall": None if kind in (_RUNNING, _EPOCH) else length,
        "wall": wall,
        "slot": max(old.slot / nodes - in_hand * old.weight, 0),
        "committed": old.committed and old.committed / nodes,
        "cpu": old.cpu,
        "nodes": nodes,
        "weight": old.weight,
        "cores": old.cores,
        "gpus": old.gpus,
        "memory": old.memory,
        "mark": _ROUTED if old.account in routed else None,
    }


def _reconnection(epoch: Any, wall: float) -> int | None:
    """ShadowBday was not kept. Where the totals do not fit before a run, an earlier shadow counted some of it."""
    if epoch.first_start is None or epoch.run_start is None:
        return None
    counted_to = round(epoch.first_start + wall)
    return counted_to if epoch.run_start + _SLACK < counted_to <= epoch.time + _SLACK else None


def _identity(job: str) -> tuple[int, int, int]:
    if usual := re.fullmatch(r"([0-9]{1,15})\.([0-9]{1,15})#([0-9]{1,15})", job):
        return int(usual[1]), int(usual[2]), int(usual[3])
    return -1, 0, _FOREVER + int.from_bytes(hashlib.blake2b(job.encode(), digest_size=6).digest())
