"""A collector's ads: the pool size and machines from slot ads, demand from submitter ads, and schedds."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from userprio.condor.addresses import split_addresses
from userprio.condor.expressions import AttributeLookup, find_attribute_references, resolve_value
from userprio.condor.formats.detection import AdSource
from userprio.core.accountant.snapshot import DemandSample
from userprio.core.classad_values import ClassAdValue, Expr, is_classad_true, to_number, unquote_number
from userprio.core.errors import Error
from userprio.core.jobs.accounts import normalize_pool_address
from userprio.core.jobs.advertisements import Advertisement
from userprio.core.negotiator.config import PREFIX_MAP_DATA_KNOB, PREFIX_MAP_FILE_KNOB, GroupPrefixMap, NegotiatorConfig
from userprio.core.negotiator.pool import MachineSet
from userprio.core.periods import MAX_TIMESTAMP
lazy from userprio.condor.ad_table import AdTable

_RESOURCE_ATTRIBUTES = ("cpus", "memory", "gpus")
_SLOT_ATTRIBUTES = (
    *("slotweight", "partitionableslot", "dynamicslot", "ghostmultiplier", "lastheardfrom", "name"),
    *("state", "draining"),
    *_RESOURCE_ATTRIBUTES,
    *(f"totalslot{resource}" for resource in _RESOURCE_ATTRIBUTES),
)
_SUBMITTER_ATTRIBUTES = (
    *("weightedidlejobs", "weightedrunningjobs", "idlejobs", "runningjobs"),
    *("scheddname", "submittertag", "skipmatchmaking", "isbundlesubmitter", "lastheardfrom", "name"),
)
_NUMERIC_ATTRIBUTES = frozenset(
    (
        *(prefix + resource for prefix in ("", "total", "totalslot") for resource in (*_RESOURCE_ATTRIBUTES, "disk")),
        *("slotweight", "ghostmultiplier", "lastheardfrom"),
        *("weightedidlejobs", "weightedrunningjobs", "idlejobs", "runningjobs", "heldjobs"),
    )
)
"""The attributes whose quoted numbers are numbers, also in a constraint or a slot weight that refers to them."""
ADVERTISEMENT_ATTRIBUTES = (
    *("mytype", "name", "lastheardfrom", "collectorhost"),
    *("scheddname", "submittertag", "isbundlesubmitter"),
)
_SLOT_CONSTRAINT_KNOB = "NEGOTIATOR_SLOT_CONSTRAINT"
_SUBMITTER_CONSTRAINT_KNOB = "NEGOTIATOR_SUBMITTER_CONSTRAINT"
_MAX_ATTRIBUTE_VALUE = 1e12


class SlotSummary(NamedTuple):
    """The pool size and the machines that a set of slot ads describes."""

    sample_time: int
    """The latest LastHeardFrom, or 0 if no ad has one."""
    pool_size: float
    machine_classes: list[MachineSet]
    unavailable_size: float
    """The part of `pool_size` that is unclaimed and accepts no jobs."""


class SubmitterDump(NamedTuple):
    """The demand that a set of submitter ads describes, and the schedds that they name."""

    sample: DemandSample
    advertisements: list[Advertisement]


class _CollectorAd(NamedTuple):
    """A slot ad or submitter ad whose attributes, named in lowercase, are evaluated on demand."""

    name: str
    lookup: AttributeLookup

    @property
    def is_partitionable(self) -> bool:
        return self.evaluate_attribute("partitionableslot") is True

    @property
    def is_unavailable(self) -> bool:
        """Whether the slot runs no job and accepts none, because it is draining or its owner uses it."""
        state = self.evaluate_attribute("state")
        return state in ("Drained", "Owner") or (state == "Unclaimed" and self.evaluate_attribute("draining") is True)

    @property
    def last_heard_time(self) -> int:
        return int(self.get_bounded_number("lastheardfrom", MAX_TIMESTAMP) or 0)

    def evaluate_attribute(self, attribute: str) -> ClassAdValue:
        return resolve_value(self.lookup(attribute), self.lookup)

    def get_bounded_number(self, attribute: str, maximum: float = _MAX_ATTRIBUTE_VALUE) -> float | None:
        return _to_bounded_number(self.evaluate_attribute(attribute), maximum)

    def matches_constraint(self, constraint: str) -> bool:
        return not constraint or is_classad_true(resolve_value(Expr(constraint), self.lookup))


class _SlotResources(NamedTuple):
    """A slot's type, and its amount of each of `_RESOURCE_ATTRIBUTES`."""

    is_partitionable: bool
    is_dynamic: bool
    current_resources: list[float]
    """For a partitionable slot, the amounts that are not allocated to dynamic slots."""
    total_resources: list[float | None]
    """The TotalSlot* attributes of a partitionable slot, which include its dynamic slots."""

    @classmethod
    def from_ad(cls, ad: _CollectorAd) -> _SlotResources:
        is_partitionable = ad.is_partitionable
        current_resources = [ad.get_bounded_number(resource) or 0.0 for resource in _RESOURCE_ATTRIBUTES]
        total_resources = [
            ad.get_bounded_number(f"totalslot{resource}") if is_partitionable else None
            for resource in _RESOURCE_ATTRIBUTES
        ]
        return cls(is_partitionable, ad.evaluate_attribute("dynamicslot") is True, current_resources, total_resources)


class _SubmitterDemand(NamedTuple):
    """The slots that one submitter ad requests and uses. `requested` is 0 if the negotiator skips the ad."""

    requested: float
    in_use: float

    @classmethod
    def from_ad(cls, ad: _CollectorAd, config: NegotiatorConfig) -> _SubmitterDemand:
        idle_count = _get_weighted_job_count(ad, "idlejobs", config)
        running_count = _get_weighted_job_count(ad, "runningjobs", config)
        is_selected = ad.matches_constraint(config.get_text(_SUBMITTER_CONSTRAINT_KNOB))
        if not is_selected or is_classad_true(ad.evaluate_attribute("skipmatchmaking")):
            return cls(0.0, running_count)
        return cls(idle_count + running_count, running_count)


def build_slot_projection(config: NegotiatorConfig) -> list[str]:
    """Return the attributes that `summarize_slot_ads` needs under `config`."""
    expressions = (
        config.get_text(_SLOT_CONSTRAINT_KNOB),
        _get_pool_size_constraint(config),
        config.get_text("SLOT_WEIGHT"),
    )
    return [*_SLOT_ATTRIBUTES, *(name for expression in expressions for name in find_attribute_references(expression))]


def build_submitter_projection(config: NegotiatorConfig) -> list[str]:
    """Return the attributes that `summarize_submitter_ads` needs under `config`."""
    return [*_SUBMITTER_ATTRIBUTES, *find_attribute_references(config.get_text(_SUBMITTER_CONSTRAINT_KNOB))]


def summarize_slot_ads(source: AdSource, config: NegotiatorConfig) -> SlotSummary:
    """Return the pool size that a negotiator with `config` computes from `source`, and the machines it can use."""
    slot_constraint, pool_size_constraint = config.get_text(_SLOT_CONSTRAINT_KNOB), _get_pool_size_constraint(config)
    sample_time, weight_by_slot, resources_by_slot = 0, {}, {}
    unavailable_weight_by_slot = {}
    for ad in _iter_collector_ads(source, _SLOT_ATTRIBUTES):
        sample_time = max(sample_time, ad.last_heard_time)
        if ad.matches_constraint(slot_constraint):
            resources_by_slot[ad.name] = _SlotResources.from_ad(ad)
            if ad.matches_constraint(pool_size_constraint):
                multiplier = ad.get_bounded_number("ghostmultiplier") or 1
                weight_by_slot[ad.name] = _compute_slot_weight(ad, config) * multiplier
                unavailable_weight_by_slot[ad.name] = weight_by_slot[ad.name] if ad.is_unavailable else 0.0
    machine_classes = _group_machines_by_size(resources_by_slot)
    return SlotSummary(
        sample_time, sum(weight_by_slot.values()), machine_classes, sum(unavailable_weight_by_slot.values())
    )


def summarize_submitter_ads(source: AdSource, config: NegotiatorConfig) -> DemandSample:
    """Return the requested and in-use slots of each submitter in `source`, summed over its schedds.

    Requests count under the name that the GROUP_PREFIX map in `config` gives, whereas the accountant charges usage to
    the unmapped name. The sample's time is 0 if no ad has a LastHeardFrom.
    """
    return _summarize_demand(_iter_collector_ads(source, _SUBMITTER_ATTRIBUTES), config, source.name)


def summarize_submitter_dump(source: AdSource, config: NegotiatorConfig, default_time: int) -> SubmitterDump:
    """Return the demand and the advertisements in `source`, at `default_time` if no ad has a LastHeardFrom."""
    ads = list(_iter_collector_ads(source, (*_SUBMITTER_ATTRIBUTES, "mytype")))
    sample = _summarize_demand(ads, config, source.name)
    sample = sample._replace(timestamp=sample.timestamp or default_time)
    return SubmitterDump(sample, _extract_advertisements(ads, default_time))


def _summarize_demand(ads: Iterable[_CollectorAd], config: NegotiatorConfig, source_name: str) -> DemandSample:
    if config.prefix_map is None:
        raise Error(
            f"assigning demand to groups requires {config.get_text(PREFIX_MAP_FILE_KNOB)}, which is not available; "
            f"use --config with that map's lines as {PREFIX_MAP_DATA_KNOB}, instead of {PREFIX_MAP_FILE_KNOB}",
            source_name,
        )
    sample_time, demand_by_ad_key = 0, {}
    for ad in ads:
        sample_time = max(sample_time, ad.last_heard_time)
        # The negotiator removes the ads of slot bundles before it allocates group quotas.
        if "@" in ad.name and not is_classad_true(ad.evaluate_attribute("isbundlesubmitter")):
            ad_key = ad.name, ad.evaluate_attribute("scheddname"), ad.evaluate_attribute("submittertag")
            demand_by_ad_key[ad_key] = _SubmitterDemand.from_ad(ad, config)
    prefix_map = GroupPrefixMap(config.prefix_map)
    requested_by_name, in_use_by_name = defaultdict[str, float](float), defaultdict[str, float](float)
    for (name, _, _), demand in demand_by_ad_key.items():
        requested_by_name[prefix_map.add_prefix(name)] += demand.requested
        in_use_by_name[name] += demand.in_use
    submitter_names = sorted({*requested_by_name, *in_use_by_name})
    return DemandSample(
        sample_time,
        submitter_names,
        [requested_by_name[name] for name in submitter_names],
        [in_use_by_name[name] for name in submitter_names],
    )


def parse_advertisements(source: AdSource, default_time: int) -> list[Advertisement]:
    """Return the schedd ads and submitter ads in `source`. An ad without LastHeardFrom gets `default_time`."""
    return _extract_advertisements(_iter_collector_ads(source, ADVERTISEMENT_ATTRIBUTES), default_time)


def _extract_advertisements(ads: Iterable[_CollectorAd], default_time: int) -> list[Advertisement]:
    advertisements = []
    for ad in ads:
        ad_type, advertised_time = str(ad.evaluate_attribute("mytype")).lower(), ad.last_heard_time or default_time
        schedd_name, tag = ad.evaluate_attribute("scheddname"), ad.evaluate_attribute("submittertag")
        if ad_type == "scheduler":
            collector_host = ad.evaluate_attribute("collectorhost")
            addresses = split_addresses(collector_host) if isinstance(collector_host, str) else []
            collector_hosts = " ".join(sorted(set(map(normalize_pool_address, addresses))))
            advertisements.append(Advertisement(ad.name, "", advertised_time, collector_hosts))
        elif isinstance(schedd_name, str) and schedd_name and "@" in ad.name:
            # SubmitterTag is empty in the schedd's own pool. In a pool that it flocks to, it names the collector.
            is_flocked_in = bool(tag) if isinstance(tag, str) else None
            submitter = "" if is_classad_true(ad.evaluate_attribute("isbundlesubmitter")) else ad.name
            advertisements.append(Advertisement(schedd_name, submitter, advertised_time, "", is_flocked_in))
    return advertisements


def _to_bounded_number(value: ClassAdValue, maximum: float = _MAX_ATTRIBUTE_VALUE) -> float | None:
    """Return `value` if it is a number from 0 to `maximum`, and otherwise None."""
    number = to_number(value)
    return number if number is not None and 0 <= number <= maximum else None


def _get_pool_size_constraint(config: NegotiatorConfig) -> str:
    """Return the constraint on the slots that count toward the pool size, from its current or its older knob."""
    return config.get_text("NEGOTIATOR_SLOT_POOLSIZE_CONSTRAINT") or config.get_text("GROUP_DYNAMIC_MACH_CONSTRAINT")


def _compute_slot_weight(ad: _CollectorAd, config: NegotiatorConfig) -> float:
    """Return the weight of the slot `ad` under `config`. A missing or invalid weight is 1."""
    if not config.uses_slot_weights:
        slot_weight = ad.get_bounded_number("cpus") if ad.is_partitionable else None
    elif config.forces_slot_weight or to_number(ad.evaluate_attribute("slotweight")) is None:
        slot_weight = _to_bounded_number(resolve_value(Expr(config.get_text("SLOT_WEIGHT") or "Cpus"), ad.lookup))
    else:
        slot_weight = ad.get_bounded_number("slotweight")
    return 1.0 if slot_weight is None else slot_weight


def _group_machines_by_size(resources_by_slot: dict[str, _SlotResources]) -> list[MachineSet]:
    """Count the static and partitionable slots of each size. A dynamic slot counts as part of its parent."""
    child_resources_by_parent = defaultdict(list)
    for slot_name, slot in resources_by_slot.items():
        if slot.is_dynamic:
            parent_name = re.sub(r"_\d+@", "@", slot_name, count=1)
            child_resources_by_parent[parent_name].append(slot.current_resources)
    count_by_size: Counter[tuple[float, float, float, bool]] = Counter()
    for slot_name, slot in resources_by_slot.items():
        computed_totals = map(sum, zip(slot.current_resources, *child_resources_by_parent[slot_name], strict=True))
        core_count, memory_mb, gpu_count = (
            float(reported_total or computed_total)
            for reported_total, computed_total in zip(slot.total_resources, computed_totals, strict=True)
        )
        if core_count and not slot.is_dynamic:
            count_by_size[core_count, memory_mb, gpu_count, slot.is_partitionable] += 1
    return sorted(MachineSet(machine_count, *machine_size) for machine_size, machine_count in count_by_size.items())


def _get_weighted_job_count(ad: _CollectorAd, attribute: str, config: NegotiatorConfig) -> float:
    """Return the job count `attribute` of `ad`, or its Weighted variant if `config` uses that and `ad` has it."""
    if config.uses_weighted_demand:
        weighted_count = ad.get_bounded_number(f"weighted{attribute}")
        if weighted_count is not None:
            return weighted_count
    return ad.get_bounded_number(attribute) or 0.0


def _find_unquoted_value(lookup: AttributeLookup, attribute: str) -> ClassAdValue | None:
    value = lookup(attribute)
    return unquote_number(value) if type(value) is str and attribute in _NUMERIC_ATTRIBUTES else value


def _iter_collector_ads(source: AdSource, projection: tuple[str, ...]) -> Iterator[_CollectorAd]:
    """Yield the ads in `source`. An invalid ad raises `Error`, because a total of the other ads would be wrong."""
    for raw_table in source.iter_raw_tables(projection):
        errors = [*raw_table.parse_errors.values(), *(error for error, _ in raw_table.truncated_records)]
        if errors:
            raise Error(f"an ad is invalid: {errors[0].cause}; create the dump again", source.name)
        ads = AdTable(raw_table)
        for ad_index in range(ads.ad_count):
            name, lookup = ads.evaluate_attribute(ad_index, "name"), ads.build_lookup(ad_index)
            if isinstance(name, str):
                yield _CollectorAd(name, functools.partial(_find_unquoted_value, lookup))
            elif any(lookup(attribute) is not None for attribute in projection):
                raise Error("an ad has no Name, so the dump is truncated; create it again", source.name)
