"""Start and control a real HTCondor pool on loopback, through `tests/tools/pool`."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.ad_builders import ABC_CONFIG, REPOSITORY_ROOT, strip_time_since_1970

TOOLS_DIRECTORY = Path(os.environ.get("USERPRIO_TEST_TOOLS", "/nonexistent"))
DEFAULT_POOL_CONFIG = ABC_CONFIG + (
    "GROUP_ACCEPT_SURPLUS = true\nGROUP_PRIO_FACTOR_a.c = 50\nNUM_CPUS = 14\n"
    "JOB_EPOCH_HISTORY = $(SPOOL)/epoch_history\nMAX_HISTORY_ROTATIONS = 100\n"
)
SUBMIT_PREAMBLE = "executable = /bin/sleep\ntransfer_executable = false\nrequest_memory = 10\nrequest_disk = 1024\n"
POLL_INTERVAL_SECONDS = 0.5


class RealPool:
    """A running HTCondor master and its daemons, with their state in a temporary directory."""

    def __init__(self, config_text, port):
        self.state_directory = Path(tempfile.mkdtemp(prefix="userprio-pool-", dir="/tmp"))
        self.port, self.host = port, f"127.0.0.1:{port}"
        self.daemon_config_path = self.state_directory / "condor_config"
        self.client_config_path = self.state_directory / "client_config"
        self.spool_directory = self.state_directory / "spool"
        self.log_directory = self.state_directory / "log"
        self.work_directory = self.state_directory / "work"
        extra_config_path = self.state_directory / "extra_config"
        extra_config_path.write_text(config_text)
        self.run_pool_script("start", port, extra_config_path)

    def run_pool_script(self, subcommand, *arguments, **run_options):
        """Run `subcommand` of `tests/tools/pool` and return its stdout. Raise `CalledProcessError` if it fails."""
        command = [REPOSITORY_ROOT / "tests/tools/pool", subcommand, self.state_directory, *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="latin-1", **run_options).stdout

    def run_tool(self, *command, **run_options):
        """Run `command` in the pool's environment as root, and return its stdout."""
        return self.run_pool_script("run", *command, **run_options)

    def run_tool_as_user(self, user, *command, **run_options):
        """Run `command` in `work_directory` as `user`, and return its stdout."""
        return self.run_pool_script("as", user, *command, cwd=self.work_directory, **run_options)

    def submit_jobs(self, user, *submit_lines):
        """Submit `SUBMIT_PREAMBLE` and `submit_lines` as `user`."""
        self.run_tool_as_user(user, "condor_submit", input=SUBMIT_PREAMBLE + "\n".join(submit_lines) + "\n")

    def append_config(self, config_text):
        """Append `config_text` to the daemons' configuration file, without reloading it."""
        with self.daemon_config_path.open("a") as file:
            file.write(config_text + "\n")

    def reconfigure_daemons(self, config_text):
        """Append `config_text` to the daemons' configuration file, and reload it."""
        self.append_config(config_text)
        self.run_tool("condor_reconfig")

    def is_queue_empty(self):
        """Return whether the schedd has no jobs."""
        return not self.run_tool("condor_q", "-allusers", "-af", "ClusterId")

    def wait_until_queue_empty(self):
        """Wait until every job has left the queue."""
        wait_until(self.is_queue_empty)

    def remove_all_jobs(self):
        """Remove every job, and wait until the queue is empty."""
        if not self.is_queue_empty():
            self.run_tool("condor_rm", "-all")
            self.wait_until_queue_empty()

    def find_daemon_pid(self, daemon_name):
        """Return the process id of this master's child `daemon_name`, such as "schedd"."""
        master_pid = (self.state_directory / "run/master.pid").read_text().strip()
        return int(self.run_tool("pgrep", "-P", master_pid, "-f", f"^condor_{daemon_name}"))

    def kill_daemon(self, daemon_name):
        """Send SIGKILL to `daemon_name`. The master restarts it."""
        os.kill(self.find_daemon_pid(daemon_name), signal.SIGKILL)

    @contextlib.contextmanager
    def suspend_daemon(self, daemon_name):
        """Keep `daemon_name` stopped with SIGSTOP for the duration of the block."""
        daemon_pid = self.find_daemon_pid(daemon_name)
        os.kill(daemon_pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(daemon_pid, signal.SIGCONT)


@contextlib.contextmanager
def start_pool(config_text=DEFAULT_POOL_CONFIG, port=None, needs_tools=True):
    """Yield a `RealPool` with `config_text` and its collector at `port`. Skip the test if no pool can be started.

    `needs_tools` also requires HTCondor's client tools in `TOOLS_DIRECTORY`.
    """
    master_path = Path(os.environ.get("HTCONDOR_ROOT", "/var/cache/htcondor-debian"), "usr/sbin/condor_master")
    if not (master_path.exists() and os.geteuid() == 0):
        pytest.skip("a real pool requires root and `tests/tools/pool install`")
    if needs_tools and not (TOOLS_DIRECTORY / "condor_userprio").exists():
        pytest.skip("this test requires HTCondor's tools in $USERPRIO_TEST_TOOLS")
    pool = RealPool(config_text, port or find_free_port())
    try:
        yield pool
    finally:
        pool.run_pool_script("stop")
        shutil.rmtree(pool.state_directory)


def run_reference_userprio(*arguments):
    """Run HTCondor's condor_userprio against the pool in $CONDOR_CONFIG, and return its normalized stdout."""
    command = [TOOLS_DIRECTORY / "condor_userprio", *arguments]
    return strip_time_since_1970(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def wait_until(predicate, timeout_seconds=120):
    """Call `predicate` until it returns a true value, and return that value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for the condition"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


def find_free_port():
    """Return a TCP port that is currently unused on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return server_socket.getsockname()[1]
