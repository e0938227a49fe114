"""A TIFF file's pages, or a folder's files, as one array."""

import contextlib
import logging
import math
import re
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np

from clsched.tensor import Array, DType, Shape


class Stack:
    """Its shape and dtype come from the headers. Indexing it decodes all of it."""

    def __init__(self, tifffile: Any, path: Path) -> None:
        self._tifffile, self._folder = tifffile, path.is_dir()
        self._files = _natural_order(path) if self._folder else [path]
        shape, self.dtype = _only("files", [self._describe(file) for file in self._files])
        self.shape = (len(self._files), *shape) if self._folder else shape

    def __getitem__(self, index: Any) -> Array:
        array = np.empty(self.shape, self.dtype)
        flat, end = array.reshape(-1), 0
        for file in self._files:
            with self._parts(file) as parts:
                for part in parts:
                    start, end = end, end + part.size
                    flat[start:end] = part.asarray().reshape(-1)
        return array[index]  # type: ignore[no-any-return]

    def _describe(self, file: Path) -> tuple[Shape, DType]:
        with self._parts(file) as parts:
            page, dtype = _only("pages", [(part.keyframe.shape, part.dtype) for part in parts])
            if len(parts) == 1:
                return parts[0].shape, dtype
            return (sum(part.size for part in parts) // math.prod(page), *page), dtype

    @contextlib.contextmanager
    def _parts(self, path: Path) -> Iterator[list[Any]]:
        """The series that the file describes, or else its pages, without those that are marked as thumbnails."""
        damage = BufferingHandler(capacity=1000)  # tifffile only logs that a file is cut short
        damage.setLevel(logging.ERROR)
        self._tifffile.logger().addHandler(damage)
        try:
            # An OME file's description would bring in the folder's other files.
            with self._tifffile.TiffFile(path, **({"is_ome": False} if self._folder else {})) as file:
                parts = file.series
                if all(series.kind in ("generic", "uniform") for series in parts):
                    # These are guesses, which reorder or garble pages that are compressed in different ways.
                    file.pages.useframes = False
                    parts = [page.aspage() for page in file.pages]
                if not damage.buffer:
                    yield [part for part in parts if not part.keyframe.is_reduced]
        finally:
            self._tifffile.logger().removeHandler(damage)
        if damage.buffer:
            raise ValueError(f"it is truncated or damaged: {damage.buffer[0].getMessage()}")


def _natural_order(folder: Path) -> list[Path]:
    """slice2 comes before slice10."""
    files = [f for f in folder.iterdir() if f.suffix.lower() in (".tif", ".tiff") and not f.name.startswith(".")]
    if not files:
        raise ValueError("the folder is no Zarr store, and holds no .tif file")
    return sorted(files, key=lambda f: [int(w) if w.isdecimal() else w for w in re.split(r"(\d+)", f.name.lower())])


def _only(what: str, kinds: list[tuple[Shape, DType]]) -> tuple[Shape, DType]:
    if len(names := {f"{dtype}{list(shape)}" for shape, dtype in kinds}) != 1:
        raise ValueError(f"its {what} must be all of one kind, and they are {sorted(names)}")
    return kinds[0]
