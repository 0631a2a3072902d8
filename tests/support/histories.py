"""Builds histories of consecutive one-hour jobs, and extracts their periods and hours from `status` and `report`."""

from tests.support.ad_builders import DAY, HOUR, T0, make_job_ad
from userprio import api

AB_CONFIG = "GROUP_NAMES = a b\nGROUP_QUOTA_a = 1\nGROUP_QUOTA_b = 1\n"


def make_global_job_id(schedd, cluster_id):
    """Return the GlobalJobId attribute that assigns the job `cluster_id` to `schedd`."""
    return {"GlobalJobId": f'"{schedd}#{cluster_id}.0#1700000000"'}


def make_hourly_jobs(start_hour, end_hour, group="a.u", schedd="ap1", origin=T0, cluster=5000, **attributes):
    """Return a job ad for each hour in `range(start_hour, end_hour)` after `origin`, with ids from `cluster` + hour."""
    return "".join(
        make_job_ad(
            cluster + hour, group, origin + hour * HOUR, **make_global_job_id(schedd, cluster + hour), **attributes
        )
        for hour in range(start_hour, end_hour)
    )


def make_daily_jobs(start_day, end_day, *arguments, **options):
    """Return the result of `make_hourly_jobs` for the days in `range(start_day, end_day)`."""
    return make_hourly_jobs(24 * start_day, 24 * end_day, *arguments, **options)


def get_status_periods(kind="gap", schedd="ap1", origin=T0, **options):
    """Return the start and end, in hours after `origin`, of each `status` row of `kind` for `schedd`."""
    rows = [row for row in api.status(**options).rows if (row["kind"], row["name"]) == (kind, schedd)]
    return [tuple((row[key].timestamp() - origin) / HOUR for key in ("start", "end")) for row in rows]


def make_day_range(start_day, end_day, origin=T0):
    """Return the `since` and `until` options for the days in `range(start_day, end_day)` after `origin`."""
    return {"since": origin + start_day * DAY, "until": origin + end_day * DAY}


def get_report_hours(group, *metric_names, **options):
    """Return the `NAME_hours` value of `group` in `report` for each of `metric_names`."""
    row = api.report(group=group, **options).rows[0]
    return [row[f"{metric_name}_hours"] for metric_name in metric_names]
