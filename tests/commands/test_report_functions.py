"""Properties that all report functions share: keyword validation, and the facts and formats of an empty report."""

import pytest

from tests.support.ad_builders import ABC_CONFIG, HOUR, T0, make_job_ad
from userprio import api

COMMON_FORMATS = ("table", "markdown", "csv", "json")
FORMATS_BY_FUNCTION = frozendict(
    usage=(*COMMON_FORMATS, "prometheus"),
    report=(*COMMON_FORMATS, "prometheus"),
    jobs=COMMON_FORMATS,
    replay=COMMON_FORMATS,
)


@pytest.fixture(autouse=True)
def _stored_job(ingest_ads):
    ingest_ads(make_job_ad(1, QDate=T0 - HOUR), config=ABC_CONFIG, pool_size=100)


@pytest.mark.parametrize("function_name", FORMATS_BY_FUNCTION)
def test_empty_report_has_facts_of_full_report(function_name):
    build_report = getattr(api, function_name)
    empty_report, full_report = build_report(period=2020), build_report()
    assert not empty_report.rows
    assert full_report.rows
    assert empty_report.facts.keys() == full_report.facts.keys()
    assert empty_report.facts.get("total", {}).keys() == full_report.facts.get("total", {}).keys()


@pytest.mark.parametrize(
    ("function_name", "output_format"),
    [(name, output_format) for name, formats in FORMATS_BY_FUNCTION.items() for output_format in formats],
)
def test_empty_report_renders_in_every_format_of_its_command(function_name, output_format):
    assert isinstance(api.render(getattr(api, function_name)(period=2020), output_format), str)


def test_empty_report_with_open_start_has_unknown_start():
    assert api.usage(until=2020).facts["start"] is None


def test_render_in_format_of_another_command_raises_call_error():
    with pytest.raises(api.CallError, match="prometheus"):
        api.render(api.jobs(), "prometheus")


@pytest.mark.parametrize(
    "function_name", [*FORMATS_BY_FUNCTION, "budget", "page", "statements", "usage_page", "replay_page"]
)
@pytest.mark.parametrize("keyword", ["sinse", "brief", "watch"])
def test_unknown_keyword_raises_type_error(function_name, keyword):
    with pytest.raises(TypeError, match=keyword):
        getattr(api, function_name)(**{keyword: 1})
