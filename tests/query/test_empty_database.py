"""The error for a database with no jobs names the database."""

import pytest

from tests.support.histories import AB_CONFIG


@pytest.mark.parametrize("command", ["usage", "jobs", "report", "replay"])
def test_error_without_jobs_names_the_database(ingest_ads, run_cli, tmp_path, command):
    ingest_ads(config=AB_CONFIG, pool_size=2)

    result = run_cli(command)

    assert result.code == 1
    assert f"{tmp_path / 'test.db'}: the database holds no jobs" in result.err


def test_error_without_jobs_on_postgresql_redacts_the_password(create_postgresql_database, ingest_ads, run_cli):
    url = create_postgresql_database()
    url_with_password = f"{url}?sslpassword=s3cret"
    ingest_ads(config=AB_CONFIG, pool_size=2, db=url_with_password)

    error_text = run_cli("usage", "--db", url_with_password).err

    assert url.rpartition("/")[2] in error_text
    assert "s3cret" not in error_text
