"""Arrays on their way in and out, on the host or on a CUDA card."""

import contextlib
import mmap
import os
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument, ResourceExhausted, brief
from clsched.limits import format_size
from clsched.tensor import DTYPE_NAMES, DTYPES, MAX_BYTES, Array, TensorInfo, is_masked, native_dtype, raw_bytes
from clsched_client._interop.cuda_array import CudaArray
from clsched_client._interop.dlpack import CUDA, CUDA_MANAGED

AnyArray = Array | CudaArray

_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else MAX_BYTES


def as_array(data: Any) -> AnyArray:
    """A view of anything with `__array__` or DLPack, PyTorch's bfloat16 and float8 included."""
    if isinstance(data, CudaArray):
        return data
    try:
        if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
            data, name = data.detach().resolve_conj().resolve_neg(), str(data.dtype).removeprefix("torch.")
            if data.is_cuda:  # `__dlpack__` would refuse it on a thread whose current card is another.
                return CudaArray._of(torch.to_dlpack(data))
            if name.startswith(("bfloat", "float8")):
                bits = data.view(torch.int16 if data.element_size() == 2 else torch.uint8)
                return np.asarray(bits.numpy()).view(DTYPES.get(name) or native_dtype(name))
        elif hasattr(data, "__dlpack_device__") and _is_on_a_card(data):
            return CudaArray._of(data.__dlpack__())
        if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
            return np.from_dlpack(data)
        array = np.asanyarray(data := _unwrapped(data))
        if is_masked(array) or (array is not data and is_masked(data)):
            cure = "give array.filled(VALUE) or array.data, or for dask, dask.array.ma.filled(array, VALUE)"
            raise InvalidArgument(f"a tensor has no mask, so the masked values would become data; {cure}")
        return np.asarray(array)
    except InvalidArgument:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidArgument(f"cannot take a {type(data).__name__} as a host or CUDA array: {error}") from None


def _unwrapped(data: Any) -> Any:
    """Looks at what would lose its mask or its palette in `__array__`, also inside lists."""
    if isinstance(data, list | tuple):
        numbers = all(issubclass(kind, int | float | complex | np.generic) for kind in set(map(type, data)))
        return data if numbers else [_unwrapped(item) for item in data]
    if (dask := sys.modules.get("dask.array")) and isinstance(data, dask.Array):
        return data.compute()
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(data, pillow.Image) and data.mode in ("P", "PA"):
        cure = 'give image.convert("RGB") for the colours, or np.asarray(image) for the indices'
        raise InvalidArgument(f"a tensor has no palette, so the picture's colours would be lost; {cure}")
    return data


def _is_on_a_card(data: Any) -> bool:
    try:
        return data.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)
    except BufferError:  # JAX's arrays over several devices can be had only by `__array__`.
        return False


def to_torch(array: Array) -> Any:
    """A PyTorch tensor on a result's memory, with no copy. Unlike `torch.from_numpy`, it takes bfloat16 and float8."""
    import torch

    dtype = getattr(torch, DTYPE_NAMES[array.dtype])
    return torch.from_numpy(array.view(f"i{array.itemsize}") if array.itemsize <= 2 else array).view(dtype)


def destination(out: Any, info: TensorInfo) -> AnyArray:
    if out is None:
        if info.nbytes <= _HOST_BYTES:  # A kernel that promises more would kill the process as the result came in.
            with contextlib.suppress(MemoryError):
                return np.empty(info.shape, info.dtype)
        raise ResourceExhausted(f"a result of {format_size(info.nbytes)} does not fit in this host's memory")
    if not hasattr(out, "shape"):
        raise InvalidArgument(f"out must be an array, not {brief(out)}")
    array = as_array(out)
    if array.shape != info.shape or array.dtype != info.dtype:
        raise InvalidArgument(f"out is {array.dtype}{list(array.shape)}, but the result is {info}")
    if isinstance(array, CudaArray):
        usable = array._contiguous
    else:  # An array that is made anew each time is a copy, which the caller would never see.
        is_the_callers = array is out or not array.size or all(overlapping([array], [as_array(out)]))
        usable = array.flags.c_contiguous and array.flags.writeable and is_the_callers
    if not usable:
        raise InvalidArgument("out must be writable and C-contiguous")
    return array


def overlapping(arrays: Iterable[AnyArray], others: Iterable[AnyArray]) -> list[bool]:
    """For each of the arrays, whether it may share memory with any of the others. There may be thousands of both."""
    spans = sorted(_span(other) for other in others if other.nbytes)
    starts, reach = [start for start, _ in spans], [0, *accumulate((end for _, end in spans), max)]
    # Of the spans that start before an array's end, the one that reaches furthest decides.
    return [start < end and reach[bisect_left(starts, end)] > start for start, end in map(_span, arrays)]


def _span(array: AnyArray) -> tuple[int, int]:
    """The host and the cards share one space of addresses. A CUDA array here is contiguous."""
    if isinstance(array, CudaArray):
        return array._address, array._address + array.nbytes
    return np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)


def is_wire_ready(array: AnyArray) -> bool:
    return isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype.isnative


def wire_bytes(array: AnyArray) -> memoryview:
    """Row-major, little-endian and on the host. It is a copy only if the array is not that already."""
    if isinstance(array, CudaArray):
        return array._read()
    return raw_bytes(np.ascontiguousarray(array, native_dtype(array.dtype)))


def write_bytes(array: AnyArray, offset: int, data: memoryview) -> None:
    """The array is a `destination`."""
    if isinstance(array, CudaArray):
        array._write(offset, data)
    else:
        raw_bytes(array)[offset : offset + len(data)] = data


def takes_boxes(array: object) -> bool:
    """Short runs would touch a mapped file's pages again and again."""
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(array, np.ndarray) and not isinstance(owner, mmap.mmap)


def write_box(array: Array, offset: int, data: memoryview) -> None:
    """The box's first element lies at the offset, and the data ends with the offset of its last."""
    corners = np.unravel_index(np.array([offset, int.from_bytes(data[-8:], "little")]) // array.itemsize, array.shape)
    place = array.view(f"V{array.itemsize}")[tuple(slice(first, last + 1) for first, last in corners)]
    place[...] = np.frombuffer(data[:-8], place.dtype).reshape(place.shape)


def slabs(array: AnyArray, most_bytes: int) -> Iterator[AnyArray]:
    """Consecutive views of at most that size, so that converting a large array never copies all of it."""
    if array.nbytes <= most_bytes:
        yield array
        return
    if isinstance(array, CudaArray) or array.flags.c_contiguous:
        array = array.reshape(-1)
    if rows := most_bytes // (array.nbytes // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in range(len(array)):
            yield from slabs(array[row], most_bytes)
