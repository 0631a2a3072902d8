"""The view `daily_usage`: its values, and its update after each kind of change."""

import itertools

import pytest
import sqlalchemy as sa

from tests.support.ad_builders import ABC_CONFIG, DAY, HOUR, T0, make_accountant_dump, make_job_ad, make_running_ad
from tests.support.frozen_databases import execute_sql, open_raw_connection, restore_frozen_database
from userprio import api
from userprio.commands.ingest import session
from userprio.store.database import open_writer
from userprio.store.registry import IdRegistry

METRIC_KEYS = ("jobs", "slot_hours", "core_hours", "gpu_hours", "cost")
UTC_SITE = 'timezone = "UTC"\n'


def load_view(*column_names):
    """Return the view's rows as tuples of the day of the month and `column_names`, in order."""
    with open_raw_connection() as connection:
        rows = connection.execute(sa.text('SELECT * FROM daily_usage ORDER BY day, "group", submitter')).mappings()
        return [(int(str(row["day"])[-2:]), *(row[name] for name in column_names)) for row in rows]


def assert_view_equals_usage():
    expected_rows = {
        (row["start"].date().isoformat(), row["group"], row["submitter"]): pytest.approx(
            [row[key] for key in METRIC_KEYS]
        )
        for row in api.usage(every="day", by=["group", "submitter"]).rows
    }
    with open_raw_connection() as connection:
        rows = connection.execute(sa.text("SELECT * FROM daily_usage")).mappings()
        view_rows = {
            (str(row["day"]), row["group"], row["submitter"]): [row[key] for key in METRIC_KEYS] for row in rows
        }
    assert expected_rows
    assert view_rows == expected_rows


def overwrite_job_counts():
    """Set every stored job count to 99, so that a row that is later recomputed can be recognized."""
    execute_sql("UPDATE daily_totals SET job_count = 99")


@pytest.fixture
def ingest_site(write_file):
    """A function that stores its argument as the site file."""
    return lambda text: api.ingest(site=write_file("site.toml", text))


@pytest.fixture
def three_days(switch_database, ingest_ads, ingest_site):
    """A database with one job of a.b.u on each of 1, 2 and 3 March, from 01:00 to 02:00 UTC."""
    ingest_ads(*(make_job_ad(day + 1, "a.b.u", T0 + day * DAY + HOUR) for day in range(3)), config=ABC_CONFIG, at=T0)
    ingest_site(UTC_SITE)


def test_daily_usage_of_job_across_midnight_splits_hours_and_cost(switch_database, ingest_ads, ingest_site):
    ingest_ads(make_job_ad(1, "a.b.u", T0 + 22 * HOUR, 5 * HOUR, cores=2, RequestGPUs=1), config=ABC_CONFIG)
    ingest_site(
        f"{UTC_SITE}[[rate]]\nuntil = 2026-03-02\ncore_hour = 0.5\n[[rate]]\nsince = 2026-03-02\ngpu_hour = 0.125\n"
    )

    assert load_view("group", "submitter", *METRIC_KEYS) == [
        (1, "a.b", "a.b.u@x", 0, 4, 4, 2, 2),
        (2, "a.b", "a.b.u@x", 1, 6, 6, 3, 0.375),
    ]


def test_daily_usage_without_rates_has_null_cost(three_days):
    assert load_view("cost") == [(1, None), (2, None), (3, None)]


def test_daily_usage_filtered_by_date_literal_selects_days(three_days):
    with open_raw_connection() as connection:
        assert connection.scalar(sa.text("SELECT sum(slot_hours) FROM daily_usage WHERE day >= '2026-03-02'")) == 2


def test_daily_usage_after_zone_change_moves_usage_to_new_days(three_days, ingest_site):
    ingest_site('timezone = "America/Chicago"\n')

    assert load_view("slot_hours") == [(28, 1), (1, 1), (2, 1)]


def test_daily_usage_in_half_hour_zone_splits_hour_at_midnight(switch_database, ingest_ads, ingest_site):
    ingest_site('timezone = "Asia/Kolkata"\n')  # Midnight is at 18:30 UTC.
    ingest_ads(make_job_ad(1, "a.u", T0 + 18 * HOUR))
    ingest_ads(make_job_ad(2, "a.v", T0 + 18 * HOUR + 900))

    assert load_view("submitter", "slot_hours") == [
        (1, "a.u@x", 0.5),
        (1, "a.v@x", 0.25),
        (2, "a.u@x", 0.5),
        (2, "a.v@x", 0.75),
    ]


def test_daily_usage_on_daylight_saving_change_has_23_hours(ingest_ads, ingest_site):
    ingest_site('timezone = "America/Chicago"\n')
    ingest_ads(make_job_ad(1, "a.u", T0 + 7 * DAY + 6 * HOUR, 25 * HOUR))

    assert load_view("slot_hours") == [(8, 23), (9, 2)]


def test_daily_usage_after_new_job_recomputes_only_its_days_and_submitter(three_days, ingest_ads):
    ingest_ads(make_job_ad(4, "a.c.v", T0 + DAY))
    overwrite_job_counts()

    ingest_ads(make_job_ad(5, "a.b.u", T0 + DAY))

    assert load_view("group", "jobs") == [(1, "a.b", 99), (2, "a.b", 2), (2, "a.c", 99), (3, "a.b", 99)]


def test_daily_usage_of_submitter_on_two_schedds_sums_both(three_days, ingest_ads):
    ingest_ads(make_job_ad(9, "a.b.u", T0, GlobalJobId=f'"other#9.0#{T0}"'))

    assert load_view("slot_hours") == [(1, 2), (2, 1), (3, 1)]


def test_daily_usage_after_running_job_ends_has_final_totals(switch_database, ingest_ads, ingest_site):
    ingest_site(UTC_SITE)
    ingest_ads(make_running_ad(1, seconds=30 * HOUR))
    assert load_view("jobs", "slot_hours") == [(1, 0, 24), (2, 0, 6)]

    ingest_ads(make_job_ad(1, seconds=50 * HOUR))

    assert load_view("jobs", "slot_hours") == [(1, 0, 24), (2, 0, 24), (3, 1, 2)]


def test_daily_usage_after_dated_move_recomputes_only_its_days(three_days, ingest_site):
    overwrite_job_counts()

    ingest_site(f'{UTC_SITE}[[move]]\nfrom = "a.b"\nto = "a.c"\nsince = 2026-03-02\nuntil = 2026-03-03\n')

    assert load_view("group", "jobs") == [(1, "a.b", 99), (2, "a.c", 1), (3, "a.b", 99)]


def test_daily_usage_after_move_is_removed_restores_group(three_days, ingest_site):
    ingest_site(f'{UTC_SITE}[[move]]\nfrom = "a.b"\nto = "a.c"\n')
    assert load_view("group") == [(1, "a.c"), (2, "a.c"), (3, "a.c")]

    ingest_site(UTC_SITE)

    assert load_view("group") == [(1, "a.b"), (2, "a.b"), (3, "a.b")]


def test_daily_usage_after_new_rate_recomputes_only_its_days(three_days, ingest_site):
    ingest_site(f"{UTC_SITE}[[rate]]\nslot_hour = 1\n")
    overwrite_job_counts()

    ingest_site(f"{UTC_SITE}[[rate]]\nslot_hour = 1\nuntil = 2026-03-03\n[[rate]]\nslot_hour = 2\nsince = 2026-03-03\n")

    assert load_view("jobs", "cost") == [(1, 99, 1), (2, 99, 1), (3, 1, 2)]


def test_daily_usage_after_new_configuration_recomputes_only_later_days(three_days, ingest_ads):
    overwrite_job_counts()

    ingest_ads(config="GROUP_NAMES = a\nGROUP_QUOTA_a = 1\n", at=T0 + DAY + HOUR + 900)

    assert load_view("group", "jobs", "slot_hours") == [
        (1, "a.b", 99, 1),
        (2, "a", 1, 0.75),
        (2, "a.b", 0, 0.25),
        (3, "a", 1, 1),
    ]


def test_daily_usage_after_slot_weights_are_disabled_counts_wall_time(three_days, ingest_ads):
    ingest_ads(make_job_ad(4, "a.b.u", T0, cores=4), make_job_ad(5, "a.b.u", T0 + 2 * DAY, cores=4))

    ingest_ads(config=f"{ABC_CONFIG}NEGOTIATOR_USE_SLOT_WEIGHTS = false\n", at=T0 + DAY)

    assert load_view("slot_hours", "core_hours") == [(1, 5, 5), (2, 1, 1), (3, 2, 5)]


def test_daily_usage_after_letter_case_change_has_newest_spelling(three_days, ingest_ads):
    ingest_ads(config=ABC_CONFIG.replace("a.b", "a.B"), at=T0 + DAY)
    ingest_ads(make_job_ad(4, "a.b.u", T0))

    assert load_view("group") == [(1, "a.B"), (2, "a.B"), (3, "a.B")]


def test_daily_usage_after_schedd_domain_change_renames_submitter(three_days):
    with open_writer(None) as connection:
        registry = IdRegistry(connection)
        (schedd,) = registry.schedds.values()
        registry.update_schedd(schedd.name, config=schedd.config._replace(accounting_domain="site"))
        connection.commit()

    api.ingest(pool_size=1)

    assert load_view("submitter") == [(1, "a.b.u@site"), (2, "a.b.u@site"), (3, "a.b.u@site")]


def test_daily_usage_with_inferred_groups_follows_new_jobs_and_snapshots(switch_database, ingest_ads):
    cluster_ids = itertools.count(1)
    ingest_ads(make_job_ad(next(cluster_ids), "Chem.alice"))
    for user in ("u", "v", "w"):
        ingest_ads(make_job_ad(next(cluster_ids), f"chem.{user}", T0 + 5 * DAY, Owner=f'"{user}"'))
        assert_view_equals_usage()

    ingest_ads(make_accountant_dump(T0, {}))

    assert {group for _, group in load_view("group")} == {"<none>"}


def test_daily_usage_with_second_negotiator_follows_first_name(switch_database, ingest_ads):
    ingest_ads(make_job_ad(1, "a.b.u", T0 + 12 * HOUR), config=ABC_CONFIG, name="n2")

    ingest_ads(config="GROUP_NAMES = a\nGROUP_QUOTA_a = 1\n", name="n1")

    assert [group for _, group in load_view("group")] == ["a"]


def test_daily_usage_omits_uncharged_jobs(three_days, ingest_ads):
    ingest_ads(make_job_ad(4, "a.c.v", JobUniverse=12))

    assert load_view("group") == [(1, "a.b"), (2, "a.b"), (3, "a.b")]


def test_daily_usage_after_interrupted_ingest_is_completed_by_next_ingest(three_days, ingest_ads, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(session, "refresh_view_caches", interrupt)
        with pytest.raises(KeyboardInterrupt):
            ingest_ads(make_job_ad(4, "a.b.u", T0))

    api.ingest(pool_size=1)

    assert load_view("jobs") == [(1, 2), (2, 1), (3, 1)]


def test_daily_usage_after_rebuild_is_recomputed(three_days):
    overwrite_job_counts()
    execute_sql("UPDATE daily_totals SET day = '2026-04-09' WHERE day = '2026-03-01'")

    api.ingest(rebuild=True)

    assert load_view("jobs") == [(1, 1), (2, 1), (3, 1)]


def test_daily_usage_after_dry_run_is_unchanged(three_days, ingest_ads):
    ingest_ads(make_job_ad(4, "a.b.u", T0), dry_run=True)

    assert load_view("jobs") == [(1, 1), (2, 1), (3, 1)]


def test_daily_usage_in_copy_follows_source(switch_database, ingest_ads, ingest_site):
    source_location = switch_database()
    ingest_ads(make_job_ad(1), config=ABC_CONFIG)
    ingest_site(f"{UTC_SITE}[[rate]]\nslot_hour = 3\n")
    switch_database()
    api.ingest(source_location)
    ingest_ads(make_job_ad(2, start=T0 + DAY, cores=2), db=source_location)

    api.ingest(source_location)

    assert load_view("slot_hours", "cost") == [(1, 1, 3), (2, 2, 6)]


@pytest.mark.parametrize("database_name", ["0001", "0002", "0002-rules"])
def test_daily_usage_after_upgrade_equals_usage(switch_database, database_name):
    restore_frozen_database(database_name)

    api.ingest(rebuild=True)

    assert_view_equals_usage()


def test_daily_usage_after_account_loses_all_usage_drops_its_inferred_group(ingest_ads):
    ingest_ads(
        make_job_ad(1, "a.b.u", AcctGroup='"a"', AcctGroupUser='"b.u"'), make_running_ad(2, "a.b.v", T0 + 5 * DAY)
    )
    assert_view_equals_usage()

    ingest_ads(make_job_ad(2, "c.v", T0 + 5 * DAY))

    assert_view_equals_usage()
