"""An error message names its file exactly once, and `ingest` reports where it creates a database."""

import pickle

import pytest

from tests.support.ad_builders import T0, make_accountant_dump, make_job_ad
from userprio.commands.ingest.files import JobFileIngester
from userprio.core.errors import Error


@pytest.mark.parametrize("file_name", ["history", "a", "a process"])
def test_error_starting_with_file_name_still_gets_location_prefix(run_cli, write_file, monkeypatch, file_name):
    def raise_error(*_):
        raise Error("a process died")

    monkeypatch.setattr(JobFileIngester, "ingest", raise_error)
    write_file(file_name, make_job_ad(1))
    assert run_cli("ingest", file_name) == (1, "", f"userprio: {file_name}: a process died\n")


@pytest.mark.parametrize(
    ("file_text", "expected_location"),
    [
        pytest.param("Dear Ann,\n", "input.txt", id="unknown format"),
        pytest.param(make_accountant_dump(T0, {})[:-40], "input.txt", id="truncated dump"),
        pytest.param("Priority1 = 1.0\nName1 = 5\nand so on\n", "input.txt:3", id="corrupt dump"),
        pytest.param("101 Customer.a@x * *\nrubbish\n103 Customer.a@x Priority 1\n", "input.txt:2", id="corrupt log"),
        pytest.param('MyType = "Machine"\nCpus = 1\n', "input.txt", id="slot without name"),
    ],
)
def test_error_with_location_names_file_once(run_cli, write_file, file_text, expected_location):
    write_file("input.txt", file_text)
    result = run_cli("ingest", "input.txt")
    assert result.code == 1
    assert result.err.startswith(f"userprio: {expected_location}")
    assert result.err.count("input.txt") == 1


def test_error_after_pickling_keeps_location():
    error = pickle.loads(pickle.dumps(Error("truncated record", "history:3")))
    assert error.format_with_location("history") == "history:3: truncated record"


def test_ingest_into_new_database_notes_path_once(ingest_ads):
    """The note lets the user notice a mistyped path."""
    [note] = ingest_ads(make_job_ad(1), db="mistyped/pool.db").notes
    assert "mistyped/pool.db" in note
    assert ingest_ads(make_job_ad(2), db="mistyped/pool.db").notes == []
