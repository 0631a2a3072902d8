"""Splitting a dump of daemon ads, such as the output of `condor_status -any -l`, by the type of each ad."""

import contextlib
import io
import re
from collections.abc import Iterator
lazy import shutil
lazy import tempfile

from userprio.condor.formats.detection import (
    HEAD_BYTES,
    UNSUPPORTED_FILE_MESSAGE,
    AdSource,
    AdSyntax,
    ContentType,
    classify_long_ad,
    format_type_attributes,
)
from userprio.condor.formats.input_files import MAX_RECORD_BYTES, UnsupportedFileError, decode_text
from userprio.core.errors import Error
lazy from userprio.condor.formats.json_xml import ExportedAd

_READ_BYTES = 2**22
_MAX_ACCOUNTANT_DUMP_BYTES = 2**30
_AD_END_PATTERN = re.compile(rb"\n(?:[ \t\r]*\n|Weighted[A-Za-z]+[0-9]+ = .*\n(?!Weighted))")
"""Matches a blank line, or the last line of a numbered accountant dump, which no blank line follows."""


@contextlib.contextmanager
def split_by_content_type(source: AdSource) -> Iterator[dict[ContentType, AdSource]]:
    """Yield a source for each supported type of ad in `source`. Read one to its end before reading the next.

    An ad that shows no type, such as a truncated one, has the type of the preceding ad. Raise `UnsupportedFileError`
    if all ads are of other daemons.
    """
    if source.content_type in (ContentType.EMPTY, ContentType.JOBS) or source.syntax is AdSyntax.ACCOUNTANT_LOG:
        yield {source.content_type: source}
        return
    with contextlib.ExitStack() as stack:
        sources = _split_export(source, stack) if source.syntax.is_export else _split_long_ads(source, stack)
        sources.pop(ContentType.OTHER_DAEMONS, None)
        if not sources:
            raise UnsupportedFileError(UNSUPPORTED_FILE_MESSAGE, source.name)
        yield sources


def validate_accountant_dump_size(byte_count: int, source_name: str) -> None:
    """Raise `Error` if `byte_count` exceeds the limit for accountant data, which is parsed in memory."""
    if byte_count > _MAX_ACCOUNTANT_DUMP_BYTES:
        limit_gib = _MAX_ACCOUNTANT_DUMP_BYTES >> 30
        raise Error(f"the file exceeds the limit of {limit_gib} GiB for accountant data", source_name)


def _create_spool_file(source: AdSource, stack: contextlib.ExitStack) -> io.BufferedIOBase:
    """Return a buffer for a part of `source`. Importing tempfile takes longer than reading a small dump."""
    is_small = len(source.head) < HEAD_BYTES // 2
    return io.BytesIO() if is_small else stack.enter_context(tempfile.TemporaryFile())


def _split_long_ads(source: AdSource, stack: contextlib.ExitStack) -> dict[ContentType, AdSource]:
    """Copy each ad to the spool file of its type. Blank lines replace the other ads, to preserve line numbers."""
    spool_files: dict[ContentType, io.BufferedIOBase] = {}
    line_counts: dict[ContentType, int] = {}
    content_type, line_count = source.content_type, 0
    for ad_text in _iter_long_ad_texts(source):
        content_type = _classify_ad_text(ad_text) or content_type
        if content_type not in spool_files:
            is_in_memory = content_type is ContentType.ACCOUNTANT  # Its parser needs the entire text.
            spool_files[content_type] = io.BytesIO() if is_in_memory else _create_spool_file(source, stack)
        spool_files[content_type].write(b"\n" * (line_count - line_counts.get(content_type, 0)) + ad_text)
        if content_type is ContentType.ACCOUNTANT:
            validate_accountant_dump_size(spool_files[content_type].tell(), source.name)
        line_counts[content_type] = line_count = line_count + ad_text.count(b"\n")
    for spool_file in spool_files.values():
        spool_file.seek(0)
    return {
        content_type: source._replace(stream=spool_file, head=b"", content_type=content_type)
        for content_type, spool_file in spool_files.items()
    }


def _classify_ad_text(ad_text: bytes) -> ContentType | None:
    """Return the type of one long-format ad. A numbered accountant dump has megabytes, and its start identifies it."""
    if len(ad_text) > HEAD_BYTES:
        head = ad_text[:HEAD_BYTES].rpartition(b"\n")[0]
        if classify_long_ad(f"\n{decode_text(head)}") is ContentType.ACCOUNTANT:
            return ContentType.ACCOUNTANT
    return classify_long_ad(f"\n{decode_text(ad_text)}")


def _iter_long_ad_texts(source: AdSource) -> Iterator[bytes]:
    """Yield the content of `source` in pieces that end with an ad, or at about `MAX_RECORD_BYTES`."""
    pending_bytes = source.head
    while True:
        new_bytes = source.stream.read(_READ_BYTES)
        pending_bytes, start_offset = pending_bytes + new_bytes, 0
        for match in _AD_END_PATTERN.finditer(pending_bytes):
            yield pending_bytes[start_offset : match.end()]
            start_offset = match.end()
        pending_bytes = pending_bytes[start_offset:]
        if not new_bytes or len(pending_bytes) > MAX_RECORD_BYTES:
            yield pending_bytes
            pending_bytes = b""
        if not new_bytes:
            return


def _split_export(source: AdSource, stack: contextlib.ExitStack) -> dict[ContentType, AdSource]:
    """Copy `source` to a spool file, which each result reads from its start."""
    spool_file = _create_spool_file(source, stack)
    shutil.copyfileobj(source.stream, spool_file)
    spooled_source = source._replace(stream=spool_file)

    def iter_all_ads() -> Iterator[ExportedAd]:
        spool_file.seek(0)
        return spooled_source.iter_exported_ads()

    def iter_selected_ads(selected_type: ContentType) -> Iterator[ExportedAd]:
        for ad, ad_type in zip(iter_all_ads(), ad_types, strict=True):
            if ad_type is selected_type or ad.error_message:  # An invalid ad may be of any type.
                yield ad

    ad_types, content_type = [], source.content_type
    for ad in iter_all_ads():
        content_type = classify_long_ad(format_type_attributes(ad.attributes)) or content_type
        ad_types.append(content_type)
    return {
        content_type: source._replace(head=b"", content_type=content_type, selected_ads=iter_selected_ads(content_type))
        for content_type in dict.fromkeys(ad_types)
    }
