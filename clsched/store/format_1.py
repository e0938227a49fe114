"""Opening a file again for a tensor that a state directory of format 1 has. It keeps the values that it had."""

import re

import numpy as np

from clsched.formats import FileTensors, Reader
from clsched.formats.decoded import Decoded
from clsched.formats.disk import digest
from clsched.tensor import Array, TensorInfo

_NIFTI = re.compile(r"(?i).*\.(nii|hdr|img)(\.gz|\.bz2)?")


def was_raw(path: str) -> bool:
    """Only NIfTI's values were decoded."""
    return not _NIFTI.fullmatch(path)


def reopened(tensors: FileTensors, key: str | None, version: str, opened_ns: int, info: TensorInfo) -> Reader | None:
    """It is None if the file may have changed. Format 1 knew files by their inodes, and chunks by a time."""
    if version != digest([*(file and _Version(file.status) for file in tensors.disk.files), *tensors.disk.listings]):
        return None
    reader = tensors.one(key).pinned()
    if reader.chunks_changed_ns > opened_ns:
        return None
    if info.dtype != np.uint8 or reader.info.dtype != np.uint16:
        return reader
    return _UpperBytes(reader, info)


class _Version(tuple[int, ...]):
    def __repr__(self) -> str:
        return "Version(inode={}, size={}, changed_ns={})".format(*self)


class _UpperBytes(Decoded):
    """A PNG's colours of 16 bits were cut to 8, and grey with alpha became RGBA."""

    def __init__(self, stored: Reader, info: TensorInfo) -> None:
        super().__init__(stored, info, np.asarray)
        self._colours = [0, 0, 0, 1] if stored.info.shape[-1] == 2 else list(range(info.shape[-1]))

    def fill(self, box: tuple[range, ...], out: Array) -> None:
        colours = self._stored.read((*box[:-1], range(self._stored.info.shape[-1])))
        out[...] = colours[..., [self._colours[number] for number in box[-1]]] >> 8
