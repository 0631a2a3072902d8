"""Rejecting a database URL that is not the value of `--db`, before a message or a file name can repeat its password."""

lazy import re

from userprio.cli.options import SHARED_OPTIONS, CommandSpec
from userprio.core.connection_strings import is_connection_string, may_contain_password
from userprio.core.errors import CallError


def reject_misplaced_urls(spec: CommandSpec | None, arguments: list[str]) -> None:
    """Raise `CallError` for a misplaced URL among the `arguments` of `spec`, which is None for the default command."""
    if not any(":" in argument or "=" in argument or "//" in argument for argument in arguments):
        return
    database_options = ("--db",) if spec else ("--db", "-db")
    for previous_argument, argument in zip(["", *arguments], arguments, strict=False):
        if match := re.fullmatch(r"(--?[\w-]+)=(.*)|(-o)(.+)", argument, re.S):
            option_name, value = match[1] or match[3], match[2] or match[4] or ""
        elif (
            spec
            and spec.name == "ingest"
            and not argument.startswith("-")
            and not _takes_value(spec, previous_argument)
        ):
            continue  # `ingest` validates its sources, which may be URLs.
        else:
            option_name, value = previous_argument, argument
        if option_name in database_options:
            continue
        if may_contain_password(value) or (option_name in ("--output", "-o") and is_connection_string(value)):
            location = option_name if re.fullmatch(r"--?[\w-]+", option_name) else "argument"
            raise CallError(f"{location}: unexpected URL or connection string; to name a database, use --db URL")


def _takes_value(spec: CommandSpec, argument: str) -> bool:
    options = (*(SHARED_OPTIONS[name] for name in spec.shared_options), *spec.specific_options)
    return any(option.name == argument and option.action != "store_true" for option in options)
