"""The schedds, accounts and attribute sets to which records refer by id, and the accounts' group memberships."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.jobs.accounts import Account, KeptAttributes, ScheddConfig
from userprio.core.periods import ALL_TIME, Period
from userprio.store import schema
from userprio.store.bulk import (
    compute_digest,
    intern_values,
    load_interned_values,
    load_metadata,
    load_rows,
    save_metadata,
    upsert_rows,
)
from userprio.store.daily_totals import mark_usage_stale

_DEFAULT_KEPT_ATTRIBUTE_NAMES = ("Group", "ProjectName")
_MAX_CACHED_ATTRIBUTE_SETS = 20_000

_KEPT_ATTRIBUTE_NAMES_KEY = "kept_attribute_names"
_MEMBERSHIP_INPUTS_KEY = "membership_inputs"


class StoredSchedd(NamedTuple):
    """A row of `schedds`."""

    id: int
    name: str
    config: ScheddConfig = ScheddConfig()
    is_new: bool = False
    """Whether the schedd joined the pool after ingest began to poll the pool."""
    typical_duration_seconds: int = 0
    max_duration_seconds: int = 0
    queue_read_time: int | None = None
    history_read_time: int | None = None
    """When its queue was last read together with its history."""


class MembershipInputs(NamedTuple):
    """The inputs from which the stored memberships were computed. If one changes, they must be recomputed."""

    config_digest: str = ""
    """A digest of the configuration that determines the groups and the submitter names."""
    max_account_id: int = 0
    group_names_digest: str = ""
    """A digest of the names in the group tree. Without a configuration, a new account can change them."""


class IdLookup:
    """Resolves the ids in records. It never writes: an attribute set that is not stored gets a negative id."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.schedds = {schedd.name: schedd for schedd in load_schedds(connection)}
        self.accounts = load_accounts(connection)
        self._attribute_sets_by_id: dict[int, KeptAttributes] = {}
        self._ids_by_attribute_set: dict[KeptAttributes, int] = {}

    @property
    def schedd_names(self) -> dict[int, str]:
        """The name of each schedd, keyed by id."""
        return {schedd.id: schedd.name for schedd in self.schedds.values()}

    def get_account(self, account_id: int) -> Account:
        """Return the account with `account_id`."""
        return self.accounts[account_id]

    def load_attribute_sets(self, set_ids: list[int]) -> list[KeptAttributes]:
        """Return the attribute set for each of `set_ids`."""
        if uncached_ids := set(set_ids) - self._attribute_sets_by_id.keys():
            for set_id, attributes in load_interned_values(self.connection, uncached_ids).items():
                self._attribute_sets_by_id[set_id] = tuple(attributes.items())
        return [self._attribute_sets_by_id[set_id] for set_id in set_ids]

    def resolve_attribute_set_ids(self, attribute_sets: list[KeptAttributes]) -> list[int]:
        """Return an id for each of `attribute_sets`, allocating one where necessary."""
        if uncached_sets := sorted(set(attribute_sets) - self._ids_by_attribute_set.keys()):
            set_ids = self._allocate_attribute_set_ids(uncached_sets)
            self._ids_by_attribute_set.update(zip(uncached_sets, set_ids, strict=True))
            self._attribute_sets_by_id.update(zip(set_ids, uncached_sets, strict=True))
        return [self._ids_by_attribute_set[attribute_set] for attribute_set in attribute_sets]

    def trim_attribute_set_cache(self) -> None:
        """Clear the cache of attribute sets if it is full, because an attribute may differ in every job."""
        if len(self._attribute_sets_by_id) > _MAX_CACHED_ATTRIBUTE_SETS:
            self._attribute_sets_by_id, self._ids_by_attribute_set = {}, {}

    def _allocate_attribute_set_ids(self, attribute_sets: list[KeptAttributes]) -> list[int]:
        return [-len(self._ids_by_attribute_set) - offset for offset in range(1, len(attribute_sets) + 1)]


class IdRegistry(IdLookup):
    """The writer's `IdLookup`, which also stores new schedds, accounts and attribute sets."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._account_ids = {account.reported_fields: account_id for account_id, account in self.accounts.items()}

    def register_schedd(self, name: str) -> StoredSchedd:
        """Return the schedd called `name`, storing it if it is new."""
        if name not in self.schedds:
            max_schedd_id = max((schedd.id for schedd in self.schedds.values()), default=0)
            self._save_schedd(StoredSchedd(max_schedd_id + 1, name))
        return self.schedds[name]

    def update_schedd(self, name: str, **field_values: Any) -> None:
        """Set `field_values` on the schedd called `name`. A new `config` may change which accounts are charged."""
        old_schedd = self.register_schedd(name)
        new_schedd = old_schedd._replace(**field_values)
        if new_schedd != old_schedd:
            self._save_schedd(new_schedd)
        if new_schedd.config != old_schedd.config:
            self._save_accounts(
                {account_id: account for account_id, account in self.accounts.items() if account.schedd == name}
            )

    def register_accounts(self, accounts: list[Account]) -> list[int]:
        """Return the id of each of `accounts`, storing those that are new."""
        keys = [account.reported_fields for account in accounts]
        new_accounts = {
            key: account for key, account in zip(keys, accounts, strict=True) if key not in self._account_ids
        }
        if new_accounts:
            first_id = max(self.accounts, default=0) + 1
            self._save_accounts(dict(enumerate(sorted(new_accounts.values(), key=Account.get_sort_key), first_id)))
        return [self._account_ids[key] for key in keys]

    def refresh_accounts(self) -> None:
        """Recompute the fields of every account that are derived from its schedd's configuration."""
        self._save_accounts(self.accounts)

    def _allocate_attribute_set_ids(self, attribute_sets: list[KeptAttributes]) -> list[int]:
        return intern_values(self.connection, [dict(attribute_set) for attribute_set in attribute_sets])

    def _save_schedd(self, schedd: StoredSchedd) -> None:
        self.schedds[schedd.name] = schedd
        row = schedd._asdict() | {"config": json.dumps(schedd.config._asdict())}
        upsert_rows(self.connection, schema.schedds, [tuple(row.values())])

    def _save_accounts(self, accounts_by_id: dict[int, Account]) -> None:
        """Store `accounts_by_id`, with the fields that are derived from each schedd's configuration."""
        changed_ids = []
        for account_id, account in list(accounts_by_id.items()):
            old_account = self.accounts.get(account_id)
            schedd_config = self.register_schedd(account.schedd).config
            self.accounts[account_id] = account._replace(
                has_accounting_group=bool(account.has_accounting_group),
                uncharged_reason=schedd_config.get_uncharged_reason(account),
                accounting_domain=schedd_config.accounting_domain,
            )
            self._account_ids[account.reported_fields] = account_id
            if old_account not in (None, self.accounts[account_id]):
                changed_ids.append(account_id)
        if changed_ids:
            mark_usage_stale(self.connection, [ALL_TIME], changed_ids)
        rows = [(account_id, *self.accounts[account_id]) for account_id in accounts_by_id]
        upsert_rows(self.connection, schema.accounts, rows)


def load_schedds(connection: Connection) -> list[StoredSchedd]:
    """Return all schedds, sorted by name."""
    rows = connection.execute(sa.select(schema.schedds).order_by(schema.schedds.c.name))
    return [StoredSchedd._make(row)._replace(config=ScheddConfig(**json.loads(row.config))) for row in rows]


def load_accounts(connection: Connection) -> dict[int, Account]:
    """Return all accounts, keyed by id."""
    rows = load_rows(connection, sa.select(schema.accounts))
    return {account_id: Account._make(field_values) for account_id, *field_values in rows}


def load_kept_attribute_names(connection: Connection) -> list[str]:
    """Return the names of the attributes that are stored with each job."""
    return list(load_metadata(connection, _KEPT_ATTRIBUTE_NAMES_KEY, _DEFAULT_KEPT_ATTRIBUTE_NAMES))


def add_kept_attribute_names(connection: Connection, attribute_names: Iterable[str]) -> None:
    """Add `attribute_names` to those that are stored with each job. Names are compared case-insensitively."""
    old_names = load_kept_attribute_names(connection)
    new_names = {name.lower(): name for name in [*attribute_names, *old_names]}.values()
    if len(new_names) > len(old_names):
        save_metadata(connection, _KEPT_ATTRIBUTE_NAMES_KEY, sorted(new_names))


def compute_json_digest(value: object) -> str:
    """Return a digest of the JSON-serializable `value`."""
    return compute_digest(json.dumps(value).encode())


def compute_membership_inputs(connection: Connection, grouping_config: object) -> MembershipInputs:
    """Return the current inputs without `group_names_digest`. `grouping_config` is JSON that defines the groups."""
    max_account_id = connection.scalar(sa.select(sa.func.max(schema.accounts.c.id)))
    schedd_configs = list(connection.scalars(sa.select(schema.schedds.c.config).order_by(schema.schedds.c.id)))
    config_digest = compute_json_digest([schema.CACHE_VERSION, schedd_configs, grouping_config])
    return MembershipInputs(config_digest, max_account_id or 0)


def load_membership_inputs(connection: Connection) -> MembershipInputs:
    """Return the inputs from which the stored memberships were computed."""
    return MembershipInputs(*load_metadata(connection, _MEMBERSHIP_INPUTS_KEY, []))


def save_memberships(
    connection: Connection, inputs: MembershipInputs, memberships: Mapping[int, tuple[str, str]]
) -> None:
    """Store `inputs` and `memberships`, which maps an account id to the accountant's submitter name and the group.

    The groups are those of the newest configuration. Only the views read them; reports compute groups themselves.
    """
    table = schema.memberships
    new_rows = {(account_id, *membership) for account_id, membership in memberships.items()}
    stored_rows = load_rows(connection, sa.select(table).where(table.c.account_id >= min(memberships, default=0)))
    upsert_rows(connection, table, sorted(new_rows.difference(stored_rows)))
    save_metadata(connection, _MEMBERSHIP_INPUTS_KEY, inputs)


def save_unweighted_periods(connection: Connection, periods: Iterable[Period]) -> None:
    """Replace the disjoint periods in which NEGOTIATOR_USE_SLOT_WEIGHTS is false. Only the views read them."""
    connection.execute(schema.unweighted_periods.delete())
    upsert_rows(connection, schema.unweighted_periods, list(periods))
