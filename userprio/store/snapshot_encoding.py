"""Encoding a snapshot's ads as compressed JSON: a baseline in full, and a snapshot as its delta from a baseline.

JSON preserves the distinction between strings, integers, reals and booleans. An expression is a list of one string.
"""

import json
from typing import Any

from userprio.core.classad_values import Ad, Expr
from userprio.store.integrity import compress_block, decompress_block


def encode_compressed_json(value: Any) -> bytes:
    """Return `value` as compact JSON, compressed with zlib."""
    return compress_block(json.dumps(value, separators=(",", ":")).encode())


def decode_compressed_json(data: bytes) -> Any:
    """Return the value that `encode_compressed_json` encoded as `data`."""
    return json.loads(decompress_block(data))


def decode_ad(attributes: dict[str, Any]) -> Ad:
    """Return the ad for the JSON object `attributes`, with each list converted to an `Expr`."""
    if list not in map(type, attributes.values()):
        return attributes
    return attributes | {name: Expr(*value) for name, value in attributes.items() if type(value) is list}


def encode_baseline(ads: list[Ad]) -> bytes:
    """Return `ads` encoded in full."""
    return encode_compressed_json(ads)


def decode_baseline(data: bytes) -> list[Ad]:
    """Return the ads that `encode_baseline` encoded as `data`."""
    return [decode_ad(attributes) for attributes in decode_compressed_json(data)]


def encode_snapshot_delta(ads: list[Ad], baseline: list[Ad]) -> bytes:
    """Return `ads` encoded as their differences from the ads of the same name in `baseline`.

    Each ad becomes a pair: the index of its baseline ad relative to the previous one, and the attributes that differ.
    An ad that has no baseline ad, or lacks one of its attributes, becomes null and all of its attributes.
    """
    index_by_name = {ad["Name"]: index for index, ad in enumerate(baseline)}
    entries: list[tuple[int | None, Ad]] = []
    previous_index = -1
    for ad in ads:
        index = index_by_name.get(ad["Name"])
        if index is None or not baseline[index].keys() <= ad.keys():
            entries.append((None, ad))
            continue
        get_old_value = baseline[index].get
        changed_attributes = {
            name: value
            for name, value in ad.items()
            if value != get_old_value(name) or type(value) is not type(get_old_value(name))
        }
        entries.append((index - previous_index, changed_attributes))
        previous_index = index
    return encode_compressed_json(entries)


def decode_snapshot_delta(data: bytes, baseline: list[Ad]) -> list[Ad]:
    """Return the ads that `encode_snapshot_delta` encoded as `data` against `baseline`."""
    ads, index = [], -1
    for index_offset, changed_attributes in decode_compressed_json(data):
        if index_offset is None:
            ads.append(decode_ad(changed_attributes))
        else:
            index += index_offset
            ads.append(baseline[index] | decode_ad(changed_attributes))
    return ads
