"""Zip archives, which hold .npz files and zipped Zarr stores."""

import struct
import zipfile
from typing import IO

from clsched.formats.disk import File

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that stand before the data.


class Archive:
    """Nothing is ever extracted, so no member's name means anything to the disk."""

    def __init__(self, file: File) -> None:
        self.file, self._zip = file, zipfile.ZipFile(file.stream())
        self.members = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        file.disk.parts += len(self.members)

    def open(self, name: str) -> IO[bytes]:
        if self.members[name].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # zipfile puts no bound on what one read of the other methods inflates to.
            raise ValueError("only members that are stored or deflated can be read")
        return self._zip.open(self.members[name])

    def read(self, name: str, span: range) -> bytes:
        info = self.members[name]
        with self.file.opened() as stream, self.open(name) as member:
            if info.compress_type == zipfile.ZIP_STORED and len(span) < info.file_size:
                # zipfile would read all that comes before the span.
                stream.seek(info.header_offset)
                stream.seek(sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))) + span.start, 1)
                return stream.read(len(span))
            member.seek(span.start)
            return member.read(len(span))
