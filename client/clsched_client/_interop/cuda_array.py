"""An array on a CUDA card: one that `cuda_array` made, or another library's."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self

import numpy as np

from clsched import ops
from clsched.errors import InvalidArgument
from clsched.tensor import TensorInfo, integers
from clsched.view import View, coalesce
from clsched_client._interop.cuda import Card
from clsched_client._interop.dlpack import CUDA, Described, capsule_for, describe

_ALIGNMENT = 256


class CudaArray:
    """It does no arithmetic. `torch.from_dlpack`, and the same in CuPy or JAX, wrap its memory with no copy."""

    def __init__(self, described: Described, owner: object) -> None:
        """`owner` keeps the memory."""
        self._card_number, self._address, self._view, self.dtype = described
        self._owner = owner
        self.shape = self._view.shape
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __dlpack__(self, *, dl_device: object = None, copy: bool | None = None, **ignored: object) -> object:
        """No stream needs to wait, since a call that wrote to the array has finished doing so when it returns."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a CUDA array can be wrapped where it is, but not copied; the wrapper can copy it")
        shape, strides, _ = self._view
        strides = tuple(stride if size > 1 and self.size else 1 for size, stride in zip(shape, strides, strict=True))
        if min(strides, default=0) < 0:  # PyTorch would abort the process.
            raise BufferError("a CUDA array with a negative step cannot be wrapped; wrap all of it, and flip that")
        return capsule_for(Described(self._card_number, self._address, View(shape, strides), self.dtype), self._owner)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._card_number

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        """NumPy would otherwise take this for a sequence, and make an object of every element."""
        raise TypeError("NumPy cannot read a CUDA array; wrap it with from_dlpack, and copy that to the host")

    def __getitem__(self, index: Any) -> "CudaArray":
        """NumPy's basic indexing, which gives a view."""
        view, shape, _ = ops.Index(index).select(ops.Selection.whole(self._info))
        if not self._contiguous or (picked := view.reshape(shape)) is None:
            raise InvalidArgument("only a contiguous CUDA array can be indexed; wrap it with from_dlpack")
        return self._seen_as(picked)

    def reshape(self, *shape: Any) -> "CudaArray":
        sizes = integers("reshape: shape", shape[0] if len(shape) == 1 else shape)
        if not self._contiguous:
            raise InvalidArgument("only a contiguous CUDA array can be reshaped; wrap it with from_dlpack")
        return self._seen_as(View.contiguous(ops.Reshape(sizes).infer(self._info).shape))

    def __iter__(self) -> Iterator["CudaArray"]:
        return (self[position] for position in range(len(self)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array of rank 0")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<CudaArray {self._info} on cuda:{self._card_number}>"

    @staticmethod
    def _of(capsule: object) -> "CudaArray":
        return CudaArray(describe(capsule), capsule)

    @classmethod
    def _in(cls, block: "CudaArray", offset: int, info: TensorInfo) -> Self:
        """A contiguous array that begins so many bytes into another."""
        return cls(
            Described(block._card_number, block._address + offset, View.contiguous(info.shape), info.dtype), block
        )

    @property
    def _info(self) -> TensorInfo:
        return TensorInfo(self.shape, self.dtype)

    @property
    def _card(self) -> Card:
        return Card.numbered(self._card_number)

    @property
    def _contiguous(self) -> bool:
        return self.size < 2 or coalesce(self._view)[0].strides == (1,)

    def _seen_as(self, view: View) -> "CudaArray":
        """The view's offset counts from this array's first element."""
        address = self._address + view.offset * self.dtype.itemsize
        return CudaArray(Described(self._card_number, address, view._replace(offset=0), self.dtype), self._owner)

    def _span(self) -> tuple["CudaArray", View]:
        """All the memory from its lowest element to its highest, and how it lies in that."""
        extent = self._view.extent()
        return self._seen_as(View((len(extent),), (1,), extent.start)), self._view._replace(offset=-extent.start)

    def _read(self) -> memoryview:
        """Blocks, as does `_write`. Both are for contiguous arrays."""
        host = np.empty(self.nbytes, np.uint8)
        if self.nbytes:
            self._card.copy(host.ctypes.data, self._address, self.nbytes)
        return host.data

    def _write(self, offset: int, data: memoryview) -> None:
        assert offset + len(data) <= self.nbytes
        if data:
            self._card.copy(self._address + offset, np.frombuffer(data, np.uint8).ctypes.data, len(data))


class IdleArray(CudaArray):
    """No work that this process has started touches it, so a job need not wait for any."""


def packed_offsets(sizes: Iterable[int]) -> list[int]:
    """Where arrays of these many bytes begin in one block, and then its size."""
    return [0, *itertools.accumulate(-(-nbytes // _ALIGNMENT) * _ALIGNMENT for nbytes in sizes)]
