"""Tensors to files, which appear whole or not at all.

The values arrive in a mapped file, so that memory does not grow with them. For .npy and .safetensors that is the output
itself. For the other formats it is a spool beside the output, which is then converted piece by piece.
"""

import contextlib
import json
import math
import mmap
import os
import shutil
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from clsched.boxes import cells, run_shape, slices, whole_box
from clsched.errors import Error, InvalidArgument, brief
from clsched.formats import npy, safetensors
from clsched.formats.disk import Disk
from clsched.formats.ome_tiff import NAMESPACE
from clsched.formats.ome_zarr import RANKS, arrangement, image_metadata
from clsched.formats.picture import is_picture, picture_shape, to_bytes
from clsched.formats.raw import Raw
from clsched.formats.reader import Reader
from clsched.formats.zarr import AXES_ATTRIBUTE, MARKERS
from clsched.labels import METADATA, Attrs, Axes, Axis, axes_json
from clsched.limits import GIB, MIB, format_size
from clsched.netcdf import MISSING_ATTRS, SCALE_ATTRS, for_xarray
from clsched.tensor import Array, Shape, TensorInfo
from clsched.units import KINDS, SYMBOLS, kind_of, kinds_of, ome_unit

Fill = Callable[[dict[str, Any], dict[str, Array], Callable[[int, int], None]], object]
"""Puts the tensors' values in the arrays, and tells the callback as it goes of the bytes done and in all."""
Note = Callable[[str], object]
"""Tells the user of something that the output cannot keep."""

_CHUNK_BYTES, _PIECE_BYTES = 2 * MIB, 16 * MIB
_TIFF_DTYPES = tuple(map(np.dtype, ("?", "i1", "i2", "i4", "u1", "u2", "u4", "f4", "f8", "c8", "c16")))
_KIND_OF_LETTER = {letter.upper(): kind for kind, letters in KINDS.items() for letter in letters}
_KIND_OF_LETTER["S"] = "channel"  # OME-TIFF calls a pixel's colours its samples.
_KINDS = {".npy": "npy", ".npz": "npz", ".safetensors": "safetensors", ".png": "png", ".zarr": "zarr"}
_KINDS |= dict.fromkeys((".tif", ".tiff", ".btf"), "tiff")
_LIBRARIES = {"zarr": "zarr", "tiff": "tifffile"}


class Labelled(NamedTuple):
    values: Any
    """An array, or a lazy tensor."""
    axes: Axes
    attrs: Attrs


def check_writable(path: Path, infos: Mapping[str, TensorInfo]) -> None:
    """Finds what would keep `write` from working, before the job runs."""
    suffix, known = path.suffix.lower(), ".npy, .npz, .safetensors, .zarr, .ome.zarr, .ome.tif or .png"
    if (kind := _KINDS.get(suffix)) is None:
        raise InvalidArgument(f"cannot write {brief(path.name)}; the output is a {known} file")
    if not path.absolute().parent.is_dir():
        raise InvalidArgument(f"cannot write {brief(str(path))}: its folder does not exist")
    if kind in _LIBRARIES:
        Disk().library(_LIBRARIES[kind])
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
        if kind == "png" and not is_picture(info.shape):
            raise InvalidArgument(f"a .png holds one plane, and the result is {info}; pick one with --index")
        if kind == "tiff":
            _check_tiff(info)
        if _demands_ome(path) and not 2 <= info.ndim <= 5:
            raise InvalidArgument(f"OME-Zarr holds 2 to 5 axes, and the result is {info}; write a plain .zarr")


def _copy(values: dict[str, Array], out: dict[str, Array], progress: object) -> None:
    for key, array in values.items():
        out[key][...] = array


def write(path: Path, tensors: Mapping[str, Labelled], note: Note, fill: Fill = _copy) -> dict[str, TensorInfo]:
    """Gives what was written. Only .safetensors and .npz take several tensors, and only they use the keys."""
    check_writable(path, _infos(tensors))
    kind = _KINDS[path.suffix.lower()]
    if _demands_ome(path):
        tensors = {key: _as_image(tensor, note) for key, tensor in tensors.items()}
    for tensor in tensors.values() if kind not in ("zarr", "tiff") else ():
        if kind != "png":
            _note_colours(tensor.attrs, note)
        if (nodata := tensor.attrs.get("nodata")) is not None:
            note(f"the output cannot say that the value {brief(nodata)} stands for no data")
        if packed := [key for key in (*MISSING_ATTRS, *SCALE_ATTRS) if key in tensor.attrs]:
            note(f"the numbers are as stored, and the output has no place for {' or '.join(packed)}")
    infos, (key, (_, axes, attrs)) = _infos(tensors), next(iter(tensors.items()))
    try:
        with tempfile.TemporaryDirectory(prefix=".clsched-", dir=path.parent, ignore_cleanup_errors=True) as folder:
            partial, spool = Path(folder, "partial"), Path(folder, "spool")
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
                    _write_zarr(partial, _receive(spool, tensors, fill)[key], axes, attrs)
                case "tiff":
                    _write_tiff(partial, _receive(spool, tensors, fill)[key], axes, attrs, note)
                case "png":
                    _picture(_receive(spool, tensors, fill)[key].read(), attrs, note).save(partial, "PNG")
            _publish(partial, path)
    except Error:  # A job's timeout is an OSError too.
        raise
    except OSError as error:
        raise InvalidArgument(f"cannot write {brief(str(path))}: {error.strerror or error}") from None
    return infos


def _infos(tensors: Mapping[str, Labelled]) -> dict[str, TensorInfo]:
    return {key: TensorInfo(tensor.values.shape, tensor.values.dtype) for key, tensor in tensors.items()}


def _receive(path: Path, tensors: Mapping[str, Labelled], fill: Fill, header: bytes = b"") -> dict[str, Reader]:
    """Makes a file of the header and then each tensor's values."""
    infos, released = _infos(tensors), 0
    *offsets, size = accumulate((info.nbytes for info in infos.values()), initial=len(header))
    places = list(zip(infos, infos.values(), offsets, strict=True))
    if size > (free := shutil.disk_usage(path.parent).free):  # A failing reservation would first fill the disk.
        raise OSError(f"it takes {format_size(size)}, and the disk has {format_size(free)} free")
    with path.open("x+b") as file:
        os.posix_fallocate(file.fileno(), 0, size or 1)  # Running out of space later would be a SIGBUS.
        memory = mmap.mmap(file.fileno(), 0)

    def release(done: int, total: int) -> None:
        nonlocal released
        if done == total or abs(done - released) >= _PIECE_BYTES:
            memory.madvise(mmap.MADV_DONTNEED)  # The pages leave this process, and the file keeps their data.
            released = done

    memory.write(header)
    out = {key: np.ndarray(info.shape, info.dtype, memory, offset) for key, info, offset in places}
    fill({key: tensor.values for key, tensor in tensors.items()}, out, release)
    memory.flush()  # A later flush could move the file's time, which its readers would take for a change.
    filled = Disk().file(path)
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
                member.writelines(piece.tobytes() for _, piece in _pieces(values))


def _picture(values: Array, attrs: Attrs, note: Note) -> Image.Image:
    plane = values.reshape(picture_shape(values.shape))
    photometric, palette = attrs.get("photometric"), np.asarray(attrs.get("palette", []), object)
    indexed = plane.ndim == 2 and plane.dtype.kind in "biu" and palette.shape[1:] in ((3,), (4,))
    if indexed and 0 <= plane.min() <= plane.max() < len(palette):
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


def _publish(partial: Path, path: Path) -> None:
    for written in partial.rglob("*") if partial.is_dir() else [partial]:
        if written.is_file():
            with written.open("r+b") as file:
                os.fsync(file.fileno())
    if not (partial.is_dir() and path.is_dir()):
        partial.replace(path)
        return
    # A folder cannot take the place of another, so the old one steps aside first.
    old = path.rename(partial.parent.with_suffix(".old"))
    try:
        partial.rename(path)
    except BaseException:
        old.rename(path)
        raise
    old.rename(partial)  # It is deleted with the folder that it then lies in.


def _pieces(values: Reader, unit: Shape = ()) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """The index and the values of each piece, in row-major order. A piece is made of whole units."""
    whole, most = whole_box(values.info.shape), _PIECE_BYTES // values.info.dtype.itemsize
    for box in cells(whole, run_shape(values.info.shape, most, unit), whole):
        yield slices(box), values.read(box)


def _write_zarr(path: Path, values: Reader, axes: Axes, attrs: Attrs) -> None:
    """OME-Zarr 0.5 if the axes allow it, and otherwise a plain array."""
    import zarr

    info, names = values.info, [axis and axis.name for axis in axes] or None
    attrs, chunks = for_xarray(attrs, info.dtype.kind), _chunks(info, axes)
    options: dict[str, Any] = {"shape": info.shape, "dtype": info.dtype, "chunks": chunks, "dimension_names": names}
    own: Any = {AXES_ATTRIBUTE: axes_json(axes)} if any(axes) else {}
    if labels := _as_ome(axes):
        attrs |= {} if all(axis.placed for axis in labels) else own  # OME-Zarr gives every axis positions.
        ome = image_metadata({"0": labels}, kinds_of(labels), name="image")
        group = zarr.create_group(path, zarr_format=3, attributes={"ome": ome})
        array = group.create_array("0", attributes=attrs, **options)
    else:
        array = zarr.create_array(path, zarr_format=3, attributes=attrs | own, **options)
    for index, piece in _pieces(values, chunks):
        array[index] = piece


def _as_ome(axes: Axes) -> list[Axis]:
    """The axes, if OME-Zarr can have them in this order."""
    labels = [axis for axis in axes if axis]
    ranks = [RANKS[kind] for kind in kinds_of(labels)]
    valid = ranks == sorted(ranks) and ranks.count(1) <= 1 and ranks.count(2) >= 2
    return labels if valid and len(labels) == len(axes) else []


def _as_image(tensor: Labelled, note: Note) -> Labelled:
    """Axes with no label get names, flipped ones are reversed, and all are put in OME-Zarr's order."""
    values, given, attrs = tensor
    free = [name for name in "tczyx" if name not in [axis.name.lower() for axis in given if axis]]
    labels = [axis or Axis(free.pop()) for axis in reversed(given)][::-1]
    index, order, axes = arrangement(values.shape, labels, kinds_of(labels))
    names, before = [axis.name for axis in axes], tuple(labels[number] for number in order)
    if not _as_ome(axes):
        needs = "OME-Zarr needs two or three axes of space, and at most one of time and one other"
        raise InvalidArgument(f"{needs}, but the axes are {names}; write a plain .zarr")
    if before != given:
        note(f"OME-Zarr has named axes in the order time, channel, space, so these are {', '.join(names)}")
    if any(part.step for part in index):
        values, attrs = values[index], moved(attrs, before, axes)
    return Labelled(values if order == sorted(order) else values.transpose(order), axes, attrs)


def moved(attrs: Attrs, before: Axes, after: Axes) -> Attrs:
    """The attrs of a tensor whose values have changed places. Its axes have taken over the voxel's size."""
    affine = _moved_affine(attrs.get("affine"), before, after)
    others = {key: value for key, value in attrs.items() if key not in ("affine", "element_size_um")}
    return others | ({"affine": affine} if affine else {})


def _moved_affine(affine: Any, before: Axes, after: Axes) -> list[list[float]] | None:
    """An affine takes the indices along x, y and z, in the order in which those axes stand, to a place in the world."""
    old, new = ([a for a in axes if a and a.placed and a.name in ("x", "y", "z")] for axes in (before, after))
    with contextlib.suppress(TypeError, ValueError):
        if len(old) == len(new) == 3 and np.shape(affine) == (4, 4):
            to_old = np.diag([0, 0, 0, 1.0])
            for row, was in enumerate(old):
                now = new[column := [axis.name for axis in new].index(was.name)]
                to_old[row, [column, 3]] = now.spacing / was.spacing, (now.origin - was.origin) / was.spacing
            return [list(map(float, row)) for row in np.array(affine, float) @ to_old]
    return None


def _chunks(info: TensorInfo, axes: Axes) -> tuple[int, ...]:
    """About as long along each axis, so that a plane across any of them reads little. Times and channels lie apart."""
    apart = [kind_of(axis) in ("time", "channel") and a < info.ndim - 2 for a, axis in enumerate(axes)]
    chunk = [1 if alone else max(size, 1) for size, alone in zip(info.shape, apart, strict=True)]
    while math.prod(chunk) * info.dtype.itemsize > _CHUNK_BYTES:
        longest = chunk.index(max(chunk))
        chunk[longest] = -(-chunk[longest] // 2)
    return tuple(chunk)


def _may_be_coloured(info: TensorInfo) -> bool:
    """tifffile garbles colours of one bit."""
    return info.ndim > 2 and info.shape[-1] in (3, 4) and info.dtype != np.bool_


def _check_tiff(info: TensorInfo) -> None:
    if info.dtype not in _TIFF_DTYPES:
        raise InvalidArgument(f"OME-TIFF cannot hold {info.dtype}; give --dtype, or write a .zarr")
    if not info.size or not 2 <= info.ndim - (info.ndim == 6 and _may_be_coloured(info)) <= 5:
        raise InvalidArgument(f"OME-TIFF holds 2 to 5 axes that are not empty, and the result is {info}; write a .zarr")


def _write_tiff(path: Path, values: Reader, axes: Axes, attrs: Attrs, note: Note) -> None:
    """The array keeps its order, so a plane's two axes are OME's Y and X whatever their names.

    OME has no flipped axes and no other names, so the labels themselves also go in an annotation.
    """
    import tifffile

    info, last = values.info, axes[-1]
    has_colours = kind_of(last) == "channel" or bool(last and last.name == "s")
    coloured = info.ndim == 6 or (has_colours and _may_be_coloured(info))
    letters = _leading_letters(axes[: -2 - coloured]) + "YX" + "S" * coloured
    if any(kind_of(axis) not in (None, _KIND_OF_LETTER[letter]) for letter, axis in zip(letters, axes, strict=True)):
        ours = ", ".join(axis.name if axis else "-" for axis in axes)
        note(f"other programs will take the axes {ours} for OME's {letters}; --permute can put y and x last")

    own = {"shape": info.shape, "axes": axes_json(axes), "attrs": attrs}
    metadata: dict[str, Any] = {"axes": letters, "MapAnnotation": {"Namespace": NAMESPACE, "labels": json.dumps(own)}}
    for letter, axis in zip(letters, axes, strict=True):
        if axis and (unit := ome_unit(axis, _KIND_OF_LETTER[letter])):
            field = "TimeIncrement" if letter == "T" else f"PhysicalSize{letter}"
            metadata |= {field: abs(axis.spacing), f"{field}Unit": SYMBOLS[unit]}
    names = attrs.get("channels")
    if "C" in letters and isinstance(names, list) and len(names) == info.shape[letters.index("C")] and all(names):
        metadata["Channel"] = {"Name": names}
    if photometric := attrs.get("photometric"):
        note(f"the values are as stored, and only clsched will know that their colours are {photometric!r}")
    options: dict[str, Any] = {"photometric": "rgb" if coloured else "minisblack", "metadata": metadata}
    options |= {"shape": info.shape, "dtype": info.dtype, "bigtiff": info.nbytes > 3 * GIB}
    data: Iterator[Any] = (piece.tobytes() for _, piece in _pieces(values))
    if info.dtype == np.bool_:  # tifffile packs bits only a whole plane at a time.
        cell = (1,) * (info.ndim - 2) + info.shape[-2:]
        data = (plane for _, piece in _pieces(values, cell) for plane in piece.reshape(-1, *cell[-2:]))
    tifffile.imwrite(path, data, ome=True, **options)


def _leading_letters(axes: Axes) -> str:
    """OME's letter for each axis before the planes: that of its kind if it is free, and otherwise any that is."""
    free, letters = ["T", "C", "Z"], [""] * len(axes)
    for number, axis in reversed(list(enumerate(axes))):
        if fitting := [letter for letter in free if _KIND_OF_LETTER[letter] == kind_of(axis)]:
            letters[number] = free.pop(free.index(fitting[0]))
    return "".join([letter or free.pop() for letter in reversed(letters)][::-1])
