"""Renders the outputs of the default command other than the table.

`-af`, `-long`, `-getreslist` and the edit confirmations match condor_userprio byte for byte. `-prometheus` is an
addition.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from userprio.commands.priorities.table_format import format_condor_duration, format_condor_short_date
from userprio.core.accountant.snapshot import (
    LEASE_ACTION_BY_CANCEL_ACTION,
    LEASE_NAME_BY_ACTION,
    AccountantEdit,
    Claim,
    Snapshot,
    SnapshotFormat,
)
from userprio.core.classad_values import Ad, ClassAdValue, format_classad_value
from userprio.core.report import Formatter, Report, TextLayout
from userprio.core.text import escape_terminal
from userprio.output.prometheus import MetricSpec, render_metrics, render_unlabeled_metrics

_JOB_ID_HEADER = " ID     "
"""Accountant ads have no job ids, so this column is blank."""

_CONFIRMATION_BY_ACTION = frozendict(
    setprio="The priority of {submitter} was set to {value:f}",
    setfactor="The priority factor of {submitter} was set to {value:f}",
    setfloor="The floor of {submitter} was set to {value:.0f}",
    setceiling="The ceiling of {submitter} was set to {value:.0f}",
    setaccum="The Accumulated Usage of {submitter} was set to {value:f}",
    setbegin="The Begin Usage Time of {submitter} was set to {value:.0f}",
    setlast="The Last Usage Time of {submitter} was set to {value:.0f}",
    resetusage="The accumulated usage of {submitter} was reset",
    delete="The accountant record named {submitter} was deleted",
    resetall="The accumulated usage was reset for all users",
)

_PRIORITY_GAUGES = (
    MetricSpec(
        "Priority", "submitter_priority", "Effective priority. The lower it is, the larger the submitter's share."
    ),
    MetricSpec("PriorityFactor", "submitter_priority_factor", "The factor that is part of the effective priority."),
    MetricSpec("WeightedResourcesUsed", "submitter_in_use", "Slot weight that the submitter holds."),
    MetricSpec(
        "WeightedAccumulatedUsage", "submitter_accumulated_slot_seconds", "Slot time since usage was last reset."
    ),
)
_TIMESTAMP_GAUGE = MetricSpec("last_update", "priorities_timestamp_seconds", "Time of the accountant's figures.")


class _AutoformatLayout(NamedTuple):
    """The delimiters of `-af` output."""

    line_prefix: str = ""
    value_suffix: str = ""
    """Follows every value except the last."""
    value_separator: str = " "
    has_job_ids: bool = False

    def format_line(self, job_id: str, cells: Iterable[str]) -> str:
        """Return `cells` as one line, preceded by `job_id` if the layout has job ids."""
        if self.has_job_ids:
            cells = [job_id, *cells]
        return self.line_prefix + (self.value_suffix + self.value_separator).join(cells) + "\n"


def _parse_autoformat_layout(modifiers: str) -> _AutoformatLayout:
    """Return the layout for `modifiers`, the characters after `-af:`. A later one overrides an earlier one."""
    layout = _AutoformatLayout(has_job_ids="j" in modifiers)
    for modifier in modifiers:
        match modifier:
            case ",":
                layout = layout._replace(value_suffix=",")
            case "n":
                layout = layout._replace(value_suffix="\n")
            case "t":
                layout = layout._replace(value_separator="\t")
            case "g":
                layout = layout._replace(line_prefix="\n", value_separator="")
    return layout


def is_raw_autoformat(modifiers: str) -> bool:
    """Return whether `modifiers` make `-af` print expressions unevaluated."""
    return "r" in modifiers or "o" in modifiers


def render_autoformat(expressions: list[str], value_rows: list[list[ClassAdValue]], modifiers: str) -> str:
    """Return the output of `-af`. `value_rows` has one row per ad, with the value of each of `expressions`."""
    layout, is_raw = _parse_autoformat_layout(modifiers), is_raw_autoformat(modifiers)
    format_value = _format_quoted_value if is_raw or "V" in modifiers else _format_unquoted_value
    cell_rows = [list(map(format_value, values)) for values in value_rows]
    if "h" in modifiers:
        aligned_rows = _align_cells(expressions, value_rows, cell_rows, is_raw)
        lines = [layout.format_line(" " * len(_JOB_ID_HEADER), cells) for cells in aligned_rows]
        return layout.format_line(_JOB_ID_HEADER, expressions) + "".join(lines)
    if "l" in modifiers:
        cell_rows = [
            [f"{expression} = {cell}" for expression, cell in zip(expressions, cells, strict=True)]
            for cells in cell_rows
        ]
    return "".join(layout.format_line("", cells) for cells in cell_rows)


def _format_quoted_value(value: ClassAdValue) -> str:
    return escape_terminal(format_classad_value(value))


def _format_unquoted_value(value: ClassAdValue) -> str:
    return escape_terminal(value) if isinstance(value, str) else _format_quoted_value(value)


def _align_cells(
    headings: list[str], value_rows: list[list[ClassAdValue]], cell_rows: list[list[str]], is_raw: bool
) -> Iterable[list[str]]:
    """Yield `cell_rows` with padding. As in condor_userprio, a wide cell widens its column only in later rows."""
    column_widths = list(map(_count_utf8_bytes, headings))
    for values, cells in zip(value_rows, cell_rows, strict=True):
        padded_cells = []
        for column_width, value, cell in zip(column_widths, values, cells, strict=True):
            padding_width = max(column_width, _compute_min_width(value, cell, is_raw)) - _count_utf8_bytes(cell)
            padded_cells.append(cell + " " * padding_width)
        column_widths = list(map(_count_utf8_bytes, padded_cells))
        yield padded_cells


def _count_utf8_bytes(text: str) -> int:
    return len(text.encode("utf-8", "backslashreplace"))


def _compute_min_width(value: ClassAdValue, cell: str, is_raw: bool) -> int:
    """Return the column width that condor_userprio reserves for `value`, whose text is `cell`."""
    if type(value) is float and not is_raw:
        if not value:
            return 3
        return 22 if value < 0 else 21
    if isinstance(value, str):
        return _count_utf8_bytes(value)
    if type(value) is int:
        return len(cell)
    return 0


def render_priority_gauges(report: Report, _layout: TextLayout) -> str:
    """Return the submitter rows of `report` as Prometheus gauges. An attribute that is not a number is omitted."""
    labeled_rows = [
        (
            {"submitter": str(row["Name"]), "group": str(row.get("AccountingGroup") or "")},
            {attribute: value for attribute, value in row.items() if isinstance(value, int | float)},
        )
        for row in report.rows
        if not row.get("IsAccountingGroup")
    ]
    return render_unlabeled_metrics([_TIMESTAMP_GAUGE], report.facts) + render_metrics(_PRIORITY_GAUGES, labeled_rows)


PRIORITY_FORMATTERS: Mapping[str, Formatter] = frozendict(prometheus=render_priority_gauges)


def format_edit_confirmation(edit: AccountantEdit, duration_seconds: int | None = None) -> str:
    """Return the line that confirms `edit`. With `duration_seconds`, the edit is a lease."""
    if edit.action in LEASE_ACTION_BY_CANCEL_ACTION:
        lease_name = LEASE_NAME_BY_ACTION[LEASE_ACTION_BY_CANCEL_ACTION[edit.action]]
        return f"Cancelled {lease_name} lease for {edit.submitter}\n"
    if duration_seconds is not None:
        lease_name = LEASE_NAME_BY_ACTION[edit.action]
        return f"Set {lease_name} lease on {edit.submitter} to {edit.value:.10g} for {duration_seconds} seconds\n"
    return _CONFIRMATION_BY_ACTION[edit.action].format(submitter=edit.submitter, value=edit.value) + "\n"


def _format_long_ad(ad: Ad) -> str:
    """Return `ad` as sorted `Name = value` lines."""
    return "".join([f"{attribute} = {_format_quoted_value(ad[attribute])}\n" for attribute in sorted(ad)])


def _build_numbered_ad(ads: Iterable[Ad]) -> Ad:
    """Merge `ads` into one ad, appending each ad's 1-based number to its attribute names."""
    return {f"{attribute}{ad_number}": value for ad_number, ad in enumerate(ads, 1) for attribute, value in ad.items()}


def render_long_ads(snapshot: Snapshot, ad_numbers: Sequence[int], is_modular: bool) -> str:
    """Return the output of `-long` for `snapshot`. `ad_numbers` has the 1-based number of each ad in its source."""
    ads, concurrency_limits = snapshot.ads, snapshot.concurrency_limits or {}
    if snapshot.snapshot_format == SnapshotFormat.COLLECTOR and is_modular:
        return "".join(f"\n{_format_long_ad(ad)}" for ad in ads)
    if snapshot.snapshot_format == SnapshotFormat.COLLECTOR:
        return "".join(f"{_format_long_ad(ad)}\n" for ad in ads)
    if is_modular:
        ads_by_id = dict(zip(ad_numbers, ads, strict=True))
        for attribute, value in concurrency_limits.items():
            # As in condor_userprio, a limit's trailing digits become a SubmittorId, and other limits are omitted.
            if match := re.fullmatch(r"(.*\D)0*([1-9]\d{0,9})", attribute):
                submitter_id = int(match[2])
                ads_by_id[submitter_id] = ads_by_id.get(submitter_id, {}) | {match[1]: value}
        return "".join(
            "\n" + _format_long_ad(ad | {"SubmittorId": submitter_id}) for submitter_id, ad in sorted(ads_by_id.items())
        )
    summary_attributes: Ad = {"LastUpdate": snapshot.timestamp, "NumSubmittors": len(ads)}
    return _format_long_ad(_build_numbered_ad(ads) | concurrency_limits | summary_attributes)


def render_claims(claims: list[Claim], now: int, is_long_format: bool) -> str:
    """Return the output of `-getreslist`: `claims` with their age at `now`, or one numbered ad if `is_long_format`."""
    if is_long_format:
        return _format_long_ad(
            _build_numbered_ad({"Name": claim.slot_name, "StartTime": claim.start_time} for claim in claims)
        )
    rows = [("Resource Name", "Start Time", "Match Time"), ("-" * 13, "-" * 10, "-" * 10)]
    for claim in claims:
        age_seconds = max(0, now - claim.start_time)
        slot_name = escape_terminal(claim.slot_name.rpartition("@")[0] or claim.slot_name)
        age_text = f"{format_condor_duration(age_seconds)}:{age_seconds % 60:02}"
        rows.append((slot_name, format_condor_short_date(claim.start_time), age_text))
    rows.append(("-" * 13, " " + "-" * 12, " " + "-" * 12))
    lines = [f"{name_cell:30} {start_cell:>12} {age_cell:>12}\n" for name_cell, start_cell, age_cell in rows]
    return "".join(lines) + f"Number of Resources Used: {len(claims)}\n"
