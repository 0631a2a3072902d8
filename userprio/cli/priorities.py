"""`userprio [FLAGS]`: the condor_userprio table, its raw output and its edits."""

import itertools
import sys
lazy import importlib.metadata

from userprio.cli.commands import COMMAND_BY_NAME, COMMANDS
from userprio.cli.priority_flags import FLAG_ARGUMENT_COUNTS, PriorityFlags
from userprio.cli.writer import print_notice, print_warning_lines, write_output
from userprio.core.errors import CallError
lazy from userprio.commands.priorities.ad_format import (
    format_edit_confirmation,
    is_raw_autoformat,
    render_autoformat,
    render_claims,
    render_long_ads,
)
lazy from userprio.commands.priorities.command import (
    State,
    build_priorities_report,
    evaluate_autoformat,
    get_submitter_claims,
    load_accountant_state,
    validate_autoformat_expressions,
)
lazy from userprio.commands.priorities.edits import (
    execute_edit,
    parse_edit,
    parse_lease_duration,
    reject_recursive_call,
    validate_submitter_name,
)
lazy from userprio.commands.priorities.layout import PriorityTableOptions, build_priority_table
lazy from userprio.commands.priorities.table_format import render_classic_table, render_priority_table
lazy from userprio.core.periods import DAY
lazy from userprio.output.formats import render_report

_COMMAND_SUMMARIES = "\n".join(f"  userprio {spec.name + spec.operand_synopsis:17} {spec.summary}" for spec in COMMANDS)
HELP_TEXT = f"""\
usage: userprio [FLAGS] [SUBMITTER...]
       userprio COMMAND [OPTIONS]

commands, each with its own --help:
{_COMMAND_SUMMARIES}

Without a command, userprio prints the condor_userprio table, now or at any past
time. It takes condor_userprio's flags and abbreviations:

columns  -most (the default), -all, -priority, -usage, -quotas, -surplus,
         -sortkey, -groupid, -order
layout   -hierarchical       users under their groups (the default)
         -flat               one list
         -grouporder         groups first, breadth first, then users
         -grouprollup        each group with the totals of its subtree
         -classic            the layout of 2011
rows     -allusers           also submitters inactive for over a day
         -activefrom M D Y   submitters active since this date
         -constraint EXPR    ads for which a ClassAd expression is true
         SUBMITTER...        only these, even if inactive; `physics.alice` is
                             that name at any domain
raw      -long [-legacy|-modular], -af[:jlhVr,tng] EXPR..., -json, -csv,
         -prometheus
         -getreslist USER    the slots that a submitter has claimed
source   -db PATH|URL        a database (default: $USERPRIO_DB, else in the XDG
                             data directory)
         -at TIME            a past time: 2026-03-01T14:30, "last tuesday"
         -source jobs|accountant
         -config PATH        use this configuration instead of the stored ones
         -inputfile FILE     a dump of condor_userprio -l, or Accountantnew.log
         -pool HOST, -name NEGOTIATOR, -negotiator, -collector    a live pool
         Default: the local pool if there is one, else the database.
edits    -setprio USER N, -setfactor USER N, -setfloor USER N,
         -setceiling USER N, -setaccum USER SECONDS, -setbegin USER TIME,
         -setlast USER TIME, -resetusage USER, -resetall, -delete USER
         -duration SECONDS   makes a ceiling, floor or factor a lease
         -cancelceilinglease USER, -cancelfloorlease USER,
         -cancelfactorlease USER
         These change the live negotiator or, with -source jobs, the accounts
         derived from jobs.
other    -help, -version

examples:
  userprio -all -allusers -grouporder -grouprollup
  userprio -at "last tuesday" -usage
"""


def run_priorities_command(arguments: list[str]) -> int:
    """Run the help, edit or query that `arguments` specify, and return the exit code."""
    flags = _parse_flags(arguments)
    if flags.switches & {"help", "h"}:
        write_output(HELP_TEXT)
    elif "version" in flags.switches:
        write_output(f"userprio {importlib.metadata.version('userprio')}\n")
    elif flags.edit_arguments:
        _run_edit(flags, arguments)
    elif flags.lease_duration is not None:
        raise CallError(f"-duration {flags.lease_duration} requires -setceiling, -setfloor or -setfactor")
    else:
        _run_query(flags, _find_first_word(arguments))
    return 0


def _parse_flags(arguments: list[str]) -> PriorityFlags:
    """Parse `arguments`. If they are invalid and contain a subcommand name, the error names that as the cause."""
    try:
        return PriorityFlags(arguments)
    except CallError:
        for previous_argument, argument in itertools.pairwise(arguments):
            is_flag_value = previous_argument.lstrip("-") in FLAG_ARGUMENT_COUNTS
            if argument in COMMAND_BY_NAME and not is_flag_value:
                message = f"{argument}: a command must be the first argument, as in `userprio {argument} [OPTIONS]`"
                raise CallError(message) from None
        raise


def _run_edit(flags: PriorityFlags, arguments: list[str]) -> None:
    """Validate and execute the edit in `flags`, and print its confirmation."""
    reject_recursive_call(arguments)
    edit = parse_edit(*flags.edit_arguments)
    duration_seconds = parse_lease_duration(edit, flags.lease_duration)
    if operands := flags.query_options["submitters"]:
        raise CallError(f"-{edit.action}: unexpected argument {operands[0]!r}; see userprio -help")
    for flag_name in ("inputfile", "at"):
        if flag_name in flags.query_options:
            raise CallError(
                f"-{edit.action} cannot be combined with -{flag_name}; "
                "an edit changes the current state of a live negotiator or the database"
            )
    target_options = {key: flags.query_options.get(key) for key in ("db", "pool", "name", "source")}
    print_warning_lines(
        execute_edit(edit.action, edit.submitter, edit.value, duration=duration_seconds, **target_options)
    )
    write_output(format_edit_confirmation(edit, duration_seconds))


def _find_first_word(arguments: list[str]) -> str | None:
    """Return the argument in the position of a command, which may follow `-db`. A flag or a full name gives None."""
    match arguments:
        case ["-db" | "--db", _, *remaining_arguments]:
            return _find_first_word(remaining_arguments)
        case [argument, *remaining_arguments] if argument.startswith("--db="):
            return _find_first_word(remaining_arguments)
        case [argument, *_] if not argument.startswith("-") and "@" not in argument:
            return argument
    return None


def _run_query(flags: PriorityFlags, first_word: str | None) -> None:
    """Load the accountant state that `flags` select, and print it. `first_word` must name one of its ads."""
    for command_name in set(flags.query_options["submitters"]) & set(COMMAND_BY_NAME):
        print_warning_lines([f"{command_name}: treated as a submitter name; a command must be the first argument"])
    validate_autoformat_expressions(flags.autoformat_expressions)
    if "claims_of" in flags.query_options:
        validate_submitter_name("getreslist", flags.query_options["claims_of"])
    state = load_accountant_state(**flags.query_options, rollup="grouprollup" in flags.switches)
    if first_word is not None and (warning := state.warning_by_unmatched_name.get(first_word)):
        raise CallError(f"{first_word!r} is not a command (see userprio -help), and {warning}")
    content = _render_state(flags, state)
    if state.needs_source_notice or sys.stderr.isatty():
        print_notice(f"userprio: from {state.source_description}")
    print_warning_lines(state.warnings)
    write_output(content)


def _render_state(flags: PriorityFlags, state: State) -> str | bytes:
    """Return `state` in the output format that `flags` select."""
    switches = flags.switches
    if "claims_of" in flags.query_options:
        return render_claims(
            get_submitter_claims(state, flags.query_options["claims_of"]), state.reference_time, "long" in switches
        )
    if flags.autoformat_expressions:
        value_rows = evaluate_autoformat(
            state, flags.autoformat_expressions, is_raw=is_raw_autoformat(flags.autoformat_modifiers)
        )
        return render_autoformat(flags.autoformat_expressions, value_rows, flags.autoformat_modifiers)
    for output_format in ("json", "csv", "prometheus"):
        if output_format in switches:
            return render_report(build_priorities_report(state), output_format)
    if "long" in switches:
        return render_long_ads(state.snapshot, state.ad_numbers, "modular" in switches)
    active_from_time = state.reference_time - DAY if flags.active_from_time is None else flags.active_from_time
    includes_inactive = bool(flags.query_options["submitters"]) and flags.active_from_time is None
    table_options = PriorityTableOptions(
        tuple(flags.column_flags), flags.is_hierarchical, "grouporder" in switches, active_from_time, includes_inactive
    )
    if "classic" in switches:
        return render_classic_table(state.snapshot, table_options, state.default_factor)
    return render_priority_table(build_priority_table(state.snapshot, table_options))
