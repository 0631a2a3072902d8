"""Selection of the function that renders a report in an output format."""

from collections.abc import Iterator

from userprio.core.errors import CallError
from userprio.core.report import Report, TextLayout
from userprio.output.csv_json import iter_csv_report, iter_json_report
lazy from userprio.output.tables import render_markdown, render_terminal_table

_MACHINE_FORMATTERS = frozendict(csv=iter_csv_report, json=iter_json_report)
"""These yield the text in chunks, so that a large report can be written without holding all of it."""
_DISPLAY_FORMATS = ("table", "markdown")


def iter_report_text(report: Report, output_format: str, layout: TextLayout) -> Iterator[str]:
    """Return the chunks of `report` in `output_format`. `report.formatters` take precedence over the defaults."""
    if output_format in report.formatters:
        return iter([report.formatters[output_format](report, layout)])
    if output_format in _MACHINE_FORMATTERS:
        return _MACHINE_FORMATTERS[output_format](report)
    if output_format == "table":
        return iter([render_terminal_table(report, layout)])
    if output_format == "markdown":
        return iter([render_markdown(report)])
    supported_formats = ", ".join(dict.fromkeys([*_DISPLAY_FORMATS, *_MACHINE_FORMATTERS, *report.formatters]))
    raise CallError(f"unsupported format {output_format!r} for this report; expected one of {supported_formats}")


def render_report(report: Report, output_format: str, width: int | None = None) -> str:
    """Return `report` in `output_format`. A table is made to fit `width` columns, if that is given."""
    return "".join(iter_report_text(report, output_format, TextLayout(width)))
