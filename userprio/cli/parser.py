"""The argument parser of a subcommand, built from its `CommandSpec`."""

import argparse
import os
import re
from typing import NoReturn

from userprio.cli.options import SHARED_OPTIONS, CommandSpec, Option, ParsedOptions, build_usage_error
from userprio.cli.writer import OutputTarget, write_output
from userprio.core.text import wrap_text

_HELP_WIDTH = 80
_FORMAT_BY_EXTENSION = frozendict(md="markdown", prom="prometheus", htm="html")
_NON_TABLE_EXTENSION_PATTERN = re.compile(
    "pdf|xlsx?|od[st]|docx?|rtf|png|svg|jpe?g|xml|ya?ml|tsv|parquet|jsonl|gz|zip|html|prometheus"
)
"""File extensions for which the default format, a plain text table, would be wrong."""


def _wrap_example(command_line: str) -> str:
    """Indent `command_line`, and break it before options with shell continuations so that it fits `_HELP_WIDTH`."""
    continuation = " \\"
    command, *options = re.split(" (?=--)", command_line.rstrip())
    lines = [f"  {command}"]
    for option in options:
        if len(f"{lines[-1]} {option}{continuation}") <= _HELP_WIDTH:
            lines[-1] += f" {option}"
        else:
            lines.append(f"      {option}")
    return f"{continuation}\n".join(lines)


class CommandParser(argparse.ArgumentParser):
    """Parses the arguments of one subcommand. Invalid arguments raise `CallError`."""

    def __init__(self, spec: CommandSpec) -> None:
        program_name = f"userprio {spec.name}"
        super().__init__(
            prog=program_name,
            usage=f"{program_name} [OPTIONS]{spec.operand_synopsis}",
            description="\n".join(wrap_text(spec.description or f"{spec.summary}.", _HELP_WIDTH, hanging_indent=0)),
            epilog="examples:\n" + "\n".join(_wrap_example(f"{program_name} {example}") for example in spec.examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._spec = spec
        for option in (*(SHARED_OPTIONS[name] for name in spec.shared_options), *spec.specific_options):
            self._add_option(option)
        if spec.output_formats:
            format_help = "the output format (default: from FILE's extension, else table)"
            self.add_argument("--format", choices=spec.output_formats, type=str.lower, help=format_help)
            self.add_argument("--output", "-o", metavar="FILE", help="replace this file with the result, atomically")

    def _add_option(self, option: Option) -> None:
        parameters = {key: value for key, value in vars(option).items() if value is not None}
        self.add_argument(parameters.pop("name"), **parameters)

    def print_help(self, file: object = None) -> None:
        """Write the help to standard output. Unlike argparse's method, this reports a failed write."""
        write_output(self.format_help())

    def error(self, message: str) -> NoReturn:
        """Raise `CallError` with argparse's `message`, instead of printing it and exiting."""
        if re.match(r"unrecognized arguments: -\w\w", message):
            message += " (a command's options take two dashes)"
        elif re.match(r"unrecognized arguments: [^-]", message) and self._spec.operand_hint:
            message += f" ({self._spec.operand_hint})"
        raise build_usage_error(self._spec.name, message)

    def parse_command_line(self, arguments: list[str]) -> tuple[ParsedOptions, OutputTarget]:
        """Return the options in `arguments`, with --format and --output separated from the others."""
        options = vars(self.parse_intermixed_args(arguments))
        requested_format, path = options.pop("format", None), options.pop("output", None)
        if path is not None and requested_format is None:
            requested_format = self._infer_format(path)
        return options, OutputTarget(requested_format, path)

    def _infer_format(self, path: str) -> str | None:
        """Return the output format that the extension of `path` implies, if any."""
        extension = os.path.splitext(path)[1][1:].lower()
        implied_format = _FORMAT_BY_EXTENSION.get(extension, extension)
        if implied_format in self._spec.output_formats:
            return implied_format
        if _NON_TABLE_EXTENSION_PATTERN.fullmatch(implied_format):
            supported_formats = ", ".join(self._spec.output_formats)
            self.error(f"--output {path}: cannot write .{extension} files; expected one of {supported_formats}")
        return None
