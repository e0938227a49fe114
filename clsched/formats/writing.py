"""Tensors to files, which appear whole or not at all.

The values arrive in a mapped file, so that memory does not grow with them. For .npy and .safetensors that is the output
itself. For the other formats it is a spool beside the output, which is then converted piece by piece.
"""

import importlib.util
import json
import mmap
import os
import secrets
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from clsched.errors import Error, InvalidArgument, brief
from clsched.formats import npy, safetensors
from clsched.formats.disk import Disk
from clsched.formats.ome_writing import Labelled as Labelled
from clsched.formats.ome_writing import Note, as_image, check_tiff, pieces, write_tiff, write_zarr
from clsched.formats.picture import to_bytes
from clsched.formats.raw import Raw
from clsched.formats.reader import Reader
from clsched.formats.zarr import MARKERS
from clsched.labels import METADATA, Attrs
from clsched.limits import MIB
from clsched.netcdf import MISSING_ATTRS, SCALE_ATTRS
from clsched.tensor import Array, Shape, TensorInfo

Fill = Callable[[dict[str, Any], dict[str, Array], Callable[[int, int], None]], object]
"""Puts the tensors' values in the arrays, and tells the callback as it goes of the bytes done and in all."""

_MAPPED_BYTES = 16 * MIB
_KINDS = {".npy": "npy", ".npz": "npz", ".safetensors": "safetensors", ".png": "png", ".zarr": "zarr"}
_KINDS |= dict.fromkeys((".tif", ".tiff", ".btf"), "tiff")
_LIBRARIES = {"zarr": "zarr", "tiff": "tifffile"}


def check_writable(path: Path, infos: Mapping[str, TensorInfo]) -> None:
    """Finds what would keep `write` from working, before the job runs."""
    suffix, known = path.suffix.lower(), ".npy, .npz, .safetensors, .zarr, .ome.zarr, .ome.tif or .png"
    if (kind := _KINDS.get(suffix)) is None:
        raise InvalidArgument(f"cannot write {brief(path.name)}; the output is a {known} file")
    if not path.absolute().parent.is_dir():
        raise InvalidArgument(f"cannot write {brief(str(path))}: its folder does not exist")
    if kind in _LIBRARIES and not importlib.util.find_spec(_LIBRARIES[kind]):
        raise InvalidArgument(f"this machine lacks {_LIBRARIES[kind]}; install it with: pip install 'clsched[formats]'")
    occupied = kind == "zarr" and path.exists() and (not path.is_dir() or any(path.iterdir()))
    if occupied and not any((path / marker).exists() for marker in MARKERS):
        raise InvalidArgument(f"cannot write {brief(str(path))}: it exists, and is not a Zarr store")
    if occupied and (count := _arrays_in(path)) > 1:
        raise InvalidArgument(f"cannot write {brief(str(path))}: it holds {count} arrays, which would all be lost")
    if len(infos) != 1 and kind not in ("npz", "safetensors"):
        raise InvalidArgument(f"a {suffix} file holds one tensor, not {len(infos)}; write a .safetensors or .npz file")
    if len(infos) > 1 and kind == "safetensors" and METADATA in infos:
        raise InvalidArgument("a .safetensors file cannot hold a tensor named __metadata__")
    for info in infos.values():
        if kind not in ("safetensors", "png") and info.dtype.name.startswith(("bfloat", "float8")):
            raise InvalidArgument(f"a {suffix} file cannot say that it holds {info.dtype}; write a .safetensors file")
        if kind == "safetensors" and info.dtype == np.complex128:
            raise InvalidArgument("a .safetensors file cannot hold complex128; write a .npy file")
        if kind == "png" and (
            not info.size or len(shape := _picture_shape(info.shape)) != 2 + (shape[2:] in ((3,), (4,)))
        ):
            raise InvalidArgument(
                f"a .png holds one plane, but the result has shape {info.shape}; pick one with --index"
            )
        if kind == "tiff":
            check_tiff(info)
        if _demands_ome(path) and not 2 <= info.ndim <= 5:
            raise InvalidArgument(f"OME-Zarr holds 2 to 5 axes, and the result is {info}; write a plain .zarr")


def _copy(values: dict[str, Array], out: dict[str, Array], progress: object) -> None:
    for key, array in values.items():
        out[key][...] = array


def write(path: Path, tensors: Mapping[str, Labelled], note: Note, fill: Fill = _copy) -> dict[str, TensorInfo]:
    """Gives what was written. Only .safetensors and .npz take several tensors, and only they use the keys."""
    check_writable(path, _infos(tensors))
    kind, partial = _KINDS[path.suffix.lower()], path.with_name(f".clsched-{secrets.token_hex(4)}.partial")
    spool = partial.with_suffix(".spool")
    if _demands_ome(path):
        tensors = {key: as_image(tensor, note) for key, tensor in tensors.items()}
    for tensor in tensors.values() if kind not in ("zarr", "tiff") else ():
        if kind != "png":
            _note_colours(tensor.attrs, note)
        if (nodata := tensor.attrs.get("nodata")) is not None:
            note(f"the output cannot say that the value {brief(nodata)} stands for no data")
        if packed := [key for key in (*MISSING_ATTRS, *SCALE_ATTRS) if key in tensor.attrs]:
            note(f"the numbers are as stored, and the output has no place for {' or '.join(packed)}")
    infos, (key, (_, axes, attrs)) = _infos(tensors), next(iter(tensors.items()))
    try:
        match kind:
            case "npy":
                _receive(partial, tensors, fill, npy.header(infos[key]))
            case "safetensors":  # With the widest dtypes first, every tensor is aligned.
                ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].values.dtype.itemsize))
                keyed = {"tensor" if key == METADATA else key: infos[key] for key in ordered}
                _receive(partial, ordered, fill, safetensors.header(keyed, _metadata(tensors, note)))
            case "npz":
                _write_npz(partial, _receive(spool, tensors, fill))
            case "zarr":
                write_zarr(partial, _receive(spool, tensors, fill)[key], axes, attrs)
            case "tiff":
                write_tiff(partial, _receive(spool, tensors, fill)[key], axes, attrs, note)
            case "png":
                _picture(_receive(spool, tensors, fill)[key].read(), attrs, note).save(partial, "PNG")
        _publish(partial, path)
    except Error:  # A job's timeout is an OSError too.
        raise
    except OSError as error:
        raise InvalidArgument(f"cannot write {brief(str(path))}: {error.strerror or error}") from None
    finally:
        _remove(partial)
        _remove(spool)
    return infos


def _infos(tensors: Mapping[str, Labelled]) -> dict[str, TensorInfo]:
    return {key: TensorInfo(tensor.values.shape, tensor.values.dtype) for key, tensor in tensors.items()}


def _receive(path: Path, tensors: Mapping[str, Labelled], fill: Fill, header: bytes = b"") -> dict[str, Reader]:
    """Makes a file of the header and then each tensor's values."""
    infos, released = _infos(tensors), 0
    *offsets, size = accumulate((info.nbytes for info in infos.values()), initial=len(header))
    places = list(zip(infos, infos.values(), offsets, strict=True))
    with path.open("x+b") as file:
        os.posix_fallocate(file.fileno(), 0, size or 1)  # Running out of space later would be a SIGBUS.
        memory = mmap.mmap(file.fileno(), 0)

    def release(done: int, total: int) -> None:
        nonlocal released
        if done == total or abs(done - released) >= _MAPPED_BYTES:
            memory.madvise(mmap.MADV_DONTNEED)  # The pages leave this process, and the file keeps their data.
            released = done

    memory.write(header)
    out = {key: np.ndarray(info.shape, info.dtype, memory, offset) for key, info, offset in places}
    fill({key: tensor.values for key, tensor in tensors.items()}, out, release)
    memory.flush()  # A later flush could move the file's time, which its readers would take for a change.
    filled = Disk(None).file(path)
    return {key: Raw(filled, offset, info.shape, info.dtype) for key, info, offset in places}


def _arrays_in(folder: Path) -> int:
    """It does not open the store, since one that cannot be opened here may still hold good data.

    What is in doubt counts as an array: a link to a folder, and a folder with damaged metadata and no array inside.
    """
    with os.scandir(folder) as entries:
        inside = sum(entry.is_symlink() or _arrays_in(Path(entry)) for entry in entries if entry.is_dir())
    return inside or int(_may_be_array(folder))


def _may_be_array(folder: Path) -> bool:
    if not (metadata := folder / "zarr.json").exists():
        return (folder / ".zarray").exists()
    try:
        return bool(json.loads(metadata.read_bytes())["node_type"] != "group")
    except (ValueError, LookupError, TypeError):
        return True


def _demands_ome(path: Path) -> bool:
    return path.name.lower().endswith(".ome.zarr")


def _metadata(tensors: Mapping[str, Labelled], note: Note) -> dict[str, str]:
    """The entries of safetensors' metadata that the tensors have brought with them."""
    found: dict[str, set[str]] = defaultdict(set)
    for tensor in tensors.values():
        for key, value in entries.items() if isinstance(entries := tensor.attrs.get(METADATA), dict) else ():
            found[key].add(value if isinstance(value, str) else json.dumps(value))
    if disputed := [key for key, values in found.items() if len(values) > 1]:
        note(f"the tensors disagree on {brief(disputed)} of the metadata, which is left out")
    return {key: values.pop() for key, values in found.items() if key not in disputed}


def _write_npz(path: Path, readers: Mapping[str, Reader]) -> None:
    with zipfile.ZipFile(path, "x") as archive:
        for key, values in readers.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                member.write(npy.header(values.info))
                member.writelines(piece.tobytes() for _, piece in pieces(values))


def _picture(values: Array, attrs: Attrs, note: Note) -> Image.Image:
    plane = values.reshape(_picture_shape(values.shape))
    photometric, palette = attrs.get("photometric"), np.asarray(attrs.get("palette", []), object)
    is_index = (
        plane.ndim == 2 and plane.dtype.kind in "biu" and 0 <= plane.min() <= plane.max() < len(np.atleast_1d(palette))
    )
    if is_index and palette.shape[1:] in ((3,), (4,)):
        return Image.fromarray(palette.astype(np.uint8)[plane.astype(np.intp)])
    if photometric == "miniswhite":
        return Image.fromarray(255 - to_bytes(plane))
    if photometric == "separated" and plane.shape[2:] == (4,):
        return Image.frombytes("CMYK", (plane.shape[1], plane.shape[0]), to_bytes(plane).tobytes()).convert("RGB")
    _note_colours(attrs, note)
    return Image.fromarray(to_bytes(plane))


def _note_colours(attrs: Attrs, note: Note) -> None:
    if photometric := attrs.get("photometric"):
        note(f"the values are as stored, and the output cannot say that their colours are {brief(photometric)}")


def _picture_shape(shape: Shape) -> Shape:
    """Without the axes of size 1 that a slice such as 90:91 leaves."""
    while len(shape) > 2 and 1 in shape and not (len(shape) == 3 and shape[2] in (3, 4) and shape[0] != 1):
        shape = shape[: shape.index(1)] + shape[shape.index(1) + 1 :]
    return shape


def _publish(partial: Path, path: Path) -> None:
    for written in partial.rglob("*") if partial.is_dir() else [partial]:
        if written.is_file():
            with written.open("r+b") as file:
                os.fsync(file.fileno())
    if not (partial.is_dir() and path.is_dir()):
        partial.replace(path)
        return
    # A folder cannot take the place of another, so the old one steps aside first.
    old = path.rename(partial.with_suffix(".old"))
    try:
        partial.rename(path)
    except BaseException:
        old.rename(path)
        raise
    _remove(old)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
