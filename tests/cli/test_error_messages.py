"""Messages for common user errors state the cause and the remedy."""

import contextlib
import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.ad_builders import ABC_CONFIG, FIXTURES, T0, make_job_ad
from userprio import api

NOBODY_UID = 65534
DEMAND_SATISFIED_PHRASE = "no setting would add to that"


@pytest.fixture
def one_job_database(ingest_ads):
    """The default database, with one job in group a.b."""
    ingest_ads(make_job_ad(1, "a.b.u"), config=ABC_CONFIG, pool_size=20)


@pytest.fixture
def public_database_path(run_cli, write_file):
    """The path of a database in a directory that all users can access."""
    directory = Path(tempfile.mkdtemp())
    directory.chmod(0o755)
    database_path = directory / "pool.db"
    assert run_cli("ingest", "--db", database_path, write_file("history", make_job_ad(1, "a.b.u"))).code == 0
    # Trigger the lazy imports now, because an unprivileged user may be unable to read the modules.
    assert run_cli("status", "--db", database_path).code == 0
    yield database_path
    shutil.rmtree(directory)


@contextlib.contextmanager
def drop_root_privileges():
    """Run the block as the user nobody if the effective user is root."""
    original_uid = os.geteuid()
    os.seteuid(original_uid or NOBODY_UID)
    try:
        yield
    finally:
        os.seteuid(original_uid)


def build_explanation(group_name, **options):
    """Return the explanation of `quotas --explain group_name`."""
    return api.quotas(explain=group_name, **options).facts["explanation"]


def compute_max_heading_width(report_text):
    """Return the length of the longest line before the table in `report_text`."""
    return max(map(len, report_text.partition("\nGroup  ")[0].splitlines()))


@pytest.mark.parametrize("group_name", ["a", "<none>"])
def test_explain_of_parent_names_subgroup_with_most_unmet_demand(one_job_database, group_name):
    explanation = build_explanation(group_name, demand={"a.b": 7, "a.c": 30}, in_use={"a.b": 5, "a.c": 5})
    assert explanation["limited_by"] == "demand"
    assert "subgroups" in explanation["sentences"][-1]
    assert "--explain a.c" in explanation["sentences"][-1]
    assert DEMAND_SATISFIED_PHRASE not in " ".join(explanation["sentences"])


def test_explain_of_parent_without_idle_jobs_reports_satisfied_demand(one_job_database):
    assert DEMAND_SATISFIED_PHRASE in build_explanation("a", demand={"a.b": 2}, in_use={"a.b": 2})["sentences"][-1]


@pytest.mark.parametrize(
    ("expression", "expected_fragments"),
    [
        ("ProjectName == climate", ["double quotes", '"climate"']),
        ("ProjectName == 'climate'", ["double quotes", '"climate"']),
        ("ProjectName == climate", ["--keep climate"]),
        ("RequestGPUs > 0", ["not kept", "--keep RequestGPUs"]),
        ('ProjectName = "climate"', ["== in", " of ="]),
        ('Owner =!= "u" && ProjectName="climate"', ["== in", " of ="]),
        ("ProjectName ==", ["ProjectName ==", "such as"]),
    ],
)
def test_invalid_where_expression_error_states_remedy(one_job_database, run_cli, expression, expected_fragments):
    result = run_cli("usage", "--where", expression)
    assert result.code == 2
    for fragment in expected_fragments:
        assert fragment in result.err


def test_missing_attribute_warning_uses_spelling_from_keep(one_job_database, ingest_ads, run_cli):
    ingest_ads(make_job_ad(2, "a.b.u"), keep=["RequestGPUs"])
    assert "before RequestGPUs was kept" in run_cli("usage", "--by", "requestgpus").err


@pytest.mark.parametrize("command_line", ["--db test.db usage --period 2026-03", "--period 2026-03 usage"])
def test_command_after_option_error_states_argument_order(run_cli, command_line):
    result = run_cli(*command_line.split())
    assert result.code == 1
    assert "must be the first argument" in result.err
    assert "`userprio usage [OPTIONS]`" in result.err


def test_command_name_as_option_value_is_not_reported_as_command(run_cli):
    error_text = run_cli("--db", "usage", "--period", "2026-03").err
    assert "option --period" in error_text
    assert "first argument" not in error_text


@pytest.mark.parametrize(("command_line", "expected_suggestion"), [("help", "--help"), ("help usage", "usage --help")])
def test_help_as_command_suggests_help_option(run_cli, command_line, expected_suggestion):
    result = run_cli(*command_line.split())
    assert result.code == 2
    assert result.out == ""
    assert f"did you mean {expected_suggestion}?" in result.err


def test_help_after_option_is_submitter_name(ingest_ads, run_cli):
    ingest_ads(make_job_ad(1, "help"))
    result = run_cli("-allusers", "help", "-source", "jobs")
    assert result.code == 0
    assert "help@" in result.out


@pytest.mark.parametrize(
    ("file_name", "site_text"), [("site.toml", 'name = "X"\n'), ("prices", "[[rate]]\ncore_hour = 1\n")]
)
def test_site_file_as_operand_error_suggests_site_option(run_cli, write_file, file_name, site_text):
    result = run_cli("ingest", write_file(file_name, site_text))
    assert result.code == 1
    assert "with --site" in result.err


@pytest.mark.parametrize("command", ["check", "quotas", "replay"])
def test_config_file_as_operand_error_suggests_config_option(run_cli, command):
    result = run_cli(command, "groups.conf")
    assert result.code == 2
    assert "groups.conf" in result.err
    assert "with --config" in result.err


def test_decimal_comma_in_site_file_error_suggests_decimal_point(run_cli, write_file):
    result = run_cli("ingest", "--site", write_file("site.toml", "[[rate]]\ncore_hour=0,02\n"))
    assert result.code == 1
    assert "decimal point" in result.err


def test_replay_note_for_one_restarted_job_is_singular(ingest_ads):
    ingest_ads(make_job_ad(1, "a.b.u", QDate=T0, NumJobStarts=2), config=ABC_CONFIG, pool_size=20)
    assert "The runs of 1 job that ran several times are joined into one." in api.replay().notes


@pytest.mark.parametrize("lock_mode", [0o444, 0o666])
def test_ingest_into_read_only_database_does_not_suggest_another_database(run_cli, public_database_path, lock_mode):
    public_database_path.chmod(0o444)
    Path(f"{public_database_path}-lock").chmod(lock_mode)
    expected_remedy = f"its owner, {pwd.getpwuid(0).pw_name}" if os.geteuid() == 0 else "right to write"
    with drop_root_privileges():
        result = run_cli("ingest", "--db", public_database_path, "--pool-size", 5)
    assert result.code == 1
    assert expected_remedy in result.err
    assert "--db" not in result.err


def test_new_database_in_read_only_directory_error_suggests_db_option(run_cli, public_database_path):
    read_only_directory = public_database_path.parent / "read-only"
    read_only_directory.mkdir(0o555)
    with drop_root_privileges():
        result = run_cli("ingest", "--db", read_only_directory / "new.db", "--pool-size", 5)
    assert result.code == 1
    assert "with --db" in result.err


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_unreadable_database_file_error_names_file(run_cli, public_database_path, suffix):
    Path(f"{public_database_path}{suffix}").chmod(0)
    with drop_root_privileges():
        result = run_cli("status", "--db", public_database_path)
    assert result.code == 1
    assert "permission denied" in result.err
    assert f"right to read {public_database_path.resolve()}{suffix}," in result.err


def test_database_in_inaccessible_directory_error_names_directory(run_cli, public_database_path):
    inaccessible_directory = public_database_path.parent / "inaccessible"
    inaccessible_directory.mkdir(0)
    with drop_root_privileges():
        result = run_cli("status", "--db", inaccessible_directory / "pool.db")
    assert result.code == 1
    assert f"right to enter {inaccessible_directory}" in result.err


def test_missing_postgresql_database_error_suggests_creating_it(run_cli, create_postgresql_database):
    result = run_cli("ingest", "--db", f"{create_postgresql_database()}_absent", "--pool-size", 5)
    assert result.code == 1
    assert "create" in result.err.partition("does not exist")[2]


def test_missing_psycopg_error_states_install_command(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    result = run_cli("status", "--db", "postgresql:///pool")
    assert result.code == 1
    assert "-m pip install 'psycopg[binary]'`" in result.err


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "--config", FIXTURES / "demo/draft.conf"),
        (
            "quotas",
            "--config",
            FIXTURES / "demo/groups.conf",
            "--pool-size=400",
            "--demand=biology=280",
            "--explain=biology",
        ),
    ],
    ids=["check", "explain"],
)
def test_sentences_are_wrapped_only_on_terminal(run_cli, monkeypatch, tmp_path, arguments):
    monkeypatch.setenv("COLUMNS", "100")
    pipe_output = run_cli(*arguments).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal_output = run_cli(*arguments).out
    run_cli(*arguments, "--output", "saved.txt")
    file_output = (tmp_path / "saved.txt").read_text()

    assert terminal_output.split() == pipe_output.split()
    assert compute_max_heading_width(terminal_output) <= 100
    assert compute_max_heading_width(pipe_output) > 100
    assert compute_max_heading_width(file_output) == compute_max_heading_width(pipe_output)
