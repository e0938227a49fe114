"""A file while it is being written. It takes the values of its tensors in any boxes, from any number of threads."""

import errno
import mmap
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clsched.boxes import Box, cells, part_at, run_shape, whole_box
from clsched.formats.disk import Disk
from clsched.formats.raw import Raw
from clsched.formats.reader import Reader
from clsched.labels import Attrs, Axes
from clsched.limits import MIB, format_size
from clsched.tensor import Array, Shape, TensorInfo

_WRITTEN_BYTES = 16 * MIB


class Member(NamedTuple):
    info: TensorInfo
    axes: Axes
    attrs: Attrs


class Output(ABC):
    def unit(self, key: str) -> Shape:
        """The shape of the boxes of a tensor that are best written whole, if it has such."""
        return ()

    @abstractmethod
    def write(self, key: str, box: Box, values: Array) -> None:
        """Each element comes once. The box has no steps."""

    @abstractmethod
    def finish(self) -> None:
        """All the values have come."""

    def close(self) -> None:
        """Whether it is whole or not, nothing is written once this has returned."""
        return


class Mapped(Output):
    """A header and then each tensor's values. That is the file itself, or a spool which is converted at the end."""

    def __init__(
        self,
        path: Path,
        members: Mapping[str, Member],
        header: bytes = b"",
        convert: Callable[[dict[str, Reader]], object] | None = None,
    ) -> None:
        infos = [member.info for member in members.values()]
        *offsets, size = accumulate((info.nbytes for info in infos), initial=len(header))
        self._path, self._convert, self._places = path, convert, list(zip(members, infos, offsets, strict=True))
        if size > (free := shutil.disk_usage(path.parent).free):  # A failing reservation would first fill the disk.
            raise OSError(errno.ENOSPC, f"it takes {format_size(size)}, and the disk has {format_size(free)} free")
        with path.open("x+b") as file:
            os.posix_fallocate(file.fileno(), 0, size or 1)  # Running out of space later would be a SIGBUS.
            self._memory, self._unreleased = mmap.mmap(file.fileno(), 0), 0
        self._memory.write(header)
        self.arrays = {key: np.ndarray(info.shape, info.dtype, self._memory, at) for key, info, at in self._places}

    def write(self, key: str, box: Box, values: Array) -> None:
        part_at(self.arrays[key], box)[...] = values
        self.written(values.nbytes)

    def written(self, nbytes: int) -> None:
        """Whoever fills the arrays calls it now and then, so that memory does not grow with them."""
        self._unreleased += nbytes
        if self._unreleased >= _WRITTEN_BYTES:
            self._unreleased = 0
            self._memory.madvise(mmap.MADV_DONTNEED)  # The pages leave this process, and the file keeps their data.

    def finish(self) -> None:
        self.written(_WRITTEN_BYTES)
        self._memory.flush()  # A later flush could move the file's time, which its readers would take for a change.
        if self._convert:
            filled = Disk().file(self._path)
            self._convert({key: Raw(filled, at, info.shape, info.dtype) for key, info, at in self._places})


def pieces_of(values: Reader, unit: Shape = ()) -> Iterator[tuple[Box, Array]]:
    """The box and the values of each piece, in row-major order. A piece is made of whole units."""
    whole, most = whole_box(values.info.shape), _WRITTEN_BYTES // values.info.dtype.itemsize
    for box in cells(whole, run_shape(values.info.shape, most, unit), whole):
        yield box, values.read(box)
