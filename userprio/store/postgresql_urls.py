"""Parsing a PostgreSQL URL, and deriving from the result the only form of it that is printed or stored."""

import functools
import re
from urllib.parse import unquote

lazy import sqlalchemy as sa

from userprio.core.connection_strings import may_contain_password
from userprio.core.errors import CallError

_PUBLIC_PARAMETERS = ("host", "hostaddr", "port", "dbname", "user", "service", "options")
"""The query parameters that identify a database. Any other may be a secret, or a part of one."""


@functools.cache
def parse_postgresql_url(location: str) -> sa.URL:
    """Return the URL `location`. Raise `CallError` if it is invalid, or if a part of its password may be elsewhere."""
    try:
        url = sa.make_url(location)
        url.render_as_string(hide_password=False)  # Raises for text that is not valid UTF-8.
    except sa.exc.ArgumentError, ValueError:
        raise build_invalid_url_error() from None
    if _is_ambiguous(url, location):
        raise build_invalid_url_error()
    return url


def build_invalid_url_error() -> CallError:
    """Return the error for a malformed URL. It omits the URL, whose password cannot be located."""
    return CallError(
        "invalid database URL; expected a form such as postgresql://user@host/name; "
        "in a password or a parameter, write @ as %40 and & as %26"
    )


def _is_ambiguous(url: sa.URL, location: str) -> bool:
    """Return whether an unescaped delimiter in `location` may have moved a secret into another component of `url`."""
    parameter_values = [
        value for name, values in url.normalized_query.items() if "password" not in name.lower() for value in values
    ]
    # SQLAlchemy ends the password at the first @ after a colon, even if that colon precedes a port.
    after_password = location.partition("://")[2].partition(":")[2].partition("@")[2]
    has_split_password = url.password is not None and re.match(r"[^/?]*\?.*@|[^?]*\?[^=]*@", after_password)
    has_query_in_password = url.password is not None and re.match(r"[^:]*://[^:]*:\d+(/[^@?]*)?\?\w+=[^@]*@", location)
    return bool(
        re.search(r"[@&=;\s]", url.host or "")
        or "@" in (url.database or "")
        or any(map(may_contain_password, [url.username or "", url.database or "", *parameter_values]))
        or has_split_password
        or has_query_in_password
        or any(len(values) > 1 for name, values in url.normalized_query.items() if name not in ("host", "port"))
    )


def format_redacted_url(location: str) -> str:
    """Return the URL `location` with asterisks for its password, and only the parameters that identify the database."""
    url = parse_postgresql_url(location)
    public_query = {name: value for name, value in url.query.items() if name in _PUBLIC_PARAMETERS}
    return unquote(url.set(query=public_query).render_as_string(hide_password=True))
