"""Tensors as images: the order of their axes, their affines, their channels and the levels of their pyramids.

The page, the commands and `save` share these rules. They work on arrays and on lazy tensors alike.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.labels import GEOMETRY_ATTRS, Attrs, Axes, Axis, is_in_affine
from clsched.tensor import Array, Shape, integer
from clsched.units import Kind, conversion, kind_of, kinds_of, unit_name

Note = Callable[[str], object]
"""Tells the user of something that an output cannot keep."""

LABEL_IMAGE = "image-label"
"""The attr of a tensor whose values name objects, as OME-Zarr has it."""
CHANNEL_ATTRS = "channels", "channel_colors"
"""Lists with each channel's name, and its colour as RRGGBB."""
MOST_LEVELS = 32

_RANKS = {"time": 0, "channel": 1, None: 1, "space": 2}  # The axes of an image stand in this order.
_COARSEST_SIZE = 128  # napari draws a volume from its last level, so that one must not be too small.
_LARGEST_MODE_BLOCK = 1 << 16
_TAIL = 0.001  # This share of the values may lie beyond each limit, so that a hot pixel does not darken the rest.
_COLOURS = "00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF"


class Labelled(NamedTuple):
    values: Any
    """An array, or a lazy tensor."""
    axes: Axes
    attrs: Attrs


def is_ome_zarr(name: str) -> bool:
    return name.lower().rstrip("/").endswith(".ome.zarr")


def is_nifti(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def laid_out(
    name: str, tensors: Mapping[str, Labelled], note: Note, levels: int | None = None, method: str | None = None
) -> Mapping[str, Labelled]:
    """What a file of that name is to hold, as it is to lie there. Those of a pyramid are its levels."""
    if (levels, method) != (None, None) and not is_ome_zarr(name):
        raise InvalidArgument(f"only an .ome.zarr has levels, and a method for them, unlike {brief(name)}")
    if not is_ome_zarr(name) and not is_nifti(name):
        return tensors
    if len(tensors) != 1:
        raise InvalidArgument(f"{brief(name)} holds one tensor, not {len(tensors)}; write a .safetensors or .npz file")
    ((key, tensor),) = tensors.items()
    return {key: _as_nifti(tensor, note)} if is_nifti(name) else _pyramid(_as_image(tensor, note), levels, method)


def level_factors(axes: Sequence[Axis], kinds: Sequence[Kind | None]) -> Iterator[list[int]]:
    """Those of each level, for ever. An axis of space is halved only if that brings the voxels nearer to cubes.

    They depend on no size, so they stay as they are when a tensor grows.
    """
    space, factors = [a for a, kind in enumerate(kinds) if kind == "space"], [1] * len(axes)
    scales = [
        conversion(unit_name(axes[a].unit), unit_name(axes[space[-1]].unit)) if axes[a].placed else None for a in space
    ]
    spacings = {
        a: abs(axes[a].spacing) * (scale or 1) if all(scales) else 1 for a, scale in zip(space, scales, strict=True)
    }
    while True:
        yield list(factors)
        sizes = {a: spacings[a] * factors[a] for a in space}
        for axis in [a for a in sizes if sizes[a] < math.sqrt(2) * min(sizes.values())]:
            factors[axis] *= 2


def screen_levels(shape: Shape, axes: Sequence[Axis], kinds: Sequence[Kind | None]) -> list[list[int]]:
    """The factors of every level down to one that fits a screen."""
    levels = []
    for factors in level_factors(axes, kinds):
        levels.append(factors)
        sides = zip(shape, factors, kinds, strict=True)
        if len(levels) == MOST_LEVELS or all(n <= _COARSEST_SIZE * f for n, f, kind in sides if kind == "space"):
            break
    return levels


def channel_labels(attrs: Attrs, count: int) -> list[tuple[str, str]]:
    """A name, which may be empty, and a colour for each channel."""
    names, own = (
        each if isinstance(each, list) and len(each) == count else [""] * count
        for each in map(attrs.get, CHANNEL_ATTRS)
    )
    usual = itertools.cycle(_COLOURS if count > 1 else ["FFFFFF"])
    return [
        (str(name or ""), as_colour(given) or colour) for name, given, colour in zip(names, own, usual, strict=False)
    ]


def as_colour(text: object) -> str | None:
    found = re.fullmatch(r"#?([0-9A-F]{6})", text.upper()) if isinstance(text, str) else None
    return found[1] if found else None


def channel_attrs(names: Sequence[object], colours: Sequence[object]) -> Attrs:
    """Those for a file's channels. Several that are all white have only a writer's default."""
    known = list(map(as_colour, colours))
    lists: tuple[Sequence[object], ...] = list(names), [] if {*known} <= {"FFFFFF", None} else known
    return {key: values for key, values in zip(CHANNEL_ATTRS, lists, strict=True) if any(values)}


def window_of(ordered: Array) -> tuple[float, float, float, float]:
    """The range of some sorted, finite values, and then the limits that show them with good contrast."""
    if not ordered.size:
        return 0, 1, 0, 1
    least, most, tail = float(ordered[0]), float(ordered[-1]), int(ordered.size * _TAIL)
    if least == most:
        least, most = (min(least, 0), max(most, 0)) if least else (0, 1)
    low, high = float(ordered[tail]), float(ordered[-1 - tail])
    return least, most, *((low, high) if low < high else (least, most))


def arrangement(
    shape: Shape, axes: Sequence[Axis], kinds: Sequence[Kind | None]
) -> tuple[tuple[slice, ...], list[int], tuple[Axis, ...]]:
    """The index and then the permutation that make a tensor an image, and the labels that it has after both.

    neuroglancer refuses a negative scale. Reversing such an axis leaves every sample where it lies in space.
    Channels lie nowhere, and keep the order of their names.
    """
    index, labels = [slice(None)] * len(axes), list(axes)
    for number, axis in enumerate(axes):
        if axis.spacing < 0 and (kinds[number] or kind_of(axis)) == "channel":
            labels[number] = Axis(axis.name)
        elif axis.spacing < 0:
            index[number], labels[number] = slice(None, None, -1), axis.sampled(shape[number] - 1, -1)
    order = sorted(range(len(axes)), key=lambda number: _RANKS[kinds[number]])
    return tuple(index), order, tuple(labels[number] for number in order)


def as_ome(axes: Axes) -> list[Axis]:
    """The axes, if OME-Zarr can have them in this order."""
    labels = [axis for axis in axes if axis]
    ranks = [_RANKS[kind] for kind in kinds_of(labels)]
    valid = ranks == sorted(ranks) and ranks.count(1) <= 1 and ranks.count(2) >= 2
    return labels if valid and len(labels) == len(axes) else []


def _moved(attrs: Attrs, before: Axes, after: Axes) -> Attrs:
    """The attrs of a tensor whose values have changed places. Its axes have taken over the voxel's size."""
    affine = moved_affine(attrs.get("affine"), before, after)
    others = {key: value for key, value in attrs.items() if key not in GEOMETRY_ATTRS}
    return others | ({"affine": affine} if affine else {})


def moved_affine(affine: Any, before: Axes, after: Axes) -> list[list[float]] | None:
    """An affine takes the indices along x, y and z, in the order in which those axes stand, to a place in the world."""
    old, new = ([axis for axis in axes if is_in_affine(axis)] for axes in (before, after))
    with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
        if len(old) == len(new) == 3 and np.shape(affine) == (4, 4):
            to_old = np.diag([0, 0, 0, 1.0])
            for row, was in enumerate(old):
                now = new[column := [axis.name for axis in new].index(was.name)]
                to_old[row, [column, 3]] = now.spacing / was.spacing, (now.origin - was.origin) / was.spacing
            if np.isfinite(result := np.array(affine, float) @ to_old).all():
                return [list(map(float, row)) for row in result]
    return None


def _pyramid(image: Labelled, levels: int | None, method: str | None) -> dict[str, Labelled]:
    (values, _, attrs), axes = image, as_ome(image.axes)
    if method:
        values.downsample(1, method)  # A wrong one is refused even if there is only one level.
    method = method or ("mode" if LABEL_IMAGE in attrs or values.dtype == np.bool_ else "mean")
    if levels is not None and not 1 <= integer("levels", levels) <= MOST_LEVELS:
        raise InvalidArgument(f"levels must be from 1 to {MOST_LEVELS}, not {levels}")
    chosen = screen_levels(values.shape, axes, kinds_of(axes))[
        : None if values.size and values.dtype.kind != "c" else 1
    ]
    if levels is not None:
        chosen = [each for _, each in zip(range(levels), level_factors(axes, kinds_of(axes)), strict=False)]
    elif method == "mode":
        chosen = [factors for factors in chosen if math.prod(map(min, factors, values.shape)) <= _LARGEST_MODE_BLOCK]
    smaller = {
        str(level): Labelled(values.downsample(factors, method), level_axes(axes, factors, method), {})
        for level, factors in enumerate(chosen[1:], 1)
    }
    return {"0": image} | smaller


def level_axes(axes: Sequence[Axis], factors: Sequence[int], method: str) -> tuple[Axis, ...]:
    """A block's value lies at its centre, and a stride's sample at the block's first position."""
    pairs = zip(axes, factors, strict=True)
    return tuple(axis.sampled(0 if method == "stride" else (factor - 1) / 2, factor) for axis, factor in pairs)


def _as_image(tensor: Labelled, note: Note) -> Labelled:
    """Axes with no label get names, flipped ones are reversed, and all are put in OME-Zarr's order."""
    values, given, attrs = tensor
    if not 2 <= values.ndim <= 5:
        raise InvalidArgument(f"OME-Zarr holds 2 to 5 axes, and the result has {values.ndim}; write a plain .zarr")
    free = [name for name in "tczyx" if name not in [axis.name.lower() for axis in given if axis]]
    labels = [axis or Axis(free.pop()) for axis in reversed(given)][::-1]
    index, order, axes = arrangement(values.shape, labels, kinds_of(labels))
    names, before = [axis.name for axis in axes], tuple(labels[number] for number in order)
    if not as_ome(axes):
        needs = "OME-Zarr needs two or three axes of space, and at most one of time and one other"
        raise InvalidArgument(f"{needs}, but the axes are {names}; write a plain .zarr")
    if before != given:
        note(f"OME-Zarr has named axes in the order time, channel, space, so these are {', '.join(names)}")
    placed = {new.name: bool(old and old.placed) for old, new in zip(given, labels, strict=True)}
    unknown = [a.name for a, kind in zip(axes, kinds_of(axes), strict=True) if kind == "space" and not placed[a.name]]
    if unknown and any(axis.unit for axis in axes if placed[axis.name]):
        note(f"the spacing of {' and '.join(unknown)} is not known, and is written as 1; give the result's axes")
    if any(part.step for part in index):
        values, attrs = values[index], _moved(attrs, before, axes)
    return Labelled(values if order == sorted(order) else values.transpose(order), axes, attrs)


def _as_nifti(tensor: Labelled, note: Note) -> Labelled:
    """Its axes of space come first, and its first axis is the fastest. So it lies in the file with them reversed."""
    values, axes, attrs = tensor
    space = [a for a, kind in enumerate(kinds_of(axes)) if kind == "space"]
    order = sorted(range(len(axes)), key=lambda a: a not in space) if len(space) == 3 else list(range(len(axes)))
    if order != sorted(order):
        note(f"NIfTI has the axes of space first, so they are in the order {', '.join(map(str, order))}")
    turned = tuple(axes[a] for a in reversed(order))
    return Labelled(values.transpose(order[::-1]), turned, attrs | _reversed_affine(attrs.get("affine")))


def _reversed_affine(affine: Any) -> Attrs:
    with contextlib.suppress(TypeError, LookupError):
        return {"affine": [[row[n] for n in (2, 1, 0, 3)] for row in affine]}
    return {}
