"""Messages with bulk data, written and read with no copy beyond those that gRPC makes.

The protobuf runtime copies a bytes field when it is set, serialized, parsed and read. Here the data, which is field 1
of both chunk messages, is spliced in front of the other fields, and sliced off again. The bytes are the same.
"""

from typing import TypeVar

from clsched.wire import clsched_pb2 as pb

Chunk = TypeVar("Chunk", pb.UploadRequest, pb.DownloadResponse)

_DATA_TAG = 0x0A


def first_field_header(length: int) -> bytes:
    """What precedes that many bytes of a message's field 1."""
    header = bytearray([_DATA_TAG])
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)


def encode_chunk(message: Chunk, data: memoryview) -> bytes:
    return b"".join((first_field_header(len(data)), data, message.SerializeToString()))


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
