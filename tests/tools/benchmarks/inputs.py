"""The benchmark's deterministic inputs.

Each `ensure_*` function creates its input in `work_directory`, unless an earlier run did, and returns the path.
"""

import gzip
import itertools
import json
import math
import multiprocessing
import random
import re
import shutil
import subprocess
import sys
from operator import itemgetter
from unittest import mock

from tests.support.ad_builders import BUSY_POOL
from tests.tools.benchmarks import make_history
from tests.tools.benchmarks.make_history import (
    DAY,
    DEFAULT_REQUEST_MEMORY,
    MAX_RUN_SECONDS,
    format_group_config,
    generate_cluster,
    generate_groups,
    generate_jobs,
    generate_submitters,
    write_history,
)

END_TIME = 1767225600  # 2026-01-01 00:00 UTC
YEAR_START_TIME = END_TIME - 365 * DAY
_MAX_CRON_BATCH_SIZE = 500
_CRON_BATCH_COUNT = 50
_ROTATION_COUNT = 100
_MAX_LIVE_FILE_JOBS = 1000
_ROTATED_FILE_BYTES = 20_000_000
_PROVISIONED_LINE_PATTERN = re.compile(rb"(?m)^(Cpus|Memory)Provisioned = .*\n")
_RECORDED_TIMESTAMP_PATTERN = re.compile(rb"(179889\d{4})")


def iter_history_records(path):
    """Yield the records of the history file `path` as bytes, each with its banner."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        lines = []
        for line in file:
            lines.append(line)
            if line.startswith(b"***"):
                yield b"".join(lines)
                lines = []


def ensure_synthetic_history(work_directory, job_count, attribute_order="sorted", seed=1, group_count=200):
    """Return a directory that `make_history` filled with 90 days of jobs of 2,000 users."""
    options = (
        f"--jobs {job_count} --users 2000 --groups {group_count} --days 90 --order {attribute_order} --seed {seed}"
    )
    command = [sys.executable, "-m", make_history.__name__, *options.split()]
    return _ensure_path(
        work_directory / f"{attribute_order}-{job_count}-{seed}-{group_count}",
        lambda output_directory: subprocess.run([*command, "--out", output_directory], check=True),
    )


def ensure_command_output(path, command, environment):
    """Return `path`, a file with the stdout of `command`."""

    def write_output(output_path):
        with output_path.open("wb") as file:
            subprocess.run(command, stdout=file, env=environment, check=True)

    return _ensure_path(path, write_output)


def ensure_repeated_real_ads(work_directory, job_count, log_name="history"):
    """Return a file that repeats the recorded ads of `log_name`, shifted by 10 minutes each time to give new jobs."""
    recorded_paths = sorted((BUSY_POOL / "history").glob(f"{log_name}*"))
    content = b"".join(record for path in recorded_paths for record in iter_history_records(path))
    segments = _RECORDED_TIMESTAMP_PATTERN.split(content)  # The timestamps have the odd indices.
    repeat_count = math.ceil(job_count / content.count(b"\n***"))

    def shift_timestamps(shift_seconds):
        return b"".join(
            b"%d" % (int(segment) - shift_seconds) if index % 2 else segment for index, segment in enumerate(segments)
        )

    chunks = (shift_timestamps(600 * repeat_index) for repeat_index in reversed(range(repeat_count)))
    return _ensure_file(work_directory / f"real-{log_name}-{job_count}", chunks)


def ensure_expression_history(work_directory, job_count):
    """Return a history file in which the group, cores and memory of every third ad are expressions."""
    replacements = {
        rb"(?m)^AccountingGroup = .*": b'AccountingGroup = strcat(AcctGroup,".",AcctGroupUser)',
        rb"(?m)^RequestCpus = (\d+)$": rb"RequestCpus = ifThenElse(NumJobStarts > 9,64,\1)",
        rb"(?m)^RequestMemory = .*": b"RequestMemory = " + DEFAULT_REQUEST_MEMORY.encode(),
    }

    def insert_expressions(record):
        for pattern, replacement in replacements.items():
            record = re.sub(pattern, replacement, record)
        return _PROVISIONED_LINE_PATTERN.sub(b"", record)

    records = iter_history_records(ensure_synthetic_history(work_directory, job_count) / "history")
    chunks = (record if index % 3 else insert_expressions(record) for index, record in enumerate(records))
    return _ensure_file(work_directory / f"expressions-{job_count}", chunks)


def ensure_gzip_copy(history_path):
    """Return a gzip copy of `history_path`, which is named after its directory."""

    def compress_history(output_path):
        with history_path.open("rb") as input_file, gzip.open(output_path, "wb", compresslevel=6) as output_file:
            shutil.copyfileobj(input_file, output_file)

    return _ensure_path(history_path.parent.with_name(history_path.parent.name + ".gz"), compress_history)


def ensure_rotated_history(work_directory, job_count):
    """Return a directory with the synthetic history in files of 20 MB, HTCondor's default rotation size."""

    def write_rotated_files(output_directory):
        output_directory.mkdir()
        history_path = ensure_synthetic_history(work_directory, job_count) / "history"
        records_to_measure, records = itertools.tee(iter_history_records(history_path))
        end_offsets = itertools.accumulate(map(len, records_to_measure))
        file_indices = (end_offset // _ROTATED_FILE_BYTES for end_offset in end_offsets)
        for file_index, indexed_records in itertools.groupby(zip(file_indices, records, strict=True), itemgetter(0)):
            content = b"".join(record for _, record in indexed_records)
            (output_directory / _format_rotated_name(file_index)).write_bytes(content)

    return _ensure_path(work_directory / f"rotated-{job_count}", write_rotated_files)


def ensure_per_job_files(work_directory, job_count):
    """Return a directory with one history file for each job, without a banner."""

    def write_job_files(output_directory):
        output_directory.mkdir()
        history_path = ensure_synthetic_history(work_directory, job_count, seed=2) / "history"
        for index, record in enumerate(iter_history_records(history_path)):
            (output_directory / f"history.{index}.0").write_bytes(record[: record.rindex(b"***")])

    return _ensure_path(work_directory / f"per-job-{job_count}", write_job_files)


def compute_cron_batch_size(job_count):
    """Return the number of jobs that one cron run adds to a spool of `job_count` jobs.

    It is reduced below 200,000 jobs, so that the spool still covers most of the year.
    """
    return max(1, min(_MAX_CRON_BATCH_SIZE, job_count // 400))


def ensure_year_spool(work_directory, job_count):
    """Return a directory with a year of jobs.

    `spool/` has the first `job_count` jobs in a history file and its rotations, `truth.json` has their totals,
    and `next` has the later jobs, which the cron benchmark appends.
    """

    def write_spool(output_directory):
        spool_directory = output_directory / "spool"
        spool_directory.mkdir(parents=True)
        rng, submitters = _initialize_site(output_directory)
        total_job_count = job_count + _CRON_BATCH_COUNT * compute_cron_batch_size(job_count)
        jobs = generate_jobs(rng, total_job_count, submitters, YEAR_START_TIME, END_TIME)
        jobs_per_file = job_count // _ROTATION_COUNT
        live_job_count = min(_MAX_LIVE_FILE_JOBS, jobs_per_file // 2)
        file_names = [*map(_format_rotated_name, range(_ROTATION_COUNT)), "history"]
        file_job_counts = [jobs_per_file] * (_ROTATION_COUNT - 1) + [jobs_per_file - live_job_count, live_job_count]
        file_totals = [
            write_history(spool_directory / file_name, itertools.islice(jobs, file_job_count), "sorted")["totals"]
            for file_name, file_job_count in zip(file_names, file_job_counts, strict=True)
        ]
        write_history(output_directory / "next", jobs, "sorted")
        spool_totals = {key: sum(totals[key] for totals in file_totals) for key in file_totals[0]}
        (output_directory / "truth.json").write_text(json.dumps(spool_totals))

    return _ensure_path(work_directory / f"year-{job_count}", write_spool)


def ensure_month_history(work_directory, job_count, run_time_factor):
    """Return a directory with a month of synthetic jobs, whose run times are multiplied by `run_time_factor`."""

    def generate_scaled_cluster(*arguments):
        cluster = generate_cluster(*arguments)
        scaled_seconds = min(run_time_factor * cluster.median_run_seconds, MAX_RUN_SECONDS / 2)
        added_seconds = scaled_seconds - cluster.median_run_seconds
        cluster.median_run_seconds += added_seconds
        cluster.submit_time -= int(3 * added_seconds)
        cluster.template_values["submit_time"] = cluster.submit_time
        return cluster

    def write_month(output_directory):
        output_directory.mkdir()
        rng, submitters = _initialize_site(output_directory)
        with mock.patch.object(make_history, "generate_cluster", generate_scaled_cluster):
            jobs = generate_jobs(rng, job_count, submitters, END_TIME - 30 * DAY, END_TIME)
            write_history(output_directory / "history", jobs, "sorted")

    return _ensure_path(work_directory / f"month-{job_count}-{run_time_factor}", write_month)


def generate_accountant_records(submitter_count, seed=1):
    """Return the records of up to 20 groups, the root group, and submitters who were all active on the last day."""
    rng = random.Random(seed)
    groups = sorted(generate_groups(rng, min(20, submitter_count // 3)), key=lambda group: group.count("."))

    def generate_counters():
        usage_seconds = rng.randrange(10**8)
        return {
            "Priority": rng.uniform(500, 1e6),
            "ResourcesUsed": rng.randrange(50),
            "WeightedResourcesUsed": float(rng.randrange(90)),
            "AccumulatedUsage": float(usage_seconds),
            "WeightedAccumulatedUsage": float(2 * usage_seconds),
            "BeginUsageTime": END_TIME - rng.randrange(10**7),
            "LastUsageTime": END_TIME - rng.randrange(80_000),
        }

    quotas = dict.fromkeys(("ConfigQuota", "EffectiveQuota", "SubtreeQuota", "Requested", "GroupSortKey"), 10.0)
    records = [
        {"Name": group, "AccountingGroup": group.rpartition(".")[0] or "<none>", "IsAccountingGroup": True}
        | {"PriorityFactor": 0.0, "SurplusPolicy": "byquota", **quotas, **generate_counters()}
        for group in ["<none>", *groups]
    ]
    limits = {"Ceiling": -1, "Floor": 0, "SubmitterLimit": 0.0, "SubmitterShare": 0.0}
    for index in range(submitter_count):
        group = rng.choice(groups)
        identity = {"Name": f"{group}.user{index}@example.org", "AccountingGroup": group, "IsAccountingGroup": False}
        records.append(identity | {"PriorityFactor": 1000.0, **limits, **generate_counters()})
    return records


def ensure_accountant_dump(work_directory, submitter_count):
    """Return a file with the output of `condor_userprio -l` for `submitter_count` submitters."""

    def iter_lines():
        records = generate_accountant_records(submitter_count)
        ad = {
            f"{attribute}{record_number}": value
            for record_number, record in enumerate(records, 1)
            for attribute, value in record.items()
        }
        ad |= {"LastUpdate": END_TIME, "NumSubmittors": len(records)}
        yield from (f"{attribute} = {json.dumps(ad[attribute])}\n" for attribute in sorted(ad))

    return _ensure_file(work_directory / f"dump-{submitter_count}.ad", map(str.encode, iter_lines()))


def ensure_accountant_log(work_directory, submitter_count):
    """Return an Accountantnew.log with `submitter_count` submitters."""
    attributes = ("Priority", "ResourcesUsed", "WeightedAccumulatedUsage", "BeginUsageTime", "LastUsageTime")

    def iter_lines():
        yield f"107 1 CreationTimestamp {END_TIME}\n101 Accountant. * *\n103 Accountant. LastUpdateTime {END_TIME}\n"
        for record in generate_accountant_records(submitter_count):
            yield f"101 Customer.{record['Name']} * *\n"
            for attribute in attributes:
                yield f"103 Customer.{record['Name']} {attribute} {record[attribute]}\n"

    return _ensure_file(work_directory / f"accountant-{submitter_count}.log", map(str.encode, iter_lines()))


def ensure_group_config(work_directory, group_count):
    """Return a negotiator configuration file with `group_count` groups."""
    rng = random.Random(3)
    config_text = format_group_config(rng, generate_groups(rng, group_count))
    return _ensure_file(work_directory / f"groups-{group_count}.conf", [config_text.encode()])


def ensure_site_file(work_directory, config_path):
    """Return a site file with one rate, and an award that is never exhausted for each group of `config_path`."""
    groups = re.findall(r"(?m)^GROUP_QUOTA_(?:DYNAMIC_)?(\S+)", config_path.read_text())
    award_template = '[[award]]\ngroup = "{}"\nsince = 2025-01-01\nuntil = 2026-01-01\ncore_hours = 100_000_000\n'
    tables = ["[[rate]]\nsince = 2024-01-01\ncore_hour = 0.02\n", *map(award_template.format, groups)]
    return _ensure_file(work_directory / "site.toml", map(str.encode, tables))


def _ensure_path(path, create_input):
    """Return `path`. If it does not exist, call `create_input` with a temporary path, and rename that to `path`."""
    if not path.exists():
        print(f"creating {path.name}", file=sys.stderr)
        temporary_path = path.with_name(path.name + ".tmp")
        shutil.rmtree(temporary_path, ignore_errors=True)
        # A child process does the work, because the timed processes would inherit this process's peak memory.
        process = multiprocessing.get_context("fork").Process(target=create_input, args=(temporary_path,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{path}: the process that creates this input exited with code {process.exitcode}")
        temporary_path.rename(path)
    return path


def _ensure_file(path, chunks):
    """Return `path`. If it does not exist, write the bytes of `chunks` to it."""

    def write_chunks(output_path):
        with output_path.open("wb") as file:
            file.writelines(chunks)

    return _ensure_path(path, write_chunks)


def _format_rotated_name(file_index):
    return f"history.{20250000 + file_index}T000000"


def _initialize_site(output_directory):
    """Write a groups.conf of 200 groups to `output_directory`. Return the random generator and 2,000 submitters."""
    rng = random.Random(1)
    groups = generate_groups(rng, 200)
    submitters = generate_submitters(rng, 2000, groups)
    (output_directory / "groups.conf").write_text(format_group_config(rng, groups))
    return rng, submitters
