"""Runs tasks and yields their results in order, in worker processes if there are enough tasks to justify a fork."""

import contextlib
import importlib
import itertools
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
lazy import multiprocessing
lazy from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from userprio.core.errors import Error
from userprio.core.frame_stack import allocate_huge_pages, configure_allocator

_MAX_SERIAL_TASKS = 2
_MAX_WORKERS = 3  # Further workers would only wait for the single writer process.


class _WorkerCrashError(Error):
    def __init__(self) -> None:
        super().__init__(
            "a worker process died while reading this file; the records read so far are stored, so run ingest again"
        )


def run_tasks[T](tasks: Iterable[Callable[[], T]], max_pending_tasks: int) -> Iterator[T]:
    """Yield the result of each of `tasks` in order.

    At most `max_pending_tasks` (3 or more) have been taken from `tasks` and have not had their result yielded. If a
    task or the iteration of `tasks` raises, the earlier results are yielded first. The workers are forked, so a task
    may use any file descriptor that is open when the iteration starts.
    """
    iteration_errors: list[Exception] = []
    remaining_tasks = _iter_until_error(tasks, iteration_errors)
    first_tasks = list(itertools.islice(remaining_tasks, _MAX_SERIAL_TASKS + 1))
    all_tasks = itertools.chain(first_tasks, remaining_tasks)
    if len(first_tasks) > _MAX_SERIAL_TASKS and (executor := _create_process_pool()):
        yield from _run_in_parallel(executor, all_tasks, max_pending_tasks)
    else:
        yield from (task() for task in all_tasks)
    if iteration_errors:
        raise iteration_errors[0]


def run_optional_tasks[T](tasks: Sequence[Callable[[], T]], max_pending_tasks: int) -> Iterator[T | None]:
    """Yield the results of `tasks` as `run_tasks` does, but None for each remaining task if a worker dies.

    This is for tasks that are only an optimization.
    """
    remaining_task_count = len(tasks)
    with contextlib.suppress(_WorkerCrashError):
        for result in run_tasks(tasks, max_pending_tasks):
            remaining_task_count -= 1
            yield result
    yield from itertools.repeat(None, remaining_task_count)


def _iter_until_error[T](items: Iterable[T], errors: list[Exception]) -> Iterator[T]:
    """Yield `items`. If their iteration raises an input error, append it to `errors` and stop."""
    try:
        yield from items
    except (Error, EOFError, OSError) as error:
        errors.append(error)


def _create_process_pool() -> ProcessPoolExecutor | None:
    """Return a running process pool, or None if workers would not help or cannot start."""
    worker_count = min(os.process_cpu_count() or 1, _MAX_WORKERS)
    if worker_count < 2 or threading.active_count() > 1:  # A fork would copy locks that other threads hold.
        return None
    importlib.import_module("userprio.condor.jobs.parser")  # Once before the fork, instead of once in each worker.
    fork_context = multiprocessing.get_context("fork")
    if fork_context.current_process().daemon:
        return None
    executor = None
    try:
        # The executor needs semaphores, and therefore a writable /dev/shm.
        executor = ProcessPoolExecutor(worker_count, fork_context, initializer=_initialize_worker)
        executor.submit(os.getpid).result()  # The first task forks the workers, which fails at the process limit.
    except OSError, RuntimeError:
        if executor:
            executor.kill_workers()
        return None
    return executor


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_allocator()
    allocate_huge_pages()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process ends for any reason. An orphaned worker would hold the inherited writer lock."""
    parent_process = multiprocessing.parent_process()
    assert parent_process is not None
    parent_process.join()
    os._exit(1)


def _run_in_parallel[T](
    executor: ProcessPoolExecutor, tasks: Iterable[Callable[[], T]], max_pending_tasks: int
) -> Iterator[T]:
    """Yield the results of `tasks` in order, and then shut down `executor`."""
    try:
        # `map` submits one task beyond `buffersize` before it waits for the oldest result.
        yield from executor.map(operator.call, tasks, buffersize=max_pending_tasks - 1)
    except BrokenExecutor:
        raise _WorkerCrashError from None
    finally:
        executor.shutdown(cancel_futures=True)
