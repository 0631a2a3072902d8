"""The ads of partial snapshots, such as the collector's. Each ad is stored under its own update time."""

import hashlib
import json
from typing import Any, NamedTuple

import sqlalchemy as sa

from userprio.core.accountant.snapshot import get_ad_name
from userprio.core.classad_values import Ad
from userprio.core.periods import Period
from userprio.store import schema
from userprio.store.bulk import build_in_clause, load_rows, upsert_rows
from userprio.store.negotiators import NegotiatorScope
from userprio.store.replication.change_tokens import TokenCategory, mark_changed
from userprio.store.snapshot_encoding import decode_ad

_MAX_KEY_BYTES = 2000

_COLUMNS = schema.partial_snapshot_ads.c


class TimestampedAd(NamedTuple):
    """An ad, with the time from which it is effective."""

    time: int
    ad: Ad


def build_submitter_key(name: str) -> str:
    """Return `name`, shortened if it exceeds the size of a PostgreSQL index entry.

    A shortened name keeps its group prefix, and a digest makes it unique.
    """
    encoded_name = name.encode(errors="backslashreplace")
    if len(encoded_name) <= _MAX_KEY_BYTES:
        return name
    user, separator, domain = name.rpartition("@")
    if not separator:
        user, domain = name, ""
    return f"{user[:300]}~{hashlib.blake2b(encoded_name, digest_size=8).hexdigest()}{separator}{domain[:100]}"


def build_ad_key(ad: Ad) -> str:
    """Return the `build_submitter_key` of the name of `ad`."""
    return build_submitter_key(get_ad_name(ad))


def save_partial_ads(negotiator: NegotiatorScope, timestamped_ads: list[TimestampedAd]) -> list[TimestampedAd]:
    """Store `timestamped_ads`, and return those that were new."""
    connection = negotiator.connection
    query = sa.select(_COLUMNS.time, _COLUMNS.ad_key).where(
        negotiator.build_filter(schema.partial_snapshot_ads),
        build_in_clause(connection, _COLUMNS.time, {timestamp for timestamp, _ in timestamped_ads}),
    )
    stored_keys = set(load_rows(connection, query))
    new_ads = [entry for entry in timestamped_ads if (entry.time, build_ad_key(entry.ad)) not in stored_keys]
    rows = [(timestamp, negotiator.name, build_ad_key(ad), json.dumps(ad)) for timestamp, ad in new_ads]
    upsert_rows(connection, schema.partial_snapshot_ads, rows)
    mark_changed(connection, TokenCategory.NEGOTIATORS, (timestamp for timestamp, _ in new_ads))
    return new_ads


def load_latest_partial_ads(negotiator: NegotiatorScope, start_time: int, end_time: int) -> list[TimestampedAd]:
    """Return the newest ad of each name that is after `start_time` and not after `end_time`, sorted by name."""
    conditions = (
        negotiator.build_filter(schema.partial_snapshot_ads),
        _COLUMNS.time > start_time,
        _COLUMNS.time <= end_time,
    )
    latest_times = (
        sa.select(sa.func.max(_COLUMNS.time).label("time"), _COLUMNS.ad_key)
        .where(*conditions)
        .group_by(_COLUMNS.ad_key)
        .subquery()
    )
    join_clause = sa.and_(latest_times.c.time == _COLUMNS.time, latest_times.c.ad_key == _COLUMNS.ad_key)
    query = sa.select(_COLUMNS.time, _COLUMNS.ad_json).where(*conditions).join(latest_times, join_clause)
    return _load_timestamped_ads(negotiator, query.order_by(_COLUMNS.ad_key))


def load_partial_ads_with_ceilings(negotiator: NegotiatorScope, period: Period) -> dict[int, list[Ad]]:
    """Return the ads that have a ceiling and are strictly inside `period`, keyed by time."""
    query = sa.select(_COLUMNS.time, _COLUMNS.ad_json).where(
        negotiator.build_filter(schema.partial_snapshot_ads),
        _COLUMNS.time > period.start,
        _COLUMNS.time < period.end,
        _COLUMNS.ad_json.contains("Ceiling"),
    )
    ads_by_time: dict[int, list[Ad]] = {}
    for timestamp, ad in _load_timestamped_ads(negotiator, query):
        ads_by_time.setdefault(timestamp, []).append(ad)
    return ads_by_time


def _load_timestamped_ads(negotiator: NegotiatorScope, query: sa.Select[Any]) -> list[TimestampedAd]:
    rows = load_rows(negotiator.connection, query)
    return [TimestampedAd(timestamp, decode_ad(json.loads(ad_json))) for timestamp, ad_json in rows]
