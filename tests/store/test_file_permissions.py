"""Who can read a copy, who owns the side files, and what a reader without write access sees."""

import contextlib
import os
import sqlite3
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.ad_builders import T0, make_job_ad
from tests.support.frozen_databases import restore_frozen_database
from userprio import api

OTHER_ID = 1234
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")

# Begins a read transaction, and prints its record count after it receives a line.
READER_SCRIPT = """
import sys
from userprio.store.database import open_reader

with open_reader(sys.argv[1]) as connection:
    print(flush=True)
    input()
    print(connection.exec_driver_sql("SELECT count(*) FROM records").scalar_one())
"""


@pytest.fixture
def public_directory():
    """A directory that every user can reach, unlike `tmp_path`. The umask is 022."""
    previous_umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)
    os.umask(previous_umask)


def is_readable_by_others(path):
    return bool(os.stat(path).st_mode & (stat.S_IRGRP | stat.S_IROTH))


@pytest.mark.parametrize(
    ("restricted_path", "mode", "is_expected_readable"),
    [
        ("outer/inner/pool.db", 0o644, True),
        ("outer/inner/pool.db", 0o640, False),
        ("outer/inner/pool.db", 0o604, False),
        ("outer/inner/pool.db", 0o600, False),
        ("outer/inner", 0o711, True),
        ("outer/inner", 0o750, False),
        ("outer", 0o700, False),
    ],
)
@pytest.mark.parametrize("source_name", ["outer/inner/pool.db", "link.db"])
def test_copy_is_no_more_readable_than_source(
    ingest_ads, public_directory, source_name, restricted_path, mode, is_expected_readable
):
    ingest_ads(make_job_ad(1), db=public_directory / "outer/inner/pool.db")
    (public_directory / "link.db").symlink_to("outer/inner/pool.db")
    (public_directory / restricted_path).chmod(mode)

    api.ingest(public_directory / source_name, db="new/copy.db")

    assert is_readable_by_others("new/copy.db") == is_expected_readable
    assert is_readable_by_others("new/copy.db-wal") == is_expected_readable


def test_copy_of_private_source_into_empty_file_is_private(ingest_ads, write_file):
    ingest_ads(make_job_ad(1))
    os.chmod("test.db", 0o600)
    write_file("copy.db").chmod(0o644)
    api.ingest("test.db", db="copy.db")
    assert not is_readable_by_others("copy.db")


def test_upgrade_through_link_puts_backup_beside_database(public_directory):
    location = restore_frozen_database("0002")
    (public_directory / "link.db").symlink_to(location)
    api.ingest(db=public_directory / "link.db", rebuild=True)
    assert os.listdir(public_directory) == ["link.db"]
    assert os.path.exists(f"{location}.backup-0002")


@requires_root
def test_side_files_created_by_root_get_database_owner_and_mode():
    location = restore_frozen_database("0002")
    os.chown(location, OTHER_ID, OTHER_ID)
    os.chmod(location, 0o660)
    api.ingest(rebuild=True)
    for suffix in ("-lock", "-wal", "-shm", ".backup-0002"):
        file_status = os.stat(location + suffix)
        assert (file_status.st_uid, file_status.st_gid) == (OTHER_ID, OTHER_ID)
        assert stat.S_IMODE(file_status.st_mode) == 0o660


@requires_root
def test_report_of_another_user_creates_no_side_files(ingest_ads, public_directory):
    ingest_ads(make_job_ad(1))
    database_path = public_directory / "pool.db"
    database_path.write_bytes(Path("test.db").read_bytes())
    public_directory.chmod(0o777)
    api.status()  # Imports the modules, which the other user may be unable to read.
    os.seteuid(OTHER_ID)
    try:
        job_count = api.status(db=database_path).facts["jobs"]
    finally:
        os.seteuid(0)
    assert job_count == 1
    assert os.listdir(public_directory) == ["pool.db"]


@pytest.mark.parametrize("deleted_suffixes", [(), ("-shm",), ("-wal", "-shm")])
def test_reader_without_write_access_sees_state_before_concurrent_ingests(ingest_ads, tmp_path, deleted_suffixes):
    database_path = tmp_path / "data/pool.db"
    ingest_ads(make_job_ad(1), db=database_path)
    for suffix in deleted_suffixes:
        os.remove(f"{database_path}{suffix}")
    original_modes = {path: path.stat().st_mode for path in [*database_path.parent.iterdir(), database_path.parent]}
    for path, mode in original_modes.items():
        path.chmod(mode & ~0o222)
    command_prefix = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    command = [*command_prefix, sys.executable, "-c", READER_SCRIPT, database_path]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
        reader.stdout.readline()
        for path, mode in original_modes.items():
            path.chmod(mode)
        for first_id in (100, 200):
            ingest_ads(*(make_job_ad(first_id + index, start=T0 + index) for index in range(100)), db=database_path)
        with contextlib.closing(sqlite3.connect(database_path)) as sql_client:  # The last client to close checkpoints.
            sql_client.execute("SELECT count(*) FROM records").fetchall()
        output, _ = reader.communicate("\n")

    assert output == "1\n"
    assert api.status(db=database_path).facts["jobs"] == 201


@requires_root
def test_lock_file_of_root_does_not_block_database_owner(public_directory, write_file):
    database_path = public_directory / "pool.db"
    api.ingest(write_file("history", make_job_ad(1)), db=database_path, rebuild=True)
    for suffix in ("", "-wal", "-shm"):
        os.chown(f"{database_path}{suffix}", OTHER_ID, OTHER_ID)
    os.seteuid(OTHER_ID)
    try:
        summary = api.ingest(db=database_path, rebuild=True)
    finally:
        os.seteuid(0)
    assert summary.errors == []
