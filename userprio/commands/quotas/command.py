"""The `quotas` command: the quota, demand and allocation of each group, optionally under a changed configuration."""

import time
from collections.abc import Mapping

from userprio.commands.quotas.pool_state import (
    PoolState,
    SlotAssignments,
    apply_demand_overrides,
    apply_pool_size_override,
    fetch_pool_state,
    load_pool_state,
)
from userprio.condor.config.loader import read_config_option, read_config_override
from userprio.core.accountant.snapshot import MAX_DEMAND_AGE_SECONDS
from userprio.core.arguments import (
    DatabaseArgument,
    Paths,
    SourceOptions,
    StateSource,
    parse_pool_size,
    validate_min_integer,
)
from userprio.core.errors import Error
from userprio.core.groups import (
    NO_GROUP_LABEL,
    ROOT_GROUP,
    WHOLE_POOL_LABEL,
    GroupNode,
    GroupTree,
    get_group_depth,
    merge_group_trees,
)
from userprio.core.negotiator.allocation import Allocation, compute_allocation, compute_min_pool_size
from userprio.core.negotiator.config import OVERSUBSCRIPTION_KNOB, NegotiatorConfig
from userprio.core.negotiator.overrides import ConfigOverride
from userprio.core.periods import to_local_datetime
from userprio.core.report import INDENT_KEY, Column, Formatter, Report, Row, TextLayout
from userprio.core.text import format_list, format_number
from userprio.core.time_parsing import TimeArgument, parse_time_zone
from userprio.output.prometheus import (
    MetricSpec,
    render_age_gauge,
    render_metrics,
    render_unlabeled_metrics,
)
from userprio.query.context import KnobAssignments, find_available_source
lazy from userprio.commands.quotas.explain import build_explanation_output
lazy from userprio.output.tables import render_terminal_table

_POOL_GAUGES = (
    MetricSpec("pool_size", "pool_size", "Total slot weight of the pool."),
    MetricSpec("time", "quotas_timestamp_seconds", "Time of the data behind the groups' figures."),
)
_GROUP_GAUGES = (
    MetricSpec("config_quota", "group_config_quota", "Configured quota: slots, or a fraction of the parent's."),
    MetricSpec("quota", "group_quota", "Quota of the group's own submitters, in slots."),
    MetricSpec("subtree_quota", "group_subtree_quota", "Quota of the group's whole subtree, in slots."),
    MetricSpec("requested", "group_requested", "Demand of the group's own submitters, running jobs included."),
    MetricSpec("allocated", "group_allocated", "Slots allocated to the group."),
    MetricSpec("surplus", "group_surplus", "Allocated less quota."),
    MetricSpec("in_use", "group_in_use", "Slots held by the group's own submitters."),
    MetricSpec("limit", "group_limit", "Slots up to which the group negotiates."),
)

_SLOTS_FORMAT, _CHANGE_FORMAT = ",.2f", "+z,.2f"
_GROUP_COLUMN = Column("group", "Group")
_DEMAND_COLUMN = Column("requested", "Demand", _SLOTS_FORMAT)
_METRIC_COLUMNS = (
    Column("config_quota", "Config\nquota", ",.10g"),
    Column("quota", "Quota", _SLOTS_FORMAT),
    Column("subtree_quota", "Subtree\nquota", _SLOTS_FORMAT),
    _DEMAND_COLUMN,
    Column("allocated", "Allocated", _SLOTS_FORMAT),
    Column("surplus", "Surplus", _CHANGE_FORMAT),
    Column("in_use", "In use", _SLOTS_FORMAT),
    Column("limit", "Limit", _SLOTS_FORMAT),
)
_ATTRIBUTE_COLUMNS = (
    Column("accept_surplus", "Accepts\nsurplus"),
    Column("static"),
    Column("sort_key"),
    Column("order"),
)
_ALLOCATION_COLUMNS = (_GROUP_COLUMN, *_METRIC_COLUMNS, *_ATTRIBUTE_COLUMNS)
_COMPARISON_HEADINGS = frozendict(subtree_quota="Quota", allocated="Allocated")
"""The metrics whose old and new values a comparison table shows."""

_DEMAND_DEPENDENT_KEYS = ("requested", "allocated", "surplus", "limit")
_DEMAND_GAUGE_KEYS = (*_DEMAND_DEPENDENT_KEYS, "in_use")
_POOL_SIZE_DEPENDENT_KEYS = ("quota", "subtree_quota", "surplus")
"""The keys of the root group's row that are unknown if the pool size is."""
_POOL_SIZE_TOLERANCE = 1e-9
_NO_GROUP_KEYS = tuple(f"{prefix}{key}" for prefix in ("", "before_") for key in ("quota", "requested", "in_use"))
"""Tables have a row for the submitters in no group if one of these values is nonzero."""


def build_allocation_report(
    *,
    db: DatabaseArgument = None,
    at: TimeArgument | None = None,
    tz: str | None = None,
    pool: str | None = None,
    name: str | None = None,
    config: Paths = (),
    pool_size: float | str | None = None,
    demand: SlotAssignments = (),
    in_use: SlotAssignments = (),
    set: KnobAssignments = (),
    compare: Paths = (),
    explain: str | None = None,
    depth: int | None = None,
) -> Report:
    """Return each group's quota and allocation, as the negotiator computes them in the first round of a cycle.

    Inputs that are omitted come from `pool`, or else from the database as of `at`. `demand` may also be the path of
    a dump of `condor_status -submitters -l`. With `set` or `compare`, each row has the values after the change, and
    also `before_…` and `change_…` keys. With `explain`, the fact `explanation` says what limits that group,
    submitter or user. `depth` merges deeper groups into their ancestors.
    """
    validate_min_integer("--depth", depth, 0)
    size_override = parse_pool_size(pool_size)
    override = read_config_override(compare or config, set, name)
    file_config = read_config_option(config, name) if compare else override.file_config
    state_override = ConfigOverride.from_config(file_config)._replace(pool_size=size_override)
    state = _resolve_pool_state(db, at, tz, pool, name, state_override, explain, has_demand=bool(demand))
    if state.config is None:
        raise Error("no group configuration is available; give one with --config, or ingest it")
    old_config = state.config.validate()
    new_config = override.apply(old_config).validate()
    override.validate_assignments([new_config])
    is_comparison = new_config is not old_config
    tree = merge_group_trees([old_config.tree, new_config.tree])
    if size_override:
        state = apply_pool_size_override(state, size_override)
    state = apply_demand_overrides(state, tree, demand, in_use)

    allocation = _allocate_pool(new_config, state)
    old_allocation = _allocate_pool(old_config, state) if is_comparison else None
    columns = _build_comparison_columns() if is_comparison else list(_ALLOCATION_COLUMNS)
    facts = _build_facts(state, is_latest=at is None)
    notes = [note.text for note in state.notes] + _build_allocation_notes(allocation, state)
    if override.assignments and not override.file_config:
        notes.append("Macros are expanded here already, so no other knob follows the change; with --config they do.")
    if explain is not None:
        is_observed = state.is_observed and not is_comparison
        explanation = build_explanation_output(allocation, state._replace(is_observed=is_observed), explain)
        facts |= explanation.facts
        notes += ["", *explanation.sentences]
    rows = _build_report_rows(tree, allocation, old_allocation, state, depth)
    [pool_row] = _build_report_rows(tree, allocation, old_allocation, state, depth=0)
    title = _format_title(state, is_comparison)
    display_report = Report(title, columns, _build_display_rows(pool_row, rows), facts, notes)
    return Report(
        title, columns, rows, facts, notes, is_tree=True, display_report=display_report, formatters=_FORMATTERS
    )


def _resolve_pool_state(
    db: DatabaseArgument,
    at: TimeArgument | None,
    tz: str | None,
    pool_host: str | None,
    negotiator_name: str | None,
    override: ConfigOverride,
    explained_name: str | None,
    has_demand: bool,
) -> PoolState:
    """Return the state of the selected source, with `override.file_config` instead of the source's configuration.

    With that and no source option, only the default database is read, and only if it exists and the command line
    lacks the pool size or the demand.
    """
    file_config = override.file_config
    has_size_and_demand = has_demand and override.pool_size and not override.pool_size.is_factor
    source_options = SourceOptions(has_pool=pool_host is not None, has_db=db is not None, has_at=at is not None)
    explicit_source = source_options.resolve_source()
    source = explicit_source or find_available_source(StateSource.DATABASE)
    is_default_source = explicit_source is None
    if file_config and is_default_source and (has_size_and_demand or source is not StateSource.DATABASE):
        return PoolState("the command line", file_config, demand={}, in_use={}, zone=parse_time_zone(tz))
    if source is None:
        raise Error("there is no database; give --config and --pool-size, or --pool HOST, or run `userprio ingest`")
    if source is StateSource.POOL:
        return fetch_pool_state(pool_host, negotiator_name, override, explained_name)._replace(zone=parse_time_zone(tz))
    return load_pool_state(db, negotiator_name, at, tz, override, explained_name)


def _allocate_pool(config: NegotiatorConfig, state: PoolState) -> Allocation:
    """Return the allocation of `state` under `config`. An unknown pool size is the sum of the static quotas."""
    pool_size = compute_min_pool_size(config) if state.pool_size is None else state.pool_size
    if pool_size is None:
        raise Error("dynamic quotas are fractions of the pool, whose size is not known; give it with --pool-size")
    return compute_allocation(config, pool_size, state.demand or {}, state.in_use or {})


def _build_report_rows(
    tree: GroupTree, allocation: Allocation, old_allocation: Allocation | None, state: PoolState, depth: int | None
) -> list[Row]:
    """Return the rows of the groups of `tree` down to `depth`, compared with `old_allocation` if there is one."""
    group_names = [group.name for group in tree.list_depth_first(None, depth)]
    row_by_group = _build_allocation_rows(allocation, state, depth)
    if old_allocation is None:
        return [row_by_group[group_name.lower()] for group_name in group_names]
    return _build_comparison_rows(group_names, _build_allocation_rows(old_allocation, state, depth), row_by_group)


def _build_display_rows(pool_row: Row, rows: list[Row]) -> list[Row]:
    """Return `pool_row`, the groups of `rows`, and the root's own values if it has a quota, demand or usage."""
    root_row, *group_rows = rows
    display_rows = [pool_row | {"group": WHOLE_POOL_LABEL, "config_quota": None}]
    display_rows += [row | {INDENT_KEY: get_group_depth(row["group"])} for row in group_rows]
    if group_rows and any(round(root_row.get(key) or 0, 2) for key in _NO_GROUP_KEYS):
        # The root's subtree is the pool, whereas this row is a leaf.
        leaf_values = {
            f"{prefix}subtree_quota": root_row.get(f"{prefix}quota") for prefix in ("", "before_", "change_")
        }
        display_rows.append(root_row | leaf_values | {"group": NO_GROUP_LABEL, "config_quota": None, INDENT_KEY: 1})
    return display_rows


def _merge_subtree_values(allocation: Allocation, group: GroupNode) -> Row:
    """Return the values of `group` with its subgroups merged into it. They negotiate separately, so it has no limit."""
    entries = [allocation.group_entries[member.name] for member in allocation.config.tree.list_depth_first(group)]
    allocated = sum(entry.allocated for entry in entries)
    if group.is_root and allocation.config.autoregroup:  # The root's allocation is the entire pool already.
        allocated = entries[0].allocated
    quota = allocation.group_entries[group.name].subtree_quota
    return {
        "quota": quota,
        "requested": sum(entry.requested for entry in entries),
        "allocated": allocated,
        "surplus": allocated - quota,
        "in_use": allocation.group_limits[group.name].subtree_in_use,
        "limit": None,
    }


def _build_allocation_rows(allocation: Allocation, state: PoolState, depth: int | None) -> dict[str, Row]:
    """Return the row of each group down to `depth` by lowercase name, with None where `state` lacks the inputs."""
    order_by_group = {group_name: order for order, group_name in enumerate(allocation.order, 1)}
    row_by_group = {}
    for group in allocation.config.tree.list_depth_first(None, depth):
        group_name, group_entry = group.name, allocation.group_entries[group.name]
        group_config, group_limit = allocation.config.groups[group_name], allocation.group_limits[group_name]
        row: Row = {
            "group": group_name,
            "config_quota": group_config.config_quota,
            "quota": group_entry.quota,
            "subtree_quota": group_entry.subtree_quota,
            "requested": group_entry.requested,
            "allocated": group_entry.allocated,
            "surplus": group_entry.allocated - group_entry.quota,
            "in_use": group_limit.in_use,
            "limit": group_limit.limit,
            "accept_surplus": group_config.accepts_surplus,
            "static": group_config.is_static,
            "sort_key": group_limit.sort_key,
            "order": order_by_group[group_name],
        }
        if group.children and group.depth == depth:
            row |= _merge_subtree_values(allocation, group)
        if state.demand is None:
            row |= dict.fromkeys(_DEMAND_DEPENDENT_KEYS)
        if state.in_use is None:
            row["in_use"] = None
        row_by_group[group_name.lower()] = row
    if state.pool_size is None:
        row_by_group[ROOT_GROUP] |= dict.fromkeys(_POOL_SIZE_DEPENDENT_KEYS)
    return row_by_group


def _build_comparison_columns() -> list[Column]:
    """Return the columns of a comparison, which has the old value, the new value and the change of each metric."""
    columns = [_GROUP_COLUMN, _DEMAND_COLUMN]
    for key in (column.key for column in _METRIC_COLUMNS):
        old_heading = new_heading = change_heading = None
        if key in _COMPARISON_HEADINGS:
            old_heading, new_heading, change_heading = f"{_COMPARISON_HEADINGS[key]}\nbefore", "\nafter", "\nchange"
        columns.append(Column(f"before_{key}", old_heading, _SLOTS_FORMAT))
        if key != _DEMAND_COLUMN.key:
            columns.append(Column(key, new_heading, _SLOTS_FORMAT))
        columns.append(Column(f"change_{key}", change_heading, _CHANGE_FORMAT))
    return columns + [Column(column.key) for column in _ATTRIBUTE_COLUMNS]


def _build_comparison_rows(
    group_names: list[str], old_row_by_group: dict[str, Row], new_row_by_group: dict[str, Row]
) -> list[Row]:
    """Return the new row of each of `group_names`, with `before_…` and `change_…` keys.

    A group that exists on only one side has None on the other, which counts as 0 in the change.
    """
    empty_row = dict.fromkeys(column.key for column in _ALLOCATION_COLUMNS)
    rows = []
    for group_name in group_names:
        old_row, new_row = old_row_by_group.get(group_name.lower(), {}), new_row_by_group.get(group_name.lower(), {})
        row = empty_row | {"group": group_name} | new_row
        for key in (column.key for column in _METRIC_COLUMNS):
            row[f"before_{key}"] = old_row.get(key)
            row[f"change_{key}"] = _compute_change(old_row.get(key, 0.0), new_row.get(key, 0.0))
        rows.append(row)
    return rows


def _compute_change(old_value: float | None, new_value: float | None) -> float | None:
    if old_value is None or new_value is None:
        return None
    return new_value - old_value


def _format_title(state: PoolState, is_comparison: bool) -> str:
    title = f"Quotas from {state.source_label}"
    if state.pool_size is not None:
        title += f", in a pool of {format_number(state.pool_size)} slots"
    if is_comparison:
        title += ", before and after the change"
    return title


def _build_facts(state: PoolState, *, is_latest: bool) -> dict[str, object]:
    """Return the report's facts. `is_latest` means that no `--at` was given.

    The latest stored demand expires after `MAX_DEMAND_AGE_SECONDS`, which happens if ingestion has stopped.
    """
    now = int(time.time())
    sample_age_seconds = now - (state.sample_time or now)
    is_demand_expired = is_latest and state.timestamp is not None and sample_age_seconds > MAX_DEMAND_AGE_SECONDS
    return {
        "pool_size": state.pool_size,
        "time": to_local_datetime(state.timestamp or now, state.zone),
        "demand_expired": is_demand_expired,
    }


def _build_allocation_notes(allocation: Allocation, state: PoolState) -> list[str]:
    """Return notes on an assumed pool size, on oversubscription, and on missing or orphaned groups."""
    notes = []
    if state.pool_size is None:
        notes.append(
            f"The pool's size is not known; this takes it as {format_number(allocation.pool_size)}, "
            "the sum of the quotas. Give it with --pool-size."
        )
    elif allocation.total_allocated > state.pool_size * (1 + _POOL_SIZE_TOLERANCE):
        notes.append(
            f"Allocations add up to {format_number(allocation.total_allocated)}, "
            f"more than the pool's {format_number(state.pool_size)}: "
            f"{OVERSUBSCRIPTION_KNOB} is true, so the groups that negotiate first get theirs."
        )
    if not allocation.config.get_text("GROUP_NAMES"):
        notes.append("This configuration has no GROUP_NAMES. If it is one file of several, give them all.")
    if orphan_names := allocation.config.tree.orphan_names:
        notes.append(f"The negotiator drops {format_list(orphan_names)}, for want of a parent; see `userprio check`.")
    return notes


def _render_allocation_gauges(report: Report, _layout: TextLayout) -> str:
    """Return `report` as Prometheus gauges, without those that depend on demand if the stored demand has expired."""
    expired_keys = _DEMAND_GAUGE_KEYS if report.facts["demand_expired"] else ()
    group_gauges = [gauge for gauge in _GROUP_GAUGES if gauge.key not in expired_keys]
    return (
        render_unlabeled_metrics(_POOL_GAUGES, report.facts)
        + render_age_gauge("quotas", report.facts["time"])
        + render_metrics(group_gauges, [({"group": row["group"]}, row) for row in report.rows])
    )


def _render_allocation_table(report: Report, layout: TextLayout) -> str:
    """Render the display report directly, so that its sentences are wrapped only on a terminal."""
    return render_terminal_table(report.display_report or report, layout)


_FORMATTERS: Mapping[str, Formatter] = frozendict(table=_render_allocation_table, prometheus=_render_allocation_gauges)
