"""Units, which labels spell as OME-Zarr does and other formats abbreviate, and the kinds of axes that have them."""

from collections.abc import Sequence
from typing import Literal

from clsched.labels import Axis

Kind = Literal["time", "channel", "space"]

KINDS: dict[Kind, str] = {"time": "t", "channel": "c", "space": "xyz"}
"""The kinds in the order that OME-Zarr prescribes, each with a name for every axis that it may have."""

_UNITS: dict[str, tuple[Kind, str, float]] = {
    "angstrom": ("space", "\u00c5", 1e-10),
    "picometer": ("space", "pm", 1e-12),
    "nanometer": ("space", "nm", 1e-9),
    "micrometer": ("space", "\u00b5m", 1e-6),
    "millimeter": ("space", "mm", 1e-3),
    "centimeter": ("space", "cm", 1e-2),
    "meter": ("space", "m", 1),
    "kilometer": ("space", "km", 1e3),
    "inch": ("space", "in", 0.0254),
    "picosecond": ("time", "ps", 1e-12),
    "nanosecond": ("time", "ns", 1e-9),
    "microsecond": ("time", "\u00b5s", 1e-6),
    "millisecond": ("time", "ms", 1e-3),
    "second": ("time", "s", 1),
    "minute": ("time", "min", 60),
    "hour": ("time", "h", 3600),
    "day": ("time", "d", 86400),
}
"""Each unit's kind, its symbol in OME-TIFF, and its size in meters or seconds."""

SYMBOLS = {name: symbol for name, (_, symbol, _) in _UNITS.items()}
_SIZES: dict[str | None, float] = {name: size for name, (_, _, size) in _UNITS.items()}
_KIND_OF_UNIT: dict[str | None, Kind] = {name: kind for name, (kind, _, _) in _UNITS.items()}
_LETTERS = {name: kind for kind, names in KINDS.items() for name in names}
_KIND_OF_NAME: dict[str, Kind] = {**_LETTERS, "time": "time", "channel": "channel", "ch": "channel"}

_NAMES = {symbol: name for name, symbol in SYMBOLS.items()} | {"sec": "second"}
_NAMES |= dict.fromkeys(("us", "\u03bcs"), "microsecond")
_NAMES |= dict.fromkeys(("um", "\u03bcm", "micron", "microns", "\\u00B5m"), "micrometer")


def unit_name(text: object) -> str | None:
    """A unit that is not known keeps its spelling."""
    return _NAMES.get(text, text) if isinstance(text, str) and text not in ("", "pixel", "pixels") else None


def conversion(unit: str | None, to: str | None) -> float | None:
    """The factor from one unit to another, if that is known."""
    if unit == to:
        return 1
    if unit not in _SIZES or to not in _SIZES or _KIND_OF_UNIT[unit] != _KIND_OF_UNIT[to]:
        return None
    return _SIZES[unit] / _SIZES[to]


def kind_of(axis: Axis | None) -> Kind | None:
    """What the axis's name says, or else its unit."""
    return (_KIND_OF_NAME.get(axis.name.lower()) or _KIND_OF_UNIT.get(unit_name(axis.unit))) if axis else None


def kinds_of(axes: Sequence[Axis | None]) -> list[Kind | None]:
    """An axis has none if its kind is used up, as a wavelength beside z, y and x.

    The usual letters go first, then other names that tell a kind, and then units. Among equals, later axes go first.
    """
    kinds: list[Kind | None] = [None] * len(axes)
    names = {number: axis.name for number, axis in enumerate(axes) if axis}
    for number in sorted(names, key=lambda a: (names[a] not in _LETTERS, names[a].lower() not in _KIND_OF_NAME, -a)):
        if (kind := kind_of(axes[number])) and kinds.count(kind) < len(KINDS[kind]):
            kinds[number] = kind
    return kinds


def ome_unit(axis: Axis, kind: Kind | None) -> str | None:
    """The unit as OME-Zarr spells it, if it has such a unit for that kind of axis."""
    return unit if kind and _KIND_OF_UNIT.get(unit := unit_name(axis.unit)) == kind else None
