"""Write the HTCondor files in fixtures/demo/ from the scenario in tests/support/demo/scenario.py.

python -m tests.tools.make_demo
"""

import lzma

from tests.support.ad_builders import FIXTURES, format_long_ad
from tests.support.demo.accountant import iter_accountant_dumps
from tests.support.demo.negotiator import DEMO_SETTINGS, simulate_demo_jobs
from tests.support.demo.scenario import CORES_PER_MACHINE, CURRENT_TIME, MACHINE_COUNT, SCHEDD_NAMES, START_TIME
from tests.support.simulation.ads import format_queue_ad
from tests.support.simulation.logs import build_epoch_log, build_history_log

DEMO_DIRECTORY = FIXTURES / "demo"


def build_demo_files(jobs):
    """Return the uncompressed text of each demo file for `jobs`, by file name."""
    texts_by_name = {"userprio.ads.xz": "".join(iter_accountant_dumps(jobs)), "slots.ads": _format_slot_ads()}
    for schedd_name in SCHEDD_NAMES:
        schedd_jobs = [job for job in jobs if job.schedd == schedd_name]
        queued_jobs = [job for job in schedd_jobs if job.submit_time <= CURRENT_TIME < job.end_time]
        # The epoch ad of a job with one run adds nothing to its history ad.
        restarted_jobs = [job for job in schedd_jobs if len(job.runs) > 1]
        host_name = schedd_name.partition(".")[0]
        texts_by_name |= {
            f"{host_name}.history.xz": build_history_log(schedd_jobs, DEMO_SETTINGS).get_text(until=CURRENT_TIME),
            f"{host_name}.epochs.xz": build_epoch_log(restarted_jobs, DEMO_SETTINGS).get_text(until=CURRENT_TIME),
            f"{host_name}.queue.xz": "".join(format_queue_ad(job, CURRENT_TIME) for job in queued_jobs),
        }
    return texts_by_name


def _format_slot_ads():
    """Return the output of `condor_status -l` before the first job started."""
    common_attributes = {
        "Cpus": CORES_PER_MACHINE,
        "GPUs": 4,
        "LastHeardFrom": START_TIME,
        "Memory": 163840,
        "MyType": '"Machine"',
        "PartitionableSlot": "true",
        "SlotWeight": "Cpus",
    }
    slot_names = [f'"slot1@node{node_number:02}.example.org"' for node_number in range(1, MACHINE_COUNT + 1)]
    return "\n".join(format_long_ad(common_attributes | {"Name": slot_name}) for slot_name in slot_names)


def main():
    """Simulate the demo pool, and overwrite its files."""
    for file_name, text in build_demo_files(simulate_demo_jobs()).items():
        content = text.encode()
        (DEMO_DIRECTORY / file_name).write_bytes(lzma.compress(content) if file_name.endswith(".xz") else content)


if __name__ == "__main__":
    main()
