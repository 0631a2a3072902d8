"""Diagnose authentication failures from the D_SECURITY log that an HTCondor client writes to stderr."""

import re

CHANNEL_BINDING_MESSAGE = (
    "FS authentication failed, because this HTCondor client enforces SEC_FS_ENFORCE_CHANNEL_BINDING and the daemon "
    "does not support it; upgrade the daemons (24.0.22, 24.12.22, 25.0.12, 25.11.1 or later), use an HTCondor client "
    "older than those, or set SEC_FS_ENFORCE_CHANNEL_BINDING = false in the client's configuration, "
    "which disables a security fix"
)
# The client rejects the daemon's directory name, and then no other authentication method is left (method = 0).
_FAILURE_LOG_PATTERN = r"(?s)AUTHENTICATE_FS[^\n]*doesn't match expected prefix.*server replied \(method = 0\)"


def has_channel_binding_failure(stderr: str) -> bool:
    """Return whether the client's last command was refused after FS authentication failed on channel binding."""
    last_command_log = stderr.rpartition("SECMAN: command ")[2]
    is_accepted = "startCommand succeeded" in last_command_log
    return not is_accepted and re.search(_FAILURE_LOG_PATTERN, last_command_log) is not None


def strip_log_lines(stderr: str) -> str:
    """Return `stderr` without the lines that start with the log's timestamp."""
    return re.sub(r"(?m)^\d\d/\d\d/\d\d \d\d:\d\d:\d\d.*\n?", "", stderr).strip()
