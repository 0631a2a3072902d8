"""The callback through which long operations report their progress."""

from collections.abc import Callable

type ProgressCallback = Callable[[str, int, int], object]
"""Receives the description of the current task, the count of completed items and the total count."""


def ignore_progress(description: str, completed_count: int, total_count: int) -> None:
    """Do nothing; this is the default `ProgressCallback`."""
