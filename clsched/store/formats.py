"""Where the tensors of a .npy or .safetensors file lie. Only headers are read, and nothing is ever unpickled."""

import json
import os
import tokenize
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from clsched.errors import Error, InvalidArgument, NotFound, brief
from clsched.limits import MIB
from clsched.tensor import DTYPES, DType, TensorInfo

T = TypeVar("T")

_MAX_HEADER_BYTES = 16 * MIB

_SAFETENSORS_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "C64": "complex64",
}


class Entry(NamedTuple):
    info: TensorInfo
    offset: int
    stored_dtype: DType
    """With the file's byte order."""
    fortran_order: bool = False


def read_entries(file: BinaryIO, name: str) -> dict[str, Entry]:
    """The file's tensors by key. The key of a .npy file's one tensor is empty."""
    readers = {"npy": _npy, "safetensors": _safetensors}
    try:
        if (reader := readers.get(name.rpartition(".")[2].lower())) is None:
            raise InvalidArgument("it is neither a .npy nor a .safetensors file", "BAD_FILE")
        entries, size = reader(file), os.fstat(file.fileno()).st_size
        if (end := max((entry.offset + entry.info.nbytes for entry in entries.values()), default=0)) > size:
            raise InvalidArgument(
                f"the file is truncated: it has {size} bytes, and its header promises {end}", "BAD_FILE"
            )
    except Error as error:
        raise error.within(brief(name)) from None
    return entries


def choose(entries: Mapping[str, T], key: str | None, name: str) -> T:
    if key is None and len(entries) != 1:
        raise InvalidArgument(
            f"{brief(name)} holds {len(entries)} tensors; give one of the keys {brief(list(entries))}"
        )
    if key is not None and key not in entries:
        raise NotFound(f"{brief(name)} has no key {brief(key)}; its keys are {brief(list(entries))}", "NO_SUCH_KEY")
    return next(iter(entries.values())) if key is None else entries[key]


def _npy(file: BinaryIO) -> dict[str, Entry]:
    try:
        major, _ = np.lib.format.read_magic(file)
        # Version 3 differs from 2 only in the encoding of a structured dtype's names.
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except (ValueError, TypeError, SyntaxError, MemoryError, tokenize.TokenError) as error:
        raise InvalidArgument(
            f"the header is truncated, or is not one that NumPy reads: {brief(str(error))}", "BAD_FILE"
        ) from None
    if dtype.hasobject or dtype.names:
        kind = "an object" if dtype.hasobject else "a structured"
        raise InvalidArgument(f"it holds {kind} array, and only arrays of numbers can be loaded", "BAD_DTYPE")
    if dtype.kind == "V":
        raise InvalidArgument(
            "it holds untyped bytes, which is how NumPy saves bfloat16 and float8; use .safetensors", "BAD_DTYPE"
        )
    return {"": Entry(TensorInfo(shape, dtype), file.tell(), dtype, fortran_order)}


def _safetensors(file: BinaryIO) -> dict[str, Entry]:
    """The safetensors library does not tell where a tensor lies, which reading it slab by slab needs."""
    length = int.from_bytes(file.read(8), "little")
    entries = {}
    try:
        if length > _MAX_HEADER_BYTES:
            raise ValueError(f"its length of {length} bytes is over the limit of {_MAX_HEADER_BYTES}")
        for key, fields in json.loads(file.read(length)).items():
            if key == "__metadata__":
                continue
            if (dtype := DTYPES.get(_SAFETENSORS_DTYPES.get(fields["dtype"], ""))) is None:
                raise InvalidArgument(
                    f"tensor {brief(key)} has the unsupported dtype {brief(fields['dtype'])}", "BAD_DTYPE"
                )
            info, (start, end) = TensorInfo(fields["shape"], dtype), map(int, fields["data_offsets"])
            if start < 0 or end - start != info.nbytes:
                raise ValueError(f"the offsets of {brief(key)} do not match its shape")
            entries[key] = Entry(info, 8 + length + start, dtype)
    except Error:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidArgument(
            f"the header is truncated or is not a safetensors header: {brief(str(error))}", "BAD_FILE"
        ) from None
    return entries
