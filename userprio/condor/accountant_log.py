"""Parsing Accountantnew.log, the transaction log in which the negotiator stores the accountant's state."""

from collections.abc import Iterator
from enum import StrEnum

from userprio.condor.formats.input_files import IGNORED_LINE_PATTERN, parse_classad_literal
from userprio.core.accountant.snapshot import (
    MIN_REAL_PRIORITY,
    Claim,
    Snapshot,
    SnapshotFormat,
    get_number,
    normalize_accountant_ads,
)
from userprio.core.classad_values import Ad, unquote_number
from userprio.core.errors import Error
from userprio.core.groups import ROOT_GROUP
from userprio.core.negotiator.config import DEFAULT_PRIORITY_FACTOR

_INTERNAL_ATTRIBUTES = ("UnchargedTime", "WeightedUnchargedTime")
_MAX_FIELD_COUNT = 4
"""The fields of a log entry are the opcode, the ad's key, an attribute name and a value."""


class _Opcode(StrEnum):
    """The first field of a log entry."""

    NEW_AD = "101"
    DESTROY_AD = "102"
    SET_ATTRIBUTE = "103"
    DELETE_ATTRIBUTE = "104"
    BEGIN_TRANSACTION = "105"
    END_TRANSACTION = "106"
    LOG_HEADER = "107"


_MIN_FIELD_COUNT_BY_OPCODE: frozendict[str, int] = frozendict(
    {
        _Opcode.NEW_AD: 2,
        _Opcode.DESTROY_AD: 2,
        _Opcode.SET_ATTRIBUTE: 4,
        _Opcode.DELETE_ATTRIBUTE: 3,
        _Opcode.BEGIN_TRANSACTION: 1,
        _Opcode.END_TRANSACTION: 1,
        _Opcode.LOG_HEADER: 1,
    }
)


def parse_accountant_log(text: str, source_name: str, default_timestamp: int) -> Snapshot:
    """Return the final state of the log `text`, as the negotiator would report it.

    The snapshot has `default_timestamp` if the log has no LastUpdateTime.
    """
    timestamp, customer_ads, claims = default_timestamp, [], []
    for key, raw_ad in _replay_log(text, source_name).items():
        ad_type, _, ad_name = key.partition(".")
        ad = {
            attribute: parse_classad_literal(raw_value)
            for attribute, raw_value in raw_ad.items()
            if attribute not in _INTERNAL_ATTRIBUTES
        }
        if ad_type != "Resource":  # Only a claim has text attributes.
            ad = {attribute: unquote_number(value) for attribute, value in ad.items()}
        if ad_type == "Customer":
            customer_ads.append(_build_customer_ad(ad_name, ad))
        elif ad_type == "Resource" and "RemoteUser" in ad:
            claims.append(Claim(str(ad["RemoteUser"]), ad_name, int(get_number(ad, "StartTime"))))
        elif ad_type == "Accountant":
            timestamp = int(get_number(ad, "LastUpdateTime")) or default_timestamp
    if not customer_ads:
        raise Error("the accountant log has no group and no submitter; check whether it is truncated", source_name)
    if not any(ad["Name"] == ROOT_GROUP for ad in customer_ads):
        customer_ads.append(_build_customer_ad(ROOT_GROUP, {}))
    return Snapshot(timestamp, normalize_accountant_ads(customer_ads, None), SnapshotFormat.LOG, claims=claims)


def _replay_log(text: str, source_name: str) -> dict[str, dict[str, str]]:
    """Return each ad's unparsed attributes, by the ad's key, after the last committed entry of `text`."""
    raw_ads: dict[str, dict[str, str]] = {}
    keys_with_spaces: set[str] = set()
    for fields in _iter_committed_entries(text, source_name):
        if keys_with_spaces or fields[0] == _Opcode.NEW_AD:
            fields = _join_key_fields(fields, keys_with_spaces)
        opcode, key = fields[0], fields[1]
        if opcode == _Opcode.SET_ATTRIBUTE:
            if key in raw_ads:
                raw_ads[key][fields[2]] = fields[3]
        elif opcode == _Opcode.NEW_AD:
            raw_ads.setdefault(key, {})
        elif opcode == _Opcode.DESTROY_AD:
            raw_ads.pop(key, None)
        elif opcode == _Opcode.DELETE_ATTRIBUTE:
            raw_ads.get(key, {}).pop(fields[2], None)
    return raw_ads


def _join_key_fields(fields: list[str], keys_with_spaces: set[str]) -> list[str]:
    """Return `fields` with the complete key as the second field, and add a new such key to `keys_with_spaces`.

    A submitter's name may have spaces, which the log does not quote. Only its NEW_AD entry shows where the key ends.
    """
    opcode, operands = fields[0], " ".join(fields[1:])
    if opcode == _Opcode.NEW_AD:
        key = operands.rstrip().rsplit(" ", 2)[0]
        if " " in key:
            keys_with_spaces.add(key)
        return [opcode, key]
    key = max((key for key in keys_with_spaces if f"{operands} ".startswith(f"{key} ")), key=len, default="")
    if not key:
        return fields
    attribute, _, raw_value = operands[len(key) + 1 :].partition(" ")
    return [opcode, key, attribute, raw_value]


def _iter_committed_entries(text: str, source_name: str) -> Iterator[list[str]]:
    """Yield the fields of each entry of `text`, except an open transaction and a last line with no newline."""
    transaction_entries: list[list[str]] | None = None
    invalid_line_number = 0
    for line_number, line in enumerate(text.replace("\r\n", "\n").split("\n")[:-1], 1):
        fields = line.split(" ", _MAX_FIELD_COUNT - 1)
        opcode = fields[0]
        if len(fields) < _MIN_FIELD_COUNT_BY_OPCODE.get(opcode, _MAX_FIELD_COUNT + 1):
            if not invalid_line_number and not IGNORED_LINE_PATTERN.fullmatch(line):
                invalid_line_number = line_number
        elif invalid_line_number and (opcode == _Opcode.END_TRANSACTION or transaction_entries is None):
            raise Error(
                "invalid log entry, so the state after this line would be wrong; copy the log again",
                f"{source_name}:{invalid_line_number}",
            )
        elif opcode == _Opcode.BEGIN_TRANSACTION:
            transaction_entries = []
        elif opcode == _Opcode.END_TRANSACTION:
            yield from transaction_entries or ()
            transaction_entries = None
        elif opcode == _Opcode.LOG_HEADER:
            continue
        elif transaction_entries is not None:
            transaction_entries.append(fields)
        else:
            yield fields


def _build_customer_ad(name: str, ad: Ad) -> Ad:
    """Return the log's `ad` for the group or submitter `name`, with the attributes that a dump has.

    Priority is the real priority in the log, and the real priority times PriorityFactor everywhere else.
    """
    priority_factor = float(get_number(ad, "PriorityFactor")) or DEFAULT_PRIORITY_FACTOR
    return ad | {
        "Name": name,
        "IsAccountingGroup": "@" not in name,
        "Priority": max(MIN_REAL_PRIORITY, get_number(ad, "Priority")) * priority_factor,
        "PriorityFactor": priority_factor,
    }
