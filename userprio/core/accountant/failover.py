"""Determines which names are aliases of one negotiator, renamed by a failover or a move to another central manager."""

import itertools
from collections.abc import Mapping, Sequence
from operator import itemgetter

from userprio.core.periods import Period

_MIN_FAILOVER_GAP_SECONDS = 300
"""Closer observations may come from one round of dumps, or from ads that a collector had at the same time."""

type NegotiatorNamePair = tuple[str, str]


def make_name_pair(first_name: str, second_name: str) -> NegotiatorNamePair:
    """Return the two names in sorted order, as the key of an unordered pair."""
    return min(first_name, second_name), max(first_name, second_name)


def group_negotiator_aliases(
    observation_times: Mapping[str, Sequence[int]], concurrent_pairs: Mapping[NegotiatorNamePair, bool | None]
) -> list[list[str]]:
    """Return the list of names of each negotiator, with the most recently observed name last.

    `observation_times` has the sorted snapshot times of each name. A name with no times is a separate negotiator.
    `concurrent_pairs` has whether a live pool advertised two names at once, which takes precedence over the times.
    The value is None if the names were found at different addresses, which may mean a move or two pools.
    """

    def are_concurrent(first_name: str, second_name: str) -> bool:
        return are_names_concurrent(make_name_pair(first_name, second_name), observation_times, concurrent_pairs)

    alias_groups: list[list[str]] = []
    observed_names = [name for name, timestamps in observation_times.items() if timestamps]
    for name in sorted(observed_names, key=lambda name: (observation_times[name][0], name)):
        candidate_groups = [
            aliases for aliases in alias_groups if not any(are_concurrent(name, alias) for alias in aliases)
        ]
        if candidate_groups:
            # When two negotiators move together, each keeps the local part of its name.
            matching_groups = (
                aliases for aliases in candidate_groups if _get_local_part(aliases[-1]) == _get_local_part(name)
            )
            next(matching_groups, candidate_groups[0]).append(name)
        else:
            alias_groups.append([name])
    sorted_groups = [sorted(aliases, key=lambda name: observation_times[name][-1]) for aliases in alias_groups]
    return sorted_groups + [[name] for name, timestamps in observation_times.items() if not timestamps]


def are_names_concurrent(
    name_pair: NegotiatorNamePair,
    observation_times: Mapping[str, Sequence[int]],
    concurrent_pairs: Mapping[NegotiatorNamePair, bool | None],
) -> bool:
    """Return whether the two names were in use at once. The other parameters are as in `group_negotiator_aliases`."""
    if (is_concurrent := concurrent_pairs.get(name_pair)) is not None:
        return is_concurrent
    first_name, second_name = name_pair
    is_only_in_dumps = name_pair not in concurrent_pairs
    return _are_observations_concurrent(
        observation_times[first_name],
        observation_times[second_name],
        min_gap_seconds=_MIN_FAILOVER_GAP_SECONDS if is_only_in_dumps else 0,
    )


def _get_local_part(negotiator_name: str) -> str:
    """Return the part of `negotiator_name` before "@HOST", or "" if it is only a host name."""
    return negotiator_name.rpartition("@")[0]


def _are_observations_concurrent(first_times: Sequence[int], second_times: Sequence[int], min_gap_seconds: int) -> bool:
    """Return whether two names were in use at once. A failover followed by a failback is not concurrent use."""
    if not set(first_times).isdisjoint(second_times):
        return True
    active_periods = _compute_active_periods(first_times, second_times)
    if any(not period.duration_seconds for period in active_periods[1:-1]):
        return True
    return any(
        min(next_period.end - period.end, next_period.start - period.start) < min_gap_seconds
        for period, next_period in itertools.pairwise(active_periods)
    )


def _compute_active_periods(first_times: Sequence[int], second_times: Sequence[int]) -> list[Period]:
    """Merge the two sequences, and return the period of each run of consecutive observations of the same name."""
    observations = sorted(
        (timestamp, name_index)
        for name_index, timestamps in enumerate((first_times, second_times))
        for timestamp in timestamps
    )
    runs = ([timestamp for timestamp, _ in run] for _, run in itertools.groupby(observations, itemgetter(1)))
    return [Period(timestamps[0], timestamps[-1]) for timestamps in runs]
