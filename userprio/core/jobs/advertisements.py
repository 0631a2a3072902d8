"""What a collector lists about schedds, from which those that belong to the pool but were never read are found."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple


class Advertisement(NamedTuple):
    """A schedd's own ad, or one of its submitter ads."""

    schedd_name: str
    submitter: str
    """Empty for the schedd's own ad."""
    advertised_time: int
    """The earliest time at which the ad was seen."""
    collector_hosts: str = ""
    """The normalized addresses in the schedd's CollectorHost, separated by spaces."""
    is_flocked_in: bool | None = None
    """Whether the ad comes from another pool, or None if the ad does not tell."""

    def merge(self, other: Advertisement) -> Advertisement:
        """Return the combination with `other`, a version of the same ad. Evidence of membership takes precedence."""
        known_values = [bool(value) for value in (self.is_flocked_in, other.is_flocked_in) if value is not None]
        return self._replace(
            advertised_time=min(self.advertised_time, other.advertised_time),
            collector_hosts=" ".join(sorted({*self.collector_hosts.split(), *other.collector_hosts.split()})),
            is_flocked_in=min(known_values, default=None),
        )


def find_member_submitters(
    advertisements: Collection[Advertisement], known_member_names: Iterable[str]
) -> dict[str, list[str]]:
    """Return the submitters of each advertised schedd that belongs to the pool, keyed by its name.

    The pool's collectors are those of the schedds in `known_member_names`.
    """
    lowercase_member_names = set(map(str.lower, known_member_names))
    pool_collectors: set[str] = set()
    advertisements_by_schedd = defaultdict[str, list[Advertisement]](list)
    for advertisement in sorted(advertisements, key=lambda ad: (ad.schedd_name, ad.submitter)):
        advertisements_by_schedd[advertisement.schedd_name.lower()].append(advertisement)
        if advertisement.schedd_name.lower() in lowercase_member_names:
            pool_collectors.update(advertisement.collector_hosts.split())
    return {
        schedd_ads[0].schedd_name: sorted({ad.submitter for ad in schedd_ads if ad.submitter})
        for schedd_ads in advertisements_by_schedd.values()
        if _is_member(schedd_ads, pool_collectors)
    }


def _is_member(schedd_ads: list[Advertisement], pool_collectors: set[str]) -> bool:
    """Return whether the schedd of `schedd_ads` belongs to the pool. Without evidence to the contrary, it does."""
    if known_values := [ad.is_flocked_in for ad in schedd_ads if ad.is_flocked_in is not None]:
        return not all(known_values)
    schedd_collectors = {host for ad in schedd_ads for host in ad.collector_hosts.split()}
    return not (schedd_collectors and pool_collectors and schedd_collectors.isdisjoint(pool_collectors))
