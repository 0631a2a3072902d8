"""The client of a live pool. Each request runs in a worker process (`worker.py`) with a timeout."""

import io
import tempfile
from collections.abc import Collection, Iterable
from typing import IO, Any, NamedTuple

from userprio.condor.accountant_ads import parse_accountant_source, parse_long_ads
from userprio.condor.addresses import find_flocked_in_pools, split_addresses
from userprio.condor.collector_ads import (
    ADVERTISEMENT_ATTRIBUTES,
    SlotSummary,
    build_slot_projection,
    build_submitter_projection,
    parse_advertisements,
    summarize_slot_ads,
    summarize_submitter_ads,
)
from userprio.condor.config.loader import build_negotiator_config
from userprio.condor.expressions import resolve_value
from userprio.condor.formats.detection import AdSource, AdSyntax, ContentType
from userprio.condor.jobs.attributes import ACCOUNT_ATTRIBUTES, NICE_USER_ATTRIBUTES
from userprio.condor.jobs.classification import build_job_account
from userprio.condor.pool.condor_tool import run_condor_userprio
from userprio.condor.pool.responses import SCHEDD_QUERY_KNOB_PATTERN, HistoryCursor, Response, get_schedd_collectors
from userprio.condor.pool.security_log import CHANNEL_BINDING_MESSAGE, has_channel_binding_failure, strip_log_lines
from userprio.condor.subprocesses import has_local_pool, run_worker
from userprio.core.accountant.snapshot import (
    LEASE_ACTION_BY_CANCEL_ACTION,
    AccountantEdit,
    Claim,
    DemandSample,
    Snapshot,
    SnapshotFormat,
    build_demand_sample,
    get_number,
    normalize_accountant_ads,
)
from userprio.core.classad_values import Ad
from userprio.core.errors import Error
from userprio.core.jobs.accounts import Account
from userprio.core.jobs.advertisements import Advertisement
from userprio.core.negotiator.config import KNOB_NAME_PATTERN, SCHEDD_KNOBS, NegotiatorConfig

LOCAL_POOL = "local"
POOL_TIMEOUT_SECONDS = 30
SCHEDD_TIMEOUT_SECONDS = 240
HISTORY_PAGE_SIZE = 20_000
"""The number of history records that one query requests."""


class PoolTimeoutError(Error):
    """A daemon's response was incomplete when the timeout expired."""


class NegotiatorState(NamedTuple):
    """The accountant snapshot and configuration of a running negotiator."""

    snapshot: Snapshot
    config: NegotiatorConfig
    concurrent_negotiators: list[str]
    """The names of the pool's other running negotiators."""


class PoolClient(NamedTuple):
    """A client for one pool and one of its negotiators. Its methods raise `Error` if a request fails."""

    host: str = LOCAL_POOL
    """The collector's address, or `LOCAL_POOL`."""
    negotiator_name: str | None = None
    needs_explicit_name: bool = False
    """Whether `negotiator_name` is required if the collector lists several negotiators, even if only one is running."""

    def __str__(self) -> str:
        if self.host == LOCAL_POOL:
            return "this machine's pool"
        return f"the pool at {self.host}"

    def fetch_local_knobs(self, *knob_names: str) -> dict[str, str]:
        """Return the values of `knob_names` in this machine's configuration, as its schedd resolves them."""
        return dict(self._send_request("local_config", "the configuration", knob_names=knob_names))

    def fetch_negotiator_state(self, now: int) -> NegotiatorState:
        """Return the negotiator's accounting ads and configuration. `now` is the fallback for the snapshot's time."""
        response = self._send_request("accountant", "the negotiator", knob_pattern=KNOB_NAME_PATTERN)
        config = build_negotiator_config(
            {knob: value for knob, value in response["knobs"].items() if knob.upper() not in SCHEDD_KNOBS}
        )
        ads = normalize_accountant_ads(parse_long_ads(response["ads_text"], str(self)), config)
        if not ads:
            raise Error(f"the negotiator of {self} returned no accounting ads; check that you have READ authorization")
        # Before 25.10 the ads have no LastUpdate. Priorities are updated at the start of a negotiation cycle, which
        # also sets LastUsageTime in each ad with resources in use.
        usage_times = [get_number(ad, "LastUsageTime") for ad in ads if get_number(ad, "ResourcesUsed")]
        update_time = int(get_number(ads[0], "LastUpdate") or max([response["last_cycle_time"], *usage_times]))
        for ad in ads:
            ad.pop("LastUpdate", None)
        snapshot = Snapshot(update_time or now, ads, SnapshotFormat.NUMBERED, response["negotiator_name"])
        return NegotiatorState(snapshot, config, response["concurrent_negotiators"])

    def fetch_collector_snapshots(self, now: int) -> list[Snapshot]:
        """Return the collector's accounting ads, as snapshots that are separate for each negotiator."""
        ads_text = self._query_collector("Accounting")
        if not ads_text:
            raise Error(f"the collector of {self} has no accounting ads yet; query the negotiator with -negotiator")
        return parse_accountant_source(build_text_source(str(self), ads_text, ContentType.ACCOUNTANT), now)

    def fetch_slot_summary(self, config: NegotiatorConfig) -> SlotSummary:
        """Return the summary of the collector's slot ads under `config`."""
        ads_text = self._query_collector("Startd", build_slot_projection(config))
        return summarize_slot_ads(build_text_source(str(self), ads_text, ContentType.SLOTS), config)

    def fetch_pool_size(self, config: NegotiatorConfig) -> float:
        """Return the pool size that a negotiator with `config` divides among its groups."""
        return self.fetch_slot_summary(config).pool_size

    def fetch_demand(self, config: NegotiatorConfig) -> DemandSample:
        """Return the current demand of the groups in `config`, from the collector's submitter ads."""
        if config.prefix_map is None:  # Only the negotiator can read the map file, so use its last cycle's demand.
            return build_demand_sample(self.fetch_negotiator_state(0).snapshot)._replace(subtree_quota=None)
        ads_text = self._query_collector("Submitter", build_submitter_projection(config))
        return summarize_submitter_ads(build_text_source(str(self), ads_text, ContentType.SUBMITTERS), config)

    def fetch_claims(self, submitter: str) -> list[Claim]:
        """Return the slots that the negotiator has recorded as claimed by `submitter`."""
        response = self._send_request("claims", "the negotiator", submitter=submitter)
        return [Claim(submitter, slot_name, start_time) for slot_name, start_time in response]

    def fetch_collector_addresses(self, schedd_ads: Iterable[Ad]) -> list[str]:
        """Return enough addresses of this pool's collectors to determine which of `schedd_ads` belong to the pool."""
        if all(self.host in get_schedd_collectors(schedd_ad) for schedd_ad in schedd_ads):
            return [self.host]
        return split_addresses(" ".join(self._send_request("collector_addresses", "the collector")))

    def fetch_schedd_ads(self) -> list[Ad]:
        """Return the ad of each schedd that the collector lists, including those that flock to the pool."""
        ads_text = self._query_collector("Schedd", ("Name", "MyAddress", "CondorVersion", "CollectorHost"))
        return parse_long_ads(ads_text, str(self))

    def fetch_member_schedd_ads(self) -> list[Ad]:
        """Return the ads of the schedds that belong to the pool, excluding those that only flock to it."""
        schedd_ads = self.fetch_schedd_ads()
        pool_collectors = self.fetch_collector_addresses(schedd_ads)
        return [ad for ad in schedd_ads if find_flocked_in_pools(pool_collectors, get_schedd_collectors(ad)) is None]

    def fetch_advertisements(self, read_schedd_names: Collection[str], now: int) -> list[Advertisement]:
        """Return the collector's schedds and their submitters, or nothing if all are in `read_schedd_names`."""
        schedd_ads = [ad for ad in self.fetch_schedd_ads() if ad["Name"] not in read_schedd_names]
        if not schedd_ads:
            return []
        pool_collectors = self.fetch_collector_addresses(schedd_ads)
        advertisements = [
            # A schedd whose own collector forwards its ads is recognized as a member by its submitter ads.
            Advertisement(
                str(ad["Name"]),
                "",
                now,
                is_flocked_in=find_flocked_in_pools(pool_collectors, get_schedd_collectors(ad), previous_names=())
                is not None,
            )
            for ad in schedd_ads
        ]
        ads_text = self._query_collector("Submitter", ADVERTISEMENT_ATTRIBUTES)
        return advertisements + parse_advertisements(
            build_text_source(str(self), ads_text, ContentType.SUBMITTERS), now
        )

    def fetch_queue_accounts(self, schedd_ad: Ad) -> list[Account]:
        """Return the accounts of the jobs in the queue of the schedd that `schedd_ad` describes."""
        schedd_name, projection = str(schedd_ad["Name"]), ACCOUNT_ATTRIBUTES + NICE_USER_ATTRIBUTES
        ads_text = self._send_request(
            "queue_accounts", f"the schedd {schedd_name}", schedd_ad=schedd_ad, projection=projection
        )
        accounts = []
        for ad in parse_long_ads(ads_text, schedd_name):
            get_attribute = {name.lower(): value for name, value in ad.items()}.get
            values = [
                resolve_value(get_attribute(name.lower()), get_attribute, limit_complexity=True) for name in projection
            ]
            accounts.append(build_job_account(schedd_name, "", "", *values))
        return [account for account in accounts if account]

    def fetch_jobs(
        self, schedd_ad: Ad | None, projection: Iterable[str], cursor: HistoryCursor | None = None
    ) -> Response:
        """Return a schedd's queue and, with `cursor`, the history records that have not been fetched yet.

        If `schedd_ad` is None, query the local schedd. An error is returned in the response, with the partial output.
        """
        history_ranges = cursor.build_ranges() if cursor else []
        output_file = tempfile.TemporaryFile()  # noqa: SIM115  (Response.iter_parts closes it)
        try:
            self._send_request(
                "jobs",
                f"the schedd {schedd_ad['Name']}" if schedd_ad else "the local schedd",
                SCHEDD_TIMEOUT_SECONDS,
                output_file,
                schedd_ad=schedd_ad,
                projection=list(projection),
                knob_pattern=SCHEDD_QUERY_KNOB_PATTERN,
                history_ranges=[history_range._asdict() for history_range in history_ranges],
                truncation_limit=cursor.truncation_limit if cursor else None,
                page_size=HISTORY_PAGE_SIZE,
            )
        except Error as error:
            return Response(output_file, history_ranges, error)
        return Response(output_file, history_ranges, None)

    def send_edit(self, edit: AccountantEdit, duration_seconds: int | None = None) -> None:
        """Send `edit` to the negotiator, as a lease if there is a `duration_seconds`.

        The negotiator may reject an edit without an error, so the caller must verify it in a new snapshot.
        """
        value = edit.value
        if value is not None and value.is_integer():
            value = int(value)
        arguments = [argument for argument in (edit.submitter, value) if argument is not None]
        cli_arguments = [f"-{edit.action}", *map(str, arguments)]
        if duration_seconds is not None:
            self._send_edit_with_cli([*cli_arguments, "-duration", str(duration_seconds)], "create a lease")
        elif edit.action in LEASE_ACTION_BY_CANCEL_ACTION:
            self._send_edit_with_cli(cli_arguments, "cancel a lease")
        elif edit.action == "setfloor" or (value is not None and value < 0):
            self._send_edit_with_cli(cli_arguments, "set a floor or clear a ceiling")
        else:
            self._send_request("edit", "the negotiator", action=edit.action, arguments=arguments)

    def _send_edit_with_cli(self, arguments: list[str], operation: str) -> None:
        if self.negotiator_name:
            arguments = ["-name", self.negotiator_name, *arguments]
        if self.host != LOCAL_POOL:
            arguments = ["-pool", self.host, *arguments]
        run_condor_userprio(arguments, operation, POOL_TIMEOUT_SECONDS)

    def _query_collector(self, ad_type: str, projection: Iterable[str] = ()) -> str:
        """Return the collector's ads of `ad_type` in long format. An empty `projection` selects all attributes."""
        return str(self._send_request("collector_ads", "the collector", ad_type=ad_type, projection=list(projection)))

    def _send_request(
        self,
        request_type: str,
        target_description: str,
        timeout_seconds: float | None = None,
        output_file: IO[bytes] | None = None,
        **parameters: Any,
    ) -> Any:
        """Run the worker's handler for `request_type` with `parameters`, and return its response.

        `target_description` names the daemon in error messages.
        """
        timeout_seconds = timeout_seconds or POOL_TIMEOUT_SECONDS
        if self.host == LOCAL_POOL and not has_local_pool():
            raise Error("this machine has no HTCondor configuration; specify a central manager with -pool HOST")
        request = {
            "request_type": request_type,
            "collector_host": None if self.host == LOCAL_POOL else self.host,
            "negotiator_name": self.negotiator_name,
            "needs_explicit_name": self.needs_explicit_name,
        }
        result = run_worker("pool/worker.py", request | parameters, timeout_seconds, output_file=output_file)
        if result.exit_code == 0:
            return result.response
        prefix = f"cannot query {target_description} of {self}"
        remedy = "check that the daemon is running and that you are authorized"
        if result.exit_code is None:
            raise PoolTimeoutError(f"{prefix}: timed out after {timeout_seconds} s; {remedy}")
        if has_channel_binding_failure(result.stderr):
            raise Error(f"{prefix}: {CHANNEL_BINDING_MESSAGE}")
        cause = strip_log_lines(result.stderr).rpartition("\n")[2].rstrip(".")
        raise Error(f"{prefix}: {cause}; {remedy}")


def build_text_source(source_name: str, ads_text: str, content_type: ContentType) -> AdSource:
    """Return an in-memory `AdSource` for `ads_text`, which is in long format."""
    stream = io.BytesIO(ads_text.encode("utf-8", "backslashreplace"))
    return AdSource(source_name, stream, b"", 1, AdSyntax.LONG, content_type)
