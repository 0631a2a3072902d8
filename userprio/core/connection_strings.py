"""Recognizing URLs and libpq connection strings, so that one is never used as a file name or repeated in a message.

The patterns include malformed forms, in which a password cannot be located. Such text is therefore not printed at all.
"""

lazy import re

_PASSWORD_PARAMETER_PATTERN = r"\b(?:(?:ssl)?password|pgpassword|passwd|pwd)\s*=(?!=|[?!]=)"
_POSTGRESQL_SCHEME_PATTERN = r"postgres\w*(?:\+\w+)?(?::|//)"
_LIBPQ_KEYWORD_PATTERN = r"(?:host|hostaddr|port|dbname|database|server|user|passfile|service|ssl\w+|connect_timeout)"


def is_connection_string(text: str) -> bool:
    """Return whether `text` resembles a URL or a libpq connection string, even a mistyped one, rather than a path."""
    pattern = (
        rf"://|{_PASSWORD_PARAMETER_PATTERN}|\bdbname\s*="
        rf"|^[\s\"']*(?:{_POSTGRESQL_SCHEME_PATTERN}|{_LIBPQ_KEYWORD_PATTERN}\s*=)"
        r"|(?:^|//|:/|^postgres\w*/)[^/]*:.*@"  # USER:PASSWORD@ after a mistyped or missing scheme.
    )
    return any(character in text for character in ":=") and re.search(pattern, text, re.I | re.S) is not None


def may_contain_password(argument: str) -> bool:
    """Return whether `argument` is a PostgreSQL URL, a URL with credentials, or has a password parameter.

    Unlike `is_connection_string`, this is false for expressions, times and HTCondor's names and addresses.
    """
    pattern = (
        rf"^[\s\"']*[^\s\"']*(?:{_POSTGRESQL_SCHEME_PATTERN}/|[:/]/[^/]*:.*@)"
        r"|^(?:-[\w-]+=)?\w[\w.@-]*:[^\s/]*@[^\s/]+/"  # A URL without its scheme.
        rf"|^[\s\"']*[^\"']*{_PASSWORD_PARAMETER_PATTERN}"
        rf"|^\s*{_LIBPQ_KEYWORD_PATTERN}\s*=(?![=?!]).*{_PASSWORD_PARAMETER_PATTERN}"
    )
    # The first test spares most command lines the compilation of the pattern.
    has_marker = any(marker in argument.lower() for marker in ("@", "=", "postgres"))
    return has_marker and re.search(pattern, argument, re.I | re.S) is not None
