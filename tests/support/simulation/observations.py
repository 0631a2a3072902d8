"""Ads paired with their ground truth, in one representation for the recorded pool and for a simulated one."""

import gzip
from collections import defaultdict
from enum import StrEnum, auto
from typing import NamedTuple

from tests.support.ad_builders import FIXTURES
from tests.support.simulation.site import CHECKPOINT_INTERVAL_SECONDS

RECORDING_DIRECTORY = FIXTURES / "restarts"
_RECORDED_CHECKPOINT_INTERVAL_SECONDS = 20


class AdKind(StrEnum):
    """The source of an ad."""

    HISTORY = auto()
    EPOCH = auto()
    QUEUE = auto()


class Period(NamedTuple):
    """The start and end of a run."""

    start: int
    end: int


class Downtime(NamedTuple):
    """A period in which the schedd was down."""

    start: int
    end: int
    is_graceful: bool


class Observation(NamedTuple):
    """One ad, and the ground truth of its job at the time of the ad."""

    kind: AdKind
    ad: dict  # In the order written. Numbers are parsed, and other values stay ClassAd text.
    banner: str
    runs: list[Period]  # The runs that had started.
    downtimes: list[Downtime]  # The downtimes within those runs that had ended.
    checkpoint_interval_seconds: int


def parse_ads(text):
    """Yield each ad in `text`, with the banner or blank line that ends it."""
    ad = {}
    for line in text.splitlines():
        if line and not line.startswith("***"):
            name, _, value_text = line.partition(" = ")
            ad[name] = _parse_value(value_text)
        elif ad:
            yield ad, line
            ad = {}


def build_simulated_observations(pool, queue_times):
    """Return an observation for each history and epoch ad of `pool`, and for each queue ad at `queue_times`."""
    runs_by_job_id = {f'"{job.id}"': [Period(run.start, run.end) for run in job.runs] for job in pool.jobs}
    observations = []
    for name, schedd in pool.schedds.items():
        downtimes = [Downtime(restart.down_time, restart.up_time, restart.is_graceful) for restart in schedd.restarts]
        texts_by_kind = {
            AdKind.HISTORY: pool.get_history(name).get_text(),
            AdKind.EPOCH: pool.get_epoch_history(name).get_text(),
            AdKind.QUEUE: "".join(pool.format_queue(name, queue_time) for queue_time in queue_times),
        }
        observations += [
            _build_observation(
                kind, ad, banner, runs_by_job_id[ad["GlobalJobId"]], downtimes, CHECKPOINT_INTERVAL_SECONDS
            )
            for kind, text in texts_by_kind.items()
            for ad, banner in parse_ads(text)
        ]
    return observations


def read_recorded_observations():
    """Return an observation for each ad of the recording."""
    downtimes = _read_recorded_downtimes()
    runs_by_case = read_recorded_runs()
    file_patterns = {AdKind.HISTORY: "history", AdKind.EPOCH: "epoch_history", AdKind.QUEUE: "queue.*"}
    observations = []
    for kind, file_pattern in file_patterns.items():
        for ad, banner in parse_ads(read_recorded_text(file_pattern)):
            runs = runs_by_case[ad["Case"].strip('"')]
            # A queue dump within a second of a start may precede or follow that start.
            if kind != AdKind.QUEUE or all(abs(run.start - ad["ServerTime"]) > 1 for run in runs):
                observations.append(
                    _build_observation(kind, ad, banner, runs, downtimes, _RECORDED_CHECKPOINT_INTERVAL_SECONDS)
                )
    return observations


def read_recorded_text(file_pattern):
    """Return the concatenated text of the recording's files that match `file_pattern` plus ".gz"."""
    paths = sorted(RECORDING_DIRECTORY.glob(f"{file_pattern}.gz"))
    return "".join(gzip.decompress(path.read_bytes()).decode() for path in paths)


def read_recorded_runs():
    """Return the runs that the recorded programs logged, by their Case attribute.

    A run that ended during a downtime is extended to the end of the downtime, because it still occupied its slot.
    """
    downtimes = _read_recorded_downtimes()
    runs_by_case = defaultdict(list)
    for line in read_recorded_text("runs").splitlines():
        case_name, start, end = map(_parse_value, line.split())
        end = next((downtime.end for downtime in downtimes if downtime.start <= end < downtime.end), end)
        runs_by_case[case_name].append(Period(start, end))
    return runs_by_case


def _read_recorded_downtimes():
    """Return the downtimes. The recording has only their starts, so each ends at the start of the next shadow."""
    shadow_start_times = [ad["ShadowBday"] for ad, _ in parse_ads(read_recorded_text("epoch_history"))]
    downtimes = []
    for line in read_recorded_text("events").splitlines():
        down_time, restart_kind = map(_parse_value, line.split())
        up_time = min(start_time for start_time in shadow_start_times if start_time > down_time)
        downtimes.append(Downtime(down_time, up_time, is_graceful=restart_kind == "graceful"))
    return downtimes


def _parse_value(text):
    """Return `text` as an int or a float if it is one, and otherwise unchanged."""
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return text


def _build_observation(kind, ad, banner, runs, downtimes, checkpoint_interval_seconds):
    """Return the observation of `ad`, with only those `runs` and `downtimes` that precede it."""
    ad_time = ad.get("ServerTime") or ad.get("EpochWriteDate") or ad["EnteredCurrentStatus"]
    if kind == AdKind.EPOCH:  # The next run can start in the same second in which an epoch ad is written.
        started_runs = [run for run in runs if run.start < ad_time]
    else:
        started_runs = [run for run in runs if run.start <= ad_time]
    run_downtimes = [
        downtime
        for downtime in downtimes
        if downtime.end <= ad_time and any(run.start < downtime.start < run.end for run in started_runs)
    ]
    return Observation(kind, ad, banner, started_runs, run_downtimes, checkpoint_interval_seconds)
