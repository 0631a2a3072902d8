"""The declaration of a reported quantity, from which every output format is derived."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from userprio.core.arrays import Floats, coalesce, is_unknown
from userprio.core.errors import CallError, format_suggestion
from userprio.core.report import Column


class Metric[InputsT](NamedTuple):
    """A quantity that is computed from summed inputs.

    A subtotal is never a sum of the metric's values: it is computed again from the subtotal's inputs.
    """

    key: str
    heading: str | None
    format_spec: str
    compute: Callable[[InputsT], Floats]
    compute_unknown_fraction: Callable[[InputsT], Floats] | None = None
    """Returns the fraction of each row's time for which the metric is unknown."""
    display_name: str = ""

    @property
    def column(self) -> Column:
        """The report column that holds the metric."""
        return Column(self.key, self.heading, self.format_spec)

    def compute_values(self, inputs: InputsT) -> list[Any]:
        """Return the metric for each row of `inputs` as a Python number, or None where it is unknown."""
        return convert_column_to_list(self.compute(inputs), self.column.is_integer)


def convert_column_to_list(column: Floats, is_integer: bool = False) -> list[Any]:
    """Return `column` as a list of floats, or of ints if `is_integer`, with None for NaN."""
    is_unknown_mask = is_unknown(column)
    values: NDArray[Any] = column
    if is_integer:
        values = coalesce(column, 0).astype(np.int64)
    if is_unknown_mask.any():
        values = np.where(is_unknown_mask, np.array(None), values)
    return list(values.tolist())


def select_columns_by_key[ColumnT](
    option_name: str, keys: Iterable[str], column_by_key: Mapping[str, ColumnT]
) -> list[ColumnT]:
    """Return the columns or metrics that `keys` name, without duplicates. Letter case and `-` for `_` are ignored."""
    selected_keys = list(dict.fromkeys(key.strip().lower().replace("-", "_") for key in keys))
    for key in selected_keys:
        if key not in column_by_key:
            hint = format_suggestion(key, column_by_key) or f"; choose from {', '.join(column_by_key)}"
            raise CallError(f"{option_name}: there is no column {key}{hint}")
    return [column_by_key[key] for key in selected_keys]
