"""The result of a command as a value, which the output formats render."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

lazy import pandas

lazy from userprio.core.metric import convert_column_to_list

INDENT_KEY = "indent"
"""The key of a display row's indentation level."""

type Row = dict[str, Any]


class Column(NamedTuple):
    """The key of a report column, and how display formats show it."""

    key: str
    heading: str | None = None
    """None for a column that only machine-readable formats include."""
    format_spec: str = ""
    """The format specification of its numbers, such as `,.2f`."""
    drop_group: str = ""
    """Columns with the same value are omitted together if a table is too wide. Empty for one that is never omitted."""
    drop_priority: int = 0
    """The column with the highest priority is omitted first; in a tie, the last one."""
    root_label: str = ""
    """In a column of group names, the display name of `ROOT_GROUP`."""

    @property
    def is_integer(self) -> bool:
        """Whether the column holds integers."""
        return self.format_spec.endswith("d")


class ColumnarRows(Sequence[Row]):
    """Rows that are stored by column and built on access. A numeric column is an array, with NaN for unknown."""

    def __init__(self, columns: Sequence[Column], values_by_key: Mapping[str, Any]) -> None:
        self.columns = columns
        self.values_by_key = {column.key: values_by_key[column.key] for column in columns}

    def __len__(self) -> int:
        return len(next(iter(self.values_by_key.values())))

    def get_column_values(self, column: Column) -> list[Any]:
        """Return the values of `column` as Python objects, with None for unknown."""
        values = self.values_by_key[column.key]
        if isinstance(values, list):
            return values
        return convert_column_to_list(values, column.is_integer)

    def iter_batches(self, max_batch_size: int) -> Iterator[ColumnarRows]:
        """Yield the rows in batches of nearly equal length, with at most `max_batch_size` rows each."""
        batch_count = math.ceil(len(self) / max_batch_size)
        for batch_index in range(batch_count):
            row_slice = slice(batch_index * len(self) // batch_count, (batch_index + 1) * len(self) // batch_count)
            yield ColumnarRows(self.columns, {key: values[row_slice] for key, values in self.values_by_key.items()})

    def __iter__(self) -> Iterator[Row]:
        keys = [column.key for column in self.columns]
        return (
            dict(zip(keys, row, strict=True)) for row in zip(*map(self.get_column_values, self.columns), strict=True)
        )

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def extract_column(rows: Sequence[Row], column: Column) -> list[Any]:
    """Return the values of `column` in `rows`, with None where a row lacks it."""
    if not isinstance(rows, ColumnarRows):
        return [row.get(column.key) for row in rows]
    if column.key not in rows.values_by_key:
        return [None] * len(rows)
    return rows.get_column_values(column)


class TextLayout(NamedTuple):
    """The space that is available to a display format."""

    width: int | None = None
    """In characters; None is no limit."""
    is_terminal: bool = False

    @property
    def wrap_width(self) -> int | None:
        """The width for sentences that are wrapped only on a terminal, so that a script gets each on one line."""
        return self.width if self.is_terminal else None


type Formatter = Callable[[Report, TextLayout], str]
"""Renders a report in one output format."""


class DetailNote(str):
    """A note that cannot change the reader's conclusion. JSON and `Report.notes` have it, but headings do not."""

    __slots__ = ()


def select_heading_notes(notes: Iterable[str]) -> list[str]:
    """Return the `notes` that tables, Markdown and the standard error of CSV show."""
    return [note for note in notes if not isinstance(note, DetailNote)]


class Report(NamedTuple):
    """The result of a command. `rows` can be passed to `pandas.DataFrame`; unknown values are None."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    facts: Mapping[str, Any] = frozendict()
    """Values that apply to the entire report, such as its period. JSON output has them beside the rows."""
    notes: Sequence[str] = ()
    """Sentences about the result. All but a `DetailNote` are printed below the title."""
    warnings: Sequence[str] = ()
    """Problems that need attention. The command line exits with 3 if there are any."""
    total: Row | None = None
    is_tree: bool = False
    """Whether the rows list groups depth first, to be indented."""
    display_report: Report | None = None
    """The report that display formats render instead, if that is not just the columns that have headings."""
    formatters: Mapping[str, Formatter] = frozendict()
    """By output format, the formatters that add to the default ones or replace them.

    Use a module-level constant, so that reports with equal contents compare equal.
    """

    def to_pandas(self) -> Any:
        """Return the rows as a `pandas.DataFrame`, which has its columns even if there are no rows."""
        return pandas.DataFrame(list(self.rows), columns=[column.key for column in self.columns])


class Stream(NamedTuple):
    """A report whose rows may not fit in memory. They can be iterated once, in batches."""

    title: str
    columns: Sequence[Column]
    display_columns: Sequence[Column]
    """The columns of the display formats."""
    parts: Iterable[Sequence[Row]]
    """The batches of rows."""
    conclusion: Callable[[], Report]
    """Returns the report without its rows. Call it after `parts` is exhausted."""
    detail_lines: Sequence[str] = ()
    """Lines that the display formats print instead of a table."""

    def to_report(self) -> Report:
        """Consume `parts`, and return a `Report` with all the rows."""
        keys = [column.key for column in self.columns]
        rows = [{key: row[key] for key in keys} for batch in self.parts for row in batch]
        return self.conclusion()._replace(columns=self.columns, rows=rows)


class HtmlPage(Protocol):
    """The contents of a web page."""

    @property
    def report(self) -> Report:
        """The report that the page's command gives in its other formats."""

    def render_html(self) -> str:
        """Return the page as one self-contained HTML document."""
