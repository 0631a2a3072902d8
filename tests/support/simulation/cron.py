"""The times at which cron reads each schedd's spool, and the records that it therefore never reads."""

import math
from bisect import bisect_left

from tests.support.simulation.settings import DAY, HOUR


def generate_cron_times(rng, settings, end_time):
    """Return times at a regular interval, each delayed by a few seconds. The last is after `end_time`."""
    interval_seconds = round(settings.cron_interval_hours * HOUR)
    run_count = math.ceil((end_time - settings.start_time) / interval_seconds)
    return [settings.start_time + (index + 1) * interval_seconds + rng.randint(1, 9) for index in range(run_count)]


def generate_outages(rng, settings):
    """Return the (start, end) of each period in which cron does not read one schedd. The periods may overlap."""
    retained_record_count = settings.records_per_file * (settings.max_rotations + 1)
    retention_seconds = retained_record_count / (settings.jobs_per_day / settings.schedd_count) * DAY
    outages = []
    for _ in range(settings.outage_count):
        start = settings.start_time + rng.randrange(settings.submission_seconds)
        outages.append((start, start + round(retention_seconds * settings.max_outage_factor * rng.uniform(0.1, 1))))
    return sorted(outages)


def exclude_outages(cron_times, outages):
    """Return the `cron_times` outside `outages`, and always the last, so that every record is either read or lost."""
    read_times = [
        cron_time for cron_time in cron_times[:-1] if not any(start <= cron_time < end for start, end in outages)
    ]
    return read_times + cron_times[-1:]


def find_unread_records(log, read_times):
    """Return the records of `log` that were written after the last of `read_times` before their file expired."""
    unread_records = []
    for file in log.files:
        if file.expiration_time is not None:
            earlier_read_times = read_times[: bisect_left(read_times, file.expiration_time)]
            read_record_count = len(file.get_records(earlier_read_times[-1])) if earlier_read_times else 0
            unread_records += file.records[read_record_count:]
    return unread_records
