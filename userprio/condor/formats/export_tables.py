"""Converting chunks of JSON and XML ads to `RawAdTable`s."""

import functools
import io
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from xml.etree import ElementTree

import msgspec
import numpy as np

from userprio.condor.formats.json_xml import ExportedAd, convert_exported_value, read_json_ads, read_xml_ads
from userprio.condor.formats.raw_table import (
    ParseError,
    RawAdTable,
    RawColumn,
    ValueParser,
    memoize_value_parser,
    parse_long_value,
)
from userprio.core.classad_values import CLASSAD_ERROR, ClassAdValue, format_classad_value

# These decoders are fast because `msgspec.Raw` leaves each value unparsed until it is used.
_JSON_ARRAY_DECODER = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])
_JSON_LINES_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_AD_SEPARATOR_BYTES = b"[], \t\r\n"


def count_newlines(chunk: bytes | memoryview) -> int:
    """Return the number of newlines in `chunk`."""
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))


def scan_json_chunk(chunk: bytes, projection: tuple[str, ...], is_array: bool, is_last_chunk: bool) -> RawAdTable:
    """Return the JSON ads in `chunk`. If `is_array` and `is_last_chunk`, a missing `]` is reported as truncation."""
    body = chunk.removeprefix(b"\xef\xbb\xbf").strip(_AD_SEPARATOR_BYTES)
    if not is_last_chunk:
        try:
            ads = _JSON_ARRAY_DECODER.decode(b"[%s]" % body) if is_array else _JSON_LINES_DECODER.decode_lines(body)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            pass  # The slower parser below finds the invalid ad.
        else:
            compute_line_numbers = functools.cache(
                lambda: [ad.line_number for ad in _parse_json_ads_individually(chunk, needs_closing_bracket=False)]
            )
            return _build_raw_table(
                ads,
                projection,
                encode_values=lambda values: values,
                parse_value=_parse_json_value,
                get_line_number=lambda ad_index: compute_line_numbers()[ad_index],
                parse_errors={},
            )
    exported_ads = _parse_json_ads_individually(chunk, needs_closing_bracket=is_array and is_last_chunk)
    return convert_exported_ads(exported_ads, projection)


def _parse_json_ads_individually(chunk: bytes, needs_closing_bracket: bool) -> list[ExportedAd]:
    """Return the ads in `chunk`. A missing `]` is an error only if `needs_closing_bracket`."""
    text = b"[" + chunk.removeprefix(b"[") if needs_closing_bracket else chunk + b"\n]"
    return list(read_json_ads(io.BytesIO(), text))


@memoize_value_parser
def _parse_json_value(raw_value: bytes) -> ClassAdValue:
    try:
        return convert_exported_value(json.loads(raw_value.decode("utf-8", "surrogateescape")))
    except ValueError, RecursionError:
        return CLASSAD_ERROR


def scan_xml_chunk(chunk: bytes, projection: tuple[str, ...], is_last_chunk: bool) -> RawAdTable:
    """Return the XML ads in `chunk`. If `is_last_chunk`, a missing `</classads>` is reported as truncation."""
    end_tag = b"" if is_last_chunk else b"</classads>"
    return convert_exported_ads(read_xml_ads(io.BytesIO(), b"\n" + chunk + end_tag, line_number=0), projection)


def convert_exported_ads(exported_ads: Iterable[ExportedAd], projection: tuple[str, ...]) -> RawAdTable:
    """Return a table of `exported_ads`, with a column for each lowercase name in `projection`."""
    ads = list(exported_ads)
    return _build_raw_table(
        [ad.attributes for ad in ads],
        projection,
        encode_values=lambda values: list(map(_encode_long_value, values)),
        parse_value=parse_long_value,
        get_line_number=lambda ad_index: ads[ad_index].line_number,
        parse_errors={
            ad_index: ParseError(ad.line_number, ad.error_message)
            for ad_index, ad in enumerate(ads)
            if ad.error_message
        },
    )


def _encode_long_value(value: Any) -> bytes:
    """Return `value`, a JSON value or an XML element, in the syntax of `-l` output."""
    if type(value) is bytes:
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value).encode()
    if type(value) is ElementTree.Element and value.tag in ("i", "r") and re.fullmatch(r"[\d.E+]+", value.text or ""):
        return (value.text or "").encode()
    return format_classad_value(convert_exported_value(value)).encode("utf-8", "backslashreplace")


def _build_raw_table(
    ads: list[dict[str, Any]],
    projection: tuple[str, ...],
    *,
    encode_values: Callable[[Sequence[Any]], Sequence[Any]],
    parse_value: ValueParser,
    get_line_number: Callable[[int], int],
    parse_errors: dict[int, ParseError],
) -> RawAdTable:
    """Return a table of `ads`. `encode_values` converts their values to the bytes that `parse_value` accepts."""
    # Attribute names are case-insensitive, so several keys can denote one attribute.
    keys_by_name: defaultdict[str, list[str]] = defaultdict(list)
    for key in set().union(*ads):
        keys_by_name[key.lower()].append(key)

    def get_value(ad: dict[str, Any], name: str) -> Any:
        present_keys = [key for key in keys_by_name[name] if key in ad]
        if not present_keys:
            return b""
        if len(present_keys) > 1:  # The last assignment applies.
            present_keys.sort(key=list(ad).index)
        return ad[present_keys[-1]]

    # One pass over the ads is several times faster than one pass for each column.
    unique_key_by_name = {name: keys_by_name[name][0] for name in projection if len(keys_by_name[name]) == 1}
    default_values = itertools.repeat(b"")
    rows = [tuple(map(ad.get, unique_key_by_name.values(), default_values, strict=False)) for ad in ads]
    values_by_name = dict(zip(unique_key_by_name, zip(*rows, strict=True), strict=False))

    @functools.cache
    def get_column(name: str) -> RawColumn:
        if not keys_by_name[name]:
            return RawColumn.from_values([b""] * len(ads))
        return RawColumn.from_values(encode_values(values_by_name.get(name) or [get_value(ad, name) for ad in ads]))

    def find_raw_value(ad_index: int, name: str) -> bytes:
        return bytes(encode_values([get_value(ads[ad_index], name)])[0])

    return RawAdTable(
        ad_count=len(ads),
        get_column=get_column,
        get_numbers=lambda name: get_column(name).parse_integers(),
        find_raw_value=find_raw_value,
        parse_value=parse_value,
        get_line_number=get_line_number,
        parse_errors=parse_errors,
        truncated_records=[],
    )
