"""Arrays to files, which appear whole or not at all."""

import importlib.util
import json
import os
import secrets
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from clsched.cli import ome
from clsched.cli.ome import Labelled as Labelled
from clsched.cli.terminal import note
from clsched.errors import InvalidArgument, brief
from clsched.formats.zarr import MARKERS
from clsched.labels import METADATA
from clsched.netcdf import MISSING_ATTRS, SCALE_ATTRS
from clsched.tensor import Array, Shape, TensorInfo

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
            ome.check_tiff(info)
        if _demands_ome(path) and not 2 <= info.ndim <= 5:
            raise InvalidArgument(f"OME-Zarr holds 2 to 5 axes, and the result is {info}; write a plain .zarr")


def write(path: Path, tensors: Mapping[str, Labelled]) -> dict[str, Array]:
    """Gives the arrays as they were written. Only .safetensors and .npz take several, and only they use the keys."""
    arrays = {key: np.asarray(tensor.array, order="C") for key, tensor in tensors.items()}
    check_writable(path, {key: TensorInfo(array.shape, array.dtype) for key, array in arrays.items()})
    kind, partial = _KINDS[path.suffix.lower()], path.with_name(f".clsched-{secrets.token_hex(4)}.partial")
    for tensor in tensors.values() if kind not in ("zarr", "tiff") else ():
        if kind != "png":
            _note_colours(tensor)
        if (nodata := tensor.attrs.get("nodata")) is not None:
            note(f"the output cannot say that the value {brief(nodata)} stands for no data")
        if packed := [key for key in (*MISSING_ATTRS, *SCALE_ATTRS) if key in tensor.attrs]:
            note(f"the numbers are as stored, and the output has no place for {' or '.join(packed)}")
    try:
        match kind, list(tensors.items()):
            case "npz", _:
                _write_npz(partial, arrays)
            case "safetensors", _:
                partial.touch(exist_ok=False)
                mode = partial.stat().st_mode  # The library may put a file that only its owner can read in its place.
                keyed = {"tensor" if key == METADATA else key: array for key, array in arrays.items()}
                safetensors.numpy.save_file(keyed, partial, _metadata(tensors))
                partial.chmod(mode)
            case "zarr", [(key, tensor)]:
                arrays[key] = ome.write_zarr(partial, tensor, demanded=_demands_ome(path))
            case "tiff", [(_, tensor)]:
                ome.write_tiff(partial, tensor)
            case "png", [(_, tensor)]:
                _picture(tensor).save(partial, "PNG")
            case _, [(key, _)]:
                with partial.open("xb") as file:
                    np.save(file, arrays[key], allow_pickle=False)
        _publish(partial, path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidArgument(f"cannot write {brief(str(path))}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        _remove(partial)
    return arrays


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


def _metadata(tensors: Mapping[str, Labelled]) -> dict[str, str] | None:
    """The entries of safetensors' metadata that the tensors have brought with them."""
    found: dict[str, set[str]] = defaultdict(set)
    for tensor in tensors.values():
        for key, value in entries.items() if isinstance(entries := tensor.attrs.get(METADATA), dict) else ():
            found[key].add(value if isinstance(value, str) else json.dumps(value))
    if disputed := [key for key, values in found.items() if len(values) > 1]:
        note(f"the tensors disagree on {brief(disputed)} of the metadata, which is left out")
    return {key: values.pop() for key, values in found.items() if key not in disputed} or None


def _write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """np.savez takes the keys as keyword arguments, so it cannot write one that is named `file`."""
    with zipfile.ZipFile(path, "x") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _picture(tensor: Labelled) -> Image.Image:
    plane = tensor.array.reshape(_picture_shape(tensor.array.shape))
    photometric, palette = tensor.attrs.get("photometric"), np.asarray(tensor.attrs.get("palette", []), object)
    is_index = (
        plane.ndim == 2 and plane.dtype.kind in "biu" and 0 <= plane.min() <= plane.max() < len(np.atleast_1d(palette))
    )
    if is_index and palette.shape[1:] in ((3,), (4,)):
        return Image.fromarray(palette.astype(np.uint8)[plane.astype(np.intp)])
    if photometric == "miniswhite":
        return Image.fromarray(255 - to_bytes(plane))
    if photometric == "separated" and plane.shape[2:] == (4,):
        return Image.frombytes("CMYK", (plane.shape[1], plane.shape[0]), to_bytes(plane).tobytes()).convert("RGB")
    _note_colours(tensor)
    return Image.fromarray(to_bytes(plane))


def _note_colours(tensor: Labelled) -> None:
    if photometric := tensor.attrs.get("photometric"):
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
