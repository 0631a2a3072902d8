"""Typed columns of ad attributes. Each attribute is parsed, and evaluated if necessary, on demand."""

from collections.abc import Sequence

import numpy as np

from userprio.condor.expressions import AttributeLookup, resolve_value
from userprio.condor.formats.raw_table import RawAdTable, RawColumn, factorize_raw_columns
from userprio.core.arrays import UNKNOWN, Floats, Ints, Mask, is_unknown, keep_where
from userprio.core.classad_values import CLASSAD_UNDEFINED, ClassAdValue, Expr, to_number, unquote_number

_MAX_MAGNITUDE = 1e300

type _ValueCombination = tuple[ClassAdValue, ...]


class AdTable:
    """The ads of `raw_table`, with case-insensitive attribute names.

    Set `limit_complexity` for job ads, whose expressions any submitter can write; see `resolve_value`.
    """

    def __init__(self, raw_table: RawAdTable, limit_complexity: bool = False) -> None:
        self.raw_table = raw_table
        self.ad_count = raw_table.ad_count
        self._limit_complexity = limit_complexity

    def get_column(self, name: str) -> RawColumn:
        """Return the unparsed values of the attribute `name`."""
        return self.raw_table.get_column(name.lower())

    def has_attribute(self, name: str) -> Mask:
        """Return which ads have the attribute `name`."""
        return self.get_column(name).is_present

    def build_lookup(self, ad_index: int) -> AttributeLookup:
        """Return a function that looks up the unevaluated attributes of the ad at `ad_index`."""
        find_raw_value, parse_value = self.raw_table.find_raw_value, self.raw_table.parse_value

        def find_value(name: str) -> ClassAdValue | None:
            raw_value = find_raw_value(ad_index, name)
            return parse_value(raw_value) if raw_value else None

        return find_value

    def evaluate_attribute(self, ad_index: int, name: str) -> ClassAdValue:
        """Return the evaluated attribute `name` of the ad at `ad_index`."""
        lookup = self.build_lookup(ad_index)
        return resolve_value(lookup(name.lower()), lookup, self._limit_complexity)

    def get_numbers(self, name: str, should_evaluate: Mask | bool = True) -> Floats:
        """Return the attribute `name` where it is a number, quoted or not, and NaN elsewhere.

        An expression is evaluated in the ads that `should_evaluate` selects, and is NaN in the others.
        """
        column = self.get_column(name)
        is_present = column.is_present
        if not is_present.any():
            return np.full(self.ad_count, UNKNOWN)
        numbers = self.raw_table.get_numbers(name.lower())
        unparsed_indices = np.flatnonzero(is_present & is_unknown(numbers))
        if not len(unparsed_indices):
            return numbers
        unique_indices, inverse_indices = factorize_raw_columns(
            [RawColumn(column.buffer, column.start_offsets[unparsed_indices], column.end_offsets[unparsed_indices])]
        )
        values = list(map(self.raw_table.parse_value, column.take_values(unparsed_indices[unique_indices])))
        numbers[unparsed_indices] = np.array([_convert_to_float(value) for value in values])[inverse_indices]
        is_expression = np.array([_needs_evaluation(value) for value in values])[inverse_indices]
        is_selected = np.broadcast_to(should_evaluate, self.ad_count)[unparsed_indices]
        for ad_index in unparsed_indices[is_expression & is_selected].tolist():
            numbers[ad_index] = _convert_to_float(self.evaluate_attribute(ad_index, name))
        return numbers

    def get_bounded_numbers(self, name: str, maximum: float, should_evaluate: Mask | bool = True) -> Floats:
        """Return `get_numbers` for `name` where it is from 0 to `maximum`, and NaN elsewhere."""
        numbers = self.get_numbers(name, should_evaluate)
        return keep_where(numbers, (numbers >= 0) & (numbers <= maximum))

    def factorize_attributes(self, names: Sequence[str]) -> tuple[list[_ValueCombination], Ints]:
        """Return the combinations of evaluated values of the attributes `names`, and each ad's index into them."""
        columns = [self.get_column(name) for name in names]
        if not any(column.is_present.any() for column in columns):
            return [(CLASSAD_UNDEFINED,) * len(names)], np.zeros(self.ad_count, np.int64)
        unique_indices, combination_indices = factorize_raw_columns(columns)
        value_columns = [self._parse_values(column, unique_indices) for column in columns]
        combinations = list(zip(*value_columns, strict=True))
        if any(map(_needs_evaluation, set().union(*value_columns))):
            return self._evaluate_combinations(combinations, combination_indices)
        return combinations, combination_indices

    def _evaluate_combinations(
        self, combinations: list[_ValueCombination], combination_indices: Ints
    ) -> tuple[list[_ValueCombination], Ints]:
        """Evaluate the expressions in `combinations` for each ad, as their values may differ, and factorize again."""
        has_expression = np.array([any(map(_needs_evaluation, combination)) for combination in combinations])
        index_by_key: dict[tuple[object, ...], int] = {}
        for ad_index in np.flatnonzero(has_expression[combination_indices]).tolist():
            lookup, combination = self.build_lookup(ad_index), combinations[combination_indices[ad_index]]
            values = tuple(resolve_value(value, lookup, self._limit_complexity) for value in combination)
            # 1, 1.0 and True are equal in Python, so the types are part of the key.
            combination_indices[ad_index] = index_by_key.setdefault((*values, *map(type, values)), len(combinations))
            if combination_indices[ad_index] == len(combinations):
                combinations.append(values)
        used_indices, combination_indices = np.unique(combination_indices, return_inverse=True)
        return [combinations[index] for index in used_indices.tolist()], combination_indices

    def _parse_values(self, column: RawColumn, ad_indices: Ints) -> list[ClassAdValue]:
        """Return the unevaluated values of `column` at `ad_indices`. A missing value is `undefined`."""
        raw_values = column.take_values(ad_indices)
        parsed_values = {raw_value: self.raw_table.parse_value(raw_value) for raw_value in set(raw_values) if raw_value}
        return [parsed_values.get(raw_value, CLASSAD_UNDEFINED) for raw_value in raw_values]


def _needs_evaluation(value: ClassAdValue) -> bool:
    return type(value) is Expr and value != CLASSAD_UNDEFINED


def _convert_to_float(value: ClassAdValue) -> float:
    """Return `value` clamped to `_MAX_MAGNITUDE`, or NaN if it is not a number."""
    number = to_number(unquote_number(value))
    if number is None:
        return UNKNOWN
    return float(min(max(number, -_MAX_MAGNITUDE), _MAX_MAGNITUDE))
