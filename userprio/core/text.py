"""Formatting of numbers, durations and lists for sentences, line wrapping, and escaping of untrusted text."""

import re
from collections.abc import Sequence
lazy import textwrap

_DURATION_UNITS = ((86_400, "days", "d"), (3_600, "hours", "h"), (60, "minutes", "min"))
"""The seconds, name and symbol of each unit above a second, largest first."""
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Control characters, line separators and bidirectional overrides."""
_HALF_UP_OFFSET = 1e-8
"""Added to a magnitude before rounding. An exact half, such as 1.005, can be slightly lower in floating point."""


def format_decimals(values: Sequence[float], format_spec: str) -> list[str]:
    """Return each of `values` in `format_spec`. With two decimals, a half is rounded away from zero, as for money."""
    if not format_spec.endswith(".2f"):
        return [format(value, format_spec) for value in values]
    return [format(value - _HALF_UP_OFFSET if value < 0 else value + _HALF_UP_OFFSET, format_spec) for value in values]


def format_decimal(value: float, format_spec: str = ",.2f") -> str:
    """Return `format_decimals` of one `value`."""
    [text] = format_decimals([value], format_spec)
    return text


def format_number(value: float) -> str:
    """Return `value` with up to two decimals, or with two significant digits if it is below 0.01."""
    if 0 < abs(value) < 0.01:
        return f"{value:.2g}"
    return format_decimal(value).rstrip("0").rstrip(".")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which is pluralized with an "s" unless `count` is 1."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def format_duration(seconds: float, *, is_abbreviated: bool = False, is_signed: bool = False) -> str:
    """Return `seconds` in the largest unit of which it has at least 2, such as "90 minutes" or "2.5 days".

    `is_abbreviated` gives the form for table cells, such as "2.0 h". `is_signed` puts a plus sign before a
    duration that is not negative.
    """
    sign = "+" if is_signed else ""
    prefix = sign if seconds >= 0 else ""
    for unit_seconds, unit_name, unit_symbol in _DURATION_UNITS:
        if abs(seconds) >= 2 * unit_seconds:
            value = seconds / unit_seconds
            if is_abbreviated:
                return f"{value:{sign},.1f} {unit_symbol}"
            return f"{prefix}{format_number(round(value, 1))} {unit_name}"
    if is_abbreviated:
        return f"{seconds:{sign}z.0f} s"
    value = round(seconds, 1)
    return f"{prefix}{format_number(value)} {'second' if abs(value) == 1 else 'seconds'}"


def escape_terminal(text: str) -> str:
    """Return `text` with its control characters replaced by Python escape sequences."""
    if text.isprintable():
        return text
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_spreadsheet(text: str) -> str:
    """Return `escape_terminal` of `text`, prefixed with an apostrophe if a spreadsheet would parse it as a formula."""
    text = escape_terminal(text)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text


def escape_markdown(text: str) -> str:
    """Return `text` with its Markdown and HTML syntax escaped. An underscore inside a word needs no escape."""
    escaped_text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_terminal(text))
    return escaped_text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def format_list(items: Sequence[str], *, max_items: int = 5, separator: str = ", ") -> str:
    """Join the first `max_items` of `items` with `separator`, and append the count of the rest."""
    text = separator.join(items[:max_items])
    omitted_count = len(items) - max_items
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def wrap_text(text: str, width: int | None, *, hanging_indent: int = 2) -> list[str]:
    """Break `text` at spaces into lines of at most `width` characters; None is no limit. Words are never broken.

    Continuation lines are indented by `hanging_indent` spaces more than `text` itself.
    """
    if width is None or len(text) <= width:
        return [text]
    indent = " " * (len(text) - len(text.lstrip()) + hanging_indent)
    return textwrap.wrap(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False) or [""]
