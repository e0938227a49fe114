"""TIFF strips and tiles that are pictures with a size of their own, which tifffile would decode whatever that is."""

import math
import re
import struct
from typing import Any

import numpy as np

from clsched.formats.inflate import inflate
from clsched.limits import MIB
from clsched.tensor import Array, Shape

_JPEG = 6, 7, 33007, 34892
_JPEG_2000 = 33003, 33004, 33005, 34712
_LERC = 34887
_WEBP = 34927, 50001
_DECODERS = {
    **dict.fromkeys(_JPEG_2000, "jpeg2k_decode"),
    **dict.fromkeys(_WEBP, "webp_decode"),
    **dict.fromkeys((22610, 34934), "jpegxr_decode"),
    **dict.fromkeys((50002, 52546), "jpegxl_decode"),
    34933: "png_decode",
}
PICTURE_CODECS = frozenset({*_JPEG, _LERC, *_DECODERS})

_JPEG_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd9\xff]")  # The other markers have no length.
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN = 0xDA
_CODESTREAM = b"\xff\x4f\xff\x51"
_TILE_COST = 4096  # OpenJPEG takes about so many bytes for each component of each tile that a header claims.
_ZSTD = b"\x28\xb5\x2f\xfd"


def decode_picture(kind: Any, data: bytes, number: int, tables: bytes | None, inside: Shape) -> Array:
    """Gives depth, length, width and samples, like tifffile. `inside` is the part of those that lies in the image."""
    import imagecodecs

    limit = 2 * math.prod(kind.chunks) * kind.dtype.itemsize + MIB  # A writer may pad a strip with further rows.
    # These two decoders take their working memory before they look at the size of their output.
    if kind.compression in _JPEG:
        _check(_jpeg_bytes((kind.jpegheader or b"") + data), limit)
    elif kind.compression in _JPEG_2000:
        _check(_jpeg_2000_bytes(data), limit)
    elif kind.compression == _LERC:
        data = _bare_lerc(data, limit)
        _bounded(imagecodecs.lerc_decode, data, limit)
    if kind.compression not in _DECODERS:  # tifffile knows JPEG's colour spaces, and LERC's predictors.
        decoded: Array = kind.decode(data, number, jpegtables=tables, jpegheader=kind.jpegheader)[0]
        return decoded
    # WebP leaves out an alpha channel that is all opaque.
    options = {"hasalpha": True} if kind.compression in _WEBP and kind.samplesperpixel == 4 else {}
    return _shaped(kind, _bounded(getattr(imagecodecs, _DECODERS[kind.compression]), data, limit, **options), inside)


def _check(nbytes: float, limit: int) -> None:
    if nbytes > limit:
        raise ValueError("a strip or tile holds a picture that is far larger than it should be")


def _bounded(decode: Any, data: bytes, limit: int, **options: Any) -> Array:
    try:
        picture: Array = decode(data, out=np.zeros(limit, np.uint8).data, **options)
    except ValueError as error:
        _check(math.inf if "buffer is smaller" in str(error) else 0, limit)
        raise
    return picture


def _shaped(kind: Any, picture: Array, inside: Shape) -> Array:
    """At the image's edge, a picture may be whole or cut short."""
    depth, length, width, samples = inside
    if kind.is_tiled:
        whole = kind.tiledepth, kind.tilelength, kind.tilewidth, samples
        shapes = [whole, inside, (depth, length, kind.tilewidth, samples)]
    else:
        shapes = [(depth, max(length, picture.size // (width * samples)), width, samples)]
    for shape in shapes:
        if picture.size == math.prod(shape):
            return picture.reshape(shape)
    raise ValueError(f"a strip or tile holds a picture of shape {picture.shape}, which does not fit it")


def _jpeg_bytes(data: bytes) -> int:
    """The size of the largest frame that is declared before the first scan."""
    sizes, at = list[int](), 0
    while (found := _JPEG_SEGMENT.search(data, at)) and found[0][1] != _JPEG_SCAN:
        at = found.end()
        if found[0][1] in _JPEG_FRAMES and at + 8 <= len(data):
            bits, length, width, samples = struct.unpack_from(">BHHB", data, at + 2)
            sizes.append(length * width * samples * (2 if bits > 8 else 1))
        at += int.from_bytes(data[at : at + 2], "big")
    if not sizes:
        raise ValueError("a strip or tile has no JPEG header")
    return max(sizes)


def _jpeg_2000_bytes(data: bytes) -> int:
    """The size that a codestream declares, bare or in the boxes of a JP2 file, or else the cost of its own tiles."""
    at, colours = 0, 1
    try:
        while not data.startswith(_CODESTREAM, at):
            size, name = struct.unpack_from(">I4s", data, at)
            header = 16 if size == 1 else 8
            size = struct.unpack_from(">Q", data, at + 8)[0] if size == 1 else size
            if name == b"pclr":
                colours = max(colours, *struct.unpack_from(">2xB", data, at + header))
            at += header if name in (b"jp2h", b"jp2c") else min(max(size, header), len(data))
        right, bottom, left, top, across, down, x, y, samples, bits = struct.unpack_from(">8IHB", data, at + 8)
        tiles: int = math.ceil((right - x) / across) * math.ceil((bottom - y) / down)
    except (struct.error, ZeroDivisionError):
        raise ValueError("a strip or tile has no JPEG 2000 header") from None
    nbytes: int = (right - left) * (bottom - top) * max(samples, colours) * (bits % 128 // 8 + 1)
    return max(nbytes, int(tiles * samples * _TILE_COST))


def _bare_lerc(data: bytes, limit: int) -> bytes:
    """LERC may be compressed once more, and its decoder would undo that with no bound."""
    signatures = b"Lerc2 ", b"CntZImage "
    if not data.startswith(signatures):
        data = inflate({"id": "zstd" if data.startswith(_ZSTD) else "zlib"}, data, limit)
    if not data.startswith(signatures):
        raise ValueError("a strip or tile has no LERC header")
    return data
