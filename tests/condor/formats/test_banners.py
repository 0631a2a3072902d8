"""Banners with no spaces around `=`, which may end in submitter text."""

import io

import pytest

from tests.support.ad_builders import FIXTURES, HOUR, T0, make_epoch_ad, make_job_ad, map_column_by_key
from tests.tools.truncation_fuzzer import parse_history
from userprio import api
from userprio.condor.formats.chunks import BANNER_TERMINATOR, ChunkReader

BATCH_NAMES = [
    "sweep lr = 0.1",
    'x AccountingGroup = "b.v',
    'x" AccountingGroup = "b.v"',
    "x JobUniverse = 12",
    f"x CurrentTime={T0 + 9 * HOUR}",
    f'" CurrentTime={T0 + 9 * HOUR} ProcId=-1000 Owner="eve',
    "*** a = b\\",
    "a = é " * 2000,
]


def format_batch_fields(batch_name):
    escaped_name = batch_name.replace('"', '\\"')
    return f' DAGManJobId=1234567890 JobBatchId="{escaped_name}" JobBatchName="{escaped_name}"'


def build_history_record(cluster_id, batch_name, group="a.u"):
    body = make_job_ad(cluster_id, group, banner=False).removesuffix("\n")
    fields = f'ClusterId={cluster_id} ProcId=0 Owner="alice" CompletionDate={T0 + HOUR} CurrentTime={T0 + 2 * HOUR}'
    return f"{body}*** Offset=0 {fields}{format_batch_fields(batch_name)}\n"


def build_epoch_record(cluster_id, batch_name, group="a.u"):
    """Return a run of one hour whose end time is only in the banner."""
    record = make_epoch_ad(cluster_id, group, EpochWriteDate=None).removesuffix("\n")
    return f"{record}{format_batch_fields(batch_name)}\n"


def test_ingest_with_recorded_batch_names_stores_every_job_without_warning(run_cli):
    result = run_cli("ingest", FIXTURES / "htcondor-26/batch-name.history.gz")
    assert result.code == 0
    assert result.out == ""
    assert result.err == ""
    assert api.status().facts["jobs"] == 4


@pytest.mark.parametrize("batch_name", BATCH_NAMES, ids=lambda batch_name: batch_name[:30])
@pytest.mark.parametrize("build_record", [build_history_record, build_epoch_record])
def test_ingest_with_submitter_text_in_banner_ignores_the_text(ingest_ads, build_record, batch_name):
    summary = ingest_ads(build_record(1, batch_name), build_record(2, batch_name, group=None))
    assert summary.warnings == []
    assert map_column_by_key(api.usage(by="submitter").rows, "submitter", "slot_hours") == {"a.u@x": 1, "alice@x": 1}


@pytest.mark.parametrize("first_line", ["", "ClusterId = 2\n"])
@pytest.mark.parametrize("batch_name", BATCH_NAMES[:-1])
@pytest.mark.parametrize("build_record", [build_history_record, build_epoch_record])
def test_parse_with_banner_truncated_at_any_offset_recovers_next_record(build_record, batch_name, first_line):
    record = build_record(1, batch_name).encode()
    next_record = (first_line + build_record(2, batch_name, "c.w").replace(first_line, "")).encode()
    ((job_id, expected_job),) = parse_history(next_record).jobs.items()
    for offset in range(record.index(b"\n*** ") + len(b"\n*** O"), len(record)):
        jobs, has_errors = parse_history(record[:offset] + next_record)
        assert jobs.get(job_id) == expected_job, record[:offset][-60:]
        assert has_errors, record[:offset][-60:]


def test_chunk_with_long_banner_across_two_reads_ends_after_the_banner():
    record = build_history_record(1, "x" * 5000).encode()
    assert list(ChunkReader(io.BytesIO(record[-100:]), record[:-100], BANNER_TERMINATOR)) == [record]
