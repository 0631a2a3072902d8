"""Identification of a time zone, including this machine's, by a string that has the same meaning on any machine.

The identifier is an IANA name, else a POSIX TZ string such as "CET-1CEST,M3.5.0,M10.5.0/3", else the zone's TZif data.
"""

import io
import logging
import os
import re
import struct
import time
import warnings
import zoneinfo
from datetime import datetime, tzinfo
from typing import Any
lazy import base64

lazy import tzlocal

from userprio.core.errors import Error
from userprio.core.periods import DAY, TimeZone, to_local_datetime

_TZIF_PREFIX = "TZif:"
_DEFAULT_ZONE_FILE = "/etc/localtime"
_LOCAL_ZONE_ALIAS = "localtime"
"""Some systems have a zone of this name, which is a link to `_DEFAULT_ZONE_FILE`."""
_DEFAULT_DST_RULES = ",M3.2.0,M11.1.0"
"""The rules that the C library applies to a POSIX TZ string that has daylight saving time and no rules."""
_UTC_ALIASES = ("UTC", "Etc/UTC", "Etc/UCT", "Etc/Universal", "Etc/Zulu", "UCT", "Universal", "Zulu", "UTC0")


class _UnnamedZone(zoneinfo.ZoneInfo):
    """A zone that is built from TZif data. Unlike its base class, it can be pickled and copied."""

    identifier: str

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_zone_identifier, (self.identifier,)


def parse_zone_identifier(identifier: str) -> tzinfo:
    """Return the zone of `identifier`, a result of `build_zone_identifier`. Raise `Error` if it is unknown."""
    if identifier.startswith(_TZIF_PREFIX):
        tzif_data, key = base64.b64decode(identifier.removeprefix(_TZIF_PREFIX)), "site time"
    else:
        try:
            return zoneinfo.ZoneInfo(identifier)
        except KeyError, ValueError, OSError:
            tzif_data, key = _build_tzif_data(identifier), identifier
    try:
        zone = _UnnamedZone.from_file(io.BytesIO(tzif_data), key=key)
    except ValueError, struct.error:
        raise Error(f"the site's time zone {identifier!r} is unknown on this machine; update its tzdata") from None
    zone.identifier = identifier
    return zone


def build_zone_identifier(zone: TimeZone) -> str:
    """Return the identifier of `zone`. If its rules cannot be determined, return that of its current UTC offset."""
    if isinstance(zone, _UnnamedZone):
        return zone.identifier
    now = time.time()
    is_local = zone is None or str(zone) == _LOCAL_ZONE_ALIAS
    candidates = _list_local_identifiers(zone) if is_local else [str(zone)]
    identifier = next((candidate for candidate in candidates if _has_same_offsets(candidate, zone, now)), None)
    identifier = identifier or _format_fixed_offset(to_local_datetime(now, zone))
    return "UTC" if identifier in _UTC_ALIASES else identifier


def find_local_zone() -> tzinfo:
    """Return this machine's time zone, for libraries that need a `tzinfo`."""
    return parse_zone_identifier(build_zone_identifier(None))


def _list_local_identifiers(zone: TimeZone) -> list[str]:
    """Return the possible identifiers of `zone`, which is None or `_LOCAL_ZONE_ALIAS`, in order of preference."""
    tz_variable = str(zone or os.environ.get("TZ", _LOCAL_ZONE_ALIAS)).removeprefix(":")
    if tz_variable == _LOCAL_ZONE_ALIAS:
        tz_variable = _DEFAULT_ZONE_FILE
    if not os.path.isabs(tz_variable):
        return [tz_variable or "UTC", tz_variable + _DEFAULT_DST_RULES]
    _, _, link_target_name = os.path.realpath(tz_variable).partition("/zoneinfo/")
    identifiers = [link_target_name or _find_configured_zone_name()]
    try:
        with open(tz_variable, "rb") as zone_file:
            return [*identifiers, _TZIF_PREFIX + base64.b64encode(zone_file.read(2**16)).decode()]
    except OSError:
        return identifiers


def _find_configured_zone_name() -> str:
    """Return the zone name in this machine's configuration files, or an empty string."""
    # tzlocal warns about an incomplete system configuration, and cron would mail that.
    logging.getLogger("tzlocal").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            return str(tzlocal.reload_localzone())  # A program may have changed TZ since the last call.
        except KeyError, ValueError, OSError:
            return ""


def _has_same_offsets(identifier: str, zone: TimeZone, now: float) -> bool:
    """Return whether `identifier` is valid, and has the UTC offset of `zone` on each day of the year before `now`."""
    try:
        candidate_zone = parse_zone_identifier(identifier)
    except Error:
        return False
    return bool(identifier) and all(
        to_local_datetime(timestamp, candidate_zone).utcoffset() == to_local_datetime(timestamp, zone).utcoffset()
        for timestamp in range(int(now), int(now) - 366 * DAY, -DAY)
    )


def _format_fixed_offset(local_time: datetime) -> str:
    """Return the POSIX TZ string of the UTC offset of `local_time`. Its sign is the opposite of the ISO sign."""
    sign, hours, minutes = re.findall(r"[+-]|\d\d", f"{local_time:%z}")[:3]
    if hours == minutes == "00":
        return "UTC"
    return f"<{sign}{hours}{minutes}>{'-' if sign == '+' else ''}{hours}:{minutes}"


def _build_tzif_data(posix_tz: str) -> bytes:
    """Return a TZif file (RFC 9636) with no transitions, so that its footer `posix_tz` applies at all times."""
    header = b"TZif2" + bytes(15) + struct.pack(">6I", 0, 0, 0, 0, 1, 4)
    utc_type_record = bytes(6) + b"UTC\0"
    return 2 * (header + utc_type_record) + f"\n{posix_tz}\n".encode(errors="replace")
