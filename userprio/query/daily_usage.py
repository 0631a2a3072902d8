"""Computation of the rows of the view `daily_usage`, by the reader and the metrics that `usage --every day` uses."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np

from userprio.core.jobs.spans import MS_PER_HOUR
from userprio.core.metric import convert_column_to_list
from userprio.core.negotiator.overrides import NO_OVERRIDE
from userprio.core.periods import (
    ALL_TIME,
    DAY,
    CalendarInterval,
    Period,
    intersect_periods,
    merge_periods,
    to_local_datetime,
)
from userprio.core.site import DateRange
from userprio.query.aggregation import GROUP_DIMENSION, GroupKey, UsageCube
from userprio.query.config_history import ConfigInterval, build_inferred_config_history, load_config_history
from userprio.query.context import ReportContext, merge_billing_trees
from userprio.query.filters import UsageFilter, UsageSelector
from userprio.query.metrics import COST_METRIC, USAGE_METRICS, make_blank_metric
from userprio.query.usage_reader import UsageReader
from userprio.store.aggregates import load_block_start_times
from userprio.store.daily_totals import (
    DailyKey,
    DailyTotals,
    DailyTotalsWriter,
    DailyUsageInputs,
    StaleUsage,
    load_stored_days,
    save_daily_usage_inputs,
)
from userprio.store.negotiators import NegotiatorScope
from userprio.store.registry import IdLookup, compute_json_digest
from userprio.store.site import load_stored_site
from userprio.store.usage import load_active_account_ids

_DAY_BATCH_SIZE = 16
_USAGE_FILTER = UsageFilter(dimensions=(GROUP_DIMENSION, "submitter"))
_METRIC_BY_KEY = frozendict({metric.key: metric for metric in USAGE_METRICS})


def update_daily_totals(
    negotiator: NegotiatorScope,
    id_lookup: IdLookup,
    old_inputs: DailyUsageInputs,
    stale_usage: StaleUsage,
    *,
    settings_digest: str,
    is_tree_inferred: bool,
) -> None:
    """Recompute the daily totals of `stale_usage`, and those of the days whose inputs differ from `old_inputs`."""
    connection = negotiator.connection
    site = load_stored_site(connection)
    context = ReportContext(negotiator, site, site.build_calendar(), NO_OVERRIDE, id_lookup=id_lookup)
    has_new_settings = settings_digest != old_inputs.settings_digest
    inputs, config_history, inferred_tree_digest, active_account_ids = old_inputs, None, "", set[int]()
    if is_tree_inferred:
        known_account_ids = None if has_new_settings else set(old_inputs.active_account_ids)
        active_account_ids = _update_active_account_ids(id_lookup, known_account_ids, stale_usage)
        config_history = build_inferred_config_history(id_lookup, active_account_ids)
        inferred_tree_digest = compute_json_digest(config_history[0].config.tree.names)
    if has_new_settings or inferred_tree_digest != old_inputs.inferred_tree_digest:
        config_history = config_history or load_config_history(negotiator, ALL_TIME)
        spellings = _find_newest_spellings(config_history)
        periods_by_digest = _map_inputs_to_periods(context, config_history, spellings)
        inputs = DailyUsageInputs(settings_digest, inferred_tree_digest, periods_by_digest, spellings)

    updater = _DailyTotalsUpdater(context, config_history, inputs.spelling_by_lowercase)
    changed_periods = _find_changed_periods(old_inputs, inputs)
    updater.update_periods(changed_periods, account_ids=None)
    remaining_periods = intersect_periods(list(stale_usage.periods), ALL_TIME.subtract(changed_periods))
    updater.update_periods(remaining_periods, stale_usage.account_ids)
    save_daily_usage_inputs(connection, inputs._replace(active_account_ids=sorted(active_account_ids)))


def _update_active_account_ids(id_lookup: IdLookup, old_ids: set[int] | None, stale_usage: StaleUsage) -> set[int]:
    """Return the accounts that have usage. `old_ids` are those from before `stale_usage`, or None if unknown."""
    if old_ids is not None:
        recent_ids = set[int]().union(*(load_active_account_ids(id_lookup, period) for period in stale_usage.periods))
        if old_ids.intersection(stale_usage.account_ids) <= recent_ids:  # No account has lost all its usage.
            return old_ids | recent_ids
    return load_active_account_ids(id_lookup, ALL_TIME)


def _find_newest_spellings(config_history: Sequence[ConfigInterval]) -> dict[str, str]:
    """Return the newest name of each group whose letter case changes in `config_history`, keyed by lowercase name."""
    names = [name for interval in config_history for name in interval.config.tree.names]
    newest_names = {name.lower(): name for name in names}
    return {name.lower(): newest_names[name.lower()] for name in names if name != newest_names[name.lower()]}


def _map_inputs_to_periods(
    context: ReportContext, config_history: Sequence[ConfigInterval], spellings: dict[str, str]
) -> dict[str, list[Period]]:
    """Return the periods in which each input of the totals is effective, keyed by a digest that excludes its dates."""
    site, zone = context.site, context.zone
    inputs: list[tuple[Any, Period]] = [([spellings, repr(zone), bool(site.rates)], ALL_TIME)]
    inputs += [
        ([dict(interval.config.knobs), interval.config.tree.names], interval.period) for interval in config_history
    ]
    inputs += [(repr(rate._replace(date_range=DateRange())), rate.date_range.to_period(zone)) for rate in site.rates]
    # The target of a move takes its subgroups from the newest tree.
    newest_tree_digest = compute_json_digest(config_history[-1].config.tree.names)
    for index, move in enumerate(site.moves):  # The index breaks ties between moves.
        undated_move = move._replace(date_range=DateRange(), reason="", location="")
        inputs.append(
            ([index, repr(undated_move), move.is_rename, newest_tree_digest], move.date_range.to_period(zone))
        )
    periods_by_digest = defaultdict(list)
    for value, period in inputs:
        periods_by_digest[compute_json_digest(value)].append(period)
    return periods_by_digest


def _find_changed_periods(old_inputs: DailyUsageInputs, new_inputs: DailyUsageInputs) -> list[Period]:
    """Return the time in which an input is effective in only one of `old_inputs` and `new_inputs`."""
    if new_inputs is old_inputs:
        return []
    changed_periods = []
    for left_inputs, right_inputs in itertools.permutations([old_inputs, new_inputs]):
        for digest, periods in left_inputs.periods_by_digest.items():
            unchanged_periods = list(map(Period._make, right_inputs.periods_by_digest.get(digest, ())))
            for period in map(Period._make, periods):
                changed_periods += period.subtract(unchanged_periods)
    return merge_periods(changed_periods)


def _get_submitter_stem(submitter: str) -> str:
    """Return the part of `submitter` that ACCOUNTING_DOMAIN does not change."""
    stem, _, _ = submitter.rpartition("@")
    return stem


class _DailyTotalsUpdater:
    """Recomputes and stores daily totals. `config_history` covers all time, or is None to load it as needed."""

    def __init__(
        self,
        context: ReportContext,
        config_history: Sequence[ConfigInterval] | None,
        spelling_by_lowercase: Mapping[str, str],
    ) -> None:
        self._context, self._config_history = context, config_history
        self._spelling_by_lowercase = spelling_by_lowercase
        self._writer = DailyTotalsWriter(context.connection)

    def update_periods(self, periods: list[Period], account_ids: Sequence[int] | None) -> None:
        """Update the days that overlap `periods`: the rows to which `account_ids` contribute, or all if it is None."""
        context = self._context
        day_ranges = self._find_day_ranges(periods)
        if not day_ranges:
            return
        stems = None
        if account_ids is not None:  # A row sums the accounts of one submitter on all schedds.
            accounts = context.id_lookup.accounts
            stems = {_get_submitter_stem(accounts[account_id].submitter) for account_id in account_ids}
            account_ids = [key for key, account in accounts.items() if _get_submitter_stem(account.submitter) in stems]
        key_ids = None if stems is None else self._writer.find_key_ids(lambda name: _get_submitter_stem(name) in stems)

        enclosing_period = Period(day_ranges[0].start, day_ranges[-1].end)
        config_history = self._config_history and [
            interval._replace(period=period)
            for interval in self._config_history
            if (period := interval.period.intersect(enclosing_period)).duration_seconds
        ]
        billing_intervals = context.build_billing_intervals(enclosing_period, config_history)
        selector = UsageSelector(_USAGE_FILTER, merge_billing_trees(billing_intervals), context.id_lookup)
        reader = UsageReader(context, _USAGE_FILTER, account_ids=account_ids, stored_period=ALL_TIME)
        keys: list[DailyKey] = []
        for day_range in day_ranges:
            for days in itertools.batched(
                context.calendar.split_period(day_range, "day"), _DAY_BATCH_SIZE, strict=False
            ):
                dates = [self._to_local_date(day.start) for day in days]
                cube = reader.load_cube(list(days), billing_intervals, selector, should_load_waits=False)
                keys += map(self._build_key, selector.key_index.keys[len(keys) :])
                totals = self._compute_totals(cube, keys, dates)
                self._writer.replace_days(dates[0], dates[-1] + timedelta(1), key_ids, totals)

    def _find_day_ranges(self, periods: list[Period]) -> list[Period]:
        """Return the ranges of local days that overlap the sorted `periods`, and may have usage or a stored row."""
        if not periods:
            return []
        connection, calendar = self._context.connection, self._context.calendar
        start_time, end_time = periods[0].start, periods[-1].end
        block_start_times = load_block_start_times(connection, DAY, Period(start_time // DAY * DAY, end_time))
        stored_days = load_stored_days(connection, self._to_local_date(start_time), self._to_local_date(end_time))
        nonempty_periods = [Period(block_start, block_start + DAY) for block_start in block_start_times]
        nonempty_periods += [calendar.convert_to_period(CalendarInterval("day", day)) for day in stored_days]
        return merge_periods(
            calendar.expand_period(period, "day").intersect(ALL_TIME)
            for period in intersect_periods(periods, nonempty_periods)
        )

    def _to_local_date(self, timestamp: int) -> date:
        return to_local_datetime(timestamp, self._context.zone).date()

    def _compute_totals(self, cube: UsageCube, keys: list[DailyKey], dates: list[date]) -> DailyTotals:
        """Return a row for each cell of `cube`, whose key ids index `keys` and whose intervals are `dates`."""
        day_indices, key_ids = cube.cells
        inputs = cube.aggregate_rows(day_indices, [np.arange(len(key_ids))])

        def compute_milliseconds(metric_key: str) -> list[Any]:
            hours = _METRIC_BY_KEY[metric_key].compute(inputs)
            return convert_column_to_list(np.rint(hours * MS_PER_HOUR), is_integer=True)

        day_texts = [day.isoformat() for day in dates]
        cost_metric = COST_METRIC if self._context.site.rates else make_blank_metric(COST_METRIC)
        return DailyTotals(
            day=[day_texts[index] for index in day_indices.tolist()],
            key=[keys[key_id] for key_id in key_ids.tolist()],
            job_count=convert_column_to_list(_METRIC_BY_KEY["jobs"].compute(inputs), is_integer=True),
            slot_ms=compute_milliseconds("slot_hours"),
            core_ms=compute_milliseconds("core_hours"),
            gpu_ms=compute_milliseconds("gpu_hours"),
            cost=convert_column_to_list(cost_metric.compute(inputs)),
        )

    def _build_key(self, group_key: GroupKey) -> DailyKey:
        (_, group_name), (_, submitter) = group_key
        return DailyKey(self._spelling_by_lowercase.get(group_name.lower(), group_name), submitter)
