"""ClassAd values as Python values, and their conversion to text and JSON."""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Expr(NamedTuple):
    """The unparsed text of a ClassAd value that is not a string, a number or a boolean."""

    text: str


type ClassAdValue = str | int | float | bool | Expr
type Ad = dict[str, ClassAdValue]
type EvaluatorFunction = Callable[[str, Mapping[str, ClassAdValue]], ClassAdValue]
"""Evaluates an expression in the scope of the given attributes. A syntax error gives `CLASSAD_ERROR`."""

CLASSAD_UNDEFINED = Expr("undefined")
CLASSAD_ERROR = Expr("error")

_QUOTED_NUMBER_PATTERN = re.compile(
    r"\s*[+-]?(?:(?P<integer>[0-9]{1,18})|(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)\s*"
)


def format_classad_value(value: ClassAdValue) -> str:
    """Return `value` as HTCondor's `-long` format prints it."""
    if isinstance(value, str):
        return '"' + value.replace('"', '\\"') + '"'
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, Expr):
        return value.text
    if math.isnan(value):
        return 'real("NaN")'
    if math.isinf(value):
        return f'real("{value:G}")'
    text = f"{value:.16G}"
    if "." in text or "E" in text:
        return text
    return text + ".0"


def to_number(value: ClassAdValue | None) -> float | None:
    """Return `value` if it is an int or a float, or None for anything else, including a boolean."""
    return value if type(value) is float or type(value) is int else None


def unquote_number(value: ClassAdValue) -> ClassAdValue:
    """Return the number that the string `value` spells, or else `value`. Apply it only to numeric attributes."""
    if isinstance(value, str) and (match := _QUOTED_NUMBER_PATTERN.fullmatch(value)):
        return int(value.strip()) if match["integer"] else float(value.strip())
    return value


def is_classad_true(value: ClassAdValue) -> bool:
    """Return whether a constraint that evaluates to `value` matches its ad."""
    return isinstance(value, int | float) and value != 0


def to_json_value(value: ClassAdValue) -> str | float | None:
    """Return `value` as in HTCondor's JSON: None for `undefined`, and `/Expr(...)/` for an expression."""
    if value == CLASSAD_UNDEFINED:
        return None
    if isinstance(value, Expr) or (isinstance(value, float) and not math.isfinite(value)):
        return f"/Expr({format_classad_value(value)})/"
    return value
