"""The tables of earlier formats from which each current table or view inherits its PostgreSQL grants in an upgrade."""

# A table that did not exist under its current name inherits from the first of these that did exist.
PREDECESSORS_BY_TABLE = frozendict(
    metadata_entries=("state",),
    interned_values=("texts",),
    interned_digests=("text_digests",),
    aggregates=("sums",),
    configuration_versions=("replaced", "configurations"),
    machine_samples=("machines", "pool_sizes"),
    demand_blocks=("demand_days", "samples"),
    snapshot_baselines=("baselines",),
    partial_snapshot_ads=("partials",),
    usage_counters=("counters",),
    file_checkpoints=("files",),
    path_signatures=("paths",),
    history_cursors=("cursors", "trails"),
    source_extents=("reaches", "gaps"),
    skipped_records=("rejects",),
    reported_conflicts=("rejects",),
    source_statuses=("sources",),
    change_tokens=("stamps",),
    replicated_tokens=("copied",),
    advertised_schedds=("state",),
    unweighted_periods=("memberships",),
    daily_keys=("sums",),
    daily_totals=("sums",),
    daily_usage=("jobs",),
)

# A new table or view without a predecessor inherits from all of these.
JOB_TABLE_NAMES = ("records", "spans")
