"""Conflicts between history records, site files and negotiators, each of which is reported once."""

import itertools
import json
import os
import time

import pytest

from tests.support.ad_builders import HOUR, T0, make_accountant_dump, make_epoch_ad, make_job_ad, make_running_ad
from tests.support.usage_queries import get_nonzero_usage_by_key
from userprio import api
from userprio.store.database import open_reader
from userprio.store.site import load_journal_entries

RATE = "[[rate]]\ncore_hour = 0.5\n"
OTHER_RATE = "[[rate]]\ncore_hour = 2\n"
PAYER_WARNING = "job ap#1.0#1700000000 has conflicting history records: b.u@x counts, and a.u@x does not"


@pytest.mark.parametrize("groups", [("a.u", "b.u"), ("b.u", "a.u")])
def test_history_conflict_in_one_file_names_the_record_that_counts(ingest_ads, groups):
    summary = ingest_ads(*(make_job_ad(1, group) for group in groups))

    assert summary.warnings == [PAYER_WARNING]
    assert get_nonzero_usage_by_key() == {"b.u@x": 1}


@pytest.mark.parametrize("groups", [("a.u", "b.u"), ("b.u", "a.u")])
def test_history_conflict_across_files_is_reported_once(switch_database, write_file, groups):
    switch_database()
    first_path, second_path = (write_file(f"{group}.ads", make_job_ad(1, group)) for group in groups)

    assert api.ingest([first_path]).warnings == []
    assert api.ingest([second_path]).warnings == [PAYER_WARNING]
    assert api.ingest([first_path, second_path], rescan=True).warnings == []


def test_history_conflict_of_totals_gives_both_values_and_exit_code_3(write_file, run_cli):
    path = write_file("jobs.ads", make_job_ad(1, cores=2), make_job_ad(1, cores=2, CumulativeSlotTime=3600.0))

    exit_code, _, stderr = run_cli("ingest", path)

    assert exit_code == 3
    assert "a.u@x, 7,200 slot seconds counts, and a.u@x, 3,600 slot seconds does not" in stderr


def test_history_conflict_with_different_start_times_is_reported_once(ingest_ads):
    ads = make_job_ad(1, "a.u"), make_job_ad(1, "b.u", start=T0 + 2 * HOUR)

    assert ingest_ads(*ads).warnings == [PAYER_WARNING.replace("does not", "counts only for its own run")]
    assert get_nonzero_usage_by_key() == {"a.u@x": 1, "b.u@x": 1}
    assert ingest_ads(*ads, rescan=True).warnings == []


def test_history_conflict_of_three_records_is_silent_on_rescan(ingest_ads):
    ads = [make_job_ad(1, group) for group in ("a.u", "b.u", "c.u")]

    assert [len(ingest_ads(ad).warnings) for ad in ads] == [0, 1, 1]
    assert ingest_ads(*ads, rescan=True).warnings == []


@pytest.mark.parametrize(("source_group", "target_group"), [("a.u", "b.u"), ("b.u", "a.u")])
def test_history_conflict_in_a_copy_is_reported_once(ingest_ads, source_group, target_group):
    ingest_ads(make_job_ad(1, source_group), db="source.db")
    ingest_ads(make_job_ad(1, target_group))

    assert api.ingest(["source.db"]).warnings == [PAYER_WARNING]
    assert api.ingest(["source.db"], rescan=True).warnings == []


def test_history_conflict_in_a_dry_run_is_reported_again(ingest_ads):
    ingest_ads(make_job_ad(1, "a.u"))
    ingest_ads(make_job_ad(1, "b.u"), dry_run=True)

    assert ingest_ads(make_job_ad(1, "b.u")).warnings == [PAYER_WARNING]


def test_history_conflict_is_silent_after_a_restore(ingest_ads):
    ads = make_job_ad(1, "a.u"), make_job_ad(1, "b.u")
    ingest_ads(*ads, db="backup.db")
    api.ingest(["backup.db"])

    assert ingest_ads(*ads, rescan=True).warnings == []


def test_duplicates_epochs_and_queue_ads_are_no_conflict(ingest_ads):
    ingest_ads(make_running_ad(1, "c.u", seconds=60))

    assert ingest_ads(make_job_ad(1), make_job_ad(1), make_epoch_ad(1, "b.u")).warnings == []


def test_export_with_fewer_attributes_and_digits_is_no_conflict(ingest_ads):
    ingest_ads(make_job_ad(1, RequestGPUs=2, CumulativeRemoteUserCpu=100.0, CumulativeSlotTime=3600.0000001))
    assignments = (line.split(" = ") for line in make_job_ad(1, banner=False).strip().splitlines())

    assert ingest_ads(json.dumps([{name: json.loads(value) for name, value in assignments}])).warnings == []


@pytest.mark.parametrize("should_keep_mtime", [False, True])
def test_history_edited_in_place_at_the_same_length_is_read_again(write_file, should_keep_mtime):
    def write_history(group):
        return write_file("history", make_job_ad(2), make_job_ad(1, group), make_job_ad(3))

    path = write_history("a.u")
    old_stat = path.stat()
    api.ingest([path])
    write_history("b.u")
    if should_keep_mtime:
        os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))

    assert api.ingest([path]).warnings == [PAYER_WARNING]
    assert get_nonzero_usage_by_key() == {"a.u@x": 2, "b.u@x": 1}


@pytest.fixture
def store_site_file(write_file, monkeypatch):
    """A function that stores `text` as the site file of `db`. Every reading of the clock is a second later."""
    timestamps = itertools.count(int(time.time()))
    monkeypatch.setattr(time, "time", lambda: next(timestamps))
    return lambda text, db: api.ingest(site=write_file("site.toml", text), db=db)


def load_site_changes(db):
    with open_reader(db) as connection:
        return [entry.edit.action for entry in load_journal_entries(connection)]


@pytest.mark.parametrize(("source", "target"), [("older.db", "newer.db"), ("newer.db", "older.db")])
def test_site_file_discarded_by_a_merge_is_reported_once(store_site_file, source, target):
    store_site_file(RATE, "older.db")
    store_site_file(OTHER_RATE, "newer.db")

    [warning] = api.ingest([source], db=target).warnings

    assert "discarded" in warning
    assert "core_hour = 0.5" in warning
    assert load_site_changes(target)[-1] == "removed [[rate]] core_hour = 0.5"
    assert api.ingest([source], db=target).warnings == []


def test_site_file_updated_in_the_source_is_no_conflict_for_its_backup(store_site_file):
    for text in RATE, OTHER_RATE, RATE, "# No rates.\n":
        store_site_file(text, "pool.db")

        assert api.ingest(["pool.db"], db="backup.db").warnings == []
    assert load_site_changes("backup.db") == load_site_changes("pool.db")


def test_site_files_with_equal_entries_are_no_conflict(store_site_file):
    store_site_file(RATE, "older.db")
    store_site_file(f"# A comment.\n{RATE}", "newer.db")

    assert api.ingest(["older.db", "newer.db"]).warnings == []


def test_site_file_of_two_sources_is_reported_by_one_run(store_site_file):
    for text, db in (RATE, "1.db"), (RATE, "2.db"), (OTHER_RATE, "3.db"):
        store_site_file(text, db)

    assert len(api.ingest(["1.db", "2.db", "3.db"]).warnings) == 1
    assert api.ingest(["1.db", "2.db", "3.db"]).warnings == []


@pytest.fixture
def store_snapshots(ingest_ads):
    """A function that stores a snapshot of the negotiator `name` in `db` at each of `hours` after `T0`."""

    def store(db, name, hours):
        for hour in hours:
            ingest_ads(make_accountant_dump(T0 + hour * HOUR, {"a.u@x": (hour, T0)}), db=db, name=name)

    return store


def test_concurrent_negotiator_of_a_source_is_reported_once(store_snapshots):
    store_snapshots("test.db", "cm1", [0, 2, 4])
    store_snapshots("source.db", "cm2", [1, 3])

    [warning] = api.ingest(["source.db"]).warnings
    store_snapshots("source.db", "cm2", [5])

    assert "negotiator cm2 ran at the same time as cm1" in warning
    assert api.ingest(["source.db"]).warnings == []


def test_consecutive_negotiators_are_no_conflict(store_snapshots):
    store_snapshots("test.db", "cm1", [0, 1])
    store_snapshots("source.db", "cm2", [2, 3])

    assert api.ingest(["source.db"]).warnings == []


def test_second_negotiator_of_the_source_is_no_conflict_for_its_backup(store_snapshots):
    store_snapshots("source.db", "cm1", [0, 2, 4])
    api.ingest(["source.db"])
    store_snapshots("source.db", "cm2", [1, 3])

    assert api.ingest(["source.db"]).warnings == []
