"""The data of the web page of `replay`, and its layout in Chromium."""

import pytest

from tests.support import browser as browser_fixtures
from tests.support.ad_builders import HOUR, T0, make_job_ad
from tests.support.replay_recordings import EQUAL_QUOTA_CONFIG, ingest_recording, make_queued_job_ad, make_slot_ads
from userprio import api

browser, open_page = browser_fixtures.browser, browser_fixtures.open_page


@pytest.mark.parametrize("width", [1200, 375])
def test_replay_page_shows_wait_changes_and_usage_charts(open_page, width):
    ingest_recording("single-baseline")
    page = open_page(width, "replay", "--set", "GROUP_QUOTA_DYNAMIC_chem=0.6")
    assert "chem" in page.locator("section", has_text="Wait less").inner_text()
    assert "physics.atlas" in page.locator("section", has_text="Wait longer").inner_text()
    assert page.locator("#groups tr", has_text="bio").locator("td").nth(2).inner_text() == "36 s"
    assert page.locator("#total svg:visible").bounding_box()["width"] > 0.8 * min(width, 992)
    assert page.locator(".panels svg").count() == 4


def test_replay_page_with_many_groups_and_markup_names_is_escaped_and_fits(open_page, ingest_ads):
    group_names = ["<img/src=x/onerror=alert(1)>", *(f"a_rather_long_name_for_group_{index}" for index in range(29))]
    job_ads = [
        make_job_ad(index, f"{group_name}.u", T0 + index, HOUR, 9 if index == 1 else 1, QDate=T0)
        for index, group_name in enumerate(group_names, 1)
    ]
    ingest_ads(*job_ads, config=f"GROUP_NAMES = {' '.join(group_names)}\nGROUP_ACCEPT_SURPLUS = true\n", pool_size=50)
    page = open_page(375, "replay")
    assert page.locator("#groups tbody tr").count() == 30
    assert page.locator(".panels svg").count() == 24
    assert page.locator("#groups tbody td").first.bounding_box()["width"] > 300
    assert page.locator("img").count() == 0
    assert group_names[0] in page.locator(".panels").inner_text()


def test_replay_series_with_proposal_give_slots_in_use(ingest_ads):
    ingest_ads(make_slot_ads(4), config=EQUAL_QUOTA_CONFIG)
    ingest_ads(
        *(make_queued_job_ad(job_id, "a.u", 0, wait_seconds) for job_id, wait_seconds in enumerate([1, 1, 101, 101], 1))
    )
    page = api.replay_page(set={"GROUP_QUOTA_a": 4})
    early_slots, late_slots = (
        [series[interval_index] for series in page.series_by_group["a"]] for interval_index in (3, 15)
    )
    assert page.boundaries[15].timestamp() == T0 + 150
    assert early_slots == [2, 2, 4]
    assert late_slots == [2, 2, 0]
