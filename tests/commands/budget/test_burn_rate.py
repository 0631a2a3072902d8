"""An award's burn rate uses the coverage of its group's schedds. Each group uses 24 slot hours a day."""

import pytest

from tests.support.ad_builders import DAY, T0, map_column_by_key
from tests.support.histories import AB_CONFIG, make_daily_jobs
from userprio import api

SITE = "".join(f'[[award]]\ngroup = "{group}"\nslot_hours = 10000\n' for group in ("a", "b", "<none>"))


@pytest.fixture
def ingest_schedds(ingest_ads, write_file):
    """A function that stores 40 days of group a on ap1, and each range of days of group b on ap2."""

    def ingest_day_ranges(*day_ranges):
        ingest_ads(make_daily_jobs(0, 40), config=AB_CONFIG, at=T0, site=write_file("site.toml", SITE))
        for day_range in day_ranges:
            ingest_ads(make_daily_jobs(*day_range, group="b.u", schedd="ap2"))

    return ingest_day_ranges


@pytest.mark.parametrize("day_ranges", [[(0, 20)], [(30, 40)], [(0, 15), (25, 40)]], ids=["stale", "late", "gap"])
def test_burn_rate_excludes_time_in_which_own_schedd_is_missing(ingest_schedds, day_ranges):
    ingest_schedds(*day_ranges)
    burn_rates = map_column_by_key(api.budget(at=T0 + 40 * DAY).rows, "group", "per_day")

    assert burn_rates == pytest.approx({"a": 24, "b": 24, "<none>": 48})


def test_burn_rate_is_unknown_if_own_schedd_is_missing_for_30_days(ingest_schedds):
    ingest_schedds((0, 5))
    report = api.budget(at=T0 + 40 * DAY)

    assert map_column_by_key(report.rows, "group", "per_day") == {"a": 24, "b": None, "<none>": None}
    assert "A schedd of b, Whole pool is missing for the last 30 days" in report.notes[-1]
