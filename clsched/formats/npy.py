"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

import io
from functools import partial

import numpy as np

from clsched.errors import brief
from clsched.formats.archive import Archive
from clsched.formats.disk import File
from clsched.formats.raw import Compressed, Raw, head
from clsched.formats.reader import FileTensors, Permuted, Reader, Unsupported
from clsched.limits import KIB
from clsched.tensor import TensorInfo

_HEADER_BYTES = 16 * KIB  # NumPy refuses a longer header, but only after reading all that it claims.


def read_npz(contents: FileTensors, file: File) -> None:
    archive, contents.checkpoint = Archive(file), True

    def member(name: str) -> Reader:
        if not name.endswith(".npy"):
            raise Unsupported("it is not a .npy file")
        return read_npy(Compressed(file, partial(archive.open, name)))

    for name in archive.members:
        contents.add(name.removesuffix(".npy"), member, name)


def read_npy(source: File | Compressed) -> Reader:
    start = io.BytesIO(head(source, _HEADER_BYTES))
    try:
        major, _ = np.lib.format.read_magic(start)
        # Version 3 differs from 2 only in the encoding of a structured dtype's names.
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(start)
    except Exception as error:
        raise ValueError(f"the header is truncated, or is not one that NumPy reads: {brief(str(error))}") from None
    if dtype.kind == "V" and not dtype.names:
        raise Unsupported("it holds untyped bytes, which is how NumPy saves bfloat16 and float8; use .safetensors")
    stored = Raw(source, start.tell(), shape[::-1] if fortran_order else shape, dtype)
    reader = Permuted(stored, range(len(shape))[::-1]) if fortran_order else stored
    if isinstance(source, File) and (rest := source.version.size - start.tell() - reader.info.nbytes):
        reader.warn(f"the {rest} bytes after its first array are left out, as in np.load; more may have been appended")
    return reader


def header(info: TensorInfo) -> bytes:
    fields = {"descr": info.dtype.str, "fortran_order": False, "shape": info.shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()
