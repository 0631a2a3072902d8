"""The account that a job is charged to, and the reasons why a job is uncharged, doubtful or skipped.

This module does not import numpy, so commands that read no jobs can use it.
"""

from collections.abc import Collection
from enum import IntEnum
from typing import Any, NamedTuple

from userprio.core.groups import parse_group_prefix, strip_domain, strip_group_prefix

# Values of `Account.uncharged_reason`. They are stored, and `usage --by reason` shows them.
FLOCKED_OUT_REASON = "flocked"
FLOCKED_IN_REASON = "guest"
ROUTED_REASON = "routed"

UNKNOWN_REMOTE_POOL = "?"
"""The `Account.remote_pool` of a run outside the schedd's own pool, if that pool's name was not stored."""

_DEFAULT_COLLECTOR_PORT = 9618

type KeptAttributes = tuple[tuple[str, str], ...]
"""Sorted pairs of a lowercase attribute name and its value as `-l` prints it."""


class SkippedRecord(NamedTuple):
    """A record that cannot be stored, with the attributes that could be parsed."""

    line_number: int
    reason: str
    attributes: dict[str, str]


class DoubtReason(IntEnum):
    """The validation that a job failed. The values are stored."""

    ID_MISMATCH = 1
    NEGATIVE_TOTAL = 2
    TOTAL_OUT_OF_RANGE = 3
    NEVER_STARTED = 4
    EXCESS_WALL_TIME = 5
    EXCESS_SLOT_TIME = 6
    MISSING_DURATION = 7

    @property
    def description(self) -> str:
        """The public text of the reason, as in the `doubt` column of `userprio jobs`."""
        return _DOUBT_DESCRIPTIONS[self]


_DOUBT_DESCRIPTIONS = frozendict(
    {
        DoubtReason.ID_MISMATCH: "its GlobalJobId does not match its ClusterId and ProcId",
        DoubtReason.NEGATIVE_TOTAL: "it states a negative total",
        DoubtReason.TOTAL_OUT_OF_RANGE: "it states more than 3 years of wall time, or 3,000 core-years",
        DoubtReason.NEVER_STARTED: "it states usage, but never started",
        DoubtReason.EXCESS_WALL_TIME: "it states more wall time than fits between its dates",
        DoubtReason.EXCESS_SLOT_TIME: "it states more slot time than its runs can have had",
        DoubtReason.MISSING_DURATION: "it started, but states no length of time",
    }
)


class Account(NamedTuple):
    """The identity that a run is charged to.

    The fields before `uncharged_reason` come from the job ad. The rest are derived from the `ScheddConfig`.
    """

    submitter: str
    owner: str = ""
    schedd: str = ""
    has_accounting_group: bool = True
    """Whether `submitter` was built from AccountingGroup, and not from Owner or User."""
    exemption_reason: str = ""
    """Why the job uses no slot in any pool, such as "local universe". Empty for most jobs."""
    remote_pool: str = ""
    """The pool that the run flocked to, according to the ad. Empty for the schedd's own pool."""
    acct_group: str = ""
    acct_group_user: str = ""
    """AcctGroupUser, if AccountingGroup consists of AcctGroup and AcctGroupUser. Otherwise empty."""
    uncharged_reason: str = ""
    """The result of `ScheddConfig.get_uncharged_reason`."""
    accounting_domain: str | None = None
    """A copy of `ScheddConfig.accounting_domain`."""

    @property
    def reported_fields(self) -> tuple[Any, ...]:
        """The values of the fields that come from the job ad."""
        return self[:_REPORTED_FIELD_COUNT]

    @property
    def requested_group(self) -> str:
        """The group that the job requested, whether or not it is configured. Empty if it requested none."""
        if not self.has_accounting_group:
            return ""
        accounting_group = strip_domain(self.submitter)
        # A user name may contain dots, so a known user name takes precedence over splitting at the last dot.
        for user_name in filter(None, (self.acct_group_user, self.owner)):
            if f".{accounting_group}".endswith(f".{user_name}"):
                return accounting_group.removesuffix(user_name).removesuffix(".")
        return parse_group_prefix(self.submitter)

    def get_sort_key(self) -> tuple[str | bool, ...]:
        """Return a key that sorts by submitter, with a submitter's accounts that have `acct_group_user` last."""
        return self.submitter, bool(self.acct_group_user), *self.reported_fields

    def get_accountant_name(self, configured_domain: str) -> str:
        """Return the submitter's name in the accountant.

        `configured_domain` is the ACCOUNTING_DOMAIN to assume if that of the schedd is unknown.
        """
        domain = configured_domain if self.accounting_domain is None else self.accounting_domain
        if not domain:
            return self.submitter
        name_without_domain, _, _ = self.submitter.rpartition("@")
        return f"{name_without_domain}@{domain}"

    def get_user_name(self, accountant_name: str, group_name: str) -> str:
        """Return `user@domain` for the submitter `accountant_name`, which belongs to the group `group_name`."""
        if self.acct_group_user:
            _, _, domain = accountant_name.rpartition("@")
            return f"{self.acct_group_user}@{domain}"
        return strip_group_prefix(accountant_name, group_name)


_REPORTED_FIELD_COUNT = Account._fields.index("uncharged_reason")


class ScheddConfig(NamedTuple):
    """The domain and flocking settings that a schedd has reported. None means unknown."""

    accounting_domain: str | None = None
    """The schedd's ACCOUNTING_DOMAIN, or empty if that equals its UID_DOMAIN."""
    flock_to: Collection[str] | None = None
    """Every pool that FLOCK_TO has ever listed, normalized by `normalize_pool_address`."""
    local_pool_names: Collection[str] | None = None
    """The names of our pool. Set only if the schedd belongs to another pool and flocks to ours."""

    def get_uncharged_reason(self, account: Account) -> str:
        """Return why our pool does not charge the runs of `account`, or an empty string if it does."""
        if account.exemption_reason:
            return account.exemption_reason
        if self.local_pool_names is not None:
            is_local_run = _matches_any_pool(account.remote_pool, self.local_pool_names)
            return "" if is_local_run else FLOCKED_IN_REASON
        is_flocking_allowed = self.flock_to is None or _matches_any_pool(account.remote_pool, self.flock_to)
        return FLOCKED_OUT_REASON if account.remote_pool and is_flocking_allowed else ""


def _matches_any_pool(address: str, normalized_addresses: Collection[str]) -> bool:
    return address == UNKNOWN_REMOTE_POOL or normalize_pool_address(address) in normalized_addresses


def normalize_pool_address(address: str) -> str:
    """Return the collector `address` in lowercase, without angle brackets, parameters or the default port."""
    return address.strip("<> ").partition("?")[0].lower().removesuffix(f":{_DEFAULT_COLLECTOR_PORT}")


def fill_kept_attributes(run_attributes: KeptAttributes, job_attributes: KeptAttributes) -> KeptAttributes:
    """Return `run_attributes`, with each missing or undefined value taken from `job_attributes`."""
    if run_attributes == job_attributes:
        return job_attributes
    defined_attributes = {name: value for name, value in run_attributes if value != "undefined"}
    return tuple(sorted((dict(run_attributes) | dict(job_attributes) | defined_attributes).items()))
