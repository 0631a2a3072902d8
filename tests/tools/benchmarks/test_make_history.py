"""Tests of the benchmark's history generator."""

import itertools
from random import Random

import pytest

from tests.tools.benchmarks.make_history import DAY, Submitter, generate_jobs, write_history


@pytest.mark.parametrize(("attribute_order", "expected_share"), [("sorted", 1), ("hashed", 0.5)])
def test_attribute_order_determines_share_of_ascending_names(tmp_path, attribute_order, expected_share):
    jobs = generate_jobs(Random(1), 1, [Submitter("alice", "physics")], 100 * DAY, 101 * DAY)
    write_history(tmp_path / "history", jobs, attribute_order)

    *attribute_lines, _ = (tmp_path / "history").read_text().splitlines()
    names = [line.partition(" ")[0].lower() for line in attribute_lines]
    ascending_count = sum(name < next_name for name, next_name in itertools.pairwise(names))
    assert ascending_count / (len(names) - 1) == pytest.approx(expected_share, abs=0.15)
