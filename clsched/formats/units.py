"""Units, which labels spell as OME-Zarr does and other formats abbreviate."""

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
    "nanosecond": "ns",
    "microsecond": "\u00b5s",
    "millisecond": "ms",
    "second": "s",
    "minute": "min",
    "hour": "h",
    "day": "d",
}
"""OME-TIFF's symbol for each name. The units of length come first."""

TIME_UNITS = frozenset(list(SYMBOLS)[list(SYMBOLS).index("nanosecond") :])

_NAMES = {symbol: name for name, symbol in SYMBOLS.items()} | {"sec": "second", "us": "microsecond"}
_NAMES |= dict.fromkeys(("um", "\u03bcm", "micron", "microns", "\\u00B5m"), "micrometer")


def unit_name(text: object) -> str | None:
    """A unit that is not known keeps its spelling."""
    return _NAMES.get(text, text) if isinstance(text, str) and text not in ("", "pixel", "pixels") else None
