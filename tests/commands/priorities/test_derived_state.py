"""The priority table that is derived from jobs, and edits with `-source jobs`."""

import random
import time

import pytest

from tests.support.ad_builders import ABC_CONFIG, DAY, HOUR, T0, make_job_ad, map_column_by_key
from userprio import api
from userprio.query import derived_state as derived_state_module

JOB_ADS = [
    make_job_ad(1, "a.u1", seconds=HOUR),
    make_job_ad(2, "a.b.u2", seconds=2 * HOUR),
    make_job_ad(3, "a.c.u3", seconds=3 * HOUR),
]


def find_derived_ad(name, **table_options):
    """Return the job-derived ad of the submitter or group `name`, or None if there is none."""
    return next((ad for ad in api.table(source="jobs", **table_options).rows if ad["Name"] == name), None)


def test_table_from_jobs_with_grouprollup_lists_subtree_usage(run_cli, write_file, switch_database):
    config_path, history_path = write_file("groups.conf", ABC_CONFIG), write_file("history", *JOB_ADS)
    assert run_cli("ingest", "--config", config_path, "--pool-size", 10, history_path) == (0, "", "")
    lines = run_cli("-usage", "-allusers", "-grouporder", "-grouprollup").out.splitlines()
    assert [line.rstrip() for line in lines] == [
        "Last Priority Update:  3/1  03:00",
        "                   Wghted Total Usage       Usage             Last",
        "User Name          In Use (wghted-hrs)    Start Time       Usage Time",
        "------------------ ------ ------------ ---------------- ----------------",
        "<none>                  0         6.00                   3/01/2026 03:00",
        "a                       0         6.00  3/01/2026 00:00  3/01/2026 03:00",
        "a.b                     0         2.00  3/01/2026 00:00  3/01/2026 02:00",
        "a.c                     0         3.00  3/01/2026 00:00  3/01/2026 03:00",
        "a.u1@x                  0         1.00  3/01/2026 00:00  3/01/2026 01:00",
        "a.b.u2@x                0         2.00  3/01/2026 00:00  3/01/2026 02:00",
        "a.c.u3@x                0         3.00  3/01/2026 00:00  3/01/2026 03:00",
        "------------------ ------ ------------ ---------------- ----------------",
        "Number of users: 3      0         6.00",
    ]
    assert map_column_by_key(api.table().rows[:4], "Name", "SubtreeQuota") == {
        "<none>": 10,
        "a": 10,
        "a.b": 5,
        "a.c": 5,
    }


def test_table_at_past_time_counts_usage_up_to_that_time(ingest_ads, run_cli):
    ingest_ads(*JOB_ADS, make_job_ad(4, "a.late", start=T0 + 2 * HOUR))
    submitter_ads = [ad for ad in api.table(at=T0 + 5400).rows if "@" in ad["Name"]]
    expected_values_by_attribute = {
        "WeightedAccumulatedUsage": {"a.u1@x": 3600, "a.b.u2@x": 5400, "a.c.u3@x": 5400},
        "WeightedResourcesUsed": {"a.u1@x": 0, "a.b.u2@x": 1, "a.c.u3@x": 1},
        "LastUsageTime": {"a.u1@x": T0 + 3600, "a.b.u2@x": T0 + 5400, "a.c.u3@x": T0 + 5400},
    }
    for attribute, expected_values in expected_values_by_attribute.items():
        assert map_column_by_key(submitter_ads, "Name", attribute) == expected_values
    assert "the jobs begin at 2026-03-01" in run_cli("-at", "2026-02-01").err


def test_table_without_config_infers_groups_from_submitter_names(ingest_ads):
    ingest_ads(
        make_job_ad(1, "x.y.u"),
        make_job_ad(2, "X.v"),
        make_job_ad(3, "x.w"),
        make_job_ad(4, None, Owner='"first.last"'),
        make_job_ad(5, "nice-user.u"),
    )
    groups = [row for row in api.table().rows if row["IsAccountingGroup"]]
    assert map_column_by_key(groups, "Name", "WeightedAccumulatedUsage") == {"<none>": 7200, "x": 7200, "x.y": 3600}
    assert not any("ConfigQuota" in group for group in groups)


def test_usage_with_slot_weights_disabled_counts_each_slot_once(ingest_ads):
    ingest_ads(make_job_ad(1, cores=8), config=ABC_CONFIG + "NEGOTIATOR_USE_SLOT_WEIGHTS = false\n", pool_size=10)
    assert find_derived_ad("a.u@x")["WeightedAccumulatedUsage"] == HOUR
    assert api.report().rows[0]["used_hours"] == 1
    assert api.usage().rows[0]["subtree_slot_hours"] == 1


def test_priority_of_idle_submitter_decays_by_half_life_to_minimum(ingest_ads):
    config_text = ABC_CONFIG + "PRIORITY_HALFLIFE = 3600\nGROUP_PRIO_FACTOR_a.b = 10\n"
    ingest_ads(
        make_job_ad(1, "a.b.u", cores=4), make_job_ad(2, "a.b.u", start=T0 + 20 * HOUR, cores=4), config=config_text
    )
    priorities = [find_derived_ad("a.b.u@x", at=T0 + hours * HOUR)["Priority"] for hours in (1, 2, 3, 4, 21)]
    assert priorities == pytest.approx([22.5, 11.25, 5.625, 5, 22.5])
    assert find_derived_ad("a", at=T0 + HOUR)["Priority"] == pytest.approx(2250)


@pytest.mark.parametrize(("max_exact_jobs", "tolerance"), [(20_000, 1e-9), (5, 0.02)])
def test_priority_from_random_jobs_matches_per_minute_simulation(ingest_ads, monkeypatch, max_exact_jobs, tolerance):
    rng = random.Random(1)
    runs = [(rng.randrange(14000), rng.randrange(1, 300), rng.choice([1, 2, 8])) for _ in range(300)]
    ingest_ads(
        *(
            make_job_ad(cluster_id, start=T0 + 60 * start_minute, seconds=60 * run_minutes, cores=core_count)
            for cluster_id, (start_minute, run_minutes, core_count) in enumerate(runs)
        )
    )
    real_priority, decay_factor = 0.5, 0.5 ** (60 / DAY)
    for minute in range(14000):
        cores_in_use = sum(
            core_count for start_minute, run_minutes, core_count in runs if 0 <= minute - start_minute < run_minutes
        )
        real_priority = max(0.5, real_priority * decay_factor + cores_in_use * (1 - decay_factor))
    monkeypatch.setattr(derived_state_module, "_MAX_EXACT_JOBS", max_exact_jobs)
    assert find_derived_ad("a.u@x", at=T0 + 60 * 14000)["Priority"] == pytest.approx(
        1000 * real_priority, rel=tolerance
    )


@pytest.mark.parametrize(
    ("edit_arguments", "expected_message", "attribute", "expected_value"),
    [
        ("-setprio 2", "The priority of a.u1@x was set to 2.000000", "Priority", 2000),
        ("-setfactor 12", "The priority factor of a.u1@x was set to 12.000000", "Priority", 6),
        ("-setfloor 2.9", "The floor of a.u1@x was set to 2", "Floor", 2),
        ("-setceiling 9", "The ceiling of a.u1@x was set to 9", "Ceiling", 9),
        ("-setaccum 7200", "The Accumulated Usage of a.u1@x was set to 7200.000000", "WeightedAccumulatedUsage", 7200),
        ("-setbegin 17", "The Begin Usage Time of a.u1@x was set to 17", "BeginUsageTime", 17),
        ("-setlast 18", "The Last Usage Time of a.u1@x was set to 18", "LastUsageTime", 18),
        ("-resetusage", "The accumulated usage of a.u1@x was reset", "WeightedAccumulatedUsage", 0),
    ],
)
def test_edit_with_source_jobs_changes_only_current_state(
    ingest_ads, run_cli, edit_arguments, expected_message, attribute, expected_value
):
    ingest_ads(*JOB_ADS, config=ABC_CONFIG)
    original_usage_rows, original_past_ad = api.usage().rows, find_derived_ad("a.u1@x", at=T0 + DAY)
    flag, *values = edit_arguments.split()
    assert run_cli("-source", "jobs", flag, "a.u1@x", *values) == (0, expected_message + "\n", "")
    assert find_derived_ad("a.u1@x")[attribute] == pytest.approx(expected_value)
    assert api.usage().rows == original_usage_rows
    assert find_derived_ad("a.u1@x", at=T0 + DAY) == original_past_ad
    assert [row["name"] for row in api.status().rows if row["kind"] == "edit"] == ["a.u1@x"]


def test_usage_after_resetall_or_delete_accumulates_from_zero(ingest_ads, switch_database):
    ingest_ads(*JOB_ADS, config=ABC_CONFIG)
    api.edit("resetall", source="jobs")
    api.edit("delete", "a.b.u2@x", source="jobs")
    assert find_derived_ad("a.b.u2@x") is None
    assert {row["WeightedAccumulatedUsage"] for row in api.table().rows} == {0}
    start_time = int(time.time()) + 60
    ingest_ads(
        make_job_ad(4, "a.u1", start=start_time, seconds=50), make_job_ad(5, "a.b.u2", start=start_time, seconds=70)
    )
    assert [find_derived_ad(name)["WeightedAccumulatedUsage"] for name in ("a.u1@x", "a.b.u2@x", "a")] == [50, 70, 50]


def test_edit_of_unknown_submitter_warns_with_closest_name(ingest_ads, run_cli):
    ingest_ads(*JOB_ADS)
    result = run_cli("-source", "jobs", "-setfactor", "a.b.u22@x", 5)
    assert result.code == 0
    assert "did you mean a.b.u2@x" in result.err
