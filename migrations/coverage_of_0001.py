"""The part of revision 0002 that works out each schedd's coverage from the records and open gaps of format 0001."""

import itertools
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

Row = dict[str, Any]

_FOREVER = 7_258_118_400
_HISTORY = 3
_FIRST_RECORDS, _LAST_RECORDS = 10, 200
_MOST_STEPS_APART = 4
_START = "coalesce(first_start, start, time)"
_ASKED = "schedd "


def tables(connection: sa.Connection, old: dict[str, list[Any]]) -> dict[str, list[Row]]:
    """Return the rows of the new tables, given those of the old ones. The records have been converted."""
    schedds = [_Schedd(connection, row, old) for row in old["schedds"]]
    # Paths now bear their host's name, and "the local queue" was a name that all access points shared.
    sources = [row for row in old["sources"] if row.place.startswith((_ASKED, "negotiator "))]
    return {
        "schedds": [schedd.row() for schedd in schedds],
        "reaches": [reach for schedd in schedds for reach in schedd.reaches()],
        "cursors": [cursor for schedd in schedds for cursor in schedd.cursors()],
        "files": [_only(row, "fingerprint position seam lines") for row in old["files"]],
        "sources": [_only(row, "place read_at error") for row in sources],
    }


def _only(row: Any, columns: str) -> Row:
    return {name: getattr(row, name) for name in columns.split()}


class _Schedd:
    """Format 0001 let one date in the future move a schedd's clock. Here such a date moves nothing."""

    def __init__(self, connection: sa.Connection, row: Any, old: dict[str, list[Any]]) -> None:
        self._connection, self._old, self._name = connection, row, row.name
        self._trails, self._gaps, self._files = (
            [each for each in old[name] if each.schedd == row.name] for name in ("trails", "gaps", "files")
        )
        self._answering = {source.place for source in old["sources"] if not source.error}
        self._horizon = int(time.time()) + 3600
        self._records = f"FROM records WHERE schedd = {row.id:d} AND time <= {self._horizon}"
        self._history = f"{self._records} AND kind = {_HISTORY}"
        [(self._earliest, self._newest)] = self._select(f"min({_START}), max(time) {self._history}")

    def _select(self, query: str) -> list[Any]:
        return list(self._connection.execute(sa.text(f"SELECT {query}")))

    def row(self) -> Row:
        """A queue was read together with its history by the schedd's own answer, or by a run on the access point."""
        read = self._old.queue_read if (self._old.queue_read or 0) <= self._horizon else None
        was_local = "the local queue" in self._answering and self._trails
        together = was_local or f"{_ASKED}{self._name}" in self._answering
        known = {"id": self._old.id, "name": self._name, "queue_read": read, "read_through": read if together else None}
        return known | {"habits": "{}", "is_new": False, "usual_length": 0, "longest_length": 0}

    def cursors(self) -> Iterator[Row]:
        """Whether a cap cut an answer short was not kept. With the lowest, the history is fetched once more."""
        for trail in self._trails:
            if trail.place == f"{_ASKED}{self._name}":
                ids, epoch = json.loads(trail.marker)
                read_to = min(trail.newest, self._newest or 0)
                marker = {"newest_ids": ids, "read_to": read_to, "newest_epoch": epoch, "cut_at_cap": 1}
                yield {"schedd": self._name, "marker": json.dumps(marker)}

    def reaches(self) -> Iterator[Row]:
        [(earliest, newest)] = self._select(f"min({_START}), max(time) {self._records} AND kind <> {_HISTORY}")
        if newest is not None:
            yield self._reach("unfinished", newest, newest) | {"kind": "unfinished", "earliest_start": earliest}
        if self._newest is None:
            return
        first = self._select(f"time, {_START} AS start {self._history} ORDER BY 1, 2 LIMIT {_FIRST_RECORDS}")
        begins = min([first[-1].time, *(gap.start_time for gap in self._gaps)])
        oldest, *later = self._between_gaps(begins)
        opening = {"first_start": first[0].start, "earliest_start": self._earliest, "holds_first_job": self._is_new()}
        yield from (oldest | opening, *later)

        # A file that is still being written goes on from its newest job.
        ends = {file.fingerprint: file.newest or 0 for file in sorted(self._files, key=lambda file: file.newest or 0)}
        for fingerprint, end in ends.items():
            within = min(max(end, begins), self._newest)
            yield self._reach(fingerprint, within, within)

    def _is_new(self) -> bool:
        """A queue that was set up afresh has a cluster 1 too, but not as its oldest job."""
        [oldest] = self._select(f"cluster {self._history} ORDER BY stamp, cluster LIMIT 1")
        return bool(oldest.cluster == 1)

    def _between_gaps(self, begins: int) -> Iterator[Row]:
        """A schedd's history is whole from its first records to its newest, but for its open gaps."""
        gaps = sorted((gap.start_time, min(gap.end_time, self._newest)) for gap in self._gaps)
        gaps = [(start, end) for start, end in gaps if start < end]
        for start, end in gaps:
            if start >= begins:
                # With a step, the file that came next can close the gap. It must not close by itself.
                yield self._stretch(begins, start, longest_step=(end - start - 1) // _MOST_STEPS_APART)
            begins = max(begins, end)
        yield self._stretch(begins, self._newest, longest_step=_FOREVER)

    def _stretch(self, begins: int, ends: int, longest_step: int) -> Row:
        last = self._select(f"time {self._history} AND time <= {ends:d} ORDER BY time DESC LIMIT {_LAST_RECORDS}")
        steps = [later.time - earlier.time for later, earlier in itertools.pairwise(last)]
        step = min(statistics.median_low(steps), longest_step) if steps else None
        return self._reach(f"{self._name} from {begins}", begins, ends) | {"step": step}

    def _reach(self, source: str, begins: int, ends: int) -> Row:
        first_ends = " ".join([str(begins)] * _FIRST_RECORDS)
        known = {"schedd": self._name, "source": source, "kind": "file", "first_ends": first_ends, "ends": ends}
        unknown = {"first_start": _FOREVER, "earliest_start": _FOREVER, "holds_first_job": False, "step": None}
        return known | unknown | {"records": _FIRST_RECORDS, "steps": "[]"}
