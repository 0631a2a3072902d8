"""The notes of `report` about partly known demand, missing jobs and dropped columns."""

from tests.support.ad_builders import DAY, HOUR, T0, make_submitter_ad
from tests.support.histories import AB_CONFIG, make_daily_jobs, make_day_range
from userprio import api


def make_demand_sample(timestamp, **running_slots_by_group):
    """Return a submitter ad for each group, with running slots and no idle jobs at `timestamp`."""
    return "".join(
        make_submitter_ad(f"{group}.u@x", timestamp, 0, running_slots, schedd="ap1")
        for group, running_slots in running_slots_by_group.items()
    )


def test_partly_known_demand_has_a_note_with_the_known_fraction(ingest_ads):
    ingest_ads(make_daily_jobs(0, 3), config=AB_CONFIG, pool_size=2, at=T0)
    assert not any("Starved" in note for note in api.report(**make_day_range(1, 2)).notes)
    for hour in range(6):
        ingest_ads(make_demand_sample(T0 + DAY + hour * HOUR, a=1))
    assert "Starved is of the 25% of this time in which demand is known." in api.report(**make_day_range(1, 2)).notes


def test_group_with_slots_in_use_and_no_stored_jobs_has_a_note(ingest_ads):
    def list_groups_in_notes(day):
        return [note.split()[3] for note in api.report(**make_day_range(day, day + 1)).notes if "hold slots" in note]

    ingest_ads(make_daily_jobs(0, 4), config=AB_CONFIG, pool_size=2, at=T0)
    ingest_ads(make_demand_sample(T0 + 2 * DAY - HOUR, a=1, b=1))
    assert list_groups_in_notes(1) == ["b"]
    assert list_groups_in_notes(2) == []


def test_narrow_table_drops_empty_columns_first_and_names_dropped_nonempty_columns(ingest_ads, run_cli, monkeypatch):
    ingest_ads(make_daily_jobs(0, 3), config=AB_CONFIG, pool_size=2, at=T0)
    monkeypatch.setenv("COLUMNS", "55")
    heading, table = run_cli("report", "--since", T0 + DAY).out.split("\n\n")
    assert table.split("\n")[0].split() == ["Group", "Entitled", "Used", "Of", "quota", "Unused"]
    assert heading.endswith("also shows: Covered h.")
