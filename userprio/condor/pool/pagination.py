"""Paginate a schedd's history or epoch log, which the schedd can only scan backward from the newest record.

Each query has a constraint that excludes the records already fetched: by timestamp, or by job id if more than a page
of jobs have nearly the same timestamp. The worker loads this file by path, so it must not import from userprio.
"""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_TIME_ATTRIBUTE_BY_LOG = frozendict(history="EnteredCurrentStatus", epochs="EpochWriteDate")
_MAX_WRITE_DELAY_SECONDS = 600
_MAX_CONSTRAINT_LENGTH = 50_000
"""The schedd passes the constraint to its history helper as a command-line argument."""

type HistoryQuery = Callable[[str | None, int], tuple[int, str]]
"""Takes a constraint and the maximum number of ads, and returns the number of ads and their text."""


class _JobIdRange(NamedTuple):
    """The job ids whose ClusterId and ProcId are each within an inclusive range."""

    first_cluster: int
    last_cluster: int
    first_proc: int
    last_proc: int

    def is_adjacent(self, next_range: _JobIdRange) -> bool:
        """Return whether `next_range` starts at the next cluster and has the same proc ids."""
        has_same_procs = (next_range.first_proc, next_range.last_proc) == (self.first_proc, self.last_proc)
        return has_same_procs and next_range.first_cluster == self.last_cluster + 1

    def format_constraint(self) -> str:
        """Return a ClassAd expression that matches the job ids in this range."""
        cluster_constraint = f"ClusterId >= {self.first_cluster} && ClusterId <= {self.last_cluster}"
        return f"{cluster_constraint} && ProcId >= {self.first_proc} && ProcId <= {self.last_proc}"


def iter_history_pages(
    query_history: HistoryQuery, log_name: str, upper_bound_time: int | None, skip_expression: str, page_size: int
) -> Iterator[dict[str, Any]]:
    """Yield each page's `ads_text`, with the `upper_bound_time` and `skip_expression` that resume after that page.

    `upper_bound_time` is None in the last page.
    """
    time_attribute, match_limit = _TIME_ATTRIBUTE_BY_LOG[log_name], page_size
    while True:
        constraint = None
        if upper_bound_time is not None:
            exclusion = f"{time_attribute} > {upper_bound_time} && {time_attribute} <= time(){skip_expression}"
            constraint = f"({exclusion}) =!= true"
        ad_count, ads_text = query_history(constraint, match_limit)
        if ad_count < match_limit:
            yield {"ads_text": ads_text, "upper_bound_time": None, "skip_expression": skip_expression}
            return
        now = int(time.time())
        page_bound_time = _compute_upper_bound(_extract_integers(time_attribute, ads_text), match_limit, now)
        if page_bound_time < (upper_bound_time or now):
            upper_bound_time = page_bound_time
        elif log_name == "history" and (
            extended_expression := _extend_skip_expression(skip_expression, ads_text, time_attribute, ad_count)
        ):
            upper_bound_time, skip_expression = upper_bound_time or now, extended_expression
        else:  # No constraint can exclude this page, so repeat the query with a higher limit.
            match_limit *= 2
            continue
        yield {"ads_text": ads_text, "upper_bound_time": upper_bound_time, "skip_expression": skip_expression}
        match_limit = page_size


def _extract_integers(attribute: str, ads_text: str) -> list[int]:
    return [int(digits) for digits in re.findall(rf"(?im)^{attribute} = (\d+)$", ads_text)]


def _compute_upper_bound(timestamps: list[int], ad_count: int, now: int) -> int:
    """Return an upper bound for the timestamps of all records that were written before a page with `timestamps`.

    A record is written after its timestamp, usually at once, so the last 5% of the page approximate the write time.
    """
    last_timestamps = [timestamp for timestamp in timestamps[-1 - ad_count // 20 :] if timestamp <= now]
    return max(last_timestamps, default=now) + _MAX_WRITE_DELAY_SECONDS


def _extend_skip_expression(skip_expression: str, ads_text: str, time_attribute: str, ad_count: int) -> str:
    """Return `skip_expression` with a clause that matches the jobs in `ads_text`, but no older job with the same id.

    Return "" if an ad lacks an id or a timestamp, or if the result would be too long.
    """
    cluster_ids, proc_ids, timestamps = (
        _extract_integers(attribute, ads_text) for attribute in ("ClusterId", "ProcId", time_attribute)
    )
    if not len(cluster_ids) == len(proc_ids) == len(timestamps) == ad_count:
        return ""
    # The last job is fetched again, so the log's last page is never empty and always contains its oldest record.
    job_ids = sorted(set(zip(cluster_ids[:-1], proc_ids[:-1], strict=True)))
    id_constraint = " || ".join(id_range.format_constraint() for id_range in _merge_consecutive_clusters(job_ids))
    extended_expression = f"{skip_expression} || {time_attribute} >= {min(timestamps)} && ({id_constraint})"
    return extended_expression if len(extended_expression) < _MAX_CONSTRAINT_LENGTH else ""


def _merge_consecutive_procs(job_ids: list[tuple[int, int]]) -> list[_JobIdRange]:
    """Return one range for each sequence of consecutive proc ids within a cluster. `job_ids` must be sorted."""
    id_ranges: list[_JobIdRange] = []
    for cluster_id, proc_id in job_ids:
        if id_ranges and (id_ranges[-1].last_cluster, id_ranges[-1].last_proc) == (cluster_id, proc_id - 1):
            id_ranges[-1] = id_ranges[-1]._replace(last_proc=proc_id)
        else:
            id_ranges.append(_JobIdRange(cluster_id, cluster_id, proc_id, proc_id))
    return id_ranges


def _merge_consecutive_clusters(job_ids: list[tuple[int, int]]) -> list[_JobIdRange]:
    """Return ranges that cover the sorted `job_ids`, merging consecutive clusters that have the same proc ids."""
    id_ranges: list[_JobIdRange] = []
    for proc_range in _merge_consecutive_procs(job_ids):
        if id_ranges and id_ranges[-1].is_adjacent(proc_range):
            id_ranges[-1] = id_ranges[-1]._replace(last_cluster=proc_range.last_cluster)
        else:
            id_ranges.append(proc_range)
    return id_ranges
