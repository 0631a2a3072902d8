"""Build the rows of a page's group tables from usage metrics and quota metrics.

A `group_names` parameter holds the groups of one page. An empty sequence selects the whole pool.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from userprio.commands.pages.model import PageTableRow
from userprio.commands.pages.quotas import NullPageQuotas, PageQuotas
from userprio.commands.pages.tables import UsageTables
from userprio.core.groups import NO_GROUP_LABEL, ROOT_GROUP, GroupNode, GroupTree


class GroupRowBuilder:
    """Combine usage metrics and quota metrics into the rows of the group tables."""

    def __init__(
        self,
        tree: GroupTree,
        usage_tables: UsageTables,
        quotas: PageQuotas | NullPageQuotas,
        color_by_group: Mapping[str, int],
    ) -> None:
        self._tree, self._usage_tables, self._quotas, self._color_by_group = tree, usage_tables, quotas, color_by_group

    def build_total_row(self, group_names: Sequence[str]) -> PageTableRow:
        """Return the row of the combined subtrees of `group_names`."""
        name = ", ".join(map(_format_group_name, group_names))
        metrics = self._usage_tables.compute_total_metrics(group_names) | self._quotas.compute_metrics(group_names)
        return PageTableRow(name, metrics, color_index=self._color_by_group.get(name.lower()))

    def build_group_row(self, group: GroupNode, indent_level: int = 0) -> PageTableRow:
        """Return the row of the subtree of `group`."""
        metrics = self._usage_tables.get_subtree_metrics(group.name) | self._quotas.compute_metrics([group.name])
        return PageTableRow(group.name, metrics, indent_level, self._color_by_group.get(group.name.lower()))

    def iter_group_rows(self, group_names: Sequence[str], displayed_names: Collection[str]) -> Iterator[PageTableRow]:
        """Yield the rows of `displayed_names` depth first. The rows of each level sum to their parent's row."""
        if len(group_names) == 1 and group_names[0] != ROOT_GROUP:
            yield from self._iter_descendant_rows(self._tree.resolve_group(group_names[0]), displayed_names, 1)
            return
        top_level_groups = [group for group in self._get_top_level_groups(group_names) if group.name in displayed_names]
        for group in top_level_groups:
            yield self.build_group_row(group, 1)
            yield from self._iter_descendant_rows(group, displayed_names, 2)
        includes_ungrouped = not group_names or ROOT_GROUP in group_names
        if top_level_groups and includes_ungrouped and self._usage_tables.has_direct_usage(ROOT_GROUP):
            yield PageTableRow(
                NO_GROUP_LABEL,
                self._usage_tables.get_direct_metrics(ROOT_GROUP) | self._quotas.compute_metrics([ROOT_GROUP]),
                1,
            )

    def _get_top_level_groups(self, group_names: Sequence[str]) -> Sequence[GroupNode]:
        if not group_names:
            return self._tree.root.children
        return [self._tree.resolve_group(group_name) for group_name in group_names if group_name != ROOT_GROUP]

    def _iter_descendant_rows(
        self, group: GroupNode, displayed_names: Collection[str], indent_level: int
    ) -> Iterator[PageTableRow]:
        children = [child for child in group.children if child.name in displayed_names]
        for child in children:
            yield self.build_group_row(child, indent_level)
            yield from self._iter_descendant_rows(child, displayed_names, indent_level + 1)
        if children and self._usage_tables.has_direct_usage(group.name):
            yield PageTableRow(
                f"({group.name} itself)", self._usage_tables.get_direct_metrics(group.name), indent_level
            )


def _format_group_name(group_name: str) -> str:
    return NO_GROUP_LABEL if group_name == ROOT_GROUP else group_name
