"""The simulated machines, indexed by their number of free cores."""

from bisect import bisect_left, insort
from collections import defaultdict

from userprio.commands.replay.scenario import MachineClass, SimulatedPool

_MACHINE_INDEX_BITS = 32
_MACHINE_INDEX_MASK = (1 << _MACHINE_INDEX_BITS) - 1
_SENTINEL_KEY = 0


class FreeMachineIndex:
    """The state of all machines, with a best-fit search over the available ones.

    A machine is identified by its index in `machine_classes` and `free_cores`. It is available if it has free cores
    and is neither reserved nor retired.
    """

    def __init__(self) -> None:
        self.machine_classes: list[MachineClass] = []
        self.free_cores: list[int] = []
        self.retired_machines: set[int] = set()
        """Machines that have left the pool. Their running jobs finish, but they start no new ones."""
        self._active_by_class: dict[MachineClass, list[int]] = defaultdict(list)
        self._retired_by_class: dict[MachineClass, list[int]] = defaultdict(list)
        self._available_keys = [_SENTINEL_KEY]
        """Sorted keys with the free cores in the high bits and the machine index in the low bits. Never empty."""

    def resize_pool(self, pool: SimulatedPool) -> None:
        """Retire, reactivate and add machines until the active ones match `pool`."""
        has_changed = False
        for machine_class in sorted({*self._active_by_class, *pool.machine_counts}):
            active_indices = self._active_by_class[machine_class]
            retired_indices = self._retired_by_class[machine_class]
            target_count = pool.machine_counts.get(machine_class, 0)
            has_changed |= len(active_indices) != target_count
            while len(active_indices) > target_count:
                retired_indices.append(active_indices.pop())
                self.retired_machines.add(retired_indices[-1])
            while len(active_indices) < target_count:
                active_indices.append(retired_indices.pop() if retired_indices else self._add_machine(machine_class))
                self.retired_machines.discard(active_indices[-1])
        if has_changed:
            keys = [
                free_cores << _MACHINE_INDEX_BITS | machine_index
                for machine_index, free_cores in enumerate(self.free_cores)
                if free_cores and machine_index not in self.retired_machines
            ]
            self._available_keys = [_SENTINEL_KEY, *sorted(keys)]

    def _add_machine(self, machine_class: MachineClass) -> int:
        """Create an idle machine of `machine_class`, and return its index."""
        self.machine_classes.append(machine_class)
        self.free_cores.append(machine_class.core_count)
        return len(self.free_cores) - 1

    def get_max_free_cores(self) -> int:
        """Return the most free cores on any available machine, or 0 if none is available."""
        return self._available_keys[-1] >> _MACHINE_INDEX_BITS

    def find_best_fit(self, core_count: int) -> int:
        """Return the available machine with the fewest free cores that fits `core_count`; the lowest index in a tie.

        `core_count` must not exceed `get_max_free_cores()`.
        """
        keys = self._available_keys
        return keys[bisect_left(keys, core_count << _MACHINE_INDEX_BITS)] & _MACHINE_INDEX_MASK

    def reserve_machine(self, machine_index: int) -> None:
        """Make `machine_index` unavailable until `restore_machine`, so that the caller can change its `free_cores`."""
        keys = self._available_keys
        del keys[bisect_left(keys, self.free_cores[machine_index] << _MACHINE_INDEX_BITS | machine_index)]

    def restore_machine(self, machine_index: int) -> None:
        """End the reservation of `machine_index`."""
        if self.free_cores[machine_index]:
            insort(self._available_keys, self.free_cores[machine_index] << _MACHINE_INDEX_BITS | machine_index)

    def release_cores(self, machine_index: int, core_count: int) -> None:
        """Add `core_count` to the free cores of `machine_index`, which must not be reserved."""
        free_cores, keys = self.free_cores[machine_index], self._available_keys
        self.free_cores[machine_index] = free_cores + core_count
        if machine_index not in self.retired_machines:
            if free_cores:
                del keys[bisect_left(keys, free_cores << _MACHINE_INDEX_BITS | machine_index)]
            insort(keys, (free_cores + core_count) << _MACHINE_INDEX_BITS | machine_index)
