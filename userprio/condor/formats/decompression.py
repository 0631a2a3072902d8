"""Streaming decompression of gzip, xz, bzip2 and zstd files, up to the last recoverable byte.

The standard library's readers are not used: `lzma.open` and `bz2.open` report a normal end of file at padding or
corrupt data between two streams, and so silently lose the rest of the file.
"""

import io
import sys
from collections.abc import Callable
from typing import Any
lazy import bz2
lazy import lzma
lazy from compression import zstd

lazy from isal import igzip_lib

_DECOMPRESSION_BUFFER_BYTES = 2**18

_GZIP_MAGIC = b"\x1f\x8b"
_XZ_MAGIC = b"\xfd7zXZ"
_BZIP2_MAGICS = tuple(b"BZh%d%s" % (level, block_magic) for level in range(1, 10) for block_magic in (b"1AY&", b"\x17"))
"""These include the start of the first block, because `BZh` alone could be the start of an attribute name."""
_ZSTD_MAGICS = tuple(magic.to_bytes(4, "little") for magic in (0xFD2FB528, *range(0x184D2A50, 0x184D2A60)))
"""The magic numbers of a data frame and of the skippable frames. The output of pzstd starts with a skippable frame."""

type DecompressorFactory = Callable[[], tuple[Any, type[Exception]]]
"""Returns a decompressor for one stream, and the exception type that it raises for corrupt data."""


class DecompressingReader(io.BufferedIOBase):
    """A readable stream of the decompressed content of `compressed_stream`, which may hold several streams."""

    def __init__(self, compressed_stream: io.BufferedIOBase, create_decompressor: DecompressorFactory) -> None:
        self.is_corrupt = False
        self._compressed_stream = compressed_stream
        self._create_decompressor = create_decompressor
        self._decompressor, self._error_type = create_decompressor()
        self._position = 0

    def read(self, size: int | None = -1) -> bytes:
        """Return up to `size` decompressed bytes. Raise `EOFError` if none precede a truncation or corrupt data."""
        chunks, byte_count = list[bytes](), 0
        if size is None or size < 0:
            size = sys.maxsize
        while byte_count < size and not self.is_corrupt:
            chunk = self._decompress_chunk(min(size - byte_count, _DECOMPRESSION_BUFFER_BYTES))
            if chunk is None:
                break
            chunks.append(chunk)
            byte_count += len(chunk)
        if self.is_corrupt and not byte_count:
            raise EOFError
        self._position += byte_count
        return b"".join(chunks)

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        """Move to the absolute `position`, or to the end if that is earlier, and return the new position."""
        if position < self._position:
            self._compressed_stream.seek(0)
            self._decompressor, _ = self._create_decompressor()
            self._position, self.is_corrupt = 0, False
        while self._position < position and not self.is_corrupt:
            if not self.read(min(position - self._position, _DECOMPRESSION_BUFFER_BYTES)):
                break
        return self._position

    def _decompress_chunk(self, max_bytes: int) -> bytes | None:
        """Return up to `max_bytes` of content, or None at the end of the last stream or at corrupt data."""
        if self._decompressor.eof:
            compressed_bytes = self._decompressor.unused_data
            # NUL padding between streams can have any length.
            while not (compressed_bytes := compressed_bytes.lstrip(b"\0")):
                if not (compressed_bytes := self._compressed_stream.read(_DECOMPRESSION_BUFFER_BYTES)):
                    return None
            self._decompressor, _ = self._create_decompressor()
        elif self._decompressor.needs_input:
            compressed_bytes = self._compressed_stream.read(_DECOMPRESSION_BUFFER_BYTES)
            self.is_corrupt = not compressed_bytes
        else:
            compressed_bytes = b""
        try:
            return bytes(self._decompressor.decompress(compressed_bytes, max_bytes))
        except self._error_type:
            self.is_corrupt = True
            return None


def find_decompressor_factory(leading_bytes: bytes) -> DecompressorFactory | None:
    """Return the factory for a file that starts with `leading_bytes`, or None if the file is not compressed."""
    if leading_bytes.startswith(_GZIP_MAGIC):
        return _create_gzip_decompressor
    if leading_bytes.startswith(_XZ_MAGIC):
        return _create_xz_decompressor
    if leading_bytes.startswith(_BZIP2_MAGICS):
        return _create_bzip2_decompressor
    if leading_bytes.startswith(_ZSTD_MAGICS):
        return _create_zstd_decompressor
    return None


def _create_gzip_decompressor() -> tuple[Any, Any]:
    return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP), igzip_lib.IsalError


def _create_xz_decompressor() -> tuple[Any, type[Exception]]:
    return lzma.LZMADecompressor(), lzma.LZMAError


def _create_bzip2_decompressor() -> tuple[Any, type[Exception]]:
    return bz2.BZ2Decompressor(), OSError


def _create_zstd_decompressor() -> tuple[Any, type[Exception]]:
    window_log_max = zstd.DecompressionParameter.window_log_max  # The default rejects the output of `zstd --long=28`.
    return zstd.ZstdDecompressor(options={window_log_max: window_log_max.bounds()[1]}), zstd.ZstdError
