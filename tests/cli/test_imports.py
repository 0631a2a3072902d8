"""Commands that process no job records do not import numpy."""

import os
import subprocess
import time
from unittest import mock

import pytest

from tests.support.ad_builders import (
    ABC_CONFIG,
    HOUR,
    T0,
    USERPRIO_COMMAND,
    make_accountant_dump,
    make_job_ad,
    make_running_ad,
    make_submitter_ad,
)
from userprio.cli.main import COMMAND_NAMES


def list_imported_modules(*arguments):
    """Run userprio with `arguments`, and return the modules that it or any child process imports."""
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(
        [*USERPRIO_COMMAND, *arguments], env=environment, capture_output=True, text=True, check=True
    )
    lines = [line for line in result.stderr.splitlines() if line.startswith("import time:")]
    return {line.rpartition("|")[2].strip() for line in lines}


def test_ingest_of_new_jobs_imports_numpy(write_file):
    """This is the positive control for `list_imported_modules`."""
    assert "numpy" in list_imported_modules("ingest", write_file("history", make_job_ad(1)))


@pytest.mark.parametrize("command", ["", *COMMAND_NAMES])
def test_help_of_any_command_does_not_import_numpy(command):
    assert "numpy" not in list_imported_modules(*command.split(), "--help")


@pytest.mark.parametrize("options", ["", "-grouporder -grouprollup", "-l"])
def test_table_from_inputfile_does_not_import_numpy(write_file, options):
    path = write_file("userprio.ad", make_accountant_dump(T0, {"a.u@x": (1, T0 - HOUR)}))
    assert "numpy" not in list_imported_modules("-inputfile", path, *options.split())


@pytest.mark.parametrize("path", ["spool", "spool/history"])
def test_ingest_of_unchanged_files_does_not_import_numpy(write_file, run_cli, path):
    write_file("spool/history.20260301T010000", make_job_ad(1))
    write_file("spool/history", make_job_ad(1), make_job_ad(2))
    write_file("spool/queue.ads", make_running_ad(3))
    write_file("spool/submitters.ads", make_submitter_ad("a.u@x", T0, 1, 1))
    write_file("spool/userprio.ad", make_accountant_dump(T0, {"a.u@x": (1, T0 - HOUR)}))
    # A dump whose ctime is within a second of the ingest is read again by the next one.
    with mock.patch("time.time", return_value=time.time() + 60):
        assert run_cli("ingest", path, "--config", write_file("groups.conf", ABC_CONFIG)).code == 0
    assert "numpy" not in list_imported_modules("ingest", path)
