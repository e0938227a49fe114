"""Arrays to files, which appear whole or not at all."""

import os
import secrets
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from clsched.errors import InvalidArgument, brief
from clsched.tensor import Array, DType, Shape


def check_writable(path: Path, shape: Shape, dtype: DType) -> None:
    """Finds what would keep `write` from working, before the job runs."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".safetensors", ".png"):
        raise InvalidArgument(f"cannot write {brief(path.name)}; the output is a .npy, .safetensors or .png file")
    if not path.absolute().parent.is_dir():
        raise InvalidArgument(f"cannot write {brief(str(path))}: its folder does not exist")
    if suffix == ".npy" and dtype.name.startswith(("bfloat", "float8")):
        raise InvalidArgument(f"a .npy file cannot say that it holds {dtype}; write a .safetensors file")
    if suffix == ".safetensors" and dtype == np.complex128:
        raise InvalidArgument("a .safetensors file cannot hold complex128; write a .npy file")
    if suffix == ".png" and (
        0 in shape or len(_picture_shape(shape)) != 2 + (_picture_shape(shape)[2:] in ((3,), (4,)))
    ):
        raise InvalidArgument(f"a .png holds one plane, but the result has shape {shape}; pick one with --index")


def write(path: Path, array: Array, key: str = "tensor") -> None:
    check_writable(path, array.shape, array.dtype)
    partial = path.with_name(f".clsched-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            match path.suffix.lower():
                case ".npy":
                    np.save(file, array, allow_pickle=False)
                case ".png":
                    Image.fromarray(to_bytes(array.reshape(_picture_shape(array.shape)))).save(file, "PNG")
                case _:
                    file.write(safetensors.numpy.save({"tensor" if key == "__metadata__" else key: array}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InvalidArgument(f"cannot write {brief(str(path))}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def to_bytes(image: Array) -> Array:
    """Bytes stay as they are. Anything else is scaled from its least finite value to its greatest."""
    if image.dtype == np.uint8:
        return image
    with np.errstate(invalid="ignore"):  # signalling NaNs
        values = (np.abs(image) if image.dtype.kind == "c" else image).astype(np.float64) / 2
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    scaled = (np.nan_to_num(values, nan=low, posinf=high, neginf=low) - low) / (high - low or 1)
    return np.rint(255 * scaled).astype(np.uint8)


def _picture_shape(shape: Shape) -> Shape:
    """Without the axes of size 1 that a slice such as 90:91 leaves."""
    while len(shape) > 2 and 1 in shape and not (len(shape) == 3 and shape[2] in (3, 4) and shape[0] != 1):
        shape = shape[: shape.index(1)] + shape[shape.index(1) + 1 :]
    return shape
