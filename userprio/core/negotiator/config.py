"""The negotiator's configuration: the supported knobs and their parsed values."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple
lazy import difflib

from userprio.core.classad_values import EvaluatorFunction
from userprio.core.errors import CallError, Error
from userprio.core.groups import NICE_USER_GROUP, ROOT_GROUP, GroupTree, parse_group_prefix
from userprio.core.jobs.accounts import Account
from userprio.core.negotiator.knob_reader import KnobReader

STATIC_QUOTA_PREFIX = "GROUP_QUOTA_"
DYNAMIC_QUOTA_PREFIX = "GROUP_QUOTA_DYNAMIC_"
ACCEPT_SURPLUS_PREFIX = "GROUP_ACCEPT_SURPLUS_"
AUTOREGROUP_PREFIX = "GROUP_AUTOREGROUP_"
PRIO_FACTOR_PREFIX = "GROUP_PRIO_FACTOR_"
GROUP_KNOB_PREFIXES = (
    DYNAMIC_QUOTA_PREFIX,  # Must precede STATIC_QUOTA_PREFIX, with which it starts.
    STATIC_QUOTA_PREFIX,
    ACCEPT_SURPLUS_PREFIX,
    AUTOREGROUP_PREFIX,
    PRIO_FACTOR_PREFIX,
)
OVERSUBSCRIPTION_KNOB = "NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION"
PREFIX_MAP_DATA_KNOB = "CLASSAD_USER_MAPDATA_GROUP_PREFIX"
PREFIX_MAP_FILE_KNOB = "CLASSAD_USER_MAPFILE_GROUP_PREFIX"
ALLOCATION_ROUNDS_KNOB = "GROUP_QUOTA_MAX_ALLOCATION_ROUNDS"
TIMING_KNOBS = ("NEGOTIATOR_INTERVAL", "NEGOTIATOR_CYCLE_DELAY", "CLAIM_WORKLIFE")
POOL_KNOBS = (
    "GROUP_NAMES",
    "GROUP_ACCEPT_SURPLUS",
    "GROUP_AUTOREGROUP",
    "GROUP_SORT_EXPR",
    ALLOCATION_ROUNDS_KNOB,
    "GROUP_QUOTA_ROUND_ROBIN_RATE",
    OVERSUBSCRIPTION_KNOB,
    "NEGOTIATOR_USE_SLOT_WEIGHTS",
    "NEGOTIATOR_USE_WEIGHTED_DEMAND",
    "NEGOTIATOR_STRICT_ENFORCE_QUOTA",
    "NEGOTIATOR_SLOT_CONSTRAINT",
    "NEGOTIATOR_SLOT_POOLSIZE_CONSTRAINT",
    "GROUP_DYNAMIC_MACH_CONSTRAINT",
    "SLOT_WEIGHT",
    "FORCE_NEGOTIATOR_SLOT_WEIGHT",
    "NEGOTIATOR_SUBMITTER_CONSTRAINT",
    "NEGOTIATOR_CLASSAD_USER_MAP_NAMES",
    PREFIX_MAP_DATA_KNOB,
    PREFIX_MAP_FILE_KNOB,
    *TIMING_KNOBS,
    "NEGOTIATOR_CONSIDER_PREEMPTION",
    "PRIORITY_HALFLIFE",
    "DEFAULT_PRIO_FACTOR",
    "NICE_USER_PRIO_FACTOR",
    "REMOTE_PRIO_FACTOR",
    "NICE_USER_ACCOUNTING_GROUP_NAME",
    "ACCOUNTANT_LOCAL_DOMAIN",
    "ACCOUNTING_DOMAIN",
    "UID_DOMAIN",
)
"""The supported knobs that are not specific to a group."""
SCHEDD_KNOBS = ("ACCOUNTING_DOMAIN", "UID_DOMAIN")
GROUPING_KNOBS = ("GROUP_NAMES", "NEGOTIATOR_USE_SLOT_WEIGHTS", *SCHEDD_KNOBS)
"""The knobs that determine the submitter, the group and the weight of a run."""
KNOB_NAME_PATTERN = "(?i)" + "|".join([*POOL_KNOBS, "GROUP_.+"])
"""Fully matches every supported knob, and every other GROUP_ knob, which may be a misspelling."""

DEFAULT_PRIORITY_FACTOR = 1000.0
_DEFAULT_HALF_LIFE_SECONDS = 86400.0
_DEFAULT_SORT_EXPRESSION = (
    'ifThenElse(AccountingGroup=?="<none>",3.4e+38,ifThenElse(GroupQuota>0,GroupResourcesInUse/GroupQuota,3.3e+38))'
)
_MAX_INT32 = 2**31 - 1
_MIN_KNOB_SIMILARITY = 0.89
_GROUP_KNOB_PATTERN = re.compile(f"(?P<prefix>{'|'.join(GROUP_KNOB_PREFIXES)})(?P<group>.*)", re.IGNORECASE)
_MAP_FIELD_PATTERN = r'"(?:\\.|[^"\\])*"|\S+'
_MAP_RULE_PATTERN = re.compile(
    rf"\s*\*\s+(?:/(?P<pattern>(?:\\.|[^/\\])*)/(?P<flags>\w*)|(?P<domain>{_MAP_FIELD_PATTERN}))"
    rf"\s+(?P<group>{_MAP_FIELD_PATTERN})"
)


class GroupKnob(NamedTuple):
    """The parts of a per-group knob name."""

    prefix: str
    group: str


class GroupConfig(NamedTuple):
    """The values of one group's knobs."""

    config_quota: float = 0.0
    """Slots if `is_static`, otherwise a fraction of the parent's quota."""
    is_static: bool = False
    accepts_surplus: bool = True
    autoregroup: bool = False
    priority_factor: float = 0.0
    """0 if unset."""

    @property
    def surplus_policy(self) -> str:
        """The value that the negotiator publishes as SurplusPolicy."""
        if self.autoregroup:
            return "regroup"
        return "byquota" if self.accepts_surplus else "no"


class NegotiatorConfig(KnobReader):
    """The negotiator's knobs, parsed as the negotiator parses them."""

    def __init__(
        self,
        knobs: Mapping[str, str],
        evaluate: EvaluatorFunction,
        locations: Mapping[str, str] | None = None,
        tree: GroupTree | None = None,
        base_config: NegotiatorConfig | None = None,
    ) -> None:
        """Parse `knobs`, whose macros are already expanded. Invalid values are collected in `errors`.

        `locations` gives the file and line of each knob. `tree` replaces the tree of GROUP_NAMES. Groups whose knobs
        are the same in `base_config` are copied from it, which is faster than parsing them.
        """
        super().__init__(knobs, evaluate, locations or {})
        self.tree = tree or parse_group_tree(self.get_text("GROUP_NAMES"))
        self.allows_oversubscription = self._parse_boolean(OVERSUBSCRIPTION_KNOB, True)
        self.uses_slot_weights = self._parse_boolean("NEGOTIATOR_USE_SLOT_WEIGHTS", True)
        self.uses_weighted_demand = self._parse_boolean("NEGOTIATOR_USE_WEIGHTED_DEMAND", True)
        self.forces_slot_weight = self._parse_boolean("FORCE_NEGOTIATOR_SLOT_WEIGHT", False)
        self.is_quota_strict = self._parse_boolean("NEGOTIATOR_STRICT_ENFORCE_QUOTA", True)
        # Knobs whose result is discarded are parsed only to detect invalid values.
        self._parse_boolean("NEGOTIATOR_CONSIDER_PREEMPTION", True)
        self.sort_expression = self._parse_sort_expression()
        """Empty for the default expression, which is computed without loading the ClassAd library."""
        self.half_life_seconds = (
            self._parse_number("PRIORITY_HALFLIFE", math.inf, "seconds, such as 86400") or _DEFAULT_HALF_LIFE_SECONDS
        )
        self._parse_number(ALLOCATION_ROUNDS_KNOB, _MAX_INT32, "a number of rounds, such as 3")
        self._parse_number("GROUP_QUOTA_ROUND_ROBIN_RATE", math.inf, "a number of slots, such as 100")
        self.default_priority_factor = self._parse_priority_factor("DEFAULT_PRIO_FACTOR", DEFAULT_PRIORITY_FACTOR)
        self._nice_priority_factor = self._parse_priority_factor("NICE_USER_PRIO_FACTOR", 1e10)
        self._remote_priority_factor = self._parse_priority_factor("REMOTE_PRIO_FACTOR", 1e7)
        domain = self.get_text("ACCOUNTING_DOMAIN")
        self.accounting_domain = domain if domain != self.get_text("UID_DOMAIN") else ""
        """Replaces the domain of a submitter if the ACCOUNTING_DOMAIN of its schedd is unknown."""

        default_accepts_surplus = self._parse_boolean("GROUP_ACCEPT_SURPLUS", False)
        default_autoregroup = self._parse_boolean("GROUP_AUTOREGROUP", False)
        unchanged_groups = self._find_unchanged_groups(base_config)
        group_configs = {
            name: unchanged_groups.get(name)
            or self._parse_group_config(name, default_accepts_surplus, default_autoregroup)
            for name in self.tree.names[1:]
        }
        self.autoregroup = default_autoregroup or any(group.autoregroup for group in group_configs.values())
        self.groups: dict[str, GroupConfig] = {ROOT_GROUP: GroupConfig(autoregroup=self.autoregroup), **group_configs}

    def validate(self) -> NegotiatorConfig:
        """Return this configuration, or raise `Error` for its first invalid value."""
        if not self.errors:
            return self
        error = self.errors[0]
        message = f"{error.message}; {error.remedy}"
        if location := self.get_location(error.knob):
            message = f"{location}: {message}"
        raise Error(message)

    def apply_overrides(self, assignments: Mapping[str, str]) -> NegotiatorConfig:
        """Return this configuration with the `--set` values in `assignments`. Raise `CallError` for a macro."""
        if not assignments:
            return self
        for knob, text in assignments.items():
            if "$" in text:
                raise CallError(f"--set {knob}={text!r}: macro expansion requires --config; add it, or use a literal")
        overridden_knobs = {knob.upper() for knob in assignments}
        unchanged_knobs = {knob: text for knob, text in self.knobs.items() if knob.upper() not in overridden_knobs}
        locations = self._locations | dict.fromkeys(overridden_knobs, "--set")
        tree = None if "GROUP_NAMES" in overridden_knobs else self.tree
        return NegotiatorConfig(unchanged_knobs | dict(assignments), self.evaluate, locations, tree)

    @property
    def charged_field(self) -> str:
        """The name of the `UsageTotals` field that counts against quotas."""
        return "slot_ms" if self.uses_slot_weights else "wall_ms"

    @property
    def prefix_map(self) -> str | None:
        """The text of the GROUP_PREFIX map: "" if there is no map, and None if it is in a file that was not read."""
        if "GROUP_PREFIX" not in _split_list_value(self.get_text("NEGOTIATOR_CLASSAD_USER_MAP_NAMES").upper()):
            return ""
        if self.get_text(PREFIX_MAP_FILE_KNOB):
            return None
        return self.get_text(PREFIX_MAP_DATA_KNOB)

    def get_quota_knob(self, group_name: str) -> str:
        """Return the name of the knob that sets the quota of `group_name`; the dynamic one if neither is set."""
        prefix = STATIC_QUOTA_PREFIX if self.groups[group_name].is_static else DYNAMIC_QUOTA_PREFIX
        return prefix + group_name

    def get_claimed_group(self, account: Account) -> str:
        """Return the dotted path along which the accountant searches for the group of `account`.

        The GROUP_PREFIX map is not applied, because a claim is charged under the name in its slot ad.
        """
        return parse_group_prefix(account.submitter)

    def get_priority_factor(self, name: str, group_name: str) -> float:
        """Return the accountant's initial priority factor for `name`, a submitter or a group, in `group_name`."""
        if name.startswith(self.get_text("NICE_USER_ACCOUNTING_GROUP_NAME") or NICE_USER_GROUP):
            return self._nice_priority_factor
        if group_name in self.groups and self.groups[group_name].priority_factor:
            return max(1.0, self.groups[group_name].priority_factor)
        local_domain = self.get_text("ACCOUNTANT_LOCAL_DOMAIN")
        if local_domain and local_domain != name.partition("@")[2]:
            return self._remote_priority_factor
        return self.default_priority_factor

    def _parse_sort_expression(self) -> str:
        """Return GROUP_SORT_EXPR, or "" if it is the default."""
        expression = self.get_text("GROUP_SORT_EXPR")
        if expression in ("", _DEFAULT_SORT_EXPRESSION):
            return ""
        is_valid_syntax = self.evaluate(f"true ? 0 : ({expression})", {}) == 0
        if not is_valid_syntax:
            self._add_error("GROUP_SORT_EXPR", None, "a ClassAd expression")
        return expression

    def _find_unchanged_groups(self, base_config: NegotiatorConfig | None) -> dict[str, GroupConfig]:
        """Return the groups of `base_config` whose knobs are the same in this configuration."""
        if base_config is None or base_config.errors:  # Only parsing detects the errors again.
            return {}
        changed_knobs = {knob for knob, _ in self._text_by_knob.items() ^ base_config._text_by_knob.items()}
        if changed_knobs & {"GROUP_ACCEPT_SURPLUS", "GROUP_AUTOREGROUP"}:
            return {}
        changed_groups = {knob.removeprefix(prefix) for knob in changed_knobs for prefix in GROUP_KNOB_PREFIXES}
        return {
            name: group_config
            for name, group_config in base_config.groups.items()
            if name != ROOT_GROUP and name.upper() not in changed_groups
        }

    def _parse_group_config(self, name: str, default_accepts_surplus: bool, default_autoregroup: bool) -> GroupConfig:
        """Parse the knobs of group `name`. A static quota, even 0, takes precedence over a dynamic one."""
        is_static = bool(self.get_text(STATIC_QUOTA_PREFIX + name))
        if is_static:
            quota = self._parse_number(STATIC_QUOTA_PREFIX + name, _MAX_INT32, "a number of slots, such as 100", name)
        else:
            quota = self._parse_number(DYNAMIC_QUOTA_PREFIX + name, 1, "a fraction from 0 to 1, such as 0.3", name)
        return GroupConfig(
            quota,
            is_static,
            self._parse_boolean(ACCEPT_SURPLUS_PREFIX + name, default_accepts_surplus, name),
            self._parse_boolean(AUTOREGROUP_PREFIX + name, default_autoregroup, name),
            self._parse_number(PRIO_FACTOR_PREFIX + name, math.inf, "a factor, such as 1000", name, minimum=-math.inf),
        )


class GroupPrefixMap:
    r"""The negotiator's GROUP_PREFIX map, which assigns the submitters of a domain to a group.

    Its lines have the form `* example.org campus` or `* /(.*)\.edu$/i edu.\1`. The first matching line applies.
    """

    def __init__(self, map_text: str) -> None:
        self._rules: list[tuple[re.Pattern[str], str]] = []
        for rule_match in filter(None, map(_MAP_RULE_PATTERN.match, map_text.split("\n"))):
            if domain_pattern := _compile_domain_pattern(rule_match):
                self._rules.append((domain_pattern, rule_match["group"].strip('"')))

    def add_prefix(self, submitter_name: str) -> str:
        """Return `submitter_name` with the group prefix of its domain, or unchanged if no line matches."""
        domain = submitter_name.rpartition("@")[2]
        for domain_pattern, group_template in self._rules:
            if domain_match := domain_pattern.search(domain):
                return f"{_expand_backreferences(group_template, domain_match)}.{submitter_name}"
        return submitter_name


def _compile_domain_pattern(rule_match: re.Match[str]) -> re.Pattern[str] | None:
    """Return the domain pattern of a map line, or None if it is invalid. HTCondor skips such a line too."""
    if rule_match["domain"]:
        return re.compile("^" + re.escape(rule_match["domain"].strip('"')) + "$")
    flags = re.IGNORECASE if "i" in rule_match["flags"] else re.NOFLAG
    try:
        return re.compile(rule_match["pattern"], flags)
    except re.error:
        return None


def _expand_backreferences(template: str, match: re.Match[str]) -> str:
    """Replace each backreference in `template` with its capture in `match`. Undefined ones stay unchanged."""
    captures = {str(index): capture for index, capture in enumerate([match[0], *match.groups("")])}
    return re.sub(r"\\(\d)", lambda reference: captures.get(reference[1], reference[0]), template)


def _split_list_value(text: str) -> list[str]:
    return text.replace(",", " ").split()


def parse_group_tree(group_names: str) -> GroupTree:
    """Return the tree for `group_names`, the text of GROUP_NAMES."""
    return GroupTree(_split_list_value(group_names))


def get_negotiator_local_name(negotiator_name: str | None) -> str:
    """Return the prefix of the knobs that apply only to `negotiator_name`.

    A negotiator that is started with `-local-name NEG2` is named NEG2@host, and has the prefix NEG2.
    """
    local_name = (negotiator_name or "").partition("@")[0]
    return local_name if re.fullmatch(r"\w+", local_name, re.ASCII) else "NEGOTIATOR"


def parse_group_knob(knob: str) -> GroupKnob | None:
    """Split `knob` into its prefix and group name. Return None if it is not a per-group knob."""
    match = _GROUP_KNOB_PATTERN.match(knob)
    if match is None or knob.upper() in POOL_KNOBS:
        return None
    return GroupKnob(match["prefix"].upper(), match["group"])


def is_supported_knob(knob: str) -> bool:
    """Return whether `knob` is a negotiator knob that userprio reads."""
    return bool(_GROUP_KNOB_PATTERN.match(knob)) or knob.upper() in POOL_KNOBS


def suggest_knob_name(knob: str) -> str | None:
    """Return the group knob of which `knob` is probably a misspelling, or None."""
    words = knob.split("_")
    for valid_prefix in ("GROUP_NAMES", *GROUP_KNOB_PREFIXES):
        valid_stem = valid_prefix.strip("_")
        word_count = len(valid_stem.split("_"))
        actual_stem, suffix_words = "_".join(words[:word_count]), words[word_count:]
        if difflib.SequenceMatcher(None, actual_stem.upper(), valid_stem).ratio() >= _MIN_KNOB_SIMILARITY:
            return "_".join([valid_stem, *suffix_words])
    return None
