"""The man page and the shell completion scripts that the wheel build generates."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ad_builders import REPOSITORY_ROOT
from userprio.cli.main import COMMAND_NAMES, main


@pytest.fixture(scope="module")
def share_directory(tmp_path_factory):
    """A directory with the generated files."""
    pytest.importorskip("shtab")
    pytest.importorskip("argparse_manpage")
    output_directory = tmp_path_factory.mktemp("share")
    command = [sys.executable, "-m", "build_support.shell_files", output_directory, "1.0"]
    subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)
    return output_directory


def list_bash_completions(share_directory, command_line):
    """Return bash's completions for the last word of `command_line`."""
    script = f"""
        source {share_directory}/bash-completion/completions/userprio
        COMP_WORDS=(userprio {command_line}) COMP_CWORD={len(command_line.split())}
        _shtab_userprio
        echo "${{COMPREPLY[@]}}"
    """
    return subprocess.check_output(["bash", "-c", script], text=True).split()


def list_fish_completions(share_directory, command_line):
    """Return fish's completions for the last word of `command_line`."""
    script = f"set -p fish_complete_path {share_directory}/fish/vendor_completions.d; function userprio; end; "
    script += f"complete --do-complete 'userprio {command_line}'"
    output = subprocess.check_output(["fish", "--no-config", "-c", script], text=True, stderr=subprocess.STDOUT)
    candidates = [line.partition("\t")[0] for line in output.splitlines()]
    # fish also lists fuzzy matches.
    return [candidate for candidate in candidates if candidate.startswith(command_line.split()[-1])]


def list_zsh_completions(share_directory, command_line):
    """Return zsh's completions for the last word of `command_line`.

    zsh runs on a pseudoterminal. Tab inserts all matches, and a stub `userprio` writes its arguments to a file.
    """
    Path(".zshrc").write_text(f"""
        fpath=({share_directory}/zsh/site-functions $fpath)
        autoload -Uz compinit && compinit -u -D
        insert_all_matches() {{ _main_complete; compstate[insert]=all }}
        zle -C insert_all_matches complete-word insert_all_matches && bindkey '^I' insert_all_matches
        userprio() {{ print -l -- "$@" > .arguments; exit }}
    """)
    master_fd, slave_fd = pty.openpty()
    standard_streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    environment = os.environ | {"ZDOTDIR": os.getcwd(), "TERM": "xterm"}
    with subprocess.Popen(["zsh", "--no-globalrcs", "-i"], env=environment, start_new_session=True, **standard_streams):
        os.close(slave_fd)
        # Reading raises OSError after the shell has exited.
        with open(master_fd, "r+b", buffering=0) as terminal, contextlib.suppress(OSError):
            terminal.read(1)
            terminal.write(f"userprio {command_line}\t\nexit\n".encode())
            terminal.readall()
    return Path(".arguments").read_text().split()[len(command_line.split()) - 1 :]


@pytest.mark.parametrize(
    ("command_line", "expected_completions"),
    [
        ("re", {"report", "replay"}),
        ("-group", {"-grouporder", "-grouprollup", "-groupid"}),
        ("-all -fl", {"-flat"}),
        ("-at yesterday -fl", {"-flat"}),
        ("-setfactor ann 10 -po", {"-pool"}),
        ("ann -fl", {"-flat"}),
        ("-source a", {"accountant"}),
        ("-inputfile gr", {"groups.conf"}),
        ("usage --per", {"--period"}),
        ("usage --period 2026 --source a", {"accountant"}),
        ("jobs 12.3 --ru", {"--runs"}),
        ("ingest history --dry", {"--dry-run"}),
        ("report -o gr", {"groups.conf"}),
        ("check --config gr", {"groups.conf"}),
        ("ingest gr", {"groups.conf"}),
        ("ingest history --dry-run gr", {"groups.conf"}),
    ],
)
@pytest.mark.parametrize(
    ("shell", "list_completions"),
    [("bash", list_bash_completions), ("zsh", list_zsh_completions), ("fish", list_fish_completions)],
)
def test_completion_in_each_shell_lists_expected_words(
    share_directory, write_file, monkeypatch, shell, list_completions, command_line, expected_completions
):
    if not shutil.which(shell):
        pytest.skip(f"no {shell} on PATH")
    monkeypatch.setenv("HOME", str(write_file("groups.conf", "").parent))
    assert set(list_completions(share_directory, command_line)) == expected_completions


def test_man_page_is_valid_and_lists_every_option(share_directory, capfd):
    if not shutil.which("groff"):
        pytest.skip("no groff on PATH")
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=500n", share_directory / "man/man1/userprio.1"]
    groff_result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert groff_result.stderr == ""
    assert "-grouprollup" in groff_result.stdout
    for command_name in COMMAND_NAMES:
        with contextlib.suppress(SystemExit):
            main([command_name, "--help"])
        option_names = re.findall(r"(?m)^  (--[\w-]+)", capfd.readouterr().out)
        section = groff_result.stdout.partition(f"COMMAND 'userprio {command_name}'")[2].partition("\nCOMMAND")[0]
        assert option_names
        assert [option_name for option_name in option_names if option_name not in section] == []


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_top_level_help_lists_command(run_cli, command_name):
    assert f" userprio {command_name} " in run_cli("-help").out
