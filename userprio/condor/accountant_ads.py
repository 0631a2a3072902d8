"""Parsing the accountant's state from a dump of its ads, as `condor_userprio -l` prints them.

A numbered dump is one ad in which a numeric suffix identifies each group or submitter (Name1, Priority1, Name2).
A modular dump, like a collector's response, has a separate ad for each. Accountantnew.log is delegated to
`accountant_log`.
"""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator

from userprio.condor.accountant_log import parse_accountant_log
from userprio.condor.formats.detection import AdSource, AdSyntax, ContentType, detect_ad_source
from userprio.condor.formats.input_files import (
    IGNORED_LINE_PATTERN,
    STDIN_PATH,
    UnsupportedFileError,
    decode_text,
    format_input_name,
    open_input_file,
    parse_classad_literal,
)
from userprio.condor.formats.mixed_ads import split_by_content_type, validate_accountant_dump_size
from userprio.core.accountant.snapshot import (
    DEFAULT_LIMIT_ATTRIBUTES,
    ZERO_USAGE_ATTRIBUTES,
    Snapshot,
    SnapshotFormat,
    get_number,
    is_group_ad,
)
from userprio.core.classad_values import Ad, ClassAdValue, unquote_number
from userprio.core.errors import Error
from userprio.core.groups import ROOT_GROUP
from userprio.core.periods import MAX_TIMESTAMP
lazy from userprio.condor.formats.json_xml import convert_exported_value

_READ_BYTES = 2**24
_MAX_CACHED_VALUE_LENGTH = 7
_DIGITS = "0123456789"
_CONCURRENCY_LIMIT_PREFIX = "concurrencylimit"
_TRUNCATED_DUMP_MESSAGE = "the dump is truncated or corrupt; create it again with condor_userprio -l -allusers"
_CANONICAL_ATTRIBUTE_NAMES = frozendict(
    (name.lower(), name)
    for name in (
        *ZERO_USAGE_ATTRIBUTES,
        *DEFAULT_LIMIT_ATTRIBUTES,
        *("Name", "AccountingGroup", "IsAccountingGroup", "Priority", "PriorityFactor", "SubmittorId"),
        *("ConfigQuota", "EffectiveQuota", "SubtreeQuota", "Requested", "SurplusPolicy", "GroupSortKey"),
        *("LastUpdate", "NumSubmittors", "NegotiatorName", "MyType"),
    )
)

_NUMERIC_ATTRIBUTES = frozenset(_CANONICAL_ATTRIBUTE_NAMES.values()).difference(
    ("Name", "AccountingGroup", "IsAccountingGroup", "SurplusPolicy", "NegotiatorName", "MyType")
)

type _SuffixedAd = dict[str, Ad]
"""An ad's attributes by the numeric suffix of their names ("" if they have none), and then by the remaining stem."""


def read_accountant_file(path: str, default_timestamp: int | None, now: int) -> list[Snapshot]:
    """Return the snapshots in the file at `path`.

    A snapshot with no time of its own gets `default_timestamp`, or else the file's modification time, which is `now`
    for standard input.
    """
    source_name = format_input_name(path)
    with open_input_file(path) as stream, split_by_content_type(detect_ad_source(stream, source_name)) as sources:
        source = sources.get(ContentType.ACCOUNTANT)
        if source is None:
            raise UnsupportedFileError(
                f"the file holds {next(iter(sources)).value}; expected the output of condor_userprio -l", source_name
            )
        modification_time = now if path == STDIN_PATH else int(os.stat(path).st_mtime)
        return parse_accountant_source(source, default_timestamp or modification_time)


def parse_accountant_source(source: AdSource, default_timestamp: int) -> list[Snapshot]:
    """Return a snapshot for each dump and negotiator in `source`. One with no time gets `default_timestamp`."""
    if source.syntax.is_export:
        suffixed_ads = list(_iter_exported_ads(source))
    elif source.syntax is AdSyntax.ACCOUNTANT_LOG:
        return [parse_accountant_log(_read_text(source), source.name, default_timestamp)]
    else:
        suffixed_ads = _parse_suffixed_ads(_read_text(source), source.name)
    numbered_ads, modular_ads = _partition_ads(suffixed_ads)
    snapshots = [_build_numbered_snapshot(ad, source.name, default_timestamp) for ad in numbered_ads]
    if modular_ads and not _is_last_ad_complete(modular_ads):
        raise Error(_TRUNCATED_DUMP_MESSAGE, source.name)
    for negotiator_name in sorted({str(ad.get("NegotiatorName", "")) for ad in modular_ads}):
        negotiator_ads = [ad for ad in modular_ads if str(ad.get("NegotiatorName", "")) == negotiator_name]
        snapshots += _build_modular_snapshots(negotiator_ads, negotiator_name, default_timestamp)
    for snapshot in snapshots:
        has_names = all(isinstance(ad.get("Name"), str) for ad in snapshot.ads)
        if not (has_names and 0 < snapshot.timestamp < MAX_TIMESTAMP):
            raise Error(_TRUNCATED_DUMP_MESSAGE, source.name)
    return [snapshot._replace(is_rolled_up=_is_rolled_up(snapshot.ads)) for snapshot in snapshots]


def parse_long_ads(text: str, source_name: str) -> list[Ad]:
    """Return the ads in the long-format `text`, with all their attributes."""
    return [_flatten_ad(suffixed_ad) for suffixed_ad in _parse_suffixed_ads(text, source_name)]


def _read_text(source: AdSource) -> str:
    """Return the entire text of `source`. Raise `Error` if it exceeds the size limit."""
    chunks = [source.head]
    while chunk := source.stream.read(_READ_BYTES):
        chunks.append(chunk)
        validate_accountant_dump_size(sum(map(len, chunks)), source.name)
    return decode_text(b"".join(chunks))


def _parse_suffixed_ads(text: str, source_name: str) -> list[_SuffixedAd]:
    """Return the ads in the long-format `text`. Raise `Error` if a line is invalid or the text is truncated."""
    ad: _SuffixedAd = defaultdict(dict)
    ads = [ad]
    # A dump can have a million lines, but few distinct stems and few distinct short values.
    parse_stem, parse_short_value = functools.cache(_parse_attribute_stem), functools.cache(parse_classad_literal)
    for line_number, line in enumerate(text.split("\n"), 1):
        attribute, separator, raw_value = line.partition("=")
        attribute = attribute.strip()
        raw_stem = attribute.rstrip(_DIGITS)
        stem = parse_stem(raw_stem)
        if separator and stem:
            parse_value = parse_classad_literal if len(raw_value) > _MAX_CACHED_VALUE_LENGTH else parse_short_value
            value = parse_value(raw_value)
            ad[attribute[len(raw_stem) :]][stem] = _unquote_if_numeric(stem, value) if type(value) is str else value
        elif not IGNORED_LINE_PATTERN.fullmatch(line) and ads[0]:
            raise Error(
                f"this line is not `Name = value`, so {_TRUNCATED_DUMP_MESSAGE}", f"{source_name}:{line_number}"
            )
        elif ad:
            ad = defaultdict(dict)
            ads.append(ad)
    # HTCondor writes an ad's last attribute as a real, so a value with no decimal point is truncated.
    if ad and not text.endswith("\n") and attribute.startswith("Weighted") and "." not in raw_value:
        raise Error(_TRUNCATED_DUMP_MESSAGE, f"{source_name}:{line_number}")
    return [ad for ad in ads if ad]


def _iter_exported_ads(source: AdSource) -> Iterator[_SuffixedAd]:
    """Yield the ads of the JSON or XML `source`. Raise `Error` at an invalid ad."""
    for ad in source.iter_exported_ads():
        if ad.error_message:
            raise Error(f"{ad.error_message}; create the dump again", f"{source.name}:{ad.line_number}")
        suffixed_ad: _SuffixedAd = defaultdict(dict)
        for attribute, value in ad.attributes.items():
            raw_stem = attribute.rstrip(_DIGITS)
            stem = _normalize_attribute_name(raw_stem)
            suffixed_ad[attribute[len(raw_stem) :]][stem] = _unquote_if_numeric(stem, convert_exported_value(value))
        yield suffixed_ad


def _unquote_if_numeric(stem: str, value: ClassAdValue) -> ClassAdValue:
    return unquote_number(value) if stem in _NUMERIC_ATTRIBUTES or _is_concurrency_limit(stem) else value


def _parse_attribute_stem(raw_stem: str) -> str:
    """Return the canonical spelling of `raw_stem`, or "" if it is not a valid attribute name."""
    is_valid = raw_stem.isidentifier() or _is_concurrency_limit(raw_stem)
    return _normalize_attribute_name(raw_stem) if is_valid else ""


def _is_concurrency_limit(attribute: str) -> bool:
    return attribute.lower().startswith(_CONCURRENCY_LIMIT_PREFIX)


def _normalize_attribute_name(name: str) -> str:
    return _CANONICAL_ATTRIBUTE_NAMES.get(name.lower(), name)


def _flatten_ad(suffixed_ad: _SuffixedAd) -> Ad:
    return {stem + suffix: value for suffix, attributes in suffixed_ad.items() for stem, value in attributes.items()}


def _partition_ads(suffixed_ads: list[_SuffixedAd]) -> tuple[list[_SuffixedAd], list[Ad]]:
    """Return the numbered ads and the modular ads. The parts of a numbered ad with extra blank lines are merged."""
    numbered_ads, modular_ads = list[_SuffixedAd](), list[Ad]()
    for ad in suffixed_ads:
        if "Name" in ad.get("", ()):
            modular_ads.append(_flatten_ad(ad))
        elif modular_ads and (concurrency_limits := _parse_concurrency_limit_ad(ad)):
            modular_ads[-1] |= concurrency_limits
        elif numbered_ads and _are_disjoint(ad, numbered_ads[-1]):
            for suffix, attributes in ad.items():
                numbered_ads[-1][suffix] |= attributes
        else:
            numbered_ads.append(ad)
    return numbered_ads, modular_ads


def _are_disjoint(ad: _SuffixedAd, previous_ad: _SuffixedAd) -> bool:
    """Return whether `ad` and `previous_ad` have no attribute name in common."""
    return all(attributes.keys().isdisjoint(previous_ad.get(suffix, ())) for suffix, attributes in ad.items())


def _parse_concurrency_limit_ad(suffixed_ad: _SuffixedAd) -> Ad:
    """Return the limits of an ad that has only concurrency limits and a SubmittorId; for any other ad, {}.

    `-modular` splits ConcurrencyLimit_db12 into ConcurrencyLimit_db and SubmittorId = 12.
    """
    ad = _flatten_ad(suffixed_ad)
    submitter_id = ad.pop("SubmittorId", None)
    if submitter_id is None or not all(map(_is_concurrency_limit, ad)):
        return {}
    return {f"{attribute}{submitter_id}": value for attribute, value in ad.items()}


def _pop_concurrency_limits(ads_with_suffixes: list[tuple[str, Ad]]) -> Ad:
    """Remove and return the ads' concurrency limits. A name without trailing digits gets its ad's suffix back."""
    limit_attributes = set(filter(_is_concurrency_limit, set().union(*(ad for _, ad in ads_with_suffixes))))
    return {
        attribute if attribute[-1] in _DIGITS else attribute + suffix: ad.pop(attribute)
        for suffix, ad in ads_with_suffixes
        for attribute in limit_attributes.intersection(ad)
    }


def _build_numbered_snapshot(numbered_ad: _SuffixedAd, source_name: str, default_timestamp: int) -> Snapshot:
    """Return the snapshot of `numbered_ad`. Raise `Error` if it is incomplete."""
    concurrency_limits = _pop_concurrency_limits(list(numbered_ad.items()))
    global_attributes = numbered_ad.pop("", {})
    ad_count = sum(1 for attributes in numbered_ad.values() if attributes)
    ads = [numbered_ad.get(str(submitter_id), {}) for submitter_id in range(1, ad_count + 1)]
    if not ads or global_attributes.get("NumSubmittors", ad_count) != ad_count or _is_truncated(ads):
        raise Error(_TRUNCATED_DUMP_MESSAGE, source_name)
    timestamp = _get_last_update_time(global_attributes) or default_timestamp
    return Snapshot(timestamp, ads, SnapshotFormat.NUMBERED, concurrency_limits=concurrency_limits)


def _get_last_update_time(ad: Ad) -> int:
    """Return the LastUpdate of `ad`, or 0 if it has none."""
    return int(get_number(ad, "LastUpdate"))


def _is_truncated(ads: list[Ad]) -> bool:
    """Return whether the numbered dump of `ads` is truncated.

    Its lines are sorted by name, so truncation removes the alphabetically last attributes from some or all ads.
    """
    last_attribute = max(ads[0], default="")
    if not all("Priority" in ad for ad in ads):
        return True
    if last_attribute.startswith("Weighted") and not all(last_attribute in ad for ad in ads):
        return True
    return "AccumulatedUsage" in ads[0] and not any("WeightedAccumulatedUsage" in ad for ad in ads)


def _is_last_ad_complete(modular_ads: list[Ad]) -> bool:
    """Return whether the last of `modular_ads` is complete.

    A collector's ad may lack the usage counters. Any other ad lacks them only if the first ad does too.
    """
    first_ad, last_ad = modular_ads[0], modular_ads[-1]
    if "UpdateSequenceNumber" in last_ad:
        return True
    return "Priority" in last_ad and ("WeightedResourcesUsed" in last_ad or "WeightedResourcesUsed" not in first_ad)


def _build_modular_snapshots(ads: list[Ad], negotiator_name: str, default_timestamp: int) -> list[Snapshot]:
    """Return a snapshot for each dump in `ads`, or one partial snapshot if they are filtered or from a collector."""
    first_timestamp = _get_last_update_time(ads[0]) or default_timestamp
    partial_snapshot = Snapshot(first_timestamp, ads, SnapshotFormat.COLLECTOR, negotiator_name)
    if any("MyType" in ad or "UpdateSequenceNumber" in ad for ad in ads):
        return [partial_snapshot]
    concurrency_limits = _pop_concurrency_limits([(str(ad.get("SubmittorId", "")), ad) for ad in ads])
    ads = [ad for ad in ads if not _is_removed_group(ad)]
    # Since HTCondor 25.10, all ads of one dump have the same LastUpdate. Earlier versions omit it.
    dumps = [(timestamp, list(dump_ads)) for timestamp, dump_ads in itertools.groupby(ads, _get_last_update_time)]
    if not (dumps and all(_has_all_submitters(dump_ads, bool(timestamp)) for timestamp, dump_ads in dumps)):
        return [partial_snapshot._replace(ads=ads, concurrency_limits=concurrency_limits)]
    for ad in ads:
        ad.pop("SubmittorId", None)
    return [
        Snapshot(
            timestamp or default_timestamp,
            dump_ads,
            SnapshotFormat.MODULAR,
            negotiator_name,
            concurrency_limits=concurrency_limits,
        )
        for timestamp, dump_ads in dumps
    ]


def _is_removed_group(ad: Ad) -> bool:
    """Return whether `ad`, from the negotiator, is that of a group that is no longer in GROUP_NAMES.

    Such an ad has the AccountingGroup and quotas of its nearest configured ancestor, whereas a configured group's
    AccountingGroup equals its Name. Ads with a SubmittorId were converted from a numbered ad, in which
    AccountingGroup is the parent and removed groups are omitted.
    """
    return is_group_ad(ad) and "SubmittorId" not in ad and ad.get("AccountingGroup", ad["Name"]) != ad["Name"]


def _has_all_submitters(ads: list[Ad], has_timestamp: bool) -> bool:
    """Return whether `ads` are unfiltered: SubmittorId has no gaps and, if `has_timestamp`, the root is present."""
    if has_timestamp and not any(ad["Name"] == ROOT_GROUP for ad in ads):
        return False
    return all(ad.get("SubmittorId", expected_id) == expected_id for expected_id, ad in enumerate(ads, 1))


def _is_rolled_up(ads: list[Ad]) -> bool:
    """Return whether `ads` are from a rollup, which sets each group's Priority to 0. The usual minimum is 0.5."""
    group_ads = [ad for ad in ads if is_group_ad(ad)]
    return bool(group_ads) and all(ad.get("Priority") == 0 for ad in group_ads)
