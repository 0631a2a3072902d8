"""Select and sort the rows and columns of the priority table, by condor_userprio's rules."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from userprio.core.accountant.snapshot import (
    Snapshot,
    SnapshotFormat,
    get_ad_name,
    get_number,
    is_group_ad,
    sort_ads_breadth_first,
)
from userprio.core.classad_values import Ad, to_number
from userprio.core.groups import ROOT_GROUP
from userprio.core.periods import HOUR

NEVER_USED_TIME = -1
"""The last usage time of an ad that has none. As a cutoff time, it selects every ad."""
_ROOT_GROUP_ORDER = 3.40282e38
"""The order value that sorts the root group last: approximately the maximum float32."""
_QUOTA_ATTRIBUTES = ("EffectiveQuota", "ConfigQuota", "SubtreeQuota", "SurplusPolicy")


class ColumnKey(Enum):
    """A column of the priority table, other than the name."""

    GROUP_ID = auto()
    GROUP_ORDER = auto()
    SORT_KEY = auto()
    EFFECTIVE_QUOTA = auto()
    CONFIG_QUOTA = auto()
    SURPLUS_POLICY = auto()
    SUBTREE_QUOTA = auto()
    EFFECTIVE_PRIORITY = auto()
    REAL_PRIORITY = auto()
    PRIORITY_FACTOR = auto()
    IN_USE = auto()
    USAGE_HOURS = auto()
    BEGIN_USAGE_TIME = auto()
    LAST_USAGE_TIME = auto()
    TIME_SINCE_LAST_USAGE = auto()
    REQUESTED = auto()
    FLOOR = auto()
    CEILING = auto()


_QUOTA_COLUMNS = frozenset(
    {
        ColumnKey.EFFECTIVE_QUOTA,
        ColumnKey.CONFIG_QUOTA,
        ColumnKey.SURPLUS_POLICY,
        ColumnKey.SUBTREE_QUOTA,
        ColumnKey.REQUESTED,
    }
)
_PRIORITY_COLUMNS = frozenset({ColumnKey.EFFECTIVE_PRIORITY, ColumnKey.REAL_PRIORITY, ColumnKey.PRIORITY_FACTOR})
_USAGE_COLUMNS = frozenset(
    {ColumnKey.IN_USE, ColumnKey.USAGE_HOURS, ColumnKey.BEGIN_USAGE_TIME, ColumnKey.LAST_USAGE_TIME}
)
_DEFAULT_COLUMNS = frozenset(
    {
        ColumnKey.CONFIG_QUOTA,
        ColumnKey.SURPLUS_POLICY,
        ColumnKey.REQUESTED,
        ColumnKey.EFFECTIVE_PRIORITY,
        ColumnKey.PRIORITY_FACTOR,
        ColumnKey.IN_USE,
        ColumnKey.USAGE_HOURS,
        ColumnKey.TIME_SINCE_LAST_USAGE,
        ColumnKey.FLOOR,
        ColumnKey.CEILING,
    }
)
_COLUMNS_BY_FLAG = frozendict(
    all=_QUOTA_COLUMNS | _PRIORITY_COLUMNS | _USAGE_COLUMNS | _DEFAULT_COLUMNS,
    most=_DEFAULT_COLUMNS,
    priority=_PRIORITY_COLUMNS,
    usage=_USAGE_COLUMNS,
    quotas=_QUOTA_COLUMNS,
    surplus=frozenset({ColumnKey.SURPLUS_POLICY}),
    sortkey=frozenset({ColumnKey.SORT_KEY}),
    groupid=frozenset({ColumnKey.GROUP_ID}),
    order=frozenset({ColumnKey.GROUP_ORDER}),
)
_COLUMNS_BY_REQUIRED_ATTRIBUTES = frozendict(
    {
        ("WeightedResourcesUsed", "ResourcesUsed", "WeightedAccumulatedUsage"): {
            ColumnKey.IN_USE,
            ColumnKey.USAGE_HOURS,
        },
        ("PriorityFactor",): {ColumnKey.PRIORITY_FACTOR},
        ("BeginUsageTime",): {ColumnKey.BEGIN_USAGE_TIME},
        ("LastUsageTime",): {ColumnKey.LAST_USAGE_TIME, ColumnKey.TIME_SINCE_LAST_USAGE},
    }
)


class PriorityTableOptions(NamedTuple):
    """The command-line options that determine the table's layout."""

    column_flags: tuple[str, ...] = ()
    """The names of the flags that select columns, in command-line order."""
    is_hierarchical: bool | None = None
    """If None, the table is hierarchical unless it has exactly the `-priority` columns."""
    has_group_order: bool = False
    """Whether `-grouporder` lists the groups before the users."""
    cutoff_time: int = NEVER_USED_TIME
    """Ads whose last usage is before this time are omitted."""
    include_idle: bool = False
    """Whether to list ads regardless of `cutoff_time`, which the footer still shows."""

    @property
    def row_cutoff(self) -> int:
        """The earliest last usage time of a visible row."""
        return NEVER_USED_TIME if self.include_idle else self.cutoff_time


class PriorityRow:
    """An accounting ad, with the values that determine its position in the table."""

    __slots__ = ("ad", "group_id", "group_order", "is_active", "is_group", "name")

    def __init__(self, ad: Ad, cutoff_time: int) -> None:
        self.ad = ad
        self.name = get_ad_name(ad)
        self.is_group = is_group_ad(ad)
        self.is_active = get_last_usage_time(ad) >= cutoff_time
        self.group_id = 0
        self.group_order: float | None = None


class PriorityTable(NamedTuple):
    """The rows and columns of the table, ready to render."""

    update_time: int
    cutoff_time: int
    columns: frozenset[ColumnKey]
    is_hierarchical: bool
    has_user_rows: bool
    all_rows: list[PriorityRow]
    """One row for each ad, visible or not."""
    visible_rows: list[PriorityRow]
    surplus_policy: str


def build_priority_table(snapshot: Snapshot, options: PriorityTableOptions) -> PriorityTable:
    """Return the columns and the sorted rows that `options` select from `snapshot`."""
    all_rows = [PriorityRow(ad, options.row_cutoff) for ad in snapshot.ads]
    selected_columns = frozenset[ColumnKey]().union(
        *(_COLUMNS_BY_FLAG[flag] for flag in options.column_flags or ["most"])
    )
    is_priority_only = selected_columns == _PRIORITY_COLUMNS
    is_hierarchy_requested = not is_priority_only if options.is_hierarchical is None else options.is_hierarchical
    has_group_rows = is_hierarchy_requested or not is_priority_only
    has_quota_flag = bool({"quotas", "surplus"} & set(options.column_flags))

    columns = _drop_empty_columns(selected_columns, all_rows, has_quota_flag)
    sorted_rows = _assign_group_ids(all_rows, columns)
    has_active_group = any(row.is_active and row.group_id > 0 for row in all_rows)
    if not (has_active_group and has_group_rows) and not has_quota_flag:
        columns -= _QUOTA_COLUMNS
    has_user_rows = not columns <= _QUOTA_COLUMNS
    surplus_policy = _find_surplus_policy(all_rows)
    is_hierarchical = is_hierarchy_requested and has_active_group

    if is_hierarchical:
        sorted_rows = _sort_hierarchically(sorted_rows, columns, surplus_policy)
    elif options.has_group_order:
        user_rows = [row for row in sorted_rows if not row.is_group]
        sorted_rows = _sort_groups(all_rows, snapshot) + sorted(user_rows, key=_select_sort_key(columns))
    else:
        sorted_rows.sort(key=_select_sort_key(columns))
    return PriorityTable(
        update_time=snapshot.timestamp,
        cutoff_time=options.cutoff_time,
        columns=columns,
        is_hierarchical=is_hierarchical,
        has_user_rows=has_user_rows,
        all_rows=all_rows,
        visible_rows=_filter_visible_rows(sorted_rows, has_group_rows, has_user_rows, has_active_group),
        surplus_policy=surplus_policy,
    )


def get_last_usage_time(ad: Ad) -> float:
    """Return the LastUsageTime of `ad`, or `NEVER_USED_TIME` if it is missing or 0."""
    return get_number(ad, "LastUsageTime") or NEVER_USED_TIME


def get_resources_in_use(ad: Ad) -> float | None:
    """Return the WeightedResourcesUsed of `ad`, or else its ResourcesUsed, or None if that is not a number."""
    return to_number(ad.get("WeightedResourcesUsed", ad.get("ResourcesUsed")))


def get_real_priority(ad: Ad) -> float | None:
    """Return Priority / PriorityFactor of `ad`, or None if either is missing or the factor is not positive."""
    factor, priority = get_number(ad, "PriorityFactor"), to_number(ad.get("Priority"))
    if priority is None or factor <= 0:
        return None
    return priority / factor


def _drop_empty_columns(
    columns: frozenset[ColumnKey], rows: list[PriorityRow], has_quota_flag: bool
) -> frozenset[ColumnKey]:
    """Return `columns` without those for which no ad has an attribute. `has_quota_flag` retains the quota columns."""

    def has_any_attribute(attributes: tuple[str, ...]) -> bool:
        return any(attribute in row.ad for row in rows for attribute in attributes)

    for attributes, dependent_columns in _COLUMNS_BY_REQUIRED_ATTRIBUTES.items():
        if not has_any_attribute(attributes):
            columns -= dependent_columns
    if not (has_quota_flag or has_any_attribute(_QUOTA_ATTRIBUTES)):
        columns -= _QUOTA_COLUMNS
    return columns


def _find_surplus_policy(rows: list[PriorityRow]) -> str:
    """Return the policy for the footer: the last that is not "no", else "no", or "" if no row has a policy."""
    policies = [str(row.ad["SurplusPolicy"]).lower() for row in rows if "SurplusPolicy" in row.ad]
    if not policies:
        return ""
    return next((policy for policy in reversed(policies) if policy != "no"), "no")


def _sort_hierarchically(
    rows: list[PriorityRow], columns: frozenset[ColumnKey], surplus_policy: str
) -> list[PriorityRow]:
    """Return `rows` sorted by group, with each group's row followed by the rows of its users."""
    is_group_order_used = ColumnKey.EFFECTIVE_PRIORITY in columns or ColumnKey.USAGE_HOURS in columns
    get_row_key = _select_sort_key(columns)

    def get_sort_key(row: PriorityRow) -> tuple[Any, ...]:
        is_sorted_last = surplus_policy == "regroup" and row.group_id == 0
        group_order = row.group_order if is_group_order_used and row.group_order else 0
        return is_sorted_last, group_order, row.group_id, not row.is_group, get_row_key(row)

    return sorted(rows, key=get_sort_key)


def _sort_groups(rows: list[PriorityRow], snapshot: Snapshot) -> list[PriorityRow]:
    """Return the group rows in the negotiator's order, which the collector and modular dumps do not preserve."""
    group_rows = [row for row in rows if row.is_group]
    if snapshot.snapshot_format not in (SnapshotFormat.COLLECTOR, SnapshotFormat.MODULAR):
        return group_rows
    sorted_ads = sort_ads_breadth_first([row.ad for row in group_rows])
    index_by_name = {get_ad_name(ad): index for index, ad in enumerate(sorted_ads)}
    return sorted(group_rows, key=lambda row: index_by_name[row.name])


def _filter_visible_rows(
    sorted_rows: list[PriorityRow], has_group_rows: bool, has_user_rows: bool, has_active_group: bool
) -> list[PriorityRow]:
    """Return the active rows of the selected kinds.

    Unless `has_active_group`, the root group is visible only if another group's row precedes it.
    """
    visible_rows, is_root_visible = [], has_active_group
    for row in sorted_rows:
        is_kind_selected = has_group_rows if row.is_group else has_user_rows
        if row.is_active and is_kind_selected and (is_root_visible or row.name != ROOT_GROUP):
            visible_rows.append(row)
            is_root_visible |= row.is_group
    return visible_rows


def _select_sort_key(columns: frozenset[ColumnKey]) -> Callable[[PriorityRow], Any]:
    """Return the key function for priority if that is among `columns`, else for usage if that is, else for the name."""
    if ColumnKey.EFFECTIVE_PRIORITY in columns:
        return lambda row: get_number(row.ad, "Priority")
    if ColumnKey.USAGE_HOURS in columns:
        return lambda row: get_number(row.ad, "WeightedAccumulatedUsage")
    return lambda row: row.name


def _assign_group_ids(rows: list[PriorityRow], columns: frozenset[ColumnKey]) -> list[PriorityRow]:
    """Set `group_id` and `group_order` in each of `rows`. Return them in the order that breaks ties in later sorts.

    The root group's id is 0. Ids are negative if all users are in the root group, and for a user whose group has no ad.
    """
    group_row_by_name = {row.name: row for row in rows if row.is_group}
    user_rows = [row for row in rows if not row.is_group]
    if all(row.ad.get("AccountingGroup", ROOT_GROUP) == ROOT_GROUP for row in user_rows):
        for row_number, row in enumerate(rows, 1):
            if row.is_group and row.name != ROOT_GROUP:
                row.group_id = -row_number
        return list(rows)

    group_rows = sorted((row for row in rows if row.is_group), key=lambda row: (row.name == ROOT_GROUP, row.name))
    has_sort_keys = any("GroupSortKey" in row.ad for row in group_rows)
    for group_id, row in enumerate(group_rows, 1):
        if row.name != ROOT_GROUP:
            row.group_id = group_id
        row.group_order = _compute_group_order(row, columns, has_sort_keys)
    for row in user_rows:
        group_name = str(row.ad.get("AccountingGroup", ROOT_GROUP))
        if group_row := group_row_by_name.get(group_name):
            row.group_id, row.group_order = group_row.group_id, group_row.group_order
        elif group_name != ROOT_GROUP:
            row.group_id = -2 * len(rows)
    return group_rows + sorted(user_rows, key=_select_sort_key(columns))


def _compute_group_order(group_row: PriorityRow, columns: frozenset[ColumnKey], has_sort_keys: bool) -> float:
    """Return the value by which `group_row` is sorted. `has_sort_keys` is whether any group has a GroupSortKey."""
    has_priority_column = ColumnKey.EFFECTIVE_PRIORITY in columns
    if has_priority_column and has_sort_keys:
        return get_number(group_row.ad, "GroupSortKey")
    if ColumnKey.USAGE_HOURS in columns and not has_priority_column:
        return get_number(group_row.ad, "WeightedAccumulatedUsage") / HOUR
    if group_row.name == ROOT_GROUP:
        return _ROOT_GROUP_ORDER
    if has_priority_column:
        return get_number(group_row.ad, "Priority")
    return group_row.group_id
