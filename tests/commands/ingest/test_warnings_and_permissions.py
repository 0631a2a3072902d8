"""`ingest` warns about inputs that it does not read."""

from tests.support.ad_builders import make_job_ad
from userprio import api


def test_directory_with_a_database_warns_on_every_run(ingest_ads):
    ingest_ads(make_job_ad(1), db="lib/pool.db")
    for _ in range(2):
        [warning] = api.ingest("lib").warnings
        assert "a database in it is read only if you name it" in warning


def test_rescan_without_sources_warns(ingest_ads):
    ingest_ads(make_job_ad(1))
    assert "--rescan had nothing to read" in api.ingest(keep="Site", rescan=True).warnings[0]
