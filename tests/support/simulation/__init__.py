"""A seeded simulation of an HTCondor pool, with known ground truth. It shares no code with userprio.

    pool = simulate_pool(7, days=30, late_share=0.2)  # Any field of `SimulationSettings`.
    pool.compute_slot_seconds(start, end)  # The ground truth, by submitter.
    pool.get_history("ap1.example.org").get_text()  # The history that HTCondor would write.
    pool.format_queue("ap1.example.org", timestamp)  # The output of `condor_q -l`.

    for cron_run in pool.iter_cron_runs(directory):  # Real spool directories, as cron would find them.
        api.ingest(cron_run.paths)
    pool.find_lost_records()  # History records that were deleted before cron read them.

Times are integer Unix seconds, and periods exclude their end. The simulated ads are checked against fixtures/restarts,
which tests/tools/record_restarts records on a real pool.
"""

from tests.support.simulation.pool import SimulatedPool
from tests.support.simulation.settings import DAY, FAULT_FREE_SETTINGS, HOUR, SimulationSettings

__all__ = ["DAY", "FAULT_FREE_SETTINGS", "HOUR", "SimulatedPool", "SimulationSettings", "simulate_pool"]


def simulate_pool(seed, **settings):
    """Return the pool that `seed` and `settings`, which are fields of `SimulationSettings`, determine."""
    return SimulatedPool(seed, SimulationSettings(**settings))
