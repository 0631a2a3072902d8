"""Detecting a file's syntax and content type from its first bytes, and selecting the reader for it."""

import enum
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from userprio.condor.formats.chunks import (
    BANNER_TERMINATOR,
    BLANK_LINE_TERMINATOR,
    OVERSIZED_RECORD_MESSAGE,
    ChunkReader,
    OversizedRecord,
)
from userprio.condor.formats.input_files import (
    IGNORED_LINE_PATTERN,
    MAX_RECORD_BYTES,
    UnsupportedFileError,
    decode_text,
)
from userprio.core.errors import Error
lazy from userprio.condor.formats.export_tables import (
    convert_exported_ads,
    count_newlines,
    scan_json_chunk,
    scan_xml_chunk,
)
lazy from userprio.condor.formats.json_xml import (
    XML_AD_START_PATTERN,
    ExportedAd,
    convert_exported_value,
    read_json_ads,
    read_xml_ads,
)
lazy from userprio.condor.formats.long_format import scan_long_chunk
lazy from userprio.condor.formats.raw_table import RawAdTable

HEAD_BYTES = 2**16
UNSUPPORTED_FILE_MESSAGE = (
    "the file is not job history or the -l output of condor_history, condor_q, condor_status or condor_userprio"
)
_AD_BATCH_SIZE = 500
_MAX_LEADING_IGNORED_LINES = 50

_EMPTY_OUTPUT_PATTERN = re.compile(r"(\[\s*\]|(<[?!][^>]*>\s*)*<classads>\s*</classads>)?\s*")
_SITE_FILE_PATTERN = r"(?m)^[ \t]*(\[\[ *(rate|award|move|schedd) *\]\]|(currency|year_starts) *=)"
_FIRST_JSON_AD_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?\s*?(?:\[[ \t\r]*\n\s*?)??([ \t]*)\{")
"""Matches up to the opening brace of the first ad. Group 1 is the ad's indentation."""


class AdSyntax(enum.Enum):
    """The syntax of a file of ads. The long format has one `Name = value` line for each attribute."""

    LONG_WITH_BANNERS = enum.auto()
    LONG = enum.auto()
    JSON_ARRAY = enum.auto()
    JSON_LINES = enum.auto()
    XML = enum.auto()
    ACCOUNTANT_LOG = enum.auto()

    @property
    def is_export(self) -> bool:
        """Whether this is the output of `-json`, `-jsonl` or `-xml`."""
        return self in (AdSyntax.JSON_ARRAY, AdSyntax.JSON_LINES, AdSyntax.XML)

    def scan_chunk(
        self, chunk: bytes | memoryview, projection: tuple[str, ...], is_first_chunk: bool, is_last_chunk: bool = False
    ) -> tuple[RawAdTable, int]:
        """Return the ads in `chunk`, with a column for each lowercase name in `projection`, and its line count."""
        if not self.is_export:
            return scan_long_chunk(chunk, projection, self is AdSyntax.LONG_WITH_BANNERS, is_first_chunk)
        chunk, line_count = bytes(chunk), count_newlines(chunk)
        if self is AdSyntax.XML:
            return scan_xml_chunk(chunk, projection, is_last_chunk), line_count
        return scan_json_chunk(chunk, projection, self is AdSyntax.JSON_ARRAY, is_last_chunk), line_count


class ContentType(enum.Enum):
    """The type of an ad, or of the first ad in a file. Each value is the description that messages use."""

    EMPTY = "nothing"
    JOBS = "job records"
    SLOTS = "slot ads"
    SUBMITTERS = "submitter ads"
    SCHEDDS = "schedd ads"
    ACCOUNTANT = "the accountant's records"
    OTHER_DAEMONS = "ads of other daemons"


_CONTENT_TYPE_BY_AD_TYPE = frozendict(
    job=ContentType.JOBS,
    machine=ContentType.SLOTS,
    slot=ContentType.SLOTS,
    submitter=ContentType.SUBMITTERS,
    scheduler=ContentType.SCHEDDS,
    accounting=ContentType.ACCOUNTANT,
)
# A submitter can add any attribute but cannot remove ProcId, so ProcId is tested first.
_CONTENT_TYPE_BY_ATTRIBUTE_PATTERN = frozendict(
    {
        "procid": ContentType.JOBS,
        "isaccountinggroup|submittorid|numsubmittors": ContentType.ACCOUNTANT,
        r"(?:accountinggroup|accumulatedusage|priority)\d+": ContentType.ACCOUNTANT,
        "slotweight|partitionableslot": ContentType.SLOTS,
        "(?:weighted)?idlejobs": ContentType.SUBMITTERS,
        "globaljobid|clusterid": ContentType.JOBS,
    }
)
_SYNTAX_BY_FIRST_CHARACTER = frozendict({"<": AdSyntax.XML, "[": AdSyntax.JSON_ARRAY, "{": AdSyntax.JSON_LINES})


class AdSource(NamedTuple):
    """An open file of ads. `head` has already been read from `stream`, and starts on line `first_line_number`."""

    name: str
    stream: io.BufferedIOBase
    head: bytes
    first_line_number: int
    syntax: AdSyntax
    content_type: ContentType
    selected_ads: Iterator[Any] | None = None
    """The `ExportedAd`s to read in place of `stream`, if this source is a part of a mixed export."""

    def find_terminator(self) -> bytes | None:
        """Return the regex after which a chunk may end, or None for an export whose ads do not start new lines."""
        if self.syntax is AdSyntax.LONG_WITH_BANNERS:
            return BANNER_TERMINATOR
        if not self.syntax.is_export:
            return BLANK_LINE_TERMINATOR
        # Every top-level ad has the indentation of the first ad, and no nested ad has.
        if self.syntax is AdSyntax.XML:
            first_ad_match, start_pattern = XML_AD_START_PATTERN.search(self.head), b"<c>"
        else:
            first_ad_match, start_pattern = _FIRST_JSON_AD_PATTERN.match(self.head), rb"\{"
        if not first_ad_match:
            return None
        terminator = rb"\n(?=%s%s)" % (first_ad_match[1], start_pattern)
        has_second_ad = re.search(terminator, self.head[first_ad_match.end() :])
        return terminator if has_second_ad else None

    def iter_exported_ads(self) -> Iterator[ExportedAd]:
        """Yield the ads of a JSON or XML source."""
        if self.selected_ads is not None:
            return self.selected_ads
        if self.syntax is AdSyntax.XML:
            return read_xml_ads(self.stream, self.head, self.first_line_number)
        return read_json_ads(self.stream, self.head, self.first_line_number)

    def iter_raw_tables(self, projection: tuple[str, ...]) -> Iterator[RawAdTable]:
        """Yield all ads in batches, with the columns in `projection`. The file must no longer be growing."""
        if self.syntax.is_export:
            for ad_batch in itertools.batched(self.iter_exported_ads(), _AD_BATCH_SIZE, strict=False):
                yield convert_exported_ads(ad_batch, projection)
            return
        chunk_reader = ChunkReader(self.stream, self.head, BLANK_LINE_TERMINATOR)
        for chunk_index, chunk in enumerate(chunk_reader):
            if isinstance(chunk, OversizedRecord):
                raise Error(f"cannot read an ad: {OVERSIZED_RECORD_MESSAGE}", self.name)
            yield AdSyntax.LONG.scan_chunk(chunk, projection, is_first_chunk=chunk_index == 0)[0]
        yield AdSyntax.LONG.scan_chunk(chunk_reader.tail + b"\n\n", projection, is_first_chunk=True)[0]


class _DetectedFormat(NamedTuple):
    """The format that the head of a file indicates."""

    syntax: AdSyntax
    content_type: ContentType | None
    """None if the content is not supported."""
    is_conclusive: bool
    """Whether a longer head would give the same result."""
    skipped_line_count: int = 0
    """The number of lines, such as prompts, that precede an export and must not reach its reader."""


def detect_ad_source(stream: io.BufferedIOBase, source_name: str) -> AdSource:
    """Read the head of `stream` and return it as an `AdSource`. Raise `UnsupportedFileError` for other content."""
    head = stream.read(HEAD_BYTES)
    detected_format = _detect_format(head, source_name)
    # The first record may be very long, and a submitter could make an incomplete one resemble another content type.
    while not detected_format.is_conclusive and len(head) < MAX_RECORD_BYTES and len(head) % HEAD_BYTES == 0:
        new_bytes = stream.read(3 * len(head))
        if not new_bytes:
            break
        head += new_bytes
        detected_format = _detect_format(head, source_name)
    if detected_format.content_type is None:
        lowercase_text = decode_text(head[:HEAD_BYTES]).lower()
        raise UnsupportedFileError(_describe_unsupported_file(lowercase_text, source_name), source_name)
    return AdSource(
        source_name,
        stream,
        _skip_lines(head, detected_format.skipped_line_count),
        1 + detected_format.skipped_line_count,
        detected_format.syntax,
        detected_format.content_type,
    )


def _skip_lines(head: bytes, line_count: int) -> bytes:
    return head.split(b"\n", line_count)[-1]


def _detect_format(head: bytes, source_name: str) -> _DetectedFormat:
    """Return the format of a file that starts with `head`."""
    text = decode_text(head)
    if "\r" in text.rstrip() and "\n" not in text and "\0" not in text:
        raise UnsupportedFileError("unsupported line ending CR; save the file with LF or CRLF", source_name)
    lines = text.split("\n", _MAX_LEADING_IGNORED_LINES)
    ignored_line_count = next(
        (line_index for line_index, line in enumerate(lines) if not IGNORED_LINE_PATTERN.fullmatch(line)), len(lines)
    )
    body = "\n".join(lines[ignored_line_count:]).lstrip()
    if _EMPTY_OUTPUT_PATTERN.fullmatch(body):
        return _DetectedFormat(AdSyntax.LONG, ContentType.EMPTY, is_conclusive=False)
    if body.startswith("<") or re.match(r'(\[\s*)?\{\s*"', body):
        export_format = _detect_export_format(
            _skip_lines(head, ignored_line_count), _SYNTAX_BY_FIRST_CHARACTER[body[0]]
        )
        return export_format._replace(skipped_line_count=ignored_line_count)
    return _detect_line_format(body, source_name, is_head_extended=len(head) > HEAD_BYTES)


def _detect_line_format(body: str, source_name: str, is_head_extended: bool) -> _DetectedFormat:
    """Return whether `body` starts the accountant's log, a job history or other long-format ads."""
    lowercase_text = f"\n{body.lower()}"  # A regex that starts with a literal newline is many times faster than `^`.
    if re.search(r"\n10[1-4] (customer|accountant|resource)\.", lowercase_text):
        return _DetectedFormat(AdSyntax.ACCOUNTANT_LOG, ContentType.ACCOUNTANT, is_conclusive=True)
    if "***" in body and re.search(r"\n[ \t]*\*\*\*.*(clusterid|offset) ?=", lowercase_text):
        return _DetectedFormat(AdSyntax.LONG_WITH_BANNERS, ContentType.JOBS, is_conclusive=True)
    syntax = AdSyntax.LONG_WITH_BANNERS if "\n***" in lowercase_text else AdSyntax.LONG
    content_type = _detect_content_type(lowercase_text)
    is_unrecognized_history = content_type in (None, ContentType.OTHER_DAEMONS) and source_name.endswith("history")
    if is_unrecognized_history and re.fullmatch(r"\n(\w+ = .*\n)*\w*( |$| =.*)", lowercase_text):
        content_type = ContentType.JOBS  # The file holds only the start of its first record.
    has_complete_record = re.search(r"\n[ \t\r]*(\n|\*\*\*)", lowercase_text.rstrip())
    is_numbered_dump = is_head_extended and re.match(r"(\n[a-z]+\d+ = .*){1000}", lowercase_text)
    is_conclusive = has_complete_record or is_numbered_dump or not re.match(r"\n\w+ = ", lowercase_text)
    return _DetectedFormat(syntax, content_type, bool(is_conclusive))


def _detect_export_format(head: bytes, syntax: AdSyntax) -> _DetectedFormat:
    """Return an export's format, from the top-level attributes of the first complete ad in `head` if it has one."""
    ads = AdSource("", io.BytesIO(), head, 1, syntax, ContentType.EMPTY).iter_exported_ads()
    attributes = next((ad.attributes for ad in ads if not ad.error_message), None)
    if attributes is None:
        attribute_names = re.findall(r'(?:"|<a n=")(\w+)"(?:\s*:|>)', decode_text(head))
        text = "".join(f"\n{name} = " for name in attribute_names if name.lower() != "mytype")
    else:
        text = format_type_attributes(attributes)
    return _DetectedFormat(syntax, _detect_content_type(text.lower()), is_conclusive=attributes is not None)


def format_type_attributes(attributes: Mapping[str, Any]) -> str:
    """Return the long-format lines that show the type of an exported ad: its MyType, or else all its names."""
    for name, value in attributes.items():
        if name.lower() == "mytype":
            return f"\nmytype = {convert_exported_value(value)}"
    return "".join(f"\n{name} = " for name in attributes)


def classify_long_ad(text: str) -> ContentType | None:
    """Return the type of one ad among daemon ads, or None if `text`, which starts with a newline, does not show it."""
    lowercase_text = text.lower()
    content_type = _detect_content_type(lowercase_text)
    # A claimed slot has a GlobalJobId, and a truncated MyType looks like another daemon's.
    if content_type is ContentType.JOBS and "mytype" not in lowercase_text and "\nprocid" not in lowercase_text:
        return None
    if content_type is ContentType.OTHER_DAEMONS and re.search(r'mytype = "\w*\Z', lowercase_text):
        return None
    return content_type


def _detect_content_type(lowercase_text: str) -> ContentType | None:
    """Return the content type of the long-format ads in `lowercase_text`, which must start with a newline."""
    if ad_type_match := re.search(r'\n[ \t]*mytype[ \t]*=[ \t]*"?(\w+)', lowercase_text):
        return _CONTENT_TYPE_BY_AD_TYPE.get(ad_type_match[1], ContentType.OTHER_DAEMONS)
    for attribute_pattern, content_type in _CONTENT_TYPE_BY_ATTRIBUTE_PATTERN.items():
        if re.search(rf"\n[ \t]*(?:{attribute_pattern})[ \t]*=", lowercase_text):
            return content_type
    return None


def _describe_unsupported_file(lowercase_text: str, source_name: str) -> str:
    """Return the error message for an unsupported file that starts with `lowercase_text`."""
    if "\0" in lowercase_text:
        return "the file is not UTF-8 text; save it as UTF-8, uncompressed or compressed with gzip, xz, bzip2 or zstd"
    if "last priority update" in lowercase_text:
        return "the file is a condor_userprio table, whose values are rounded; use condor_userprio -l -allusers"
    if source_name.endswith(".toml") or re.search(_SITE_FILE_PATTERN, lowercase_text):
        return "the file looks like a site file; give it with --site"
    if re.search(r"(?m)^[ \t]*group_\w+", lowercase_text):
        return "the file is an HTCondor configuration; give it with --config"
    return UNSUPPORTED_FILE_MESSAGE
