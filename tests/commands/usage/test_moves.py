"""The site file's [[move]]: renames and corrections."""

import pytest

from tests.support.ad_builders import DAY, HOUR, T0, make_job_ad, map_column_by_key, parse_utc_time
from tests.support.simulation import simulate_pool
from userprio import api

CONFIG_TEMPLATE = "GROUP_NAMES = {0}, {0}.x, phys\nGROUP_QUOTA_{0} = 6\nGROUP_QUOTA_{0}.x = 2\nGROUP_QUOTA_phys = 4\n"
OLD_CONFIG, NEW_CONFIG = CONFIG_TEMPLATE.format("bio"), CONFIG_TEMPLATE.format("life")


def format_move(source_group, target_group, **extra_keys):
    """Return a [[move]] table in TOML."""
    lines = [f'{key} = "{value}"\n' for key, value in {"from": source_group, "to": target_group, **extra_keys}.items()]
    return "[[move]]\n" + "".join(lines)


def compute_slot_hours(dimension="group", **options):
    """Return the nonzero slot hours by each value of `dimension`."""
    return {row[dimension]: row["slot_hours"] for row in api.usage(by=dimension, **options).rows if row["slot_hours"]}


@pytest.mark.parametrize("config_mode", ["dated", "replaced", "none"])
@pytest.mark.parametrize("award_group", ["life", "bio"])
def test_renamed_group_includes_earlier_usage_in_every_report(
    ingest_ads, store_site_file, write_file, config_mode, award_group
):
    earlier_job_ads = [
        make_job_ad(1, "bio.ann", seconds=DAY),
        make_job_ad(2, "bio.x.bob", seconds=DAY, cores=2),
        make_job_ad(3, "phys.cy"),
    ]
    ingest_ads(
        *earlier_job_ads,
        make_job_ad(4, "life.ann", T0 + DAY, DAY, cores=4),
        make_job_ad(5, "life.x.bob", T0 + DAY, DAY),
        pool_size=10,
    )
    if config_mode != "none":
        ingest_ads(config=OLD_CONFIG, at=T0)
        ingest_ads(config=NEW_CONFIG, **({"at": T0 + DAY} if config_mode == "dated" else {"replace": True}))
    store_site_file(format_move("bio", "life"), f'[[award]]\ngroup = "{award_group}"\nslot_hours = 1000\n')

    assert map_column_by_key(api.usage().rows, "group", "slot_hours") == {
        "<none>": 0,
        "life": 120,
        "life.x": 72,
        "phys": 1,
    }
    assert compute_slot_hours("user", group="life") == {"ann@x": 120, "bob@x": 72}
    assert compute_slot_hours(period="2026-03-01", user="bob") == {"life.x": 48}
    assert sorted(row["group"] for row in api.jobs(group="life").rows) == ["life", "life", "life.x", "life.x"]
    report = api.report(config=write_file("new.conf", NEW_CONFIG) if config_mode == "none" else ())
    assert {row["group"]: (row["entitled_hours"], row["used_hours"]) for row in report.rows} == {
        "<none>": (480, 193),
        "life": (288, 192),
        "life.x": (96, 72),
        "phys": (192, 1),
    }
    budget = api.budget(at=T0 + 2 * DAY)
    assert map_column_by_key(budget.rows, "group", "used") == {"life": 192}
    for command_report in (api.usage(), api.jobs(), report, budget):
        assert "The site file moves usage from bio to life." in command_report.notes
        assert command_report.warnings == []


def test_move_to_another_parent_transfers_quota(ingest_ads, store_site_file):
    ingest_ads(make_job_ad(1, "bio.x.bob"), config=OLD_CONFIG, pool_size=10)

    def compute_entitled_hours(*moves):
        store_site_file(*moves)
        return map_column_by_key(api.report().rows, "group", "entitled_hours")

    assert compute_entitled_hours(format_move("bio.x", "phys")) == {"<none>": 10, "bio": 4, "phys": 6}
    assert compute_entitled_hours(format_move("bio.x", "bio")) == {"<none>": 10, "bio": 6, "phys": 4}
    assert compute_entitled_hours(format_move("phys", "bio.x")) == {"<none>": 10, "bio": 10, "bio.x": 6}
    assert compute_entitled_hours(format_move("<none>", "phys")) == {"<none>": 10, "bio": 6, "bio.x": 2, "phys": 4}


def test_dated_user_move_splits_hours_at_local_midnight(ingest_ads, store_site_file, run_cli, switch_database):
    start_time = parse_utc_time("2026-03-27T00:00")
    ingest_ads(
        make_job_ad(1, "bio.x.ann", start_time, 5 * DAY),
        make_job_ad(2, "bio.x.bob", start_time, 5 * DAY),
        config=OLD_CONFIG,
        pool_size=10,
    )
    table_arguments = ("-source", "jobs", "-allusers", "-af", "Name", "AccountingGroup", "WeightedAccumulatedUsage")
    original_table = run_cli(*table_arguments)
    move_toml = format_move("bio", "phys", user="ann", since="2026-03-29", until="2026-03-31", reason="wrong group")
    store_site_file(move_toml)
    assert compute_slot_hours() == {"bio.x": 192, "phys": 48}
    store_site_file('timezone = "Europe/Berlin"\n', move_toml)
    reader_options = {"tz": "Asia/Tokyo"}
    assert compute_slot_hours(**reader_options) == {"bio.x": 193, "phys": 47}
    assert compute_slot_hours("user") == {"ann@x": 120, "bob@x": 120}
    assert map_column_by_key(api.jobs(group="phys", **reader_options).rows, "submitter", "slot_hours") == {
        "bio.x.ann@x": 47
    }
    assert map_column_by_key(api.report(depth=1, **reader_options).rows, "group", "used_hours") == {
        "<none>": 240,
        "bio": 193,
        "phys": 47,
    }
    assert run_cli(*table_arguments) == original_table

    def list_move_notes(**options):
        return [note for note in api.usage(**options).notes if "moves" in note]

    move_text = "from bio to phys since 2026-03-29 until 2026-03-31"
    assert list_move_notes() == [f"The site file moves usage of ann {move_text} (wrong group)."]
    assert (
        list_move_notes(group="phys")
        == list_move_notes(group="bio.x")
        == [f"The site file moves usage of one user {move_text}."]
    )
    assert list_move_notes(period="2026-03-28") == list_move_notes(group="<none>") == []


@pytest.mark.parametrize(
    ("moves", "expected_hours"),
    [
        ([format_move("BIO", "Phys")], {"phys": 1 + 16, "phys.x": 2, "<none>": 4 + 8}),
        ([format_move("bio", "phys", user="king")], {"bio": 1, "bio.x": 2, "phys": 16, "<none>": 12}),
        ([format_move("bio", "phys", user="ada.king@x")], {"bio.x": 2, "phys": 17, "<none>": 12}),
        ([format_move("bio", "phys", user="ada.king@y")], {"bio": 1, "bio.x": 2, "phys": 16, "<none>": 12}),
        ([format_move("boi", "bio")], {"bio": 5, "bio.x": 2, "phys": 16, "<none>": 8}),
        ([format_move("<none>", "phys", user="alice")], {"bio": 1, "bio.x": 2, "phys": 24, "<none>": 4}),
        ([format_move("<none>", "phys")], {"bio": 1, "bio.x": 2, "phys": 28}),
        ([format_move("bio", "<none>")], {"phys": 16, "<none>": 15}),
        ([format_move("bio", "bio.x")], {"bio.x": 3, "phys": 16, "<none>": 12}),
        ([format_move("boi", "bio"), format_move("bio", "phys")], {"phys": 21, "phys.x": 2, "<none>": 8}),
        ([format_move("bio", "phys"), format_move("bio.x", "<none>", user="bob")], {"phys": 17, "<none>": 14}),
    ],
)
def test_move_reassigns_only_matching_usage(ingest_ads, store_site_file, moves, expected_hours):
    dotted_user_ad = make_job_ad(1, "bio.ada.king", Owner='"ada.king"')
    other_job_ads = [
        make_job_ad(2, "bio.x.bob", cores=2),
        make_job_ad(3, "boi.cy", cores=4),
        make_job_ad(4, None, cores=8),
    ]
    ingest_ads(dotted_user_ad, *other_job_ads, make_job_ad(5, "phys.di", cores=16), config=OLD_CONFIG, pool_size=50)
    store_site_file(*moves)
    assert compute_slot_hours() == expected_hours
    assert {row["group"] for row in api.jobs().rows} == set(expected_hours)
    assert api.report().rows[0]["used_hours"] == 31


def test_dated_move_without_config_includes_subgroups(ingest_ads, store_site_file):
    ingest_ads(make_job_ad(1, "bio.x.bob", seconds=2 * DAY))
    store_site_file(format_move("bio", "life", until="2026-03-02"))
    assert compute_slot_hours() == {"life.x": 24, "bio.x": 24}


def test_move_preserves_totals_and_its_removal_restores_reports(ingest_ads, store_site_file):
    pool = simulate_pool(4, days=5, jobs_per_day=50)
    ingest_ads(
        *(pool.get_history(schedd_name).get_text() for schedd_name in pool.schedds),
        config=pool.config,
        pool_size=pool.size,
    )
    site_text = '[[rate]]\ncore_hour = 0.013\n[[award]]\ngroup = "physics"\ncost = 1e6\n'

    def build_reports():
        usage = api.usage(by=["group", "user"], every="day", tz="Asia/Kolkata")
        reports = [usage, api.jobs(), api.report(), api.budget(at=pool.end + HOUR)]
        return [(report.rows, report.facts, report.notes) for report in reports]

    store_site_file(site_text)
    original_reports = build_reports()
    store_site_file(
        site_text,
        format_move("physics.cms", "biology", user="user03", since="2026-01-03"),
        format_move("astro", "physics.atlas"),
    )
    moved_reports = build_reports()
    for (rows, facts, _), (moved_rows, moved_facts, _) in zip(original_reports, moved_reports, strict=True):
        assert rows != moved_rows
        assert moved_facts.get("total", {}) == pytest.approx(facts.get("total", {}), rel=1e-12)
    assert moved_reports[2][0][0] == original_reports[2][0][0]
    store_site_file(site_text)
    assert build_reports() == original_reports


@pytest.mark.parametrize(
    "config", [None, "GROUP_NAMES = bio, bio.x, biology, life, life.x\n"], ids=["implied", "configured"]
)
@pytest.mark.parametrize(
    "move_conditions", [{}, {"user": "ann"}, {"since": "2026-03-01"}], ids=["rename", "user", "since"]
)
def test_move_of_name_prefix_excludes_longer_group_name(ingest_ads, store_site_file, config, move_conditions):
    ingest_ads(
        make_job_ad(1, "bio.ann"),
        make_job_ad(2, "bio.x.ann", cores=2),
        make_job_ad(3, "biology.ann", cores=4),
        config=config,
    )
    store_site_file(format_move("bio", "life", **move_conditions))
    assert compute_slot_hours() == {"life": 1, "life.x": 2, "biology": 4}
