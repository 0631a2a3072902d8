"""The worker process of the configuration loader: loads files with HTCondor's library and prints the knobs as JSON.

The script runs outside the userprio package, and must not import from it. The loader imports the public names.
"""

import ctypes
import json
import os
import re
import resource
import sys
from typing import NamedTuple

lazy import htcondor2  # Only the worker process may load the library.

FORK_BLOCKED_EXIT_CODE = 86
MAX_NAMED_MACROS = 20
"""The limit for one error message. The library takes milliseconds to detect each cycle."""
HOST_DEPENDENT_SENTINEL = "__host_dependent__"
"""The placeholder for a value that the library would detect on the machine that reads the configuration."""

_MAX_DATA_SEGMENT_BYTES = 2**31
_SELF_REFERENCE_SENTINEL = "__self_reference__"
_EXCLUDED_FILE_PATTERN = re.compile(r"[.#].*|.*(~|\.(pl|py|sh|rpmsave|rpmnew|dpkg-old|dpkg-dist|cfsaved))")
"""The file names that HTCondor ignores in a configuration directory."""
_INCLUDE_PATTERN = re.compile(r"(?im)^[ \t]*@?include\b[^:=\n]*:[ \t]*(.*?)\s*$")
_MACRO_FUNCTION_PATTERN = re.compile(r"\$(?:INT|REAL|CHOICE|EVAL|ENV)\((?:[^()\n]|\([^()\n]*\))*\)")
_DEFINITION_PATTERN = re.compile(
    r"(?m)^[ \t]*(?P<name>[\w.$()]+)[ \t]*"
    r"(?:@=(?P<tag>\w+)(?P<block>(?s:.*?))^[ \t]*@(?P=tag)|[=:](?P<line>(?:.*\\[ \t]*\n)*.*))"
)
_DETECTED_HARDWARE_KNOBS = ("DETECTED_CPUS", "DETECTED_CORES", "DETECTED_MEMORY", "DETECTED_PHYSICAL_CPUS")
_HOSTNAME_KNOBS = ("FULL_HOSTNAME", "HOSTNAME")

type _MacroDefinitions = dict[str, list[str]]
"""Every unexpanded value that is assigned to each macro, by the macro's name in upper case."""


class _IncludeScan(NamedTuple):
    """The result of scanning configuration files and, recursively, the files that they include."""

    referenced_paths: list[str]
    """The paths in `include` statements, LOCAL_CONFIG_DIR and LOCAL_CONFIG_FILE."""
    visited_paths: list[str]
    """The initial paths, the referenced paths, and the files in referenced directories."""
    function_calls: set[str]
    """The text of each macro function call, such as `$INT(A)`."""
    definitions: _MacroDefinitions


def list_config_files(directory: str) -> list[str]:
    """Return the paths of the files that HTCondor reads from `directory`, in the order in which it reads them."""
    return sorted(
        entry.path
        for entry in os.scandir(directory)
        if entry.is_file() and not _EXCLUDED_FILE_PATTERN.fullmatch(entry.name)
    )


def main() -> None:
    """Load the configuration that the request on stdin describes, and print its knobs and its expansion failures."""
    request = json.load(sys.stdin)
    # This imports the library, which reads $CONDOR_CONFIG on import, so it must precede the assignment below.
    htcondor2.set_subsystem("NEGOTIATOR", htcondor2.SubsystemType.Negotiator)
    # Macros can build a command in ways that a text search cannot detect, so the process exits at any fork().
    fork_handler = ctypes.CFUNCTYPE(None)(lambda: os._exit(FORK_BLOCKED_EXIT_CODE))
    ctypes.CDLL(None)["__register_atfork"](fork_handler, None, None, None)
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_SEGMENT_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    os.environ["CONDOR_CONFIG"] = request["root_config_path"]
    htcondor2.reload_config()
    htcondor2.param["CONFIG_ROOT"] = request["config_directory"]

    include_scan = _scan_includes(request["config_paths"])
    # A failed function call is fatal in a daemon, but expands to an empty string here.
    failed_calls = [call for call in include_scan.function_calls if _expand_macros(call) in ("", "UNDEFINED")]
    for knob in _HOSTNAME_KNOBS if request["is_local_config"] else _DETECTED_HARDWARE_KNOBS + _HOSTNAME_KNOBS:
        htcondor2.param[knob] = request["dumped_host_knobs"].get(knob, HOST_DEPENDENT_SENTINEL)
    if request["local_name"].upper() != "NEGOTIATOR":
        _apply_local_name_prefix(request["local_name"], include_scan.definitions)
    knobs = _expand_matching_knobs(request["knob_pattern"])
    unexpandable_macros, cyclic_macros = _find_broken_macros(include_scan.definitions)
    response = {
        "knobs": knobs,
        "referenced_paths": include_scan.referenced_paths,
        "visited_paths": include_scan.visited_paths,
        "failed_calls": failed_calls,
        "unexpandable_macros": unexpandable_macros,
        "cyclic_macros": cyclic_macros,
    }
    print("\n" + json.dumps(response), end="")


def _expand_macros(text: str) -> str:
    """Return `text` with its macros expanded by the library."""
    # Reading a knob directly would substitute the default for an invalid value, and would ignore some prefixes.
    htcondor2.param["USERPRIO_SCRATCH"] = text
    return str(htcondor2.param.get("USERPRIO_SCRATCH", ""))


def _expand_matching_knobs(knob_pattern: str) -> dict[str, str]:
    """Return the expanded value of each knob whose name, without a NEGOTIATOR prefix, matches `knob_pattern`."""
    knob_names = {re.sub(r"(?i)^NEGOTIATOR\.", "", name) for name in htcondor2.param}
    knob_by_uppercase_name = {knob.upper(): knob for knob in sorted(knob_names) if re.fullmatch(knob_pattern, knob)}
    return {knob: _expand_macros(f"$({knob})") for knob in knob_by_uppercase_name.values()}


def _apply_local_name_prefix(local_name: str, definitions: _MacroDefinitions) -> None:
    """Make the knobs prefixed with `local_name` override all others, also in macro references.

    The bindings cannot set a local name, so each such knob is copied to the NEGOTIATOR prefix.
    """
    for qualified_name in [name for name in htcondor2.param if name.upper().startswith(f"{local_name.upper()}.")]:
        knob = qualified_name.partition(".")[2]
        inherited_value = _expand_macros(f"$({knob})")
        htcondor2.param[f"NEGOTIATOR.{knob}"] = _SELF_REFERENCE_SENTINEL
        local_value = _expand_macros(f"$({qualified_name})")  # It may refer to the knob that it overrides.
        # A reference through another macro is a cycle, which the `else` branch preserves.
        if _SELF_REFERENCE_SENTINEL in local_value and any(
            f"({knob.upper()}" in value.upper() for value in definitions.get(qualified_name.upper(), [])
        ):
            htcondor2.param[f"NEGOTIATOR.{knob}"] = local_value.replace(_SELF_REFERENCE_SENTINEL, inherited_value)
        else:
            htcondor2.param[f"NEGOTIATOR.{knob}"] = f"$({qualified_name})"


def _scan_includes(config_paths: list[str]) -> _IncludeScan:
    """Scan the text of `config_paths`, and of all files that they include."""
    referenced_paths = _expand_macros("$(LOCAL_CONFIG_DIR) $(LOCAL_CONFIG_FILE)").replace(",", " ").split()
    visited_paths = [*config_paths, *referenced_paths]
    function_calls: set[str] = set()
    definitions: _MacroDefinitions = {}
    for path in visited_paths:  # The loop appends to the list.
        if os.path.isdir(path):
            visited_paths += list_config_files(path)
        elif os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, errors="replace") as file:
                text = file.read()
            included_paths = map(_expand_macros, _INCLUDE_PATTERN.findall(text))
            new_paths = [included_path for included_path in included_paths if included_path not in visited_paths]
            function_calls.update(_MACRO_FUNCTION_PATTERN.findall(text))
            for match in _DEFINITION_PATTERN.finditer(text):
                value = re.sub(r"\\[ \t]*\n", "", match["block"] or match["line"] or "")
                definitions.setdefault(_expand_macros(match["name"]).upper(), []).append(value)
            referenced_paths += new_paths
            visited_paths += new_paths
    return _IncludeScan(referenced_paths, visited_paths, function_calls, definitions)


def _can_expand(text: str) -> bool:
    """Return whether `text` is free of macro cycles and failed function calls, which make the whole result empty."""
    return bool(_expand_macros(f"x {text} x"))


def _find_broken_macros(definitions: _MacroDefinitions) -> tuple[list[str], list[str]]:
    """Return the macros that cannot be expanded, which the library does not list, and those of them on a cycle.

    A macro is on a cycle if its value expands once the macro itself is a constant. This modifies `htcondor2.param`.
    """
    unexpandable_macros, cyclic_macros = list[str](), list[str]()
    for macro_name, values in definitions.items():
        if len(cyclic_macros) > MAX_NAMED_MACROS:
            break
        if _can_expand(f"$({macro_name})"):
            continue
        unexpandable_macros.append(macro_name)
        if unexpandable_value := " ".join(value for value in values if not _can_expand(value)):
            htcondor2.param[macro_name] = "1"
            if _can_expand(unexpandable_value):
                cyclic_macros.append(macro_name)
            htcondor2.param[macro_name] = unexpandable_value
    return unexpandable_macros, cyclic_macros


if __name__ == "__main__":
    main()
