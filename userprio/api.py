"""The Python interface. Each function mirrors the command of the same name, and takes its options as keywords.

    from userprio import api

    api.ingest("/var/lib/condor/spool/history", db="pool.db", config="groups.conf")
    frame = pandas.DataFrame(api.usage(db="pool.db", period="last-month").rows)

The functions print nothing. On failure they raise `Error` with the command's error message.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

from userprio.commands.budget.command import build_budget_report as budget
from userprio.commands.check.command import check_configuration as check
from userprio.commands.ingest.command import Incomplete
from userprio.commands.ingest.command import run_ingest as ingest
from userprio.commands.ingest.session import Summary
from userprio.commands.jobs.command import stream_jobs
from userprio.commands.pages.command import build_page as page
from userprio.commands.pages.command import build_statements as statements
from userprio.commands.pages.command import build_usage_page as usage_page
from userprio.commands.pages.model import Page
from userprio.commands.priorities.command import State
from userprio.commands.priorities.command import load_accountant_state as table
from userprio.commands.priorities.edits import execute_edit as edit
from userprio.commands.quotas.command import build_allocation_report as quotas
from userprio.commands.replay.command import build_replay_report as replay
from userprio.commands.replay.page import ReplayPage
from userprio.commands.replay.page import build_replay_page as replay_page
from userprio.commands.report.command import build_quota_report as report
from userprio.commands.status.command import build_status_report as status
from userprio.commands.usage.command import build_usage_report
from userprio.core.classad_values import Expr
from userprio.core.errors import CallError, Error
from userprio.core.report import Report, Stream
from userprio.output.formats import render_report

__all__ = [
    "CallError",
    "Error",
    "Expr",
    "Incomplete",
    "Page",
    "ReplayPage",
    "Report",
    "State",
    "Stream",
    "Summary",
    "budget",
    "check",
    "edit",
    "ingest",
    "jobs",
    "page",
    "quotas",
    "render",
    "render_page",
    "replay",
    "replay_page",
    "report",
    "statements",
    "status",
    "stream_jobs",
    "table",
    "usage",
    "usage_page",
]


def _wrap_materializing_rows[**Params](build_report: Callable[Params, Report]) -> Callable[Params, Report]:
    """Return a wrapper of `build_report` that converts the report's rows to a list of dicts."""

    @functools.wraps(build_report)
    def build_materialized_report(*args: Params.args, **kwargs: Params.kwargs) -> Report:
        columnar_report = build_report(*args, **kwargs)
        return columnar_report._replace(rows=list(columnar_report.rows))

    return build_materialized_report


def _wrap_collecting_stream[**Params](
    open_stream: Callable[Params, AbstractContextManager[Stream]],
) -> Callable[Params, Report]:
    """Return a wrapper of `open_stream` that reads all rows of the stream into a report."""

    @functools.wraps(open_stream)
    def collect_report(*args: Params.args, **kwargs: Params.kwargs) -> Report:
        with open_stream(*args, **kwargs) as stream:
            return stream.to_report()

    return collect_report


usage = _wrap_materializing_rows(build_usage_report)
jobs = _wrap_collecting_stream(stream_jobs)


def render(report: Report, form: str, width: int | None = None) -> str:
    """Return `report` in the output format `form`. A table omits optional columns to fit `width` characters.

    `form` is "table", "markdown", "csv", "json" or, if the report's command supports it, "prometheus".
    """
    return render_report(report, form, width)


def render_page(contents: Page | ReplayPage) -> str:
    """Return `contents`, a page from `page`, `statements`, `usage_page` or `replay_page`, as an HTML document."""
    return contents.render_html()
