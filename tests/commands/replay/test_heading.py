"""The heading of `replay` has the result, the proposal and the wait error."""

import pytest

from tests.support.replay_recordings import EQUAL_QUOTA_CONFIG, make_queued_job_ad, make_slot_ads
from userprio import api


@pytest.fixture(autouse=True)
def four_jobs(ingest_ads):
    """Group a runs two of its four jobs at a time, so its mean wait is 51 s. With all four slots, it is 1 s."""
    ingest_ads(make_slot_ads(4), config=EQUAL_QUOTA_CONFIG)
    ingest_ads(
        *(make_queued_job_ad(job_id, "a.u", 0, wait_seconds) for job_id, wait_seconds in enumerate([1, 1, 101, 101], 1))
    )


@pytest.mark.parametrize("arguments", [(), ("--every", "hour")])
def test_heading_with_proposal_starts_with_the_result(run_cli, arguments):
    output = run_cli("replay", "--set", "GROUP_ACCEPT_SURPLUS_a=true", *arguments).out

    assert output.splitlines()[1:4] == [
        "Shorter waits: a (-50 s).",
        "Proposed: GROUP_ACCEPT_SURPLUS_a = true (was unset).",
        "Wait error: 0% (replayed against real waits, under the settings in force).",
    ]


def test_heading_with_ineffective_proposal_reports_no_change():
    assert api.replay(set={"GROUP_ACCEPT_SURPLUS_b": True}).notes[0] == "No group's wait clearly changes."


@pytest.mark.parametrize(
    ("output_format", "has_assumptions"),
    [("table", False), ("markdown", False), ("csv", False), ("json", True), ("html", True)],
)
def test_model_assumptions_appear_only_in_json_and_the_page(run_cli, output_format, has_assumptions):
    result = run_cli("replay", "--format", output_format)

    assert ("In force: a pool of 4 slots" in result.out + result.err) == has_assumptions
