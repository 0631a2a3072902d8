"""The conditions of a simulation: the pool's machines and the negotiator's timing, which can change over time."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from userprio.core.errors import CallError
from userprio.core.negotiator.config import ALLOCATION_ROUNDS_KNOB, NegotiatorConfig
from userprio.core.negotiator.pool import MachineSet
from userprio.core.text import format_count

HALF_LIFE_KNOB = "PRIORITY_HALFLIFE"
_NEGOTIATOR_INTERVAL_KNOB = "NEGOTIATOR_INTERVAL"
_CYCLE_DELAY_KNOB = "NEGOTIATOR_CYCLE_DELAY"
_CLAIM_WORKLIFE_KNOB = "CLAIM_WORKLIFE"
TIMING_DEFAULTS = frozendict(
    {
        _NEGOTIATOR_INTERVAL_KNOB: 60.0,
        _CYCLE_DELAY_KNOB: 20.0,
        _CLAIM_WORKLIFE_KNOB: 1200.0,
        ALLOCATION_ROUNDS_KNOB: 3.0,
    }
)

_MAX_MACHINE_COUNT = 2_000_000
_DEFAULT_MACHINE_CORES = 16
_MAX_LISTED_MACHINE_CLASSES = 4


class MachineClass(NamedTuple):
    """The size and type of a machine. A machine that is not partitionable is one static slot."""

    core_count: int
    is_partitionable: bool

    def format_machine_count(self, machine_count: int) -> str:
        """Return a phrase for `machine_count` machines of this class, such as "3 machines of 8 cores"."""
        noun = "machine" if self.is_partitionable else "static slot"
        return f"{format_count(machine_count, noun)} of {format_count(self.core_count, 'core')}"


class SimulatedPool(NamedTuple):
    """The machines of a simulation."""

    machine_counts: Mapping[MachineClass, int]
    size: float
    """The total slot weight, which is divided into quotas."""

    @property
    def core_count(self) -> int:
        """The total number of cores."""
        return sum(machine_class.core_count * count for machine_class, count in self.machine_counts.items())

    @property
    def max_machine_cores(self) -> int:
        """The number of cores of the largest machine."""
        return max(machine_class.core_count for machine_class in self.machine_counts)

    def __str__(self) -> str:
        class_counts = Counter(self.machine_counts).most_common()
        phrases = [
            machine_class.format_machine_count(count)
            for machine_class, count in class_counts[:_MAX_LISTED_MACHINE_CLASSES]
        ]
        if omitted_count := sum(count for _, count in class_counts[_MAX_LISTED_MACHINE_CLASSES:]):
            phrases.append(format_count(omitted_count, "other"))
        if len(phrases) == 1:
            return phrases[0]
        return f"{', '.join(phrases[:-1])} and {phrases[-1]}"


class ScenarioInterval(NamedTuple):
    """The configuration and pool from `start_time` until the next interval. The first one also applies earlier."""

    start_time: float
    config: NegotiatorConfig
    pool: SimulatedPool


class NegotiatorTiming(NamedTuple):
    """The values of the knobs in `TIMING_DEFAULTS`."""

    interval_seconds: float
    cycle_delay_seconds: float
    worklife_seconds: float
    """The maximum age at which a claim starts another job."""
    max_round_count: int


def build_simulated_pool(machine_sets: Iterable[MachineSet], size: float | None = None) -> SimulatedPool:
    """Return a pool of `machine_sets` with a total slot weight of `size`. By default each core weighs 1."""
    machine_counts: Counter[MachineClass] = Counter()
    for machine_set in machine_sets:
        machine_class = MachineClass(math.ceil(machine_set.cpu_count), machine_set.is_partitionable)
        machine_counts[machine_class] += machine_set.machine_count
    pool = SimulatedPool(dict(sorted(machine_counts.items())), 0.0)
    return pool._replace(size=size or float(pool.core_count))


def build_default_pool(size: float, core_weight: float, max_job_cores: int) -> SimulatedPool:
    """Return a pool of `size` with identical machines, for use when the real machines are unknown.

    Each machine fits a job of `max_job_cores`, unless the entire pool is smaller than that.
    """
    machine_class = MachineClass(1, is_partitionable=False)
    if max_job_cores > 1:
        core_count = min(max(max_job_cores, _DEFAULT_MACHINE_CORES), _round_core_count(size / core_weight))
        machine_class = MachineClass(core_count, is_partitionable=True)
    return scale_pool(SimulatedPool({machine_class: 1}, machine_class.core_count * core_weight), size)


def scale_pool(pool: SimulatedPool, size: float) -> SimulatedPool:
    """Return `pool` scaled to `size`, with the same proportions of machine classes.

    Machine counts are rounded by largest remainder. One additional machine has any remaining cores.
    """
    scale = size / pool.size
    exact_counts = {machine_class: count * scale for machine_class, count in pool.machine_counts.items()}
    if sum(exact_counts.values()) > _MAX_MACHINE_COUNT:
        raise CallError(
            f"--pool-size: {size:,.0f} slots require more than the {_MAX_MACHINE_COUNT:,} machines that a replay can "
            "hold; use a smaller value"
        )
    machine_counts = Counter({machine_class: math.floor(count) for machine_class, count in exact_counts.items()})
    remaining_cores = _round_core_count(pool.core_count * scale) - SimulatedPool(machine_counts, size).core_count
    remainders = {machine_class: count - machine_counts[machine_class] for machine_class, count in exact_counts.items()}
    for machine_class in sorted(remainders, key=remainders.__getitem__, reverse=True):
        if remainders[machine_class] > 0 and machine_class.core_count <= remaining_cores:
            machine_counts[machine_class] += 1
            remaining_cores -= machine_class.core_count
    if remaining_cores > 0:
        is_partitionable = any(machine_class.is_partitionable for machine_class in exact_counts)
        machine_counts[MachineClass(remaining_cores, is_partitionable)] += 1
    return SimulatedPool({machine_class: count for machine_class, count in machine_counts.items() if count}, size)


def _round_core_count(core_count: float) -> int:
    return max(1, round(core_count))


def parse_negotiator_timing(config: NegotiatorConfig) -> NegotiatorTiming:
    """Return the timing of `config`, with the default for each knob that is unset or not a number."""
    worklife_seconds = _get_timing_value(config, _CLAIM_WORKLIFE_KNOB)
    if worklife_seconds < 0:
        worklife_seconds = math.inf
    elif worklife_seconds == 0:  # Disables reuse, even for a claim of age 0.
        worklife_seconds = -math.inf
    return NegotiatorTiming(
        interval_seconds=max(1.0, _get_timing_value(config, _NEGOTIATOR_INTERVAL_KNOB)),
        cycle_delay_seconds=max(1.0, _get_timing_value(config, _CYCLE_DELAY_KNOB)),
        worklife_seconds=worklife_seconds,
        max_round_count=max(1, int(_get_timing_value(config, ALLOCATION_ROUNDS_KNOB))),
    )


def evaluate_numeric_knob(config: NegotiatorConfig, knob: str) -> float | None:
    """Return the value of `knob`, or None if it is not a finite number.

    CLAIM_WORKLIFE, for example, can be an expression over machine attributes.
    """
    value = config.evaluate_knob(knob)
    if value is None or not math.isfinite(value):
        return None
    return value


def validate_timing_knobs(config: NegotiatorConfig, overridden_knobs: Iterable[str]) -> None:
    """Raise `CallError` if a timing knob in `overridden_knobs` is not a number, as the simulator would ignore it."""
    for knob in overridden_knobs:
        text = config.get_text(knob)
        if knob.upper() in TIMING_DEFAULTS and text and evaluate_numeric_knob(config, knob) is None:
            raise CallError(f"--set: {knob} is {text}, which is not a number; expected seconds, such as 60")


def _get_timing_value(config: NegotiatorConfig, knob: str) -> float:
    value = evaluate_numeric_knob(config, knob)
    return TIMING_DEFAULTS[knob] if value is None else value
