"""The vectorized wait statistics, compared with the `statistics` module."""

import random
import statistics

import numpy as np
import pytest

from userprio.core.jobs.buckets import JobWaits, group_waits_by_interval
from userprio.query import wait_statistics as wait_statistics_module
from userprio.query.wait_statistics import KeyedWaits, WaitAggregator

ACCOUNT_COUNT = 40
BOUNDARIES = np.array([100, 200, 200, 350, 900])


@pytest.mark.parametrize("seed", range(10))
def test_wait_statistics_by_interval_and_account_match_statistics_module(seed, monkeypatch):
    monkeypatch.setattr(wait_statistics_module, "_WAIT_BATCH_SIZE", 50)
    monkeypatch.setattr(wait_statistics_module, "_WAIT_GROUP_BATCH_SIZE", 7)
    rng = random.Random(seed)
    max_wait_seconds = rng.choice([1, 1000, 10**8])
    jobs = sorted(
        (rng.randrange(ACCOUNT_COUNT), rng.randrange(1000), rng.randrange(max_wait_seconds)) for _ in range(2000)
    )
    account_ids, start_times, all_wait_seconds = np.array(jobs, float).T
    waits = JobWaits(start_times, account_ids, np.zeros(len(jobs)), all_wait_seconds)
    wait_groups, grouped_wait_seconds = group_waits_by_interval(waits, BOUNDARIES)
    interval_indices, group_account_ids, _, job_counts = np.array(wait_groups, np.int64)
    # Account 0 is assigned to no row.
    row_indices = np.where(group_account_ids == 0, -1, interval_indices * ACCOUNT_COUNT + group_account_ids)

    aggregator = WaitAggregator(KeyedWaits(interval_indices, group_account_ids, job_counts, grouped_wait_seconds))
    wait_statistics = aggregator.compute_wait_statistics(4 * ACCOUNT_COUNT, [row_indices], is_multi_interval=False)

    for row_index, row_statistics in enumerate(np.transpose(wait_statistics)):
        interval_index, row_account_id = divmod(row_index, ACCOUNT_COUNT)
        interval = range(BOUNDARIES[interval_index], BOUNDARIES[interval_index + 1])
        row_waits = [
            wait_seconds
            for account_id, start_time, wait_seconds in jobs
            if account_id == row_account_id > 0 and start_time in interval
        ]
        if len(row_waits) > 1:
            p90_seconds = statistics.quantiles(row_waits, n=10, method="inclusive")[-1]
            expected = [statistics.mean(row_waits), statistics.median(row_waits), p90_seconds]
            assert row_statistics.tolist() == pytest.approx(expected)
        else:
            assert np.array_equal(row_statistics, (row_waits or [np.nan]) * 3, equal_nan=True)
