"""The width of the help texts."""

import contextlib
import shlex

import pytest

from userprio.cli.commands import COMMANDS
from userprio.cli.main import main
from userprio.cli.parser import CommandParser


@pytest.mark.parametrize("columns", [None, "80"])
@pytest.mark.parametrize("command_line", ["--help", *(f"{spec.name} --help" for spec in COMMANDS)])
def test_help_on_default_terminal_fits_80_columns(monkeypatch, capfd, command_line, columns):
    monkeypatch.setenv("COLUMNS", columns or "")
    with contextlib.suppress(SystemExit):
        main(command_line.split())

    lines = capfd.readouterr().out.splitlines()
    assert lines[0].startswith("usage: userprio")
    assert [line for line in lines if len(line) > 80] == []


@pytest.mark.parametrize("spec", COMMANDS, ids=lambda spec: spec.name)
def test_examples_when_wrapped_are_the_same_shell_commands(spec):
    _, *command_lines = CommandParser(spec).epilog.replace("\\\n", "").splitlines()

    assert list(map(shlex.split, command_lines)) == [
        ["userprio", spec.name, *shlex.split(example)] for example in spec.examples
    ]
