"""The layout of the web page of `report` in Chromium."""

import pytest

from tests.support import browser as browser_fixtures
from tests.support.ad_builders import DAY, FIXTURES, HOUR, T0, make_job_ad
from userprio import api

PRINTABLE_AREA = {"width": 688, "height": 950}
"""The area inside the margins of both A4 and Letter paper, in pixels."""


browser, open_page = browser_fixtures.browser, browser_fixtures.open_page

COUNT_OVERLAPPING_LABELS_SCRIPT = """[...document.querySelectorAll("svg")].flatMap(svg => {
    const boxes = [...svg.querySelectorAll("[class^=xtick] text")].map(text => text.getBoundingClientRect());
    return boxes.slice(1).filter((box, index) => box.left < boxes[index].right);
}).length"""


@pytest.mark.parametrize("width", [1200, 375])
def test_demo_page_at_each_width_shows_tables_and_charts(open_page, width):
    api.ingest(FIXTURES / "demo", config=FIXTURES / "demo/groups.conf", pool_size=400)
    page = open_page(width, "report", "--period", "2026q1")
    entitled_cell = page.locator("#quotas tr", has_text="chemistry").locator("td").nth(1)
    assert entitled_cell.inner_text() == f"{400 * 90 * 24 // 4:,}"
    assert "computing" in page.locator("section", has_text="Over quota").inner_text()
    assert "biology" in page.locator("section", has_text="Under quota").inner_text()
    assert page.locator(".stack svg:visible .layer").first.bounding_box()["width"] > 0.7 * min(width, 992)
    assert page.locator(".panels svg").count() == 4
    assert page.locator("#users tbody tr").count() == 11
    assert page.evaluate(COUNT_OVERLAPPING_LABELS_SCRIPT) == 0


def test_page_with_500_groups_markup_names_and_gap_fits_phone_and_paper(open_page, write_file):
    markup_name = "<img/src=x/onerror=alert(1)>"
    group_names = [markup_name, *(f"a_rather_long_name_{index}" for index in range(20))]
    group_names += [f"{group_names[1 + index % 20]}.team_{index}" for index in range(479)]
    config_text = f"GROUP_NAMES = {' '.join(group_names)}\n" + "".join(
        f"GROUP_QUOTA_{group_name} = 2\n" for group_name in group_names[1:]
    )
    job_ads = [
        make_job_ad(index, f"{group_name}.u", T0 + index * HOUR, DAY, cores=99 if group_name == markup_name else 1)
        for index, group_name in enumerate(group_names)
    ]
    api.ingest(write_file("history", *job_ads[:200]), config=write_file("c", config_text), pool_size=150)
    api.ingest(write_file("history", *job_ads[300:]))
    page = open_page(375, "report")
    assert page.locator("#groups tbody tr").count() == 22
    assert page.locator("img").count() == 0
    assert markup_name in page.locator(".legend").inner_text()
    assert "gap in the history" in page.locator("#notes .gap").inner_text()

    subgroup_cell = page.get_by_text("a_rather_long_name_7.team_7", exact=True).first
    assert not subgroup_cell.is_visible()
    page.locator("#groups").get_by_role("link", name="a_rather_long_name_7").click()
    assert subgroup_cell.is_visible()

    page.emulate_media(media="print")
    page.set_viewport_size(PRINTABLE_AREA)
    cards = page.locator(".cards")
    assert cards.evaluate("cards => cards.offsetTop + cards.offsetHeight") < PRINTABLE_AREA["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= PRINTABLE_AREA["width"]
