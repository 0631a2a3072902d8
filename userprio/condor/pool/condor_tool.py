"""Run HTCondor's condor_userprio executable, for the edits that the Python bindings do not support."""

import os
import shutil
import subprocess

from userprio.condor.pool.security_log import CHANNEL_BINDING_MESSAGE, has_channel_binding_failure, strip_log_lines
from userprio.core.errors import Error

# HTCondor ignores the unknown debug category. It marks calls from userprio and, unlike an environment variable, is
# preserved by a wrapper that uses sudo or `env -i`.
_DEBUG_OPTION = "-debug:D_SECURITY,D_USERPRIO_SUBPROCESS"
_RECURSION_MESSAGE = "this condor_userprio is a wrapper for userprio, and was called by userprio"


def reject_recursive_call(arguments: list[str]) -> None:
    """Raise `Error` if `arguments` come from `run_condor_userprio`, which then tries the next executable on PATH."""
    if _DEBUG_OPTION in arguments:
        raise Error(_RECURSION_MESSAGE)


def run_condor_userprio(arguments: list[str], operation: str, timeout_seconds: float) -> None:
    """Run the first condor_userprio on PATH that is not a wrapper for userprio. Raise `Error` if it fails.

    `operation` is a verb phrase for error messages, such as "cancel a lease".
    """
    for executable in _find_executables():
        command = [executable, _DEBUG_OPTION, *arguments]
        try:
            process = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout_seconds)
        except (subprocess.TimeoutExpired, OSError) as error:
            raise Error(f"{executable} did not finish: {error}") from error
        if _RECURSION_MESSAGE in process.stderr + process.stdout:
            continue
        message = " ".join((strip_log_lines(process.stderr) or process.stdout).split())
        if "usage:" in message:
            raise Error(f"{executable} is too old to {operation}; upgrade HTCondor here and on the central manager")
        if process.returncode and has_channel_binding_failure(process.stderr):
            raise Error(f"{executable} failed: {CHANNEL_BINDING_MESSAGE}")
        if process.returncode:
            raise Error(f"{executable} failed: {message}")
        return
    raise Error(
        f"HTCondor's Python bindings cannot {operation}, and HTCondor's own condor_userprio is not on PATH; "
        "install it, or run this command on the central manager"
    )


def _find_executables() -> list[str]:
    """Return each condor_userprio on PATH, in order, except symlinks to userprio."""
    paths = filter(None, (shutil.which("condor_userprio", path=directory) for directory in os.get_exec_path()))
    return [path for path in dict.fromkeys(paths) if os.path.basename(os.path.realpath(path)) != "userprio"]
