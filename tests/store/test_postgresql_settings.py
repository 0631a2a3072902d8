"""PostgreSQL databases with another encoding, or with limits on a transaction's duration."""

import os
import time

import pytest
lazy import psycopg

from tests.support.ad_builders import make_job_ad
from userprio import api


def execute_on_server(statement):
    with psycopg.connect(os.environ["USERPRIO_TEST_POSTGRESQL"], autocommit=True) as connection:
        connection.execute(statement)


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1", "EUC_JP"])
@pytest.mark.parametrize("arguments", [["ingest", "history", "--db"], ["usage", "--db"], ["ingest"]])
def test_database_that_is_not_utf8_is_refused_by_name(
    run_cli, write_file, create_postgresql_database, encoding, arguments
):
    url = create_postgresql_database()
    database_name = url.rpartition("/")[2]
    execute_on_server(f"DROP DATABASE {database_name}")
    execute_on_server(f"CREATE DATABASE {database_name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    write_file("history", make_job_ad(1))

    result = run_cli(*arguments, url)

    assert result.code == 1
    assert f"the database has the encoding {encoding}; expected UTF8" in result.err


def test_client_encoding_in_environment_is_ignored(ingest_ads, create_postgresql_database, monkeypatch):
    url = create_postgresql_database()
    monkeypatch.setenv("PGCLIENTENCODING", "SQL_ASCII")
    ingest_ads(make_job_ad(1, ProjectName='"気候"'), db=url)
    assert "気候" in [row["ProjectName"] for row in api.usage(db=url, by="ProjectName").rows]


@pytest.mark.parametrize("setting", ["transaction_timeout", "idle_in_transaction_session_timeout"])
def test_server_timeout_does_not_end_ingest_or_copy(write_file, create_postgresql_database, setting):
    source_url, target_url = create_postgresql_database(), create_postgresql_database()
    for url in (source_url, target_url):
        try:
            execute_on_server(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting} = '500ms'")
        except psycopg.errors.UndefinedObject:
            pytest.skip(f"{setting} requires PostgreSQL 17")

    def exceed_timeout(*_):
        time.sleep(0.7)

    assert api.ingest(write_file("history", make_job_ad(1)), db=source_url, on_read=exceed_timeout).jobs == 1
    assert api.ingest(source_url, db=target_url, on_progress=exceed_timeout).jobs == 1
