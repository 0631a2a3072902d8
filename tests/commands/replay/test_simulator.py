"""Tests of the simulator: its rules on small workloads, and its invariants on seeded random ones."""

import math
import random
from typing import NamedTuple

import numpy as np
import pytest

from userprio.commands.replay import simulator
from userprio.commands.replay.machines import FreeMachineIndex
from userprio.commands.replay.scenario import MachineClass, ScenarioInterval, build_simulated_pool, scale_pool
from userprio.commands.replay.simulator import simulate_workload
from userprio.commands.replay.simulator_state import JobQueues
from userprio.commands.replay.workload import InitialSubmitterState, SimulatedJobs, Workload
from userprio.condor.config.loader import build_negotiator_config
from userprio.core.jobs.accounts import Account
from userprio.core.negotiator.allocation import assign_quotas, build_group_entries, compute_allocation, distribute_slots
from userprio.core.negotiator.pool import MachineSet

TIMING_KNOBS = {"NEGOTIATOR_INTERVAL": "10", "NEGOTIATOR_CYCLE_DELAY": "5", "CLAIM_WORKLIFE": "0"}
EQUAL_QUOTA_KNOBS = {"GROUP_NAMES": "a b", "GROUP_QUOTA_a": "2", "GROUP_QUOTA_b": "2"}


class Job(NamedTuple):
    """The fields of the plain tuples with which the tests describe jobs."""

    user: str
    submit_time: float
    run_seconds: float
    core_count: int
    active_run_start_time: float = math.nan


def make_static_pool(slot_count, core_count=1, size=None):
    return build_simulated_pool([MachineSet(slot_count, core_count, 0, 0, False)], size)


def make_partitionable_pool(machine_count, core_count):
    return build_simulated_pool([MachineSet(machine_count, core_count, 0, 0, True)])


def make_interval(pool, start_time=0, **knobs):
    return ScenarioInterval(start_time, build_negotiator_config(TIMING_KNOBS | knobs), pool)


def make_workload(job_tuples, state_by_user=frozendict(), core_weight=1):
    """Return a workload. `state_by_user` has keyword arguments for each user's `InitialSubmitterState`."""
    jobs = [Job(*job_tuple) for job_tuple in job_tuples]
    users = sorted({job.user for job in jobs})
    core_counts = np.array([job.core_count for job in jobs])
    simulated_jobs = SimulatedJobs(
        submitter_index=np.array([users.index(job.user) for job in jobs]),
        submit_time=np.array([job.submit_time for job in jobs], float),
        run_seconds=np.array([job.run_seconds for job in jobs], float),
        core_count=core_counts,
        slot_weight=core_counts * float(core_weight),
        active_run_start_time=np.array([job.active_run_start_time for job in jobs], float),
        real_wait_seconds=np.zeros(len(jobs)),
    )
    submitters = [
        InitialSubmitterState(f"{user}@x", Account(f"{user}@x"), **state_by_user.get(user, {})) for user in users
    ]
    return Workload(0, simulated_jobs, submitters)


def simulate_start_times(jobs, *intervals, **workload_options):
    return simulate_workload(make_workload(jobs, **workload_options), intervals).start_time.tolist()


def list_first_cycle_users(jobs, *intervals, **workload_options):
    """Return the user of each job that the first cycle starts, sorted."""
    start_times = simulate_start_times(jobs, *intervals, **workload_options)
    return sorted(user for (user, *_), start_time in zip(jobs, start_times, strict=True) if start_time == 1)


def test_submission_triggers_cycle_no_earlier_than_cycle_delay():
    jobs = [("u", 0, 99, 1), ("u", 2, 99, 1), ("u", 12, 99, 1)]
    assert simulate_start_times(jobs, make_interval(make_static_pool(3))) == [1, 6, 13]


def test_cycles_without_events_stay_aligned_to_interval():
    jobs = [("u", 0, 5, 1), ("u", 1002, 2000, 1), ("u", 1002, 1, 1)]
    assert simulate_start_times(jobs, make_interval(make_static_pool(1))) == [1, 1006, 3016]


@pytest.mark.parametrize(
    ("worklife_text", "expected_start_times"),
    [("0", [1, 31, 61]), ("30", [1, 26, 61]), ("-1", [1, 26, 51]), ("Foo * 2", [1, 26, 51])],
)
def test_claim_within_worklife_starts_next_job(worklife_text, expected_start_times):
    interval = make_interval(make_static_pool(1), CLAIM_WORKLIFE=worklife_text)
    assert simulate_start_times([("u", 0, 25, 1)] * 3, interval) == expected_start_times


def test_claim_reused_by_smaller_job_keeps_its_weight():
    workload = make_workload([("u", 0, 5, 4), ("u", 0, 5, 1)])
    schedule = simulate_workload(workload, [make_interval(make_partitionable_pool(1, 4), CLAIM_WORKLIFE="99")])
    assert schedule.start_time.tolist() == [1, 6]
    assert schedule.slot_weight.tolist() == [4, 4]


def test_group_exceeds_quota_only_if_it_accepts_surplus():
    jobs, pool = [("a.u", 0, 25, 1)] * 4, make_static_pool(4)
    surplus_interval = make_interval(pool, **EQUAL_QUOTA_KNOBS, GROUP_ACCEPT_SURPLUS="true")
    assert simulate_start_times(jobs, make_interval(pool, **EQUAL_QUOTA_KNOBS)) == [1, 1, 31, 31]
    assert simulate_start_times(jobs, surplus_interval) == [1, 1, 1, 1]


def test_matched_machine_is_filled_beyond_group_limit():
    interval = make_interval(make_partitionable_pool(2, 4), **EQUAL_QUOTA_KNOBS)
    assert simulate_start_times([("a.u", 0, 25, 1)] * 6, interval) == [1, 1, 1, 1, 31, 31]


def test_groups_negotiate_by_usage_over_quota_unless_sort_expression_is_set():
    jobs, pool = [("a.u", -5, 99, 1, -5), ("a.u", 0, 25, 1), ("b.u", 0, 25, 1)], make_static_pool(2)
    custom_sort_interval = make_interval(pool, **EQUAL_QUOTA_KNOBS, GROUP_SORT_EXPR="-GroupResourcesInUse")
    assert simulate_start_times(jobs, make_interval(pool, **EQUAL_QUOTA_KNOBS)) == [0, 31, 1]
    assert simulate_start_times(jobs, custom_sort_interval) == [0, 1, 31]


def test_later_round_redistributes_unusable_allocation():
    jobs = [("u", -5, 95, 2, -5), ("a.u", 0, 25, 2), *[("b.u", 0, 25, 1)] * 4]
    pool = build_simulated_pool([MachineSet(4, 1, 0, 0, False), MachineSet(1, 2, 0, 0, True)])
    knobs = EQUAL_QUOTA_KNOBS | {"GROUP_ACCEPT_SURPLUS": "true"}
    single_round_interval = make_interval(pool, **knobs, GROUP_QUOTA_MAX_ALLOCATION_ROUNDS="1")
    assert simulate_start_times(jobs, make_interval(pool, **knobs)) == [0, 101, 1, 1, 1, 1]
    assert simulate_start_times(jobs, single_round_interval) == [0, 101, 1, 1, 31, 31]


def test_oversized_job_starts_when_larger_machine_is_added():
    intervals = [make_interval(make_partitionable_pool(2, 4)), make_interval(make_partitionable_pool(1, 8), 500)]
    assert simulate_start_times([("u", 0, 25, 8)], *intervals) == [501]


def test_autoregroup_group_gets_free_slots_beyond_quota():
    jobs = [*[("a.u", 0, 25, 1)] * 5, *[("b.u", 0, 25, 1)] * 5]
    interval = make_interval(make_static_pool(8), **EQUAL_QUOTA_KNOBS, GROUP_AUTOREGROUP_a="true")
    assert list_first_cycle_users(jobs, interval) == ["a.u"] * 5 + ["b.u"] * 2


@pytest.mark.parametrize(
    ("initial_state", "expected_slots"),
    [({}, 4), ({"real_priority": 1.5}, 2), ({"priority_factor": 3000.0}, 2), ({"ceiling": 1}, 1), ({"floor": 7}, 7)],
)
def test_submitters_share_slots_by_priority_between_floor_and_ceiling(initial_state, expected_slots):
    jobs = [*[("u", 0, 25, 1)] * 8, *[("v", 0, 25, 1)] * 8]
    users = list_first_cycle_users(jobs, make_interval(make_static_pool(8)), state_by_user={"u": initial_state})
    assert users == ["u"] * expected_slots + ["v"] * (8 - expected_slots)


def test_ceiling_below_weight_of_every_available_slot_prevents_match():
    interval = make_interval(make_partitionable_pool(1, 8))
    [start_time] = simulate_start_times([("u", 0, 25, 4)], interval, state_by_user={"u": {"ceiling": 4}})
    assert math.isnan(start_time)


def test_static_slot_is_claimed_entirely_by_one_job():
    schedule = simulate_workload(make_workload([("u", 0, 25, 1)] * 2), [make_interval(make_static_pool(1, 8))])
    assert schedule.start_time.tolist() == [1, 31]
    assert schedule.slot_weight.tolist() == [8, 8]


def test_quota_limits_slot_weight_instead_of_cores():
    interval = make_interval(make_static_pool(8, size=20), **EQUAL_QUOTA_KNOBS | {"GROUP_QUOTA_a": "10"})
    assert len(list_first_cycle_users([("a.u", 0, 25, 1)] * 6, interval, core_weight=2.5)) == 4


def test_slot_without_slot_weights_counts_as_one():
    interval = make_interval(make_static_pool(4, 4, size=4), **EQUAL_QUOTA_KNOBS, NEGOTIATOR_USE_SLOT_WEIGHTS="false")
    assert simulate_start_times([("a.u", 0, 25, 4)] * 3, interval) == [1, 1, 31]


def test_change_of_quota_or_pool_size_applies_from_next_cycle():
    new_knobs = EQUAL_QUOTA_KNOBS | {"GROUP_QUOTA_a": "9"}
    intervals = [
        make_interval(make_static_pool(4), **EQUAL_QUOTA_KNOBS),
        make_interval(make_static_pool(4), 95, **new_knobs),
        make_interval(make_static_pool(5), 200, **new_knobs),
    ]
    assert simulate_start_times([("a.u", 0, 500, 1)] * 5, *intervals) == [1, 1, 101, 101, 201]


def test_retired_machine_finishes_its_job_and_starts_no_other():
    intervals = [
        make_interval(make_static_pool(2), CLAIM_WORKLIFE="-1"),
        make_interval(make_static_pool(1), 10, CLAIM_WORKLIFE="-1"),
    ]
    assert simulate_start_times([("u", 0, 50, 1)] * 4, *intervals) == [1, 1, 51, 101]


def test_initially_running_job_without_free_slot_becomes_idle():
    jobs = [("u", -9, 25, 1, -9), ("u", -8, 25, 1, -8)]
    assert simulate_start_times(jobs, make_interval(make_static_pool(1))) == [0, 31]


def test_scale_pool_preserves_class_proportions_and_adds_remaining_cores():
    mixed_pool = build_simulated_pool([MachineSet(10, 32, 0, 0, True), MachineSet(30, 1, 0, 0, False)])
    uniform_pool = make_partitionable_pool(3, 16)
    assert scale_pool(mixed_pool, 420).machine_counts == {MachineClass(32, True): 12, MachineClass(1, False): 36}
    assert scale_pool(uniform_pool, 57.6).machine_counts == {MachineClass(16, True): 3, MachineClass(10, True): 1}


def make_random_knobs(rng, group_names, forces_surplus):
    """Return random knobs for `group_names`. With `forces_surplus`, every group accepts surplus."""
    knobs = {"GROUP_NAMES": " ".join(group_names), "CLAIM_WORKLIFE": str(rng.choice([0, 40, -1]))}
    for knob in ("NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION", "NEGOTIATOR_STRICT_ENFORCE_QUOTA", "GROUP_AUTOREGROUP"):
        knobs[knob] = str(rng.random() < 0.5)
    for group_name in group_names:
        knobs[f"GROUP_ACCEPT_SURPLUS_{group_name}"] = str(forces_surplus or rng.random() < 0.5)
        if rng.random() < 0.3:
            knobs[f"GROUP_QUOTA_{group_name}"] = str(rng.randint(0, 12))
        else:
            knobs[f"GROUP_QUOTA_DYNAMIC_{group_name}"] = str(rng.randint(0, 6) / 10)
    return knobs


def make_random_pool(rng):
    """Return a random pool whose largest machine has 8 cores."""
    machine_sets = [
        MachineSet(rng.randint(1, 3), 8, 0, 0, True),
        MachineSet(rng.randint(0, 5), 1, 0, 0, False),
        MachineSet(rng.randint(0, 2), 4, 0, 0, False),
    ]
    return build_simulated_pool(machine_set for machine_set in machine_sets if machine_set.machine_count)


def make_random_case(seed, forces_surplus):
    """Return a random workload and its scenario intervals."""
    rng = random.Random(seed)
    group_names = ["a", "a.b", "a.b.c", "a.d", "e", "f"][: rng.randint(0, 6)]
    users = [f"{group_name}.{user}" for group_name in [*group_names, "nowhere"] for user in "uv"]
    jobs = []
    for submit_time in sorted(rng.choices(range(600), k=25)):
        user, core_count = rng.choice(users), rng.choice([1, 1, 1, 2, 4, 8, 16])
        jobs += [(user, submit_time, rng.randint(0, 90), core_count) for _ in range(rng.randint(1, 8))]
    start_times = [0, *sorted(rng.sample(range(1, 900), rng.choice([0, 0, 3])))]
    intervals = [
        make_interval(make_random_pool(rng), start_time, **make_random_knobs(rng, group_names, forces_surplus))
        for start_time in start_times
    ]
    return make_workload(jobs), intervals


def compute_peak_cores(start_times, end_times, core_counts):
    events = sorted([*zip(end_times, -core_counts, strict=True), *zip(start_times, core_counts, strict=True)])
    return max(np.cumsum([core_delta for _, core_delta in events]), default=0)


@pytest.fixture
def machines(monkeypatch):
    """The `FreeMachineIndex` of the test's first simulation."""
    first_instance = FreeMachineIndex()
    instances = iter([first_instance, FreeMachineIndex()])
    monkeypatch.setattr(simulator, "FreeMachineIndex", lambda: next(instances))
    return first_instance


@pytest.fixture
def started_job_indices(monkeypatch):
    """A list that receives the job index of every job start."""
    job_indices, original_start_job = [], JobQueues._start_job

    def record_start(queues, job_index, *arguments):
        job_indices.append(job_index)
        original_start_job(queues, job_index, *arguments)

    monkeypatch.setattr(JobQueues, "_start_job", record_start)
    return job_indices


@pytest.mark.parametrize("forces_surplus", [True, False])
@pytest.mark.parametrize("seed", range(60))
def test_simulation_of_random_workload_satisfies_invariants(seed, forces_surplus, machines, started_job_indices):
    workload, intervals = make_random_case(seed, forces_surplus)
    jobs, schedule = workload.jobs, simulate_workload(workload, intervals)
    has_started = ~np.isnan(schedule.start_time)

    assert sorted(started_job_indices) == np.flatnonzero(has_started).tolist()
    assert (schedule.start_time[has_started] >= jobs.submit_time[has_started]).all()
    assert (schedule.core_count[has_started] >= jobs.core_count[has_started]).all()
    assert not has_started[jobs.core_count > 8].any()
    if forces_surplus:
        assert has_started[jobs.core_count <= 8].all()
    for machine_index, machine_class in enumerate(machines.machine_classes):
        is_on_machine = schedule.machine_index == machine_index
        start_times = schedule.start_time[is_on_machine]
        end_times = start_times + jobs.run_seconds[is_on_machine]
        peak_cores = compute_peak_cores(start_times, end_times, schedule.core_count[is_on_machine])
        assert peak_cores <= machine_class.core_count
        assert machines.free_cores[machine_index] == machine_class.core_count
    assert np.array_equal(simulate_workload(workload, intervals).start_time, schedule.start_time, equal_nan=True)


@pytest.mark.parametrize("seed", range(20))
def test_slot_is_not_free_for_entire_cycle_while_job_is_idle(seed):
    rng = random.Random(seed)
    submit_times = sorted(rng.choices(range(300), k=80))
    workload = make_workload([(rng.choice("uvw"), submit_time, rng.randint(1, 90), 1) for submit_time in submit_times])
    interval = make_interval(make_static_pool(6), CLAIM_WORKLIFE=str(rng.choice([0, 60])))
    jobs, start_times = workload.jobs, simulate_workload(workload, [interval]).start_time

    max_match_delay_seconds = 11  # NEGOTIATOR_INTERVAL plus claim activation.
    timestamps = np.arange(start_times.max())[:, None]
    rematch_deadlines = start_times + jobs.run_seconds + max_match_delay_seconds
    busy_slot_counts = ((start_times <= timestamps) & (timestamps < rematch_deadlines)).sum(axis=1)
    is_overdue = (jobs.submit_time + max_match_delay_seconds <= timestamps) & (timestamps < start_times)
    has_overdue_job = is_overdue.any(axis=1)
    assert has_overdue_job.any()
    assert (busy_slot_counts[has_overdue_job] >= 6).all()


@pytest.mark.parametrize("seed", range(40))
def test_incremental_allocation_equals_full_recomputation(seed):
    rng = random.Random(seed)
    knobs = make_random_knobs(rng, ["a", "a.b", "a.b.c", "a.b.d", "a.e", "f", "f.g", "h"], forces_surplus=False)
    config = build_negotiator_config(
        knobs | {"GROUP_AUTOREGROUP": "false", "NEGOTIATOR_USE_SLOT_WEIGHTS": str(seed % 4 > 0)}
    )
    entries, demand = build_group_entries(config, assign_quotas(config, 37)), {}
    for _ in range(30):
        changed_group, queried_group = rng.sample(list(entries), 2)
        demand[changed_group] = float(rng.choice([0, 3, 11, 50]))
        entries[changed_group].set_requested(demand[changed_group])
        expected_slots = compute_allocation(config, 37, demand, {}).group_entries[queried_group].allocated
        assert distribute_slots(config, entries["<none>"])(entries[queried_group]) == expected_slots
