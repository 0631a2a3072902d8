"""Tests of the simulation itself: realistic ads, consistent ground truth, and spools that lose the listed records."""

import hashlib
import itertools
import os
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tests.support.ad_builders import REPOSITORY_ROOT
from tests.support.simulation import DAY, FAULT_FREE_SETTINGS, HOUR, simulate_pool
from tests.support.simulation.invariants import INVARIANTS
from tests.support.simulation.observations import (
    AdKind,
    build_simulated_observations,
    parse_ads,
    read_recorded_observations,
    read_recorded_text,
)

FIRST_SCHEDD = "ap1.example.org"
FAULT_PREDICATES = frozendict(
    evicted_share=lambda job: len(job.runs) > 1,
    held_share=lambda job: len(job.runs) > 1,
    removed_share=lambda job: job.outcome == "removed",
    failed_share=lambda job: job.outcome == "failed",
    late_share=lambda job: job.write_times[0] > job.end_time,
)


@pytest.fixture(scope="module")
def pool():
    return simulate_pool(1, restart_count=12)


@pytest.fixture(scope="module")
def observations_by_source(pool):
    queue_times = [restart.up_time + 61 for schedd in pool.schedds.values() for restart in schedd.restarts]
    return {"recorded": read_recorded_observations(), "simulated": build_simulated_observations(pool, queue_times)}


def select_ads(observations, kind):
    """Return the ads of the `observations` of `kind`."""
    return [observation.ad for observation in observations if observation.kind == kind]


def collect_attribute_types(ads):
    """Return the set of (attribute name, value type) in `ads`."""
    return {(name, type(value)) for ad in ads for name, value in ad.items()}


def format_original_accounting_group(ad):
    """Return the quoted AccountingGroup that `ad` had at submission."""
    return f"{ad['AcctGroup'][:-1]}.{ad['AcctGroupUser'][1:]}"


def compute_pool_digest(seed):
    """Return a hash of the ads and outages that `seed` produces."""
    pool = simulate_pool(seed, days=3)
    texts = [
        pool.get_history(name).get_text()
        + pool.get_epoch_history(name).get_text()
        + pool.format_queue(name, pool.start + DAY)
        for name in pool.schedds
    ]
    return hashlib.sha256(repr((texts, pool.outages)).encode()).hexdigest()


@pytest.mark.parametrize("source", ["recorded", "simulated"])
@pytest.mark.parametrize("invariant", INVARIANTS, ids=lambda invariant: invariant.__name__)
def test_ads_satisfy_invariant(observations_by_source, source, invariant):
    observations = list(filter(INVARIANTS[invariant], observations_by_source[source]))
    assert observations
    for observation in observations:
        invariant(observation)


@pytest.mark.parametrize("kind", AdKind)
def test_simulated_attributes_exist_in_recording_with_same_type(observations_by_source, kind):
    simulated_types = collect_attribute_types(select_ads(observations_by_source["simulated"], kind))
    recorded_types = collect_attribute_types(select_ads(observations_by_source["recorded"], kind))
    # The recording has no queue dump of its one GPU job.
    assert simulated_types - recorded_types <= {("RequestGPUs", int)}


@pytest.mark.parametrize("source", ["recorded", "simulated"])
def test_first_epoch_of_edited_job_has_original_accounting_group(observations_by_source, source):
    epoch_ads = select_ads(observations_by_source[source], AdKind.EPOCH)
    edited_ads = [
        ad
        for ad in select_ads(observations_by_source[source], AdKind.HISTORY)
        if "AcctGroup" in ad and ad["AccountingGroup"] != format_original_accounting_group(ad)
    ]
    assert edited_ads
    for edited_ad in edited_ads:
        first_epoch_ad = next(ad for ad in epoch_ads if ad["GlobalJobId"] == edited_ad["GlobalJobId"])
        assert first_epoch_ad["AccountingGroup"] == format_original_accounting_group(edited_ad)


def test_banner_offset_points_to_previous_banner(pool):
    simulated_text = "".join(record.text for record in pool.list_rotated_files()[1].records)
    for text in (read_recorded_text("history"), simulated_text):
        banners = list(re.finditer(r"^\*\*\* Offset = (?P<offset>\d+)", text, re.MULTILINE))
        assert [int(banner["offset"]) for banner in banners] == [0] + [banner.start() for banner in banners[:-1]]


def test_output_depends_on_seed_but_not_on_process_or_time_zone():
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "PYTHONHASHSEED": "5", "TZ": "Asia/Tokyo"}
    source_code = "from tests.integration.test_simulation import compute_pool_digest; print(compute_pool_digest(1))"
    subprocess_digest = subprocess.check_output([sys.executable, "-c", source_code], env=environment, text=True).strip()
    assert subprocess_digest == compute_pool_digest(1)
    assert subprocess_digest != compute_pool_digest(2)


@pytest.mark.parametrize("setting_name", FAULT_PREDICATES)
def test_fault_occurs_only_when_enabled(setting_name):
    has_fault = FAULT_PREDICATES[setting_name]
    assert not any(map(has_fault, simulate_pool(1, days=2, **FAULT_FREE_SETTINGS).jobs))
    assert any(map(has_fault, simulate_pool(1, days=2, **FAULT_FREE_SETTINGS | {setting_name: 0.2}).jobs))


def test_crash_duplicates_history_record(pool):
    record_counts = Counter(record.job for name in pool.schedds for record in pool.get_history(name).records)
    duplicated_jobs = [job for job, record_count in record_counts.items() if record_count == 2]
    assert duplicated_jobs
    for job in duplicated_jobs:
        restarts = pool.schedds[job.schedd].restarts
        assert job.write_times in [[restart.down_time, restart.up_time] for restart in restarts]


def test_peak_weight_in_use_equals_pool_size(pool):
    weight_changes = [change for run in pool.runs for change in [(run.start, run.weight), (run.end, -run.weight)]]
    assert max(itertools.accumulate(weight_delta for _, weight_delta in sorted(weight_changes))) == pool.size


def test_daily_and_hourly_ground_truth_sums_to_total(pool):
    summed_daily_seconds = Counter()
    for day_start in range(pool.start, pool.end, DAY):
        summed_daily_seconds.update(pool.compute_slot_seconds(day_start, day_start + DAY))
    assert summed_daily_seconds == pool.compute_slot_seconds()
    assert summed_daily_seconds.total() == sum(run.wall_seconds * run.weight for run in pool.runs)
    assert sum(pool.count_runs().values()) == len(pool.runs)
    assert sum(pool.compute_tolerances().values()) == sum(10 * run.weight for run in pool.runs)

    hourly_seconds = pool.compute_hourly_subtree_slot_seconds()
    peak_hour_start = max(hourly_seconds["physics"], key=hourly_seconds["physics"].get)
    seconds_by_group = pool.compute_slot_seconds(peak_hour_start, peak_hour_start + HOUR, by="group")
    physics_seconds = sum(seconds for group, seconds in seconds_by_group.items() if group.startswith("physics"))
    assert hourly_seconds["physics"][peak_hour_start] == physics_seconds
    assert hourly_seconds["<none>"].total() == summed_daily_seconds.total()


def test_cumulative_slot_time_without_restarts_equals_ground_truth():
    pool = simulate_pool(2, days=4, schedd_count=1, restart_count=0)
    reported_seconds = sum(ad["CumulativeSlotTime"] for ad, _ in parse_ads(pool.get_history(FIRST_SCHEDD).get_text()))
    assert reported_seconds == sum(pool.compute_slot_seconds().values())


def test_rotated_file_name_has_local_time_of_next_record():
    files = simulate_pool(3, days=4, schedd_count=1, time_zone="Asia/Kolkata").get_history(FIRST_SCHEDD).files
    assert len(files) > 3
    for rotated_file, next_file in itertools.pairwise(files):
        local_time = datetime.strptime(rotated_file.rotated_name, "history.%Y%m%dT%H%M%S")
        assert local_time.replace(tzinfo=ZoneInfo("Asia/Kolkata")).timestamp() == next_file.records[0].write_time


@pytest.mark.parametrize("archive_count", [0, 1, 3])
def test_cron_runs_read_every_job_except_lost_records(tmp_path, archive_count):
    pool = simulate_pool(
        4, days=8, records_per_file=15, outage_count=2, archiving_schedd_count=archive_count, copy_share=0.1
    )
    read_job_ids = set()
    for cron_run in pool.iter_cron_runs(tmp_path):
        for path in cron_run.paths:
            read_job_ids.update(re.findall(r'GlobalJobId = "(.*)"', path.read_text()))
    lost_job_ids = {record.job.id for record in pool.find_lost_records()}
    assert lost_job_ids == {job.id for job in pool.jobs} - read_job_ids
    assert bool(lost_job_ids) == (archive_count < 3)
    assert set(cron_run.paths) == {path for path in tmp_path.rglob("*") if path.is_file()}
    assert list(tmp_path.glob("*/copies/*/history*"))


def test_spool_has_newest_records_and_rotation_preserves_inodes(tmp_path):
    pool = simulate_pool(5, days=5, schedd_count=1, outage_count=0)
    logs_by_name = {"history": pool.get_history(FIRST_SCHEDD), "epoch_history": pool.get_epoch_history(FIRST_SCHEDD)}
    inodes_by_first_ad = {}
    for cron_run in pool.iter_cron_runs(tmp_path, has_epochs=True):
        for log_name, log in logs_by_name.items():
            paths = [path for path in cron_run.paths if path.name.startswith(log_name)]
            assert len(paths) == min(3, len(log.list_files(cron_run.timestamp)))
            assert log.get_text(until=cron_run.timestamp).endswith("".join(path.read_text() for path in paths))
        for path in cron_run.paths:
            first_ad = path.read_text().partition("***")[0]
            assert inodes_by_first_ad.setdefault(first_ad, path.stat().st_ino) == path.stat().st_ino
