"""Ingesting files stores every valid record exactly once, and reports each invalid one."""

import gzip
import os
import re
import subprocess

import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    BUSY_POOL,
    DAY,
    FIXTURES,
    HOUR,
    T0,
    USERPRIO_COMMAND,
    make_job_ad,
    make_running_ad,
    map_column_by_key,
)
from userprio import api

JOB_ADS = [make_job_ad(cluster_id, start=T0 + cluster_id * HOUR) for cluster_id in range(12)]
FIRST_AD_LINE_COUNT = JOB_ADS[0].count("\n")
SILENT_SUCCESS = (0, "", "")


def count_stored_jobs():
    return api.status().facts["jobs"]


def read_busy_pool_export(export_format):
    return gzip.decompress((BUSY_POOL / f"exports/condor_history.{export_format}.gz").read_bytes())


def ingest_and_count_bytes(path):
    byte_counts = []
    api.ingest(path, on_read=byte_counts.append)
    return sum(byte_counts)


@pytest.mark.parametrize("export_format", ["long", "json", "jsonl", "xml"])
def test_export_in_any_format_gives_same_usage_as_history(export_format):
    options = {"keep": ["Case", "Args", "ToE", "RequestDisk"]}
    api.ingest(sorted(BUSY_POOL.glob("history/history*")), db="files.db", **options)
    assert api.ingest(BUSY_POOL / f"exports/condor_history.{export_format}.gz", **options).jobs == 188
    group_keys = ["submitter", "Case", "Args", "ToE.How", "RequestDisk"]
    assert api.usage(by=group_keys).rows == api.usage(by=group_keys, db="files.db").rows


@pytest.mark.parametrize("is_reversed", [False, True])
def test_epochs_and_queue_dumps_in_any_order_keep_totals_and_split_edited_job(is_reversed):
    api.ingest(sorted(BUSY_POOL.glob("history/history*")), db="history_only.db")
    paths = [*BUSY_POOL.glob("history/*"), *BUSY_POOL.glob("snapshots/*/queue.ads.gz"), BUSY_POOL / "per-job-history"]
    for path in sorted(paths, reverse=is_reversed):
        assert not api.ingest(path).warnings
    for metric in ("jobs", "slot_hours", "core_hours", "wasted_slot_hours"):
        assert api.usage().facts["total"][metric] == api.usage(db="history_only.db").facts["total"][metric]
    hours_by_submitter = map_column_by_key(api.usage(by="submitter").rows, "submitter", "slot_hours")
    assert hours_by_submitter["chem.theory.mover@example.org"] * HOUR == pytest.approx(21)
    assert hours_by_submitter["physics.atlas.mover@example.org"] * HOUR == pytest.approx(35)


@pytest.mark.parametrize("has_banner", [True, False])
@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("AccountingGroup", "\ufeffAccountingGroup"),
        lambda text: text.replace("MyType", 'OrigAccountingGroup = "x"\nAd = [ AccountingGroup = "y" ]\nMyType'),
        lambda text: f"user@ap:~$ condor_history -l\n\n{text}\n\nuser@ap:~$ ",
        lambda text: "Jobs of March\n-- Schedd: ap : <127.0.0.1:9618?sock=x>\n" + text,
        lambda text: re.sub(r"(?m)^\w+", lambda match: match[0].upper(), text),
        lambda text: text.replace(" = ", "="),
        lambda text: re.sub(r"(?m)^(.*)$", r"  \1 ", text),
        lambda text: re.sub(r"(?m)^(\*\*\*.*|)\n", r"\1\n\n\n", text),
        lambda text: text.replace("MyType", 'Note = "*** stars"\nRemoteWallClockTime = 0\nMyType'),
    ],
)
def test_reformatted_or_pasted_file_gives_same_usage(ingest_ads, transform_text, has_banner):
    text = "".join(make_job_ad(index, f"a.u{index}", cores=index, banner=has_banner) for index in (1, 2, 3))
    assert ingest_ads(transform_text(text)).warnings == []
    assert map_column_by_key(api.usage(by="user").rows, "user", "slot_hours") == {"u1@x": 1, "u2@x": 2, "u3@x": 3}


@pytest.mark.parametrize(
    ("invalid_ad", "line_number", "expected_reason"),
    [
        (JOB_ADS[1].replace("JobStatus = 4", "j#unk"), 11, "not `Name = value`"),
        (JOB_ADS[1].replace("MyType", "\0\0\0MyType"), 15, "not `Name = value`"),
        (make_job_ad(1, GlobalJobId=None), 1, "no GlobalJobId"),
        (make_job_ad(1, CompletionDate=None, EnteredCurrentStatus='"soon"'), 1, "neither CompletionDate"),
        (make_job_ad(1, start=7_000_000_000), 1, "more than a year from now"),
        (make_running_ad(1, ServerTime=None)[:-1] + "***\n", 1, "no ServerTime"),
    ],
    ids=["invalid line", "NUL bytes", "no job id", "no end time", "future date", "no server time"],
)
def test_invalid_record_is_reported_once_and_others_are_stored(
    run_cli, write_file, invalid_ad, line_number, expected_reason
):
    path = write_file("history", JOB_ADS[0], invalid_ad, JOB_ADS[2])
    result = run_cli("ingest", path)
    assert result.code == 3
    assert result.err.count("\n") == 1
    assert f"history:{FIRST_AD_LINE_COUNT + line_number}: skipped" in result.err
    assert expected_reason in result.err
    assert count_stored_jobs() == 2
    assert run_cli("ingest", path, "--rescan") == SILENT_SUCCESS
    assert api.status().facts["skipped_records"] == 1


@pytest.mark.parametrize("export_format", ["json", "jsonl", "xml"])
def test_truncated_export_is_reported_and_complete_records_are_stored(run_cli, write_file, export_format):
    text = read_busy_pool_export(export_format).decode()
    third_job_id_offset = [match.start() for match in re.finditer("GlobalJobId", text)][2]
    result = run_cli("ingest", write_file("export", text[:third_job_id_offset]))
    assert result.code == 3
    assert "truncated" in result.err
    assert count_stored_jobs() == 2


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 1)], ids=["plain", "gzip"])
def test_oversized_record_is_skipped(run_cli, tmp_path, compress):
    oversized_ad = make_job_ad(1, Args='"' + "x" * 66 * 2**20 + '"')
    (tmp_path / "history").write_bytes(compress((JOB_ADS[0] + oversized_ad + JOB_ADS[2]).encode()))
    result = run_cli("ingest", "history")
    assert result.code == 3
    assert f"history:{FIRST_AD_LINE_COUNT + 1}: skipped a record: it is longer than the limit of 64 MiB" in result.err
    assert count_stored_jobs() == 2


def test_invalid_utf8_bytes_are_escaped_and_keep_names_distinct(tmp_path):
    text = make_job_ad(1, "a.zoë", Args='"é"') + make_job_ad(2, "a.zoé")
    (tmp_path / "history").write_bytes(text.encode("latin-1"))
    assert api.ingest("history").warnings == []
    assert map_column_by_key(api.usage(by="user").rows, "user", "slot_hours") == {r"zo\xeb@x": 1, r"zo\xe9@x": 1}


@pytest.mark.parametrize(
    "literal", ["7", "7.0", "7.5", "007", "12345678", "123456789", "99999999999.0", "7E1", "7.00", " 7 "]
)
def test_numeric_literal_in_any_notation_is_parsed(ingest_ads, literal):
    ingest_ads(make_job_ad(1, seconds=1, CumulativeRemoteUserCpu=literal))
    assert api.usage().facts["total"]["cpu_efficiency"] == pytest.approx(float(literal), rel=1e-12)


def test_start_date_in_1970_does_not_extend_aggregates_to_1970(ingest_ads):
    ingest_ads(make_job_ad(1, JobStartDate=1, RemoteWallClockTime=7200, CumulativeSlotTime=7200))
    report = api.usage()
    assert report.facts["start"].timestamp() == T0 - HOUR
    assert report.facts["total"]["slot_hours"] == 2


@pytest.mark.parametrize("indent", ["", "  "])
@pytest.mark.parametrize("export_format", ["json", "xml"])
def test_syntax_error_in_export_skips_one_record(run_cli, tmp_path, export_format, indent):
    content = read_busy_pool_export(export_format)
    content = content.replace(b"\n", b"\n" + indent.encode()).replace(b"/bin/sleep", b"/bin/caf\xe9")
    (tmp_path / "export").write_bytes(content.replace(b"GlobalJobId", b'"<', 1))
    assert run_cli("ingest", "export").code == 3
    assert count_stored_jobs() == 187


def test_deeply_nested_json_attribute_skips_no_record(ingest_ads):
    text = read_busy_pool_export("jsonl").decode()
    assert ingest_ads(text.replace("{", '{"ProjectName": ' + "[" * 600 + "]" * 600 + ",", 1)).jobs == 188


def test_growing_file_read_at_any_length_stores_each_job_once(write_file):
    text, ad_length = "".join(JOB_ADS[:2]), len(JOB_ADS[0])
    for prefix_length in [*range(0, len(text), 23), ad_length - 1, ad_length, len(text) - 1]:
        database_path = f"{prefix_length}.db"
        summary = api.ingest(write_file("history", text[:prefix_length]), db=database_path)
        assert summary.jobs == (prefix_length + 1) // ad_length  # A banner is complete without its newline.
        assert summary.warnings == []
        assert api.ingest(write_file("history", text), db=database_path).warnings == []
        assert api.usage(db=database_path).facts["total"]["slot_hours"] == 2


def test_appended_or_rotated_history_is_read_from_its_checkpoint(write_file, switch_database):
    path = write_file("history", *JOB_ADS[:5])
    assert ingest_and_count_bytes(path) == len("".join(JOB_ADS[:5]))
    assert ingest_and_count_bytes(path) == 0
    assert ingest_and_count_bytes(write_file("history", *JOB_ADS[:6])) == len(JOB_ADS[5])
    path.with_name("history.20260301T000000.gz").write_bytes(gzip.compress("".join(JOB_ADS[:7]).encode()))
    assert ingest_and_count_bytes(write_file("history", JOB_ADS[7])) == len(JOB_ADS[6] + JOB_ADS[7])
    assert ingest_and_count_bytes(path) == 0
    assert count_stored_jobs() == 8
    assert api.status().warnings == []


def test_truncated_or_rewritten_history_with_late_record_loses_no_job(write_file, switch_database):
    late_ad = make_job_ad(99, start=T0 - 90 * DAY)
    for job_ads in (JOB_ADS[:4], [JOB_ADS[0], *JOB_ADS[4:8]], JOB_ADS[:2], [*JOB_ADS[:2], late_ad]):
        api.ingest(write_file("history", *job_ads))
    assert count_stored_jobs() == 9


def test_rotation_during_ingest_loses_no_job(write_file):
    path = write_file("history", *JOB_ADS[:2])
    rotated_path = path.with_name("history.20260301T000000")
    api.ingest(path)
    write_file("history", *JOB_ADS[:3])

    def rotate_history_once(_byte_count):
        if not rotated_path.exists():
            write_file("history", *JOB_ADS[:4]).rename(rotated_path)
            write_file("history", JOB_ADS[4])

    assert api.ingest(path, on_read=rotate_history_once).warnings == []
    assert api.ingest(path).warnings == []
    assert count_stored_jobs() == 5


def test_missing_history_with_rotations_reads_only_the_rotations(run_cli, write_file, tmp_path):
    write_file("history.20260301T000000", JOB_ADS[0])
    write_file("history.1.0", make_job_ad(1, banner=False))
    assert run_cli("ingest", tmp_path / "history") == SILENT_SUCCESS
    assert count_stored_jobs() == 1


def test_directory_scan_ignores_unsupported_files_and_subdirectories(run_cli, write_file, tmp_path):
    write_file("spool/history", JOB_ADS[0])
    write_file("spool/history.7.0", make_job_ad(7, banner=False)[:-1])
    write_file("spool/.history.8.0.tmp", make_job_ad(8, banner=False))
    write_file("spool/job_queue.log", "107 1 CreationTimestamp 5\n101 1.0 Job Machine\n103 1.0 ClusterId 1\n")
    write_file("spool/spool_version", "minimum compatible spool version 0\n")
    write_file("spool/subdirectory/history", JOB_ADS[1])
    assert run_cli("ingest", tmp_path / "spool") == SILENT_SUCCESS
    assert count_stored_jobs() == 2
    assert run_cli("ingest", "spool/spool_version").code == 1


def test_invalid_per_job_file_is_reported_by_name(run_cli, write_file):
    write_file("jobs/history.0.0", make_job_ad(0, banner=False)[:-1])
    write_file("jobs/history.1.0", make_job_ad(1, banner=False, GlobalJobId=None)[:-1])
    write_file("jobs/history.2.0", make_job_ad(2, banner=False)[:-1])
    assert "jobs/history.1.0:1: skipped" in run_cli("ingest", "jobs").err
    assert count_stored_jobs() == 2


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        (None, "no such file"),
        (b"Dear colleague,\n", "not job history"),
        ("".join(JOB_ADS).encode("utf-16"), "not UTF-8"),
        (ABC_CONFIG.encode(), "give it with --config"),
        (gzip.compress("".join(JOB_ADS).encode())[:60], "truncated"),
        ((FIXTURES / "three-jobs/exports/startd_history").read_bytes(), "count twice"),
    ],
    ids=["missing", "prose", "UTF-16", "configuration", "truncated gzip", "startd history"],
)
def test_invalid_file_gives_one_error_line_and_other_files_are_stored(
    run_cli, write_file, tmp_path, content, expected_reason
):
    if content:
        (tmp_path / "bad").write_bytes(content)
    result = run_cli("ingest", "bad", write_file("good", JOB_ADS[0]))
    assert result.code == 1
    assert result.err.count("\n") == 1
    assert result.err.startswith("userprio: bad: ")
    assert expected_reason in result.err
    assert count_stored_jobs() == 1


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_standard_input_ingested_twice_stores_each_job_once(compress):
    content = compress("".join(JOB_ADS).rstrip().encode())
    for _ in range(2):
        subprocess.run([*USERPRIO_COMMAND, "ingest", "-"], input=content, check=True)
    assert count_stored_jobs() == 12


def test_kept_attribute_persists_and_rescan_backfills_it(run_cli, write_file, switch_database):
    api.ingest(write_file("history", make_job_ad(1, Site='"east"')))
    assert "--keep Site" in run_cli("usage", "--by", "Site").err
    api.ingest("history", keep="Site")
    api.ingest(write_file("history", make_job_ad(1, Site='"east"'), make_job_ad(2, site='"west"'), make_job_ad(3)))

    result = run_cli("usage", "--by", "Site", "--format", "json")
    assert result.code == 3
    assert map_column_by_key(result.rows, "Site", "jobs") == {"(not kept)": 1, "west": 1, None: 1}
    result = run_cli("usage", "--where", 'Site == "west"', "--format", "json")
    assert result.code == 3
    assert map_column_by_key(result.rows, "group", "jobs") == {"<none>": 0, "a": 1, "(not kept)": 1}

    api.ingest("history", rescan=True)
    result = run_cli("usage", "--by", "Site", "--format", "json")
    assert result.code == 0
    assert map_column_by_key(result.rows, "Site", "jobs") == {"east": 1, "west": 1, None: 1}


def test_dry_run_counts_jobs_and_changes_nothing(run_cli, write_file, tmp_path, switch_database):
    path = write_file("history", *JOB_ADS[:2])
    assert run_cli("ingest", "--dry-run", path) == (0, "", "userprio: would store 2 finished jobs\n")
    assert os.listdir(tmp_path) == ["history"]
    assert run_cli("status").code == 1
    api.ingest(path)
    initial_rows = api.status().rows
    assert api.ingest(write_file("history", *JOB_ADS), keep="X", pool_size=3, dry_run=True).jobs == 10
    assert api.status().rows == initial_rows


def test_rescan_with_same_inputs_gives_empty_summary(write_file):
    options = {"config": write_file("groups.conf", ABC_CONFIG), "pool_size": 10}
    api.ingest(write_file("history", *JOB_ADS), **options)
    assert api.ingest("history", rescan=True, **options) == api.Summary()


def test_ingest_on_terminal_prints_summary(write_file):
    master_descriptor, slave_descriptor = os.openpty()
    subprocess.run([*USERPRIO_COMMAND, "ingest", write_file("history", *JOB_ADS)], stderr=slave_descriptor, check=True)
    assert b"stored 12 finished jobs" in os.read(master_descriptor, 10_000)


@pytest.mark.parametrize(("max_age", "expected_exit_code"), [("1h", 3), ("36500d", 0), ("soon", 2)])
def test_status_exit_code_after_ingest_depends_on_max_age(run_cli, ingest_ads, max_age, expected_exit_code):
    ingest_ads(JOB_ADS[0])
    assert run_cli("status", "--max-age", max_age).code == expected_exit_code


def test_prometheus_status_after_ingest_has_job_count(run_cli, ingest_ads):
    ingest_ads(JOB_ADS[0])
    assert "userprio_jobs 1\n" in run_cli("status", "--format", "prometheus").out
