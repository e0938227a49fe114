"""Arrays from files on the client's side. Each format beyond .npy and .safetensors is read by its own library."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clsched.cli.tiff import Stack
from clsched.errors import Error, InvalidArgument, ResourceExhausted, brief
from clsched.limits import format_size
from clsched.store.formats import choose, read_entries
from clsched.tensor import Array, TensorInfo
from clsched_client import sync

Box = tuple[slice, ...]
"""Slices with positive steps, which every library takes. Axes left out are whole."""


class Stored(NamedTuple):
    """A tensor of a file, of which only the header has been read."""

    path: Path
    info: TensorInfo
    data: Any
    """Anything that a Box can index."""

    def read(self, box: Box = ()) -> Array:
        with _reading(self.path):
            return np.asarray(self.data[(*box, ...)])

    def read_for(self, client: sync.Client, box: Box = ()) -> Array:
        """Refuses what no device could hold, before decoding it."""
        nbytes = np.broadcast_to(np.empty((), self.info.dtype), self.info.shape)[box].nbytes
        if nbytes > (largest := max(device.memory_total for device in client.devices())):
            raise ResourceExhausted(
                f"{brief(self.path.name)}: {format_size(nbytes)} is over the limit of {format_size(largest)}, "
                "the device's memory",
                "TENSOR_TOO_LARGE",
            )
        return self.read(box)


def open_one(path: Path, key: str | None) -> Stored:
    return choose(open_all(path), key, path.name)()


def open_all(path: Path) -> dict[str, Callable[[], Stored]]:
    """A function that opens each of the file's tensors, by key. A format that holds just one has the empty key."""
    path.stat()  # a missing file gets the same message in every format
    opener = _opener(path)
    with _reading(path):
        arrays = opener(path)

    def stored(data: Any) -> Callable[[], Stored]:
        return lambda: Stored(path, TensorInfo(data.shape, data.dtype), data)

    return {key: stored(data) for key, data in arrays.items()}


def _opener(path: Path) -> Callable[[Path], dict[str, Any]]:
    name = path.name.lower()
    if name.endswith((".npy", ".safetensors")):
        return _mapped
    if name.endswith((".nii", ".nii.gz")):
        return lambda path: {"": _Scaled(_library("nibabel", path).load(path).dataobj)}
    if name.endswith(".zarr") or any((path / marker).exists() for marker in ("zarr.json", ".zarray", ".zgroup")):
        return _zarr_arrays
    if name.endswith((".tif", ".tiff")) or path.is_dir():
        return lambda path: {"": Stack(_library("tifffile", path), path)}
    known = ".npy, .safetensors, .nii, .nii.gz, .tif, a folder of .tif files, and Zarr"
    raise InvalidArgument(f"cannot tell the format of {brief(path.name)}; clsched reads {known}")


def _mapped(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        entries = read_entries(file, path.name)
    memory = np.memmap(path, np.uint8, "r")
    return {
        key: np.ndarray(e.info.shape, e.stored_dtype, memory, e.offset, order="F" if e.fortran_order else "C")
        for key, e in entries.items()
    }


class _Scaled:
    """nibabel's proxy tells the stored dtype, and gives another if the header scales the values."""

    def __init__(self, proxy: Any) -> None:
        self.shape, self.dtype = proxy.shape, proxy[(slice(1),) * proxy.ndim].dtype
        self._proxy = proxy

    def __getitem__(self, index: Any) -> Any:
        return self._proxy[index]


def _zarr_arrays(path: Path) -> dict[str, Any]:
    zarr = _library("zarr", path)
    root = zarr.open(path, mode="r")
    members = [("", root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
    return {key: member for key, member in members if isinstance(member, zarr.Array)}


def _library(module: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InvalidArgument(f"reading {brief(path.name)} needs {module}: pip install 'clsched[formats]'") from None


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InvalidArgument(f"cannot read {brief(path.name)}: {cause}") from None
