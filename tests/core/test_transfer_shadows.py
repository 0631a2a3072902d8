"""Transfer shadows use no slot time. The recorded job has CumulativeSlotTime 112: two runs on a slot of weight 2."""

import gzip
import itertools
import json
import os
import re
from pathlib import Path

import pytest

from tests.support.ad_builders import FIXTURES, HOUR, make_epoch_ad, read_text
from tests.support.frozen_databases import read_table_rows
from userprio import api

RECORDING_DIRECTORY = FIXTURES / "htcondor-26"
HISTORY = read_text(RECORDING_DIRECTORY / "common-files.history.gz")
EPOCH_HISTORY = read_text(RECORDING_DIRECTORY / "common-files.epoch_history.gz")
EPOCH_RECORDS = re.findall(r"(?ms).*?^\*\*\* .*?\n", EPOCH_HISTORY)
SHADOW_RECORDS = "".join(record for record in EPOCH_RECORDS if "ProcId = -1000" in record)
JOB_RECORDS = "".join(record for record in EPOCH_RECORDS if "ProcId = 0" in record)


def get_slot_seconds():
    return sum(row["slot_hours"] for row in api.usage(by="submitter").rows) * HOUR


def convert_to_long_format(text):
    return re.sub(r"(?m)^\*\*\* .*", "", text)


def convert_to_json_lines(text):
    ads = [re.findall(r'(?m)^(\w+) = ("[^"\\]*"|-?[\d.]+)$', ad) for ad in convert_to_long_format(text).split("\n\n")]
    return "".join(json.dumps({name: json.loads(value) for name, value in ad}) + "\n" for ad in ads if ad)


def restore_overcharged_database():
    Path(os.environ["USERPRIO_DB"]).write_bytes(
        gzip.decompress((RECORDING_DIRECTORY / "common-files.db.gz").read_bytes())
    )
    api.ingest(rebuild=True)


@pytest.mark.parametrize("convert_ads", [str, convert_to_long_format, convert_to_json_lines])
def test_ingest_with_transfer_shadows_charges_only_real_runs(ingest_ads, convert_ads):
    assert ingest_ads(convert_ads(EPOCH_HISTORY)).warnings == []
    ingest_ads(HISTORY)
    assert get_slot_seconds() == pytest.approx(112)


@pytest.mark.parametrize("convert_ads", [str, convert_to_long_format, convert_to_json_lines])
def test_ingest_with_only_transfer_shadows_stores_nothing(ingest_ads, convert_ads):
    ingest_ads(pool_size=1)
    assert ingest_ads(convert_ads(SHADOW_RECORDS)) == api.Summary()
    assert read_table_rows()["records"] == set()
    assert read_table_rows()["source_extents"] == set()


def test_ingest_with_transfer_shadow_attributes_set_by_submitter_charges_the_run(ingest_ads):
    ingest_ads(make_epoch_ad(1, ProcId=0, IsTransferShadow="true", JobStatus=9))
    assert get_slot_seconds() == HOUR


def test_overcharged_database_without_rescan_reports_314_slot_seconds():
    restore_overcharged_database()
    assert get_slot_seconds() == pytest.approx(314)


@pytest.mark.parametrize("file_texts", list(itertools.permutations([HISTORY, JOB_RECORDS, SHADOW_RECORDS])))
def test_rescan_in_any_order_matches_new_database(ingest_ads, monkeypatch, file_texts):
    restore_overcharged_database()
    for text in file_texts:
        assert ingest_ads(text, rescan=True).warnings == []
    assert get_slot_seconds() == pytest.approx(112)
    corrected_rows = api.jobs().rows
    monkeypatch.setenv("USERPRIO_DB", "new.db")
    ingest_ads(HISTORY, JOB_RECORDS)
    assert corrected_rows == api.jobs().rows


@pytest.mark.parametrize("convert_ads", [str, convert_to_long_format])
def test_rescan_without_real_epochs_keeps_the_first_run(ingest_ads, convert_ads):
    restore_overcharged_database()
    ingest_ads(convert_ads(SHADOW_RECORDS), rescan=True)
    assert get_slot_seconds() == pytest.approx(112)
    # The first run started at 1799408216 and lasted 26 s. The second started at 1799408343.
    first_run_rows = api.usage(by="submitter", until="2027-01-08 11:38:00").rows
    assert sum(row["slot_hours"] for row in first_run_rows) * HOUR == pytest.approx(52)


def test_rescan_repeated_changes_nothing(ingest_ads):
    restore_overcharged_database()
    ingest_ads(SHADOW_RECORDS, rescan=True)
    assert ingest_ads(SHADOW_RECORDS, rescan=True) == api.Summary()


def test_rescan_with_stored_shadow_as_only_record_removes_the_job(ingest_ads):
    shadow_record = next(record for record in EPOCH_RECORDS if "IsTransferShadow" in record)
    ingest_ads(shadow_record.replace("ProcId = -1000", "ProcId = 0"))
    assert len(read_table_rows()["records"]) == 1
    ingest_ads(shadow_record, rescan=True)
    assert read_table_rows()["records"] == set()
