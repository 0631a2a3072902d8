"""The exceptions that user input can cause, each with its exit code. Any other exception is a bug."""

from collections.abc import Collection, Iterable
lazy import difflib

_MAX_SUGGESTIONS = 3
_MAX_NAMES_WITH_SUGGESTIONS = 10
_MAX_COMPARED_NAME_LENGTH = 300
"""The time that `difflib` takes is quadratic in the length of a name."""


class Error(Exception):
    """An operation failed. The message gives the location or option, the cause and the remedy."""

    exit_code = 1
    message_prefix = "userprio: "
    """The text that the command line prints before each line of the message."""

    def __init__(self, message: str, location: str = "") -> None:
        """Prefix `message` with `location`, which is a file name or `file:line`, if that is not empty."""
        if location:
            message = f"{location}: {message}"
        super().__init__(message)
        self.location = location

    def format_with_location(self, file_name: str) -> str:
        """Return the message, prefixed with `file_name` unless the error already has a location."""
        if self.location:
            return str(self)
        return f"{file_name}: {self}"


class CondorCompatibleError(Error):
    """An error whose message is identical to condor_userprio's. It has no prefix, because scripts match on it."""

    message_prefix = ""


class CallError(Error):
    """An argument is invalid."""

    exit_code = 2


class NoDataError(Error):
    """The requested period has no data."""

    exit_code = 3


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return "; did you mean ...?" with the `valid_names` most similar to `name`, or "" if none is similar."""
    if len(name) > _MAX_COMPARED_NAME_LENGTH:
        return ""
    spelling_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    # Tree reports print a name without its ancestor groups, so users often type only the last components.
    suffix_matches = sorted(candidate for candidate in spelling_by_lowercase if f".{name.lower()}@" in f"{candidate}@")
    matches = suffix_matches[:_MAX_SUGGESTIONS] or difflib.get_close_matches(
        name.lower(), spelling_by_lowercase, n=_MAX_SUGGESTIONS
    )
    if not matches:
        return ""
    return f"; did you mean {' or '.join(spelling_by_lowercase[match] for match in matches)}?"


def format_suggestions(names: Iterable[str], valid_names: Collection[str]) -> dict[str, str]:
    """Return `format_suggestion` for each of the first few distinct `names`, and "" for the others.

    Each suggestion compares all `valid_names`, so one for every name would take quadratic time.
    """
    return {
        name: format_suggestion(name, valid_names) if index < _MAX_NAMES_WITH_SUGGESTIONS else ""
        for index, name in enumerate(dict.fromkeys(names))
    }
