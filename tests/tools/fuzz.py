"""Fuzz the parsers with atheris. An input may be rejected with `Error`, but must not cause a crash or a hang."""

import contextlib
import gzip
import io
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["userprio"]):
    # The parsers import these lazily, which would be after instrumentation has ended.
    import userprio.condor.formats.export_tables
    import userprio.condor.formats.long_format  # noqa: F401
    from tests.support.ad_builders import (
        BUSY_POOL,
        FIXTURES,
        T0,
        make_accountant_dump,
        make_epoch_ad,
        make_job_ad,
        make_running_ad,
        make_submitter_ad,
    )
    from userprio.commands.priorities.ad_format import render_long_ads
    from userprio.commands.priorities.layout import PriorityTableOptions, build_priority_table
    from userprio.commands.priorities.table_format import render_classic_table, render_priority_table
    from userprio.condor.accountant_ads import parse_accountant_source
    from userprio.condor.collector_ads import summarize_slot_ads, summarize_submitter_ads
    from userprio.condor.config.loader import build_negotiator_config
    from userprio.condor.formats.chunks import ChunkReader
    from userprio.condor.formats.detection import ContentType, detect_ad_source
    from userprio.condor.jobs.attributes import build_job_projection
    from userprio.condor.jobs.parser import parse_job_ads
    from userprio.core.accountant.snapshot import build_demand_sample, roll_up_snapshot
    from userprio.core.arrays import concat_tables, take_rows
    from userprio.core.errors import Error
    from userprio.core.jobs.merge import merge_job_records
    from userprio.core.jobs.spans import compute_spans
    from userprio.store.encoding import encode_snapshot_delta

KEPT_ATTRIBUTE_NAMES = ["ProjectName"]
DEFAULT_PRIORITY_FACTOR = 1000
MAX_SEED_BYTES = 7000


class InMemoryIdResolver:
    """An `IdResolver` whose IDs are indices into the accounts and attribute sets of `batch`."""

    def __init__(self, batch):
        self._accounts = batch.accounts
        self._attribute_sets = list(batch.attribute_sets)

    def get_account(self, account_id):
        return self._accounts[account_id]

    def load_attribute_sets(self, attribute_set_ids):
        return [self._attribute_sets[attribute_set_id] for attribute_set_id in attribute_set_ids]

    def resolve_attribute_set_ids(self, attribute_sets):
        self._attribute_sets += attribute_sets
        return list(map(self._attribute_sets.index, attribute_sets))


def iter_job_tables(source):
    """Yield the raw tables of `source`, split into chunks as `ingest` splits them."""
    projection, terminator = build_job_projection(KEPT_ATTRIBUTE_NAMES), source.find_terminator()
    if terminator is None:
        yield from source.iter_raw_tables(projection)
        return
    chunk_reader = ChunkReader(source.stream, source.head, terminator)
    for chunk in chunk_reader:
        if isinstance(chunk, bytes):
            yield source.syntax.scan_chunk(chunk, projection, is_first_chunk=True)[0]
    if source.syntax.is_export:
        yield source.syntax.scan_chunk(chunk_reader.tail, projection, is_first_chunk=False, is_last_chunk=True)[0]


def check_job_source(source):
    """Assert that the spans of `source` are valid, and independent of the order and duplication of its records."""
    for raw_table in iter_job_tables(source):
        batch = parse_job_ads(raw_table, KEPT_ATTRIBUTE_NAMES)
        if not batch.records.row_count:
            continue
        reversed_duplicates = take_rows(concat_tables([batch.records] * 2), slice(None, None, -1))
        spans, spans_from_duplicates = (
            compute_spans(merge_job_records(records, InMemoryIdResolver(batch))).spans
            for records in (batch.records, reversed_duplicates)
        )
        assert np.array_equal(spans.totals_matrix, spans_from_duplicates.totals_matrix)
        assert (spans.start_time >= 0).all()
        assert (spans.start_time <= spans.end_time).all()
        assert (spans.totals_matrix >= 0).all()
        assert np.isfinite(spans.totals_matrix).all()


def check_accountant_source(source):
    """Encode and render each snapshot of `source`, which must not raise an unexpected exception."""
    table_options = PriorityTableOptions(("all", "groupid", "order", "sortkey"))
    for snapshot in parse_accountant_source(source, T0):
        build_demand_sample(snapshot)
        encode_snapshot_delta(snapshot.ads, snapshot.ads[1:])
        render_long_ads(snapshot, range(len(snapshot.ads)), is_modular=True)
        render_classic_table(snapshot, table_options, DEFAULT_PRIORITY_FACTOR)
        render_priority_table(build_priority_table(roll_up_snapshot(snapshot, DEFAULT_PRIORITY_FACTOR), table_options))


def check_input(input_bytes):
    """Parse `input_bytes` as the content type that is detected. This is the fuzz target."""
    with contextlib.suppress(Error):
        source = detect_ad_source(io.BytesIO(input_bytes), "input")
        match source.content_type:
            case ContentType.JOBS:
                check_job_source(source)
            case ContentType.ACCOUNTANT:
                check_accountant_source(source)
            case ContentType.SLOTS:
                summarize_slot_ads(source, build_negotiator_config({}))
            case ContentType.SUBMITTERS:
                summarize_submitter_ads(source, build_negotiator_config({}))


def iter_seeds():
    """Yield the inputs of the initial corpus."""
    second_run_attributes = {
        "JobStartDate": T0,
        "NumShadowStarts": 2,
        "RemoteWallClockTime": 9000,
        "CumulativeSlotTime": "3 * 3000",
    }
    texts = [
        make_epoch_ad(1) + make_job_ad(1, start=T0 + 9000, **second_run_attributes),
        make_running_ad(1),
        make_job_ad(1)[:300] + make_job_ad(2, None, RoutedToJobId='"3.0"', QDate=T0, NumJobStarts=1),
        make_accountant_dump(T0, {"a.u@x": (1, 1)}),
        make_submitter_ad("u@x", T0, 1, 1),
    ]
    yield from map(str.encode, texts)
    yield (FIXTURES / "cases/table-cases/collector-states/tree-abc.ads").read_bytes()
    for path in [*BUSY_POOL.glob("exports/*.gz"), *BUSY_POOL.glob("snapshots/*final/*.gz")]:
        yield gzip.decompress(path.read_bytes())[:MAX_SEED_BYTES]


def main():
    """Run the fuzzer. Command-line arguments are passed to libFuzzer."""
    with tempfile.TemporaryDirectory() as corpus_directory:
        for seed_index, seed in enumerate(iter_seeds()):
            Path(corpus_directory, str(seed_index)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=5", "-rss_limit_mb=8000", corpus_directory], check_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
