"""FS authentication against a real pool whose daemons predate channel binding."""

import pytest

from tests.support.real_pool import start_pool

COMMAND_LINES = [
    ["-negotiator"],
    ["-collector", "-l"],
    ["-setprio", "u@x", 2],
    ["-setfactor", "u@x", 2],
    ["-setfloor", "u@x", 2],
    ["quotas", "--pool", "local"],
    ["ingest", "--pool", "local"],
]


@pytest.fixture(scope="module")
def running_pool():
    with start_pool("use security:recommended_v9_0\n") as pool:
        yield pool


@pytest.fixture(autouse=True)
def _require_authentication(running_pool, monkeypatch):
    monkeypatch.setenv("CONDOR_CONFIG", str(running_pool.client_config_path))
    monkeypatch.setenv("_CONDOR_SEC_CLIENT_AUTHENTICATION", "REQUIRED")


@pytest.mark.parametrize("arguments", COMMAND_LINES, ids=str)
def test_command_with_channel_binding_enforced_names_the_knob(run_cli, monkeypatch, arguments):
    monkeypatch.setenv("_CONDOR_SEC_FS_ENFORCE_CHANNEL_BINDING", "true")
    assert "enforces SEC_FS_ENFORCE_CHANNEL_BINDING" in run_cli(*arguments).err


def test_edit_with_channel_binding_disabled_in_client_config_succeeds(run_cli):
    assert run_cli("-setprio", "u@x", 2).code == 0


def test_unrelated_error_with_channel_binding_enforced_keeps_its_cause(run_cli, monkeypatch):
    monkeypatch.setenv("_CONDOR_SEC_FS_ENFORCE_CHANNEL_BINDING", "true")
    monkeypatch.setenv("_CONDOR_SEC_CLIENT_AUTHENTICATION", "OPTIONAL")
    assert "the pool has no negotiator absent" in run_cli("-name", "absent").err
