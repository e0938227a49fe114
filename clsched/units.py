"""Units, which labels spell as OME-Zarr does and other formats abbreviate, and the kinds of axes that have them."""

from collections.abc import Sequence
from typing import Literal

from clsched.labels import Axis

Kind = Literal["time", "channel", "space"]

KINDS: dict[Kind, str] = {"time": "t", "channel": "c", "space": "xyz"}
"""The kinds in the order that OME-Zarr prescribes, each with a name for every axis that it may have."""

SYMBOLS = {
    "angstrom": "\u00c5",
    "picometer": "pm",
    "nanometer": "nm",
    "micrometer": "\u00b5m",
    "millimeter": "mm",
    "centimeter": "cm",
    "meter": "m",
    "kilometer": "km",
    "inch": "in",
    "picosecond": "ps",
    "nanosecond": "ns",
    "microsecond": "\u00b5s",
    "millisecond": "ms",
    "second": "s",
    "minute": "min",
    "hour": "h",
    "day": "d",
}
"""OME-TIFF's symbol for each name. The units of length come first."""

_METERS = 1e-10, 1e-12, 1e-9, 1e-6, 1e-3, 1e-2, 1, 1e3, 0.0254
_SECONDS = 1e-12, 1e-9, 1e-6, 1e-3, 1, 60, 3600, 86400
_SIZES: dict[str | None, float] = dict(zip(SYMBOLS, _METERS + _SECONDS, strict=True))
_TIME_UNITS = list(SYMBOLS)[list(SYMBOLS).index("picosecond") :]
_KIND_OF_UNIT: dict[str | None, Kind] = {unit: "time" if unit in _TIME_UNITS else "space" for unit in SYMBOLS}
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
