"""Damaged blocks and truncated files give an error with a remedy, never a wrong figure."""

import os
import random
import zlib
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support.ad_builders import HOUR, T0, make_accountant_dump, make_job_ad, make_submitter_ad
from tests.support.frozen_databases import open_raw_connection
from userprio import api
from userprio.store import schema
from userprio.store.integrity import DamagedDataError, compress_block, decompress_block

DAY = 24 * HOUR
CACHE_COLUMNS = (schema.aggregates.c.block, schema.demand_blocks.c.block)
DATA_COLUMNS = (
    schema.samples.c.encoded_values,
    schema.snapshots.c.encoded_delta,
    schema.snapshot_baselines.c.encoded_ads,
)


@pytest.fixture
def ingest_pool_data(ingest_ads):
    """A function that stores 30 jobs, and snapshots and demand samples of two days."""

    def ingest_all():
        job_ads = [
            make_job_ad(index, f"a.u{index % 3}", T0 + index * 4000, seconds=1000 + index * 37, QDate=T0)
            for index in range(1, 31)
        ]
        ingest_ads(*job_ads, config="GROUP_NAMES = a\nGROUP_QUOTA_a = 10\n", pool_size=10, at=T0)
        for timestamp in (T0 + HOUR, T0 + DAY + HOUR):
            ingest_ads(make_accountant_dump(timestamp, {"a.u0@x": ((timestamp - T0) / HOUR, T0)}))
            ingest_ads(make_submitter_ad("a.u0@x", timestamp + HOUR, 7, 2))

    return ingest_all


def load_blocks(column):
    """Return the primary key and the value of each block in `column`."""
    with open_raw_connection() as connection:
        query = sa.select(*column.table.primary_key, column).where(column.is_not(None))
        return [(key, block) for *key, block in connection.execute(query.order_by(*column.table.primary_key))]


def save_block(column, key, block):
    conditions = [key_column == value for key_column, value in zip(column.table.primary_key, key, strict=True)]
    with open_raw_connection() as connection:
        connection.execute(column.table.update().where(*conditions).values({column: block}))


def flip_bit(block, bit_index):
    return (int.from_bytes(block, "little") ^ 1 << bit_index).to_bytes(len(block), "little")


def damage_all_blocks(column):
    for key, block in load_blocks(column):
        save_block(column, key, flip_bit(block, len(block) * 8 - 1))


SNAPSHOT_REPORTS = (
    lambda: api.table(at=T0 + 3 * HOUR, source="accountant").snapshot.ads,
    lambda: api.table(at=T0 + 2 * DAY, source="accountant").snapshot.ads,
)
REPORTS_BY_TABLE = frozendict(
    aggregates=(
        lambda: api.usage(every="day").rows,
        lambda: api.usage(every="hour").rows,
        lambda: api.usage(since=T0 - 64 * DAY, until=T0 + 64 * DAY, by="submitter").rows,
    ),
    demand_blocks=(lambda: api.report().rows,),
    samples=(lambda: api.quotas(at=T0 + 2 * HOUR).rows, lambda: api.quotas(at=T0 + 2 * DAY).rows),
    snapshots=SNAPSHOT_REPORTS,
    snapshot_baselines=SNAPSHOT_REPORTS,
)


def build_reports(column):
    """Return the results of the reports that read `column`."""
    return [build_report() for build_report in REPORTS_BY_TABLE[column.table.name]]


@pytest.mark.parametrize("column", [*CACHE_COLUMNS, *DATA_COLUMNS], ids=str)
def test_forty_random_bit_flips_in_each_table_give_the_same_figures_or_an_error(ingest_pool_data, column):
    ingest_pool_data()
    expected_results, blocks = build_reports(column), load_blocks(column)
    rng = random.Random(1)
    error_messages = []
    for _ in range(40):
        key, block = rng.choice(blocks)
        save_block(column, key, flip_bit(block, rng.randrange(len(block) * 8)))
        for build_report, expected_result in zip(REPORTS_BY_TABLE[column.table.name], expected_results, strict=True):
            try:
                assert build_report() == expected_result
            except api.Error as error:
                error_messages.append(str(error))
        save_block(column, key, block)

    assert error_messages
    assert all("is damaged" in message for message in error_messages)


@pytest.mark.parametrize(
    "command_line", ["usage", "report", "report --format html", "-source jobs", "ingest new/history", "ingest other.db"]
)
def test_damaged_cache_is_an_error_that_rebuild_repairs(run_cli, ingest_pool_data, write_file, command_line):
    ingest_pool_data()
    api.ingest(write_file("new/history", make_job_ad(99)), db="other.db")
    for column in CACHE_COLUMNS:
        damage_all_blocks(column)

    result = run_cli(*command_line.split())

    assert result.code == 1
    assert result.err.count("\n") == 1
    assert "ingest --rebuild" in result.err
    assert run_cli("ingest", "--rebuild").code == 0
    assert run_cli(*command_line.split()).code in (0, 3)
    assert api.usage().facts["total"]["jobs"] == (31 if command_line.startswith("ingest") else 30)


@pytest.mark.parametrize("block", [b"", b"\0" * 7, b"\0" * 100])
def test_cache_block_replaced_by_zeros_is_an_error(ingest_pool_data, switch_database, block):
    ingest_pool_data()
    for key, _ in load_blocks(schema.aggregates.c.block):
        save_block(schema.aggregates.c.block, key, block)
    with pytest.raises(api.Error, match="ingest --rebuild"):
        api.usage()


def test_copy_of_source_with_damaged_cache_has_intact_figures(ingest_pool_data):
    ingest_pool_data()
    expected_rows = api.report().rows
    for column in CACHE_COLUMNS:
        damage_all_blocks(column)
    api.ingest("test.db", db="copy.db")
    assert api.report(db="copy.db").rows == expected_rows


@pytest.mark.parametrize("column", DATA_COLUMNS, ids=str)
def test_damaged_data_is_not_copied_and_is_restored_from_backup(ingest_pool_data, switch_database, column):
    ingest_pool_data()
    location = os.environ["USERPRIO_DB"]
    expected_results = build_reports(column)
    api.ingest(location, db="backup.db")
    damage_all_blocks(column)

    with pytest.raises(api.Error, match=f"{location}: a stored sample or snapshot is damaged"):
        api.ingest(location, db="backup.db", rescan=True)
    assert "damaged" in api.ingest(rebuild=True).warnings[0]
    api.ingest("backup.db", rescan=True)

    assert build_reports(column) == expected_results


@pytest.mark.parametrize("kept_bytes", [10, 50, 100, 16384, 100_001, -16384, -512, -1])
@pytest.mark.parametrize("command_line", ["usage --db cut.db", "ingest --rebuild --db cut.db", "ingest cut.db"])
def test_truncated_database_is_called_truncated_and_is_unchanged(run_cli, ingest_ads, kept_bytes, command_line):
    ingest_ads(make_job_ad(1))
    content = Path("test.db").read_bytes()[:kept_bytes]
    Path("cut.db").write_bytes(content)

    result = run_cli(*command_line.split())

    assert result.code == 1
    assert "cut.db: the database is truncated" in result.err
    assert Path("cut.db").read_bytes() == content


@pytest.mark.parametrize("file_name", ["backup.db", "history.db", "pool.sqlite3", "pool.db.backup-0002", "backup"])
def test_empty_database_source_is_refused(write_file, file_name):
    with pytest.raises(api.Error, match="the database file is empty"):
        api.ingest(write_file(file_name))
    assert not os.path.exists("test.db")


@pytest.mark.parametrize("file_name", ["history", "history.20260301T000000", "history.bak", "ap1.queue"])
def test_empty_history_file_is_accepted(run_cli, write_file, file_name):
    assert run_cli("ingest", write_file(file_name)).code == 0


def test_compressed_block_with_equal_adler_checksum_is_damaged():
    original_data, changed_data = bytes([1, 2, 1]), bytes([2, 0, 2])
    assert zlib.adler32(original_data) == zlib.adler32(changed_data)
    with pytest.raises(DamagedDataError):
        decompress_block(zlib.compress(changed_data) + compress_block(original_data)[-4:])
