"""The public SQL views. Their names, columns and column types are the same in every format.

SQLite returns an integral value of a `schema.Number` column as an integer. Each such value is therefore cast to FLOAT
or divided by 3600.0.
"""

from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import Connection

from userprio.core.jobs.accounts import DoubtReason
from userprio.core.jobs.records import JobStatus, RecordKind
from userprio.store.job_records import DURATION_CLASSES


def _quote_string(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


_GLOBAL_JOB_ID_SQL = "schedd.name || '#' || record.cluster_id || '.' || record.proc_id || '#' || record.global_id_time"
_SAME_JOB_SQL = """
    sibling.schedd_id = record.schedd_id AND sibling.cluster_id = record.cluster_id
    AND sibling.proc_id = record.proc_id AND sibling.global_id_time = record.global_id_time
"""
_CHARGED_SIBLINGS_SQL = f"""
    FROM records sibling JOIN accounts sibling_account ON sibling_account.id = sibling.account_id
    WHERE {_SAME_JOB_SQL} AND sibling_account.uncharged_reason = ''
"""


def _build_slot_seconds_sql(alias: str) -> str:
    """Return the slot time that is charged to the row `alias` of `records`, by the weight policy at its time."""
    return f"""
        CASE WHEN EXISTS (
            SELECT 1 FROM unweighted_periods period
            WHERE period.start_time < {alias}.record_time AND {alias}.record_time <= period.end_time
        ) THEN coalesce({alias}.charged_wall_seconds, {alias}.wall_seconds) ELSE {alias}.charged_slot_seconds END
    """


_RECORD_SLOT_SECONDS_SQL = _build_slot_seconds_sql("record")
_SIBLING_SLOT_SECONDS_SQL = _build_slot_seconds_sql("sibling")
_DOUBT_CASES_SQL = " ".join(f"WHEN {reason:d} THEN {_quote_string(reason.description)}" for reason in DoubtReason)

# `record` is a job's final record, and its `record_index` is 0 if the job has no other. `sibling` is any record of the
# same job. Listing every duration class lets a condition on `last_seen` use the index `records_by_time`.
_JOBS_VIEW_SQL = f"""
    SELECT {_GLOBAL_JOB_ID_SQL} AS job,
        coalesce(membership.submitter, account.submitter) AS submitter,
        membership.group_name AS "group",
        account.owner,
        schedd.name AS schedd,
        CASE
            WHEN record.kind = {RecordKind.RUNNING:d} THEN 'running'
            WHEN record.kind <> {RecordKind.HISTORY:d} THEN 'queued'
            WHEN record.job_status <> {JobStatus.COMPLETED:d} THEN 'removed'
            WHEN record.job_status = {JobStatus.COMPLETED:d} AND record.exit_code <> 0 THEN 'failed'
            WHEN record.job_status = {JobStatus.COMPLETED:d} THEN 'completed'
        END AS status,
        CASE WHEN record.exit_code >= 0 THEN record.exit_code END AS exit_code,
        record.submit_time AS submitted,
        CASE
            WHEN record.current_start_time < record.first_start_time THEN record.current_start_time
            ELSE coalesce(record.first_start_time, record.current_start_time)
        END AS started,
        CASE WHEN record.kind = {RecordKind.HISTORY:d} THEN record.record_time END AS ended,
        record.end_time AS last_seen,
        CASE WHEN record.job_status IS NOT NULL THEN (
            SELECT CASE
                WHEN record.run_count > count(DISTINCT sibling.current_start_time) THEN record.run_count
                ELSE count(DISTINCT sibling.current_start_time)
            END
            FROM records sibling WHERE {_SAME_JOB_SQL}
        ) END AS runs,
        CAST(record.core_count AS FLOAT) * record.node_count AS cores,
        CAST(record.gpu_count AS FLOAT) * record.node_count AS gpus,
        CASE WHEN record.wall_seconds > 0 OR record.current_start_time IS NOT NULL THEN
            CASE
                WHEN record.first_start_time < record.submit_time THEN 0
                ELSE CAST(record.first_start_time - record.submit_time AS FLOAT) / 3600.0
            END
        END AS wait_hours,
        CASE
            WHEN record.record_index = 0 THEN {_RECORD_SLOT_SECONDS_SQL}
            ELSE (SELECT sum({_SIBLING_SLOT_SECONDS_SQL}) {_CHARGED_SIBLINGS_SQL})
        END / 3600.0 AS slot_hours,
        CASE record.doubt_reason {_DOUBT_CASES_SQL} END AS doubt
    FROM records record
    JOIN schedds schedd ON schedd.id = record.schedd_id
    JOIN accounts account ON account.id = CASE WHEN record.record_index = 0 THEN record.account_id ELSE (
        SELECT sibling.account_id {_CHARGED_SIBLINGS_SQL}
        GROUP BY sibling.account_id
        ORDER BY sum({_SIBLING_SLOT_SECONDS_SQL}) DESC, max(sibling.record_index) DESC
        LIMIT 1
    ) END
    LEFT JOIN memberships membership ON membership.account_id = account.id
    WHERE record.duration_class IN ({", ".join(map(str, DURATION_CLASSES))}) AND account.uncharged_reason = ''
"""

_CHARGES_VIEW_SQL = f"""
    SELECT {_GLOBAL_JOB_ID_SQL} AS job,
        coalesce(membership.submitter, account.submitter) AS submitter,
        account.owner,
        account.schedd,
        account.uncharged_reason AS uncharged,
        sum({_RECORD_SLOT_SECONDS_SQL}) / 3600.0 AS slot_hours,
        membership.group_name AS "group"
    FROM records record
    JOIN schedds schedd ON schedd.id = record.schedd_id
    JOIN accounts account ON account.id = record.account_id
    LEFT JOIN memberships membership ON membership.account_id = account.id
    GROUP BY schedd.name, record.cluster_id, record.proc_id, record.global_id_time,
        coalesce(membership.submitter, account.submitter), account.owner, account.schedd, account.uncharged_reason,
        membership.group_name
"""

_CAPACITY_VIEW_SQL = """
    SELECT time, negotiator_name AS negotiator, origin, CAST(pool_size AS FLOAT) AS slots FROM pool_sizes
"""

_DAILY_USAGE_VIEW_SQL = """
    SELECT total.day, daily_key.group_name AS "group", daily_key.submitter, total.job_count AS jobs,
        total.slot_ms / 3600000.0 AS slot_hours,
        total.core_ms / 3600000.0 AS core_hours,
        total.gpu_ms / 3600000.0 AS gpu_hours,
        CAST(total.cost AS FLOAT) AS cost
    FROM daily_totals total JOIN daily_keys daily_key ON daily_key.id = total.key_id
"""

VIEW_QUERIES = frozendict(
    jobs=_JOBS_VIEW_SQL, charges=_CHARGES_VIEW_SQL, capacity=_CAPACITY_VIEW_SQL, daily_usage=_DAILY_USAGE_VIEW_SQL
)
_FIRST_REVISION_BY_VIEW = frozendict(jobs="0002", charges="0002", capacity="0002", daily_usage="0003")


def create_views(connection: Connection, replaced_view_names: Collection[str] = ()) -> None:
    """Create every view of `VIEW_QUERIES`. Only those in `replaced_view_names` may already exist."""
    for view_name, query in VIEW_QUERIES.items():
        if view_name in replaced_view_names:
            _replace_view(connection, view_name, query)
        else:
            connection.execute(sa.text(f"CREATE VIEW {view_name} AS {query}"))


def detach_views(connection: Connection, revision: str) -> list[str]:
    """Make the public views of format `revision` independent of all tables, and return their names.

    Each keeps its columns and has no rows. The tables can then change while a site's own views refer to the views.
    """
    existing_names = sa.inspect(connection).get_view_names()
    view_names = [name for name in existing_names if name in VIEW_QUERIES and _FIRST_REVISION_BY_VIEW[name] <= revision]
    for view_name in view_names:
        columns = sa.inspect(connection).get_columns(view_name)
        # SQLite reports no type for a computed column, and needs none.
        types = [sa.Text() if connection.dialect.name == "sqlite" else column["type"] for column in columns]
        null_columns = [
            sa.cast(sa.null(), sql_type).label(column["name"]) for column, sql_type in zip(columns, types, strict=True)
        ]
        _replace_view(connection, view_name, str(sa.select(*null_columns).where(sa.false()).compile(connection)))
    return view_names


def _replace_view(connection: Connection, view_name: str, query: str) -> None:
    """Redefine the view `view_name` as `query`, which has the same columns. Views that refer to it stay valid."""
    if connection.dialect.name == "sqlite":  # SQLite resolves references by name, on each use.
        connection.execute(sa.text(f"DROP VIEW {view_name}"))
        connection.execute(sa.text(f"CREATE VIEW {view_name} AS {query}"))
    else:
        connection.execute(sa.text(f"CREATE OR REPLACE VIEW {view_name} AS {query}"))
