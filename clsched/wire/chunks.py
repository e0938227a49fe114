"""Messages with bulk data, written and read with no copy beyond those that gRPC makes.

The protobuf runtime copies a bytes field when it is set, serialized, parsed and read. Here the data, which is field 1
of both chunk messages, is spliced in front of the other fields, and sliced off again.
"""

from functools import lru_cache
from typing import TypeVar

from clsched.wire import clsched_pb2 as pb

Chunk = TypeVar("Chunk", pb.UploadRequest, pb.DownloadResponse)

Parts = list[bytes | memoryview]
"""A serialized message, until it is joined."""

_DATA_TAG = 0x0A


def field(number: int, parts: Parts) -> Parts:
    """A field of bytes, or a nested message, made of these parts. Its number is under 16."""
    return [_numbered(number << 3 | 2, sum(map(len, parts))), *parts]


def encode_chunk(message: Chunk, data: memoryview) -> bytes:
    return b"".join([*field(1, [data]), message.SerializeToString()])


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


@lru_cache(1024)
def _numbered(tag: int, number: int) -> bytes:
    """A tag and a varint."""
    encoded = [tag]
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
