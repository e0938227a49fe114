"""What the conventions on top of HDF5 say of a data set: dimension scales, NeXus and Imaris."""

import contextlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from clsched.formats.coordinates import listed_axis
from clsched.formats.decoded import Decoded
from clsched.formats.reader import FileTensors, Reader, label, unplaced
from clsched.labels import Attrs, Axis
from clsched.tensor import Shape, TensorInfo
from clsched.units import unit_name

_IMARIS_DATA = re.compile(r"(DataSet/ResolutionLevel \d+/TimePoint \d+/Channel \d+)/Data")


def own_axes(rank: int, attrs: Attrs, names: Any) -> list[Axis | None]:
    """From a data set's attrs, and the labels of its dimensions."""
    axes: list[Axis | None] = [None] * rank
    with contextlib.suppress(TypeError, ValueError):  # Fiji and ilastik give the voxel's size so.
        sizes = attrs.get("element_size_um", [])[-rank:]
        if 2 <= (count := len(sizes)) <= 3:
            axes[-count:] = [label(n, s, 0, "micrometer") for n, s in zip("zyx"[-count:], sizes, strict=True)]
    for number, name in enumerate(names[:rank] if isinstance(names, list) else ()):
        old = axes[number]
        axes[number] = (label(name, old.spacing, 0, old.unit) if old else unplaced(name)) or old
    return axes


def label_scales(contents: FileTensors, reader: Reader, keys: Sequence[str | None]) -> None:
    reader.labelled(
        listed_axis(contents, key, old.name if old else key.rpartition("/")[2], size) if key else old
        for key, size, old in zip(keys, reader.info.shape, reader.axes, strict=False)
    )


def label_nexus(contents: FileTensors, groups: dict[str, Attrs]) -> None:
    signals = {}
    # In older files the data set itself says that it is the signal.
    flagged = [key for key, reader in contents.readers.items() if _one(reader.attrs.get("signal")) in (1, "1")]
    marked = dict(key.rpartition("/")[::2] for key in flagged)
    for key, attrs in groups.items():
        older = marked.get(key) if _one(attrs.get("NX_class")) == "NXdata" else None
        if isinstance(signal := _one(attrs.get("signal", older)), str):
            signals[key] = contents.resolve(f"{key}/{signal}")
            if reader := contents.readers.get(signals[key]):
                names = _nexus_axes(attrs.get("axes", reader.attrs.get("axes", [])), attrs, reader.info.ndim)
                reader.labelled(
                    listed_axis(contents, f"{key}/{names[a]}", names[a], size, edges=True) if a in names else old
                    for a, (size, old) in enumerate(zip(reader.info.shape, reader.axes, strict=True))
                )
    # Each group may name its default child, and that chain ends at the data to plot.
    key = ""
    for _ in groups:
        if key in signals or not isinstance(child := _one(groups.get(key, {}).get("default")), str):
            break
        key = contents.resolve(f"{key}/{child}")
    contents.default = signals.get(key) if len(signals) != 1 else next(iter(signals.values()))


def label_imaris(contents: FileTensors, groups: dict[str, Attrs]) -> None:
    """Imaris pads a data set up to whole chunks. It spells every number as an array of letters."""
    about = groups.get("DataSetInfo/Image", {})
    for key, reader in contents.readers.items():
        if not (match := _IMARIS_DATA.fullmatch(key)) or reader.info.ndim != 3:
            continue
        with contextlib.suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
            shape = tuple(int(_spelled(groups[match[1]][f"ImageSize{name}"])) for name in "ZYX")
            reader.decoder = partial(_cropped, shape=shape)
            reader.labelled(map(label, "zyx"))
            axes, unit = [], unit_name(_spelled(about.get("Unit", "um")))
            for number, name, size in zip((2, 1, 0), "zyx", shape, strict=True):
                low, high = (float(_spelled(about[f"Ext{end}{number}"])) for end in ("Min", "Max"))
                spacing = (high - low) / size  # The extent runs between the outer faces of the voxels.
                axes.append(label(name, spacing, low + spacing / 2, unit))
            reader.labelled(axes)


def _cropped(stored: Reader, shape: Shape) -> Reader:
    if any(size > padded for size, padded in zip(shape, stored.info.shape, strict=True)):
        raise ValueError(f"it has the shape {stored.info.shape}, and its image is said to have {shape}")
    return Decoded(stored, TensorInfo(shape, stored.info.dtype), np.asarray)


def _nexus_axes(listed: Any, attrs: Attrs, rank: int) -> dict[int, str]:
    """The field that gives the positions along each axis. Its place in the list only stands in for NAME_indices."""
    listed = listed.replace(":", ",").split(",") if isinstance(listed, str) else listed
    names = [str(name).strip() for name in listed] if isinstance(listed, list) else []
    stated, implied = dict[int, str](), dict[int, str]()
    for place, name in enumerate(names):
        if f"{name}_indices" in attrs:
            with contextlib.suppress(TypeError, ValueError):  # A field that spans several axes places none by itself.
                stated.setdefault(int(_one(attrs[f"{name}_indices"])), name)
        elif name != "." and len(names) == rank:
            implied[place] = name
    return implied | stated


def _spelled(value: Any) -> str:
    return "".join(map(str, value)) if isinstance(value, list) else str(value)


def _one(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
