"""A [[move]] applies, or is reported: names of users and groups, overlaps, and the heading."""

from datetime import date, timedelta

import pytest

from tests.commands.usage.test_moves import compute_slot_hours, format_move
from tests.support.ad_builders import DAY, T0, make_job_ad
from userprio import api
from userprio.store.database import open_writer
from userprio.store.site import save_site_text

CONFIG = "GROUP_NAMES = a, a.x, b, c, new, new.x\n"


@pytest.fixture(autouse=True)
def stored_jobs(ingest_ads):
    """On 1 and 2 March, ann uses 1 slot in a and 2 in a.x, and bob uses 4 in b."""
    submitters_and_cores = [("a.ann", 1), ("a.x.ann", 2), ("b.bob", 4)]
    job_ads = [make_job_ad(cores, name, seconds=2 * DAY, cores=cores) for name, cores in submitters_and_cores]
    ingest_ads(*job_ads, config=CONFIG, pool_size=10)


@pytest.mark.parametrize(
    ("user", "expected_hours"), [("ann", 144), ("ann@x", 144), ("a.ann", 48), ("a.ann@x", 48), ("a.x.ann@x", 96)]
)
def test_user_or_submitter_selects_same_usage_in_move_and_option(store_site_file, user, expected_hours):
    assert api.usage(user=user).facts["total"]["slot_hours"] == expected_hours
    assert api.jobs(user=user).facts["total"]["slot_hours"] == expected_hours
    assert store_site_file(format_move("a", "c", user=user)).warnings == []
    assert compute_slot_hours()["c"] == expected_hours


@pytest.mark.parametrize(
    ("source_group", "expected_hours"),
    [
        ("a", {"c": 144, "b": 192}),
        ("new", {"c": 144, "b": 192}),
        ("NEW.x", {"c": 96, "new": 48, "b": 192}),
    ],
)
def test_correction_from_old_or_new_name_moves_usage(store_site_file, source_group, expected_hours):
    assert store_site_file(format_move("a", "new"), format_move(source_group, "c", user="ann")).warnings == []
    assert compute_slot_hours() == expected_hours
    assert compute_slot_hours("user") == {"ann@x": 144, "bob@x": 192}


def test_correction_from_intermediate_name_moves_usage(store_site_file):
    store_site_file(format_move("a", "new"), format_move("new", "b"), format_move("new", "c", since="2026-03-02"))
    assert compute_slot_hours(depth=1) == {"b": 192 + 72, "c": 72}


@pytest.mark.parametrize(
    ("entry", "expected_warning"),
    [
        (format_move("a", "c", user="anne"), "unknown user anne; did you mean ann"),
        (format_move("a", "c", user="Ann"), "unknown user Ann; did you mean ann?"),
        (format_move("a", "c", user="a.ann@y"), "unknown user a.ann@y; did you mean a.ann@x"),
        (format_move("a", "c", user="bob"), "user bob has no usage in group a"),
        ('[[schedd]]\nname = "zz9"\nuntil = 2026-06-01\n', "unknown schedd zz9"),
    ],
)
def test_entry_with_unknown_name_warns_in_ingest_and_reports(store_site_file, entry, expected_warning):
    summary = store_site_file(entry, '[[award]]\ngroup = "a"\nslot_hours = 1e6\n')
    for result in (summary, api.usage(), api.jobs(), api.report(), api.budget(at=T0 + DAY), api.page()):
        assert any(f":2: {expected_warning}" in warning for warning in result.warnings)


def test_correction_with_dates_before_all_usage_warns_at_ingest(store_site_file):
    [warning] = store_site_file(format_move("a", "c", user="ann", since="2025-03-01", until="2025-03-02")).warnings
    assert "site.toml:2: this entry changes no stored usage" in warning


def test_entries_for_future_dates_do_not_warn(store_site_file):
    future_schedd = '[[schedd]]\nname = "zz9"\nsince = 2100-01-01\n'
    assert store_site_file(format_move("a", "c", user="ann", since="2100-01-01"), future_schedd).warnings == []


def format_correction_pair(first_keys, second_keys):
    """Return two corrections that both include 2 March. Each of the keys is a pair of `from` and `user`."""
    (first_group, first_user), (second_group, second_user) = first_keys, second_keys
    first_move = format_move(first_group, "b", user=first_user, until="2026-03-03")
    return first_move + format_move(second_group, "c", user=second_user, since="2026-03-02")


@pytest.mark.parametrize(
    "site_text",
    [
        format_correction_pair(("a", "ann"), ("A", "ann")),
        format_correction_pair(("a", "ann@x"), ("a", "ann")),
        format_correction_pair(("a", "ann"), ("a", "a.ann@x")),
        format_correction_pair(("a", "a.x.ann"), ("a", "ann")),
        format_correction_pair(("a", "newcomer"), ("a", "a.newcomer@x")),
        format_correction_pair(("a", ""), ("a", "")),
        format_correction_pair(("a", "ann"), ("new", "ann")) + format_move("a", "new"),
    ],
)
def test_overlapping_corrections_are_refused(store_site_file, write_file, site_text):
    with pytest.raises(api.Error, match=r"site.toml:\d+: this move overlaps that of \S*site.toml:2 "):
        store_site_file(site_text)
    assert "c" not in compute_slot_hours()
    with pytest.raises(api.Error, match="overlaps"):
        api.usage(site=write_file("other.toml", site_text))


def test_overlap_for_submitter_of_same_run_is_refused(ingest_ads, write_file):
    site_path = write_file("site.toml", format_correction_pair(("a", "a.x.cy"), ("a", "cy")))
    with pytest.raises(api.Incomplete, match="overlaps"):
        ingest_ads(make_job_ad(9, "a.x.cy"), site=site_path)
    assert compute_slot_hours(user="cy") == {"a.x": 1}


def test_second_rename_of_one_group_is_refused(store_site_file):
    with pytest.raises(api.Error, match="already renames a;"):
        store_site_file(format_move("a", "b"), format_move("a", "c"))


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "expected_hours"),
    [
        (("a", "a.ann"), ("a", "a.x.ann"), 48),
        (("a", "ann"), ("a.x", "ann"), 48),
        (("a", ""), ("a", "ann"), 72),
        (("a", "ann@y"), ("a", "ann@x"), 72),
    ],
)
def test_corrections_with_different_subjects_are_accepted(store_site_file, first_keys, second_keys, expected_hours):
    store_site_file(format_correction_pair(first_keys, second_keys))
    assert compute_slot_hours()["c"] == expected_hours


def test_many_consecutive_corrections_are_accepted(store_site_file):
    days = [date(2026, 3, 1) + timedelta(index) for index in range(500)]
    store_site_file(
        *(format_move("a", "bc"[day.day % 2], user="ann", since=day, until=day + timedelta(1)) for day in days)
    )
    assert compute_slot_hours() == {"c": 72, "b": 192 + 72}


def test_stored_overlap_warns_and_applies_first_move():
    with open_writer(None, 1) as connection:
        save_site_text(connection, format_correction_pair(("a", "ann"), ("a", "ann")), T0)
        connection.commit()
    assert compute_slot_hours() == {"b": 192 + 144}
    [warning] = api.usage().warnings
    assert "overlaps" in warning


def list_move_notes(day):
    """Return the note on moves, or None, of each report on `day`. `budget` covers the time up to the end of `day`."""
    reports = [
        *(build_report(period=str(day)) for build_report in (api.usage, api.jobs, api.report, api.page)),
        api.budget(at=str(day + timedelta(1))),
    ]
    return {next((note for note in report.notes if "moves usage" in note), None) for report in reports}


def test_heading_lists_only_moves_that_moved_usage_in_period(ingest_ads, store_site_file):
    ingest_ads(make_job_ad(9, "c.cy", T0 + DAY))
    store_site_file(
        format_move("c", "b", user="cy"),
        format_move("new", "b"),
        format_move("a.x", "b", since="2026-01-01"),  # The next move takes precedence for all its usage.
        format_move("a", "c", user="ann", since="2026-01-01"),
        '[[award]]\ngroup = "<none>"\nslot_hours = 1e6\n',
    )
    ann_text = "of ann from a to c since 2026-01-01"
    assert list_move_notes(date(2026, 3, 1)) == {f"The site file moves usage {ann_text}."}
    assert list_move_notes(date(2026, 3, 2)) == {f"The site file moves usage of cy from c to b; {ann_text}."}


def test_correction_to_later_group_moves_no_other_user(ingest_ads, store_site_file):
    ingest_ads(make_job_ad(9, "later.cy"), config=CONFIG, at=T0)
    ingest_ads(config="GROUP_NAMES = a, b, later\n", at=T0 + 9 * DAY)
    store_site_file(format_move("b", "later", user="bob"))
    assert compute_slot_hours(depth=1) == {"<none>": 1, "a": 144, "later": 192}


def test_correction_from_target_of_other_correction_warns_about_chaining(store_site_file):
    corrections = format_move("a", "c", user="ann"), format_move("c", "b", user="a.ann", since="2026-03-02")
    [warning] = store_site_file(*corrections).warnings
    assert "user a.ann has no usage in group c before corrections, which do not chain" in warning


def test_open_ended_correction_to_old_name_of_its_source_warns(store_site_file):
    moves = format_move("a", "new"), format_move("new", "a", user="ann", since="2026-03-02")
    [warning] = store_site_file(*moves).warnings
    assert "site.toml:5: this entry changes no stored usage" in warning


@pytest.mark.parametrize(
    ("job_id", "expected_notes"), [("1", ["The site file moves usage of ann from a to c."]), ("4", [])]
)
def test_jobs_with_id_lists_only_moves_of_that_job(store_site_file, job_id, expected_notes):
    store_site_file(format_move("a", "c", user="ann"))
    assert [note for note in api.jobs(job_id).notes if "moves usage" in note] == expected_notes
