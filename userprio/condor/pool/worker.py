"""The worker process of `PoolClient`: reads one JSON request from stdin, queries the pool and prints the JSON response.

Ads are returned as text in long format. The script runs outside the userprio package, and must not import from it.
"""

import contextlib
import json
import math
import os
import re
import runpy
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import htcondor2

# Among the jobs that have not started, one per cluster is enough to identify the cluster's account.
_QUEUE_CONSTRAINT = "JobCurrentStartDate > 0 || JobStatus == 2 || ProcId == 0"
# Jobs of the scheduler (7), grid (9) and local (12) universes use no slot.
_CHARGED_UNIVERSE_CONSTRAINT = "!member(JobUniverse, {7, 9, 12})"
_ADDRESS_PATTERN = r"<?(?P<host>[\w.-]+)(?::(?P<port>\d+))?(?P<options>\?[^>]*)?>?"
_DEFAULT_COLLECTOR_PORT = 9618
_PROBE_TIMEOUT_SECONDS = 3
"""The timeout of a liveness probe, which is sent only if there are several collectors or negotiators."""

_METHOD_NAME_BY_ACTION = frozendict(
    setprio="setPriority",
    setfactor="setFactor",
    setceiling="setCeiling",
    setaccum="setUsage",
    setbegin="setBeginUsage",
    setlast="setLastUsage",
    resetusage="resetUsage",
    delete="deleteUser",
    resetall="resetAllUsage",
)

type WorkerRequest = dict[str, Any]


def main() -> None:
    """Handle the request on stdin. If that fails, exit with the cause on the last line of stderr."""
    request = json.load(sys.stdin)
    # The bindings' exceptions omit why authentication failed. This log, on stderr, has the cause.
    htcondor2.param["TOOL_DEBUG"] = "D_SECURITY"
    htcondor2.enable_debug()
    handler_by_request_type: dict[str, Callable[[WorkerRequest], object]] = {
        "local_config": _handle_local_config_request,
        "accountant": _handle_accountant_request,
        "collector_ads": _handle_collector_ads_request,
        "collector_addresses": _handle_collector_addresses_request,
        "queue_accounts": _handle_queue_accounts_request,
        "claims": _handle_claims_request,
        "edit": _handle_edit_request,
        "jobs": _handle_jobs_request,
    }
    try:
        response = handler_by_request_type[request["request_type"]](request)
    except (htcondor2.HTCondorException, LookupError, ValueError, OSError, RuntimeError) as error:
        sys.exit(str(error))
    print("\n" + json.dumps(response), end="")


def _handle_local_config_request(request: WorkerRequest) -> dict[str, str]:
    """Return the values of `knob_names` on this machine. They are used only to locate its files and daemons."""
    return {
        knob: str(htcondor2.param.get(f"SCHEDD.{knob}", htcondor2.param.get(knob, "")))
        for knob in request["knob_names"]
    }


def _handle_accountant_request(request: WorkerRequest) -> dict[str, Any]:
    """Return the negotiator's accounting ads and its knobs that match `knob_pattern`."""
    negotiator_ad, concurrent_negotiators = _select_negotiator(request)
    # The negotiator implements the collector's query protocol. getPriorities() mixes the attributes of 10 or more ads.
    negotiator = htcondor2.Collector(negotiator_ad["MyAddress"])
    accounting_ads = negotiator.query(htcondor2.AdType.Accounting)
    cycle_times = [ad.get("LastNegotiationCycleTime0", 0) for ad in negotiator.query(htcondor2.AdType.Negotiator)]
    return {
        "negotiator_name": negotiator_ad["Name"],
        "concurrent_negotiators": concurrent_negotiators,
        "ads_text": _format_ads(accounting_ads),
        "last_cycle_time": max(cycle_times, default=0),
        "knobs": _fetch_knobs(negotiator_ad, request["knob_pattern"], "NEGOTIATOR"),
    }


def _handle_collector_ads_request(request: WorkerRequest) -> str:
    """Return the collector's ads of `ad_type`, with the attributes in `projection`."""
    ad_type = getattr(htcondor2.AdType, request["ad_type"])
    return _format_ads(_connect_collector(request).query(ad_type, projection=request["projection"]))


def _handle_collector_addresses_request(request: WorkerRequest) -> list[str]:
    """Return the collector addresses known to the client, and COLLECTOR_HOST of the first responsive collector."""
    addresses = _get_collector_hosts(request)
    if match := re.fullmatch(_ADDRESS_PATTERN, _find_responsive_collector(request) or ""):
        with contextlib.suppress(htcondor2.HTCondorException, OSError):
            ip_address, port = socket.gethostbyname(match["host"]), match["port"] or _DEFAULT_COLLECTOR_PORT
            collector_ad = htcondor2.classad.ClassAd({"MyAddress": f"<{ip_address}:{port}{match['options'] or ''}>"})
            addresses += _fetch_knobs(collector_ad, "COLLECTOR_HOST", "COLLECTOR").values()
    return addresses


def _handle_queue_accounts_request(request: WorkerRequest) -> str:
    """Return one ad for each distinct combination of the `projection` attributes in a queue. The schedd groups them."""
    schedd = htcondor2.Schedd(htcondor2.classad.ClassAd(request["schedd_ad"]))
    group_attributes = [*request["projection"], "JobUniverse"]  # The constraint can refer only to these attributes.
    return _format_ads(schedd.query(_CHARGED_UNIVERSE_CONSTRAINT, group_attributes, opts=htcondor2.QueryOpt.GroupBy))


def _handle_claims_request(request: WorkerRequest) -> list[tuple[str, int]]:
    """Return the slot name and start time of each claim of `submitter`, in the negotiator's order."""
    negotiator_ad, _ = _select_negotiator(request)
    ads = htcondor2.Negotiator(negotiator_ad).getResourceUsage(request["submitter"])
    # Some releases return the values of a dict whose key is the last digit of the claim's index. The leading digits
    # remain as a suffix of the attribute names.
    indexed_ads = ads.mapping.items() if hasattr(ads, "mapping") else enumerate(ads)
    claim_by_index = {}
    for last_digit, ad in indexed_ads:
        for suffix in (attribute.removeprefix("Name") for attribute in ad if attribute.startswith("Name")):
            claim_by_index[int(f"{suffix}{last_digit}")] = ad[f"Name{suffix}"], ad.get(f"StartTime{suffix}", 0)
    return [claim_by_index[index] for index in sorted(claim_by_index)]


def _handle_edit_request(request: WorkerRequest) -> None:
    """Call the negotiator's method for `action` with `arguments`."""
    negotiator_ad, _ = _select_negotiator(request)
    getattr(htcondor2.Negotiator(negotiator_ad), _METHOD_NAME_BY_ACTION[request["action"]])(*request["arguments"])


def _handle_jobs_request(request: WorkerRequest) -> None:
    """Print a schedd's queue, and then each page of `history_ranges`, as one JSON line each.

    Each line is flushed at once, so a later failure or timeout does not lose it.
    """
    if request["schedd_ad"]:
        schedd_ad = htcondor2.classad.ClassAd(request["schedd_ad"])
    else:  # With an explicit collector address, locate() would return the first schedd listed, not the local one.
        schedd_ad = htcondor2.Collector().locate(htcondor2.DaemonType.Schedd)
    schedd = htcondor2.Schedd(schedd_ad)
    # Query the queue first: a job that leaves it between the two queries is then in the history.
    query_time = int(time.time())
    queue_ads = schedd.query(_QUEUE_CONSTRAINT, request["projection"])
    try:
        knobs = _fetch_knobs(schedd_ad, request["knob_pattern"], "SCHEDD")
    except htcondor2.HTCondorException, OSError:  # The jobs can be ingested without the knobs.
        knobs = {}
    _print_response_part(
        schedd_name=schedd_ad["Name"], query_time=query_time, knobs=knobs, ads_text=_format_ads(queue_ads)
    )
    del queue_ads
    limit_text = knobs.get("HISTORY_HELPER_MAX_HISTORY", "")
    is_limit_raised = limit_text.isdigit() and int(limit_text) > (request["truncation_limit"] or math.inf)
    for range_index, history_range in enumerate(request["history_ranges"]):
        is_history = history_range["log_name"] == "history"
        if is_history and is_limit_raised and range_index == 0:
            history_range["since_expression"] = None
        query_log = schedd.history if is_history else schedd.jobEpochHistory
        try:
            for page in _fetch_range_pages(query_log, request, history_range):
                _print_response_part(range_index=range_index, **page)
        except htcondor2.HTCondorException:
            if is_history:  # Before 23.10 the epoch log is disabled by default. The history still has the totals.
                raise


def _fetch_range_pages(
    query_log: Callable[..., list[Any]], request: WorkerRequest, history_range: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield the pages of `history_range`. `query_log` is `Schedd.history` or `Schedd.jobEpochHistory`."""

    def fetch_page(constraint: str | None, match_limit: int) -> tuple[int, str]:
        since_text = history_range["since_expression"]
        since_expression = htcondor2.classad.ExprTree(since_text) if since_text else None
        ads = query_log(constraint, request["projection"], match=match_limit, since=since_expression)
        return len(ads), _format_ads(ads)

    # The userprio package may not be on this process's sys.path, so the module is loaded by path.
    iter_history_pages = runpy.run_path(os.path.join(os.path.dirname(__file__), "pagination.py"))["iter_history_pages"]
    yield from iter_history_pages(
        fetch_page,
        history_range["log_name"],
        history_range["upper_bound_time"],
        history_range["skip_expression"],
        request["page_size"],
    )


def _print_response_part(**fields: Any) -> None:
    print("\n" + json.dumps(fields), flush=True)


def _get_collector_hosts(request: WorkerRequest) -> list[str]:
    return str(request["collector_host"] or htcondor2.param.get("COLLECTOR_HOST", "")).replace(",", " ").split()


def _find_responsive_collector(request: WorkerRequest) -> str | None:
    """Return the only collector, or else the first that responds to a probe.

    The library's own failover would wait for a hung collector for longer than the client's timeout.
    """
    hosts = _get_collector_hosts(request)
    if len(hosts) == 1:
        return hosts[0]
    return next((host for host in hosts if _fetch_negotiator_names(host) is not None), None)


def _connect_collector(request: WorkerRequest) -> Any:
    return htcondor2.Collector(_find_responsive_collector(request) or request["collector_host"])


def _fetch_negotiator_names(address: str) -> list[str] | None:
    """Return the negotiator names that the collector or negotiator at `address` reports, or None without a response."""
    original_timeout = htcondor2.param.get("QUERY_TIMEOUT", 60)
    htcondor2.param["QUERY_TIMEOUT"] = str(_PROBE_TIMEOUT_SECONDS)
    try:
        ads = htcondor2.Collector(address).query(htcondor2.AdType.Negotiator, projection=["Name"])
    except htcondor2.HTCondorException:
        return None
    finally:
        htcondor2.param["QUERY_TIMEOUT"] = str(original_timeout)
    return [ad["Name"] for ad in ads]


def _select_negotiator(request: WorkerRequest) -> tuple[Any, list[str]]:
    """Return the ad of the negotiator that `request` selects, and the names of the other running negotiators."""
    advertised_ads = _connect_collector(request).query(htcondor2.AdType.Negotiator, projection=["Name", "MyAddress"])
    if not advertised_ads:
        raise LookupError("the pool has no negotiator")
    advertised_names = ", ".join(sorted(ad["Name"] for ad in advertised_ads))
    requested_name = request["negotiator_name"]
    # The collector retains the ad of a failed negotiator for 15 minutes.
    running_ads = [ad for ad in advertised_ads if len(advertised_ads) == 1 or _is_negotiator_running(ad)]
    if requested_name is not None:
        candidate_ads = [ad for ad in advertised_ads if ad["Name"].lower() == requested_name.lower()]
    elif running_ads and not request["needs_explicit_name"]:
        candidate_ads = running_ads
    else:
        candidate_ads = advertised_ads
    if not candidate_ads:
        raise LookupError(f"the pool has no negotiator {requested_name}, only {advertised_names}")
    if len(candidate_ads) > 1:
        raise LookupError(f"the pool has several negotiators; choose with -name: {advertised_names}")
    selected_ad = candidate_ads[0]
    return selected_ad, [ad["Name"] for ad in running_ads if ad["Name"] != selected_ad["Name"]]


def _is_negotiator_running(negotiator_ad: Any) -> bool:
    """Return whether the negotiator responds to a probe, or times out but still accepts TCP connections.

    A negotiator does not respond during a negotiation cycle. A failed one refuses the connection or is unreachable.
    """
    host, _, port = negotiator_ad["MyAddress"].strip("<>").partition("?")[0].rpartition(":")
    probe_start_time = time.monotonic()
    reported_names = _fetch_negotiator_names(negotiator_ad["MyAddress"])
    if reported_names is not None:
        return negotiator_ad["Name"] in reported_names
    if time.monotonic() - probe_start_time < _PROBE_TIMEOUT_SECONDS - 1:
        return False
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PROBE_TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True


def _fetch_knobs(daemon_ad: Any, knob_pattern: str, subsystem: str) -> dict[str, str]:
    """Return the knobs that match `knob_pattern`, with the values that the daemon of `daemon_ad` uses.

    A knob prefixed with the daemon's local name overrides one prefixed with `subsystem`, which overrides a bare one.
    """
    remote_config = htcondor2.RemoteParam(daemon_ad)
    names_by_uppercase_knob: dict[str, tuple[str, str]] = {}
    for prefix in ("", f"{subsystem}.", f"{remote_config.get('LOCALNAME') or subsystem}."):
        for qualified_name in remote_config:
            knob = qualified_name[len(prefix) :]
            if qualified_name.upper().startswith(prefix.upper()) and re.fullmatch(knob_pattern, knob):
                names_by_uppercase_knob[knob.upper()] = knob, qualified_name
    value_by_knob = {
        knob: _fetch_knob_value(remote_config, qualified_name)
        for knob, qualified_name in names_by_uppercase_knob.values()
    }
    return {knob: value for knob, value in value_by_knob.items() if value != "Not defined"}


def _fetch_knob_value(remote_config: Any, qualified_name: str) -> str:
    try:
        return str(remote_config[qualified_name])
    except UnicodeDecodeError as error:
        return _escape_invalid_utf8(error)


def _format_ads(ads: Iterable[Any]) -> str:
    return "".join(_format_ad(ad).strip() + "\n\n" for ad in ads)


def _format_ad(ad: Any) -> str:
    try:
        return str(ad.printOld())
    except UnicodeDecodeError as error:
        return _escape_invalid_utf8(error)


def _escape_invalid_utf8(error: UnicodeDecodeError) -> str:
    """Return the text that caused `error`, with each invalid byte as a backslash escape, as the file parsers do."""
    return error.object.decode("utf-8", "backslashreplace")


if __name__ == "__main__":
    main()
