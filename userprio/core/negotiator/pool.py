"""The pool as the negotiator sees it: its machines, its size, and its submitters with their fair shares."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple
lazy import statistics

from userprio.core.accountant.snapshot import DemandSample, get_ad_name, get_number, is_group_ad
from userprio.core.classad_values import Ad, to_number
from userprio.core.groups import GroupTree
from userprio.core.periods import HOUR
from userprio.core.timeline import Timeline

_BISECTION_ITERATIONS = 60

type PoolSizeSample = tuple[int, bool, float]
"""A timestamp, whether the user stated the size explicitly, and the pool size."""


class MachineSet(NamedTuple):
    """A number of identical slots. The size of a partitionable slot includes its dynamic slots."""

    machine_count: int
    cpu_count: float
    memory_mb: float
    """0 if unknown."""
    gpu_count: float
    is_partitionable: bool


class PoolSizeHistory:
    """The pool size by hour: the hour's last explicit size, else the median of its samples, else the previous size."""

    def __init__(self, samples: Iterable[PoolSizeSample]) -> None:
        """Aggregate `samples`, which must be sorted by time."""
        self._sizes = Timeline(
            (hour_index * HOUR, _compute_hourly_size(list(hour_samples)))
            for hour_index, hour_samples in itertools.groupby(samples, lambda sample: sample[0] // HOUR)
        )

    def get_size_at(self, timestamp: int) -> float | None:
        """Return the size in the hour of `timestamp`, or None without samples. The first size also applies earlier."""
        return self._sizes.find_value(timestamp)


class Submitter(NamedTuple):
    """A submitter's state at one time. Quantities are in slots, and None means unknown unless noted."""

    name: str
    effective_priority: float | None = None
    """Lower is better."""
    priority_factor: float | None = None
    floor: float = 0.0
    ceiling: float | None = None
    """None if there is no ceiling."""
    in_use: float = 0.0
    requested: float | None = None
    """Includes `in_use`."""
    has_accountant_ad: bool = False
    """If false, `floor` and `ceiling` are unknown."""

    @property
    def real_priority(self) -> float | None:
        """The effective priority divided by the priority factor."""
        if self.effective_priority and self.priority_factor:
            return self.effective_priority / self.priority_factor
        return None

    @property
    def idle_slots(self) -> float:
        """`requested` minus `in_use`. An unknown request counts as 0."""
        return (self.requested or 0.0) - self.in_use

    @property
    def is_active(self) -> bool:
        """Whether the submitter has running or idle jobs."""
        return bool(self.in_use or self.requested)

    @property
    def max_in_use(self) -> float:
        """The maximum slots in use under the ceiling. A ceiling does not revoke slots that are already in use."""
        return math.inf if self.ceiling is None else max(self.ceiling, self.in_use)

    @property
    def is_at_ceiling(self) -> bool:
        """Whether the ceiling allows no additional slot."""
        return self.max_in_use - self.in_use < 1

    @property
    def requested_within_ceiling(self) -> float:
        """The known demand up to the ceiling, and at least `in_use`."""
        return min(max(self.requested or 0.0, self.in_use), self.max_in_use)

    @property
    def requested_above_ceiling(self) -> float:
        """The known demand that exceeds the ceiling."""
        return max(0.0, (self.requested or 0.0) - self.max_in_use)

    def has_better_priority_than(self, peer: Submitter) -> bool:
        """Return whether both effective priorities are known, and this one is lower than that of `peer`."""
        return (
            self.effective_priority is not None
            and peer.effective_priority is not None
            and self.effective_priority < peer.effective_priority
        )

    def compute_decay_seconds(self, target_priority: float, half_life_seconds: float) -> float | None:
        """Return the seconds without usage in which the real priority decays to `target_priority`, if it is known."""
        current_priority = self.real_priority
        if current_priority is None:
            return None
        return max(0.0, half_life_seconds * math.log2(current_priority / target_priority))


def _compute_hourly_size(samples: list[PoolSizeSample]) -> float:
    if explicit_sizes := [size for _, is_explicit, size in samples if is_explicit]:
        return explicit_sizes[-1]
    return statistics.median(size for _, _, size in samples)


def extract_ceilings(ads: Iterable[Ad]) -> dict[str, float]:
    """Return the ceiling of each submitter in the accountant's `ads` that has one."""
    ceilings = {}
    for ad in ads:
        ceiling = _get_ceiling(ad)
        if ceiling is not None and not is_group_ad(ad):
            ceilings[get_ad_name(ad)] = ceiling
    return ceilings


def _get_ceiling(ad: Ad) -> float | None:
    """Return the ceiling in `ad`, or None if it has none, for which the accountant writes -1."""
    ceiling = to_number(ad.get("Ceiling"))
    if ceiling is not None and 0 <= ceiling < math.inf:
        return ceiling
    return None


def extract_submitters(ads: Iterable[Ad], uses_slot_weights: bool = True) -> list[Submitter]:
    """Return the submitters in the accountant's `ads`. These ads have no demand, so `requested` is None."""
    in_use_attribute = "WeightedResourcesUsed" if uses_slot_weights else "ResourcesUsed"
    return [
        Submitter(
            get_ad_name(ad),
            effective_priority=get_number(ad, "Priority") or None,
            priority_factor=get_number(ad, "PriorityFactor") or None,
            floor=max(0, get_number(ad, "Floor")),
            ceiling=_get_ceiling(ad),
            in_use=get_number(ad, in_use_attribute),
            has_accountant_ad=True,
        )
        for ad in ads
        if not is_group_ad(ad)
    ]


def apply_submitter_demand(
    submitters: Iterable[Submitter],
    tree: GroupTree,
    demand: Mapping[str, float] | None,
    in_use: Mapping[str, float] | None,
) -> list[Submitter]:
    """Return `submitters` updated from `demand` and `in_use`, and any other submitter that those name.

    Both are slots by submitter or group name. A group total does not update the submitters of that group.
    """
    submitters_by_name = {submitter.name: submitter for submitter in submitters}
    for name in (*(demand or ()), *(in_use or ())):
        if "@" in name and name not in submitters_by_name:
            submitters_by_name[name] = Submitter(name)
    for name, requested_slots in _map_slots_by_submitter(tree, submitters_by_name, demand).items():
        submitters_by_name[name] = submitters_by_name[name]._replace(requested=requested_slots)
    for name, slots_in_use in _map_slots_by_submitter(tree, submitters_by_name, in_use).items():
        submitters_by_name[name] = submitters_by_name[name]._replace(in_use=slots_in_use)
    return list(submitters_by_name.values())


def _map_slots_by_submitter(
    tree: GroupTree, submitter_names: Iterable[str], slots_by_name: Mapping[str, float] | None
) -> dict[str, float]:
    """Return each submitter's value in `slots_by_name`. A missing one is 0, or omitted if its group has a total."""
    if slots_by_name is None:
        return {}
    groups_with_totals = {
        tree.resolve_charged_group(name) for name, slots in slots_by_name.items() if slots and "@" not in name
    }
    return {
        name: slots_by_name.get(name, 0.0)
        for name in submitter_names
        if name in slots_by_name or tree.resolve_submitter_group(name) not in groups_with_totals
    }


def group_submitters(tree: GroupTree, submitters: Iterable[Submitter]) -> dict[str, list[Submitter]]:
    """Return `submitters` by the name of their group in `tree`. Groups without any are omitted."""
    submitters_by_group = defaultdict(list)
    for submitter in submitters:
        submitters_by_group[tree.resolve_submitter_group(submitter.name).name].append(submitter)
    return dict(submitters_by_group)


def compute_demand_above_ceilings(submitters: list[Submitter], group_requested: float) -> float:
    """Return the part of `group_requested` that is certain to exceed the ceilings of the group's `submitters`."""
    if all(submitter.requested is not None for submitter in submitters):
        return sum(submitter.requested_above_ceiling for submitter in submitters)
    return max(0.0, group_requested - sum(submitter.max_in_use for submitter in submitters))


def add_demand_above_ceilings(sample: DemandSample, tree: GroupTree, submitters: Iterable[Submitter]) -> DemandSample:
    """Return the per-group `sample` with `requested_above_ceilings` computed from `submitters`."""
    submitters_by_group = group_submitters(tree, submitters)
    return sample._replace(
        requested_above_ceilings=[
            compute_demand_above_ceilings(submitters_by_group.get(group_name, []), group_requested)
            for group_name, group_requested in zip(sample.names, sample.requested, strict=True)
        ]
    )


def compute_submitter_shares(submitters: list[Submitter], limit: float) -> dict[str, float]:
    """Divide `limit` among `submitters` in inverse proportion to effective priority, and return the slots by name.

    Each share is raised to the submitter's floor, and then limited to its demand within its ceiling. An unknown
    priority counts as the worst known one.
    """
    if sum(submitter.requested_within_ceiling for submitter in submitters) <= limit:
        return {submitter.name: submitter.requested_within_ceiling for submitter in submitters}
    worst_priority = max(submitter.effective_priority or 1.0 for submitter in submitters)

    def compute_shares(scale: float) -> dict[str, float]:
        return {
            submitter.name: min(
                submitter.requested_within_ceiling,
                max(submitter.floor, scale / (submitter.effective_priority or worst_priority)),
            )
            for submitter in submitters
        }

    # The total of the shares is monotonic in the scale, so bisection finds the scale at which it reaches `limit`.
    min_scale, max_scale = 0.0, limit * worst_priority
    for _ in range(_BISECTION_ITERATIONS + math.ceil(math.log2(max(worst_priority, 1.0)))):
        midpoint = (min_scale + max_scale) / 2
        if sum(compute_shares(midpoint).values()) < limit:
            min_scale = midpoint
        else:
            max_scale = midpoint
    return compute_shares(max_scale)
