"""Streaming readers for the `-json`, `-jsonl` and `-xml` output of HTCondor's tools.

They parse one ad at a time. After invalid text, they report an error and resume at the next ad.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from userprio.condor.formats.input_files import IGNORED_LINE_PATTERN, MAX_RECORD_BYTES, parse_classad_literal
from userprio.core.classad_values import CLASSAD_ERROR, CLASSAD_UNDEFINED, ClassAdValue, Expr, format_classad_value

XML_AD_START_PATTERN = re.compile(rb"\n([ \t]*)<c>")
"""Matches the start tag of an ad at the start of a line. Group 1 is its indentation."""

_MIN_READ_BYTES = 2**18
_MAX_NESTING_DEPTH = 50
_INVALID_AD_MESSAGE = "is invalid, truncated or too long"
_AD_SEPARATOR_PATTERN = re.compile(r"[\s,\[\]]*")
_XML_ESCAPE_PATTERN = re.compile(rb"\\(?:(?P<octal>[0-3][0-7]{2})|(?P<letter>.))", re.DOTALL)
_CONTROL_CHARACTER_ESCAPES = frozendict(
    {b"n": b"\n", b"t": b"\t", b"r": b"\r", b"b": b"\b", b"f": b"\f", b"v": b"\v", b"a": b"\a"}
)


class ExportedAd(NamedTuple):
    """One ad, or the location of invalid text if `error_message` is set."""

    line_number: int
    attributes: dict[str, Any]
    """JSON values or XML elements, for `convert_exported_value`."""
    error_message: str = ""


def convert_exported_value(value: Any, depth: int = 0) -> ClassAdValue:
    """Return the ClassAd value of `value`, a JSON value or an XML element at nesting level `depth`."""
    if isinstance(value, ElementTree.Element):
        value = _convert_xml_element(value)
    if isinstance(value, str):
        if not value.isascii():  # Escape bytes that are not UTF-8, as the other formats do.
            value = re.sub("[\ud800-\udfff]", lambda match: f"\\x{ord(match[0]) & 255:02x}", value)
        if value.startswith("/Expr(") and value.endswith(")/"):
            return parse_classad_literal(value[len("/Expr(") : -len(")/")])
    if isinstance(value, str | int | float | Expr):
        return value
    if depth > _MAX_NESTING_DEPTH:
        return CLASSAD_ERROR
    if isinstance(value, list):
        elements = (format_classad_value(convert_exported_value(element, depth + 1)) for element in value)
        return Expr("{ " + ",".join(elements) + " }")
    if isinstance(value, dict):
        assignments = (
            f"{name} = {format_classad_value(convert_exported_value(nested_value, depth + 1))}"
            for name, nested_value in value.items()
        )
        return Expr("[ " + "; ".join(assignments) + " ]")
    return CLASSAD_UNDEFINED


def _read_next_chunk(stream: io.BufferedIOBase, pending_length: int) -> bytes:
    """Read from `stream`. The size grows with `pending_length`, as an incomplete ad is rescanned after each read."""
    return stream.read(max(_MIN_READ_BYTES, min(pending_length, MAX_RECORD_BYTES // 4)))


class _JsonReader:
    """An incremental parser for a sequence of JSON objects, which buffers only a part of its stream."""

    def __init__(self, stream: io.BufferedIOBase, head: bytes, line_number: int) -> None:
        self._stream = stream
        self._decode_utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape").decode
        self._json_decoder = json.JSONDecoder(strict=False)
        self._buffer, self._offset, self._line_number = self._decode_utf8(head), 0, line_number
        self._is_eof = False
        self._array_depth = 0
        self._indentation = ""
        """The indentation of the latest ad, which identifies the start of the next ad after invalid text."""

    def iter_ads(self) -> Iterator[ExportedAd]:
        """Yield each ad, and an error for each range of invalid text and for an unclosed array."""
        while not (self._is_eof and self._offset == len(self._buffer)):
            self._skip_separators()
            try:
                attributes, end_offset = self._json_decoder.raw_decode(self._buffer, self._offset)
            except ValueError, RecursionError:
                attributes = None
            if isinstance(attributes, dict):
                yield ExportedAd(self._line_number, attributes)
                self._advance_to(end_offset)
            else:
                yield from self._handle_decode_failure()
        if self._array_depth > 0:
            yield ExportedAd(self._line_number, {}, "the JSON array is truncated")

    def _advance_to(self, end_offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, end_offset)
        self._offset = end_offset

    def _skip_separators(self) -> None:
        match = _AD_SEPARATOR_PATTERN.match(self._buffer, self._offset)
        assert match is not None
        separators = match[0]
        self._array_depth += separators.count("[") - separators.count("]")
        self._advance_to(match.end())
        if "\n" in separators and self._buffer.startswith("{", self._offset):
            self._indentation = separators.rpartition("\n")[2]

    def _handle_decode_failure(self) -> Iterator[ExportedAd]:
        """Skip to the next ad if the buffer has one. Otherwise read more, as the current ad may be incomplete."""
        next_ad_offset = self._buffer.find(f"\n{self._indentation}{{", self._offset)
        pending_length = len(self._buffer) - self._offset
        if next_ad_offset >= 0:
            yield from self._skip_to(next_ad_offset)
        elif self._is_eof or pending_length >= MAX_RECORD_BYTES:
            yield from self._skip_to(len(self._buffer))
        else:
            new_bytes = _read_next_chunk(self._stream, pending_length)
            self._buffer, self._offset = self._buffer[self._offset :] + self._decode_utf8(new_bytes), 0
            self._is_eof = not new_bytes

    def _skip_to(self, end_offset: int) -> Iterator[ExportedAd]:
        """Advance to `end_offset`, and yield an error unless all skipped lines may be ignored."""
        skipped_text, first_line_number = self._buffer[self._offset : end_offset], self._line_number
        self._advance_to(end_offset)
        if not all(map(IGNORED_LINE_PATTERN.fullmatch, skipped_text.splitlines())):
            self._array_depth = 0
            message = f"the JSON from here to line {self._line_number} {_INVALID_AD_MESSAGE}"
            yield ExportedAd(first_line_number, {}, message)


def read_json_ads(stream: io.BufferedIOBase, head: bytes, line_number: int = 1) -> Iterator[ExportedAd]:
    """Yield the ads of a JSON array or JSON Lines file, from `head` (at `line_number`) and then `stream`."""
    return _JsonReader(stream, head, line_number).iter_ads()


def read_xml_ads(stream: io.BufferedIOBase, head: bytes, line_number: int = 1) -> Iterator[ExportedAd]:
    """Yield the `<c>` ads of an XML document, from `head` (at `line_number`) and then `stream`."""
    # Every top-level ad has the indentation of the first ad, and no nested ad has.
    first_ad_match = XML_AD_START_PATTERN.search(head)
    delimiter = first_ad_match[0] if first_ad_match else b"\n<c>"
    pending_bytes, is_eof = head, False
    while not is_eof:
        new_bytes = _read_next_chunk(stream, len(pending_bytes))
        is_eof = not new_bytes
        first_segment, *later_segments = (pending_bytes + new_bytes).split(delimiter)
        segments = [first_segment, *(delimiter + segment for segment in later_segments)]
        is_truncated = is_eof and b"</c>" in segments[-1] and b"</classads>" not in segments[-1]
        pending_bytes = b""
        if not is_eof and len(segments[-1]) <= MAX_RECORD_BYTES:
            pending_bytes = segments.pop()
        for segment in segments:
            start_offset, end_offset = segment.find(b"<c>"), segment.rfind(b"</c>") + len(b"</c>")
            if start_offset >= 0:
                ad_line_number = line_number + segment.count(b"\n", 0, start_offset)
                yield from _parse_xml_ads(segment[start_offset:end_offset], ad_line_number)
            line_number += segment.count(b"\n")
        if is_truncated:
            yield ExportedAd(line_number, {}, "the XML document is truncated")


def _parse_xml_ads(text: bytes, line_number: int) -> Iterator[ExportedAd]:
    """Yield the ads in `text`, a sequence of `<c>` elements, or one error if any of them is invalid."""
    if not text.isascii():  # HTCondor writes non-ASCII bytes as octal escapes, which need not form valid UTF-8.
        text = re.sub(rb"[\x80-\xff]", lambda match: b"\\%o" % match[0][0], text)
    try:
        ads = [_convert_xml_element(element) for element in ElementTree.fromstring(b"<l>%s</l>" % text)]
    except ElementTree.ParseError, RecursionError:
        ads = []
    if not ads or not all(isinstance(ad, dict) for ad in ads):
        last_line_number = line_number + text.count(b"\n")
        yield ExportedAd(line_number, {}, f"the XML from here to line {last_line_number} {_INVALID_AD_MESSAGE}")
    else:
        yield from (ExportedAd(line_number, ad) for ad in ads)


def _convert_xml_element(element: ElementTree.Element) -> Any:
    """Return the JSON equivalent of `element`. Its child elements are converted later, and only if they are used."""
    tag, text = element.tag, element.text or ""
    if tag == "s":
        return _unescape_xml_string(text)
    if tag in ("i", "r", "e"):
        return f"/Expr({text})/"
    if tag == "b":
        return element.get("v") == "t"
    if tag == "c":
        return {attribute.get("n", ""): attribute[0] for attribute in element if len(attribute)}
    if tag == "l":
        return list(element)
    if tag == "er":
        return CLASSAD_ERROR
    return None


def _unescape_xml_string(text: str) -> str:
    """Decode the backslash escapes that HTCondor applies to `text` in addition to XML's: `\\303\\251` is é."""
    if "\\" not in text:
        return text
    return _XML_ESCAPE_PATTERN.sub(_decode_escape_sequence, text.encode()).decode("utf-8", "backslashreplace")


def _decode_escape_sequence(match: re.Match[bytes]) -> bytes:
    if match["octal"]:
        return bytes([int(match["octal"], 8)])
    return _CONTROL_CHARACTER_ESCAPES.get(match["letter"], match["letter"])
