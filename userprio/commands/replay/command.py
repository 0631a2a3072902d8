"""Build the report of `replay`: each group's real, replayed and proposed waits and usage."""

from typing import NamedTuple, Unpack

import numpy as np

from userprio.commands.replay.notes import describe_model_accuracy, format_wait_changes
from userprio.commands.replay.runner import (
    EmptyReplayError,
    ReplayOptions,
    ReplayResult,
    run_replay,
)
from userprio.commands.replay.statistics import (
    ReplayWaitStatistics,
    classify_wait_changes,
    compute_interval_slot_seconds,
    compute_replay_wait_statistics,
    compute_wait_error,
)
from userprio.core.arrays import UNKNOWN, Floats, GroupBy, Ints
from userprio.core.groups import NO_GROUP_LABEL, ROOT_GROUP, format_group_label
from userprio.core.metric import convert_column_to_list
from userprio.core.periods import HOUR, format_period, get_time_zone_name, to_local_datetime
from userprio.core.progress import ProgressCallback
from userprio.core.report import Column, Report, Row
from userprio.query.context import build_period_facts
from userprio.query.filters import list_displayed_groups

_SIMULATED_SERIES_NAMES = ("replayed", "proposed")
_SERIES_NAMES = ("real", *_SIMULATED_SERIES_NAMES)
_PROPOSED_COLUMN_KEYS = (
    "proposed_wait_hours",
    "proposed_wait_p90_hours",
    "proposed_slot_hours",
    "change_hours",
    "verdict",
)
_HIGH_PRECISION_THRESHOLD_HOURS = 0.25


class ReplayRowIndex(NamedTuple):
    """The groups that may have a row, and the row of each submitter."""

    group_names: list[str]
    row_index_by_submitter: Ints
    """Each submitter's index in `group_names`, or -1 if it has no row."""

    @property
    def total_row_index(self) -> ReplayRowIndex:
        """An index with a single row, for all submitters that have a row in this one."""
        return ReplayRowIndex(["Total"], self.row_index_by_submitter.clip(max=0))


def build_replay_row_index(result: ReplayResult, selected_groups: list[str], depth: int | None) -> ReplayRowIndex:
    """Return the row index of `selected_groups`. Usage below `depth` counts for the nearest displayed ancestor."""
    group_names = [group.name for group in list_displayed_groups(result.tree, selected_groups, depth)]
    row_index_by_group = {name: row_index for row_index, name in enumerate(group_names)}
    for group in list_displayed_groups(result.tree, selected_groups, None):
        if group.parent and group.name not in row_index_by_group:
            row_index_by_group[group.name] = row_index_by_group[group.parent.name]
    return ReplayRowIndex(
        group_names, np.array([row_index_by_group.get(group_name, -1) for group_name in result.submitter_groups])
    )


def compute_replay_boundaries(result: ReplayResult, every: str | None) -> list[int]:
    """Return the boundaries of the `every` intervals, from the first to the last that has jobs or usage."""
    end_times = [outcome.usage_intervals.end_time.max(initial=0) for outcome in result.outcomes.values()]
    first_time, last_time = result.workload.jobs.submit_time[0], max(*end_times, result.workload.jobs.submit_time[-1])
    intervals = [
        interval
        for interval in result.calendar.split_period(result.period, every)
        if interval.end > first_time and interval.start <= last_time
    ]
    return [*(interval.start for interval in intervals), intervals[-1].end]


def build_report_from_replay(result: ReplayResult, depth: int | None, every: str | None) -> Report:
    """Return the report of `result`, with a row for each group down to `depth` and each `every` interval."""
    row_index, zone = build_replay_row_index(result, result.selected_groups, depth), result.calendar.zone
    rows = _build_rows(result, row_index, compute_replay_boundaries(result, every))
    [total_row] = _build_rows(result, row_index.total_row_index, list(result.period), should_keep_empty=True)
    total_row["verdict"] = None  # The groups' errors cancel in the total, so its error cannot support a verdict.
    wait_error = _compute_pool_wait_error(result)
    accuracy = describe_model_accuracy(wait_error, len(result.replayed.wait_seconds))
    zone_name = get_time_zone_name(result.period.start, zone)
    facts = build_period_facts(result.period, zone) | {"wait_error": wait_error}
    is_root_subtree = depth == 0 and not result.selected_groups
    result_notes = []
    if result.proposed:
        period_rows = _build_rows(result, row_index, list(result.period)) if every else rows
        result_notes.append(format_wait_changes(period_rows, is_root_subtree=is_root_subtree))
    root_label = format_group_label(ROOT_GROUP, is_subtree=is_root_subtree)
    return Report(
        f"Replay of the jobs submitted {format_period(result.period, zone)} ({zone_name}), with waits in hours",
        build_replay_columns(rows, result.proposed is not None, bool(every), root_label),
        rows,
        facts | result.facts | {"total": total_row},
        [*result_notes, *result.proposal_notes, *accuracy.notes, *result.notes],
        [*accuracy.warnings, *result.warnings],
        total_row,
    )


def _build_rows(
    result: ReplayResult, row_index: ReplayRowIndex, boundaries: list[int], should_keep_empty: bool = False
) -> list[Row]:
    """Return a row for each interval and group with jobs or usage. A wait counts in the interval of its submission."""
    group_names, row_index_by_submitter = row_index
    jobs, boundary_array, cell_count = (
        result.workload.jobs,
        np.array(boundaries),
        len(group_names) * (len(boundaries) - 1),
    )
    job_group_indices = row_index_by_submitter[jobs.submitter_index[jobs.is_counted]]
    job_interval_indices = boundary_array.searchsorted(jobs.submit_time[jobs.is_counted], "right") - 1
    job_cell_indices = np.where(job_group_indices >= 0, job_interval_indices * len(group_names) + job_group_indices, -1)

    unknown_values = np.full(cell_count, UNKNOWN)
    waits_by_series = dict.fromkeys(
        _SERIES_NAMES, ReplayWaitStatistics(unknown_values, unknown_values, unknown_values, unknown_values)
    )
    slot_seconds_by_series = dict.fromkeys(_SERIES_NAMES, unknown_values)
    for series_name, outcome in result.outcomes.items():
        waits_by_series[series_name] = compute_replay_wait_statistics(outcome, job_cell_indices, cell_count)
        slot_seconds_by_series[series_name] = compute_interval_slot_seconds(
            outcome.usage_intervals, row_index_by_submitter, len(group_names), boundary_array
        ).T.ravel()
    verdicts: list[str | None] = [None] * cell_count
    if result.proposed:
        verdicts = classify_wait_changes(
            waits_by_series["real"], waits_by_series["replayed"], waits_by_series["proposed"]
        )

    job_counts = GroupBy(job_cell_indices[job_cell_indices >= 0], cell_count).count()
    has_usage = np.nansum(list(slot_seconds_by_series.values()), axis=0) > 0
    selected_cells = np.flatnonzero((job_counts > 0) | has_usage | should_keep_empty)
    local_times = [to_local_datetime(boundary, result.calendar.zone) for boundary in boundaries]
    interval_indices, group_indices = np.divmod(selected_cells, len(group_names))
    columns = {
        "group": [group_names[index] for index in group_indices],
        "start": [local_times[index] for index in interval_indices],
        "end": [local_times[index + 1] for index in interval_indices],
        "jobs": job_counts[selected_cells].tolist(),
        **{
            key: convert_column_to_list(column[selected_cells] / HOUR)
            for key, column in _build_seconds_columns(waits_by_series, slot_seconds_by_series).items()
        },
        **{
            f"{series_name}_never_started": convert_column_to_list(
                waits_by_series[series_name].never_started_count[selected_cells], is_integer=True
            )
            for series_name in _SIMULATED_SERIES_NAMES
        },
        "verdict": [verdicts[index] for index in selected_cells],
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _build_seconds_columns(
    waits_by_series: dict[str, ReplayWaitStatistics], slot_seconds_by_series: dict[str, Floats]
) -> dict[str, Floats]:
    """Return the columns that are reported in hours, by key, with their values still in seconds."""
    real_waits, replayed_waits, proposed_waits = (
        waits_by_series["real"],
        waits_by_series["replayed"],
        waits_by_series["proposed"],
    )
    return {
        **{f"{series_name}_wait_hours": waits_by_series[series_name].mean_seconds for series_name in _SERIES_NAMES},
        "change_hours": proposed_waits.mean_seconds - replayed_waits.mean_seconds,
        "error_hours": abs(replayed_waits.mean_seconds - real_waits.mean_seconds),
        "chance_hours": np.fmax(replayed_waits.spread_seconds, proposed_waits.spread_seconds),
        **{f"{series_name}_wait_p90_hours": waits_by_series[series_name].p90_seconds for series_name in _SERIES_NAMES},
        **{f"{series_name}_slot_hours": slot_seconds_by_series[series_name] for series_name in _SERIES_NAMES},
    }


def _compute_pool_wait_error(result: ReplayResult) -> float | None:
    """Return the wait error of the whole pool, regardless of the selected groups."""
    group_names, row_index_by_submitter = build_replay_row_index(result, [], None)
    jobs = result.workload.jobs
    job_group_indices = row_index_by_submitter[jobs.submitter_index[jobs.is_counted]]
    real_waits, replayed_waits = (
        compute_replay_wait_statistics(outcome, job_group_indices, len(group_names)).mean_seconds
        for outcome in (result.real, result.replayed)
    )
    return compute_wait_error(GroupBy(job_group_indices, len(group_names)).count(), real_waits, replayed_waits)


def build_replay_columns(
    rows: list[Row], has_proposal: bool = False, has_intervals: bool = False, root_label: str = NO_GROUP_LABEL
) -> list[Column]:
    """Return the columns of the replay report, with a precision that suits the waits in `rows`.

    A column without a heading appears only in the machine formats.
    """
    max_wait_hours = max((row["real_wait_hours"] or 0 for row in rows), default=0)
    wait_format = ",.4f" if max_wait_hours < _HIGH_PRECISION_THRESHOLD_HOURS else ",.2f"
    start_column = Column("start", "From")
    p90_columns = [
        Column(f"{series_name}_wait_p90_hours", f"{series_name.title()}\np90", wait_format, drop_group="p90")
        for series_name in _SERIES_NAMES
    ]
    usage_columns = [
        Column(f"{series_name}_slot_hours", f"{series_name.title()}\nslot h", ",.2f", drop_group="use")
        for series_name in _SERIES_NAMES
    ]
    columns = [
        Column("group", "Group", root_label=root_label),
        start_column,
        Column("end"),
        Column("jobs", "Jobs", ",d"),
        *(
            Column(f"{series_name}_wait_hours", f"{series_name.title()}\nwait", wait_format)
            for series_name in _SERIES_NAMES
        ),
        Column("change_hours", "Change", f"+z{wait_format}", drop_group="change"),
        Column("verdict", "Verdict"),
        *p90_columns,
        *usage_columns,
        *(Column(key, None, wait_format) for key in ("error_hours", "chance_hours")),
        *(Column(f"{series_name}_never_started", None, ",d") for series_name in _SIMULATED_SERIES_NAMES),
    ]
    hidden_columns = p90_columns if has_intervals else [start_column, *usage_columns]
    for column_index, column in enumerate(columns):
        if column in hidden_columns or (column.key in _PROPOSED_COLUMN_KEYS and not has_proposal):
            columns[column_index] = column._replace(heading=None)
    return columns


def build_replay_report(*, on_progress: ProgressCallback | None = None, **options: Unpack[ReplayOptions]) -> Report:
    """Return each group's real waits, and those in a model of the negotiator, for the jobs submitted in a period.

    The jobs are replayed under the stored configuration, and again under what `config`, `set`, `pool_size` (a number,
    or a change such as "+20%") and `slots` propose. The fact `wait_error` is the relative error of the first replay.
    """
    try:
        result = run_replay(options, on_progress)
    except EmptyReplayError as error:
        columns = build_replay_columns([])
        total_row = dict.fromkeys(column.key for column in columns) | {"group": "Total", "jobs": 0}
        total_row |= {"start": error.facts["start"], "end": error.facts["end"]}
        facts = error.facts | {"wait_error": None, "total": total_row}
        return Report("Replay", columns, [], facts, warnings=[str(error)])
    return build_report_from_replay(result, options.get("depth"), options.get("every"))
