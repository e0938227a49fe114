"""Decompression with a bound. The formats' libraries let a chunk inflate to any size before they look at it."""

import bz2
import lzma
import zlib
from typing import Any

COMPRESSORS = frozenset({"blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"})

_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS
_STREAM_STARTS = {"gzip": (b"\x1f\x8b",), "bz2": (b"BZh",), "lzma": (b"\xfd7zXZ",)}
_MOST_STREAMS = 4096


def stored_limit(nbytes: int) -> int:
    """More than any compressor makes of so many bytes."""
    return nbytes + nbytes // 8 + 4096


def check_stated_size(name: str | None, data: bytes, limit: int) -> None:
    """Blosc and LZ4 state how much they give, and their libraries take that on trust."""
    if name in ("blosc", "lz4"):
        size, stored = (data[4:8], data[12:16]) if name == "blosc" else (data[:4], b"")
        if len(size) < 4 or int.from_bytes(size, "little") > limit or int.from_bytes(stored, "little") > len(data):
            raise _too_much(limit)


def inflate(config: dict[str, Any], data: bytes, limit: int) -> bytes:
    """Undoes the compressor that a numcodecs configuration names, unless that would give more than `limit` bytes."""
    name = config["id"]
    if name == "zstd":
        import imagecodecs  # Unlike numcodecs, it takes a bound for a frame that does not state its size.

        try:
            return bytes(imagecodecs.zstd_decode(data, out=limit))
        except imagecodecs.ZstdError:
            raise _too_much(limit) from None
    if name in ("blosc", "lz4"):
        import numcodecs

        check_stated_size(name, data, limit)
        return bytes(numcodecs.get_codec({"id": name}).decode(data))
    result, streams = b"", 0
    while True:  # Parallel compressors write several streams, one after another.
        decoder: Any = bz2.BZ2Decompressor() if name == "bz2" else zlib.decompressobj(_ZLIB_OR_GZIP)
        if name == "lzma":
            decoder = lzma.LZMADecompressor(config.get("format", lzma.FORMAT_AUTO), filters=config.get("filters"))
        result += decoder.decompress(data, limit + 1 - len(result))
        if len(result) > limit or not decoder.eof or (streams := streams + 1) > _MOST_STREAMS:
            raise _too_much(limit)
        if not (data := decoder.unused_data).startswith(_STREAM_STARTS.get(name, ())):
            return bytes(result)


def _too_much(limit: int) -> ValueError:
    return ValueError(f"a chunk is damaged, or inflates to more than the {limit} bytes that it should have")
