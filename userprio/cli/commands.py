"""The subcommands. To add one, declare its `CommandSpec` and list it in `COMMANDS`.

Each command's package is imported lazily. A `run` that is a lambda defers that import until the call.
"""

import sys
from collections.abc import Callable

from userprio.cli.options import (
    COMMON_FORMATS,
    OVERRIDE_OPTIONS,
    PERIOD_OPTIONS,
    SELECTION_OPTIONS,
    CommandSpec,
    Option,
    ParsedOptions,
    build_usage_error,
)
from userprio.cli.writer import (
    OutputTarget,
    get_exit_code,
    print_notice,
    print_warning_lines,
    write_group_pages,
    write_output,
    write_page,
    write_report,
    write_stream,
)
lazy from userprio.cli.writer import open_progress_bar
lazy from userprio.commands.budget.command import build_budget_report
lazy from userprio.commands.check.command import check_configuration
lazy from userprio.commands.ingest.command import Incomplete, run_ingest
lazy from userprio.commands.ingest.session import Summary
lazy from userprio.commands.jobs.command import stream_jobs
lazy from userprio.commands.pages.command import build_page, build_statements, build_usage_page
lazy from userprio.commands.quotas.command import build_allocation_report
lazy from userprio.commands.replay.command import build_replay_report
lazy from userprio.commands.replay.page import build_replay_page
lazy from userprio.commands.report.command import build_quota_report
lazy from userprio.commands.status.command import build_status_report
lazy from userprio.commands.status.formats import (
    get_service_state,
    render_nagios_status,
)
lazy from userprio.commands.usage.command import (
    build_usage_counter_report,
    build_usage_display_report,
    build_usage_report,
)
lazy from userprio.core.text import format_count

_CONFIG_OPERAND_HINT = "specify a configuration with --config"
_DEFAULT_NAGIOS_MAX_AGE = "1d"


def _run_ingest_command(options: ParsedOptions, _output: OutputTarget) -> int:
    is_dry_run = "dry_run" in options
    try:
        with open_progress_bar("records") as progress_bar:
            if progress_bar:
                options |= {"on_read": progress_bar.on_read, "on_progress": progress_bar.on_progress}
            summary = run_ingest(**options)
    except Incomplete as error:
        _print_ingest_summary(error.summary, is_dry_run)
        raise
    _print_ingest_summary(summary, is_dry_run)
    return get_exit_code(summary.warnings)


def _print_ingest_summary(summary: Summary, is_dry_run: bool) -> None:
    """Print the warnings of `summary`. The counts are for a terminal or a dry run only, so that cron stays silent."""
    if is_dry_run or sys.stderr.isatty():
        count_by_noun = {
            "finished job": summary.jobs,
            "job update": summary.updated,
            "snapshot": summary.snapshots,
            "sample": summary.samples,
            "configuration": summary.configurations,
        }
        counts_text = ", ".join(format_count(count, noun) for noun, count in count_by_noun.items() if count)
        verb = "would store" if is_dry_run else "stored"
        for line in (f"{verb} {counts_text or 'nothing new'}", *summary.notes):
            print_notice(f"userprio: {line}")
    print_warning_lines(summary.warnings)


INGEST_COMMAND = CommandSpec(
    name="ingest",
    summary="store new pool data in the database",
    description="store new pool data in the database. It is idempotent, and designed for cron.",
    examples=(
        "",
        "--config groups.conf --pool-size 10 /var/lib/condor/spool/history",
        "--pool cm.example.org",
        "--db backup.db /var/lib/userprio/pool.db",
    ),
    shared_options=("db", "config", "pool-size", "pool", "name", "at", "tz", "site"),
    specific_options=(
        Option(
            "paths",
            "a history file (with its rotations), an epoch file, output of HTCondor's tools, a directory of these, "
            "- for standard input, or another userprio database (a file or URL); default: the local HTCondor",
            "PATH",
            nargs="*",
        ),
        Option("--replace", "delete the stored configurations after --at (default: all)", action="store_true"),
        Option("--keep", "also store this job attribute, in this and later runs; repeatable", "ATTR", action="append"),
        Option("--rescan", "reread ingested files, for kept attributes and corrections", action="store_true"),
        Option(
            "--rebuild",
            "upgrade the database and recompute all aggregates; without other options, HTCondor is not required",
            action="store_true",
        ),
        Option("--dry-run", "print what would be stored, without changing the database", action="store_true"),
        Option("--wait", "timeout for the writer lock, if another run holds it (default: 600)", "SECONDS"),
    ),
    output_formats=(),
    run=_run_ingest_command,
)


def _run_usage_command(options: ParsedOptions, output: OutputTarget) -> int:
    match output.output_format:
        case "html":
            return write_page(build_usage_page(**options), output)
        case "prometheus":
            return write_report(build_usage_counter_report(**options), output)
        case "table" | "markdown":
            return write_report(build_usage_display_report(**options), output)
        case _:
            return write_report(build_usage_report(**options), output)


USAGE_COMMAND = CommandSpec(
    name="usage",
    summary="usage by group, user or attribute, in any period",
    examples=(
        "--period last-month",
        "--period last-month --by group --by user --compare previous",
        "--since 7d --by user --columns wait_median_hours,memory_efficiency --sort slot_hours --top 10",
        "--period 2026 --every month --depth 1 --format csv",
        "--where 'ProjectName == \"climate\"'",
    ),
    shared_options=("db", *PERIOD_OPTIONS, *SELECTION_OPTIONS),
    specific_options=(
        Option(
            "--by",
            "group (default), submitter, user, owner, schedd, reason, a kept attribute or a ClassAd expression; "
            "repeatable",
            "KEY",
            action="append",
        ),
        Option(
            "--compare",
            "compare each metric with the previous period, or with a year earlier",
            choices=("previous", "year"),
            type=str.lower,
        ),
        Option(
            "--source",
            "compute usage from job records (default), from the accountant's counters, or from both",
            choices=("jobs", "accountant", "both"),
        ),
    ),
    output_formats=(*COMMON_FORMATS, "html", "prometheus"),
    run=_run_usage_command,
)


def _run_jobs_command(options: ParsedOptions, output: OutputTarget) -> int:
    with stream_jobs(**options) as stream:
        return write_stream(stream, output)


JOBS_COMMAND = CommandSpec(
    name="jobs",
    summary="the jobs in a usage total, or one job's details",
    description="list the jobs in a total of `usage`, or show one job's details.",
    examples=(
        "1234.5",
        "--period last-month --user ann",
        "--since 7d --group physics --runs --format csv",
        "--doubtful",
    ),
    shared_options=("db", *PERIOD_OPTIONS, *SELECTION_OPTIONS),
    specific_options=(
        Option("ids", "a cluster (1234), a job (1234.5) or a GlobalJobId", "ID", nargs="*"),
        Option("--runs", "print one row per run", action="store_true"),
        Option("--doubtful", "only jobs whose totals failed validation", action="store_true"),
    ),
    run=_run_jobs_command,
)

QUOTAS_COMMAND = CommandSpec(
    name="quotas",
    summary="quota, demand and surplus per group",
    description="show quota, demand and surplus per group, explain an allocation, or evaluate a change.",
    examples=(
        "--explain physics.cms",
        "--explain alice --pool cm.example.org",
        "--set GROUP_QUOTA_physics=200",
        "--config groups.conf --pool-size 100 --demand physics=80 --demand bio=50",
    ),
    shared_options=("db", "at", "tz", "pool", "name", "config", "pool-size", "set", "depth"),
    specific_options=(
        Option(
            "--demand",
            "slots requested by a group or a submitter (a name with @), including running jobs; or a file from "
            "`condor_status -submitters -l`; repeatable",
            "NAME=N",
            action="append",
        ),
        Option("--in-use", "slots in use by a group or a submitter; repeatable", "NAME=N", action="append"),
        Option("--compare", "compare with this complete configuration; repeatable", "PATH", action="append"),
        Option("--explain", "explain the allocation of a group, submitter or user, and why its jobs wait", "NAME"),
    ),
    output_formats=(*COMMON_FORMATS, "prometheus"),
    operand_hint=f"{_CONFIG_OPERAND_HINT}, or a name with --explain",
    run=lambda options, output: write_report(build_allocation_report(**options), output),
)


def _run_report_command(options: ParsedOptions, output: OutputTarget) -> int:
    if options.pop("each_group", False):
        if output.requested_format not in (None, "html") or not output.path or output.is_stdout:
            message = "--each-group: writes HTML files to a directory; give --format html --output DIR"
            raise build_usage_error("report", message)
        return write_group_pages(build_statements(**options), output.path)
    if output.output_format == "html":
        return write_page(build_page(**options), output)
    return write_report(build_quota_report(**options), output)


REPORT_COMMAND = CommandSpec(
    name="report",
    summary="quota compared with usage over a period",
    examples=(
        "--period last-month",
        "--period last-month --format html --output month.html",
        "--period last-month --each-group --format html --output statements",
        "--period 2026q1 --set GROUP_QUOTA_bio=50",
    ),
    shared_options=("db", *PERIOD_OPTIONS, "columns", *OVERRIDE_OPTIONS),
    specific_options=(
        Option("--each-group", "write GROUP.html for each group to the directory --output", action="store_true"),
    ),
    output_formats=(*COMMON_FORMATS, "html", "prometheus"),
    run=_run_report_command,
)

BUDGET_COMMAND = CommandSpec(
    name="budget",
    summary="the used and remaining amount of each award",
    description="show the used and remaining amount of each award. Exit with 3 if one has reached its warn_at.",
    examples=("", "--at 2026-04-01 --group physics", "--format prometheus --output budget.prom"),
    shared_options=("db", "at", "tz", "group", "config", "name", "site"),
    output_formats=(*COMMON_FORMATS, "prometheus"),
    run=lambda options, output: write_report(build_budget_report(**options), output),
)


def _run_replay_command(options: ParsedOptions, output: OutputTarget) -> int:
    if output.output_format == "html":
        return write_page(_call_with_progress_bar(build_replay_page, options), output)
    return write_report(_call_with_progress_bar(build_replay_report, options), output)


def _call_with_progress_bar[ResultT](build_result: Callable[..., ResultT], options: ParsedOptions) -> ResultT:
    with open_progress_bar("jobs") as progress_bar:
        return build_result(**options, on_progress=progress_bar.on_progress if progress_bar else None)


REPLAY_COMMAND = CommandSpec(
    name="replay",
    summary="simulated wait times under other quotas",
    description="simulate the wait times of past jobs under other quotas, or in another pool.",
    examples=(
        "--period last-month --set GROUP_ACCEPT_SURPLUS_biology=true",
        "--period 2026q1 --config proposed.conf --pool-size +20%",
        "--period last-month --slots new-machines.ads --output replay.html",
    ),
    shared_options=("db", *PERIOD_OPTIONS, *OVERRIDE_OPTIONS),
    specific_options=(Option("--slots", "simulate the machines in this output of `condor_status -l`", "FILE"),),
    output_formats=(*COMMON_FORMATS, "html"),
    operand_hint=_CONFIG_OPERAND_HINT,
    run=_run_replay_command,
)

CHECK_COMMAND = CommandSpec(
    name="check",
    summary="errors in a group configuration",
    description="validate a group configuration. Exit with 3 if it has errors, and with 0 if it has only warnings.",
    examples=("--config /etc/condor/config.d --pool-size 2000", "--pool cm.example.org"),
    shared_options=("config", "pool-size", "pool", "name", "db", "set"),
    operand_hint=_CONFIG_OPERAND_HINT,
    run=lambda options, output: write_report(check_configuration(**options), output),
)


def _run_status_command(options: ParsedOptions, output: OutputTarget) -> int:
    if not options.pop("nagios", False):
        return write_report(build_status_report(**options), output)
    if output.requested_format or output.path is not None:
        raise build_usage_error("status", "--nagios cannot be combined with --format or --output")
    options.setdefault("max_age", _DEFAULT_NAGIOS_MAX_AGE)
    report = build_status_report(**options)
    write_output(render_nagios_status(report))
    return get_service_state(report)


STATUS_COMMAND = CommandSpec(
    name="status",
    summary="database contents, data age and coverage gaps",
    description="show the contents of the database, the age of its data, and coverage gaps.",
    examples=("", "--max-age 30m", "--max-age 30m --nagios", "--format prometheus --output userprio.prom"),
    shared_options=("db", "tz", "site"),
    specific_options=(
        Option("--max-age", "exit with 3 if any schedd's data is older: 900, 30m, 2h, 1d", "AGE"),
        Option(
            "--nagios",
            "run as a Nagios plugin: exit with 0 if OK, 1 for a gap, 2 if --max-age (default: 1d) is exceeded, "
            "3 if unknown",
            action="store_true",
        ),
    ),
    output_formats=(*COMMON_FORMATS, "prometheus"),
    run=_run_status_command,
)

COMMANDS = (
    INGEST_COMMAND,
    USAGE_COMMAND,
    JOBS_COMMAND,
    QUOTAS_COMMAND,
    REPORT_COMMAND,
    BUDGET_COMMAND,
    REPLAY_COMMAND,
    CHECK_COMMAND,
    STATUS_COMMAND,
)
"""In the order in which the help text lists them."""
COMMAND_BY_NAME = frozendict({spec.name: spec for spec in COMMANDS})
