"""The `check` command: loads a group configuration and reports the errors and warnings that the rules find in it."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

from userprio.commands.check.rules import Finding, Severity, collect_findings
from userprio.condor.config.loader import ConfigSyntaxError, parse_config_texts, read_config_texts
from userprio.core.arguments import (
    DatabaseArgument,
    Paths,
    SourceOptions,
    StateSource,
    normalize_paths,
    parse_absolute_pool_size,
)
from userprio.core.errors import Error
from userprio.core.groups import WHOLE_POOL_LABEL
from userprio.core.jobs.accounts import Account
from userprio.core.negotiator.config import NegotiatorConfig, parse_group_knob
from userprio.core.negotiator.overrides import ConfigOverride, parse_knob_assignments
from userprio.core.report import Column, Formatter, Report, Row, TextLayout
from userprio.core.text import escape_terminal, format_count, wrap_text
from userprio.query.context import KnobAssignments, find_available_source
from userprio.store.connection import database_exists
lazy from userprio.condor.pool.client import LOCAL_POOL, PoolClient
lazy from userprio.query.config_history import load_config_interval_at
lazy from userprio.query.context import load_pool_size_at
lazy from userprio.store.database import open_reader
lazy from userprio.store.negotiators import resolve_negotiator
lazy from userprio.store.registry import load_accounts

_FINDING_COLUMNS = (
    Column("severity", "Severity"),
    Column("group", "Group", root_label=WHOLE_POOL_LABEL),
    *(Column(key, key.capitalize()) for key in ("setting", "message", "remedy", "place")),
)
_MAX_SYNTAX_ERRORS = 20
_MAX_CONCURRENT_REQUESTS = 16
_MULTILINE_SYNTAX_PATTERN = r"(?i)(if|elif|else|endif)\b|.*@=|.*\\$"
"""Matches a line that cannot be cleared without changing the meaning of the adjacent lines."""


class _CheckInputs(NamedTuple):
    """The inputs of the rules that come from a pool or the database."""

    config: NegotiatorConfig | None = None
    pool_size: float | None = None
    accounts: Sequence[Account] = ()
    notes: Sequence[str] = ()


def check_configuration(
    *,
    db: DatabaseArgument = None,
    config: Paths = (),
    pool: str | None = None,
    name: str | None = None,
    pool_size: float | None = None,
    set: KnobAssignments = (),
) -> Report:
    """Return a row for each finding in `config`, or else in the configuration of `pool` or of the database.

    A pool or a database also supplies the pool size and the groups that jobs request. The report has a warning if
    any finding is an error.
    """
    pool_size = parse_absolute_pool_size(pool_size)
    override, findings = _read_config_files(normalize_paths(config), parse_knob_assignments(set, name), name)
    source_options = SourceOptions(has_pool=pool is not None, has_db=db is not None)
    source = source_options.resolve_source() or find_available_source(StateSource.DATABASE)
    if source is None and not config:
        raise Error("there is no configuration to check; give --config PATH or --pool HOST")
    inputs = _CheckInputs()
    if source is StateSource.POOL and (pool is not None or not config):
        inputs = _fetch_pool_inputs(pool, name)
    if db is not None or database_exists(None):
        inputs = _add_database_inputs(inputs, db, name)
    pool_size = pool_size or inputs.pool_size
    if config:
        effective_config = override.overridden_file_config  # None after an unrecoverable syntax error.
    elif inputs.config:
        effective_config = override.apply(inputs.config)
    else:
        raise Error("the database has no configuration to check; give --config PATH or --pool HOST")
    if effective_config:
        override.validate_assignments([effective_config])
        findings += collect_findings(effective_config, pool_size, inputs.accounts)
    return _build_findings_report(findings, pool_size, inputs.notes)


def _fetch_pool_inputs(host: str | None, negotiator_name: str | None) -> _CheckInputs:
    """Return the configuration, size and queued accounts of the pool at `host`, with a note for each failed schedd."""
    client = PoolClient(host or LOCAL_POOL, negotiator_name)
    config = client.fetch_negotiator_state(int(time.time())).config
    accounts, notes = list[Account](), list[str]()
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
        futures = [
            executor.submit(client.fetch_queue_accounts, schedd_ad) for schedd_ad in client.fetch_member_schedd_ads()
        ]
        for future in futures:
            try:
                accounts += future.result()
            except Error as error:
                notes.append(f"Some jobs were not checked: {error}.")
    return _CheckInputs(config, client.fetch_pool_size(config) or None, accounts, notes)


def _add_database_inputs(inputs: _CheckInputs, db: DatabaseArgument, negotiator_name: str | None) -> _CheckInputs:
    """Return `inputs` with the stored accounts, and with the stored configuration and pool size if it lacks them."""
    with open_reader(db) as connection:
        negotiator = resolve_negotiator(connection, negotiator_name)
        config_interval = load_config_interval_at(
            negotiator, None, ConfigOverride.from_config(inputs.config), should_infer_tree=False
        )
        return inputs._replace(
            config=config_interval.explicit_config,
            pool_size=inputs.pool_size or load_pool_size_at(negotiator, None),
            accounts=[*inputs.accounts, *load_accounts(connection).values()],
        )


def _read_config_files(
    paths: list[str], assignments: dict[str, str], negotiator_name: str | None
) -> tuple[ConfigOverride, list[Finding]]:
    """Return the override of `paths` and `assignments`, and a finding for each syntax error.

    Each line that HTCondor cannot parse is cleared before a retry, so that one run finds the other errors too.
    """
    file_texts, findings = read_config_texts(paths), list[Finding]()
    while file_texts and len(findings) < _MAX_SYNTAX_ERRORS:
        try:
            return _parse_config_override(file_texts, assignments, negotiator_name), findings
        except ConfigSyntaxError as error:
            findings.append(_build_syntax_finding(error))
            if not error.line_text or re.match(_MULTILINE_SYNTAX_PATTERN, error.line_text):
                break
            repaired_texts = [(path, _clear_line(path, text, error.location)) for path, text in file_texts]
            if repaired_texts == file_texts:  # The line is from `--set`, or from an included file.
                break
            file_texts = repaired_texts
    return ConfigOverride(assignments), findings


def _parse_config_override(
    file_texts: list[tuple[str, str]], assignments: dict[str, str], negotiator_name: str | None
) -> ConfigOverride:
    """Parse `file_texts`, which are pairs of a path and its text, with and without `assignments`."""
    overridden_config = parse_config_texts(file_texts, assignments, negotiator_name)
    file_config = parse_config_texts(file_texts, None, negotiator_name) if assignments else overridden_config
    return ConfigOverride(assignments, file_config, overridden_config)


def _build_syntax_finding(error: ConfigSyntaxError) -> Finding:
    """Return the finding for `error`, with the knob and the group of its line if that is an assignment."""
    knob = group_name = None
    if match := re.match(r"[\w.-]+(?=\s*=)", error.line_text):
        knob = match[0]
        if group_knob := parse_group_knob(knob):
            group_name = group_knob.group
    return Finding(Severity.ERROR, group_name, knob, error.cause, error.remedy, error.location)


def _clear_line(path: str, text: str, location: str) -> str:
    """Return `text` with the line at `location` (`file:line`) emptied, or unchanged if that file is not `path`."""
    location_path, _, line_number = location.rpartition(":")
    if location_path != path:
        return text
    lines = text.split("\n")
    lines[int(line_number) - 1] = ""
    return "\n".join(lines)


def _build_findings_report(findings: list[Finding], pool_size: float | None, notes: Sequence[str]) -> Report:
    """Return the report of `findings`, errors first."""
    error_findings = [finding for finding in findings if finding.severity == Severity.ERROR]
    warning_findings = [finding for finding in findings if finding.severity != Severity.ERROR]
    count_by_noun = {"error": len(error_findings), "warning": len(warning_findings)}
    count_texts = [format_count(count, noun) for noun, count in count_by_noun.items() if count]
    title = " and ".join(count_texts) or "No mistakes found"
    warnings = [f"the configuration has {format_count(len(error_findings), 'error')}"] if error_findings else []
    rows = [_build_finding_row(finding) for finding in (*error_findings, *warning_findings)]
    return Report(title, _FINDING_COLUMNS, rows, {"pool_size": pool_size}, notes, warnings, formatters=_FORMATTERS)


def _build_finding_row(finding: Finding) -> Row:
    """Return `finding` under its public keys."""
    return {
        "severity": finding.severity,
        "group": finding.group,
        "setting": finding.knob,
        "message": finding.message,
        "remedy": finding.remedy,
        "place": finding.location,
    }


def _render_findings(report: Report, layout: TextLayout) -> str:
    """Return the rows of `report` in the style of compiler diagnostics, because sentences do not fit a table."""
    lines = []
    for row in report.rows:
        lines.append(": ".join(filter(None, [row["place"], row["severity"], row["message"]])))
        lines.append(f"    {row['remedy']}")
    lines.append(report.title)
    return "".join(
        f"{wrapped_line}\n" for line in lines for wrapped_line in wrap_text(escape_terminal(line), layout.wrap_width)
    )


_FORMATTERS: Mapping[str, Formatter] = frozendict(table=_render_findings)
