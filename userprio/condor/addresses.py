"""Compare collector addresses, to determine whether a schedd belongs to a pool or only flocks to it.

One collector can be addressed by host name, IP address or sinful string, with or without its port.
"""

import functools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple
lazy import socket

from userprio.core.jobs.accounts import normalize_pool_address

_DEFAULT_COLLECTOR_PORT = "9618"


class _Endpoint(NamedTuple):
    host: str
    port: str


def split_addresses(knob_value: str) -> list[str]:
    """Return the addresses in `knob_value`, which is a list such as COLLECTOR_HOST."""
    return knob_value.replace(",", " ").split()


def find_flocked_in_pools(
    pool_collectors: Collection[str],
    schedd_collectors: Collection[str],
    flock_targets: Collection[str] | None = None,
    previous_names: Collection[str] | None = None,
) -> list[str] | None:
    """Return the names by which a flocking schedd refers to the queried pool, or None if the schedd belongs to it.

    `pool_collectors` are the queried pool's addresses, and `schedd_collectors` is the schedd's CollectorHost.
    `flock_targets` is None if the schedd's configuration is unknown. `previous_names` is the last result for it.

    A schedd also belongs to the pool if its own collector forwards its ad there. That is assumed if the schedd has no
    flock targets, or if its collector is on the same host as the pool's.
    """
    if not (pool_collectors and schedd_collectors):
        return None
    if {*map(normalize_pool_address, pool_collectors)} & {*map(normalize_pool_address, schedd_collectors)}:
        return None
    pool_endpoints, schedd_endpoints = _resolve_addresses(pool_collectors), _resolve_addresses(schedd_collectors)
    if pool_endpoints & schedd_endpoints:
        return None
    matching_targets = [target for target in flock_targets or () if _resolve_address(target) & pool_endpoints]
    common_hosts = {endpoint.host for endpoint in pool_endpoints} & {endpoint.host for endpoint in schedd_endpoints}
    is_forwarded = common_hosts or (flock_targets is not None and not flock_targets)
    if is_forwarded and not matching_targets and previous_names is None:
        return None
    return sorted({*map(normalize_pool_address, [*pool_collectors, *matching_targets]), *(previous_names or ())})


def _resolve_addresses(addresses: Iterable[str]) -> set[_Endpoint]:
    return {endpoint for address in addresses for endpoint in _resolve_address(address)}


@functools.lru_cache(maxsize=1024)
def _resolve_address(address: str) -> frozenset[_Endpoint]:
    """Return one endpoint for the host name in `address`, and one for each IP address to which it resolves."""
    host, port = normalize_pool_address(address), _DEFAULT_COLLECTOR_PORT
    if match := re.fullmatch(r"(\[.*\]|[^:]*):(\d+)", host):
        host, port = match.groups()
    host = host.strip("[]")
    try:
        ip_addresses = [str(socket_address[0]) for *_, socket_address in socket.getaddrinfo(host, None)]
    except OSError, UnicodeError:
        ip_addresses = []
    return frozenset(_Endpoint(host_alias, port) for host_alias in [host, *ip_addresses])
