"""Arrays from files on the client's side. Each format beyond .npy and .safetensors is read by its own library."""

import importlib
import logging
import re
from collections.abc import Callable
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.store.formats import choose, read_entries
from clsched.tensor import Array


def read_one(path: Path, key: str | None) -> Array:
    return choose(read_all(path), key, path.name)()


def read_all(path: Path) -> dict[str, Callable[[], Array]]:
    """A function that reads each of the file's tensors, by key. A format that holds just one has the empty key."""
    name = path.name.lower()
    path.stat()  # a missing file gets the same message in every format
    if name.endswith((".npy", ".safetensors")):
        return _mapped(path)
    if name.endswith((".nii", ".nii.gz")):
        return {"": lambda: _through("nibabel", path, lambda nibabel: nibabel.load(path).dataobj)}
    if name.endswith(".zarr") or any((path / marker).exists() for marker in ("zarr.json", ".zarray", ".zgroup")):
        arrays = _through("zarr", path, lambda zarr: _zarr_arrays(zarr, path), dict)
        return {key: lambda array=array: _through("zarr", path, lambda _: array[...]) for key, array in arrays.items()}  # type: ignore[misc]
    if name.endswith((".tif", ".tiff")) or path.is_dir():
        return {"": lambda: _through("tifffile", path, lambda tifffile: _tiff_stack(tifffile, path))}
    known = ".npy, .safetensors, .nii, .nii.gz, .tif, a folder of .tif files, and Zarr"
    raise InvalidArgument(f"cannot tell the format of {brief(path.name)}; clsched reads {known}")


def _mapped(path: Path) -> dict[str, Callable[[], Array]]:
    with path.open("rb") as file:
        entries = read_entries(file, path.name)
    memory = np.memmap(path, np.uint8, "r")
    return {
        key: partial[Array](
            np.ndarray, e.info.shape, e.stored_dtype, memory, e.offset, order="F" if e.fortran_order else "C"
        )
        for key, e in entries.items()
    }


def _through(module: str, path: Path, read: Callable[[Any], Any], convert: Callable[[Any], Any] = np.asarray) -> Any:
    try:
        library = importlib.import_module(module)
    except ImportError:
        raise InvalidArgument(f"reading {brief(path.name)} needs {module}: pip install 'clsched[formats]'") from None
    try:
        return convert(read(library))
    except Exception as error:  # each library has errors of its own for a damaged file
        raise InvalidArgument(
            f"cannot read {brief(path.name)}: {' '.join(str(error).split()) or type(error).__name__}"
        ) from None


def _zarr_arrays(zarr: Any, path: Path) -> dict[str, Any]:
    root = zarr.open(path, mode="r")
    members = [("", root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
    return {key: member for key, member in members if isinstance(member, zarr.Array)}


def _tiff_stack(tifffile: Any, path: Path) -> Any:
    """A file's pages, or a folder's files in natural order: slice2 comes before slice10."""
    if path.is_dir():
        files = [f for f in path.iterdir() if f.suffix.lower() in (".tif", ".tiff") and not f.name.startswith(".")]
        if not files:
            raise ValueError("the folder is no Zarr store, and holds no .tif file")
        files.sort(key=lambda f: [int(w) if w.isdecimal() else w for w in re.split(r"(\d+)", f.name.lower())])
        return np.stack([_tiff_stack(tifffile, file) for file in files])

    damage = BufferingHandler(capacity=1000)  # tifffile only logs that a file is cut short, and gives the pages before
    damage.setLevel(logging.ERROR)
    tifffile.logger().addHandler(damage)
    try:
        with tifffile.TiffFile(path) as file:
            # Pages that were written in several goes are several series. A thumbnail is marked as reduced.
            series = [(one.asarray(), one.keyframe.shape) for one in file.series if not one.keyframe.is_reduced]
    finally:
        tifffile.logger().removeHandler(damage)
    if damage.buffer:
        raise ValueError(f"it is truncated or damaged: {damage.buffer[0].getMessage()}")
    if len(pages := {f"{array.dtype}{list(page)}" for array, page in series}) != 1:
        raise ValueError(f"its pages must be all of one kind, and they are {sorted(pages)}")
    return series[0][0] if len(series) == 1 else np.concatenate([array.reshape(-1, *page) for array, page in series])
