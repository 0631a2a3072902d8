"""Complete, truncated and padded compressed files, and sources that yield no job."""

import bz2
import gzip
import lzma
import struct
import zlib
from collections.abc import Callable
from compression import zstd
from typing import NamedTuple

import pytest

from tests.support.ad_builders import T0, make_job_ad
from userprio import api
from userprio.condor.formats import decompression
from userprio.condor.formats.input_files import open_input_file


class Codec(NamedTuple):
    """The standard library's functions for one compression format."""

    compress: Callable
    create_decompressor: Callable


CODEC_BY_SUFFIX = frozendict(
    gz=Codec(gzip.compress, lambda: zlib.decompressobj(31)),
    xz=Codec(lambda content: lzma.compress(content, preset=0), lzma.LZMADecompressor),
    bz2=Codec(lambda content: bz2.compress(content, 1), bz2.BZ2Decompressor),
    zst=Codec(zstd.compress, zstd.ZstdDecompressor),
)


def make_history(first_cluster_id, job_count):
    cluster_ids = range(first_cluster_id, first_cluster_id + job_count)
    return "".join(make_job_ad(cluster_id, start=T0 + 60 * cluster_id) for cluster_id in cluster_ids).encode()


def count_stored_jobs():
    return api.status().facts["jobs"]


def count_recoverable_jobs(suffix, compressed_bytes):
    """Return the number of complete records that the standard library's decompressor gets from `compressed_bytes`."""
    decompressor = CODEC_BY_SUFFIX[suffix].create_decompressor()
    content = decompressor.decompress(compressed_bytes)
    while chunk := decompressor.decompress(b""):
        content += chunk
    return content.rpartition(b"\n")[0].count(b"\n*** ")


@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
def test_ingest_of_history_with_compressed_rotation_reads_both_files(run_cli, tmp_path, suffix):
    compress = CODEC_BY_SUFFIX[suffix].compress
    (tmp_path / f"history.1.{suffix}").write_bytes(compress(make_history(0, 2)) + compress(make_history(2, 3)))
    (tmp_path / "history").write_bytes(make_history(5, 1))
    assert run_cli("ingest", "history").code == 0
    assert count_stored_jobs() == 6


@pytest.mark.parametrize("length_percent", [40, 99])
@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
def test_ingest_with_truncated_file_stores_recoverable_jobs_and_resumes(run_cli, tmp_path, suffix, length_percent):
    compressed_bytes, path = CODEC_BY_SUFFIX[suffix].compress(make_history(0, 3000)), tmp_path / f"history.{suffix}"
    truncated_bytes = compressed_bytes[: len(compressed_bytes) * length_percent // 100]
    path.write_bytes(truncated_bytes)
    result = run_cli("ingest", path)
    assert result.code == 1
    assert "truncated" in result.err.partition(path.name)[2]
    expected_job_count = count_recoverable_jobs(suffix, truncated_bytes)
    assert expected_job_count > 0
    assert count_stored_jobs() == expected_job_count

    path.write_bytes(compressed_bytes)
    assert run_cli("ingest", path).code == 0
    assert count_stored_jobs() == 3000


@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
@pytest.mark.parametrize("job_count", [3, 1000])
def test_ingest_with_invalid_trailing_bytes_stores_every_job_and_fails(run_cli, tmp_path, suffix, job_count):
    (tmp_path / "history.1").write_bytes(CODEC_BY_SUFFIX[suffix].compress(make_history(0, job_count)) + b"junk" * 20)
    assert run_cli("ingest", "history.1").code == 1
    assert count_stored_jobs() == job_count


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("history.1.zst", b"\x28\xb5\x2f\xfd\0\0abc"),
        ("history.20260101T000000.gz", b"\x1f\x8b\x08"),
        ("history.old", b"\0" * 5000),
        ("history.2.xz", b"\xfd7zXZ\0junk and more junk"),
        ("history-20260101.zip", b"PK\3\4\0\0"),
    ],
)
@pytest.mark.parametrize("source_path", ["spool", "spool/history"])
def test_ingest_with_unreadable_rotation_reports_its_name(run_cli, write_file, file_name, content, source_path):
    write_file("spool/history", make_job_ad(1)).with_name(file_name).write_bytes(content)
    result = run_cli("ingest", source_path)
    assert result.code in (1, 3)
    assert file_name in result.err
    assert count_stored_jobs() == 1


@pytest.mark.parametrize(
    "content",
    [
        "hello\n",
        '{"hits": {"hits": [{"_source": {"GlobalJobId": "ap#1.0#5", "ProcId": 0}}]}}\n',
        'ClusterId = 1\nProcId = 0\n*** Offset = 0 ClusterId = 1 ProcId = 0 Owner = "a" CompletionDate = 0\n',
    ],
    ids=["plain text", "nested JSON", "no GlobalJobId"],
)
@pytest.mark.parametrize("source_path", ["incoming", "incoming/data"])
def test_ingest_of_source_with_no_valid_job_reports_its_path(run_cli, write_file, content, source_path):
    write_file("incoming/data", content)
    result = run_cli("ingest", source_path)
    assert result.code in (1, 3)
    assert "incoming" in result.err


@pytest.mark.parametrize("padding_bytes", [4, 2**18 + 4, 2**20])
@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
def test_ingest_with_padding_between_streams_stores_every_job(run_cli, tmp_path, suffix, padding_bytes):
    compress, padding = CODEC_BY_SUFFIX[suffix].compress, bytes(padding_bytes)
    streams = [compress(make_history(0, 2)), compress(b""), compress(make_history(2, 3))]
    (tmp_path / "history.1").write_bytes(padding.join(streams) + padding)
    assert run_cli("ingest", "history.1").code == 0
    assert count_stored_jobs() == 5


@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
def test_read_with_stream_boundary_at_any_buffer_offset_returns_all_content(tmp_path, monkeypatch, suffix):
    streams = [CODEC_BY_SUFFIX[suffix].compress(make_history(cluster_id, 1)) for cluster_id in range(3)]
    path = tmp_path / "history.1"
    path.write_bytes(streams[0] + streams[1] + bytes(8) + streams[2])
    for buffer_bytes in range(1, 500):
        monkeypatch.setattr(decompression, "_DECOMPRESSION_BUFFER_BYTES", buffer_bytes)
        with open_input_file(str(path)) as stream:
            assert stream.read() == make_history(0, 3)


@pytest.mark.parametrize("fragment_bytes", [1, 5, 40])
@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
def test_ingest_with_truncated_stream_after_padding_reports_error(run_cli, tmp_path, suffix, fragment_bytes):
    compress = CODEC_BY_SUFFIX[suffix].compress
    fragment = compress(make_history(2, 3))[:fragment_bytes]
    (tmp_path / "history.1").write_bytes(compress(make_history(0, 2)) + bytes(2**19) + fragment)
    assert "truncated or corrupt" in run_cli("ingest", "history.1").err
    assert count_stored_jobs() == 2


@pytest.mark.parametrize("magic_number", [0x184D2A50, 0x184D2A5F])
@pytest.mark.parametrize("payload_bytes", [0, 4, 2**19])
def test_ingest_with_skippable_zstd_frames_stores_every_job(run_cli, tmp_path, magic_number, payload_bytes):
    frame = struct.pack("<II", magic_number, payload_bytes) + b"x" * payload_bytes
    content = frame + zstd.compress(make_history(0, 2)) + frame + zstd.compress(make_history(2, 3)) + frame
    (tmp_path / "history.20260310T020000.zst").write_bytes(content)
    assert run_cli("ingest", "history").code == 0
    assert count_stored_jobs() == 5


def test_ingest_with_long_zstd_window_stores_every_job(run_cli, tmp_path):
    with zstd.open(tmp_path / "history.zst", "wb", options={zstd.CompressionParameter.window_log: 28}) as file:
        file.write(make_history(0, 2))
    assert run_cli("ingest", "history.zst").code == 0
    assert count_stored_jobs() == 2


def test_ingest_with_attribute_resembling_bzip2_magic_reads_plain_text(ingest_ads):
    assert ingest_ads("BZh91 = 1\n", make_job_ad(1)).jobs == 1
