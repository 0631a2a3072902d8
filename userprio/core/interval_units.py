"""The names of calendar units, apart from `periods` so that `--help` need not load that module."""

CALENDAR_UNITS = ("day", "week", "month", "quarter", "year", "fiscal-year")
INTERVAL_UNITS = ("hour", *CALENDAR_UNITS)
"""The values of `--every`."""
