"""Conversion of knob text to numbers and booleans, by the negotiator's rules."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from userprio.core.classad_values import EvaluatorFunction

_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_BOOLEAN_VALUES = frozendict(true=1.0, false=0.0)
_MAX_QUOTED_VALUE_LENGTH = 80


class ConfigError(NamedTuple):
    """An invalid knob value, on which the negotiator exits."""

    knob: str
    group: str | None
    message: str
    remedy: str


class KnobReader:
    """Case-insensitive access to knobs whose macros are already expanded.

    An empty value counts as unset. Parsing an invalid value appends to `errors` instead of raising, so that one run
    reports all of them.
    """

    def __init__(self, knobs: Mapping[str, str], evaluate: EvaluatorFunction, locations: Mapping[str, str]) -> None:
        self.knobs = {knob: text for knob, text in knobs.items() if text.strip()}
        self.evaluate = evaluate
        self.errors: list[ConfigError] = []
        self._locations = {knob.upper(): location for knob, location in locations.items()}
        self._text_by_knob = {knob.upper(): text.strip() for knob, text in self.knobs.items()}

    def get_text(self, knob: str) -> str:
        """Return the text of `knob`, or "" if it is unset."""
        return self._text_by_knob.get(knob.upper(), "")

    def get_location(self, knob: str) -> str | None:
        """Return the file and line, or the option, that set `knob`."""
        return self._locations.get(knob.upper())

    def evaluate_knob(self, knob: str) -> float | None:
        """Return the value of `knob`, or None if it is unset or evaluates to neither a number nor a boolean."""
        text = self.get_text(knob)
        return self._evaluate_text(text) if text else None

    def _evaluate_text(self, text: str) -> float | None:
        # Literals are parsed here, so that most runs never load the ClassAd library.
        if _NUMBER_PATTERN.fullmatch(text):
            return float(text)
        if text.lower() in _BOOLEAN_VALUES:
            return _BOOLEAN_VALUES[text.lower()]
        value = self.evaluate(text, {})
        return float(value) if isinstance(value, int | float) else None

    def _parse_number(
        self, knob: str, maximum: float, expected: str, group_name: str | None = None, minimum: float = 0
    ) -> float:
        """Return the value of `knob`, or 0 if it is unset or invalid. `expected` describes a valid value."""
        text = self.get_text(knob)
        if not text:
            return 0.0
        value = self._evaluate_text(text)
        if value is not None and minimum <= value <= maximum and math.isfinite(value):
            return value
        self._add_error(knob, group_name, expected)
        return 0.0

    def _parse_boolean(self, knob: str, default: bool, group_name: str | None = None) -> bool:
        """Return the value of `knob`, or `default` if it is unset or invalid."""
        text = self.get_text(knob)
        if not text:
            return default
        value = self._evaluate_text(text)
        if value is not None:
            return bool(value)
        self._add_error(knob, group_name, "true or false")
        return default

    def _parse_priority_factor(self, knob: str, default: float) -> float:
        """Return the leading number of `knob`, at least 1, or `default` if there is none.

        The negotiator does not evaluate these knobs, so `10*50` is 10.
        """
        match = _NUMBER_PATTERN.match(self.get_text(knob))
        return max(1.0, float(match[0])) if match else default

    def _add_error(self, knob: str, group_name: str | None, expected: str) -> None:
        text, remedy = self.get_text(knob), f"write {expected}"
        if "#" in text:
            remedy += ", and put the comment on a line of its own"
        message = f"{knob} is {text[:_MAX_QUOTED_VALUE_LENGTH]}, which stops the negotiator"
        self.errors.append(ConfigError(knob, group_name, message, remedy))
