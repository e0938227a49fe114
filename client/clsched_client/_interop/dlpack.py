"""Reading and making DLPack capsules for memory on a CUDA card, which NumPy does only for the host's."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from typing import NamedTuple

import numpy as np

from clsched.errors import InvalidArgument
from clsched.tensor import DTYPE_NAMES, DTYPES, DType
from clsched.view import View

CUDA, CUDA_MANAGED = 2, 13
"""DLPack's numbers for these kinds of device."""

_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_FLOAT8S = {"e4m3fn": 10, "e4m3fnuz": 11, "e5m2": 12, "e5m2fnuz": 13, "e8m0fnu": 14}
_OTHERS = {"bfloat16": 4} | {f"float8_{name}": code for name, code in _FLOAT8S.items()}
_CODES = {name: _OTHERS.get(name) or _KINDS[dtype.kind] for name, dtype in DTYPES.items()}
_BY_CODE = {(_CODES[name], 8 * dtype.itemsize, 1): dtype for name, dtype in DTYPES.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


_contents = ctypes.PYFUNCTYPE(POINTER(_DLTensor), py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Described(NamedTuple):
    card: int
    address: int
    view: View
    dtype: DType


def describe(capsule: object) -> Described:
    """The capsule stays unconsumed, so it keeps the memory until it is dropped."""
    tensor = _contents(capsule, b"dltensor").contents
    if (dtype := _BY_CODE.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise InvalidArgument(f"DLPack's type {tensor.code} of {tensor.bits} bits is no dtype of clsched", "BAD_DTYPE")
    shape = tuple(tensor.shape[: tensor.ndim])
    view = View(shape, tuple(tensor.strides[: tensor.ndim])) if tensor.strides else View.contiguous(shape)
    return Described(tensor.device_id, (tensor.data or 0) + tensor.byte_offset, view, dtype)


class _Anchor(bytearray):
    owner: object


def capsule_for(described: Described, owner: object) -> object:
    """It keeps `owner` until its consumer is done.

    A capsule's deleter may run on any thread, even as the interpreter exits, so it cannot be written in Python. NumPy
    makes the capsule instead, for an array of the same shape that holds the owner, and this fills in the true memory.
    """
    anchor = _Anchor(1)
    anchor.owner, (shape, strides, _) = owner, described.view
    capsule = np.ndarray(shape, np.uint8, anchor, strides=(0,) * len(shape)).__dlpack__()
    tensor = _contents(capsule, b"dltensor").contents
    tensor.data, tensor.device_type, tensor.device_id = described.address, CUDA, described.card
    tensor.code, tensor.bits = _CODES[DTYPE_NAMES[described.dtype]], 8 * described.dtype.itemsize
    for axis, stride in enumerate(strides if tensor.strides else ()):
        tensor.strides[axis] = stride
    return capsule
