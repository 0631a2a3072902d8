"""Helpers for the `replay` tests: recordings of real pools, and ad builders for small synthetic pools."""

import json

from tests.support.ad_builders import FIXTURES, HOUR, T0, format_long_ad, make_job_ad, map_column_by_key
from userprio import api

RECORDINGS_DIRECTORY = FIXTURES / "replay"
FAST_CYCLE_CONFIG = "NEGOTIATOR_INTERVAL = 10\nNEGOTIATOR_CYCLE_DELAY = 1\nCLAIM_WORKLIFE = 0\n"
EQUAL_QUOTA_CONFIG = FAST_CYCLE_CONFIG + "GROUP_NAMES = a, b\nGROUP_QUOTA_a = 2\nGROUP_QUOTA_b = 2\n"


def ingest_recording(recording_name):
    """Ingest the ads and the configuration of `recording_name`."""
    directory = RECORDINGS_DIRECTORY / recording_name
    api.ingest(sorted(directory.glob("*.gz")), config=directory / "groups.conf")


def compute_wait_error(recording_name, rows, wait_key):
    """Return the job-weighted error of column `wait_key` in `rows`, relative to the waits in `recording_name`."""
    facts_by_group = json.loads((RECORDINGS_DIRECTORY / recording_name / "facts.json").read_text())["groups"]
    predicted_hours = map_column_by_key(rows, "group", wait_key)
    error_seconds = sum(
        facts["jobs"] * abs(predicted_hours[group] * HOUR - facts["mean_wait"])
        for group, facts in facts_by_group.items()
    )
    return error_seconds / sum(facts["jobs"] * facts["mean_wait"] for facts in facts_by_group.values())


def make_slot_ads(slot_count, cpus=1, weight=None):
    """Return the text of `slot_count` slot ads, which are partitionable if `cpus` exceeds 1."""
    ad = {"MyType": '"Machine"', "Cpus": cpus, "Memory": 1024, "SlotWeight": weight or cpus, "LastHeardFrom": T0}
    if cpus > 1:
        ad |= {"PartitionableSlot": "true", "TotalSlotCpus": cpus}
    return "".join(format_long_ad(ad | {"Name": f'"slot1@node{index}"'}) + "\n" for index in range(slot_count))


def make_queued_job_ad(cluster_id, group, submit_offset_seconds, wait_seconds, seconds=95, cores=1, **attributes):
    """Return the history ad of a job that was submitted at T0 + `submit_offset_seconds` and ran for `seconds`."""
    submit_time = T0 + submit_offset_seconds
    return make_job_ad(cluster_id, group, submit_time + wait_seconds, seconds, cores, QDate=submit_time, **attributes)
