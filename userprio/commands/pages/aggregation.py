"""Aggregate usage that was loaded once, for any table or chart of any page."""

import functools
import itertools
from collections.abc import Sequence

from userprio.core.arrays import Floats
from userprio.core.groups import ROOT_GROUP
from userprio.core.report import Row
from userprio.query.metrics import SLOT_HOURS_METRIC, USAGE_METRICS
from userprio.query.usage_reader import UsageResult

ALL_KEYS_LABEL = "all"
_DIRECT_USAGE_PREFIX = " "
"""Marks the label of a group's usage excluding its subgroups. No group name contains it."""


type KeyLabels = Sequence[str | None]
"""For each key of a breakdown, the label of its row, or None to exclude it."""


class UsageAggregator:
    """Aggregate one `UsageResult` by any labeling of its keys.

    The methods that take groups require the group as the first dimension. They compare names in lower case, because the
    spelling may change between configurations.
    """

    def __init__(self, usage_result: UsageResult) -> None:
        self.usage_result, self._keys = usage_result, list(usage_result.breakdown.key_index.keys)
        self._labels_by_dimension: dict[int, list[str]] = {}

    def get_dimension_labels(self, dimension_index: int) -> list[str]:
        """Return each key's value in dimension `dimension_index`, or "" if the attribute is not set."""
        if dimension_index not in self._labels_by_dimension:
            self._labels_by_dimension[dimension_index] = [_format_label(key[dimension_index][1]) for key in self._keys]
        return self._labels_by_dimension[dimension_index]

    @functools.cached_property
    def _group_paths(self) -> list[list[str]]:
        """The lower-case group names from the root to each key's group."""
        groups = self.usage_result.breakdown.tree.breadth_first_groups
        path_by_group = {group.name: [ancestor.name.lower() for ancestor in group.path] for group in groups}
        return [path_by_group.get(group_name, []) for group_name in self.get_dimension_labels(0)]

    def map_keys_to_subtrees(self, group_names: Sequence[str]) -> KeyLabels:
        """Label each key with the one of `group_names` whose subtree contains it. The root matches only itself."""
        name_by_lowercase = {group_name.lower(): group_name for group_name in group_names}

        def find_subtree(path: list[str]) -> str | None:
            candidate_names = path[1:] or path
            return next((name_by_lowercase[name] for name in candidate_names if name in name_by_lowercase), None)

        return list(map(find_subtree, self._group_paths))

    def select_key_labels(self, group_names: Sequence[str], dimension_index: int | None = None) -> KeyLabels:
        """Label the keys in the subtrees of `group_names`, or all keys if it is empty.

        The label is the value in dimension `dimension_index`, or `ALL_KEYS_LABEL` if that is None.
        """
        labels = (
            [ALL_KEYS_LABEL] * len(self._keys)
            if dimension_index is None
            else self.get_dimension_labels(dimension_index)
        )
        if not group_names:
            return labels
        return filter_key_labels(labels, self.map_keys_to_subtrees(group_names))

    def compute_metrics_by_label(self, labels: KeyLabels) -> dict[str, Row]:
        """Return the metrics of each distinct value of `labels`. The usage must have exactly one interval."""
        distinct_labels, metric_inputs = self.usage_result.breakdown.group_by(labels)
        columns = {metric.key: metric.compute_values(metric_inputs) for metric in USAGE_METRICS}
        return {
            label: {key: column[row_index] for key, column in columns.items()}
            for row_index, label in enumerate(distinct_labels)
        }

    def compute_slot_hours_by_interval(self, labels: KeyLabels) -> dict[str, Floats]:
        """Return the slot hours in each interval, for each distinct value of `labels`."""
        distinct_labels, metric_inputs = self.usage_result.breakdown.group_by(labels)
        slot_hours = SLOT_HOURS_METRIC.compute(metric_inputs).reshape(
            len(self.usage_result.intervals), len(distinct_labels)
        )
        return dict(zip(distinct_labels, slot_hours.T, strict=True))

    def get_subtree_metrics(self, group_name: str) -> Row | None:
        """Return the metrics of `group_name` including its subgroups, or None if it has no usage."""
        return self._metrics_by_group.get(group_name.lower())

    def get_direct_metrics(self, group_name: str) -> Row | None:
        """Return the metrics of `group_name` excluding its subgroups, or None if it has no usage."""
        return self._metrics_by_group.get(_DIRECT_USAGE_PREFIX + group_name.lower())

    @functools.cached_property
    def _metrics_by_group(self) -> dict[str, Row]:
        """The subtree metrics and the direct metrics of every group.

        Each pass sorts all waits, so one pass computes both the subtree metrics of a level and the direct metrics of
        the level above.
        """
        paths = list(map(_append_direct_usage_label, self._group_paths))
        labels_by_level = list(itertools.zip_longest(*paths))[:-1]
        metrics_by_group: dict[str, Row] = {}
        for labels in labels_by_level:
            metrics_by_group |= self.compute_metrics_by_label(labels)
        # The last level needs no pass, because the deepest groups have only direct usage.
        deepest_names = {path[-2] for path in paths if len(path) > len(labels_by_level)}
        return metrics_by_group | {_DIRECT_USAGE_PREFIX + name: metrics_by_group[name] for name in deepest_names}

    def compute_total_metrics(self, group_names: Sequence[str]) -> Row | None:
        """Return the combined metrics of the subtrees of `group_names`, or of the whole pool if it is empty."""
        if not group_names:
            return self.get_subtree_metrics(ROOT_GROUP)
        if len(group_names) > 1 or ROOT_GROUP in group_names:
            return self.compute_metrics_by_label(self.select_key_labels(group_names)).get(ALL_KEYS_LABEL)
        return self.get_subtree_metrics(group_names[0])


def filter_key_labels(labels: KeyLabels, filter_labels: KeyLabels) -> KeyLabels:
    """Return `labels`, with None for each key whose entry in `filter_labels` is None."""
    return [None if filter_label is None else label for label, filter_label in zip(labels, filter_labels, strict=True)]


def _format_label(value: object) -> str:
    return "" if value is None else str(value)


def _append_direct_usage_label(path: list[str]) -> list[str]:
    if not path:
        return []
    return [*path, _DIRECT_USAGE_PREFIX + path[-1]]
