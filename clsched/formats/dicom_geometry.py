"""Where the frames of a DICOM series lie: their order, their labels and their affine."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from clsched.formats.reader import label, unplaced
from clsched.labels import Axis
from clsched.tensor import Array

_UNIT = "millimeter"
_SLACK, _SLACK_SHARE = 0.011, 0.02  # Scanners round positions to hundredths of a millimetre.
_ANGLE_SLACK = 1e-3
_TO_RAS = np.diag([-1, -1, 1, 1])  # DICOM's x and y point left and back, and those of an affine right and forward.

_Vector = tuple[float, ...]


class Plane(NamedTuple):
    """Each vector is empty if the file does not give it."""

    position: _Vector
    directions: _Vector
    """Along a row, and then along a column."""
    spacing: _Vector
    """Between rows, and then between columns."""
    turn: _Vector
    """It orders the planes that have one position."""
    instance: str
    series_number: int

    def is_parallel_to(self, other: "Plane") -> bool:
        ours, theirs = self.directions + self.spacing, other.directions + other.spacing
        return len(ours) == len(theirs) and np.allclose(ours, theirs, 0, _ANGLE_SLACK)


class Arrangement(NamedTuple):
    numbers: Array
    """The number of the plane at each position along the axes before a plane's own two."""
    axes: list[Axis | None]
    affine: list[list[float]] | None = None
    warning: str | None = None


def shared(header: Any, frame: int, group: str) -> Any:
    """The data set that has a frame's elements of a functional group. In a classic file that is the header itself."""
    for name, number in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        with contextlib.suppress(AttributeError, IndexError):
            return getattr(getattr(header, name)[number], group)[0]
    return header


def planes_of(header: Any, count: int) -> Iterator[Plane]:
    offsets = _vector(header, "GridFrameOffsetVector", count)
    counters = "TemporalPositionIdentifier", "EchoNumbers", "AcquisitionNumber", "InstanceNumber", "SeriesNumber"
    *turn, series_number = (sum(_vector(header, name, 1)) for name in counters)
    for frame in range(count):
        position = _vector(own := shared(header, frame, "PlanePositionSequence"), "ImagePositionPatient", 3)
        directions = _vector(shared(header, frame, "PlaneOrientationSequence"), "ImageOrientationPatient", 6)
        spacing = _vector(shared(header, frame, "PixelMeasuresSequence"), "PixelSpacing", 2)
        if own is header and count > 1:  # The header has only the first frame's.
            known = position and directions and offsets
            position = tuple(position + _normal(directions) * (offsets[frame] - offsets[0])) if known else ()
        spacing = spacing if min(spacing, default=0) > 0 else ()
        yield Plane(
            position, directions, spacing, (*turn, frame), str(header.get("SOPInstanceUID") or ""), int(series_number)
        )


def arranged(planes: Sequence[Plane]) -> Arrangement:
    """Planes are ordered along their normal. Positions that all come equally often make a further, first axis."""
    numbers, first = np.array(sorted(range(len(planes)), key=lambda n: planes[n].turn)), planes[0]
    is_placed = len(planes) == 1 and first.position and first.directions and first.spacing
    origins = np.reshape(first.directions, (2, 3))[::-1] @ first.position if is_placed else (0, 0)
    sizes = zip("yx", first.spacing or (1, 1), origins, strict=True)
    flat = [label(name, size, origin, _UNIT if first.spacing else None) for name, size, origin in sizes]
    if len(planes) == 1:
        return Arrangement(numbers.reshape(()), flat)
    if not all(plane.position and plane.directions and plane.is_parallel_to(first) for plane in planes):
        return Arrangement(numbers, [None, *flat])
    positions, normal = np.array([plane.position for plane in planes]), _normal(first.directions)
    heights, slack = positions @ normal, min([_SLACK, *(size / 4 for size in first.spacing)])
    if first.instance != planes[-1].instance or (np.diff(heights) >= -slack).any():  # One file may run backwards.
        rising = np.argsort(heights)
        levels = np.cumsum(np.diff(heights[rising], prepend=heights[rising[0]]) > slack)[np.argsort(rising)]
        numbers, counts = numbers[np.argsort(levels[numbers], kind="stable")], np.bincount(levels)
        if len(counts) == 1:
            return Arrangement(numbers, [None, *flat])
        if (counts != counts[0]).any():
            warning = "some of its slices have the same position, so it has no positions along z and no affine"
            return Arrangement(numbers, [unplaced("z"), *flat], None, warning)
        numbers = numbers.reshape(len(counts), -1).T if counts[0] > 1 else numbers
    leading: list[Axis | None] = [None] * (numbers.ndim - 1)
    start, end = positions[numbers.reshape(-1, numbers.shape[-1])[0, [0, -1]]]
    step, units = (
        (end - start) / (numbers.shape[-1] - 1),
        np.array([normal, first.directions[3:], first.directions[:3]]),
    )
    drifts = (positions[numbers] - start).reshape(-1, 3) @ units.T
    # With a tilted gantry each slice lies further along y, so no one position along y is true of them all.
    for number, axis in enumerate(flat):
        if axis and first.spacing:
            stays = abs(drifts[:, 1 + number]).max() <= max(_SLACK, _SLACK_SHARE * axis.spacing)
            flat[number] = (
                label(axis.name, axis.spacing, start @ units[1 + number], _UNIT) if stays else unplaced(axis.name)
            )
    expected = start + np.arange(numbers.shape[-1])[:, None] * step
    if abs(positions[numbers] - expected).max() > max(_SLACK, _SLACK_SHARE * np.linalg.norm(step)):
        warning = "its slices are unevenly spaced, as when one is missing, so it has no positions along z and no affine"
        return Arrangement(numbers, [*leading, unplaced("z"), *flat], None, warning)
    axes = [*leading, label("z", step @ normal, start @ normal, _UNIT), *flat]
    if not first.spacing:
        return Arrangement(numbers, axes)
    columns = np.column_stack([step, *(np.multiply(units[1:], np.reshape(first.spacing, (2, 1)))), start])
    return Arrangement(numbers, axes, (_TO_RAS @ [*columns, [0, 0, 0, 1]] + 0.0).tolist())


def _normal(directions: _Vector) -> Array:
    return np.cross(directions[:3], directions[3:])


def _vector(data_set: Any, name: str, length: int) -> _Vector:
    with contextlib.suppress(TypeError, ValueError):
        numbers = np.array(data_set.get(name), float).ravel()
        if len(numbers) == length and np.isfinite(numbers).all():
            return tuple(numbers.tolist())
    return ()
