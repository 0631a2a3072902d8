"""Ingest with worker processes gives the same result as ingest in one process."""

import errno
import gzip
import multiprocessing.synchronize
import os
from functools import partial
from pathlib import Path

import pytest

from tests.support.ad_builders import DAY, HOUR, T0, make_job_ad, make_running_ad
from tests.support.histories import get_status_periods, make_daily_jobs, make_hourly_jobs
from userprio import api
from userprio.commands.ingest import directories, files, prefetch, replication, workers
from userprio.condor.formats import chunks


def get_total_slot_hours(**options):
    return api.usage(**options).facts["total"]["slot_hours"]


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def exit_worker_process(*_arguments):
    assert multiprocessing.parent_process(), "expected to run in a worker process, not in the test process"
    os._exit(1)


@pytest.fixture
def backlog_paths(monkeypatch):
    """Four rotations and a live file, each with one day of jobs. The second is compressed."""
    monkeypatch.setattr(prefetch, "_MIN_PREFETCH_BYTES", 1)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3000)
    paths = [Path("spool", name) for name in ("history.1", "history.2.gz", "history.3", "history.4", "history")]
    paths[0].parent.mkdir()
    for day, path in enumerate(paths):
        compress = gzip.compress if path.suffix == ".gz" else bytes
        path.write_bytes(compress(make_daily_jobs(day, day + 1).encode()))
    return paths


@pytest.fixture
def unprefetched_names(monkeypatch):
    """A list that collects the name of each file that is parsed without prefetching."""
    file_names, original_method = [], files.JobFileIngester._parse_and_add_chunks

    def record_name_and_parse(self, reader):
        file_names.append(os.path.basename(self._source.name))
        original_method(self, reader)

    monkeypatch.setattr(files.JobFileIngester, "_parse_and_add_chunks", record_name_and_parse)
    return file_names


@pytest.fixture
def small_copy_batches(monkeypatch):
    monkeypatch.setattr(replication, "_COPY_BATCH_SIZE", 20)
    monkeypatch.setattr(replication, "_MAX_JOBS_PER_HOUR", 30)


def test_run_tasks_with_many_tasks_respects_max_pending_tasks():
    """The ring buffer in the spool file depends on this limit."""
    results, pending_counts = [], []

    def iter_tasks():
        for index in range(20):
            pending_counts.append(index + 1 - len(results))
            yield partial(int, index)

    results.extend(workers.run_tasks(iter_tasks(), max_pending_tasks=4))
    assert results == list(range(20))
    assert max(pending_counts) <= 4


@pytest.mark.parametrize("failure_source", ["task", "iterator"])
def test_run_tasks_with_error_yields_earlier_results_first(failure_source):
    def iter_tasks():
        yield from (partial(int, index) for index in range(10))
        yield partial(os.stat, "missing") if failure_source == "task" else os.stat("missing")

    results = []
    with pytest.raises(FileNotFoundError):
        results.extend(workers.run_tasks(iter_tasks(), max_pending_tasks=4))
    assert results == list(range(10))


def test_file_parsed_in_many_chunks_gives_correct_line_number_and_total(write_file, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(workers, "_MAX_SERIAL_TASKS", 0)
    job_ads = [make_job_ad(index, start=T0 + index, seconds=index) for index in range(400)]
    job_ads[350] = job_ads[350].replace("JobStatus = 4", "junk")
    summary = api.ingest(write_file("history", *job_ads))
    expected_line_number = "".join(job_ads[:350]).count("\n") + 11
    assert f"history:{expected_line_number}: skipped" in summary.warnings[0]
    assert get_total_slot_hours() * HOUR == pytest.approx(sum(range(400)) - 350)


def test_backlog_is_prefetched_and_next_run_resumes_at_checkpoint(backlog_paths, unprefetched_names):
    invalid_ad = make_hourly_jobs(60, 61).replace("JobStatus = 4", "junk")
    backlog_paths[2].write_text(make_hourly_jobs(48, 60) + invalid_ad + make_hourly_jobs(61, 72))
    last_ad = make_hourly_jobs(120, 121)
    append_text(backlog_paths[4], last_ad[:100])
    summary = api.ingest("spool")
    assert summary.jobs == 119
    assert unprefetched_names == []
    assert get_status_periods() == []
    (warning,) = summary.warnings
    expected_line_number = make_hourly_jobs(48, 60).count("\n") + 11
    assert f"history.3:{expected_line_number}: skipped" in warning

    append_text(backlog_paths[4], last_ad[100:])
    byte_counts = []
    assert api.ingest("spool", on_read=byte_counts.append).jobs == 1
    assert sum(byte_counts) == len(last_ad)
    assert get_total_slot_hours() == 120


def test_renamed_files_are_not_parsed_again(backlog_paths, monkeypatch):
    api.ingest("spool")
    for module in ("parsing", "prefetch", "files"):
        monkeypatch.setattr(f"userprio.commands.ingest.{module}.parse_job_chunk", None)
    os.rename("spool", "moved")
    assert api.ingest("moved").jobs == 0


def test_file_appended_to_after_prefetch_is_parsed_again(backlog_paths, unprefetched_names, monkeypatch):
    def prefetch_and_append(session, paths):
        prefetched_files = list(prefetch.prefetch_files(session, paths))
        append_text(backlog_paths[4], make_hourly_jobs(120, 123))
        yield from prefetched_files

    monkeypatch.setattr(directories, "prefetch_files", prefetch_and_append)
    assert api.ingest("spool").jobs == 123
    assert unprefetched_names == ["history"]


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="no worker process starts on one core")
def test_prefetch_worker_crash_falls_back_to_parsing_each_file(backlog_paths, unprefetched_names, monkeypatch):
    monkeypatch.setattr(prefetch, "_parse_history_file", exit_worker_process)
    assert api.ingest("spool").jobs == 120
    assert unprefetched_names == [path.name for path in backlog_paths]


@pytest.mark.parametrize(
    ("patch_target", "function_name", "error_number"),
    [(multiprocessing.synchronize.SemLock, "__init__", errno.EROFS), (os, "fork", errno.EAGAIN)],
    ids=["read-only shared memory", "process limit"],
)
def test_ingest_without_worker_processes_stores_every_job(
    backlog_paths, monkeypatch, patch_target, function_name, error_number
):
    def raise_os_error(*arguments, **options):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(patch_target, function_name, raise_os_error)
    assert api.ingest("spool").jobs == 5 * 24
    assert get_total_slot_hours() == 5 * 24


def test_truncated_file_in_backlog_is_reported_and_later_files_are_stored(backlog_paths, run_cli):
    backlog_paths[1].write_bytes(backlog_paths[1].read_bytes()[:-4])
    result = run_cli("ingest", "spool")
    assert result.code == 1
    assert "history.2.gz: the compressed data is truncated" in result.err
    assert get_total_slot_hours(since=T0 + 2 * DAY) == 72


def test_parallel_copy_leaves_only_oversized_hours_to_serial_pass(ingest_ads, switch_database, small_copy_batches):
    source_location, total_counts = os.environ["USERPRIO_DB"], []
    oversized_hour_ads = [make_job_ad(cluster_id, "b.v", start=T0 + 5 * DAY) for cluster_id in range(40)]
    ingest_ads(make_daily_jobs(0, 10), *oversized_hour_ads)
    switch_database()

    def record_total_count(_operation, _completed_count, total_count):
        total_counts.append(total_count)

    assert api.ingest(source_location, on_progress=record_total_count).jobs == 280
    assert list(dict.fromkeys(total_counts)) == [239, 41]
    assert api.usage(every="hour").rows == api.usage(every="hour", db=source_location).rows
    assert api.ingest(source_location, on_progress=pytest.fail).jobs == 0


def test_source_change_during_parallel_copy_is_copied_by_same_run(ingest_ads, switch_database, small_copy_batches):
    source_location = os.environ["USERPRIO_DB"]
    pending_updates = [make_job_ad(1, start=T0, seconds=12 * DAY) + make_hourly_jobs(0, 2, cluster=9000)]
    ingest_ads(make_daily_jobs(0, 10))
    ingest_ads(make_running_ad(1, start=T0))
    switch_database()

    def update_source_once(*_progress):
        if pending_updates:
            ingest_ads(pending_updates.pop(), db=source_location)

    api.ingest(source_location, on_progress=update_source_once)
    assert get_total_slot_hours() == 240 + 12 * 24 + 2
