"""Ingest simulated years as cron would, and compare the reported coverage gaps with the records that were lost.

python -m tests.tools.coverage_years [YEARS [JOBS_PER_DAY]]
"""

import argparse
import itertools
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support.simulation import DAY, HOUR, simulate_pool
from userprio import api

UNRELIABLE_YEAR_SETTINGS = frozendict(
    start_time=1_704_068_237,  # 2024-01-01 00:17:17 UTC
    days=365,
    jobs_per_day=40,
    records_per_file=200,
    late_share=0.1,
    cron_interval_hours=5 * 24 + 1,
    outage_count=3,
    archiving_schedd_count=1,
    copy_share=0.1,
    first_cluster_id=5000,
)
_MIN_ROTATIONS_PER_FALSE_GAP = 475
_MAX_UNUSED_HOURS_ERROR = 0.02


class _Gap(NamedTuple):
    """A coverage gap that `status` reports."""

    schedd_name: str
    start: float
    end: float

    def contains_record(self, record):
        """Return whether the gap's schedd wrote `record` during the gap."""
        return record.job.schedd == self.schedd_name and self.start <= record.write_time <= self.end


def ingest_cron_runs(pool, directory):
    """Ingest the files of each cron run of `pool` under a new host name. Return the database path in `directory`."""
    config_path, database_path = directory / "groups.conf", directory / "pool.db"
    config_path.write_text(pool.config)
    api.ingest(db=database_path, config=config_path, pool_size=pool.size, at=pool.start)
    system_name, _, *version_fields = os.uname()
    for run_index, cron_run in enumerate(pool.iter_cron_runs(directory)):
        uname_result = os.uname_result((system_name, f"container-{run_index}", *version_fields))
        with mock.patch("os.uname", return_value=uname_result):
            api.ingest(cron_run.paths, db=database_path)
    return database_path


def measure_gap_accuracy(pool, database_path):
    """Compare `database_path` with the ground truth of `pool`.

    Return counts that can be summed over years, and the largest overestimate of a group's unused hours as a
    fraction of its entitled hours.
    """
    status_rows = api.status(db=database_path).rows
    gaps = [
        _Gap(row["name"], row["start"].timestamp(), row["end"].timestamp())
        for row in status_rows
        if row["kind"] == "gap"
    ]
    # A record deleted before the first cron run precedes the schedd's coverage, so it is missing but not in a gap.
    coverage_starts = {row["name"]: row["start"].timestamp() for row in status_rows if row["kind"] == "schedd"}
    lost_records = [
        record for record in pool.find_lost_records() if record.write_time >= coverage_starts[record.job.schedd]
    ]
    gaps_per_record = [[gap for gap in gaps if gap.contains_record(record)] for record in lost_records]
    counts = Counter(
        lost_record_count=len(lost_records),
        lost_in_gap_count=sum(map(bool, gaps_per_record)),
        rotation_count=len(pool.list_rotated_files()),
        gap_count=len(gaps),
        false_gap_count=len(set(gaps) - set(itertools.chain(*gaps_per_record))),
    )
    return counts, max(_iter_unused_hours_errors(pool, database_path))


def _iter_unused_hours_errors(pool, database_path):
    """Yield each group's reported minus true unused hours, as a fraction of its entitled hours."""
    start = pool.start // HOUR * HOUR + DAY
    end = (pool.start + pool.settings.submission_seconds) // HOUR * HOUR
    hour_starts = range(start, end, HOUR)
    slot_seconds_by_group = pool.compute_hourly_subtree_slot_seconds()
    for row in api.report(db=database_path, since=start, until=end).rows:
        quota = pool.quotas.get(row["group"], pool.size)
        hourly_slot_seconds = slot_seconds_by_group[row["group"]]
        true_unused_hours = sum(max(0, quota - hourly_slot_seconds[hour_start] / HOUR) for hour_start in hour_starts)
        yield (row["unused_hours"] - true_unused_hours) / (quota * len(hour_starts))


def main():
    """Print the results of each year and their totals. Return 0 if all accuracy thresholds are met, and otherwise 1."""
    default_jobs_per_day = UNRELIABLE_YEAR_SETTINGS["jobs_per_day"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("year_count", metavar="YEARS", type=int, nargs="?", default=20)
    parser.add_argument("jobs_per_day", metavar="JOBS_PER_DAY", type=int, nargs="?", default=default_jobs_per_day)
    options = parser.parse_args()

    # The interval is scaled so that the number of jobs between two cron runs stays constant.
    interval_hours = UNRELIABLE_YEAR_SETTINGS["cron_interval_hours"] * default_jobs_per_day / options.jobs_per_day
    settings = UNRELIABLE_YEAR_SETTINGS | {"jobs_per_day": options.jobs_per_day, "cron_interval_hours": interval_hours}
    totals, max_unused_error = Counter(), -1
    for seed in range(options.year_count):
        pool = simulate_pool(seed, **settings)
        with tempfile.TemporaryDirectory() as directory:
            counts, unused_error = measure_gap_accuracy(pool, ingest_cron_runs(pool, Path(directory)))
        print(f"seed {seed}: {dict(counts)}, error of unused hours {unused_error:+.3%}", flush=True)
        totals += counts
        max_unused_error = max(max_unused_error, unused_error)

    print(f"{totals['lost_in_gap_count']:,} of {totals['lost_record_count']:,} lost records lie inside a reported gap")
    print(f"{totals['false_gap_count']} of {totals['rotation_count']:,} rotations caused a false gap")
    print(f"unused hours exceed the true ones by at most {max_unused_error:+.3%} of a group's entitlement")
    is_accurate = (
        totals["lost_in_gap_count"] == totals["lost_record_count"]
        and _MIN_ROTATIONS_PER_FALSE_GAP * totals["false_gap_count"] <= totals["rotation_count"]
        and max_unused_error <= _MAX_UNUSED_HOURS_ERROR
    )
    return 0 if is_accurate else 1


if __name__ == "__main__":
    sys.exit(main())
