"""Shorthands for reading metrics from `api.usage`."""

from tests.support.ad_builders import map_column_by_key
from userprio import api


def get_usage_totals(**options):
    """Return the total of each metric in the usage report for `options`."""
    return api.usage(**options).facts["total"]


def get_usage_by_key(key="submitter", metric="slot_hours", **options):
    """Return `metric` for each value of `key` in the usage report for `options`."""
    return map_column_by_key(api.usage(by=key, **options).rows, key, metric)


def get_nonzero_usage_by_key(key="submitter", metric="slot_hours", **options):
    """Return the result of `get_usage_by_key` without the values that are zero or unknown."""
    return {name: value for name, value in get_usage_by_key(key, metric, **options).items() if value}
