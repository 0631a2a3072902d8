"""Times commands as entire processes, alternating with their baselines, and prints rows of a Markdown table."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

NO_POOL_ENVIRONMENT = frozendict(
    CONDOR_CONFIG="ONLY_ENV", _CONDOR_CONDOR_IDS="1.1", _CONDOR_COLLECTOR_HOST="", TZ="UTC"
)
TABLE_HEADER = "| Work | Seconds | MiB | Peer | Seconds | Ratio |\n|---|---|---|---|---|---|"


class Command(NamedTuple):
    """A process to time. `setup` runs before it and `verify_result` after it, and neither is timed."""

    label: str
    arguments: list
    setup: Callable[[], object] = lambda: None
    verify_result: Callable[[], object] = lambda: None
    expected_exit_code: int = 0


class Measurement(NamedTuple):
    """The resource usage of a process, including its child processes."""

    wall_seconds: float
    cpu_seconds: float
    peak_memory_mib: float  # Of the largest single process.


IMPORT_BASELINE = Command("`import sqlalchemy`", [sys.executable, "-c", "import sqlalchemy"])
INTERPRETER_BASELINE = Command("`python -c pass`", [sys.executable, "-c", "pass"])


def run_process(arguments, expected_exit_code=0):
    """Run `arguments` and return the `Measurement`. Exit if the exit code is not `expected_exit_code`."""
    arguments = list(map(str, arguments))
    environment = {**os.environ, **NO_POOL_ENVIRONMENT}
    with tempfile.TemporaryFile() as stderr_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=stderr_file, env=environment)
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode != expected_exit_code:
            stderr_file.seek(0)
            stderr_tail = stderr_file.read().decode()[-500:]
            sys.exit(f"{arguments}: exit code {process.returncode}, expected {expected_exit_code}: {stderr_tail}")
    return Measurement(wall_seconds, resource_usage.ru_utime + resource_usage.ru_stime, resource_usage.ru_maxrss / 1024)


def compare_commands(commands, baselines, round_count):
    """Run `commands` and `baselines` in `round_count` rounds, and print a row of medians for each pair."""
    rounds = [[_measure_command(command) for command in [*commands, *baselines]] for _ in range(round_count)]
    medians = [_compute_medians(measurements) for measurements in zip(*rounds, strict=True)]
    for command, median in zip(commands, medians[: len(commands)], strict=True):
        for baseline, baseline_median in zip(baselines, medians[len(commands) :], strict=True):
            cells = [
                command.label,
                f"{median.wall_seconds:.2f}",
                f"{median.peak_memory_mib:.0f}",
                baseline.label,
                f"{baseline_median.wall_seconds:.2f}",
                _format_ratio(median, baseline, baseline_median),
            ]
            print("|", " | ".join(cells), "|", flush=True)


def _measure_command(command):
    command.setup()
    for argument in command.arguments:
        if isinstance(argument, Path):
            _load_into_page_cache(argument)
    measurement = run_process(command.arguments, command.expected_exit_code)
    command.verify_result()
    return measurement


def _load_into_page_cache(input_path):
    """Read `input_path`, so that the first command to use it is not the only one that waits for the disk."""
    for path in input_path.iterdir() if input_path.name.startswith(("per-job", "rotated")) else [input_path]:
        if path.is_file():
            with path.open("rb") as file:
                while file.read(2**20):
                    pass


def _compute_medians(measurements):
    """Return the median of each field of `measurements`."""
    return Measurement(*map(statistics.median, zip(*measurements, strict=True)))


def _format_ratio(median, baseline, baseline_median):
    if baseline is INTERPRETER_BASELINE:
        return f"{1000 * (median.wall_seconds - baseline_median.wall_seconds):.0f} ms more"
    if baseline is IMPORT_BASELINE:
        return f"{median.wall_seconds / baseline_median.wall_seconds:.1f} times as long"
    speedup = baseline_median.wall_seconds / median.wall_seconds
    return f"{speedup:.1f} times as fast, {median.cpu_seconds / baseline_median.cpu_seconds:.2f} of its CPU time"
