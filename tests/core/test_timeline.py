"""`Timeline`: which value applies at a timestamp."""

import numpy as np
import pytest

from userprio.core.periods import Period
from userprio.core.timeline import Timeline

TIMELINE = Timeline([(100, "first"), (200, "replaced"), (200, "second"), (300, "third")])


@pytest.mark.parametrize(
    ("timestamp", "expected_value"), [(0, "first"), (199, "first"), (200, "second"), (300, "third"), (999, "third")]
)
def test_find_value_returns_latest_started_value_or_first(timestamp, expected_value):
    assert TIMELINE.find_value(timestamp) == expected_value


def test_find_indices_agrees_with_find_index():
    timestamps = [0, 100, 199, 200, 300, 999]
    assert TIMELINE.find_indices(np.array(timestamps)).tolist() == list(map(TIMELINE.find_index, timestamps))


def test_split_period_clips_subperiods_and_omits_empty_ones():
    assert TIMELINE.split_period(Period(50, 300)) == [(Period(50, 200), "first"), (Period(200, 300), "second")]


def test_empty_timeline_has_no_value_and_no_subperiods():
    assert Timeline().find_value(100) is None
    assert Timeline().split_period(Period(0, 100)) == []
