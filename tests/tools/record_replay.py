"""Records one of fixtures/replay/campus-*: the same seeded jobs in a real pool, under one of several configurations.

    python -m tests.tools.record_replay VARIANT DIR PORT OUTPUT

DIR is a new directory under /tmp for the pool's state. Requires root and `tests/tools/pool install`; takes 13 minutes.
"""

import gzip
import json
import random
import subprocess
import sys
import time
from pathlib import Path

POOL_SCRIPT = Path(__file__).resolve().parent / "pool"
BASE_CONFIG = """NEGOTIATOR_INTERVAL = 6
NEGOTIATOR_CYCLE_DELAY = 2
PRIORITY_HALFLIFE = 240
CLAIM_WORKLIFE = 80
GROUP_NAMES = astro, astro.sim, astro.obs, geo, med
"""
DYNAMIC_QUOTA_CONFIG = """GROUP_QUOTA_DYNAMIC_astro = 0.5
GROUP_QUOTA_DYNAMIC_astro.sim = 0.5
GROUP_QUOTA_DYNAMIC_astro.obs = 0.5
GROUP_QUOTA_DYNAMIC_geo = 0.3
GROUP_QUOTA_DYNAMIC_med = 0.2
"""
STATIC_QUOTA_CONFIG = """GROUP_QUOTA_astro = 24
GROUP_QUOTA_astro.sim = 8
GROUP_QUOTA_astro.obs = 16
GROUP_QUOTA_geo = 8
GROUP_QUOTA_med = 8
"""
# Each variant's configuration, its machine count, and the condor_userprio edits to run before the first job.
VARIANTS = {
    "baseline": (DYNAMIC_QUOTA_CONFIG + "GROUP_ACCEPT_SURPLUS = true\n", 4, []),
    "regroup": (DYNAMIC_QUOTA_CONFIG + "GROUP_AUTOREGROUP = true\n", 4, []),
    "static": (STATIC_QUOTA_CONFIG, 5, []),
    "limits": (
        DYNAMIC_QUOTA_CONFIG + "GROUP_ACCEPT_SURPLUS = true\n",
        4,
        [("-setceiling", "astro.sim.alice@example.org", "8"), ("-setfloor", "geo.carol@example.org", "10")],
    ),
}
CORES_PER_MACHINE = 8
# The group, the user, the possible core counts of its jobs, and its number of submissions.
SUBMITTERS = [
    ("astro.sim", "alice", (1, 2, 4), 7),
    ("astro.sim", "bob", (1,), 6),
    ("astro.obs", "bob", (1, 2), 8),
    ("geo", "carol", (1, 2), 8),
    ("geo", "dave", (1,), 6),
    ("med", "dave", (1, 2), 7),
]
SUBMISSION_PERIOD_SECONDS = 480
SLOT_ATTRIBUTES = (
    "MyType,Name,Machine,Cpus,Memory,TotalSlotCpus,TotalSlotMemory,PartitionableSlot,SlotWeight,LastHeardFrom"
)
JOB_ATTRIBUTES = """AccountingGroup AcctGroup AcctGroupUser ClusterId CommittedSlotTime CompletionDate CpusProvisioned
CumulativeSlotTime EnteredCurrentStatus ExitCode GlobalJobId JobCurrentStartDate JobStartDate JobStatus JobUniverse
LastRemoteWallClockTime MachineAttrCpus0 MachineAttrSlotWeight0 MemoryProvisioned MyType NumJobStarts NumShadowStarts
Owner ProcId QDate RemoteWallClockTime RequestCpus RequestMemory User ***"""


def generate_submissions():
    """Return the offset in seconds, group, user, core count and run times of each submission, in time order."""
    rng = random.Random(11)
    submissions = []
    for group, user, core_counts, submission_count in SUBMITTERS:
        for _ in range(submission_count):
            run_seconds = [rng.randint(25, 75) for _ in range(rng.randint(3, 9))]
            offset_seconds = rng.randint(0, SUBMISSION_PERIOD_SECONDS)
            submissions.append((offset_seconds, group, user, rng.choice(core_counts), run_seconds))
    return sorted(submissions)


def run_pool_script(*arguments, stdin_text=None):
    """Run tests/tools/pool with `arguments`, and return its stdout."""
    command = [POOL_SCRIPT, *map(str, arguments)]
    return subprocess.run(command, input=stdin_text, stdout=subprocess.PIPE, text=True, check=True).stdout


def start_pool(pool_directory, port, config_text, machine_count):
    """Start a pool, and wait until its collector lists `machine_count` partitionable slots."""
    pool_directory.mkdir()
    slot_config = (
        f"NUM_CPUS = {CORES_PER_MACHINE * machine_count}\nMEMORY = {8192 * machine_count}\n"
        f"NUM_SLOTS_TYPE_1 = {machine_count}\n"
        f"SLOT_TYPE_1 = cpus={CORES_PER_MACHINE}, memory=8192\nSLOT_TYPE_1_PARTITIONABLE = true\n"
    )
    (pool_directory / "settings").write_text(config_text + slot_config)
    run_pool_script("start", pool_directory, port, pool_directory / "settings")
    while len(run_pool_script("run", pool_directory, "condor_status", "-af", "Name").split()) < machine_count:
        time.sleep(1)


def run_workload(pool_directory):
    """Submit each job at its scheduled time, and wait until the queue is empty."""
    start_time = time.time()
    for offset_seconds, group, user, core_count, run_seconds in generate_submissions():
        time.sleep(max(0, start_time + offset_seconds - time.time()))
        submit_description = (
            f"executable = /bin/sleep\ntransfer_executable = false\ninitialdir = {pool_directory}/work\n"
            f"accounting_group = {group}\nrequest_cpus = {core_count}\nrequest_memory = 128\n"
            f"request_disk = 1024\nqueue arguments in ({' '.join(map(str, run_seconds))})\n"
        )
        run_pool_script("as", pool_directory, user, "condor_submit", "-terse", "-", stdin_text=submit_description)
    while run_pool_script("run", pool_directory, "condor_q", "-allusers", "-af", "ClusterId"):
        time.sleep(10)


def fetch_wait_statistics(pool_directory):
    """Return each group's job count and mean wait in seconds, according to condor_history."""
    history_text = run_pool_script("run", pool_directory, "condor_history", "-af", "AcctGroup", "JobStartDate - QDate")
    waits_by_group = {}
    for line in history_text.splitlines():
        group, wait_seconds = line.split()
        waits_by_group.setdefault(group, []).append(int(wait_seconds))
    return {
        group: {"jobs": len(waits), "mean_wait": round(sum(waits) / len(waits), 1)}
        for group, waits in sorted(waits_by_group.items())
    }


def record_variant(variant_name, pool_directory, port, output_directory):
    """Run the workload under `variant_name`, and write the fixture files to `output_directory`."""
    quota_config, machine_count, edits = VARIANTS[variant_name]
    start_pool(pool_directory, port, BASE_CONFIG + quota_config, machine_count)
    try:
        for edit_arguments in edits:
            run_pool_script("run", pool_directory, "condor_userprio", *edit_arguments)
        slot_ads = run_pool_script("run", pool_directory, "condor_status", "-l", "-attributes", SLOT_ATTRIBUTES)
        text_by_file = {"slots.ads": slot_ads}
        run_workload(pool_directory)
        if edits:
            text_by_file["userprio.ads"] = run_pool_script("run", pool_directory, "condor_userprio", "-l", "-allusers")
        facts = {"pool_size": CORES_PER_MACHINE * machine_count, "groups": fetch_wait_statistics(pool_directory)}
    finally:
        run_pool_script("stop", pool_directory)
    history_lines = (pool_directory / "spool/history").read_text().splitlines(keepends=True)
    text_by_file["history"] = "".join(line for line in history_lines if line.split()[0] in JOB_ATTRIBUTES.split())
    output_directory.mkdir(parents=True)
    for file_name, text in text_by_file.items():
        (output_directory / f"{file_name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    (output_directory / "groups.conf").write_text(BASE_CONFIG + quota_config)
    (output_directory / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    record_variant(sys.argv[1], Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
