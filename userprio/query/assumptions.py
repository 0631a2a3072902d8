"""The notes that name a configuration or a pool size that is applied to a time before it was stored."""

import math

from userprio.core.group_mapping import infer_tree_from_accounts
from userprio.core.groups import ROOT_GROUP
from userprio.core.negotiator.allocation import assign_quotas
from userprio.core.negotiator.overrides import NO_OVERRIDE, ConfigOverride
from userprio.core.periods import DAY, HOUR, Period, TimeZone, to_local_datetime
from userprio.core.report import DetailNote
from userprio.core.timeline import Timeline
from userprio.query.config_history import load_config_history, load_config_interval_at
from userprio.query.context import ReportContext
from userprio.store.negotiators import (
    NegotiatorScope,
    load_first_snapshot_time,
    load_group_tree_changes,
    load_pool_size_samples,
    load_stored_configs,
)

_MAX_SNAPSHOT_DELAY_SECONDS = DAY
_QUOTA_TOLERANCE = 1e-4
"""The relative error of a quota in a snapshot, which has six significant digits."""


def build_assumption_notes(
    negotiator: NegotiatorScope,
    start_time: int,
    zone: TimeZone,
    override: ConfigOverride = NO_OVERRIDE,
    *,
    uses_pool_size: bool = True,
) -> list[str]:
    """Return a note if the first configuration or pool size is later than `start_time`, and is not overridden.

    It is a `DetailNote` if it names only the configuration, and snapshots of that time report the same quotas.
    """
    time_by_subject = {}
    if not override.overridden_file_config:
        if stored_configs := load_stored_configs(negotiator):
            time_by_subject["configuration"] = stored_configs[0].start_time
        else:
            time_by_subject["group snapshot"] = load_first_snapshot_time(negotiator)
    is_size_overridden = override.pool_size and not override.pool_size.is_factor
    if uses_pool_size and not is_size_overridden and (samples := load_pool_size_samples(negotiator, Period(0, 0))):
        first_sample_time, _, _ = samples[0]
        if first_sample_time // HOUR > start_time // HOUR:  # A size is that of its whole hour.
            time_by_subject["pool size"] = first_sample_time
    date_by_subject = {
        subject: to_local_datetime(timestamp, zone).date()
        for subject, timestamp in time_by_subject.items()
        if timestamp > start_time
    }
    if not date_by_subject:
        return []
    if len(dates := set(date_by_subject.values())) == 1:
        subjects_text = f"{' and '.join(date_by_subject)} of {dates.pop()}"
    else:
        subjects_text = " and the ".join(f"{subject} of {date}" for subject, date in date_by_subject.items())
    verb = "is" if len(date_by_subject) == 1 else "are"
    note = f"The {subjects_text} {verb} assumed for the time before, as no earlier one is stored."
    if uses_pool_size and list(date_by_subject) == ["configuration"]:
        assumed_period = Period(start_time, time_by_subject["configuration"])
        if _is_config_confirmed(negotiator, assumed_period):
            return [DetailNote(note)]
    return [note]


def _is_config_confirmed(negotiator: NegotiatorScope, period: Period) -> bool:
    """Return whether snapshots from the start of `period` on report the quotas of the configuration at its end."""
    changes = load_group_tree_changes(negotiator)
    if not changes or changes[0][0] > period.start + _MAX_SNAPSHOT_DELAY_SECONDS:
        return False
    config = load_config_interval_at(negotiator, period.end).config
    timeline = Timeline((timestamp, (group_names, quotas)) for timestamp, group_names, quotas in changes)
    for _, (group_names, quotas) in timeline.split_period(period):
        reported_quotas = dict(zip(group_names, quotas, strict=True)) if quotas else {}
        if not (pool_size := reported_quotas.get(ROOT_GROUP)):
            return False
        group_entries = assign_quotas(config, pool_size)
        if group_entries.keys() != reported_quotas.keys() or not all(
            math.isclose(entry.subtree_quota, reported_quotas[group_name], rel_tol=_QUOTA_TOLERANCE)
            for group_name, entry in group_entries.items()
        ):
            return False
    return True


def build_grouping_assumption_notes(context: ReportContext, start_time: int) -> list[str]:
    """Return `build_assumption_notes` for a report on usage from `start_time`, which depends on no quota.

    The note is a `DetailNote` unless the configuration lacks a group that jobs request, or disables slot weights.
    """
    negotiator = context.negotiator
    notes = build_assumption_notes(negotiator, start_time, context.zone, context.override, uses_pool_size=False)
    if not notes:
        return []
    config = load_config_history(negotiator, Period(start_time, start_time + 1), context.override)[0].config
    charged_accounts = [account for account in context.id_lookup.accounts.values() if not account.uncharged_reason]
    requested_names = infer_tree_from_accounts(charged_accounts).names
    if config.uses_slot_weights and all(map(config.tree.find_group, requested_names)):
        return list(map(DetailNote, notes))
    return notes
