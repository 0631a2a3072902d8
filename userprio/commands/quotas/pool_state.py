"""The inputs of an allocation: read from the database or a live pool, and overridden by command-line options."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from userprio.condor.expressions import evaluate_expression
from userprio.core.accountant.snapshot import (
    MAX_DEMAND_AGE_SECONDS,
    DemandSample,
    Snapshot,
    get_ad_name,
    get_number,
    is_group_ad,
)
from userprio.core.arguments import DatabaseArgument, PoolSizeOverride, normalize_names, parse_number
from userprio.core.errors import CallError, Error
from userprio.core.groups import ROOT_GROUP, GroupTree
from userprio.core.negotiator.config import (
    ACCEPT_SURPLUS_PREFIX,
    AUTOREGROUP_PREFIX,
    DYNAMIC_QUOTA_PREFIX,
    OVERSUBSCRIPTION_KNOB,
    STATIC_QUOTA_PREFIX,
    NegotiatorConfig,
)
from userprio.core.negotiator.overrides import ConfigOverride
from userprio.core.negotiator.pool import Submitter, extract_submitters
from userprio.core.periods import MAX_TIMESTAMP, TimeZone, format_time
from userprio.core.text import format_list
from userprio.core.time_parsing import TimeArgument, parse_calendar_time
lazy from userprio.condor.collector_ads import summarize_submitter_ads
lazy from userprio.condor.formats.detection import ContentType, detect_ad_source
lazy from userprio.condor.formats.input_files import STDIN_PATH, format_input_name, open_input_file
lazy from userprio.condor.formats.mixed_ads import split_by_content_type
lazy from userprio.condor.pool.client import LOCAL_POOL, PoolClient
lazy from userprio.query.assumptions import build_assumption_notes
lazy from userprio.query.config_history import load_config_interval_at
lazy from userprio.query.context import load_pool_size_at, load_site_coverage
lazy from userprio.query.derived_state import derive_snapshot, load_resources_in_use
lazy from userprio.store.database import open_reader
lazy from userprio.store.negotiators import (
    NegotiatorScope,
    load_effective_demand_sample,
    load_latest_demand_sample,
    load_unavailable_size,
    resolve_negotiator,
)
lazy from userprio.store.registry import IdLookup
lazy from userprio.store.samples import load_submitter_sample
lazy from userprio.store.site import load_stored_site
lazy from userprio.store.snapshots import load_snapshot

type SlotAssignments = Mapping[str, float] | Iterable[str]
"""Slot counts as a mapping or as `NAME=N` strings. A name with `@` is a submitter, and any other a group."""


class PoolStateNote(NamedTuple):
    """A report note about the origin of a `PoolState`."""

    text: str
    is_demand_note: bool
    """Whether the note is about the demand, and so is dropped if `--demand` overrides that."""


class PoolState(NamedTuple):
    """A pool at one time. `demand` and `in_use` are slots by group or submitter name. None is unknown."""

    source_label: str
    config: NegotiatorConfig | None = None
    pool_size: float | None = None
    demand: Mapping[str, float] | None = None
    in_use: Mapping[str, float] | None = None
    notes: tuple[PoolStateNote, ...] = ()
    timestamp: int | None = None
    """The time of a stored state; None for the present."""
    sample_time: int | None = None
    """The time at which `demand` was sampled."""
    is_observed: bool = False
    """Whether all values were read from a pool, and none is overridden."""
    submitters: Sequence[Submitter] = ()
    """Read only for `--explain`."""
    unavailable_size: float = 0.0
    """The part of `pool_size` that is unclaimed and accepts no jobs."""
    zone: TimeZone = None
    """The time zone of the report."""

    def with_note(self, text: str, is_demand_note: bool = False) -> PoolState:
        """Return a copy with the note `text` appended."""
        return self._replace(notes=(*self.notes, PoolStateNote(text, is_demand_note)))

    def drop_demand_notes(self) -> PoolState:
        """Return a copy without the notes about demand."""
        return self._replace(notes=tuple(note for note in self.notes if not note.is_demand_note))

    def with_sample(self, sample: DemandSample) -> PoolState:
        """Return a copy with the demand and the slots in use of `sample`."""
        return self._replace(
            demand=sample.requested_by_name,
            in_use=sample.in_use_by_name,
            sample_time=sample.timestamp or None,
            is_observed=True,
        )


def fetch_pool_state(
    host: str | None, negotiator_name: str | None, override: ConfigOverride, explained_name: str | None = None
) -> PoolState:
    """Return the current state of the pool at `host`, with its submitters if there is an `explained_name`."""
    client = PoolClient(host or LOCAL_POOL, negotiator_name)
    config, submitters = override.overridden_file_config, []
    if config is None or explained_name:
        negotiator_state = client.fetch_negotiator_state(int(time.time()))
        config = override.apply(negotiator_state.config)
        if explained_name:
            submitters = extract_submitters(negotiator_state.snapshot.ads, config.uses_slot_weights)
    slot_summary = client.fetch_slot_summary(config)
    state = PoolState(
        f"{client}, now",
        config,
        slot_summary.pool_size or None,
        submitters=submitters,
        unavailable_size=slot_summary.unavailable_size,
    )
    return state.with_sample(client.fetch_demand(config))


def load_pool_state(
    db: DatabaseArgument,
    negotiator_name: str | None,
    at: TimeArgument | None,
    tz: str | None,
    override: ConfigOverride,
    explained_name: str | None = None,
) -> PoolState:
    """Return the stored state at the time `at`, with its submitters if there is an `explained_name`.

    If `at` is None, use the time of the latest job or demand sample. `tz` defaults to the site's zone.
    """
    with open_reader(db) as connection:
        calendar = load_stored_site(connection).build_calendar(tz)
        requested_time = None if at is None else parse_calendar_time(at, time.time(), calendar)
        max_time = MAX_TIMESTAMP if requested_time is None else requested_time
        negotiator = resolve_negotiator(connection, negotiator_name)
        state = _load_stored_state(negotiator, requested_time, max_time, override, calendar.zone)
        if explained_name:
            state = _add_stored_submitters(state, negotiator, max_time, explained_name)
    return state


def _load_stored_state(
    negotiator: NegotiatorScope, requested_time: int | None, max_time: int, override: ConfigOverride, zone: TimeZone
) -> PoolState:
    """Return the stored configuration, pool size and demand. Without a demand sample, take `in_use` from jobs."""
    latest_job_time = load_site_coverage(negotiator.connection).latest_data_time
    latest_data_time, missing_demand_hint = latest_job_time, "`ingest --pool` records it"
    if latest_sample := load_latest_demand_sample(negotiator, max_time):
        latest_data_time = max(latest_job_time, latest_sample.timestamp)
        missing_demand_hint = f"the last sample is of {format_time(latest_sample.timestamp, zone)}"
    timestamp = latest_data_time if requested_time is None else requested_time
    config_interval = load_config_interval_at(negotiator, requested_time, override, should_infer_tree=False)
    state = PoolState(
        "the database", config_interval.explicit_config, load_pool_size_at(negotiator, requested_time), zone=zone
    )
    if timestamp:
        state = state._replace(source_label=f"the database, {format_time(timestamp, zone)}", timestamp=timestamp)
        state = state._replace(unavailable_size=load_unavailable_size(negotiator, timestamp))
    if requested_time is not None:
        for note in build_assumption_notes(negotiator, requested_time, zone, override):
            state = state.with_note(note)
    if config_interval.reported_quotas:
        first_snapshot_time = config_interval.reported_quotas.start_times[0]
        if stored_snapshot := load_snapshot(negotiator, max(timestamp, first_snapshot_time)):
            note = "No configuration is stored, so the settings are inferred from a snapshot; give one with --config."
            state = state._replace(config=_infer_config(stored_snapshot.snapshot)).with_note(note)
    if effective_sample := load_effective_demand_sample(negotiator, timestamp):
        return state.with_sample(effective_sample)
    if latest_job_time:
        state = state._replace(in_use=_load_in_use_from_jobs(negotiator, timestamp, config_interval.config))
    return state.with_note(f"Demand is not known for that moment: {missing_demand_hint}.", is_demand_note=True)


def _load_in_use_from_jobs(negotiator: NegotiatorScope, timestamp: int, config: NegotiatorConfig) -> dict[str, float]:
    """Return the slot weight of each submitter's jobs that run at `timestamp`."""
    id_lookup, in_use_by_submitter = IdLookup(negotiator.connection), defaultdict[str, float](float)
    for account_id, resources in load_resources_in_use(id_lookup, timestamp).items():
        submitter_name = id_lookup.get_account(account_id).submitter
        in_use_by_submitter[submitter_name] += resources.apply_weight_policy(config).slot_weight
    return in_use_by_submitter


def _infer_config(snapshot: Snapshot) -> NegotiatorConfig:
    """Return a configuration that gives the quotas in `snapshot`, which does not say which quotas are dynamic."""
    group_ads = [ad for ad in snapshot.ads if is_group_ad(ad) and get_ad_name(ad) != ROOT_GROUP]
    knobs = {"GROUP_NAMES": " ".join(map(get_ad_name, group_ads))}
    for group_ad in group_ads:
        group_name = get_ad_name(group_ad)
        config_quota, subtree_quota = get_number(group_ad, "ConfigQuota"), get_number(group_ad, "SubtreeQuota")
        is_static = config_quota > 1 or math.isclose(config_quota, subtree_quota)
        quota_prefix = STATIC_QUOTA_PREFIX if is_static else DYNAMIC_QUOTA_PREFIX
        knobs[quota_prefix + group_name] = repr(config_quota)
        knobs[ACCEPT_SURPLUS_PREFIX + group_name] = str(group_ad.get("SurplusPolicy") == "byquota")
        knobs[AUTOREGROUP_PREFIX + group_name] = str(group_ad.get("SurplusPolicy") == "regroup")
        # Both happen only if quotas cannot be oversubscribed.
        is_reduced_by_children = get_number(group_ad, "EffectiveQuota") < subtree_quota
        is_scaled_down = is_static and 0 < subtree_quota < config_quota
        if is_reduced_by_children or is_scaled_down:
            knobs[OVERSUBSCRIPTION_KNOB] = "false"
    return NegotiatorConfig(knobs, evaluate_expression)


def _add_stored_submitters(
    state: PoolState, negotiator: NegotiatorScope, max_time: int, explained_name: str
) -> PoolState:
    """Return `state` with the submitters of the latest snapshot, updated from the sample of active submitters.

    Without a snapshot, derive the submitters from jobs, unless `explained_name` is a group.
    """
    config, timestamp = state.config, state.timestamp
    if config is None:
        return state
    if stored_snapshot := load_snapshot(negotiator, max_time):
        state = state._replace(submitters=extract_submitters(stored_snapshot.snapshot.ads, config.uses_slot_weights))
        if timestamp and timestamp - stored_snapshot.time > MAX_DEMAND_AGE_SECONDS:
            note = f"Priorities, floors and ceilings are those of {format_time(stored_snapshot.time, state.zone)}."
            state = state.with_note(note)
    elif timestamp and not config.tree.find_group(explained_name):
        state = _derive_submitters_from_jobs(state, negotiator, timestamp)
    if timestamp and (submitter_sample := load_submitter_sample(negotiator, timestamp)):
        return _apply_submitter_sample(state, *submitter_sample)
    return state


def _derive_submitters_from_jobs(state: PoolState, negotiator: NegotiatorScope, timestamp: int) -> PoolState:
    """Return `state` with submitters whose priorities at `timestamp` are computed from the stored jobs."""
    ads = derive_snapshot(negotiator, timestamp, timestamp, ConfigOverride.from_config(state.config)).ads
    submitters = [
        Submitter(submitter.name, submitter.effective_priority, submitter.priority_factor, in_use=submitter.in_use)
        for submitter in extract_submitters(ads)
    ]
    note = "No snapshot is stored, so priorities are replayed from jobs, and floors and ceilings are not known."
    return state._replace(submitters=submitters).with_note(note)


def _apply_submitter_sample(state: PoolState, sample_time: int, active_submitters: list[Submitter]) -> PoolState:
    """Return `state` with the demand of `active_submitters`, which replace the submitters of the same names."""
    if sample_time != state.sample_time:
        note = f"Demand is that of {format_time(sample_time, state.zone)}, the last that is kept by submitter."
        state = state.with_note(note, is_demand_note=True)
    sample = DemandSample(
        sample_time,
        [submitter.name for submitter in active_submitters],
        [submitter.requested or 0.0 for submitter in active_submitters],
        [submitter.in_use for submitter in active_submitters],
    )
    submitter_by_name = {submitter.name: submitter for submitter in (*state.submitters, *active_submitters)}
    return state._replace(submitters=list(submitter_by_name.values())).with_sample(sample)


def apply_pool_size_override(state: PoolState, size_override: PoolSizeOverride) -> PoolState:
    """Return `state` with the pool size of `size_override`. It stays observed unless that contradicts its size."""
    pool_size = size_override.apply(state.pool_size)
    is_actual_size = state.pool_size in (None, pool_size)
    if is_actual_size:
        return state._replace(pool_size=pool_size)
    return state._replace(pool_size=pool_size, is_observed=False, unavailable_size=0.0)


def apply_demand_overrides(
    state: PoolState, tree: GroupTree, demand: SlotAssignments, in_use: SlotAssignments
) -> PoolState:
    """Return `state` with the values of `--demand` and `--in-use`.

    A submitter dump in `demand` replaces all demand and all slots in use. An assignment replaces those of its group.
    """
    if not isinstance(demand, Mapping):
        arguments = normalize_names(demand)
        dump_paths = [argument for argument in arguments if _is_dump_path(argument)]
        demand = [argument for argument in arguments if argument not in dump_paths]
        if len(dump_paths) > 1:
            raise CallError(
                f"--demand: got several files ({format_list(dump_paths)}); "
                "expected one dump, or NAME=N, as in --demand physics=100"
            )
        if dump_paths:
            state = _apply_submitter_dump(state, dump_paths[0])
    if demand:
        state = state.drop_demand_notes()._replace(sample_time=None)
    return state._replace(
        is_observed=state.is_observed and not (demand or in_use),
        demand=_merge_slot_counts(tree, state.demand, _parse_slot_assignments("--demand", demand, tree)),
        in_use=_merge_slot_counts(tree, state.in_use, _parse_slot_assignments("--in-use", in_use, tree)),
    )


def _is_dump_path(argument: str) -> bool:
    return argument == "-" or os.path.exists(argument) or "=" not in argument


def _apply_submitter_dump(state: PoolState, path: str) -> PoolState:
    """Return `state` with the demand and slots in use of the `condor_status -submitters -l` output at `path`."""
    if path != STDIN_PATH and not os.path.exists(path):
        raise CallError(f"--demand: no such file {path!r}; expected a file or NAME=N, as in --demand physics=100")
    source_name = format_input_name(path)
    with open_input_file(path) as stream, split_by_content_type(detect_ad_source(stream, source_name)) as sources:
        ad_source = sources.get(ContentType.SUBMITTERS) or sources.get(ContentType.EMPTY)
        if ad_source is None or state.config is None:
            raise Error(
                f"{path}: the file contains {next(iter(sources)).value}; "
                "expected the output of condor_status -submitters -l"
            )
        return state.drop_demand_notes().with_sample(summarize_submitter_ads(ad_source, state.config))


def _parse_slot_assignments(option_name: str, assignments: SlotAssignments, tree: GroupTree) -> dict[str, float]:
    """Return the slot counts of `assignments` by submitter or group name. Those of a repeated name are summed."""
    slots_by_name: dict[str, float] = {}
    for raw_name, value in _split_assignments(assignments):
        if not raw_name:
            raise CallError(
                f"{option_name}: the value {value!r} has no name; expected NAME=N, as in {option_name} physics=100"
            )
        name = raw_name.strip()
        if "@" not in name:
            name = tree.resolve_group(name, option_name=option_name).name
        slots_by_name[name] = slots_by_name.get(name, 0.0) + parse_number(f"{option_name} {name}", value)
    return slots_by_name


def _split_assignments(assignments: SlotAssignments) -> Iterable[tuple[str, float | str]]:
    """Return `assignments` as pairs of a name and an unparsed value."""
    if isinstance(assignments, Mapping):
        return assignments.items()
    partitions = (assignment.rpartition("=") for assignment in normalize_names(assignments))
    return [(name, value) for name, _, value in partitions]


def _merge_slot_counts(
    tree: GroupTree, base_slots: Mapping[str, float] | None, override_slots: dict[str, float]
) -> Mapping[str, float] | None:
    """Return `override_slots`, and the entries of `base_slots` that are charged to none of the same groups."""
    if not override_slots:
        return base_slots
    overridden_groups = {tree.resolve_charged_group(name) for name in override_slots}
    remaining_slots = {
        name: slot_count
        for name, slot_count in (base_slots or {}).items()
        if tree.resolve_charged_group(name) not in overridden_groups
    }
    return remaining_slots | override_slots
