"""An HDF5 file that its writer has open for others to read meanwhile, which the library allows only by its path.

Such a writer keeps the file consistent, but marks it as open, and does not keep the size in its superblock up to date.
"""

import io
import struct
from typing import Any, BinaryIO

from clsched.formats.disk import File

_SUPERBLOCK = struct.Struct("<11sB4Q")  # Its flags, and the addresses of the base, an extension, the end and the root.
_START = b"\x89HDF\r\n\x1a\n\x03\x08\x08"
_IS_SHARED = 4


def as_if_closed(file: File) -> BinaryIO:
    start = (stream := file.stream()).read(_SUPERBLOCK.size)
    if len(start) < _SUPERBLOCK.size or not start.startswith(_START) or not start[len(_START)] & _IS_SHARED:
        return stream
    _, _, base, extension, _, root = _SUPERBLOCK.unpack(start)
    block = _SUPERBLOCK.pack(_START, 0, base, extension, file.version.size, root)
    return _WithStart(stream, bytes(file.disk.library("numcodecs").JenkinsLookup3().encode(block)))


class _WithStart(io.BufferedReader):
    def __init__(self, stream: Any, start: bytes) -> None:
        super().__init__(stream.detach())
        self._start = start

    def readinto(self, buffer: Any) -> int:
        at, count = self.tell(), super().readinto(buffer)
        own = self._start[at : at + count]
        memoryview(buffer).cast("B")[: len(own)] = own
        return count
