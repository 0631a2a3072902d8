"""Database failure handling: killed and concurrent writers, a full disk, read-only access and foreign files."""

import contextlib
import json
import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

from tests.support.ad_builders import HOUR, USERPRIO_COMMAND, make_job_ad
from tests.tools.benchmarks import make_history
from userprio import api
from userprio.store import schema
from userprio.store.database import open_writer

# Runs the CLI with small batches, so that an interruption can occur between any two of many commits.
# The empty line on stdout signals that the slow imports are complete.
SMALL_BATCH_SCRIPT = """
import numpy
import userprio.commands.ingest.command
from userprio.cli import main
from userprio.commands.ingest import session
from userprio.condor.formats import chunks

session._COMMIT_BATCH_SIZE = 50
chunks.CHUNK_BYTES = 50_000
print(flush=True)
main.run_cli()
"""
SMALL_BATCH_COMMAND = [sys.executable, "-c", SMALL_BATCH_SCRIPT]


@pytest.fixture(scope="module")
def history_path(tmp_path_factory):
    """The path of a generated history file with 4,000 jobs."""
    output_directory = tmp_path_factory.mktemp("history")
    subprocess.run([sys.executable, make_history.__file__, "--jobs", "4000", "--out", output_directory], check=True)
    return output_directory / "history"


@pytest.fixture(scope="module")
def expected_totals(history_path):
    """The job count and slot seconds of each submitter in `history_path`, as its generator recorded them."""
    totals_by_submitter = json.loads(history_path.with_name("truth.json").read_text())["submitters"]
    return {submitter: (totals["jobs"], totals["slot_time"]) for submitter, totals in totals_by_submitter.items()}


def load_submitter_totals():
    """Return the job count and slot seconds of each submitter in the default database."""
    rows = api.usage(by="submitter").rows
    return {row["submitter"]: (row["jobs"], round(row["slot_hours"] * HOUR, 3)) for row in rows}


def load_job_count_read_only(database_path):
    """Return the job count from a `status` process that cannot write to the directory of `database_path`."""
    # Root must drop the capability that overrides file permissions.
    command_prefix = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    directory = database_path.parent
    original_modes = {path: path.stat().st_mode for path in [*directory.iterdir(), directory]}
    for path, mode in original_modes.items():
        path.chmod(mode & ~0o222)
    assert subprocess.run([*command_prefix, "touch", directory / "new"], capture_output=True).returncode != 0
    status_command = [*command_prefix, *USERPRIO_COMMAND, "status", "--db", database_path, "--format", "json"]
    result = subprocess.run(status_command, capture_output=True)
    for path, mode in original_modes.items():
        path.chmod(mode)
    assert result.stderr == b""
    return json.loads(result.stdout)["jobs"]


def test_ingest_killed_at_fifty_random_times_resumes_to_exact_totals(history_path, expected_totals, switch_database):
    rng = random.Random(1)
    kill_count = 0
    while kill_count < 50:
        with subprocess.Popen([*SMALL_BATCH_COMMAND, "ingest", history_path], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            time.sleep(rng.uniform(0, 0.6))
            process.kill()
        if process.returncode == -signal.SIGKILL:
            kill_count += 1
        else:
            assert process.returncode == 0
            assert load_submitter_totals() == expected_totals
            switch_database()
    api.ingest(history_path)
    assert load_submitter_totals() == expected_totals


@pytest.mark.parametrize("max_file_bytes", [300_000, 900_000, 2_000_000])
def test_ingest_on_full_disk_fails_and_resumes_from_last_commit(history_path, expected_totals, max_file_bytes):
    def set_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    command = [*SMALL_BATCH_COMMAND, "ingest", history_path]
    result = subprocess.run(command, preexec_fn=set_file_size_limit, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "cannot use the database" in result.stderr
    api.ingest(history_path)
    assert load_submitter_totals() == expected_totals


def test_ingest_in_four_concurrent_processes_stores_each_job_once(history_path, expected_totals, switch_database):
    command = [*USERPRIO_COMMAND, "ingest", history_path]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE) for _ in range(4)]
    assert [process.communicate()[1] for process in processes] == [b""] * 4
    assert [process.returncode for process in processes] == [0] * 4
    assert load_submitter_totals() == expected_totals


def test_writer_lock_when_held_times_out_ingest_but_not_reports(run_cli, write_file, switch_database):
    api.ingest(write_file("history", make_job_ad(1)))
    with open_writer(None) as connection:
        connection.execute(schema.aggregates.delete())
        result = run_cli("ingest", "history", "--wait", 0.2)
        assert result.code == 1
        assert "waiting for the writer lock" in result.err
        assert load_submitter_totals() == {"a.u@x": (1, 3600)}


def test_status_without_write_permission_succeeds(write_file, tmp_path):
    database_path = tmp_path / "read_only/pool.db"
    api.ingest(write_file("history", make_job_ad(1)), db=database_path)
    assert load_job_count_read_only(database_path) == 1

    with open_writer(database_path) as connection:
        connection.execute(schema.aggregates.delete())
        assert load_job_count_read_only(database_path) == 1

    for auxiliary_path in database_path.parent.glob("pool.db-*"):
        auxiliary_path.unlink()
    assert load_job_count_read_only(database_path) == 1


@pytest.mark.parametrize("arguments", [["ingest", "history"], ["usage"], ["-all"]])
@pytest.mark.parametrize(
    ("version_table_name", "expected_message"),
    [
        pytest.param(None, "not a userprio database", id="text_file"),
        pytest.param("alembic_version", "not a userprio database", id="foreign_database"),
        pytest.param(schema.VERSION_TABLE_NAME, "newer userprio", id="newer_revision"),
    ],
)
def test_unsupported_database_file_is_rejected_and_not_modified(
    run_cli, write_file, tmp_path, version_table_name, expected_message, arguments
):
    database_path = write_file("test.db", "" if version_table_name else "unrelated text\n" * 99)
    write_file("history", make_job_ad(1))
    if version_table_name:
        with contextlib.closing(sqlite3.connect(database_path)) as connection:
            connection.executescript(
                f"CREATE TABLE {version_table_name} (version_num); INSERT INTO {version_table_name} VALUES ('9999')"
            )
    original_bytes = database_path.read_bytes()

    result = run_cli(*arguments)

    assert result.code == 1
    assert result.err.count("\n") == 1
    assert expected_message in result.err
    assert database_path.read_bytes() == original_bytes
    assert sorted(os.listdir(tmp_path)) == ["history", "test.db"]


@pytest.mark.parametrize("command", ["usage", "report", "status", "quotas", "-all"])
def test_report_without_database_suggests_ingest_and_creates_no_file(run_cli, tmp_path, command):
    assert "userprio ingest" in run_cli(command).err
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "url_template",
    [
        "{scheme_and_user}:s3cret@{address}/absent",
        "{scheme_and_user}@{address}/absent?password=s3cret",
        "{scheme_and_user}:x@s3cret@{address}/absent",
        "{scheme_and_user}:s3cret/x@{address}:x/y",
    ],
)
def test_error_message_for_database_url_omits_password(run_cli, create_postgresql_database, url_template):
    server_url = create_postgresql_database().rpartition("/")[0]
    scheme_and_user, _, address = server_url.rpartition("@")
    result = run_cli("status", "--db", url_template.format(scheme_and_user=scheme_and_user, address=address))
    assert result.code in (1, 2)
    assert "s3cret" not in result.out + result.err
