"""Usage reports equal the ground truth of a simulated pool, and of a real pool whose schedd was restarted."""

import itertools
from collections import Counter
from random import Random

import pytest

from tests.support.ad_builders import map_column_by_key
from tests.support.simulation import DAY, HOUR, simulate_pool
from tests.support.simulation.observations import RECORDING_DIRECTORY, read_recorded_runs
from tests.support.simulation.pool import RUN_TOLERANCE_SECONDS
from userprio import api

HIGH_FAULT_SETTINGS = frozendict(
    days=5, jobs_per_day=60, median_run_hours=3, restart_count=6, evicted_share=0.25, held_share=0.1
)


def query_daily_seconds(by="submitter", metric="slot_hours"):
    """Return the nonzero values of `metric` in seconds, keyed by the start of the day and the value of `by`."""
    rows = api.usage(by=by, every="day").rows
    return Counter(
        {(row["start"].timestamp() // DAY * DAY, row[by]): row[metric] * HOUR for row in rows if row[metric]}
    )


def list_day_starts(pool):
    """Return the start of each UTC day of the simulation."""
    return range(pool.start - pool.start % DAY, pool.end, DAY)


def find_mismatches(pool, actual_seconds, by="submitter", resource="weight"):
    """Return (actual, expected) for each key at which `actual_seconds` is outside the tolerance of the ground truth."""
    expected_seconds, tolerance_seconds = Counter(), Counter()
    for day_start in list_day_starts(pool):
        for key, seconds in pool.compute_slot_seconds(day_start, day_start + DAY, by, resource).items():
            expected_seconds[day_start, key] = seconds
        for key, seconds in pool.compute_tolerances(day_start, day_start + DAY, by).items():
            tolerance_seconds[day_start, key] = seconds
    return {
        key: (actual_seconds[key], expected_seconds[key])
        for key in {*actual_seconds, *expected_seconds}
        if abs(actual_seconds[key] - expected_seconds[key]) > tolerance_seconds[key]
    }


def list_record_texts(pool):
    """Return the text of every history and epoch record of `pool`."""
    logs = [log for name in pool.schedds for log in (pool.get_history(name), pool.get_epoch_history(name))]
    return [record.text for log in logs for record in log.records]


def sample_queue_dumps(pool, rng):
    """Return the queue of each schedd of `pool` at 8 random times."""
    return [
        pool.format_queue(name, schedd.get_next_up_time(rng.randrange(pool.start, pool.end)))
        for name, schedd in pool.schedds.items()
        for _ in range(8)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_daily_usage_with_epochs_in_random_order_equals_ground_truth(ingest_ads, seed):
    pool, rng = simulate_pool(seed, **HIGH_FAULT_SETTINGS), Random(seed)
    record_texts, queue_dumps = list_record_texts(pool), sample_queue_dumps(pool, rng)
    rng.shuffle(record_texts)
    file_texts = ["".join(record_texts[offset::6]) for offset in range(6)]
    file_texts += ["".join(queue_dumps[offset::3]) for offset in range(3)]
    rng.shuffle(file_texts)
    for file_text in file_texts:
        summary = ingest_ads(file_text)
        assert summary.skipped == 0
        assert summary.doubtful == 0
    assert find_mismatches(pool, query_daily_seconds()) == {}
    assert find_mismatches(pool, query_daily_seconds(metric="core_hours"), resource="cores") == {}
    assert find_mismatches(pool, query_daily_seconds(metric="gpu_hours"), resource="gpus") == {}
    assert api.usage().facts["total"]["jobs"] == len(pool.jobs)


def test_runs_before_project_edit_keep_original_project(ingest_ads):
    pool = simulate_pool(1, **HIGH_FAULT_SETTINGS | {"removed_share": 0, "edited_share": 0.8})
    ingest_ads(*list_record_texts(pool))
    assert find_mismatches(pool, query_daily_seconds("ProjectName"), by="project") == {}


@pytest.mark.parametrize(("seed", "has_epochs"), [(0, True), (1, False)])
def test_usage_observed_in_queue_never_decreases(ingest_ads, tmp_path, seed, has_epochs):
    overrides = {"schedd_count": 1, "outage_count": 0, "cron_interval_hours": 13, "archiving_schedd_count": 1}
    pool = simulate_pool(seed, **HIGH_FAULT_SETTINGS | overrides)
    [schedd] = pool.schedds.values()
    last_observed_times = {}  # By id(), because a run is not hashable.
    usage_snapshots = [Counter()]
    for cron_run in pool.iter_cron_runs(tmp_path / "pool", has_epochs=has_epochs):
        queue_time = schedd.get_next_up_time(cron_run.timestamp)
        api.ingest(cron_run.paths)
        assert ingest_ads(pool.format_queue(schedd.name, queue_time)).doubtful == 0
        last_observed_times |= {id(run): queue_time for run in pool.runs if run.start <= queue_time < run.end}
        usage_snapshots.append(query_daily_seconds("schedd"))
        for day_start in list_day_starts(pool):
            day_end = day_start + DAY
            observed_slot_seconds = sum(
                run.compute_overlap_seconds(day_start, min(day_end, last_observed_times[id(run)])) * run.weight
                for run in pool.find_runs(day_start, day_end)
                if id(run) in last_observed_times
            )
            assert usage_snapshots[-1][day_start, schedd.name] >= observed_slot_seconds - 0.01
    assert last_observed_times
    if has_epochs:
        for earlier_usage, later_usage in itertools.pairwise(usage_snapshots):
            decreases = earlier_usage - later_usage
            assert {key: seconds for key, seconds in decreases.items() if seconds > 10 * pool.size} == {}
        assert find_mismatches(pool, query_daily_seconds()) == {}


def test_total_from_history_without_restarts_equals_ground_truth(ingest_ads):
    pool = simulate_pool(3, **HIGH_FAULT_SETTINGS | {"restart_count": 0})
    assert ingest_ads(*(pool.get_history(name).get_text() for name in pool.schedds)).doubtful == 0
    assert sum(query_daily_seconds().values()) == pytest.approx(sum(pool.compute_slot_seconds().values()))


@pytest.mark.parametrize(
    "file_patterns", list(itertools.permutations(["history", "epoch_history", "queue.*"])), ids=" ".join
)
def test_usage_of_recorded_restarts_equals_logged_runs(file_patterns):
    for file_pattern in file_patterns:
        summary = api.ingest(sorted(RECORDING_DIRECTORY.glob(f"{file_pattern}.gz")), keep="Case")
        assert summary.skipped == 0
        assert summary.doubtful == 0
    slot_hours_by_case = map_column_by_key(api.usage(by="Case").rows, "Case", "slot_hours")
    runs_by_case = read_recorded_runs()
    assert len(runs_by_case) > 20
    for case_name, runs in runs_by_case.items():
        weights = [2, 4] if case_name == "edited" else [2] * len(runs)
        expected_seconds = sum((run.end - run.start) * weight for run, weight in zip(runs, weights, strict=True))
        tolerance_seconds = RUN_TOLERANCE_SECONDS * sum(weights)
        assert slot_hours_by_case[case_name] * HOUR == pytest.approx(expected_seconds, abs=tolerance_seconds), case_name
