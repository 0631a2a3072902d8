"""The manual's examples show their actual output, and the manual is complete. `make manual` refreshes the output."""

import contextlib
import os
import pwd
import re
import shlex
import sqlite3
import sys
import time
from types import SimpleNamespace

import pytest

from tests.support.ad_builders import FIXTURES, REPOSITORY_ROOT
from tests.support.demo.scenario import CURRENT_TIME
from tests.support.manual import (
    DOCS_PAGES,
    MANUAL_PAGES,
    README_PATH,
    read_code_blocks,
    refresh_console_blocks,
    refresh_python_blocks,
)
from userprio import api
from userprio.cli.main import COMMAND_NAMES, main
from userprio.commands.ingest import directories
from userprio.store import schema

IS_REFRESH_ENABLED = "USERPRIO_REFRESH_MANUAL" in os.environ
DISPLAYED_DIRECTORY = "/home/ann/userprio"
DATABASE_PAGE = REPOSITORY_ROOT / "docs/database.md"


def mark_pages(page_paths):
    """Return a mark that runs a test once for each of `page_paths`."""
    return pytest.mark.parametrize("page_path", page_paths, ids=lambda page_path: page_path.name)


def find_pages_with_blocks(language):
    """Return the paths of the pages that have a code block of `language`."""
    return [page_path for page_path in MANUAL_PAGES if read_code_blocks(page_path, language)]


def assert_page_is_current(page_path, expected_text):
    """Assert that `page_path` contains `expected_text`. Under `make manual`, write the text first."""
    if IS_REFRESH_ENABLED:
        page_path.write_text(expected_text)
    assert page_path.read_text() == expected_text, f"{page_path.name} is out of date; run `make manual` and review it"


@pytest.fixture
def fixed_environment(tmp_path, monkeypatch):
    """A working directory with the fixtures, and a fixed clock, host name, user name and terminal width."""
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    monkeypatch.setattr(time, "time", lambda: CURRENT_TIME + 300.0)
    monkeypatch.setattr(directories, "build_path_source_name", lambda path: f"ap1:{os.path.normpath(path)}")
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="ann"))
    monkeypatch.delenv("SUDO_USER", raising=False)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("USERPRIO_DB", "demo.db")


@pytest.fixture
def demo_database(page_path, fixed_environment, tmp_path_factory):
    """A copy, at demo.db, of the database that `make demo` creates."""
    if page_path == README_PATH:  # Its examples include the ingest.
        return
    cached_path = tmp_path_factory.getbasetemp() / "demo.db"
    if not cached_path.exists():
        options = {"config": "fixtures/demo/groups.conf", "at": "2026-01-01", "site": "fixtures/demo/site.toml"}
        api.ingest("fixtures/demo", db=cached_path, **options)
    with (
        contextlib.closing(sqlite3.connect(cached_path)) as source_connection,
        contextlib.closing(sqlite3.connect("demo.db")) as target_connection,
    ):
        source_connection.backup(target_connection)


@mark_pages(find_pages_with_blocks("console"))
def test_console_examples_show_actual_output(page_path, demo_database, capfd, tmp_path):
    def run_command(command):
        """Return the interleaved stdout and stderr of `command`, and its exit code."""
        program, *arguments = shlex.split(command, comments=True)
        assert program == "userprio", command
        with contextlib.redirect_stderr(sys.stdout):
            exit_code = main(arguments)
        output = capfd.readouterr().out.replace(str(tmp_path), DISPLAYED_DIRECTORY)
        assert exit_code in (0, 3), (command, output)
        return output, exit_code

    assert_page_is_current(page_path, refresh_console_blocks(page_path.read_text(), run_command))


@mark_pages(find_pages_with_blocks("python"))
def test_python_examples_show_actual_output(page_path, demo_database, capfd):
    def run_program(source_code):
        exec(source_code, {})
        return capfd.readouterr().out

    assert_page_is_current(page_path, refresh_python_blocks(page_path.read_text(), run_program))


@mark_pages([DATABASE_PAGE])  # test_views.py tests the dashboard queries.
def test_sql_examples_sum_to_usage_total(page_path, demo_database):
    for query in read_code_blocks(page_path, "sql"):
        with contextlib.closing(sqlite3.connect("demo.db")) as connection:
            total_hours = sum(slot_hours for _, slot_hours in connection.execute(query))
        assert total_hours == pytest.approx(api.usage().facts["total"]["slot_hours"])


@mark_pages(MANUAL_PAGES)
def test_link_targets_exist(page_path):
    for relative_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists(), relative_path
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target_path.read_text().lower(), anchor


def test_readme_lists_every_page():
    manual_section = README_PATH.read_text().partition("## Manual")[2]
    assert [page_path.name for page_path in DOCS_PAGES if f"(docs/{page_path.name})" not in manual_section] == []


@pytest.mark.parametrize("command", [*COMMAND_NAMES, "-all"])
def test_command_help_has_example(capfd, command):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert "examples:\n  userprio " + command in capfd.readouterr().out


def test_database_page_documents_every_table():
    page_text = DATABASE_PAGE.read_text()
    assert [table_name for table_name in schema.metadata.tables if f"`{table_name}`" not in page_text] == []
