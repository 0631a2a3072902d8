"""Closed pipes, failed writes, replaced files, escaping, and an unknown first word."""

import csv
import os
import stat
import subprocess

import pytest

from tests.support.ad_builders import T0, USERPRIO_COMMAND, make_job_ad
from tests.support.histories import make_hourly_jobs
from userprio import api


def run_process(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    return subprocess.run([*USERPRIO_COMMAND, *arguments], stdout=stdout, stderr=stderr, text=True, check=False)


@pytest.fixture
def several_job_batches(ingest_ads):
    """The default database, with more jobs than `jobs` reads in two batches."""
    ingest_ads(*(make_job_ad(number, start=T0 + number) for number in range(1, 4502)))


@pytest.mark.parametrize("arguments", [["jobs", "--format", "csv"], ["usage", "--help"], ["-allusers"]])
def test_command_with_closed_pipe_exits_silently(several_job_batches, arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as closed_pipe:
        result = run_process(*arguments, stdout=closed_pipe)
    assert result.returncode == 141
    assert "Traceback" not in result.stderr
    assert "Exception" not in result.stderr


@pytest.mark.parametrize("arguments", [["jobs", "--format", "json"], ["usage", "--help"], ["status"], ["-version"]])
def test_command_with_full_device_prints_one_line(several_job_batches, arguments):
    with open("/dev/full", "w") as full_device:
        result = run_process(*arguments, stdout=full_device)
    assert result.returncode == 1
    assert result.stderr == "userprio: cannot write to standard output: No space left on device\n"


def test_command_with_unwritable_stderr_keeps_its_exit_code():
    with open("/dev/full", "w") as full_device:
        assert run_process("usage", "--typo", stderr=full_device).returncode == 2


@pytest.mark.filterwarnings("error")
def test_stream_jobs_left_early_raises_only_if_read_again(switch_database, several_job_batches):
    with api.stream_jobs() as stream:
        batches = iter(stream.parts)
        next(batches)
    with pytest.raises(api.CallError, match="the stream of jobs is closed"):
        next(batches)


def test_output_file_when_replaced_keeps_mode(ingest_ads, run_cli, write_file):
    ingest_ads(make_job_ad(1))
    path = write_file("usage.csv", "old")
    path.chmod(0o640)
    run_cli("usage", "--output", path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may set a file's owner")
def test_output_file_when_replaced_by_root_keeps_owner_and_group(ingest_ads, run_cli, write_file):
    ingest_ads(make_job_ad(1))
    path = write_file("usage.csv", "old")
    os.chown(path, 1234, 5678)
    run_cli("usage", "--output", path)
    assert path.read_text() != "old"
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_csv_cell_with_semicolon_is_quoted(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1, ProjectName='"x;=1+1"'))
    lines = run_cli("usage", "--by", "ProjectName", "--format", "csv").out.splitlines()
    assert '"x;=1+1"' in lines[1]
    assert next(csv.DictReader(lines))["ProjectName"] == "x;=1+1"


def test_prometheus_label_with_control_character_is_escaped(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1, ProjectName='"\x1b[2Jclimate"'))
    assert r'project_name="\\x1b[2Jclimate"' in run_cli("usage", "--by", "ProjectName", "--format", "prometheus").out


@pytest.mark.parametrize("arguments", [["purge"], ["purge", "-all"], ["--db", "test.db", "purge"], ["clean-up"]])
def test_first_word_that_names_no_record_is_an_error(ingest_ads, run_cli, arguments):
    ingest_ads(make_hourly_jobs(0, 2))
    result = run_cli(*arguments)
    assert result.code == 1
    assert "is not a command" in result.err
    assert result.out == ""


@pytest.mark.parametrize("arguments", [["a.u"], ["a.u", "-constraint", "false"], ["x@y.org"], ["-most", "purge"]])
def test_first_word_that_is_a_record_or_full_name_or_flag_succeeds(ingest_ads, run_cli, arguments):
    ingest_ads(make_hourly_jobs(0, 2))
    assert run_cli(*arguments).code == 0
