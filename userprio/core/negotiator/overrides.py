"""The what-if options `--config`, `--set` and `--pool-size`, and descriptions of what they change."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from userprio.core.arguments import PoolSizeOverride, parse_assignments
from userprio.core.errors import CallError, format_suggestion
from userprio.core.negotiator.config import (
    DYNAMIC_QUOTA_PREFIX,
    POOL_KNOBS,
    STATIC_QUOTA_PREFIX,
    GroupKnob,
    NegotiatorConfig,
    get_negotiator_local_name,
    is_supported_knob,
    parse_group_knob,
    suggest_knob_name,
)
from userprio.core.text import format_list, format_number
lazy from userprio.core.negotiator.allocation import assign_quotas

UNCHANGED_QUOTAS_NOTE = "No group's quota changes."
_MAX_LISTED_CHANGES = 8
_MAX_VALUE_LENGTH = 60
_QUOTA_TOLERANCE = 1e-9


class ConfigOverride(NamedTuple):
    """The values of `--config`, `--set` and `--pool-size`, which replace the stored or live ones."""

    assignments: Mapping[str, str] = frozendict()
    """The knobs of `--set`."""
    file_config: NegotiatorConfig | None = None
    """The configuration of `--config`, as written."""
    overridden_file_config: NegotiatorConfig | None = None
    """`file_config` with `assignments` parsed as further lines, so that macros expand to the new values."""
    pool_size: PoolSizeOverride | None = None

    @classmethod
    def from_config(cls, config: NegotiatorConfig | None) -> ConfigOverride:
        """Return the override that replaces every configuration with `config`, or changes nothing if that is None."""
        return cls(file_config=config, overridden_file_config=config)

    @property
    def has_config_changes(self) -> bool:
        """Whether `--config` or `--set` was given."""
        return bool(self.assignments or self.overridden_file_config)

    @property
    def has_changes(self) -> bool:
        """Whether the configuration or the pool size is overridden."""
        return self.has_config_changes or self.pool_size is not None

    def apply(self, config: NegotiatorConfig) -> NegotiatorConfig:
        """Return the configuration to use instead of the stored or live `config`; `config` itself if unchanged."""
        return self.overridden_file_config or config.apply_overrides(self.assignments)

    def apply_to_pool_size(self, pool_size: float | None) -> float | None:
        """Return the size to use instead of the stored or live `pool_size`. None is unknown."""
        return self.pool_size.apply(pool_size) if self.pool_size else pool_size

    def validate_assignments(self, overridden_configs: list[NegotiatorConfig]) -> None:
        """Raise `CallError` for a `--set` knob that the negotiator would ignore in all of `overridden_configs`."""
        for knob, value in self.assignments.items():
            if group_knob := parse_group_knob(knob):
                _validate_group_assignment(knob, group_knob, value, overridden_configs)
            elif knob.upper() not in POOL_KNOBS and not self._is_macro(knob):
                hint = _format_knob_suggestion(knob, overridden_configs[-1])
                raise CallError(f"--set: {knob} is not a knob that affects quotas{hint}")

    def _is_macro(self, knob: str) -> bool:
        """Return whether the `--config` files define `knob`, or another assignment refers to it."""
        if self.file_config is None:
            return False
        is_referenced = any(f"({knob.upper()}" in value.upper() for value in self.assignments.values())
        return is_referenced or self.file_config.get_location(knob) is not None


NO_OVERRIDE = ConfigOverride()


def parse_knob_assignments(
    assignments: Mapping[str, object] | Iterable[str], negotiator_name: str | None = None
) -> dict[str, str]:
    """Return the `--set` `assignments` by knob, without the prefix `NEGOTIATOR.` or that of `negotiator_name`."""
    value_by_knob = parse_assignments("--set", assignments, "GROUP_QUOTA_physics=200")
    for knob, value in value_by_knob.items():
        if not re.fullmatch(r"[\w.]+", knob, re.ASCII):
            raise CallError(f"--set: invalid knob name {knob!r}; expected only letters, digits, underscores and dots")
        if "\n" in value:
            raise CallError(f"--set: the value of {knob} contains a newline; expected one line")
    prefix_pattern = rf"(?i)^(NEGOTIATOR|{get_negotiator_local_name(negotiator_name)})\."
    return {re.sub(prefix_pattern, "", knob): value for knob, value in value_by_knob.items()}


def _validate_group_assignment(knob: str, group_knob: GroupKnob, value: str, configs: list[NegotiatorConfig]) -> None:
    """Raise `CallError` if no configuration has the knob's group, or if a static quota overrides the knob in all."""
    group_name = group_knob.group
    configs_with_group = [config for config in configs if config.tree.find_group(group_name)]
    if not configs_with_group:
        configs[-1].tree.resolve_group(group_name, option_name="--set")  # Raises, with a suggestion.
    static_knob = STATIC_QUOTA_PREFIX + group_name
    is_always_static = all(config.get_text(static_knob) for config in configs_with_group)
    if group_knob.prefix == DYNAMIC_QUOTA_PREFIX and value and is_always_static:
        raise CallError(f"--set: the static quota of {group_name} overrides {knob}; add --set {static_knob}=")


def _format_knob_suggestion(knob: str, config: NegotiatorConfig) -> str:
    """Return the end of an error message that suggests valid knobs similar to `knob`."""
    candidates = [*POOL_KNOBS, *filter(parse_group_knob, config.knobs)]
    if suggested_knob := suggest_knob_name(knob):
        candidates = [suggested_knob]
    return format_suggestion(knob, candidates) or "; expected a knob such as GROUP_QUOTA_<group>"


def format_knob_changes(
    old_config: NegotiatorConfig, new_config: NegotiatorConfig, assigned_knobs: Collection[str] = ()
) -> str:
    """List the old and new values of `assigned_knobs`, and of every other supported knob that differs."""
    spelling_by_uppercase = {
        knob.upper(): knob for knob in reversed([*assigned_knobs, *new_config.knobs, *old_config.knobs])
    }
    listed_knobs = [knob.upper() for knob in assigned_knobs]
    listed_knobs += sorted(
        knob
        for knob in spelling_by_uppercase
        if knob not in listed_knobs and _is_knob_changed(knob, old_config, new_config)
    )
    if not listed_knobs:
        return "the settings that were in force"
    descriptions = [_format_knob_change(spelling_by_uppercase[knob], old_config, new_config) for knob in listed_knobs]
    return format_list(descriptions, max_items=_MAX_LISTED_CHANGES)


def _is_knob_changed(knob: str, old_config: NegotiatorConfig, new_config: NegotiatorConfig) -> bool:
    return is_supported_knob(knob) and old_config.get_text(knob).lower() != new_config.get_text(knob).lower()


def _format_knob_change(knob: str, old_config: NegotiatorConfig, new_config: NegotiatorConfig) -> str:
    old_value, new_value = _format_knob_value(old_config, knob), _format_knob_value(new_config, knob)
    if old_value == new_value:
        return f"{knob} = {new_value} (as it was)"
    return f"{knob} = {new_value} (was {old_value})"


def _format_knob_value(config: NegotiatorConfig, knob: str) -> str:
    value = config.get_text(knob) or "unset"
    if len(value) > _MAX_VALUE_LENGTH:
        return value[:_MAX_VALUE_LENGTH] + "..."
    return value


def format_quota_changes(
    old_config: NegotiatorConfig, old_pool_size: float, new_config: NegotiatorConfig, new_pool_size: float
) -> str:
    """Return a sentence with the subtree quotas that differ after the negotiator's rescaling, largest change first."""
    old_quotas = _compute_subtree_quotas(old_config, old_pool_size)
    new_quotas = _compute_subtree_quotas(new_config, new_pool_size)
    name_by_key = {name.lower(): name for name in [*old_config.tree.names[1:], *new_config.tree.names[1:]]}
    quota_deltas = {key: abs(new_quotas.get(key, 0) - old_quotas.get(key, 0)) for key in name_by_key}
    changed_keys = sorted(
        (key for key in name_by_key if quota_deltas[key] > _QUOTA_TOLERANCE),
        key=lambda key: -round(quota_deltas[key], 6),
    )
    if not changed_keys:
        return UNCHANGED_QUOTAS_NOTE
    descriptions = [
        f"{name_by_key[key]} {format_number(new_quotas.get(key, 0))} (was {format_number(old_quotas.get(key, 0))})"
        for key in changed_keys
    ]
    return f"After rescaling, the quotas in slots are: {format_list(descriptions, max_items=_MAX_LISTED_CHANGES)}."


def _compute_subtree_quotas(config: NegotiatorConfig, pool_size: float) -> dict[str, float]:
    """Return each group's subtree quota in slots, by lowercase group name."""
    return {name.lower(): quotas.subtree_quota for name, quotas in assign_quotas(config, pool_size).items()}
