"""The types of an incremental schedd query: the stored cursor, the history ranges to request, and the response."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from userprio.condor.addresses import find_flocked_in_pools, split_addresses
from userprio.core.classad_values import Ad, format_classad_value
from userprio.core.errors import Error
from userprio.core.jobs.accounts import ScheddConfig, normalize_pool_address

HISTORY_PATH_KNOBS = ("HISTORY", "JOB_EPOCH_HISTORY", "PER_JOB_HISTORY_DIR")
SCHEDD_QUERY_KNOB_PATTERN = "(?i)" + "|".join(
    [
        *HISTORY_PATH_KNOBS,
        "HISTORY_HELPER_MAX_HISTORY",
        "ACCOUNTING_DOMAIN",
        "UID_DOMAIN",
        "FLOCK_TO",
        "FLOCK_COLLECTOR_HOSTS",
    ]
)
HISTORY_LOG, EPOCH_LOG = "history", "epochs"

_EPOCH_TOLERANCE_SECONDS = 300  # Many shadows append to the epoch log, so its timestamps are only roughly sorted.


class HistoryRange(NamedTuple):
    """A range of a log that remains to be fetched, from its newest record backward.

    The field order is stored in `HistoryCursor.pending_ranges`, and the field names are keys of the worker's request.
    """

    log_name: str
    """`HISTORY_LOG` or `EPOCH_LOG`."""
    since_expression: str | None
    """A ClassAd expression that stops the scan. The first record that matches is not returned."""
    last_read_job_id: str | None = None
    """The GlobalJobId of the range's oldest record, unless records have been lost."""
    read_until_time: int = 0
    """The time up to which the log had been read when the range was created."""
    upper_bound_time: int | None = None
    """An upper bound for the timestamps of the unfetched records. None until the first page is received."""
    fetched_count: int = 0
    skip_expression: str = ""
    """Constraint clauses that match the fetched jobs whose timestamps do not exceed `upper_bound_time`."""
    has_reached_cursor: bool = False
    """Whether the pages so far extend back to the previously read records."""


class HistoryCursor(NamedTuple):
    """The position up to which a schedd's logs have been fetched. The field names are stored as JSON keys."""

    newest_job_ids: Sequence[str] = ()
    """The GlobalJobIds of up to two of the newest fetched history records, newest first."""
    read_until_time: int = 0
    newest_epoch_time: int = 0
    truncation_limit: int | None = None
    """HISTORY_HELPER_MAX_HISTORY when a response was incomplete. If the knob is raised, all history is refetched."""
    pending_ranges: Sequence[HistoryRange] = ()
    gap_start_by_job_id: Mapping[str, int] = frozendict()
    """For each gap, the id of the last job read before it, and the time up to which the history had then been read."""

    @classmethod
    def from_json(cls, text: str) -> HistoryCursor:
        """Return the cursor that `to_json` serialized as `text`."""
        cursor = cls(**json.loads(text))
        return cursor._replace(pending_ranges=[HistoryRange(*fields) for fields in cursor.pending_ranges])

    def to_json(self) -> str:
        """Return the cursor as a JSON object."""
        return json.dumps(self._asdict())

    def build_ranges(self) -> list[HistoryRange]:
        """Return the ranges to request next: new history, `pending_ranges`, and new epochs.

        The history scan stops at the second newest known job. The response then ends with the newest known job, which
        proves that no record was missed.
        """
        newest_job_id, second_newest_job_id = [*self.newest_job_ids, None, None][:2]
        since_expression = None
        if second_newest_job_id:
            since_expression = f"GlobalJobId =?= {format_classad_value(second_newest_job_id)}"
        history_range = HistoryRange(HISTORY_LOG, since_expression, newest_job_id, self.read_until_time)
        epoch_range = HistoryRange(EPOCH_LOG, f"EpochWriteDate < {self.newest_epoch_time - _EPOCH_TOLERANCE_SECONDS}")
        return [history_range, *self.pending_ranges, epoch_range]


class QueueResponse(NamedTuple):
    """The first part of a schedd's response: its knobs and its queue."""

    schedd_name: str
    query_time: int
    knobs: Mapping[str, str]
    """Empty if the schedd's configuration could not be fetched."""
    ads_text: str
    """The job ads in long format."""

    def get_knob(self, knob_name: str) -> str:
        """Return the value of `knob_name`, which must be in upper case, or "" if it is not set."""
        return next((value for name, value in self.knobs.items() if name.upper() == knob_name), "")

    @property
    def history_limit(self) -> int | None:
        """The maximum number of records in one history response, or None if it is unknown."""
        limit_text = self.get_knob("HISTORY_HELPER_MAX_HISTORY")
        return int(limit_text) if limit_text.isdigit() else None

    @property
    def flock_targets(self) -> list[str] | None:
        """The collectors to which the schedd flocks, or None if its configuration is unknown."""
        if not self.knobs:
            return None
        return split_addresses(self.get_knob("FLOCK_TO")) + split_addresses(self.get_knob("FLOCK_COLLECTOR_HOSTS"))

    def update_schedd_config(self, old_config: ScheddConfig) -> ScheddConfig:
        """Return `old_config` with the schedd's current accounting domain and flock targets.

        Former flock targets are retained, because stored runs still refer to them.
        """
        if self.flock_targets is None:
            return old_config
        accounting_domain = self.get_knob("ACCOUNTING_DOMAIN")
        if accounting_domain == self.get_knob("UID_DOMAIN"):
            accounting_domain = ""
        all_targets = sorted({*map(normalize_pool_address, self.flock_targets), *(old_config.flock_to or ())})
        return old_config._replace(accounting_domain=accounting_domain, flock_to=all_targets)


class ScheddAdvertisement(NamedTuple):
    """A schedd's entry in the collector of the queried pool."""

    is_new: bool
    schedd_collectors: list[str]
    """The addresses in the schedd's CollectorHost."""
    pool_collectors: list[str]
    """The addresses of the queried pool's collectors."""

    def update_schedd_config(self, queue: QueueResponse, old_config: ScheddConfig) -> ScheddConfig:
        """Return `old_config` with the schedd's names for the queried pool, which are None unless it flocks there."""
        local_pool_names = find_flocked_in_pools(
            self.pool_collectors, self.schedd_collectors, queue.flock_targets, old_config.local_pool_names
        )
        return old_config._replace(local_pool_names=local_pool_names)


class HistoryPage(NamedTuple):
    """One page of a `HistoryRange`, with the values from which the range resumes."""

    range_index: int
    """An index into `Response.history_ranges`."""
    ads_text: str
    upper_bound_time: int | None
    """The upper bound for the rest of the range, or None if this is its last page."""
    skip_expression: str


class Response(NamedTuple):
    """A schedd's response, buffered in `file` as JSON lines. If there is an `error`, it may end at any byte."""

    file: IO[bytes]
    history_ranges: list[HistoryRange]
    error: Error | None

    def iter_parts(self) -> Iterator[QueueResponse | HistoryPage]:
        """Yield the queue and each complete page. Then close `file`, and raise `error` if there is one."""
        with self.file:
            self.file.seek(0)
            for line in self.file:
                is_complete_part = line.startswith(b'{"') and line.endswith(b"}\n")
                if is_complete_part:
                    yield _parse_response_part(json.loads(line))
        if self.error:
            raise self.error


def get_schedd_collectors(schedd_ad: Ad) -> list[str]:
    """Return the addresses in the CollectorHost attribute of `schedd_ad`."""
    collector_host = schedd_ad.get("CollectorHost")
    return split_addresses(collector_host) if isinstance(collector_host, str) else []


def _parse_response_part(fields: dict[str, Any]) -> QueueResponse | HistoryPage:
    if "range_index" in fields:
        return HistoryPage(**fields)
    return QueueResponse(**fields)
