"""The absolute and relative time formats that `--since`, `--until` and `--at` accept."""

import pytest

from tests.support.ad_builders import (
    parse_utc_time,
)
from userprio.core.periods import Calendar, to_local_datetime
from userprio.core.time_parsing import parse_calendar_time, parse_time_zone


@pytest.mark.parametrize(
    ("text", "expected_time"),
    [
        *(
            (text, "2026-03-01T00:00")
            for text in ("2026-03", "2026/3/1", "20260301", "1 March 2026", "Mar 1, 2026", "1772319600")
        ),
        ("2026-03-01 14:30", "2026-03-01T14:30"),
        ("2026-03-01t13:30z", "2026-03-01T14:30"),
        ("2026Q2", "2026-04-01T00:00"),
        ("yesterday", "2026-03-09T00:00"),
        ("last Tuesday", "2026-03-03T00:00"),
        ("last-month", "2026-02-01T00:00"),
        ("2 hours ago", "2026-03-10T11:00"),
    ],
)
def test_parse_time_in_supported_format_returns_local_time(text, expected_time):
    zone = parse_time_zone("Europe/Berlin")
    timestamp = parse_calendar_time(text, parse_utc_time("2026-03-10T12:00"), Calendar(zone))
    assert to_local_datetime(timestamp, zone).isoformat()[:16] == expected_time
