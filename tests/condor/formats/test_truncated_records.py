"""A record that a full disk truncated is skipped, and the next record is not affected."""

import pytest

from tests.support.ad_builders import HOUR, make_epoch_ad, make_job_ad, map_column_by_key
from tests.tools.truncation_fuzzer import Outcome, count_outcomes, parse_history
from userprio import api

SUBMIT_TIME_ATTRIBUTES = (
    "CompletionDate = 0\nRemoteWallClockTime = 0.000000\nCumulativeSlotTime = 0\nNumShadowStarts = 0\nJobStatus = 1\n"
)


def load_slot_hours_by_submitter():
    return map_column_by_key(api.usage(by="submitter").rows, "submitter", "slot_hours")


@pytest.mark.parametrize("make_record", [make_job_ad, make_epoch_ad])
def test_parse_with_record_truncated_at_any_offset_recovers_next_record(make_record):
    record, next_record = make_record(1).encode(), make_record(2, "b.v", seconds=5 * HOUR).encode()
    ((job_id, expected_job),) = parse_history(next_record).jobs.items()
    for offset in range(1, len(record) - 1):
        jobs, has_errors = parse_history(record[:offset] + next_record)
        assert jobs.get(job_id) == expected_job, record[:offset][-30:]
        assert has_errors, record[:offset][-30:]


@pytest.mark.parametrize("should_shuffle", [False, True])
def test_parse_with_randomly_truncated_real_records_recovers_99_percent(should_shuffle):
    trial_count = 600
    outcome_counts = count_outcomes(trial_count, should_shuffle)
    assert outcome_counts[Outcome.CORRECT] >= 0.99 * trial_count
    assert outcome_counts[Outcome.SILENTLY_WRONG_SUBMITTER] <= 0.005 * trial_count


def test_ingest_with_truncated_record_reports_its_line_number_once(run_cli, write_file):
    record = make_job_ad(1)
    fragment = record[: record.index("RemoteWall") + 25]
    path = write_file("history", make_job_ad(3, "c.w"), fragment, make_job_ad(2, "b.v", seconds=5 * HOUR))
    first_result = run_cli("ingest", path)
    assert first_result.code == 3
    assert f"history:{len(make_job_ad(3).splitlines()) + 1}: " in first_result.err
    assert run_cli("ingest", path).code == 0
    assert load_slot_hours_by_submitter() == {"b.v@x": 5, "c.w@x": 1}


def test_ingest_with_two_consecutive_fragments_stores_next_record(ingest_ads):
    assert ingest_ads(make_job_ad(1)[:200], make_job_ad(2, "c.w")[:300], make_job_ad(3, "b.v")).skipped
    assert load_slot_hours_by_submitter() == {"b.v@x": 1}


def test_ingest_with_fragment_before_ungrouped_job_does_not_charge_fragment_group(ingest_ads):
    assert ingest_ads(make_job_ad(1)[:200], make_job_ad(2, None)).skipped == 1
    assert load_slot_hours_by_submitter() == {"alice@x": 1}


@pytest.mark.parametrize("has_leading_duplicates", [True, False])
def test_ingest_with_duplicate_attributes_of_old_version_reports_no_truncation(ingest_ads, has_leading_duplicates):
    """HTCondor 7.4 wrote the attributes of the cluster ad, and then those of the proc ad."""
    *lines, banner = make_job_ad(1).splitlines(keepends=True)
    constant_text = "".join(line for line in lines if line.startswith(("Acc", "ClusterId", "MyType", "Owner", "User")))
    proc_text = "".join(line for line in reversed(lines) if line not in constant_text)
    if has_leading_duplicates:
        cluster_text = SUBMIT_TIME_ATTRIBUTES + constant_text
    else:
        cluster_text = constant_text + SUBMIT_TIME_ATTRIBUTES
    assert not ingest_ads(cluster_text, proc_text, banner).warnings
    assert load_slot_hours_by_submitter() == {"a.u@x": 1}


@pytest.mark.parametrize(
    "value", ['"x\\" AccountingGroup = \\"b.v"', "[ a = 1; b = [ c = 2 ] ]", '{ "a = b", [ x = 1 ] }']
)
def test_ingest_with_assignment_inside_value_reports_no_truncation(ingest_ads, value):
    assert not ingest_ads(make_job_ad(1, Args=value, Zzz=value)).warnings
    assert load_slot_hours_by_submitter() == {"a.u@x": 1}
