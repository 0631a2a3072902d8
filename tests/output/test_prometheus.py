"""The Prometheus output of each command."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    DAY,
    HOUR,
    REPOSITORY_ROOT,
    T0,
    make_accountant_dump,
    make_job_ad,
    make_running_ad,
    make_submitter_ad,
)
from tests.support.simulation import simulate_pool
from userprio import api
from userprio.output.prometheus import build_label_names

PROMETHEUS_OPTIONS = ("--format", "prometheus")
SITE_TEXT = (
    '[[rate]]\nslot_hour = 0.5\n[[award]]\ngroup = "a"\nsince = 2026-01-01\nuntil = 2100-01-01\nslot_hours = 100\n'
)
COMMAND_LINES = [
    ["usage", *PROMETHEUS_OPTIONS],
    ["usage", "--by", "ProjectName", "--by", 'ProjectName == "x"', "--by", "user", *PROMETHEUS_OPTIONS],
    ["usage", "--source", "both", *PROMETHEUS_OPTIONS],
    ["report", *PROMETHEUS_OPTIONS],
    ["-prometheus", "-source", "accountant"],
    ["quotas", "--at", T0 + 60, *PROMETHEUS_OPTIONS],
    ["status", *PROMETHEUS_OPTIONS],
    ["budget", *PROMETHEUS_OPTIONS],
]


def parse_samples(metrics_text):
    """Return the value of each series in `metrics_text`, and assert that no series occurs twice."""
    samples = re.findall(r"(?m)^userprio_(.*) (\S+)$", metrics_text)
    assert len(samples) == len(dict(samples))
    return {series: float(value) for series, value in samples}


@pytest.fixture
def populated_database(ingest_ads, write_file):
    """The default database, with two jobs, two accountant snapshots, a demand sample and a site file."""
    failed_job = make_job_ad(1, "a.b.u", cores=2, MemoryProvisioned=1024, ExitCode=1, ProjectName=r'"say \"hi\" {é}"')
    ingest_ads(
        failed_job,
        make_job_ad(2, "a.v", seconds=3 * HOUR),
        config=ABC_CONFIG,
        pool_size=10,
        site=write_file("site.toml", SITE_TEXT),
    )
    ingest_ads(make_accountant_dump(T0, {"a.v@x": (0, T0)}))
    ingest_ads(make_accountant_dump(T0 + 3 * HOUR, {"a.v@x": (4, T0)}))
    ingest_ads(make_submitter_ad("a.v@x", T0, 5, 1))


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed, as .ci/run does")
def test_metrics_of_each_command_pass_promtool_check(populated_database, run_cli):
    for arguments in COMMAND_LINES:
        metrics_text = run_cli(*arguments).out
        assert len(parse_samples(metrics_text)) > 2, arguments
        result = subprocess.run(["promtool", "check", "metrics"], input=metrics_text, capture_output=True, text=True)
        assert result.stdout + result.stderr == "", arguments
        assert result.returncode == 0, arguments


def test_every_metric_is_documented(populated_database, run_cli):
    metric_names = {
        series.partition("{")[0] for arguments in COMMAND_LINES[:5] for series in parse_samples(run_cli(*arguments).out)
    }
    manual_text = (REPOSITORY_ROOT / "docs/dashboards.md").read_text()
    assert [name for name in metric_names if f"`{name}`" not in manual_text] == []


def test_usage_counters_exclude_subgroups_and_use_seconds(populated_database, run_cli):
    metrics_text = run_cli("usage", *PROMETHEUS_OPTIONS).out
    expected_samples = {
        'usage_slot_seconds_total{group="a"}': 3 * HOUR,
        'usage_slot_seconds_total{group="a.b"}': 2 * HOUR,
        'usage_slot_seconds_total{group="a.c"}': 0,
        'usage_wall_seconds_total{group="a.b"}': HOUR,
        'usage_failed_slot_seconds_total{group="a.b"}': 2 * HOUR,
        'usage_memory_byte_seconds_total{group="a.b"}': 2**30 * HOUR,
        'usage_cost_total{group="a"}': 1.5,
        'usage_jobs_total{group="a"}': 1,
    }
    assert parse_samples(metrics_text).items() >= expected_samples.items()
    assert 'usage_memory_byte_seconds_total{group="a"}' not in parse_samples(metrics_text)
    assert "# TYPE userprio_usage_slot_seconds_total counter\n" in metrics_text
    assert api.render(api.usage(), "prometheus") == metrics_text


def test_usage_from_accountant_has_separate_metric_name(populated_database, run_cli):
    samples = parse_samples(run_cli("usage", "--source", "accountant", "--by", "submitter", *PROMETHEUS_OPTIONS).out)
    assert samples == {'usage_accountant_seconds_total{submitter="a.v@x"}': 4 * HOUR}


def test_label_names_are_valid_and_distinct():
    keys = ["ProjectName", "RequestGPUs", "Group", "group", "1 + 1", "é"]
    assert build_label_names(keys) == ["project_name", "request_gpus", "group", "by_group", "by_1_1", "by_"]


@pytest.mark.parametrize(
    "arguments", [["usage", "--since", "7d"], ["usage", "--top", "1"], ["report", "--every", "hour"]]
)
def test_option_incompatible_with_time_series_is_rejected(populated_database, run_cli, arguments):
    result = run_cli(*arguments, *PROMETHEUS_OPTIONS)
    assert result.code == 2
    assert result.out == ""
    assert arguments[1] in result.err
    assert "prometheus" in result.err.lower()


def test_counters_over_repeated_ingests_never_decrease(ingest_ads, run_cli):
    pool = simulate_pool(3, days=2, schedd_count=1, restart_count=2)
    schedd_name = "ap1.example.org"
    previous_samples = {}
    for timestamp in range(pool.start + 4 * HOUR, pool.end, 4 * HOUR):
        for ads_text in (
            pool.format_queue(schedd_name, timestamp),
            pool.get_history(schedd_name).get_text(until=timestamp),
        ):
            ingest_ads(ads_text)
        run_cli("usage", "--by", "submitter", "--output", "usage.prom")
        samples = parse_samples(Path("usage.prom").read_text())
        for series, previous_value in previous_samples.items():
            assert samples.get(series, 0) >= previous_value, series
        previous_samples = samples
    assert sum(value for series, value in previous_samples.items() if "usage_slot" in series) > DAY


def test_output_file_clamps_small_counter_decrease_but_not_correction(ingest_ads, run_cli, write_file):
    def export_slot_seconds():
        run_cli("usage", "--output", "usage.prom")
        return parse_samples(Path("usage.prom").read_text())['usage_slot_seconds_total{group="a"}']

    ingest_ads(make_running_ad(1, seconds=HOUR + 2), config=ABC_CONFIG)
    assert export_slot_seconds() == HOUR + 2
    ingest_ads(make_job_ad(1))
    assert api.usage().facts["total"]["slot_hours"] == 1
    assert export_slot_seconds() == HOUR + 2
    ingest_ads(site=write_file("site.toml", '[[move]]\nfrom = "a"\nto = "a.b"\nuser = "u"\n'))
    assert export_slot_seconds() == 0


def test_report_and_priority_gauges_have_expected_values(populated_database, run_cli):
    samples = parse_samples(run_cli("report", "--since", T0, "--until", T0 + 3 * HOUR, *PROMETHEUS_OPTIONS).out)
    samples |= parse_samples(run_cli("-prometheus", "-source", "accountant").out)
    expected_samples = {
        "report_start_timestamp_seconds": T0,
        'report_entitled_slot_seconds{group="a"}': 30 * HOUR,
        'report_used_slot_seconds{group="a"}': 5 * HOUR,
        'submitter_priority{submitter="a.v@x",group="a"}': 500,
        'submitter_priority_factor{submitter="a.v@x",group="a"}': 1000,
        'submitter_accumulated_slot_seconds{submitter="a.v@x",group="a"}': 4 * HOUR,
    }
    assert samples.items() >= expected_samples.items()
    assert sum(series.startswith("submitter_priority{") for series in samples) == 1
