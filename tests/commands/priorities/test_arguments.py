"""Submitter names and abbreviations on the command line, and edits that run HTCondor's condor_userprio."""

import shlex

import pytest

from tests.support.ad_builders import DAY, T0, USERPRIO_COMMAND, make_accountant_dump
from userprio.cli.priority_flags import PriorityFlags
from userprio.condor.pool.condor_tool import run_condor_userprio
from userprio.core.errors import Error

FLOOR_ARGUMENTS = ["-setfloor", "u@x", "2"]
USERPRIO_SHELL_COMMAND = shlex.join(USERPRIO_COMMAND)
# From the HTCondor 26.2.2 client library, against a 23.9.6 negotiator.
CHANNEL_BINDING_LOG = (
    "01/08/27 12:49:38 SECMAN: command 449 SET_PRIORITY to negotiator at <127.0.0.1:35285> "
    "from TCP port 43011 (blocking).\n"
    "01/08/27 12:49:38 AUTHENTICATE_FS: Server-requested directory 'FS_XXXKulNMT' "
    "doesn't match expected prefix 'FS_127.0.0.1_35285_'\n"
    "01/08/27 12:49:38 AUTHENTICATE: method 4 (FS) failed.\n"
    "01/08/27 12:49:38 HANDSHAKE: server replied (method = 0)\n"
)


@pytest.fixture
def install_scripts(write_file, monkeypatch):
    """Set PATH to one directory per shell script, each named condor_userprio."""

    def write_scripts(*script_bodies):
        paths = [
            write_file(f"bin{index}/condor_userprio", f"#!/bin/sh\n{body}\n")
            for index, body in enumerate(script_bodies)
        ]
        for path in paths:
            path.chmod(0o755)
        monkeypatch.setenv("PATH", ":".join(str(path.parent) for path in paths))

    return write_scripts


@pytest.mark.parametrize(
    ("arguments", "is_listed"),
    [([], False), (["u@x"], True), (["u", "-classic"], True), (["u@x", "-activefrom", 3, 2, 2026], False)],
)
def test_idle_submitter_when_named_without_activefrom_is_listed(run_cli, write_file, arguments, is_listed):
    path = write_file("dump", make_accountant_dump(T0, {"u@x": (1, 1)}))
    assert ("u@x" in run_cli("-inputfile", path, "-at", T0 + 3 * DAY, *arguments).out) == is_listed


@pytest.mark.parametrize("command_line", ["-setceiling u@x 5 -d 60", "-d 60 -setc u@x 5", "-setf u@x 5 -du 60"])
def test_d_option_with_edit_sets_duration(command_line):
    assert PriorityFlags(command_line.split()).lease_duration == "60"


@pytest.mark.parametrize("command_line", ["-d", "-d alice", "-d -setprio u@x 5", "-setprio u@x 5 -d:D_ALL"])
def test_d_option_without_edit_or_value_means_debug(command_line):
    assert "debug" in PriorityFlags(command_line.split()).switches


def test_d_option_at_end_of_edit_is_rejected(run_cli):
    assert "requires another parameter" in run_cli("-setceiling", "u@x", 5, "-d").err


@pytest.mark.parametrize("option", ["-c", "-ca", "-cancel", "-cancelc"])
def test_c_option_with_submitter_name_cancels_ceiling_lease(option):
    assert PriorityFlags([option, "a.u@x.org"]).edit_arguments == ["cancelceilinglease", "a.u@x.org"]


@pytest.mark.parametrize("expression", ["IsAccountingGroup", 'Name=="u@x"', "'u@x'"])
def test_c_option_with_expression_means_constraint(expression):
    assert PriorityFlags(["-c", expression]).query_options["constraint"] == [expression]


@pytest.mark.parametrize(
    "wrapper_script",
    [f'exec {USERPRIO_SHELL_COMMAND} "$@"', f'/usr/bin/env -i {USERPRIO_SHELL_COMMAND} -source jobs "$@" 2>&1; exit 0'],
)
def test_edit_with_wrapper_first_on_path_runs_the_next_executable_once(install_scripts, tmp_path, wrapper_script):
    install_scripts(wrapper_script, 'shift; echo "$@" >>calls')
    run_condor_userprio(FLOOR_ARGUMENTS, "set a floor", 60)
    assert (tmp_path / "calls").read_text() == "-setfloor u@x 2\n"


def test_edit_with_only_a_wrapper_on_path_reports_the_missing_tool(install_scripts):
    install_scripts(f'exec {USERPRIO_SHELL_COMMAND} "$@"')
    with pytest.raises(Error, match="HTCondor's own condor_userprio is not on PATH"):
        run_condor_userprio(FLOOR_ARGUMENTS, "set a floor", 60)


@pytest.mark.parametrize(
    ("log_suffix", "expected_message"),
    [
        ("", "SEC_FS_ENFORCE_CHANNEL_BINDING"),
        ("01/08/27 12:49:38 SECMAN: startCommand succeeded.\n", "failed: no lease$"),
    ],
)
def test_tool_failure_names_channel_binding_only_if_the_command_was_refused(
    install_scripts, log_suffix, expected_message
):
    install_scripts(f"echo {shlex.quote(CHANNEL_BINDING_LOG + log_suffix + 'no lease')} >&2; exit 1")
    with pytest.raises(Error, match=expected_message):
        run_condor_userprio(FLOOR_ARGUMENTS, "set a floor", 60)
