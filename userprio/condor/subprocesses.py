"""Run HTCondor's library in a worker process, and locate the local HTCondor configuration without loading the library.

The library needs a process of its own because it exits on a configuration syntax error, can hang on a macro cycle, and
has no overall timeout for an unresponsive daemon.
"""

import json
import os
import sys
from collections.abc import Mapping
from typing import IO, Any, NamedTuple
lazy import subprocess

_DEFAULT_ROOT_CONFIG_PATHS = ("/etc/condor/condor_config", "/usr/local/etc/condor_config", "~condor/condor_config")


class WorkerResult(NamedTuple):
    """The output and exit code of a worker process."""

    response: Any
    """The JSON value on the last line of stdout. None if the worker failed or wrote to `output_file`."""
    exit_code: int | None
    """None after a timeout."""
    stderr: str


def run_worker(
    script_path: str,
    request: Mapping[str, Any],
    timeout_seconds: float,
    environment: Mapping[str, str] | None = None,
    output_file: IO[bytes] | None = None,
) -> WorkerResult:
    """Run `script_path`, which is relative to this package, with `request` as JSON on its stdin.

    With `output_file`, stdout is redirected there, so partial output is available after a failure or a timeout.
    """
    try:
        process = subprocess.run(
            [sys.executable, "-P", os.path.join(os.path.dirname(__file__), script_path)],
            input=json.dumps(request).encode(),
            stdout=output_file or subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=timeout_seconds,
            env=environment,
        )
    except subprocess.TimeoutExpired:
        return WorkerResult(response=None, exit_code=None, stderr="")
    response = None
    if process.returncode == 0 and not output_file:
        response = json.loads(process.stdout.rpartition(b"\n")[2])
    return WorkerResult(response, process.returncode, process.stderr.decode(errors="replace").strip())


def has_local_pool() -> bool:
    """Return whether a root configuration file or the environment configures HTCondor on this machine."""
    is_set_by_environment = "CONDOR_CONFIG" in os.environ and bool(os.environ.get("_CONDOR_COLLECTOR_HOST"))
    return is_set_by_environment or _find_root_config() is not None


def is_local_root_config(path: str) -> bool:
    """Return whether `path` is the root configuration file of this machine."""
    root_config_path = _find_root_config()
    return root_config_path is not None and os.path.isfile(path) and os.path.samefile(path, root_config_path)


def _find_root_config() -> str | None:
    """Return the path of the first configuration file that HTCondor would read, or None if there is none."""
    configured_path = os.environ.get("CONDOR_CONFIG")
    if configured_path is not None:
        return configured_path if os.path.isfile(configured_path) else None
    return next(filter(os.path.isfile, map(os.path.expanduser, _DEFAULT_ROOT_CONFIG_PATHS)), None)
