"""Upgrades and cache rebuilds are atomic, follow a backup, and preserve permissions."""

import contextlib
import fcntl
import os
import pty
import shutil
import signal
import struct
import subprocess
import sys
import termios
import uuid

import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory

from tests.support.ad_builders import USERPRIO_COMMAND, make_job_ad
from tests.support.frozen_databases import execute_sql, open_raw_connection, read_table_rows, restore_frozen_database
from userprio import api
from userprio.store import migration as migration_module
from userprio.store import schema
from userprio.store.connection import is_postgresql_url
from userprio.store.database import open_reader
from userprio.store.migration import MIGRATIONS_DIRECTORY
from userprio.store.views import VIEW_QUERIES

SLOT_HOURS_BY_REVISION = frozendict({"0001": 13, "0002": 40})
ALL_RELATION_NAMES = frozenset([*schema.metadata.tables, *VIEW_QUERIES])
ACL_XATTR_NAME = "system.posix_acl_access"

# It kills itself once the phase that its argument names has made progress.
SELF_KILLING_UPGRADE_SCRIPT = """
import os, signal, sys
from userprio import api

def kill_in_phase(phase, completed_count, total_count):
    if phase == sys.argv[1] and completed_count:
        os.kill(os.getpid(), signal.SIGKILL)

api.ingest(rebuild=True, on_progress=kill_in_phase)
"""

CLI_WITHOUT_HTCONDOR_SCRIPT = """
import runpy, sys
sys.modules.update(htcondor2=None, classad2=None)
runpy.run_module("userprio", run_name="__main__")
"""


def load_total_slot_hours():
    return api.usage().facts["total"]["slot_hours"]


def describe_table(inspector, table_name):
    return {
        "columns": [
            (column["name"], str(column["type"]), column["nullable"]) for column in inspector.get_columns(table_name)
        ],
        "primary_key": inspector.get_pk_constraint(table_name),
        "options": inspector.get_table_options(table_name),
        "indexes": [
            (index["name"], index["column_names"], *map(str, index["dialect_options"].values()))
            for index in inspector.get_indexes(table_name)
        ],
    }


def describe_schema():
    """Return a description of each table and the definition of each view of `$USERPRIO_DB`, keyed by name."""
    with open_raw_connection() as connection:
        inspector = sa.inspect(connection)
        table_names = set(inspector.get_table_names()) - {schema.VERSION_TABLE_NAME}
        tables = {name: describe_table(inspector, name) for name in table_names}
        return tables | {name: inspector.get_view_definition(name) for name in inspector.get_view_names()}


def read_backup_rows(database_location, revision):
    if is_postgresql_url(database_location):
        return read_table_rows(schema_name=f"userprio_backup_{revision}")
    return read_table_rows(f"{database_location}.backup-{revision}")


def load_readable_relations(role):
    with open_raw_connection() as connection:
        return {
            name for name in ALL_RELATION_NAMES if connection.scalar(sa.func.has_table_privilege(role, name, "SELECT"))
        }


@pytest.fixture
def postgresql_roles(create_postgresql_database, monkeypatch):
    """The names of two new roles. `$USERPRIO_DB` is an empty PostgreSQL database."""
    monkeypatch.setenv("USERPRIO_DB", create_postgresql_database())
    role_names = [f"userprio_test_{uuid.uuid4().hex}" for _ in range(2)]
    execute_sql(*(f"CREATE ROLE {name}" for name in role_names))
    yield role_names
    execute_sql(f"DROP OWNED BY {', '.join(role_names)}", f"DROP ROLE {', '.join(role_names)}")


def test_schema_revision_equals_newest_migration():
    assert ScriptDirectory(str(MIGRATIONS_DIRECTORY)).get_current_head() == schema.SCHEMA_REVISION


@pytest.mark.parametrize("revision", SLOT_HOURS_BY_REVISION)
def test_upgraded_schema_equals_schema_of_new_database(switch_database, revision):
    api.ingest(pool_size=1)
    expected_schema = describe_schema()
    assert expected_schema.keys() == ALL_RELATION_NAMES
    switch_database()
    restore_frozen_database(revision)

    api.ingest(rebuild=True)

    assert describe_schema() == expected_schema


@pytest.mark.parametrize("phase", ["upgrading", "rebuilding"])
@pytest.mark.parametrize(("revision", "expected_slot_hours"), SLOT_HOURS_BY_REVISION.items())
def test_upgrade_when_killed_leaves_old_database_unchanged(switch_database, revision, expected_slot_hours, phase):
    database_location = restore_frozen_database(revision)
    old_rows = read_table_rows()

    process = subprocess.run([sys.executable, "-c", SELF_KILLING_UPGRADE_SCRIPT, phase])

    assert process.returncode == -signal.SIGKILL
    assert read_table_rows() == old_rows
    api.ingest(rebuild=True)
    assert load_total_slot_hours() == expected_slot_hours
    assert read_backup_rows(database_location, revision) == old_rows


@pytest.mark.parametrize("revision", SLOT_HOURS_BY_REVISION)
def test_upgrade_in_dry_run_changes_nothing(switch_database, tmp_path, revision):
    restore_frozen_database(revision)
    old_rows = read_table_rows()

    api.ingest(rebuild=True, dry_run=True)

    assert read_table_rows() == old_rows
    assert list(tmp_path.glob("*backup*")) == []


def test_upgrade_with_user_views_over_public_views_keeps_them_working(switch_database):
    restore_frozen_database("0002")
    execute_sql(
        "CREATE VIEW site_jobs AS SELECT job, submitted, slot_hours FROM jobs",
        "CREATE VIEW site_total AS SELECT sum(slot_hours) AS slot_hours FROM site_jobs",
        "CREATE VIEW site_charges AS SELECT uncharged, negotiator FROM charges, capacity",
    )

    api.ingest(rebuild=True)

    with open_raw_connection() as connection:
        assert connection.scalar(sa.text("SELECT slot_hours FROM site_total")) == SLOT_HOURS_BY_REVISION["0002"]


@pytest.mark.parametrize(
    ("revision", "view_name", "view_query"),
    [("0001", "site_view", "slot FROM spans"), ("0002", "daily_usage", "job FROM jobs")],
)
def test_upgrade_with_conflicting_user_view_fails_with_remedy(
    run_cli, switch_database, revision, view_name, view_query
):
    restore_frozen_database(revision)
    execute_sql(f"CREATE VIEW {view_name} AS SELECT {view_query}")
    old_rows = read_table_rows()

    result = run_cli("ingest", "--rebuild")

    assert result.code == 1
    assert result.err.count("\n") == 1
    assert f"from format {revision} to {schema.SCHEMA_REVISION}" in result.err
    assert view_name in result.err
    assert "drop that view" in result.err
    assert read_table_rows() == old_rows


def test_upgraded_sqlite_file_has_no_free_pages():
    restore_frozen_database("0002-rules")

    api.ingest(rebuild=True)

    with open_raw_connection() as connection:
        assert connection.exec_driver_sql("PRAGMA freelist_count").scalar() == 0


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_backup_of_restricted_file_has_same_mode(mode):
    database_path = restore_frozen_database("0001")
    os.chmod(database_path, mode)

    api.ingest(rebuild=True)

    assert os.stat(f"{database_path}.backup-0001").st_mode & 0o777 == mode


def test_backup_of_file_with_acl_has_same_acl():
    # Entries are (tag, permissions, id). User 4321 may read and the group may not, although the mode is 640.
    acl_entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    encoded_acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in acl_entries)
    database_path = restore_frozen_database("0001")
    try:
        os.setxattr(database_path, ACL_XATTR_NAME, encoded_acl)
    except OSError:
        pytest.skip("this file system does not support ACLs")

    api.ingest(rebuild=True)

    assert os.getxattr(f"{database_path}.backup-0001", ACL_XATTR_NAME) == encoded_acl


def test_grants_after_upgrade_from_0001_are_preserved_and_not_widened(postgresql_roles):
    reader_role, analyst_role = postgresql_roles
    restore_frozen_database("0001")
    execute_sql(
        f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {reader_role}",
        f"GRANT SELECT ON spans, accounts TO {analyst_role}",
        f"ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO {analyst_role}",
    )

    api.ingest(rebuild=True)

    assert load_readable_relations(reader_role) == ALL_RELATION_NAMES
    analyst_relations = load_readable_relations(analyst_role)
    assert {"accounts", *VIEW_QUERIES} <= analyst_relations
    assert not analyst_relations & {"records", "journal", "skipped_records", "snapshots"}
    with open_raw_connection() as connection:
        assert not connection.scalar(sa.func.has_schema_privilege(analyst_role, "userprio_backup_0001", "USAGE"))


def test_grants_after_upgrade_from_0002_follow_renamed_tables(postgresql_roles):
    reader_role, analyst_role = postgresql_roles
    restore_frozen_database("0002")
    execute_sql(
        f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {reader_role}",
        f"GRANT SELECT ON records, configurations, sums, jobs TO {analyst_role}",
    )

    api.ingest(rebuild=True)

    assert load_readable_relations(reader_role) == ALL_RELATION_NAMES
    assert load_readable_relations(analyst_role) == {
        "records",
        "configurations",
        "aggregates",
        "jobs",
        "daily_keys",
        "daily_totals",
        "daily_usage",
    }


def test_upgrade_on_terminal_shows_progress():
    restore_frozen_database("0001")
    primary_fd, secondary_fd = pty.openpty()
    fcntl.ioctl(secondary_fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    terminal_output = b""

    with subprocess.Popen([*USERPRIO_COMMAND, "ingest", "--rebuild"], stderr=secondary_fd) as process:
        os.close(secondary_fd)
        with contextlib.suppress(OSError):  # Reading a pseudoterminal whose other end is closed raises EIO.
            while chunk := os.read(primary_fd, 4096):
                terminal_output += chunk
    os.close(primary_fd)

    assert process.returncode == 0
    assert 0 <= terminal_output.find(b"upgrading: ") < terminal_output.find(b"rebuilding: ")


def test_upgrade_without_htcondor_succeeds(monkeypatch):
    restore_frozen_database("0001")
    monkeypatch.delenv("CONDOR_CONFIG")

    command = [sys.executable, "-c", CLI_WITHOUT_HTCONDOR_SCRIPT, "ingest", "--rebuild"]
    process = subprocess.run(command, capture_output=True)

    assert process.stdout + process.stderr == b""
    assert process.returncode == 0
    assert load_total_slot_hours() == 13


def test_caches_of_other_version_are_rejected_until_rebuilt(run_cli, write_file, monkeypatch, switch_database):
    api.ingest(write_file("history", make_job_ad(1), make_job_ad(2)))
    execute_sql("DELETE FROM aggregates", "UPDATE records SET charged_slot_seconds = 0")

    with monkeypatch.context() as patch:
        patch.setattr(schema, "CACHE_VERSION", schema.CACHE_VERSION + 1)
        for command in ("usage", "report", "status", "-all"):
            result = run_cli(command)
            assert result.code == 1
            assert result.out == ""
            assert "ingest --rebuild" in result.err
        assert run_cli("ingest", "history") == (0, "", "")
        assert load_total_slot_hours() == 2

    for arguments in (["usage"], ["ingest", "history"]):
        assert "newer userprio" in run_cli(*arguments).err
    assert run_cli("ingest", "--rebuild") == (0, "", "")
    assert load_total_slot_hours() == 2


def test_future_revision_is_applied_atomically_after_backup(
    run_cli, write_file, tmp_path, monkeypatch, switch_database
):
    def write_next_revision(extra_statements):
        write_file(
            "scripts/versions/9000.py",
            f"import sqlalchemy as sa\nfrom alembic import op\nrevision, down_revision = '9000', '{old_revision}'\n",
            "def upgrade():\n op.create_table('new_table', sa.Column('new_column', sa.Text))\n",
            extra_statements,
        )

    api.ingest(write_file("history", make_job_ad(1)))
    old_revision, database_location = schema.SCHEMA_REVISION, os.environ["USERPRIO_DB"]
    script_directory = shutil.copytree(MIGRATIONS_DIRECTORY, tmp_path / "scripts")
    monkeypatch.setattr(migration_module, "MIGRATIONS_DIRECTORY", script_directory)
    monkeypatch.setattr(schema, "SCHEMA_REVISION", "9000")
    assert "older userprio" in run_cli("usage").err

    write_next_revision(" op.execute('DELETE FROM aggregates')\n op.execute('no such statement')\n")
    assert run_cli("ingest", "history").code == 1
    write_next_revision("")
    assert run_cli("ingest", "history") == (0, "", "")

    assert load_total_slot_hours() == 1
    if is_postgresql_url(database_location):
        with open_reader(None) as connection:
            assert connection.scalar(sa.text(f"SELECT count(*) FROM userprio_backup_{old_revision}.records")) == 1
    else:
        monkeypatch.setattr(schema, "SCHEMA_REVISION", old_revision)
        assert api.status(db=f"{database_location}.backup-{old_revision}").facts["jobs"] == 1
