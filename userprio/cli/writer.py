"""Writes results to standard output or to files, and diagnostics and progress to standard error."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NoReturn
lazy import hashlib
lazy import logging
lazy import re
lazy import shutil
lazy import threading

lazy from tqdm import tqdm

from userprio.core.errors import Error
lazy from userprio.core.report import HtmlPage, Report, Stream, TextLayout, select_heading_notes
lazy from userprio.core.sqlite_header import SQLITE_MAGIC_BYTES
lazy from userprio.core.text import escape_terminal
lazy from userprio.output.formats import iter_report_text
lazy from userprio.output.prometheus import clamp_counter_decreases
lazy from userprio.output.tables import iter_stream_text

_READING_DESCRIPTION = "reading"
_BYTE_UNIT = "B"


_ACL_XATTR_NAME = "system.posix_acl_access"
_DEFAULT_WIDTH = 80
_METRICS_FILE_PREFIX = "# HELP"
_WARNING_EXIT_CODE = 3
_UNSAFE_FILE_NAME_PATTERN = r"^[.-]|[^\w.-]"
_MAX_FILE_STEM_BYTES = 200
"""File systems allow 255 bytes in a file name. The remainder is for a hash and the extension."""

type OutputContent = str | bytes | Iterator[str]


class ProgressBar:
    """One line on standard error that counts either items or bytes, whichever was reported last."""

    def __init__(self, bar: tqdm[NoReturn], item_unit: str) -> None:
        self._bar, self._item_unit = bar, item_unit

    def on_progress(self, description: str, completed_count: int, total_count: int) -> None:
        """Show that `completed_count` of `total_count` items are done. This is a `ProgressCallback`."""
        if not completed_count or self._bar.desc != description:
            self._bar.desc, self._bar.unit = description, self._item_unit
            self._bar.reset(total_count)
        self._bar.update(completed_count - self._bar.n)

    def on_read(self, byte_count: int) -> None:
        """Add `byte_count` to the count of bytes read."""
        if self._bar.unit != _BYTE_UNIT:
            self._bar.desc, self._bar.unit, self._bar.total = _READING_DESCRIPTION, _BYTE_UNIT, None
            self._bar.reset()
        self._bar.update(byte_count)


@contextlib.contextmanager
def open_progress_bar(item_name: str) -> Iterator[ProgressBar | None]:
    """Yield a bar that counts `item_name`, such as "jobs", or None if standard error is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    item_unit = f" {item_name}"
    tqdm.monitor_interval = 0  # The monitor thread would prevent ingest from forking its workers.
    # The default lock is a named semaphore. `os._exit` would leak it, and multiprocessing would print a warning.
    tqdm.set_lock(threading.RLock())
    with tqdm(desc=_READING_DESCRIPTION, unit=item_unit, unit_scale=True, leave=False) as bar:
        yield ProgressBar(bar, item_unit)


class OutputTarget:
    """The values of `--format` and `--output`."""

    def __init__(self, requested_format: str | None = None, path: str | None = None) -> None:
        self.requested_format = requested_format
        """None if neither `--format` nor the extension of `path` names a format."""
        self.path = path

    @property
    def output_format(self) -> str:
        """The format to write."""
        return self.requested_format or "table"

    @property
    def is_stdout(self) -> bool:
        """Whether the result goes to standard output."""
        return self.path in (None, "-")

    def get_layout(self) -> TextLayout:
        """Return the layout: as wide as the terminal or $COLUMNS on standard output, and `_DEFAULT_WIDTH` in a file."""
        if not self.is_stdout:
            return TextLayout(_DEFAULT_WIDTH)
        return TextLayout(shutil.get_terminal_size().columns, sys.stdout is not None and sys.stdout.isatty())


def print_notice(line: str) -> None:
    """Print `line` to standard error, with control characters escaped."""
    _write_stderr_line(escape_terminal(line))


def print_error(message: str, prefix: str = Error.message_prefix) -> None:
    """Print each line of `message` to standard error after `prefix`. Control characters except tabs are escaped."""
    for line in message.split("\n"):
        segments = f"{prefix}{line}".split("\t")  # Some of HTCondor's messages are indented with tabs.
        _write_stderr_line("\t".join(map(escape_terminal, segments)))


def _write_stderr_line(line: str) -> None:
    with contextlib.suppress(OSError):  # The failure cannot be reported, and must not change the result or exit code.
        print(line, file=sys.stderr, flush=True)


def print_warning_lines(warnings: Iterable[str]) -> None:
    """Print each of `warnings` to standard error."""
    for warning in warnings:
        print_notice(f"userprio: warning: {warning}")


def write_output(content: OutputContent, path: str | None = None) -> None:
    """Write `content` to `path`, or to standard output for None or "-". A regular file is replaced atomically."""
    chunks = _encode_output(content)
    try:
        if path is None or path == "-":
            if not sys.stdout:
                raise Error("cannot write to standard output: it is closed")
            try:
                sys.stdout.buffer.writelines(chunks)
            finally:
                sys.stdout.buffer.flush()
        elif os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe cannot be replaced.
            with open(path, "wb") as stream:
                stream.writelines(chunks)
        else:
            _replace_file_atomically(os.path.realpath(path), chunks)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write to {path or 'standard output'}: {error.strerror}") from error


def _encode_output(content: OutputContent) -> Iterable[bytes]:
    """Return `content` as UTF-8 chunks. Surrogates become backslash escapes."""
    if isinstance(content, bytes):
        return [content]
    texts = [content] if isinstance(content, str) else content
    return (text.encode("utf-8", "backslashreplace") for text in texts)


def _replace_file_atomically(path: str, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to a temporary file and rename it to `path`, with its permissions. Never replace a database."""
    existing_status = None
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as existing_file:
        existing_status = os.fstat(existing_file.fileno())
        if existing_file.read(len(SQLITE_MAGIC_BYTES)) == SQLITE_MAGIC_BYTES:
            raise Error(f"--output: {path} is a database; specify another file")
    temporary_path = os.path.join(os.path.dirname(path), f".userprio-{os.urandom(6).hex()}.tmp")
    try:
        initial_mode = 0o600 if existing_status else 0o666
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, initial_mode), "wb") as file:
            if existing_status:
                _copy_permissions(path, existing_status, file.fileno())
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary_path)


def _copy_permissions(source_path: str, source_status: os.stat_result, target_descriptor: int) -> None:
    """Give the open file `target_descriptor` the group, ACL, mode and owner of `source_path`, where permitted."""
    # The group is set separately, because its members may set it, whereas only root may set the owner.
    with contextlib.suppress(OSError):
        os.fchown(target_descriptor, -1, source_status.st_gid)
    with contextlib.suppress(OSError):  # The file may have inherited an ACL from its directory.
        os.removexattr(target_descriptor, _ACL_XATTR_NAME)
    with contextlib.suppress(OSError):
        os.setxattr(target_descriptor, _ACL_XATTR_NAME, os.getxattr(source_path, _ACL_XATTR_NAME))
    os.fchmod(target_descriptor, source_status.st_mode)
    with contextlib.suppress(OSError):
        os.fchown(target_descriptor, source_status.st_uid, -1)


def write_report(report: Report, output: OutputTarget) -> int:
    """Write `report` to `output`, print its warnings, and return the exit code."""
    chunks = iter_report_text(report, output.output_format, output.get_layout())
    if output.output_format == "prometheus":
        chunks = iter([clamp_counter_decreases("".join(chunks), _read_previous_metrics(output))])
    write_output(chunks, output.path)
    return _print_diagnostics(report, output.output_format)


def _read_previous_metrics(output: OutputTarget) -> str:
    """Return the Prometheus text that is about to be replaced at `output`, or an empty string if there is none."""
    if output.path and not output.is_stdout and os.path.isfile(output.path):
        with contextlib.suppress(OSError), open(output.path, encoding="utf-8", errors="replace") as file:
            if file.read(len(_METRICS_FILE_PREFIX)) == _METRICS_FILE_PREFIX:
                return file.read()
    return ""


def write_stream(stream: Stream, output: OutputTarget) -> int:
    """Write the rows of `stream` to `output` as they are read, print its warnings, and return the exit code."""
    write_output(iter_stream_text(stream, output.output_format, output.get_layout().width), output.path)
    return _print_diagnostics(stream.conclusion(), output.output_format)


def _print_diagnostics(report: Report, output_format: str) -> int:
    """Print the warnings of `report`, and the heading notes if `output_format` has none. Return the exit code."""
    if output_format == "csv":
        for note in filter(None, select_heading_notes(report.notes)):
            print_notice(f"userprio: {note}")
    print_warning_lines(report.warnings)
    return get_exit_code(report.warnings)


def get_exit_code(warnings: Sequence[str]) -> int:
    """Return the exit code of a command that completed with `warnings`."""
    return _WARNING_EXIT_CODE if warnings else 0


def write_page(page: HtmlPage, output: OutputTarget) -> int:
    """Write `page` to `output` as HTML, print the warnings of its report, and return the exit code."""
    write_output(_render_html(page), output.path)
    return _print_diagnostics(page.report, "html")


def write_group_pages(page_by_group: Mapping[str, HtmlPage], output_directory: str) -> int:
    """Write each group's page to a file in `output_directory`, print the warnings, and return the exit code."""
    try:
        os.makedirs(output_directory, exist_ok=True)
    except OSError as error:
        message = f"--output: cannot create the directory {output_directory}: {error.strerror}; specify another path"
        raise Error(message) from error
    for group_name, page in page_by_group.items():
        write_output(_render_html(page), os.path.join(output_directory, build_page_file_name(group_name)))
    first_page = next(iter(page_by_group.values()))  # All the reports have the same warnings.
    return _print_diagnostics(first_page.report, "html")


def _render_html(page: HtmlPage) -> str:
    # When it is first imported, matplotlib logs that it builds its font cache, and cron would mail that.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    return page.render_html()


def build_page_file_name(group_name: str) -> str:
    """Return a unique file name for the page of `group_name`, which cannot be read as a path or an option.

    Unsafe characters are percent-encoded. A name that is too long is truncated, and its hash is appended.
    """
    stem = re.sub(_UNSAFE_FILE_NAME_PATTERN, _encode_percent_escapes, group_name)
    if len(stem.encode()) > _MAX_FILE_STEM_BYTES:
        prefix = stem.encode()[:_MAX_FILE_STEM_BYTES].decode(errors="ignore")
        stem = f"{prefix}+{hashlib.sha256(stem.encode()).hexdigest()[:16]}"
    return f"{stem}.html"


def _encode_percent_escapes(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace"))
