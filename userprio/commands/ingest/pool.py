"""Ingests a live pool: queries its negotiator, its collector and its schedds."""

import contextlib
import os
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed

from userprio.commands.ingest.directories import ingest_paths, is_existing_input
from userprio.commands.ingest.schedds import (
    ScheddResponseIngester,
    build_schedd_source_name,
    ingest_queue,
    load_history_cursor,
)
from userprio.commands.ingest.session import IngestSession
from userprio.condor.jobs.attributes import JOB_ATTRIBUTES
from userprio.condor.pool.client import LOCAL_POOL, PoolClient
from userprio.condor.pool.responses import HISTORY_PATH_KNOBS, QueueResponse, ScheddAdvertisement, get_schedd_collectors
from userprio.core.accountant.snapshot import DemandSample, Snapshot
from userprio.core.errors import Error
from userprio.core.negotiator.allocation import sum_by_charged_group
from userprio.core.negotiator.config import NegotiatorConfig
from userprio.core.negotiator.pool import add_demand_above_ceilings, apply_submitter_demand, extract_submitters
from userprio.store.bulk import load_metadata, save_metadata
from userprio.store.ingest_state import ADVERTISED_SCHEDDS_KEY
from userprio.store.negotiators import (
    NegotiatorScope,
    SampleOrigin,
    attach_negotiator_aliases,
    save_demand_sample,
    save_negotiator_observation,
    save_pool_size,
)
from userprio.store.samples import save_machine_sample, save_submitter_sample
from userprio.store.site import load_stored_site
from userprio.store.snapshots import save_live_snapshot

_MAX_CONCURRENT_REQUESTS = 16


def ingest_pool(
    session: IngestSession,
    host: str | None,
    negotiator_name: str | None,
    *,
    should_save_config: bool,
    should_replace_config: bool,
) -> None:
    """Ingest the pool whose collector is `host`, or this machine's schedd and pool if there is no `host`.

    The negotiator's configuration is stored if `should_save_config`. `should_replace_config` is `--replace`.
    """
    client = PoolClient(host or LOCAL_POOL, negotiator_name)
    if host:
        _ingest_remote_pool(session, client, should_save_config, should_replace_config)
    else:
        _ingest_local_schedd(session, client)
        _ingest_negotiator(session, client, should_save_config, should_replace_config)


@contextlib.contextmanager
def _track_source_status(session: IngestSession, source_name: str) -> Generator[None]:
    """Store the status of `source_name` on exit, and commit. An `Error` becomes a warning, so the run continues."""
    try:
        yield
    except Error as error:
        session.summary.warnings.append(str(error))
        session.save_source_status(source_name, error_message=str(error))
    else:
        session.save_source_status(source_name)
    session.commit()


def _ingest_local_schedd(session: IngestSession, client: PoolClient) -> None:
    """Ingest this machine's queue, and its history and epoch files."""
    knobs = client.fetch_local_knobs("DAEMON_LIST", *HISTORY_PATH_KNOBS)
    daemon_names = knobs.pop("DAEMON_LIST").upper().replace(",", " ").split()
    queue = None
    if "SCHEDD" in daemon_names:
        # The queue is read first: a job that leaves it during this run is then in the history.
        with _track_source_status(session, f"{os.uname().nodename}: the local queue"):
            for response_part in client.fetch_jobs(None, _list_job_attributes(session)).iter_parts():
                assert isinstance(response_part, QueueResponse)
                queue = response_part
                ingest_queue(session, queue)
    if queue and queue.knobs:
        knobs = {knob: queue.get_knob(knob) for knob in knobs}
    ingest_paths(session, [path for path in knobs.values() if path and is_existing_input(path)])
    can_read_history = os.access(os.path.dirname(knobs["HISTORY"]), os.R_OK | os.X_OK) or knobs["PER_JOB_HISTORY_DIR"]
    if queue and can_read_history and not session.summary.errors:
        session.record_queue_read(queue.schedd_name, queue.query_time, has_history=True)


def _ingest_remote_pool(
    session: IngestSession, client: PoolClient, should_save_config: bool, should_replace_config: bool
) -> None:
    """Ingest the negotiator and every advertised schedd over the network, without reading files."""
    schedd_ads = {str(ad["Name"]): ad for ad in client.fetch_schedd_ads()}
    new_schedd_names = _update_advertised_schedds(session, client, sorted(schedd_ads))
    pool_collectors = client.fetch_collector_addresses(schedd_ads.values())
    cursors = {schedd_name: load_history_cursor(session, schedd_name) for schedd_name in schedd_ads}
    projection = _list_job_attributes(session)
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
        schedd_names_by_future = {
            executor.submit(client.fetch_jobs, ad, projection, cursors[schedd_name]): schedd_name
            for schedd_name, ad in schedd_ads.items()
        }
        _ingest_negotiator(session, client, should_save_config, should_replace_config)
        for future in as_completed(schedd_names_by_future):
            schedd_name = schedd_names_by_future.pop(future)
            with _track_source_status(session, build_schedd_source_name(schedd_name)):
                schedd_collectors = get_schedd_collectors(schedd_ads[schedd_name])
                advertisement = ScheddAdvertisement(schedd_name in new_schedd_names, schedd_collectors, pool_collectors)
                ScheddResponseIngester(session, future.result(), cursors[schedd_name], advertisement).ingest()


def _list_job_attributes(session: IngestSession) -> list[str]:
    """Return the attributes to request from a schedd."""
    return [*session.kept_attribute_names, *JOB_ATTRIBUTES]


def _update_advertised_schedds(session: IngestSession, client: PoolClient, schedd_names: list[str]) -> set[str]:
    """Store the sorted `schedd_names`, and warn about each schedd that has left the collector.

    Return the names of the schedds that have joined the pool since the previous run. The first run returns none.
    """
    previous_names: list[str] = load_metadata(session.connection, ADVERTISED_SCHEDDS_KEY, [])
    site = load_stored_site(session.connection)
    for schedd_name in sorted(set(previous_names) - set(schedd_names)):
        schedd = session.registry.schedds.get(schedd_name)
        # A schedd that flocks in is advertised only while it has jobs for this pool.
        is_flocked_in = schedd and schedd.config.local_pool_names is not None
        if site.get_active_period(schedd_name).end > session.now and not is_flocked_in:
            session.summary.warnings.append(
                f"schedd {schedd_name} is no longer in the collector of {client}, and was not read; "
                "if it was retired, set `until` in its [[schedd]] entry in the site file"
            )
            session.save_source_status(build_schedd_source_name(schedd_name), error_message="not in the collector")
    if previous_names != schedd_names:
        save_metadata(session.connection, ADVERTISED_SCHEDDS_KEY, schedd_names)
    if not previous_names:
        return set()
    return set(schedd_names) - set(previous_names) - session.registry.schedds.keys()


def _ingest_negotiator(
    session: IngestSession, client: PoolClient, should_save_config: bool, should_replace_config: bool
) -> None:
    """Store the negotiator's snapshot and configuration, the pool's size and demand, and its unread schedds."""
    with _track_source_status(session, f"negotiator of {client}"):
        snapshot, config, concurrent_names = client.fetch_negotiator_state(session.now)
        save_negotiator_observation(session.connection, snapshot.negotiator_name, client.host, concurrent_names)
        if should_save_config:
            session.save_config(config, snapshot.negotiator_name, should_replace_config)
        negotiator = session.register_negotiator(snapshot.negotiator_name)
        sample_time = save_live_snapshot(negotiator, snapshot, session.now)
        session.summary.snapshots += 1
        slot_summary = client.fetch_slot_summary(config)
        save_pool_size(
            negotiator, sample_time, SampleOrigin.SLOT_ADS, slot_summary.pool_size, slot_summary.unavailable_size
        )
        save_machine_sample(attach_negotiator_aliases(negotiator), sample_time, slot_summary.machine_classes)
        _save_pool_demand(negotiator, client.fetch_demand(config)._replace(timestamp=sample_time), snapshot, config)
        session.summary.samples += 2
        read_schedd_names = {name for name, schedd in session.registry.schedds.items() if schedd.history_read_time}
        session.coverage_tracker.save_advertisements(client.fetch_advertisements(read_schedd_names, session.now))


def _save_pool_demand(
    negotiator: NegotiatorScope, sample: DemandSample, snapshot: Snapshot, config: NegotiatorConfig
) -> None:
    """Store `sample` summed by group, which is fast to aggregate over a year, and also by submitter."""
    tree = config.tree
    requested_by_name = dict(zip(sample.names, sample.requested, strict=True))
    in_use_by_name = dict(zip(sample.names, sample.in_use, strict=True))
    submitters = apply_submitter_demand(
        extract_submitters(snapshot.ads, config.uses_slot_weights), tree, requested_by_name, in_use_by_name
    )
    group_sample = DemandSample(
        sample.timestamp,
        tree.names,
        requested=list(sum_by_charged_group(tree, requested_by_name).values()),
        in_use=list(sum_by_charged_group(tree, in_use_by_name).values()),
    )
    save_demand_sample(
        negotiator, SampleOrigin.SUBMITTER_ADS, add_demand_above_ceilings(group_sample, tree, submitters)
    )
    if all("@" in name for name in sample.names):
        save_submitter_sample(negotiator, sample.timestamp, submitters)
