"""Read configuration files as a negotiator would, with the file and line of each knob and each error."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from userprio.condor.config.worker import (
    FORK_BLOCKED_EXIT_CODE,
    HOST_DEPENDENT_SENTINEL,
    MAX_NAMED_MACROS,
    list_config_files,
)
from userprio.condor.expressions import INERT_CONFIG_PATH, evaluate_expression
from userprio.condor.formats.input_files import SHELL_PROMPT_PATTERN, format_input_name, open_input_file
from userprio.condor.subprocesses import WorkerResult, is_local_root_config, run_worker
from userprio.core.arguments import Paths, normalize_paths
from userprio.core.errors import Error
from userprio.core.negotiator.config import (
    KNOB_NAME_PATTERN,
    PREFIX_MAP_DATA_KNOB,
    PREFIX_MAP_FILE_KNOB,
    TIMING_KNOBS,
    NegotiatorConfig,
    get_negotiator_local_name,
)
from userprio.core.negotiator.overrides import ConfigOverride, parse_knob_assignments

SET_OPTION_SOURCE_NAME = "--set"
"""The name of the text that is generated from `--set`. Its locations have no line number."""
CONFIG_DUMP_REMEDY = "run `condor_config_val -dump -expand > pool.conf` on the central manager, and use that file"

_ASSIGNMENT_PATTERN_TEMPLATE = r"(?i)[ \t]*(?P<prefix>NEGOTIATOR\.|{}\.)?(?P<knob>[\w.-]+)[ \t]*(?:@?=|:)(?P<value>.*)"
_LIBRARY_ERROR_PATTERN = re.compile(r'Error "([^"]+)", Line (\d+)(?:, Include Depth \d+)?: ?(.*)')

type ConfigText = tuple[str, str]
"""The display name and the contents of a configuration file."""


CONFIG_TIMEOUT_SECONDS = 10
MAX_CONFIG_BYTES = 32 * 2**20

_DUMP_HEADER_PATTERN = re.compile(
    r"(?m)^# (Configuration from machine|condor_config_val \$CondorVersion|Contributing configuration)"
)
_PASTED_PROMPT_PATTERN = re.compile(
    rf"\A(\s*)(?!#){SHELL_PROMPT_PATTERN}(?=\r?\n)|(?<=[^\\]\n)(?!#){SHELL_PROMPT_PATTERN}\s*\Z"
)


class ConfigSyntaxError(Error):
    """HTCondor's library cannot parse or expand the configuration."""

    def __init__(self, location: str, cause: str, remedy: str, line_text: str = "") -> None:
        super().__init__(f"{cause}; {remedy}", location)
        self.cause, self.remedy, self.line_text = cause, remedy, line_text


class EmptyConfigError(Error):
    """A path of `--config` has no content, as after a failed command whose output was redirected to it."""


class KnobAssignment(NamedTuple):
    """A line that assigns a value to a knob."""

    location: str
    value_text: str
    """The value before macro expansion."""


class _LibraryErrorMessage(NamedTuple):
    """One match of `_LIBRARY_ERROR_PATTERN`."""

    path: str
    line_number: str
    """The digits of the line number, which is "0" if the library does not know it."""
    detail: str


def find_knob_assignments(
    knobs: Mapping[str, str], config_texts: Iterable[ConfigText], local_name: str
) -> dict[str, KnobAssignment]:
    """Return the effective assignment of each knob in `config_texts`, by the knob's name in upper case.

    Among several assignments, prefer one whose text equals the value in `knobs`, then one prefixed with NEGOTIATOR or
    `local_name`, then the last.
    """
    value_by_knob = {knob.upper(): value for knob, value in knobs.items()}
    assignment_pattern = re.compile(_ASSIGNMENT_PATTERN_TEMPLATE.format(local_name))
    assignments: dict[str, KnobAssignment] = {}
    precedence_by_knob: dict[str, tuple[bool, bool]] = {}
    for source_name, text in config_texts:
        for line_number, line in enumerate(text.split("\n"), 1):
            match = assignment_pattern.match(line)
            if not match:
                continue
            knob = match["knob"].upper()
            precedence = match["value"].strip() == value_by_knob.get(knob), bool(match["prefix"])
            if precedence >= precedence_by_knob.get(knob, precedence):
                location = source_name if source_name == SET_OPTION_SOURCE_NAME else f"{source_name}:{line_number}"
                assignments[knob] = KnobAssignment(location, match["value"])
                precedence_by_knob[knob] = precedence
    return assignments


def validate_macro_expansion(
    response: Mapping[str, Any], assignments: Mapping[str, KnobAssignment], default_location: str, local_name: str
) -> None:
    """Raise `Error` if the worker's `response` reports a macro cycle, or a required knob whose value is unknown.

    `default_location` is used for a macro that is not in `assignments`.
    """
    cyclic_macros, unexpandable_macros = response["cyclic_macros"], response["unexpandable_macros"]
    if cyclic_macros:
        raise _build_expansion_error("there is a macro cycle through", cyclic_macros, assignments, default_location)
    value_by_knob = {knob.upper(): value for knob, value in response["knobs"].items()}
    _validate_knob_dependencies(value_by_knob, response["failed_calls"], assignments, default_location)
    unexpandable_knobs = {re.sub(rf"(?i)^(NEGOTIATOR|{local_name})\.", "", name) for name in unexpandable_macros}
    if _select_required_knobs(unexpandable_knobs, value_by_knob):
        raise _build_expansion_error("HTCondor cannot expand", unexpandable_macros, assignments, default_location)


def _build_expansion_error(
    cause: str, macro_names: list[str], assignments: Mapping[str, KnobAssignment], default_location: str
) -> ConfigSyntaxError:
    """Return an error that lists `macro_names`, located at the first one's definition."""
    location = next((assignments[name].location for name in macro_names if name in assignments), default_location)
    # The worker stops searching after MAX_NAMED_MACROS, so the number of omitted macros is unknown.
    name_list = ", ".join(macro_names[:MAX_NAMED_MACROS]) + (" and more" if len(macro_names) > MAX_NAMED_MACROS else "")
    return ConfigSyntaxError(location, f"{cause} {name_list}", "define each macro without a circular reference")


def _select_required_knobs(knob_names: set[str], value_by_knob: Mapping[str, str]) -> list[str]:
    """Return the `knob_names` that userprio uses and for which an unknown value is an error."""
    optional_knobs = {*TIMING_KNOBS}
    if value_by_knob.get("FORCE_NEGOTIATOR_SLOT_WEIGHT", "false").lower() == "false":
        optional_knobs.add("SLOT_WEIGHT")  # Each startd applies its own value.
    return [
        knob
        for knob in knob_names - optional_knobs
        if re.fullmatch(KNOB_NAME_PATTERN, knob) and not knob.endswith("_DOMAIN")
    ]


def _validate_knob_dependencies(
    value_by_knob: Mapping[str, str],
    failed_calls: list[str],
    assignments: Mapping[str, KnobAssignment],
    default_location: str,
) -> None:
    """Raise `Error` if a required knob depends, directly or through macros, on the host or on one of `failed_calls`."""
    pending_knobs = _select_required_knobs({*value_by_knob, *assignments}, value_by_knob)
    visited_knobs = set(pending_knobs)
    for knob in pending_knobs:  # The loop appends to the list.
        location, value_text = assignments.get(knob, (default_location, ""))
        failed_call = next((call for call in failed_calls if call in value_text), "")
        if failed_call.startswith("$ENV") or HOST_DEPENDENT_SENTINEL in value_by_knob.get(knob, ""):
            raise Error(f"{knob} depends on the machine that reads it; {CONFIG_DUMP_REMEDY}", location)
        if failed_call:
            raise ConfigSyntaxError(location, f"{failed_call} cannot be evaluated", "pass it a number", value_text)
        referenced_macros = {name.upper() for name in re.findall(r"\$\w*\(([\w.]+)", value_text)} - visited_knobs
        pending_knobs += referenced_macros
        visited_knobs |= referenced_macros


def build_config_worker_error(
    result: WorkerResult, default_location: str, config_text_by_path: Mapping[str, ConfigText]
) -> Error:
    """Return the error that explains why the worker failed with `result`.

    `config_text_by_path` maps each temporary file that the worker read to the user's file.
    """
    if result.exit_code == FORK_BLOCKED_EXIT_CODE:
        cause = "reading this configuration would run a program, which userprio does not allow"
        return Error(f"{cause}; {CONFIG_DUMP_REMEDY}", default_location)
    if result.exit_code is None or result.exit_code < 0 or "bad_alloc" in result.stderr:
        cause = "HTCondor's parser timed out, crashed or ran out of memory"
        return ConfigSyntaxError(default_location, cause, "check for macros that refer to each other")

    messages = [_LibraryErrorMessage(*fields) for fields in _LIBRARY_ERROR_PATTERN.findall(result.stderr)]
    first_message = next(
        (message for message in messages if message.line_number != "0"), _LibraryErrorMessage(default_location, "", "")
    )
    source_name, text = config_text_by_path.get(first_message.path, (first_message.path, ""))
    location, line = source_name, ""
    if first_message.line_number:
        location = f"{source_name}:{first_message.line_number}"
        line = _get_line_text(text, int(first_message.line_number))
    if line.startswith("\ufeff"):
        cause = "HTCondor cannot parse a byte-order mark"
        return ConfigSyntaxError(location, cause, "save the file as UTF-8 without one")
    if re.match(r"[\w.]+-[\w.-]*\s*=", line):
        cause = "a hyphen in a knob's name makes the whole configuration unreadable"
        return ConfigSyntaxError(location, cause, "rename the group, with _ in place of -", line)
    detail = next((message.detail for message in messages if message.detail), "")
    first_stderr_line = result.stderr.partition("\n")[0]
    if not detail and _LIBRARY_ERROR_PATTERN.search(first_stderr_line):
        remedy = "write NAME = value, and end every line of a long value with \\, its comments too"
        return ConfigSyntaxError(location, f"HTCondor cannot parse `{line[:80] or 'this line'}`", remedy, line)
    detail = detail or first_stderr_line.replace(first_message.path, source_name)
    return ConfigSyntaxError(location, f"HTCondor cannot parse this line: {detail}", "correct that line", line)


def _get_line_text(text: str, line_number: int) -> str:
    """Return line `line_number` of `text`, counted from 1, or "" if there is no such line."""
    return "".join(text.split("\n")[line_number - 1 : line_number]).strip()


def build_negotiator_config(knobs: Mapping[str, str], locations: Mapping[str, str] | None = None) -> NegotiatorConfig:
    """Return the configuration for `knobs`, whose macros are already expanded. `locations` has each file and line."""
    return NegotiatorConfig(knobs, evaluate_expression, locations)


def read_config(paths: Iterable[str], negotiator_name: str | None = None) -> NegotiatorConfig:
    """Return the configuration in `paths`: files, `config.d` directories or dumps. Later paths take precedence."""
    return parse_config_texts(read_config_texts(paths), negotiator_name=negotiator_name)


def read_config_option(paths: Paths, negotiator_name: str | None = None) -> NegotiatorConfig | None:
    """Return the validated configuration in the `paths` of `--config`, or None if there are no paths."""
    if not paths:
        return None
    return read_config(normalize_paths(paths), negotiator_name).validate()


def read_nonempty_config(paths: Paths, negotiator_name: str | None = None) -> NegotiatorConfig:
    """Return the validated configuration in `paths`. Raise `EmptyConfigError` if one of them is only white space.

    A directory may have empty files among others.
    """
    config_texts = []
    for path in normalize_paths(paths):
        path_texts = read_config_texts([path])
        if not any(text.removeprefix("\ufeff").strip() for _, text in path_texts):
            raise EmptyConfigError(
                f"--config: {format_input_name(path)} is empty, so no configuration was stored; {CONFIG_DUMP_REMEDY}"
            )
        config_texts += path_texts
    return parse_config_texts(config_texts, negotiator_name=negotiator_name).validate()


def read_config_override(
    paths: Paths, assignments: Mapping[str, object] | Iterable[str], negotiator_name: str | None
) -> ConfigOverride:
    """Return the override that the `paths` of `--config` and the `assignments` of `--set` specify."""
    knob_overrides = parse_knob_assignments(assignments, negotiator_name)
    if not paths:
        return ConfigOverride(knob_overrides)
    config_texts = read_config_texts(normalize_paths(paths))  # A path may be a pipe, so it is read only once.
    file_config = overridden_config = parse_config_texts(config_texts, negotiator_name=negotiator_name).validate()
    if knob_overrides:
        overridden_config = parse_config_texts(config_texts, knob_overrides, negotiator_name).validate()
    return ConfigOverride(knob_overrides, file_config, overridden_config)


def read_config_texts(paths: Iterable[str]) -> list[ConfigText]:
    """Return the name and text of each file in `paths`, with directories expanded and pasted shell prompts removed."""
    config_texts = []
    for path in _iter_config_paths(paths):
        with open_input_file(path) as stream:
            contents = stream.read(MAX_CONFIG_BYTES + 1)
        if len(contents) > MAX_CONFIG_BYTES:
            raise Error(f"the file exceeds the limit of {MAX_CONFIG_BYTES >> 20} MiB for a configuration", path)
        source_name, text = format_input_name(path), contents.decode(errors="replace")
        if "\0" in text or re.search(r"(?im)^(GlobalJobId|MyType|NumSubmittors) = ", text):
            raise Error(f"the file is not an HTCondor configuration in UTF-8; {CONFIG_DUMP_REMEDY}", source_name)
        config_texts.append((source_name, _PASTED_PROMPT_PATTERN.sub(r"\1", text)))
    return config_texts


def _iter_config_paths(paths: Iterable[str]) -> Iterator[str]:
    """Yield `paths`, with each directory replaced by its configuration files."""
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        try:
            file_paths = list_config_files(path)
        except OSError as error:
            raise Error(f"cannot read the directory: {error.strerror}", path) from error
        if not file_paths:
            raise EmptyConfigError("the directory contains no configuration file", path)
        yield from file_paths


def parse_config_texts(
    config_texts: list[ConfigText], knob_overrides: Mapping[str, str] | None = None, negotiator_name: str | None = None
) -> NegotiatorConfig:
    """Return the configuration in `config_texts`. An invalid value is recorded in it, and raised by its `validate`.

    `knob_overrides` are appended as assignments, so macros that refer to them use the new values. They get the
    negotiator's prefix, which takes precedence over every other assignment.
    """
    directories = [os.path.dirname(os.path.abspath(source_name)) for source_name, _ in config_texts]
    local_name = get_negotiator_local_name(negotiator_name)
    is_local_config = any(is_local_root_config(source_name) for source_name, _ in config_texts)
    if knob_overrides:
        override_text = "".join(f"{local_name}.{knob} = {value}\n\n" for knob, value in knob_overrides.items())
        config_texts = [*config_texts, (SET_OPTION_SOURCE_NAME, override_text)]
        directories.append(directories[-1])
    default_location = ", ".join(source_name for source_name, _ in config_texts)
    response = _run_config_worker(config_texts, directories, local_name, is_local_config, default_location)

    def is_path_allowed(path: str) -> bool:
        # In another machine's configuration, an absolute path outside `directories` denotes a file on that machine.
        if is_local_config or not os.path.isabs(path):
            return True
        return any(os.path.commonpath([path, directory]) == directory for directory in directories)

    for path in response["referenced_paths"]:
        if not is_path_allowed(path):
            cause = f"the configuration includes {path}, which belongs to this machine"
            raise Error(f"{cause}; {CONFIG_DUMP_REMEDY}", default_location)
    included_texts = read_config_texts(filter(os.path.isfile, response["visited_paths"]))
    assignments = find_knob_assignments(response["knobs"], [*config_texts, *included_texts], local_name)
    validate_macro_expansion(response, assignments, default_location, local_name)
    # The two domain knobs default to this machine's host name, which is unrelated to the pool.
    knobs = {knob: value for knob, value in response["knobs"].items() if HOST_DEPENDENT_SENTINEL not in value}
    locations = {knob: assignment.location for knob, assignment in assignments.items()}
    return build_negotiator_config(_inline_prefix_map(knobs, is_path_allowed), locations)


def _run_config_worker(
    config_texts: list[ConfigText],
    directories: list[str],
    local_name: str,
    is_local_config: bool,
    default_location: str,
) -> Any:
    """Return the worker's response for temporary copies of `config_texts`. `directories` has each one's CONFIG_ROOT."""
    with tempfile.TemporaryDirectory(prefix="userprio-") as temporary_directory:
        config_text_by_path = {
            os.path.join(temporary_directory, f"{index}.conf"): config_text
            for index, config_text in enumerate(config_texts)
        }
        root_text, dumped_host_knobs = "", dict[str, str]()
        for (temporary_path, (_, text)), directory in zip(config_text_by_path.items(), directories, strict=True):
            _write_text_file(temporary_path, text)
            root_text += f"CONFIG_ROOT = {directory}\ninclude : {temporary_path}\n"
            if _DUMP_HEADER_PATTERN.search(text):
                # A dump already contains the values from its local files. Here those paths would be unrelated files.
                root_text += "LOCAL_CONFIG_DIR =\nLOCAL_CONFIG_FILE =\n"
                dumped_host_knobs |= dict(re.findall(r"(?m)^(DETECTED_\w+|\w*HOSTNAME) = (\S+)", text))
        root_config_path = os.path.join(temporary_directory, "root")
        _write_text_file(root_config_path, f"{root_text}include : {INERT_CONFIG_PATH}\n")
        environment = {name: value for name, value in os.environ.items() if re.match("PYTHON|LD_|HOME$|LANG$", name)}
        environment["CONDOR_CONFIG"] = INERT_CONFIG_PATH
        request = {
            "root_config_path": root_config_path,
            "config_paths": list(config_text_by_path),
            "config_directory": directories[-1],
            "knob_pattern": KNOB_NAME_PATTERN,
            "local_name": local_name,
            "is_local_config": is_local_config,
            "dumped_host_knobs": dumped_host_knobs,
        }
        result = run_worker("config/worker.py", request, CONFIG_TIMEOUT_SECONDS, environment)
    if result.response is None:
        raise build_config_worker_error(result, default_location, config_text_by_path)
    return result.response


def _inline_prefix_map(knobs: dict[str, str], is_path_allowed: Callable[[str], bool]) -> dict[str, str]:
    """Return `knobs` with the path of the GROUP_PREFIX map replaced by its contents, if the file is available."""
    map_path = next((value for knob, value in knobs.items() if knob.upper() == PREFIX_MAP_FILE_KNOB), "")
    if not (os.path.isfile(map_path) and is_path_allowed(map_path)):
        return knobs
    other_knobs = {
        knob: value for knob, value in knobs.items() if knob.upper() not in (PREFIX_MAP_FILE_KNOB, PREFIX_MAP_DATA_KNOB)
    }
    [(_, map_text)] = read_config_texts([map_path])
    return other_knobs | {PREFIX_MAP_DATA_KNOB: map_text}


def _write_text_file(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        file.write(text)
