"""The schedds on which each group has jobs. Their coverage is the group's coverage."""

from collections import defaultdict
from collections.abc import Iterable

from userprio.core.group_mapping import BillingInterval
from userprio.core.groups import ROOT_GROUP
from userprio.core.jobs.accounts import FLOCKED_OUT_REASON, Account
from userprio.query.context import ReportContext


class GroupSchedds:
    """The schedds of each group, under the groups and moves of any of `billing_intervals`."""

    def __init__(self, context: ReportContext, billing_intervals: Iterable[BillingInterval]) -> None:
        schedd_names = {schedd.schedd_name for schedd in context.coverage.schedds}
        accounts = [
            account
            for account in context.id_lookup.accounts.values()
            if account.schedd in schedd_names
            and (not account.uncharged_reason or account.uncharged_reason == FLOCKED_OUT_REASON)
        ]
        accounts += [
            Account(submitter, schedd=schedd.schedd_name, accounting_domain="")
            for schedd in context.coverage.schedds
            for submitter in schedd.advertised_submitters
        ]
        self._direct_schedds, self._subtree_schedds = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for group_mapping in {interval.group_mapping for interval in billing_intervals}:
            for group_name, schedd_name in {
                (group_mapping.resolve_account_group(account), account.schedd) for account in accounts
            }:
                self._direct_schedds[group_name.lower()].add(schedd_name)
                for group in group_mapping.tree.resolve_group(group_name).path:
                    self._subtree_schedds[group.name.lower()].add(schedd_name)

    def get_subtree_schedds(self, group_name: str) -> frozenset[str]:
        """Return the names of the schedds on which `group_name` or a subgroup has jobs."""
        return frozenset(self._subtree_schedds[group_name.lower()])

    def get_ungrouped_schedds(self) -> frozenset[str]:
        """Return the names of the schedds that have jobs in no group."""
        return frozenset(self._direct_schedds[ROOT_GROUP])
