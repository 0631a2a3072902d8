"""The `userprio` command: dispatches to a subcommand, and converts errors to messages and exit codes."""

import contextlib
import gc
import os
import sys
lazy import difflib

from userprio.cli.commands import COMMAND_BY_NAME, STATUS_COMMAND
from userprio.cli.misplaced_urls import reject_misplaced_urls
from userprio.cli.options import CommandSpec
from userprio.cli.writer import print_error, write_output
from userprio.core.errors import CallError, Error
from userprio.core.frame_stack import call_with_preallocated_stack, configure_allocator
lazy from userprio.cli.parser import CommandParser
lazy from userprio.cli.priorities import run_priorities_command
lazy from userprio.commands.status.formats import ServiceState, render_nagios_error

COMMAND_NAMES = tuple(COMMAND_BY_NAME)
_SUBCOMMAND_ONLY_OPTIONS = (
    "--since",
    "--until",
    "--period",
    "--every",
    "--by",
    "--where",
    "--output",
    "--site",
    "--keep",
)
_MIN_NAME_SIMILARITY = 0.8
_MIN_NAME_SIMILARITY_WITH_SUBCOMMAND_OPTION = 0.5
_BROKEN_PIPE_EXIT_CODE = 141  # 128 + SIGPIPE
_INTERRUPT_EXIT_CODE = 130  # 128 + SIGINT


class _MisspelledCommandError(CallError):
    """The first argument is similar to the name of a command."""


def main(arguments: list[str]) -> int:
    """Run the command line `arguments`, print any error, and return the exit code."""
    spec = COMMAND_BY_NAME.get(arguments[0]) if arguments else None
    if spec in (None, STATUS_COMMAND) and any(_is_nagios_option(argument) for argument in arguments):
        return _run_nagios_plugin(spec, arguments)
    try:
        return _run_command(spec, arguments)
    except Error as error:
        print_error(str(error), error.message_prefix)
        if spec or isinstance(error, _MisspelledCommandError):
            return error.exit_code
        return 1  # Like condor_userprio, the default command exits with 1 on any error.


def _run_command(spec: CommandSpec | None, arguments: list[str]) -> int:
    """Run the subcommand of `spec`, or the default command if it is None, and return its exit code."""
    reject_misplaced_urls(spec, arguments[1:] if spec else arguments)
    if spec:
        return int(spec.run(*CommandParser(spec).parse_command_line(arguments[1:])))
    if suggestion := _suggest_command(arguments):
        raise _MisspelledCommandError(
            f"unknown command {arguments[0]!r}; did you mean {suggestion}? "
            f"For a submitter or a group of that name, put an option first, as in -most {arguments[0]}"
        )
    return run_priorities_command(arguments)


def _is_nagios_option(argument: str) -> bool:
    """Return whether `argument` is `--nagios`, or an invalid form of it such as `-nagios` or `--nagios=1`."""
    return argument.lower().partition("=")[0] in ("--nagios", "-nagios")


def _run_nagios_plugin(spec: CommandSpec | None, arguments: list[str]) -> int:
    """Run a command line that has `--nagios`, and report any failure as UNKNOWN on standard output.

    The usual exit codes of a failure, 1 and 2, mean WARNING and CRITICAL to Nagios.
    """
    try:
        return _run_command(spec, arguments)
    except Exception as error:
        message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    with contextlib.suppress(Error, BrokenPipeError):
        write_output(render_nagios_error(message))
    return int(ServiceState.UNKNOWN)


def _suggest_command(arguments: list[str]) -> str | None:
    """Return the command of which the first of `arguments` is probably a misspelling, or None.

    The default command would treat the misspelling as a submitter name, and print an empty table.
    """
    if not arguments or not arguments[0].isalpha():
        return None

    first_argument = arguments[0].lower()
    if first_argument == "help":
        help_topics = [argument for argument in arguments if argument in COMMAND_NAMES]
        return " ".join([*help_topics[:1], "--help"])
    has_subcommand_option = any(argument.startswith(_SUBCOMMAND_ONLY_OPTIONS) for argument in arguments)
    min_similarity = _MIN_NAME_SIMILARITY_WITH_SUBCOMMAND_OPTION if has_subcommand_option else _MIN_NAME_SIMILARITY
    close_matches = difflib.get_close_matches(first_argument, COMMAND_NAMES, n=1, cutoff=min_similarity)
    anagrams = [command_name for command_name in COMMAND_NAMES if sorted(command_name) == sorted(first_argument)]
    return next(iter(anagrams + close_matches), None)


def run_cli() -> None:
    """Run the command line in `sys.argv`, and terminate the process with its exit code."""
    # Nearly all objects live until exit, so frequent garbage collections would only cost time.
    gc.set_threshold(200_000, 5, 5)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # BLAS is unused, and its threads slow start-up.
    if sys.argv[1:2] in (["ingest"], ["usage"], ["report"]):  # The commands that allocate many large arrays.
        configure_allocator()
    if sys.stderr is None:  # The descriptor was closed at start-up. `print` would write to standard output instead.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    try:
        exit_code = call_with_preallocated_stack(lambda: main(sys.argv[1:]))
    except BrokenPipeError:
        exit_code = _BROKEN_PIPE_EXIT_CODE
    except KeyboardInterrupt:
        exit_code = _INTERRUPT_EXIT_CODE
    # All output is flushed or has failed, and all files are closed. Interpreter shutdown would add 10% to a short run.
    os._exit(exit_code)
