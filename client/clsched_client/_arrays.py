"""Host arrays on their way in and out."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument, ResourceExhausted, brief
from clsched.limits import CHUNK_BYTES, format_size
from clsched.tensor import DTYPE_NAMES, DTYPES, Array, TensorInfo, native_dtype, raw_bytes


def as_array(data: Any) -> Array:
    """A NumPy view of anything with `__array__` or host DLPack, PyTorch's bfloat16 and float8 included."""
    try:
        if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
            data, name = data.detach().resolve_conj().resolve_neg(), str(data.dtype).removeprefix("torch.")
            if name.startswith(("bfloat", "float8")):
                bits = data.view(torch.int16 if data.element_size() == 2 else torch.uint8)
                return np.asarray(bits.numpy()).view(DTYPES.get(name) or native_dtype(name))
        return (
            np.from_dlpack(data) if hasattr(data, "__dlpack__") and not hasattr(data, "__array__") else np.asarray(data)
        )
    except InvalidArgument:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidArgument(f"cannot take a {type(data).__name__} as an array in host memory: {error}") from None


def to_torch(array: Array) -> Any:
    """A PyTorch tensor on a result's memory, with no copy. Unlike `torch.from_numpy`, it takes bfloat16 and float8."""
    import torch

    dtype = getattr(torch, DTYPE_NAMES[array.dtype])
    return (
        torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
        if array.itemsize <= 2
        else torch.from_numpy(array)
    )


def destination(out: Any, info: TensorInfo) -> Array:
    if out is None:
        try:
            return np.empty(info.shape, info.dtype)
        except MemoryError:
            raise ResourceExhausted(
                f"a result of {format_size(info.nbytes)} does not fit in this host's memory"
            ) from None
    if not hasattr(out, "shape"):
        raise InvalidArgument(f"out must be an array, not {brief(out)}")
    array = as_array(out)
    if array.shape != info.shape or array.dtype != info.dtype:
        raise InvalidArgument(f"out is {array.dtype}{list(array.shape)}, but the result is {info}")
    if (
        not array.flags.c_contiguous
        or not array.flags.writeable
        or (array.size and not np.may_share_memory(array, as_array(out)))
    ):
        raise InvalidArgument("out must be writable and C-contiguous")
    return array


def wire_bytes(array: Array) -> memoryview:
    """Row-major and little-endian. It is a copy only if the array is not that already."""
    return raw_bytes(np.ascontiguousarray(array, native_dtype(array.dtype)))


def slabs(array: Array) -> Iterator[Array]:
    """Consecutive views of at most one chunk each, so that converting a large array never copies all of it."""
    if array.nbytes <= CHUNK_BYTES:
        yield array
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    if rows := CHUNK_BYTES // (array.nbytes // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from slabs(row)
