"""What a tensor's axes mean, and the notes that travel with it. No operator's result depends on either."""

import contextlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from clsched.errors import InvalidArgument, brief
from clsched.limits import KIB

MAX_ATTRS_BYTES = 64 * KIB
MAX_LABEL_LENGTH = 256

WARNINGS = "clsched_warnings"
"""The attr that lists what a tensor lacks of its file, or may lack. As an attr it reaches whoever gets the data."""
METADATA = "__metadata__"
"""The free text of a safetensors file, as its header and the attrs call it."""
KEY = "clsched_key"
"""The attr with the key that a lone tensor had in its checkpoint."""
GEOMETRY_ATTRS = "affine", "element_size_um"
"""They tell a voxel's size, as the axes do."""

_SHORT_DIGITS = 11
_MAX_ATTRS_DEPTH = 64  # Every JSON parser that may meet the attrs can follow this many levels.


@dataclass(frozen=True)
class Axis:
    """A label for one axis. Position i lies at origin + i * spacing, at the sample's centre."""

    name: str
    spacing: float = 1.0
    """It is negative along an axis that has been flipped."""
    origin: float = 0.0
    unit: str | None = None
    placed: bool = field(default=True, compare=False, kw_only=True)
    """It is false if the positions are uneven or unknown. The label is then only a name, which no operator changes."""

    def __post_init__(self) -> None:
        _check_text("name", self.name)
        if self.unit is not None:
            _check_text("unit", self.unit)
        vars(self).update(spacing=_finite("spacing", self.spacing), origin=_finite("origin", self.origin))
        if not self.spacing:
            raise InvalidArgument("an axis's spacing must not be zero", "BAD_AXES")
        if not self.placed and (self.spacing, self.origin, self.unit) != (1, 0, None):
            raise InvalidArgument("an axis that is not placed has no spacing, origin or unit", "BAD_AXES")

    def __repr__(self) -> str:
        place = f"spacing={self.spacing}, origin={self.origin}, unit={self.unit!r}" if self.placed else "placed=False"
        return f"Axis(name={self.name!r}, {place})"

    def sampled(self, start: float, step: float = 1) -> "Axis":
        """The axis whose position i is this one's start + i * step."""
        if (start, step) == (0, 1) or not self.placed:
            return self
        return Axis(self.name, self.spacing * step, self.origin + start * self.spacing, self.unit)

    def positions(self, size: int) -> NDArray[np.float64]:
        """Where the spacing and the origin are short decimals, so are these: the third after 0.1 and 0.2 is 0.3."""
        positions = self.origin + self.spacing * np.arange(size)
        reach = max(abs(self.origin), abs(self.spacing) * size)
        if not 1e-9 < reach < 1e12:
            return positions
        decimals = _SHORT_DIGITS - math.ceil(math.log10(reach))
        short = all(abs(round(n, decimals) - n) <= 4 * math.ulp(reach) for n in (self.origin, self.spacing))
        return positions.round(decimals) if short and round(self.spacing, decimals) else positions


Axes = tuple[Axis | None, ...]
"""One for each axis of a tensor. None is an axis with no label."""

Attrs = dict[str, Any]


class Labels(NamedTuple):
    """Checked labels, as they are stored and sent. Either part is empty if it was not given."""

    axes: Axes = ()
    attrs: str = ""
    """JSON, which takes a small part of the memory of its objects, and which nobody can change."""

    @staticmethod
    def of(axes: Axes, attrs: Attrs) -> "Labels":
        return Labels(axes if any(axes) else (), attrs_json(attrs) if attrs else "")

    @property
    def nbytes(self) -> int:
        """About its size in a message."""
        return len(self.attrs.encode()) + sum(len(f"{axis.name}{axis.unit}".encode()) for axis in self.axes if axis)

    def over(self, inherited: "Labels") -> "Labels":
        """New attrs take the place of the old, except for the warnings, which are about the data.

        Axes that give the voxels another size take the place of the old attrs that tell it.
        """
        attrs = self.attrs or inherited.attrs
        if attrs and not self.attrs and any(map(_is_respaced, inherited.axes, self.axes)):
            attrs = attrs_json({key: each for key, each in parsed_attrs(attrs).items() if key not in GEOMETRY_ATTRS})
        if self.attrs and WARNINGS in inherited.attrs and (warnings := warnings_in(parsed_attrs(inherited.attrs))):
            attrs = attrs_json({WARNINGS: warnings} | parsed_attrs(attrs))
        return Labels(self.axes or inherited.axes, attrs)


NO_LABELS = Labels()


def is_in_affine(axis: Axis | None) -> TypeGuard[Axis]:
    """Whether an affine says where the positions along it lie."""
    return bool(axis and axis.placed and axis.name in ("x", "y", "z"))


def describe_axes(axes: Axes) -> str:
    """Such as `c, z: 2 micrometer, -`, with the spacing of each axis that has one, and a dash for one with no label."""

    def described(axis: Axis) -> str:
        spaced = axis.spacing != 1 or axis.unit
        return f"{axis.name}: {axis.spacing:g} {axis.unit or ''}".rstrip() if spaced else axis.name

    return ", ".join(described(axis) if axis else "-" for axis in axes) if any(axes) else ""


def axis_through(name: str, positions: NDArray[Any], unit: str | None = None) -> Axis:
    """The axis with those positions. Unless they are numbers that are evenly spaced, it is not placed."""
    if positions.dtype.kind in "iuf" and positions.ndim == 1 and (size := len(positions)):
        with contextlib.suppress(InvalidArgument), np.errstate(all="ignore"):
            first, last = (float(str(positions[end])) for end in (0, -1))  # As text, a float32 of 0.1 stays 0.1.
            spacing = (last - first) / (size - 1) if size > 1 else 1
            # Floats may be off by their own rounding, and by what a motor or a file of text has added.
            rounding = np.spacing(abs(positions).max()) if positions.dtype.kind == "f" else None
            slack = 0 if rounding is None else np.clip(2 * float(rounding), 1e-3 * abs(spacing), 0.1 * abs(spacing))
            if np.allclose(positions.astype(float), first + spacing * np.arange(size), rtol=0, atol=slack):
                return Axis(name, spacing, first, unit)
    return Axis(name, placed=False)


def fitting_attrs(attrs: Mapping[Any, Any], others: Attrs) -> Attrs:
    """The others, with those of the attrs that are JSON and that there is room for."""
    fitting, room = dict(others), MAX_ATTRS_BYTES - len(attrs_json(others).encode())
    for key, value in attrs.items():
        with contextlib.suppress(InvalidArgument):
            if (size := len((text := attrs_json({key: value})).encode())) <= room:
                fitting, room = fitting | parsed_attrs(text), room - size
    return fitting


def axes_json(axes: Axes) -> list[dict[str, Any] | None]:
    """The arguments of each Axis. `placed` is there only if it is false."""
    return [{key: value for key, value in asdict(a).items() if value is not True} if a else None for a in axes]


def checked_axes(axes: Iterable[Axis | str | None] | None, rank: int | None) -> Axes:
    """A label for each axis, from labels, names and Nones. A string such as "zyx" has a letter for each axis."""
    if axes is None:
        return (None,) * (rank or 0)
    if not isinstance(axes, Iterable) or isinstance(axes, Mapping | set | frozenset):
        raise InvalidArgument(f"axes must be a sequence of Axis or of names, not {brief(axes)}", "BAD_AXES")
    labels = tuple(axis if axis is None or isinstance(axis, Axis) else Axis(axis) for axis in axes)
    names = [label and label.name for label in labels]
    if rank not in (None, len(labels)):
        raise InvalidArgument(f"the {len(labels)} axes {brief(names)} do not fit a tensor of rank {rank}", "BAD_AXES")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InvalidArgument(f"the axes {brief(names)} repeat the name {brief(repeated[0])}", "BAD_AXES")
    return labels


def attrs_json(attrs: Mapping[str, Any] | None) -> str:
    """The attrs as compact JSON, which is what the limit counts. NumPy's numbers and arrays become plain ones."""
    if attrs is not None and not isinstance(attrs, Mapping):
        raise InvalidArgument(f"attrs must be a JSON object, such as a dict, not {brief(attrs)}", "BAD_ATTRS")
    try:
        text = json.dumps(_plain(attrs or {}, 0), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"attrs must be JSON: {brief(str(error))}", "BAD_ATTRS") from None
    if size > MAX_ATTRS_BYTES:
        raise InvalidArgument(f"attrs of {size} bytes are over the limit of {MAX_ATTRS_BYTES}", "LIMIT_ATTRS")
    return text


def parsed_attrs(text: str) -> Attrs:
    """The object in a JSON text. No text stands for an empty one."""
    if len(text) > MAX_ATTRS_BYTES:
        raise InvalidArgument(f"attrs of {len(text)} bytes are over the limit of {MAX_ATTRS_BYTES}", "LIMIT_ATTRS")
    try:
        attrs = json.loads(text) if text else {}
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"attrs must be JSON: {brief(str(error))}", "BAD_ATTRS") from None
    if not isinstance(attrs, dict):
        raise InvalidArgument(f"attrs must be a JSON object, not {brief(attrs)}", "BAD_ATTRS")
    return attrs


def warnings_in(attrs: Attrs) -> list[str]:
    return [str(text) for text in texts] if isinstance(texts := attrs.get(WARNINGS), list) else []


def _is_respaced(old: Axis | None, new: Axis | None) -> bool:
    """A label that is only a name says nothing of the size. An affine counts in whatever unit the axes have."""
    if not is_in_affine(old) or not new or new == Axis(new.name):
        return False
    return not math.isclose(old.spacing, new.spacing, rel_tol=1e-4)


def _plain(value: Any, depth: int) -> Any:
    if depth > _MAX_ATTRS_DEPTH:
        raise ValueError(f"they are nested more than {_MAX_ATTRS_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:  # JSON would turn it into text, with no word.
            raise TypeError(f"the key {brief(odd[0])} is not text")
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    return [_plain(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _check_text(what: str, text: object) -> None:
    if not isinstance(text, str) or not 0 < len(text) <= MAX_LABEL_LENGTH or not text.isprintable():
        wanted = f"1 to {MAX_LABEL_LENGTH} printable characters"
        raise InvalidArgument(f"an axis's {what} must be {wanted}, not {brief(text)}", "BAD_AXES")


def _finite(what: str, value: object) -> float:
    with contextlib.suppress(OverflowError):
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float | Real) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    raise InvalidArgument(f"an axis's {what} must be a finite number, not {brief(value)}", "BAD_AXES")
