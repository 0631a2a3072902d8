"""The password of a database location is never printed, stored, or used as a file name."""

import os
import socket
import traceback
from pathlib import Path

import pytest

from tests.support.ad_builders import make_job_ad
from tests.support.frozen_databases import execute_sql, open_raw_connection, read_table_rows, restore_frozen_database
from userprio import api
from userprio.store.connection import is_postgresql_url, redact_password

PASSWORD = "S3cretPw"
LOCATION_TEMPLATES = [
    "postgresql://ann:{password}@{address}/pool",
    "postgresql://ann@example.org:{password}@{address}/pool",
    "postgresql://ann/x:{password}@{address}/pool",
    "postgresql://ann:{password}/#?:%@{address}/pool",
    "postgresql://ann:x@{password}@{address}/pool",
    "postgresql://ann:x@{address}/{password}@{address}/pool",
    "postgresql://ann:x@{address}?{password}=1@{address}/pool",
    "postgresql://ann:{password}\udcff@{address}/pool",
    "postgresql://ann:{password}",
    "postgresql://ann:{password}@{address}x/pool",
    "postgresql://{address}/pool?password={password}",
    "postgresql://{address}/pool?pass%77ord={password}",
    "postgresql://{address}/pool?sslpassword={password}",
    "postgresql://{address}/pool?password=x&{password}=y",
    "postgresql://{address}/pool?password=x&password={password}",
    "postgresql://{address}/pool?password=x@{password}",
    "postgresql://{address}/pool?user=ann@example.org&password={password}",
    "postgresql://{address}/pool?sslmode=require?password={password}",
    "postgresql://{address}/pool?connect_timeout=x&password={password}",
    "postgresql://{address}/pool&password={password}",
    "postgresql://{address}/pool password={password}",
    "postgresql+psycopg2://ann:{password}@{address}/pool",
    "postgressql://ann:{password}@{address}/pool",
    "POSTGRESQL://ann:{password}@{address}/pool",
    "jdbc:postgresql://{address}/pool?password={password}",
    "postgresql:/ann:{password}@{address}/pool",
    "postgresql//ann:{password}@{address}/pool",
    "postgresql:ann:{password}@{address}/pool",
    "ann:{password}@{address}/pool",
    " postgresql://ann:{password}@{address}/pool",
    '"postgresql://ann:{password}@{address}/pool"',
    "sqlite:///postgresql://ann:{password}@{address}/pool",
    "host=127.0.0.1 port={port} dbname=pool password={password}",
    "password = '{password}' host=127.0.0.1 port={port}",
    "Host=127.0.0.1;Port={port};Password={password}",
]


@pytest.fixture
def format_location():
    """A function that fills a template with the password and with a bound loopback port that refuses connections."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        port = reserved_socket.getsockname()[1]
        yield lambda template: template.format(password=PASSWORD, address=f"127.0.0.1:{port}", port=port)


def find_files_with_password():
    """Return the paths below the working directory that have the password in their name or content."""
    return [
        path
        for path in Path().rglob("*")
        if PASSWORD in path.name or (path.is_file() and PASSWORD.encode() in path.read_bytes())
    ]


@pytest.mark.parametrize("template", LOCATION_TEMPLATES)
def test_database_option_with_password_fails_without_printing_it_or_creating_a_file(
    run_cli, write_file, monkeypatch, format_location, template
):
    location = format_location(template)
    write_file("history", make_job_ad(1))
    results = [
        run_cli("ingest", "history", "--db", location),
        run_cli("status", "--nagios", f"--db={location}"),
        run_cli("-db", location),
    ]
    monkeypatch.setenv("USERPRIO_DB", location)
    results += [run_cli("ingest", "--rebuild"), run_cli("usage")]

    assert all(result.code for result in results)
    assert PASSWORD not in repr(results)
    assert os.listdir() == ["history"]


@pytest.mark.parametrize("template", LOCATION_TEMPLATES)
def test_source_with_password_fails_without_printing_or_storing_it(run_cli, write_file, format_location, template):
    result = run_cli("ingest", write_file("history", make_job_ad(1)), format_location(template))

    assert result.code == 1
    assert PASSWORD not in result.out + result.err
    assert find_files_with_password() == []
    assert api.status().facts["jobs"] == 1


@pytest.mark.parametrize("template", [LOCATION_TEMPLATES[index] for index in (0, 10, 22, 25, 28, 32)])
@pytest.mark.parametrize(
    "command_line",
    [
        "{}",
        "-inputfile {}",
        "-at {}",
        "usage {}",
        "usage -db {}",
        "usage --bd={}",
        "usage --output {}",
        "usage --output={}",
        "usage -o{}",
        "usage --format {}",
        "usage --site {}",
        "jobs {}",
        "check {}",
        "status --nagios {}",
        "ingest --config {}",
        "ingest --site {}",
        "ingest --wait {}",
    ],
)
def test_misplaced_url_fails_without_printing_password(run_cli, ingest_ads, format_location, template, command_line):
    ingest_ads(make_job_ad(1))
    result = run_cli(*(word.format(format_location(template)) for word in command_line.split()))

    assert result.code != 0
    assert PASSWORD not in result.out + result.err
    assert find_files_with_password() == []


@pytest.mark.parametrize("path", ["pool-12:00.db", "ann@example.org/pool.db", "./host=ap1/pool.db", "postgres.db"])
def test_path_with_url_delimiters_is_a_file(ingest_ads, path):
    ingest_ads(make_job_ad(1), db=path)
    assert os.path.isfile(path)


@pytest.mark.parametrize("expression", ['ProjectName != "https://ann:x@example.org"', 'Owner =!= "password=x"'])
def test_expression_with_url_in_string_is_accepted(run_cli, ingest_ads, expression):
    ingest_ads(make_job_ad(1, ProjectName='"p"'))
    assert run_cli("usage", "--where", expression).code == 0


@pytest.mark.parametrize(
    ("location", "expected_text"),
    [
        ("postgresql://ann@db/pool", "postgresql://ann@db/pool"),
        ("postgresql://ann@example.org:x@db:5433/pool", "postgresql://ann@example.org:***@db:5433/pool"),
        ("postgresql://ann:x@db/pool?application_name=a@b", "postgresql://ann:***@db/pool"),
        ("postgresql:///pool?password=x&host=/run/postgresql", "postgresql:///pool?host=/run/postgresql"),
    ],
)
def test_redacted_url_identifies_database(location, expected_text):
    assert redact_password(location) == expected_text


def test_upgrade_removes_stored_passwords_from_database_and_backup(switch_database):
    location = restore_frozen_database("0002")
    for password in (f"{PASSWORD}1", f"{PASSWORD}2"):
        url = f"postgresql://ann@example.org:{password}@db/pool"
        execute_sql(
            f"INSERT INTO sources (place, read_at, error, tried_at) VALUES ('{url}', 0, 'at {url}: refused', 1)",
            f"INSERT INTO copied VALUES ('{url}', 'jobs', 0, 1)",
            f"INSERT INTO journal (id, time, who, target, action) VALUES (100{password[-1]}, 0, 'ann', '{url}', 'x')",
        )
    if not is_postgresql_url(location):
        with open_raw_connection() as connection:  # Leaves the password in free pages.
            connection.exec_driver_sql("PRAGMA secure_delete = OFF")
            connection.exec_driver_sql(f"INSERT INTO copied VALUES ('{url * 9000}', 'free', 0, 1)")
            connection.exec_driver_sql("DELETE FROM copied WHERE subject = 'free'")

    api.ingest(rebuild=True)

    redacted_url = redact_password(url)
    rows_by_table = read_table_rows()
    assert (redacted_url, 0, f"at {redacted_url}: refused", 1) in rows_by_table["source_statuses"]
    assert (redacted_url, "jobs", 0, 1) in rows_by_table["replicated_tokens"]
    assert PASSWORD not in repr(rows_by_table)
    assert find_files_with_password() == []
    if is_postgresql_url(location):
        assert PASSWORD not in repr(read_table_rows(schema_name="userprio_backup_0002"))


@pytest.mark.parametrize("template", [LOCATION_TEMPLATES[index] for index in (0, 10, 25, 28, 32)])
@pytest.mark.parametrize(
    ("function", "keyword"),
    [
        (api.ingest, "site"),
        (api.ingest, "config"),
        (api.usage, "site"),
        (api.check, "config"),
        (api.table, "inputfile"),
    ],
)
def test_api_file_argument_with_password_raises_without_it(ingest_ads, format_location, function, keyword, template):
    ingest_ads(make_job_ad(1))
    with pytest.raises(api.Error, match="unexpected URL") as raised:
        function(**{keyword: format_location(template)})

    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
