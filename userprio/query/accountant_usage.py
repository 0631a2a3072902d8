"""Usage according to the accountant: the differences of its counters between stored snapshots."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from userprio.core.accountant.counters import CounterTracker
from userprio.core.arrays import Ints
from userprio.core.errors import Error
from userprio.core.group_mapping import AppliedMove, BillingInterval, make_submitter_account
from userprio.core.jobs.buckets import find_effective_indices
from userprio.core.jobs.spans import MS_PER_SECOND, UsageTotals
from userprio.core.periods import Period, format_period, format_time
from userprio.core.report import DetailNote
from userprio.core.text import format_list
from userprio.core.timeline import Timeline
from userprio.query.aggregation import GroupedUsage
from userprio.query.context import ReportContext
from userprio.query.filters import UsageSelector
from userprio.query.metrics import build_derived_columns
from userprio.store.negotiators import load_first_snapshot_time
from userprio.store.snapshots import extract_counters, iter_counter_changes, load_snapshot, load_snapshot_times

_MAX_LISTED_ITEMS = 20


class AccountantUsageSource:
    """Loads counter deltas. Each interval is measured between the latest snapshots at its start and at its end."""

    def __init__(self, context: ReportContext) -> None:
        self._context, self._negotiator = context, context.negotiator
        # The collector's ad of an idle submitter is older than the dump that contains it, and omits other submitters.
        first_snapshot_time = load_first_snapshot_time(self._negotiator)
        snapshot_times = [
            timestamp for timestamp in load_snapshot_times(self._negotiator) if timestamp >= first_snapshot_time
        ]
        if len(snapshot_times) < 2:
            raise Error(
                f"--source: accountant usage requires at least two snapshots, found {len(snapshot_times)}; "
                "ingest them, or run `userprio ingest --pool`"
            )
        self._snapshots = Timeline((timestamp, timestamp) for timestamp in snapshot_times)
        self.stored_period = Period(snapshot_times[0], snapshot_times[-1])
        self._decrease_warnings: list[str] = []
        self._reset_messages: list[str] = []
        self.applied_moves: set[AppliedMove] = set()
        """The moves that changed the group of any usage that `iter_usage` has read."""

    def round_to_snapshots(self, period: Period) -> Period:
        """Move each boundary of `period` back to the latest snapshot, or forward to the first if it is earlier."""
        return Period(*(self._snapshots.values[self._snapshots.find_index(boundary)] for boundary in period))

    def iter_usage(
        self,
        boundaries: Ints,
        billing_intervals: Sequence[BillingInterval],
        selector: UsageSelector,
        has_job_source: bool,
    ) -> Iterator[GroupedUsage]:
        """Yield the usage between each pair of consecutive `boundaries`.

        If `has_job_source`, the jobs provide the slot time, and only the derived totals are set here.
        """
        intervals = [self.round_to_snapshots(Period(*bounds)) for bounds in itertools.pairwise(boundaries.tolist())]
        first_complete_time = next(iter(load_snapshot_times(self._negotiator, is_complete_only=True)), None)
        tracker = CounterTracker(
            self._load_counters_at(intervals[0].start),
            self.stored_period.start,
            first_complete_time,
            self._context.zone,
        )
        for interval_index, billing_index in enumerate(find_effective_indices(boundaries, billing_intervals).tolist()):
            delta_seconds, reset_messages = self._compute_deltas(tracker, intervals[interval_index])
            group_mapping = billing_intervals[billing_index].group_mapping
            key_id_by_submitter = {
                submitter: selector.compute_key_id(group_mapping, make_submitter_account(submitter), ())
                for submitter in delta_seconds
            }
            submitters = [
                submitter
                for submitter, key_id in key_id_by_submitter.items()
                if key_id >= 0 and (delta_seconds[submitter] or (has_job_source and reset_messages[submitter]))
            ]
            if self._context.site.moves:
                for submitter in filter(delta_seconds.get, delta_seconds):
                    self.applied_moves.update(group_mapping.list_applied_moves(make_submitter_account(submitter)))
            self._reset_messages += [message for submitter in submitters for message in reset_messages[submitter]]
            slot_ms = np.rint(np.array([delta_seconds[submitter] for submitter in submitters]) * MS_PER_SECOND)
            reset_counts = np.array([len(reset_messages[submitter]) for submitter in submitters], float)
            totals = UsageTotals.from_slot_ms(np.zeros(len(submitters)) if has_job_source else slot_ms)
            yield GroupedUsage.from_columns(
                np.full(len(submitters), interval_index),
                np.array([key_id_by_submitter[submitter] for submitter in submitters], int),
                [*totals, *build_derived_columns(accountant_slot_ms=slot_ms, reset_count=reset_counts)],
            )
        self._decrease_warnings += tracker.decreases

    def build_notes_and_warnings(self, period: Period) -> tuple[list[str], list[str]]:
        """Return the notes and the warnings for `period`. Call this after `iter_usage`."""
        snapshot_period = self.round_to_snapshots(period)
        period_note = f"The snapshots cover {format_period(snapshot_period, self._context.zone)}."
        notes = [DetailNote(period_note) if snapshot_period == period else period_note]
        if self._reset_messages:
            resets_text = format_list(self._reset_messages, max_items=_MAX_LISTED_ITEMS)
            notes.append(
                f"The accountant was reset for {resets_text}. "
                "What it counted between the snapshot before and the reset is lost."
            )
        warnings = self._decrease_warnings[:_MAX_LISTED_ITEMS]
        if omitted_count := len(self._decrease_warnings) - len(warnings):
            warnings.append(f"and {omitted_count:,} more")
        return notes, warnings

    def _load_counters_at(self, timestamp: int) -> dict[str, Any]:
        stored_snapshot = load_snapshot(self._negotiator, timestamp)
        if stored_snapshot is None:
            return {}
        return extract_counters(stored_snapshot.snapshot.ads)

    def _compute_deltas(self, tracker: CounterTracker, period: Period) -> tuple[dict[str, float], dict[str, list[str]]]:
        """Return each submitter's counter increase during `period` in seconds, and a message for each of its resets."""
        delta_seconds, reset_messages = defaultdict[str, float](float), defaultdict[str, list[str]](list)
        for timestamp, submitter, *counter_fields in iter_counter_changes(self._negotiator, period):
            previous_reset_count = tracker.reset_count
            delta_seconds[submitter] += tracker.compute_delta(timestamp, submitter, *counter_fields)
            if tracker.reset_count > previous_reset_count:
                reset_messages[submitter].append(f"{submitter} by {format_time(timestamp, self._context.zone)}")
        return delta_seconds, reset_messages
