"""Messages with bulk data, written and read with no copy beyond those that gRPC makes.

The protobuf runtime copies a bytes field when it is set, serialized, parsed and read. Here the data, which is field 1
of both chunk messages, is spliced in front of the other fields, and sliced off again.
"""

from typing import TypeVar

from clsched.limits import CHUNK_BYTES
from clsched.wire import clsched_pb2 as pb

Chunk = TypeVar("Chunk", pb.UploadRequest, pb.DownloadResponse)

Parts = list[bytes | memoryview]
"""A serialized message, until it is joined."""

_DATA_TAG, _OUTPUT_TAG, _OFFSET_TAG = 0x0A, 0x10, 0x18


def field(number: int, parts: Parts) -> Parts:
    """A field of bytes, or a nested message, made of these parts. Its number is under 16."""
    return [_numbered(number << 3 | 2, sum(map(len, parts))), *parts]


def encode_chunk(message: pb.UploadRequest, data: memoryview) -> bytes:
    return b"".join([*field(1, [data]), message.SerializeToString()])


def around_download(output: int, offset: int, size: int) -> tuple[bytes, bytes]:
    """What comes before and after the data of a DownloadResponse. Padding gives all full chunks one length."""
    return _numbered(_DATA_TAG, size), _numbered(_OUTPUT_TAG, output, 5) + _numbered(_OFFSET_TAG, offset, 9)


def decode_chunk(kind: type[Chunk], raw: bytes) -> tuple[Chunk, memoryview]:
    """The message and its data. One with its fields in another order is parsed in the ordinary way."""
    view, length = memoryview(raw), 0
    for position, byte in enumerate(raw[1:5] if raw and raw[0] == _DATA_TAG else b""):
        length |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            start = position + 2
            if start + length <= len(raw) and not (message := kind.FromString(raw[start + length :])).data:
                return message, view[start : start + length]
            break
    message = kind.FromString(raw)
    return message, memoryview(message.data)


def _numbered(tag: int, number: int, width: int = 1) -> bytes:
    """A tag and a varint of at least `width` bytes."""
    encoded = [tag]
    while number > 0x7F or len(encoded) < width:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


FRAME_BYTES = CHUNK_BYTES + sum(map(len, around_download(0, 0, CHUNK_BYTES)))
"""The length of a DownloadResponse with a full chunk."""
