"""A job that no schedd response contained always leaves a gap, even if the timestamps of its neighbors are equal."""

import io
import json
import os
from random import Random

import pytest

from tests.support.ad_builders import HOUR, T0, make_job_ad
from tests.support.histories import get_status_periods, make_global_job_id
from userprio import api
from userprio.commands.ingest.schedds import ScheddResponseIngester, load_history_cursor
from userprio.commands.ingest.session import IngestSession
from userprio.condor.pool.responses import HistoryPage, QueueResponse, Response, ScheddAdvertisement
from userprio.store.database import open_writer

UNLIMITED = 1000
"""More jobs than any of these tests creates."""


class FakeSchedd:
    """Responds as the worker process does: from the newest job back to the cursor's job, or to `history_limit`."""

    def __init__(self, page_size=UNLIMITED):
        self.history_limit = UNLIMITED
        self.page_size = page_size
        self.history = []
        self.finished_count = 0
        self.now = T0 + HOUR

    def finish_jobs(self, job_count, delay_seconds=0):
        """Advance the clock by `delay_seconds`, and append `job_count` jobs that all end in that second."""
        self.now += delay_seconds
        first_cluster_id = 100 + self.finished_count
        for cluster_id in range(first_cluster_id, first_cluster_id + job_count):
            ad_text = make_job_ad(
                cluster_id, start=self.now - 60, seconds=60, banner=False, **make_global_job_id("ap1", cluster_id)
            )
            self.history.append((f"ap1#{cluster_id}.0#1700000000", ad_text))
        self.finished_count += job_count

    def rotate_history(self, retained_count):
        """Delete all but the newest `retained_count` jobs."""
        self.history = self.history[-retained_count:]

    def _iter_newest_ads(self, since_expression):
        for job_id, ad_text in self.history[::-1][: self.history_limit]:
            if since_expression and job_id in since_expression:
                return
            yield ad_text

    def _build_response(self, cursor):
        history_ranges = cursor.build_ranges()
        is_limit_increased = cursor.truncation_limit and self.history_limit > cursor.truncation_limit
        ad_texts = list(self._iter_newest_ads(None if is_limit_increased else history_ranges[0].since_expression))
        response_parts = [QueueResponse("ap1", self.now, {"HISTORY_HELPER_MAX_HISTORY": str(self.history_limit)}, "")]
        skip_expression = ""
        while len(ad_texts) > self.page_size:  # Jobs with nearly equal timestamps are paged by their ids.
            skip_expression += "|"
            response_parts.append(HistoryPage(0, "".join(ad_texts[: self.page_size]), self.now, skip_expression))
            ad_texts = ad_texts[self.page_size - 1 :]
        response_parts.append(HistoryPage(0, "".join(ad_texts), None, skip_expression))
        json_lines = "".join(json.dumps(response_part._asdict()) + "\n" for response_part in response_parts)
        return Response(io.BytesIO(json_lines.encode()), history_ranges, None)

    def ingest_response(self, is_rescan=False):
        with open_writer(None) as connection:
            session = IngestSession(connection, self.now, None, "", is_dry_run=False, is_rescan=is_rescan)
            cursor = load_history_cursor(session, "ap1")
            advertisement = ScheddAdvertisement(False, [], [])
            ScheddResponseIngester(session, self._build_response(cursor), cursor, advertisement).ingest()
            session.finalize()

    def count_missing_jobs(self):
        return self.finished_count - api.status().facts["jobs"]


def has_gap():
    return bool(get_status_periods())


def drop_jobs_by_rotation(schedd):
    schedd.rotate_history(5)


def drop_jobs_by_history_limit(schedd):
    schedd.history_limit = 5


def make_schedd_with_one_second_gap(drop_jobs):
    """Return a schedd after ingesting only the newest 5 of 20 jobs that end in the second of the last job read."""
    schedd = FakeSchedd()
    schedd.finish_jobs(12)
    schedd.finish_jobs(3, delay_seconds=60)
    schedd.ingest_response()
    schedd.finish_jobs(20)
    drop_jobs(schedd)
    schedd.ingest_response()
    assert schedd.count_missing_jobs() == 15
    assert has_gap()
    return schedd


@pytest.mark.parametrize("drop_jobs", [drop_jobs_by_rotation, drop_jobs_by_history_limit])
@pytest.mark.parametrize("is_rescan", [False, True])
@pytest.mark.parametrize(("new_job_count", "delay_seconds"), [(0, 0), (2, 0), (2, 1), (2, 300)])
def test_later_response_does_not_close_one_second_gap(drop_jobs, is_rescan, new_job_count, delay_seconds):
    schedd = make_schedd_with_one_second_gap(drop_jobs)
    schedd.finish_jobs(new_job_count, delay_seconds)
    schedd.ingest_response(is_rescan)
    assert schedd.count_missing_jobs() == 15
    assert has_gap()


def test_gap_closes_only_when_response_has_its_preceding_job():
    schedd = make_schedd_with_one_second_gap(drop_jobs_by_history_limit)
    for history_limit, expected_missing_count in (12, 8), (19, 1), (UNLIMITED, 0):
        schedd.history_limit = history_limit
        schedd.ingest_response()
        assert schedd.count_missing_jobs() == expected_missing_count
        assert has_gap() == bool(expected_missing_count)


def test_rescan_with_last_read_job_before_last_page_leaves_no_gap():
    schedd = FakeSchedd(page_size=5)
    schedd.finish_jobs(20)
    schedd.ingest_response()
    schedd.finish_jobs(2, delay_seconds=60)
    schedd.ingest_response(is_rescan=True)
    assert schedd.count_missing_jobs() == 0
    assert not has_gap()


@pytest.mark.parametrize("seed", range(int(os.environ.get("USERPRIO_TEST_ANSWERS", 25))))
def test_random_responses_with_missing_jobs_always_leave_gap(seed):
    rng = Random(seed)
    schedd = FakeSchedd(page_size=rng.choice([5, UNLIMITED]))
    schedd.finish_jobs(3)
    schedd.ingest_response()
    is_lossless = True
    for _ in range(6):
        for _ in range(rng.randint(0, 2)):
            schedd.finish_jobs(rng.randint(1, 12), delay_seconds=rng.choice([0, 0, 0, 1, 2, 90]))
        retained_count = rng.choice([UNLIMITED, UNLIMITED, 15, 4])
        schedd.history_limit = rng.choice([UNLIMITED, UNLIMITED, 14, 3])
        schedd.rotate_history(retained_count)
        schedd.ingest_response(is_rescan=rng.random() < 0.3)
        is_lossless &= retained_count == schedd.history_limit == UNLIMITED
        if schedd.count_missing_jobs():
            assert has_gap()
        if is_lossless:
            assert not has_gap()
