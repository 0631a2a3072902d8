"""Truncate recorded job records at random offsets, as a full disk does, and count the outcomes for the next record.

Usage: python -m tests.tools.truncation_fuzzer TRIAL_COUNT
"""

import functools
import re
import sys
from collections import Counter
from enum import StrEnum
from random import Random
from typing import NamedTuple

from tests.support.ad_builders import BUSY_POOL, read_text
from userprio.commands.ingest.parsing import ParseOptions, parse_job_chunk
from userprio.condor.formats.detection import AdSyntax


class Outcome(StrEnum):
    """The result of parsing the record that follows a truncated one."""

    CORRECT = "correct"
    MISSING = "missing"
    SILENTLY_WRONG_SUBMITTER = "wrong submitter, with no error reported"
    INCORRECT = "incorrect"
    ERROR_REPORTED = "error reported"  # Counted in addition to one of the above.


class ParsedJob(NamedTuple):
    """The fields of a job record that are compared."""

    submitter: str
    exemption_reason: str
    numeric_fields: list[str]
    """Formatted as strings, so that NaN equals NaN."""


class ParseResult(NamedTuple):
    """The jobs in a history, by GlobalJobId, and whether any record was skipped."""

    jobs: dict[str, ParsedJob]
    has_errors: bool


def read_history_records():
    """Return the text of each history record of the recorded pool."""
    text = "".join(map(read_text, sorted(BUSY_POOL.glob("history/history*"))))
    return [record.encode() for record in re.findall(r"(?ms).*?^\*\*\* .*?\n", text)]


def shuffle_attributes(record, random):
    """Return `record` with its attribute lines in an order drawn from `random`."""
    *lines, banner = record.splitlines(keepends=True)
    random.shuffle(lines)
    return b"".join([*lines, banner])


def parse_history(text):
    """Return the `ParseResult` for the bytes `text`."""
    batch = parse_job_chunk(text, ParseOptions(AdSyntax.LONG_WITH_BANNERS, [], is_first_chunk=True)).batch
    records, jobs = batch.records, {}
    columns = (
        records.record_time,
        records.current_start_time,
        records.wall_seconds,
        records.slot_seconds,
        records.slot_weight,
        records.flag,
    )
    for row_index, job_id in enumerate(records.format_global_job_ids(dict(enumerate(batch.schedd_names)))):
        account = batch.accounts[int(records.account_id[row_index])]
        numeric_fields = [str(column[row_index]) for column in columns]
        jobs[job_id] = ParsedJob(account.submitter, account.exemption_reason, numeric_fields)
    return ParseResult(jobs, bool(batch.skipped_records))


def count_outcomes(trial_count, should_shuffle):
    """Return the count of each `Outcome` in `trial_count` trials. `should_shuffle` simulates unsorted ads."""
    random, records, outcome_counts = Random(trial_count), read_history_records(), Counter()
    parse_intact_record = functools.cache(parse_history)
    for _ in range(trial_count):
        record_pair = random.sample(records, 2)
        ((job_id, expected_job),) = parse_intact_record(record_pair[1]).jobs.items()
        first_record, next_record = (
            shuffle_attributes(record, random) if should_shuffle else record for record in record_pair
        )
        jobs, has_errors = parse_history(first_record[: random.randrange(1, len(first_record))] + next_record)
        if jobs.get(job_id) == expected_job:
            outcome_counts[Outcome.CORRECT] += 1
        elif job_id not in jobs:
            outcome_counts[Outcome.MISSING] += 1
        elif jobs[job_id].submitter != expected_job.submitter and not has_errors:
            outcome_counts[Outcome.SILENTLY_WRONG_SUBMITTER] += 1
        else:
            outcome_counts[Outcome.INCORRECT] += 1
        outcome_counts[Outcome.ERROR_REPORTED] += has_errors
    return outcome_counts


def main():
    """Print the outcome counts for sorted and for shuffled ads."""
    for should_shuffle in (False, True):
        print("shuffled attributes:" if should_shuffle else "sorted attributes:")
        for outcome, outcome_count in count_outcomes(int(sys.argv[1]), should_shuffle).most_common():
            print(f"{outcome_count:>8} {outcome}")


if __name__ == "__main__":
    main()
