"""The types that declare a subcommand, and the shared options, which mean the same in every subcommand.

Every command loads this module, `--help` included, so it imports neither argparse nor `NamedTuple`, whose first use
loads `ast` and `annotationlib`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from userprio.cli.writer import OutputTarget
from userprio.core.errors import CallError
from userprio.core.interval_units import INTERVAL_UNITS

COMMON_FORMATS = ("table", "markdown", "csv", "json")

type ParsedOptions = dict[str, Any]
"""The options that were given, as keyword arguments of the command's Python function."""


class Option:
    """An option or an operand. The fields are parameters of `ArgumentParser.add_argument`; None omits one."""

    def __init__(
        self,
        name: str,
        help: str,
        metavar: str | None = None,
        action: str | None = None,
        choices: Sequence[str] | None = None,
        type: Callable[[str], object] | None = None,
        nargs: str | None = None,
    ) -> None:
        self.name = name
        self.help = help
        self.metavar = metavar
        self.action = action
        self.choices = choices
        self.type = type
        self.nargs = nargs


class CommandSpec:
    """The declaration of a subcommand, from which its parser, help text, man page and completion are built."""

    def __init__(
        self,
        name: str,
        summary: str,
        examples: Sequence[str],
        shared_options: Sequence[str],
        run: Callable[[ParsedOptions, OutputTarget], int],
        description: str = "",
        specific_options: Sequence[Option] = (),
        output_formats: Sequence[str] = COMMON_FORMATS,
        operand_hint: str = "",
    ) -> None:
        self.name = name
        self.summary = summary
        """Its line in `userprio --help`."""
        self.examples = examples
        """Command lines, without `userprio` and `name`."""
        self.shared_options = shared_options
        """Keys of `SHARED_OPTIONS`."""
        self.run = run
        """Runs the command, writes the result and returns the exit code."""
        self.description = description
        """The first paragraph of the command's --help. If empty, `summary` is used."""
        self.specific_options = specific_options
        """The options and operands that are not in `SHARED_OPTIONS`."""
        self.output_formats = output_formats
        """The choices of --format. If empty, the command has neither --format nor --output."""
        self.operand_hint = operand_hint
        """Appended to the error for an unexpected operand."""

    @property
    def operand_synopsis(self) -> str:
        """The operands as a usage line shows them, such as " [PATH...]"."""
        return "".join(f" [{option.metavar}...]" for option in self.specific_options if not option.name.startswith("-"))


def build_usage_error(command_name: str, message: str) -> CallError:
    """Return the error for an invalid command line, with a reference to the help of `command_name`."""
    return CallError(f"{message}; see `userprio {command_name} --help`")


_SHARED_OPTION_LIST = (
    Option("--db", "the database (default: $USERPRIO_DB, else ~/.local/share/userprio/userprio.db)", "PATH|URL"),
    Option(
        "--config",
        "HTCondor configuration: a file, a config.d directory or `condor_config_val -dump` output; repeatable",
        "PATH",
        action="append",
    ),
    Option("--pool-size", "the pool's total slot weight; in quotas and replay also a change, such as +20%%", "N"),
    Option("--pool", "a live pool's central manager, or `local` for the local pool", "HOST"),
    Option("--name", "the negotiator's name, if the pool has several", "NEGOTIATOR"),
    Option("--at", "a point in time: 2026-03-01, 2026-03-01T14:30, yesterday 18:00, 7d or Unix seconds", "TIME"),
    Option("--since", "the start of the period (default: the start of the stored data)", "TIME"),
    Option("--until", "the end of the period (exclusive)", "TIME"),
    Option("--period", "a calendar day, month, quarter or year: 2026-03, 2026q1, 2026, fy2026, last-month"),
    Option("--every", "split the period into intervals", choices=INTERVAL_UNITS, type=str.lower),
    Option("--tz", "the time zone, such as Europe/Berlin (default: the site's)", "ZONE"),
    Option(
        "--group", "only this group and its subgroups; <none> selects jobs in no group; repeatable", action="append"
    ),
    Option("--user", "only this user or submitter, at any domain; repeatable", "NAME", action="append"),
    Option("--where", "only jobs for which a ClassAd expression is true", "EXPR", action="append"),
    Option("--uncharged", "select the jobs that the pool does not charge for", action="store_true"),
    Option("--scale", "multiply hours by a kept attribute or an expression", "EXPR"),
    Option("--columns", "the metrics to show, by their JSON keys", "KEY,...", action="append"),
    Option("--sort", "sort by this metric, in descending order", "KEY"),
    Option("--top", "only the first N rows; `usage` combines the rest in one row", "N", type=int),
    Option("--depth", "merge groups deeper than N into their ancestors", "N", type=int),
    Option("--site", "the site file; `ingest` stores it, and a report uses it instead of the stored one", "FILE"),
    Option("--set", "override a configuration knob for this command; repeatable", "KNOB=VALUE", action="append"),
)
SHARED_OPTIONS = frozendict({option.name.removeprefix("--"): option for option in _SHARED_OPTION_LIST})

PERIOD_OPTIONS = ("since", "until", "period", "every", "tz")
SELECTION_OPTIONS = (
    *("group", "user", "where", "uncharged", "depth", "scale", "columns", "sort", "top"),
    *("config", "name", "site"),
)
OVERRIDE_OPTIONS = ("group", "depth", "config", "set", "pool-size", "name", "site")
