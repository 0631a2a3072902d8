"""Fixtures that open a command's web page in Chromium, and check the invariants of every page."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """A Chromium instance. The test is skipped if Playwright or Chromium is not installed."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium_path:
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium_path, args=["--disable-background-networking"])


@pytest.fixture
def open_page(browser, run_cli, tmp_path):
    """A function that opens a command's page, and asserts that it has no requests, scripts or horizontal overflow."""

    def open_command_page(width_pixels, command, *arguments):
        run_cli(command, "--output", "page.html", *arguments)
        page, events = browser.new_page(viewport={"width": width_pixels, "height": 800}), []
        for event_name in ("request", "console", "pageerror", "dialog"):
            page.on(event_name, lambda event: events.append(getattr(event, "url", event)))
        page.goto((tmp_path / "page.html").as_uri())
        assert events == [page.url]
        assert page.locator("script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width_pixels
        return page

    return open_command_page
