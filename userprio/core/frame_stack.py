"""Tuning of the memory allocator and of the interpreter's frame stack, for speed."""

from collections.abc import Callable
lazy import ctypes

lazy import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
"""The `mallopt` parameters of glibc's malloc.h."""
_MAX_HEAP_ALLOCATION_BYTES = 2**25
_TRIM_THRESHOLD_BYTES = 2**27
_PREALLOCATED_STACK_SIZE = 2**13


def configure_allocator() -> None:
    """Make glibc keep freed memory. By default it unmaps each large array, and page faults take much of the time."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_ALLOCATION_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
    libc.mallopt(_M_ARENA_MAX, 1)  # Each thread would otherwise have a separate heap.


def allocate_huge_pages() -> None:
    """Back the heap with huge pages. Call this after `configure_allocator`.

    numpy requests huge pages for a large array, and the heap keeps them after the array is freed.
    """
    arrays = [np.empty(_MAX_HEAP_ALLOCATION_BYTES - 2**20, np.uint8) for _ in range(2)]
    del arrays


def call_with_preallocated_stack(function: Callable[[], int]) -> int:
    """Call `function` from an oversized frame, which makes the interpreter allocate one large stack chunk.

    The interpreter otherwise allocates its frame stack in small chunks, and a loop that calls across a chunk boundary
    maps and unmaps a chunk on every iteration. Importing SQLAlchemy does so thousands of times.
    """

    def call_function() -> int:
        return function()

    call_function.__code__ = call_function.__code__.replace(co_stacksize=_PREALLOCATED_STACK_SIZE)
    return call_function()
