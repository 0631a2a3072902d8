"""Usage of a parallel job with several procs. The ads have the attributes that a real schedd sets."""

import itertools

import pytest

from tests.support.ad_builders import HOUR, T0, make_job_ad, make_running_ad
from tests.support.usage_queries import get_usage_totals

PRIMARY_PROC = frozendict(JobUniverse=11, MaxHosts=1)
SECONDARY_PROC = frozendict(
    {"JobUniverse": 11, "MaxHosts": 2, "RequestCpus": 4, "ProcId": 1, "NumJobStarts": 0}
    # The schedd sets dates and slot attributes only in proc 0.
    | dict.fromkeys(["JobCurrentStartDate", "JobStartDate", "ShadowBday", "NumShadowStarts"])
    | dict.fromkeys(["MachineAttrSlotWeight0", "CpusProvisioned"])
)
TOTAL_SLOT_WEIGHT = 1 + 2 * 4

QUEUE_ADS = make_running_ad(7, seconds=HOUR, **PRIMARY_PROC) + make_running_ad(
    7, seconds=HOUR, GlobalJobId='"ap#7.1#1700000001"', **SECONDARY_PROC
)
HISTORY_AD = make_job_ad(7, seconds=3 * HOUR, banner=False, **PRIMARY_PROC)


def test_secondary_proc_in_queue_is_charged(ingest_ads):
    ingest_ads(QUEUE_ADS)
    assert get_usage_totals()["slot_hours"] == TOTAL_SLOT_WEIGHT


@pytest.mark.parametrize(
    "file_texts",
    [[QUEUE_ADS + HISTORY_AD], *itertools.permutations([QUEUE_ADS, HISTORY_AD]), [QUEUE_ADS, HISTORY_AD, QUEUE_ADS]],
)
def test_secondary_proc_in_any_ingest_order_ends_with_proc_0(ingest_ads, switch_database, file_texts):
    summaries = [ingest_ads(text) for text in file_texts]
    assert [summary.doubtful for summary in summaries] == [0] * len(file_texts)
    assert sum(summary.jobs for summary in summaries) == 2
    assert get_usage_totals()["slot_hours"] == 3 * TOTAL_SLOT_WEIGHT
    assert get_usage_totals(since=T0 + 2 * HOUR)["slot_hours"] == TOTAL_SLOT_WEIGHT


def test_job_with_reused_cluster_id_does_not_end_secondary_proc(ingest_ads):
    ingest_ads(QUEUE_ADS, make_job_ad(7, seconds=5 * HOUR, banner=False, GlobalJobId='"ap#7.0#1600000000"'))
    assert get_usage_totals()["slot_hours"] == TOTAL_SLOT_WEIGHT + 5


@pytest.mark.parametrize(("committed_hours", "expected_hours"), [(5, 0), (4, 3 * 2 * 1), (0, 3 * 2 * 5)])
def test_waste_of_parallel_job_counts_committed_time_on_every_node(ingest_ads, committed_hours, expected_hours):
    """The job has 3 nodes of 2 cores for 5 hours. HTCondor reports the totals of one node."""
    ingest_ads(
        make_job_ad(
            7, seconds=5 * HOUR, cores=2, JobUniverse=11, MaxHosts=3, CommittedSlotTime=2 * committed_hours * HOUR
        )
    )
    assert get_usage_totals()["wasted_slot_hours"] == expected_hours


def test_waste_of_secondary_proc_counts_committed_time_on_every_node(ingest_ads):
    ingest_ads(QUEUE_ADS, make_job_ad(7, seconds=3 * HOUR, banner=False, CommittedSlotTime=2 * HOUR, **PRIMARY_PROC))
    assert get_usage_totals()["wasted_slot_hours"] == (3 - 2) * TOTAL_SLOT_WEIGHT
