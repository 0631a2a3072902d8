"""Parsing and validation of the arguments that several commands share."""

import enum
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from userprio.core.errors import CallError

JOBS_SOURCE, ACCOUNTANT_SOURCE = "jobs", "accountant"
"""The values of `-source`."""
_MAX_NUMERIC_ARGUMENT = 1e15
_MAX_POOL_SIZE_PERCENT = 1e6

type DatabaseArgument = str | os.PathLike[str] | None
"""A path, a `postgresql://` URL, or None for `$USERPRIO_DB` or else the file in the XDG data directory."""
type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""One path or several."""


class StateSource(enum.Enum):
    """Where a command reads the negotiator's state, or sends an edit."""

    FILE = enum.auto()
    POOL = enum.auto()
    DATABASE = enum.auto()


class SourceOptions(NamedTuple):
    """Which of the options that select a `StateSource` are present."""

    has_file: bool = False
    has_pool: bool = False
    has_db: bool = False
    has_at: bool = False
    usage_source: str | None = None
    """The value of `-source`."""

    def resolve_source(self) -> StateSource | None:
        """Return the source that the options select, or None if they select none. Raise if they conflict."""
        if self.usage_source not in (None, JOBS_SOURCE, ACCOUNTANT_SOURCE):
            raise CallError(f"-source: invalid value {self.usage_source!r}; expected jobs or accountant")
        if self.usage_source == JOBS_SOURCE and (self.has_file or self.has_pool):
            raise CallError(
                "-source jobs cannot be combined with -inputfile, -pool, -negotiator or -collector; "
                "it reads only the database"
            )
        if self.has_file:
            return StateSource.FILE
        if self.has_pool and self.has_at:
            raise CallError("--at cannot be combined with --pool; omit --at, or omit --pool to read the database")
        if self.has_pool:
            return StateSource.POOL
        if self.has_db or self.has_at or self.usage_source:
            return StateSource.DATABASE
        return None


class PoolSizeOverride(NamedTuple):
    """The value of `--pool-size`: a slot weight, or a factor to apply to the actual pool size."""

    value: float
    is_factor: bool = False

    def apply(self, actual_pool_size: float | None) -> float:
        """Return the pool size to use instead of `actual_pool_size`, which is None if unknown."""
        if not self.is_factor:
            return self.value
        if actual_pool_size is None:
            raise CallError(
                "--pool-size: cannot apply a percentage, as the pool's size is not known; expected a number such as 500"
            )
        return round(actual_pool_size * self.value, 9)


def normalize_paths(paths: Paths) -> list[str]:
    """Return `paths`, which is one path or several, as a list of strings."""
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths]


def normalize_names(names: str | int | Iterable[str | int]) -> list[str]:
    """Return `names`, which is one name or several, as a list of stripped strings."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [_normalize_name(names)]
    return [_normalize_name(name) for name in names]


def _normalize_name(name: object) -> str:
    if not isinstance(name, str | numbers.Integral):  # The float 1234.10 would select the job 1234.1.
        raise CallError(f"invalid name {name!r} of type {type(name).__name__}; expected a string, in quotes")
    return str(name).strip()


def split_name_list(name_lists: str | Iterable[str]) -> list[str]:
    """Return the names in `name_lists`, each of which is separated by commas or white space."""
    return [name for name_list in normalize_names(name_lists) for name in name_list.replace(",", " ").split()]


def parse_number(option_name: str, value: str | float, require_positive: bool = False) -> float:
    """Return `value` as a non-negative number, or a positive one if `require_positive`."""
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise CallError(f"{option_name}: {value} is not a number; expected a value such as 100")
    if number < 0:
        raise CallError(f"{option_name}: {value} is negative; expected a value such as 100")
    if require_positive and number == 0:
        raise CallError(f"{option_name}: {value} is zero; expected a positive value such as 100")
    if number > _MAX_NUMERIC_ARGUMENT:
        raise CallError(f"{option_name}: {value} is too large; the maximum is {_MAX_NUMERIC_ARGUMENT:g}")
    return number


def parse_assignments(
    option_name: str, assignments: Mapping[str, object] | Iterable[str], example: str
) -> dict[str, str]:
    """Return `assignments`, a mapping or `NAME=VALUE` strings, as a dict. `example` is for the error message."""
    if isinstance(assignments, Mapping):
        return {name: str(value) for name, value in assignments.items()}
    value_by_name = {}
    for assignment in normalize_names(assignments):
        name, separator, value = assignment.partition("=")
        if not (name and separator):
            raise CallError(
                f"{option_name}: invalid assignment {assignment!r}; expected NAME=VALUE, as in {option_name} {example}"
            )
        value_by_name[name.strip()] = value.strip()
    return value_by_name


def validate_min_integer(option_name: str, value: object, minimum: int) -> None:
    """Raise `CallError` unless `value` is None or an integer of at least `minimum`."""
    if value is None:
        return
    if not isinstance(value, numbers.Integral):
        raise CallError(f"{option_name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise CallError(f"{option_name} must be at least {minimum}, got {value}")


def parse_absolute_pool_size(value: str | float | None) -> float | None:
    """Return the `--pool-size` of a command that accepts only a positive number, or None if `value` is None."""
    return None if value is None else parse_number("--pool-size", value, require_positive=True)


def parse_pool_size(value: str | float | None, require_positive: bool = False) -> PoolSizeOverride | None:
    """Parse `value`: a size (`500`), a change (`+20%`, `-10%`) or a percentage (`120%`). None gives None."""
    if value is None:
        return None
    text = str(value).strip()
    if not text.endswith("%"):
        if text.startswith("+"):
            raise CallError(f"--pool-size: {text} could be a size or a change; expected a value such as 500 or +20%")
        return PoolSizeOverride(parse_number("--pool-size", value, require_positive))
    try:
        percent = float(text[:-1])
    except ValueError:
        percent = math.nan
    if not abs(percent) <= _MAX_POOL_SIZE_PERCENT:  # Also true for NaN.
        raise CallError(
            f"--pool-size: {text} is not a percentage of at most {_MAX_POOL_SIZE_PERCENT:,.0f}%; "
            "expected a value such as +20% or -10%"
        )
    is_relative_change = text.startswith(("+", "-"))
    if is_relative_change:
        percent += 100
    if percent <= 0:
        raise CallError(f"--pool-size: {text} leaves no pool capacity; expected a value such as -10% or 120%")
    return PoolSizeOverride(percent / 100, is_factor=True)
