"""Shared fixtures. Every test gets its own database and working directory, UTC, and no HTCondor configuration."""

import itertools
import json
import os
import time
import uuid
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings
lazy import psycopg

from userprio import api
from userprio.cli.main import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


class CliResult(NamedTuple):
    """The exit code, stdout and stderr of one command."""

    code: int
    out: str
    err: str

    @property
    def rows(self):
        """The rows of a report in JSON format."""
        return json.loads(self.out)["rows"]


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch, set_time_zone):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USERPRIO_DB", str(tmp_path / "test.db"))
    monkeypatch.setenv("CONDOR_CONFIG", "/dev/null")
    set_time_zone("UTC")


@pytest.fixture
def set_time_zone(monkeypatch):
    """A function that sets the process's local time zone to `zone_name`."""

    def set_local_zone(zone_name):
        monkeypatch.setenv("TZ", zone_name)
        time.tzset()

    return set_local_zone


@pytest.fixture
def run_cli(capfd):
    """A function that runs `userprio` with `arguments` in this process, and returns a `CliResult`."""

    def run_command(*arguments):
        exit_code = main([str(argument) for argument in arguments])
        return CliResult(exit_code, *capfd.readouterr())

    return run_command


@pytest.fixture
def write_file(tmp_path):
    """A function that writes the concatenated `texts` to `file_name` in the working directory, and returns the path."""

    def write_texts(file_name, *texts):
        path = tmp_path / file_name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes("".join(texts).encode())
        return path

    return write_texts


@pytest.fixture
def ingest_ads(write_file):
    """A function that ingests `texts` as one new file, and returns the summary. `config` is configuration text."""
    file_numbers = itertools.count()

    def ingest_texts(*texts, config=None, **options):
        paths = [write_file(f"part{next(file_numbers)}.ads", *texts)] if texts else []
        return api.ingest(paths, config=[write_file("groups.conf", config)] if config else (), **options)

    return ingest_texts


@pytest.fixture
def create_postgresql_database():
    """A function that creates an empty PostgreSQL database, and returns its URL. It is dropped after the test."""
    server_url = os.environ.get("USERPRIO_TEST_POSTGRESQL")
    if not server_url:
        pytest.skip("no PostgreSQL server: set USERPRIO_TEST_POSTGRESQL to the URL of one, as .ci/run does")

    database_names = []
    with psycopg.connect(server_url, autocommit=True) as admin_connection:

        def create_database():
            database_name = f"userprio_test_{uuid.uuid4().hex}"
            admin_connection.execute(f"CREATE DATABASE {database_name}")
            database_names.append(database_name)
            return f"{server_url.rpartition('/')[0]}/{database_name}"

        yield create_database
        for database_name in database_names:
            admin_connection.execute(f"DROP DATABASE {database_name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgresql"])
def switch_database(request, tmp_path, monkeypatch):
    """A function that makes a new database the default, and returns its location.

    A test that uses this fixture runs once on SQLite and once on PostgreSQL.
    """
    file_numbers = itertools.count()
    create_database = request.getfixturevalue("create_postgresql_database") if request.param == "postgresql" else None

    def switch_to_new_database():
        database_location = create_database() if create_database else str(tmp_path / f"{next(file_numbers)}.db")
        monkeypatch.setenv("USERPRIO_DB", database_location)
        return database_location

    switch_to_new_database()
    return switch_to_new_database
