"""Parse the default command's arguments: condor_userprio's flags and abbreviations, and userprio's extensions."""

import time
from typing import Any
lazy import re

from userprio.core.errors import CallError, CondorCompatibleError, format_suggestion

# The next three tables map each of condor_userprio's flags to its shortest accepted prefix.
_COLUMN_FLAGS = frozendict(
    all="a",
    most="mo",
    priority="prio",
    usage="us",
    quotas="q",
    surplus="su",
    sortkey="so",
    groupid="groupi",
    order="o",
)
_EDIT_FLAGS = frozendict(
    setprio="s",
    setfactor="setf",
    setfloor="setfl",
    setceiling="setc",
    setaccum="seta",
    setbegin="setb",
    setlast="setl",
    resetusage="r",
    resetall="reseta",
    delete="del",
    cancelceilinglease="ca",
    cancelfloorlease="cancelfl",
    cancelfactorlease="cancelfa",
)
_OTHER_CONDOR_FLAGS = frozendict(
    hierarchical="hi",
    heir="he",
    flat="fl",
    grouporder="groupo",
    grouprollup="g",
    allusers="allu",
    activefrom="ac",
    constraint="c",
    long="l",
    legacy="leg",
    modular="mod",
    af="af",
    autoformat="autof",
    getreslist="getres",
    inputfile="in",
    pool="p",
    name="n",
    collector="col",
    negotiator="neg",
    debug="d",
    duration="du",
)
# These cannot be abbreviated, so that HTCondor's abbreviations keep their meaning.
_EXTENSION_FLAGS = ("db", "config", "at", "source", "classic", "json", "csv", "prometheus", "help", "h", "version")
_MIN_PREFIX_BY_FLAG = _COLUMN_FLAGS | _EDIT_FLAGS | _OTHER_CONDOR_FLAGS | {name: name for name in _EXTENSION_FLAGS}
FLAG_NAMES = tuple(_MIN_PREFIX_BY_FLAG)
FLAG_ARGUMENT_COUNTS = frozendict(
    {
        **dict.fromkeys(("db", "config", "at", "source", "inputfile", "pool", "name"), 1),
        **dict.fromkeys(("constraint", "getreslist", "duration"), 1),
        **dict.fromkeys(("resetusage", "delete", "cancelceilinglease", "cancelfloorlease", "cancelfactorlease"), 1),
        **dict.fromkeys(("setprio", "setfactor", "setfloor", "setceiling", "setaccum", "setbegin", "setlast"), 2),
        "activefrom": 3,
    }
)
"""The number of values that follow each flag, if that number is fixed and not 0."""
_AUTOFORMAT_FLAGS = ("af", "autoformat")
_SUBMITTER_NAME_PATTERN = r"""[^\s"'@]+(@[^\s"'@]+)+"""


class PriorityFlags:
    """The parsed arguments of the default command. The constructor raises `Error` for invalid `arguments`."""

    def __init__(self, arguments: list[str]) -> None:
        self.query_options: dict[str, Any] = {"config": [], "submitters": [], "constraint": []}
        """Keyword arguments for `load_accountant_state`."""
        self.column_flags: list[str] = []
        self.is_hierarchical: bool | None = None
        self.active_from_time: int | None = None
        """The earliest last usage time of a listed ad: None for the default of one day ago, and -1 for no limit."""
        self.switches: set[str] = set()
        """The names of the remaining flags that take no value."""
        self.autoformat_expressions: list[str] = []
        self.autoformat_modifiers = ""
        self.edit_arguments: list[str] = []
        """The name of the edit flag, followed by its values."""
        self.lease_duration: str | None = None
        self._remaining_arguments = arguments[::-1]  # A stack, with the next argument last.
        while self._remaining_arguments:
            argument = self._remaining_arguments.pop()
            if argument.startswith("-"):
                self._parse_flag(argument)
            else:
                self.query_options["submitters"].append(argument)

    def _parse_flag(self, argument: str) -> None:
        """Apply the flag in `argument`, and consume its values."""
        if argument.startswith("--") and "=" in argument:
            argument, _, value = argument.partition("=")
            self._remaining_arguments.append(value)
        argument = self._expand_lease_abbreviation(argument)
        flag, _, modifiers = argument.partition(":")
        flag_name = _resolve_flag_name(flag)
        if modifiers and flag_name not in (*_AUTOFORMAT_FLAGS, "debug"):
            raise _build_unknown_flag_error(argument)
        if flag_name in _EDIT_FLAGS and self.edit_arguments:
            raise CallError(f"-{self.edit_arguments[0]} cannot be combined with -{flag_name}; run one edit at a time")
        values = self._pop_values(argument, FLAG_ARGUMENT_COUNTS.get(flag_name, 0))
        if flag_name in _COLUMN_FLAGS:
            self.column_flags.append(flag_name)
        elif flag_name in _EDIT_FLAGS:
            self.edit_arguments = [flag_name, *values]
        elif flag_name in _AUTOFORMAT_FLAGS:
            self._parse_autoformat(argument, modifiers)
        else:
            self._apply_other_flag(flag_name, values)

    def _pop_values(self, flag: str, value_count: int) -> list[str]:
        """Consume and return the next `value_count` arguments, which are the values of `flag`."""
        if len(self._remaining_arguments) < value_count:
            requirement = "another parameter" if value_count == 1 else f"{value_count} parameters"
            raise CondorCompatibleError(f"Error: Argument {flag} requires {requirement}\nSee userprio -help.")
        return [self._remaining_arguments.pop() for _ in range(value_count)]

    def _expand_lease_abbreviation(self, flag: str) -> str:
        """Return the lease flag that `-d` or `-c` abbreviates in HTCondor 26 if the context implies it, else `flag`.

        Elsewhere they keep their meanings of 25.7, `-debug` and `-constraint`. `user@domain` is never an expression.
        """
        next_argument = self._remaining_arguments[-1] if self._remaining_arguments else ""
        if flag == "-c" and re.fullmatch(_SUBMITTER_NAME_PATTERN, next_argument):
            return "-cancelceilinglease"
        if flag == "-d" and not next_argument.startswith("-"):
            remaining_flag_names = {
                _find_flag_name(argument) for argument in self._remaining_arguments if argument.startswith("-")
            }
            if self.edit_arguments or not remaining_flag_names.isdisjoint(_EDIT_FLAGS):
                return "-duration"
        return flag

    def _apply_other_flag(self, flag_name: str, values: list[str]) -> None:
        """Apply a flag that is not a column, edit or autoformat flag."""
        match flag_name:
            case "hierarchical" | "heir" | "flat" | "grouporder":
                self.is_hierarchical = flag_name in ("hierarchical", "heir")
                self.switches.add(flag_name)
            case "allusers":
                self.active_from_time = -1
            case "activefrom":
                self.active_from_time = _parse_active_from_date(*values)
            case "config" | "constraint":
                self.query_options[flag_name] += values
            case "db" | "at" | "source" | "inputfile" | "pool" | "name":
                self.query_options[flag_name] = values[0]
            case "getreslist":
                self.query_options["claims_of"] = values[0]
            case "collector" | "negotiator":
                self.query_options["collector"] = flag_name == "collector"
            case "duration":
                self.lease_duration = values[0]
            case "legacy":
                self.switches.discard("modular")
            case _:
                self.switches.add(flag_name)

    def _parse_autoformat(self, flag: str, modifiers: str) -> None:
        """Consume the expressions that follow `-af`, up to the next flag."""
        if not self._remaining_arguments or self._remaining_arguments[-1].startswith("-"):
            raise CondorCompatibleError(
                f"Error: Argument {flag} requires at least one attribute parameter\n"
                "\t\te.g. condor_prio -af Name\nSee userprio -help."
            )
        self.autoformat_modifiers += modifiers
        while self._remaining_arguments and not self._remaining_arguments[-1].startswith("-"):
            self.autoformat_expressions.append(self._remaining_arguments.pop())


def _find_flag_name(flag: str) -> str | None:
    """Return the full name, without dashes, that `flag` abbreviates, or None if there is none.

    With two dashes, the full name is required. An ambiguous prefix selects the flag with the longest minimum prefix.
    """
    abbreviation = flag.removeprefix("-")
    if abbreviation.removeprefix("-") in _MIN_PREFIX_BY_FLAG:
        return abbreviation.removeprefix("-")
    matching_names = [
        flag_name
        for flag_name, min_prefix in _MIN_PREFIX_BY_FLAG.items()
        if flag_name.startswith(abbreviation) and abbreviation.startswith(min_prefix)
    ]
    return max(matching_names, key=lambda flag_name: len(_MIN_PREFIX_BY_FLAG[flag_name]), default=None)


def _resolve_flag_name(flag: str) -> str:
    """Return the full name that `flag` abbreviates. Raise `CallError` if there is none."""
    flag_name = _find_flag_name(flag)
    if flag_name is None:
        raise _build_unknown_flag_error(flag)
    return flag_name


def _build_unknown_flag_error(flag: str) -> CallError:
    suggestion = format_suggestion(flag, (f"-{flag_name}" for flag_name in FLAG_NAMES))
    return CallError(f"there is no option {flag}{suggestion} (userprio -help lists them)")


def _parse_active_from_date(month: str, day: str, year: str) -> int:
    """Return the Unix time of local midnight on the date. A two-digit `year` is in 1950 to 2049."""
    is_numeric = all(text.isdecimal() and len(text) < 5 for text in (month, day, year))
    if not (is_numeric and 1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        raise CallError(
            f"-activefrom: invalid date '{month} {day} {year}'; expected a month, a day and a year, such as 3 1 2026"
        )
    full_year = int(year)
    if full_year < 50:
        full_year += 2000
    elif full_year <= 1900:
        full_year += 1900
    return int(time.mktime((full_year, int(month), int(day), 0, 0, 0, 0, 0, -1)))
