"""The cost of usage at a rate."""

from userprio.core.arrays import Floats
from userprio.core.jobs.spans import MB_SECONDS_PER_GB_HOUR, MS_PER_HOUR, UsageTotals
from userprio.core.site import Rate


def compute_cost(usage: UsageTotals, rate: Rate) -> Floats:
    """Return the cost of `usage` at `rate`, unrounded."""
    slot_ms, core_ms, gpu_ms, memory_mb_seconds = usage.slot_ms, usage.core_ms, usage.gpu_ms, usage.memory_mb_seconds
    if not rate.bill_waste:
        slot_ms = slot_ms - usage.wasted_slot_ms
        core_ms = core_ms - usage.wasted_core_ms
        gpu_ms = gpu_ms - usage.wasted_gpu_ms
        memory_mb_seconds = memory_mb_seconds - usage.wasted_memory_mb_seconds
    processor_cost = (rate.slot_hour * slot_ms + rate.core_hour * core_ms + rate.gpu_hour * gpu_ms) / MS_PER_HOUR
    memory_cost = rate.gb_hour * memory_mb_seconds / MB_SECONDS_PER_GB_HOUR
    return processor_cost + memory_cost
