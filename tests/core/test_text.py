"""Formatting of lists and durations, and line wrapping."""

import pytest

from userprio.core.text import format_duration, format_list, wrap_text


@pytest.mark.parametrize(
    ("item_count", "expected_text"), [(0, ""), (2, "x, x"), (3, "x, x and 1 more"), (1202, "x, x and 1,200 more")]
)
def test_format_list_counts_items_beyond_max_items(item_count, expected_text):
    assert format_list(["x"] * item_count, max_items=2) == expected_text


@pytest.mark.parametrize(
    ("seconds", "expected_text"),
    [(1, "1 second"), (119, "119 seconds"), (120, "2 minutes"), (5400, "90 minutes"), (216_000, "2.5 days")],
)
def test_format_duration_uses_largest_unit_with_at_least_two(seconds, expected_text):
    assert format_duration(seconds) == expected_text


@pytest.mark.parametrize(("seconds", "expected_text"), [(7200, "+2.0 h"), (-150, "-2.5 min"), (-0.2, "+0 s")])
def test_format_duration_abbreviated_and_signed_has_sign_and_symbol(seconds, expected_text):
    assert format_duration(seconds, is_abbreviated=True, is_signed=True) == expected_text


def test_wrap_text_indents_continuation_lines_beyond_first_line():
    assert wrap_text("  one two three", 10) == ["  one two", "    three"]
