"""Generates the man page and the shell completion scripts from the commands' parsers.

Usage: python -m build_support.shell_files OUTPUT_DIRECTORY VERSION
"""

import argparse
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import shtab
from argparse_manpage.manpage import Manpage

from userprio.cli.commands import COMMANDS
from userprio.cli.parser import CommandParser
from userprio.cli.priorities import HELP_TEXT
from userprio.cli.priority_flags import FLAG_ARGUMENT_COUNTS, FLAG_NAMES

_COMPLETION_PATH_BY_SHELL = frozendict(
    bash="bash-completion/completions/userprio",
    zsh="zsh/site-functions/_userprio",
    fish="fish/vendor_completions.d/userprio.fish",
)
_MAN_PAGE_PATH = "man/man1/userprio.1"
_PATH_METAVARS = ("PATH", "FILE", "PATH|URL")
_PATH_FLAG_NAMES = ("db", "config", "inputfile")
"""The flags of the default command that take a path."""
_DESCRIPTION_BY_ENVIRONMENT_VARIABLE = frozendict(
    USERPRIO_DB="The default database, as a path or a PostgreSQL URL.",
    XDG_DATA_HOME="Without USERPRIO_DB, the database is userprio/userprio.db here, or in ~/.local/share.",
    CONDOR_CONFIG="The local HTCondor configuration, as for HTCondor's tools.",
    TZ="The default time zone of dates.",
    COLUMNS="The maximum width of a table.",
)
_DESCRIPTION_BY_EXIT_CODE = frozendict(
    {
        "0": "The command succeeded.",
        "1": "The command failed. The default command exits with 1 on every error, as condor_userprio does.",
        "2": "The command line is invalid.",
        "3": "The command completed with a warning.",
    }
)


def _build_root_parser() -> argparse.ArgumentParser:
    """Return a parser that has every subcommand as a subparser, which is the form that both generators require."""
    root_parser = argparse.ArgumentParser("userprio", usage="userprio [COMMAND] [OPTIONS]", add_help=False)
    subparsers = root_parser.add_subparsers(title="commands")
    for spec in COMMANDS:
        command_parser = CommandParser(spec)
        for action in command_parser._actions:
            if action.metavar in _PATH_METAVARS:
                action.complete = shtab.FILE
        subparsers.add_parser(
            spec.name,
            parents=[command_parser],
            add_help=False,
            prog=command_parser.prog,
            usage=command_parser.usage,
            help=spec.summary,
            epilog=command_parser.epilog,
            description=command_parser.description,
        )
    return root_parser


def render_completion_script(shell: str) -> str:
    """Return the completion script for `shell`, which is "bash", "zsh" or "fish"."""
    root_parser = _build_root_parser()
    for flag_name in FLAG_NAMES:
        _add_priority_flag(root_parser, flag_name)
    script = shtab.complete(root_parser, shell)
    if shell == "fish":
        return _patch_fish_script(script)
    if shell == "zsh":
        return _patch_zsh_script(script)
    return script


def _patch_fish_script(script: str) -> str:
    """Declare flags such as -all with -o in `script`. shtab uses -s, which fish reads as single-letter flags."""
    return re.sub(r"(?m)^(complete .*? )-s (\w\w+)", r"\1-o \2", script)


def _patch_zsh_script(script: str) -> str:
    """Make `script` complete an operand after an option, and a flag after a submitter name. shtab's does neither."""
    script = script.replace('  "(*)::', '  "*:')
    priority_flags_expansion = "${(M)_shtab_userprio_options:#-*}"
    return script.replace(
        "\n      esac", f"\n        *) _arguments -C {priority_flags_expansion} '*:submitter:' ;;\n      esac"
    )


def _add_priority_flag(parser: argparse.ArgumentParser, flag_name: str) -> None:
    """Add the default command's flag `flag_name` to `parser`."""
    if flag_name in _PATH_FLAG_NAMES:
        parser.add_argument(f"-{flag_name}", metavar="PATH").complete = shtab.FILE
    elif flag_name == "source":
        parser.add_argument("-source", choices=("jobs", "accountant"))
    elif flag_name in FLAG_ARGUMENT_COUNTS:
        parser.add_argument(f"-{flag_name}", nargs=FLAG_ARGUMENT_COUNTS[flag_name])
    else:
        parser.add_argument(f"-{flag_name}", action="store_true")


def render_man_page(version: str) -> str:
    """Return the roff source of the man page for release `version`."""
    metadata = {
        "version": version,
        "manual_title": "User Commands",
        "description": "usage and quotas of an HTCondor pool",
    }
    man_page = Manpage(_build_root_parser(), metadata)
    examples = [CommandParser(spec).epilog.removeprefix("examples:\n") for spec in COMMANDS]
    body_by_heading = {
        "description": _render_preformatted_text(HELP_TEXT),
        "examples": _render_preformatted_text("\n\n".join(examples)),
        "environment": _render_definition_list(_DESCRIPTION_BY_ENVIRONMENT_VARIABLE),
        "exit status": _render_definition_list(_DESCRIPTION_BY_EXIT_CODE),
        "see also": ".BR condor_userprio (1),\nand the manual in the docs directory of the source.",
    }
    for heading, body in body_by_heading.items():
        man_page.add_section(heading, "=", body)
    return str(man_page)


def _render_definition_list(description_by_term: Mapping[str, str]) -> str:
    return "\n".join(f".TP\n.B {term}\n{description}" for term, description in description_by_term.items())


def _render_preformatted_text(text: str) -> str:
    escaped_text = text.strip("\n").replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    return f".nf\n{escaped_text}\n.fi"


def main(output_directory: str, version: str) -> None:
    """Write the completion scripts and the man page of release `version` under `output_directory`."""
    text_by_path = {path: render_completion_script(shell) for shell, path in _COMPLETION_PATH_BY_SHELL.items()}
    text_by_path[_MAN_PAGE_PATH] = render_man_page(version)
    for relative_path, text in text_by_path.items():
        output_path = Path(output_directory, relative_path)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output_path.write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
