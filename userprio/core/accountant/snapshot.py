"""The accountant's state as the negotiator reports it, one ad per group or submitter, with demand samples and edits."""

import math
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from userprio.core.classad_values import Ad, ClassAdValue
from userprio.core.errors import Error
from userprio.core.groups import ROOT_GROUP, GroupTree, add_ancestor_groups
from userprio.core.negotiator.config import GroupConfig, NegotiatorConfig
from userprio.core.periods import HOUR, MAX_TIMESTAMP

MAX_DEMAND_AGE_SECONDS = HOUR
MIN_REAL_PRIORITY = 0.5
"""The initial value and the lower bound of a real priority."""

_ACCUMULATED_ATTRIBUTES = ("AccumulatedUsage", "WeightedAccumulatedUsage")
COUNTER_ATTRIBUTES = ("ResourcesUsed", "WeightedResourcesUsed", *_ACCUMULATED_ATTRIBUTES)

# These defaults are not frozendicts, because `defaults | ad` has the type of its left operand and must be an `Ad`.
ZERO_USAGE_ATTRIBUTES: Ad = {
    "ResourcesUsed": 0,
    "WeightedResourcesUsed": 0.0,
    "AccumulatedUsage": 0.0,
    "WeightedAccumulatedUsage": 0.0,
    "BeginUsageTime": 0,
    "LastUsageTime": 0,
}
DEFAULT_LIMIT_ATTRIBUTES: Ad = {"Ceiling": -1, "Floor": 0}
_SUBMITTER_ONLY_ATTRIBUTES: Ad = DEFAULT_LIMIT_ATTRIBUTES | {"SubmitterLimit": 0.0, "SubmitterShare": 0.0}
_DEFAULT_SUBMITTER_AD: Ad = ZERO_USAGE_ATTRIBUTES | _SUBMITTER_ONLY_ATTRIBUTES
_DEFAULT_GROUP_AD: Ad = ZERO_USAGE_ATTRIBUTES | {"HierWeightedResourcesUsed": 0.0}

ATTRIBUTE_BY_EDIT_ACTION = frozendict(
    setprio="Priority",
    setfactor="PriorityFactor",
    setfloor="Floor",
    setceiling="Ceiling",
    setaccum="WeightedAccumulatedUsage",
    setbegin="BeginUsageTime",
    setlast="LastUsageTime",
)
INTEGER_EDIT_ACTIONS = ("setfloor", "setceiling", "setbegin", "setlast")
"""The actions whose value must be an integer."""
LEASE_NAME_BY_ACTION = frozendict(setceiling="ceiling", setfloor="floor", setfactor="priority-factor")
"""The actions that accept a duration, each with HTCondor's name for its lease."""
LEASE_ACTION_BY_CANCEL_ACTION = frozendict(
    cancelceilinglease="setceiling", cancelfloorlease="setfloor", cancelfactorlease="setfactor"
)


class SnapshotFormat(IntEnum):
    """The format in which a snapshot arrived. The values are stored.

    Of two complete snapshots with the same timestamp, the one with the higher value has more attributes.
    """

    COLLECTOR = 0
    LOG = 1
    MODULAR = 2
    NUMBERED = 3


class Claim(NamedTuple):
    """A slot that the accountant is charging to a submitter."""

    submitter: str
    slot_name: str
    start_time: int


class Snapshot(NamedTuple):
    """The accountant's ads at one point in time."""

    timestamp: int
    ads: list[Ad]
    snapshot_format: int = SnapshotFormat.NUMBERED
    negotiator_name: str = ""
    """Empty if the source does not name its negotiator."""
    is_rolled_up: bool = False
    claims: list[Claim] | None = None
    concurrency_limits: Ad | None = None
    """A dump's `ConcurrencyLimit_*` attributes. They belong to no ad, and are not stored in the database."""

    @property
    def is_complete(self) -> bool:
        """Whether the snapshot has every ad, each with its own usage rather than that of its subtree."""
        return self.snapshot_format != SnapshotFormat.COLLECTOR and not self.is_rolled_up


class DemandSample(NamedTuple):
    """The slots requested and in use at one point in time, by group or by submitter (a name with `@`).

    The lists are parallel to `names`. An unknown value is NaN.
    """

    timestamp: int
    names: list[str]
    requested: list[float]
    in_use: list[float]
    subtree_quota: list[float] | None = None
    requested_above_ceilings: list[float] | None = None
    """The part of each group's demand that exceeds its submitters' ceilings."""

    @property
    def requested_by_name(self) -> dict[str, float] | None:
        """`requested` by name, or None if any value is unknown, since each one affects every group's allocation."""
        return self._map_names_if_known(self.requested)

    @property
    def in_use_by_name(self) -> dict[str, float] | None:
        """`in_use` by name, or None if any value is unknown."""
        return self._map_names_if_known(self.in_use)

    def _map_names_if_known(self, values: list[float]) -> dict[str, float] | None:
        if any(map(math.isnan, values)):
            return None
        return dict(zip(self.names, values, strict=True))


class AccountantEdit(NamedTuple):
    """A change to the accountant's state. `action` is the name of its option, such as `setfactor`."""

    action: str
    submitter: str | None = None
    value: float | None = None


def get_ad_name(ad: Ad) -> str:
    """Return the Name attribute of `ad`."""
    return str(ad["Name"])


def is_group_ad(ad: Ad) -> bool:
    """Return whether `ad` describes an accounting group rather than a submitter."""
    return ad.get("IsAccountingGroup") is True


def get_number(ad: Mapping[str, ClassAdValue], attribute: str) -> float:
    """Return `attribute` of `ad` if it is a finite number, or else 0."""
    value = ad.get(attribute)
    if (type(value) is float and math.isfinite(value)) or type(value) is int:
        return value
    return 0


def get_timestamp(ad: Ad, attribute: str) -> int:
    """Return `attribute` of `ad` if it is a valid timestamp, or else 0."""
    timestamp = get_number(ad, attribute)
    return int(timestamp) if 0 < timestamp < MAX_TIMESTAMP else 0


def build_tree_from_ads(ads: Iterable[Ad]) -> GroupTree:
    """Return the tree of the groups in `ads`, adding any ancestor that a partial dump omits."""
    return GroupTree(add_ancestor_groups([get_ad_name(ad) for ad in ads if is_group_ad(ad)]))


def sort_ads_breadth_first(ads: list[Ad]) -> list[Ad]:
    """Return `ads` in the negotiator's order: groups breadth first, and then submitters."""
    group_ads = [ad for ad in ads if is_group_ad(ad)]
    index_by_name = {name.lower(): index for index, name in enumerate(build_tree_from_ads(group_ads).names)}
    group_ads.sort(key=lambda ad: index_by_name.get(get_ad_name(ad).lower(), 0))
    return group_ads + [ad for ad in ads if not is_group_ad(ad)]


def normalize_accountant_ads(ads: list[Ad], config: NegotiatorConfig | None) -> list[Ad]:
    """Return the stored `ads` as the negotiator would report them under `config`.

    The negotiator omits groups that are no longer configured, adds defaults for unset attributes, sets a group's
    AccountingGroup to its parent, and sets its PriorityFactor to the configured value or 0. If `config` is None, a
    factor counts as configured when it differs from the root's.
    """
    if config:
        ads = [ad for ad in ads if not is_group_ad(ad) or config.tree.find_group(get_ad_name(ad))]
    tree = build_tree_from_ads(ads)
    root_factor = next((ad.get("PriorityFactor") for ad in ads if ad["Name"] == ROOT_GROUP), None)
    normalized_ads = []
    for ad in ads:
        if is_group_ad(ad):
            normalized_ads.append(_normalize_group_ad(ad, tree, config, root_factor))
        else:
            group_name = tree.resolve_submitter_group(get_ad_name(ad)).name
            normalized_ads.append(_DEFAULT_SUBMITTER_AD | ad | {"AccountingGroup": group_name})
    return sort_ads_breadth_first(normalized_ads)


def _normalize_group_ad(
    stored_ad: Ad, tree: GroupTree, config: NegotiatorConfig | None, root_factor: ClassAdValue | None
) -> Ad:
    group_name = get_ad_name(stored_ad)
    ad = _DEFAULT_GROUP_AD | {
        attribute: value for attribute, value in stored_ad.items() if attribute not in _SUBMITTER_ONLY_ATTRIBUTES
    }
    parent = tree.find_nearest_group(group_name).parent or tree.root
    ad["AccountingGroup"] = parent.name
    if config:
        ad["PriorityFactor"] = config.groups.get(group_name, GroupConfig()).priority_factor
    elif ad.get("PriorityFactor") == root_factor:
        ad["PriorityFactor"] = 0.0
    return ad


def apply_partial_ads(base_ads: list[Ad], partial_ads: list[Ad]) -> list[Ad]:
    """Return `base_ads` updated with `partial_ads`, which come from later partial snapshots."""
    ads_by_name = {get_ad_name(ad): ad for ad in base_ads}
    updated_names = set(map(get_ad_name, partial_ads))
    for new_ad in partial_ads:
        old_ad = ads_by_name.get(get_ad_name(new_ad), {})
        group_ad = ads_by_name.get(str(new_ad.get("AccountingGroup")))
        if is_group_ad(old_ad):  # In the collector's ad of a group, these attributes have a different meaning.
            new_ad = new_ad | {key: old_ad[key] for key in ("PriorityFactor", "AccountingGroup") if key in old_ad}
        elif base_ads and group_ad and not is_group_ad(new_ad) and get_ad_name(group_ad) not in updated_names:
            ads_by_name[get_ad_name(group_ad)] = _apply_submitter_delta(group_ad, old_ad, new_ad)
        ads_by_name[get_ad_name(new_ad)] = old_ad | new_ad
    return sort_ads_breadth_first(list(ads_by_name.values()))


def _apply_submitter_delta(group_ad: Ad, old_ad: Ad, new_ad: Ad) -> Ad:
    """Return `group_ad` plus a submitter's change from `old_ad` to `new_ad`, which keeps the two consistent."""
    deltas = {key: get_number(new_ad, key) - get_number(old_ad, key) for key in COUNTER_ATTRIBUTES if key in new_ad}
    deltas |= {key: max(0, deltas[key]) for key in _ACCUMULATED_ATTRIBUTES if key in deltas}
    counters: Ad = {key: get_number(group_ad, key) + delta for key, delta in deltas.items()}
    last_usage_time = max(get_number(group_ad, "LastUsageTime"), get_number(new_ad, "LastUsageTime"))
    return group_ad | counters | {"LastUsageTime": last_usage_time}


def roll_up_snapshot(snapshot: Snapshot, default_factor: float) -> Snapshot:
    """Return `snapshot` with the usage of its subtree in each group's ad, and `default_factor` where it has none."""
    if snapshot.is_rolled_up:
        return snapshot
    group_ads = {get_ad_name(ad): ad for ad in snapshot.ads if is_group_ad(ad)}
    subtree_ads = build_tree_from_ads(group_ads.values()).roll_up(group_ads, _merge_usage_attributes)

    def roll_up_ad(ad: Ad) -> Ad:
        if not is_group_ad(ad):
            return ad
        subtree_ad = subtree_ads[get_ad_name(ad)]
        subtree_usage = {key: subtree_ad[key] for key in ZERO_USAGE_ATTRIBUTES if key in subtree_ad}
        priority_factor = get_number(ad, "PriorityFactor") or default_factor
        return ad | subtree_usage | {"Priority": 0.0, "PriorityFactor": priority_factor}

    return snapshot._replace(ads=list(map(roll_up_ad, snapshot.ads)), is_rolled_up=True)


def _merge_usage_attributes(parent_ad: Ad, child_ad: Ad) -> Ad:
    merged_ad: Ad = {key: get_number(parent_ad, key) + get_number(child_ad, key) for key in COUNTER_ATTRIBUTES}
    # As in HTCondor, a group that was never used sets the BeginUsageTime of its ancestors to 0.
    merged_ad["BeginUsageTime"] = min(get_number(parent_ad, "BeginUsageTime"), get_number(child_ad, "BeginUsageTime"))
    merged_ad["LastUsageTime"] = max(get_number(parent_ad, "LastUsageTime"), get_number(child_ad, "LastUsageTime"))
    return merged_ad


def select_negotiator_name(
    available_names: Iterable[str], requested_name: str | None, source_description: str, option_name: str = "-name"
) -> str:
    """Return the one of `available_names` that matches `requested_name`, or "" if no negotiator has a name.

    Raise `Error` if none matches, or if there are several and none is requested: the ads of two negotiators must never
    be mixed. `source_description` and `option_name` are for the error message.
    """
    names = sorted(set(available_names) - {""})
    if not names:
        return ""
    names_text = ", ".join(names)
    if requested_name is None:
        if len(names) > 1:
            raise Error(
                f"{source_description} has records of several negotiators; choose with {option_name}: {names_text}"
            )
        return names[0]
    for name in names:
        if name.lower() == requested_name.lower():
            return name
    raise Error(f"{source_description} has no records of the negotiator {requested_name}, only of {names_text}")


def build_demand_sample(snapshot: Snapshot) -> DemandSample:
    """Return the demand, usage and quota of each group in `snapshot`, with NaN for a missing attribute."""
    group_ads = sort_ads_breadth_first([ad for ad in snapshot.ads if is_group_ad(ad)])

    def get_values(attribute: str) -> list[float]:
        return [get_number(ad, attribute) if attribute in ad else math.nan for ad in group_ads]

    return DemandSample(
        snapshot.timestamp,
        names=[get_ad_name(ad) for ad in group_ads],
        requested=get_values("Requested"),
        in_use=get_values("WeightedResourcesUsed"),
        subtree_quota=get_values("SubtreeQuota"),
    )
