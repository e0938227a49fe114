"""TIFF files: which of their pages form an image, and what its axes are."""

import contextlib
import logging
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clsched.formats import ome_tiff
from clsched.formats.decoded import Decoded
from clsched.formats.disk import File
from clsched.formats.imagej import calibrated
from clsched.formats.raw import Raw
from clsched.formats.reader import UNLIKE_PALETTES, FileTensors, Reader, label, unplaced
from clsched.formats.tiff_pages import MAX_PAGES, Pages, Tiff, colours, is_extra, is_mask
from clsched.labels import Axis
from clsched.tensor import TensorInfo
from clsched.units import unit_name

_GUESSED = "generic", "uniform"  # tifffile's guesses, which reorder or garble pages that are compressed differently.
_UNNAMED = "IQ"
_RGB = 2
_PIXEL_IS_POINT = 2
_RESOLUTION_UNITS = {2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
_PRINT_RESOLUTIONS = 1, 72, 96  # Dots per inch that programs write when they know of none.

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Damage is judged by the pixels, and not by what it logs.


def read_tiff(contents: FileTensors, file: File) -> set[Path]:
    """One image has the empty key, and several are numbered. Gives the files that the images lie in."""
    tiff = Tiff(file)
    if paths := ome_tiff.read_described(contents, tiff):
        return paths
    if tiff.count == 1 and tiff.whole and _is_empty(page := tiff.library.pages.first):
        shape = tiff.library.series[0].shape  # Only the description knows the sizes that are not 0.
        contents.add("", Raw, file, 0, page.shape if math.prod(shape) else shape, page.dtype)
        return {file.path}
    if parts := _described_series(tiff):
        series = _without_extras(parts)
        joinable = all(_is_plain(one) for one in series) and len({_likeness(one.keyframe) for one in series}) == 1
        images = [partial(_series, tiff, one) for one in series]
        images = [partial(_stack, tiff, *series)] if len(series) > 1 and joinable else images
    else:
        groups: dict[Any, list[Any]] = {}
        for page in _without_extras(parts := _all_pages(tiff)):
            groups.setdefault((page.treeindex[1:], _likeness(page)), []).append(page)
        images = [partial(_stack, tiff, pages) for pages in groups.values()]
    for number, image in enumerate(images):
        contents.add(str(number) if len(images) > 1 else "", _image, tiff, image)
    if 0 < sum(is_mask(part.keyframe) for part in parts) < len(parts):
        contents.warn("its mask is left out, so the values that the mask hides are read as data")
    return {file.path}


def _image(tiff: Tiff, make: Callable[[], Reader]) -> Reader:
    reader, in_colour = make(), tiff.library.pages.first.photometric == _RGB
    return reader if reader.decoder or in_colour else calibrated(reader, tiff.library.imagej_metadata or {})


def _is_empty(page: Any) -> bool:
    """A page that has data but no size is damaged."""
    return not page.size and page.dtype is not None and not any(page.databytecounts)


def _described_series(tiff: Tiff) -> list[Any]:
    """The images that the file's own description tells of. There are none if it does not fit the pages."""
    try:
        series = [one for one in tiff.library.series if one.kind not in _GUESSED and one.name != "Thumbnail"]
        series = series if all(_fits(tiff, one) for one in series) else []
    except Exception:  # The pages may still be sound, and are checked one by one.
        series = []
    # The pages of a raw image need not all be listed, since the first one tells where all the data lies.
    lone = len(series) == 1 and _is_raw(tiff, series[0]) and series[0].size > tiff.count * series[0].keyframe.size
    if not tiff.whole and not lone:
        raise ValueError(f"it is truncated or damaged: its pages break off after number {tiff.count}")
    if tiff.count == 1 and not lone and _is_cut_stack(tiff, tiff.library.pages.first):
        raise ValueError("it is truncated: it has fewer planes than its description promises")
    return series


def _fits(tiff: Tiff, series: Any) -> bool:
    if series.kind == "imagej" and series.size < tiff.count * series.keyframe.size:
        return False  # ImageJ describes all of a file, so pages have been added since.
    if _is_raw(tiff, series):
        return True
    return len(series) <= tiff.count and Pages.fits(len(series), series.keyframe, series.shape)


def _is_cut_stack(tiff: Tiff, page: Any) -> bool:
    """Whether more planes were to follow the only page's data.

    A program that saves one plane of a stack may copy the stack's description, but leaves no stray data behind it.
    """
    if page.is_imagej:
        promised = tiff.library.imagej_metadata.get("images", 1) * page.size
    else:
        promised = math.prod(map(int, re.findall(r"\d+", re.split(r"[])]", page.shaped_description or "")[0])))
    if promised <= page.size or not page.is_final or page.offset > page.dataoffsets[0]:
        return False
    end = page.dataoffsets[0] + page.nbytes
    return bool(tiff.file.version.size > end + 16 and all(tag.valueoffset < end for tag in page.tags))


def _all_pages(tiff: Tiff) -> list[Any]:
    """The pages, and then their SubIFDs. A SubIFD that is smaller than its page is a level of a pyramid."""
    tiff.library.pages.useframes = False
    pages = [tiff.library.pages[number].aspage() for number in range(tiff.count)]
    if sum(1 + len(page.subifds or ()) for page in pages) > MAX_PAGES:
        raise ValueError(f"its pages and their SubIFDs are more than {MAX_PAGES}")
    found = {page.offset: page for page in pages}
    for page in pages:
        with contextlib.suppress(Exception):  # A program that copies a page's tags leaves this one pointing nowhere.
            for child in page.pages or ():
                if child.imagewidth >= page.imagewidth and child.imagelength >= page.imagelength:
                    found.setdefault(child.offset, child)
    return list(found.values())


def _without_extras(parts: list[Any]) -> list[Any]:
    """Pages or series, without the thumbnails and masks, unless there is nothing else."""
    return [part for part in parts if not is_extra(part.keyframe)] or parts


def _likeness(page: Any) -> Any:
    return page.shaped, page.dtype, colours(page).get("photometric")


def _is_plain(series: Any) -> bool:
    """Whether it is just some pages, as a program leaves that appends to a file batch by batch."""
    leading = series.axes[: max(0, len(series.axes) - len(series.keyframe.axes))]
    apart = series.name or series.is_truncated or series.keyframe.is_subifd
    return series.kind == "shaped" and leading in ("", *_UNNAMED) and not apart


def _is_raw(tiff: Tiff, series: Any) -> bool:
    """Whether all of its data lies in one run of the file."""
    if series.dataoffset is None or series.keyframe.dtype != series.dtype:
        return False
    end = series.dataoffset + series.nbytes
    pages_inside = bisect_left(tiff.offsets, end) - bisect_left(tiff.offsets, series.dataoffset)
    return bool(end <= tiff.file.version.size and not pages_inside)


def _series(tiff: Tiff, series: Any) -> Reader:
    reader: Reader
    if _is_raw(tiff, series):
        reader = Raw(tiff.file, series.dataoffset, series.shape, series.dtype.newbyteorder(tiff.library.byteorder))
    elif any(page is None for page in series):
        raise ValueError("some of its pages are missing")
    else:
        reader = Pages([tiff.page(page) for page in series], series.shape)
    if transform := series.transform:  # A gel scanner stores the roots of its values.
        info = TensorInfo(reader.info.shape, transform(np.zeros(1, reader.info.dtype)).dtype)
        reader.decoder = partial(Decoded, info=info, convert=transform)
    named = {"name": series.name} if series.name else {}
    return reader.labelled(_axes(tiff, series.keyframe, series.axes), colours(series.keyframe) | named)


def _stack(tiff: Tiff, *runs: Iterable[Any]) -> Reader:
    pages = [page for run in runs for page in run]
    kind, several = pages[0].keyframe, len(pages) > 1
    reader = Pages([tiff.page(page) for page in pages], (len(pages),) * several + kind.shape)
    attrs = colours(kind)
    if "palette" in attrs and not all(np.array_equal(page.keyframe.colormap, kind.colormap) for page in pages):
        del attrs["palette"]
        reader.warn(UNLIKE_PALETTES)
    return reader.labelled(_axes(tiff, kind, "I" * several + kind.axes), attrs)


def _axes(tiff: Tiff, page: Any, letters: str) -> list[Axis | None]:
    imagej = tiff.library.imagej_metadata or {}
    unit = unit_name(imagej.get("unit"))
    known = {
        "Z": label("z", imagej.get("spacing"), 0, unit_name(imagej.get("zunit")) or unit),
        "T": label("t", imagej.get("finterval", 0), 0, unit_name(imagej.get("tunit", "s"))),
        "C": label("c"),
    }
    for letter, resolution in zip("XY", page.resolution, strict=True):
        own = unit_name(imagej.get(f"{letter.lower()}unit")) or unit or _RESOLUTION_UNITS.get(page.resolutionunit)
        told = resolution and math.isfinite(resolution) and not (own == "inch" and resolution in _PRINT_RESOLUTIONS)
        known[letter] = label(letter.lower(), 1 / resolution, 0, own) if told else label(letter.lower())
    for letter in "ZYX":
        with contextlib.suppress(ValueError):  # ImageJ's origin is the index that lies at position 0.
            if axis := known[letter]:
                known[letter] = axis.sampled(-float(imagej.get(f"{letter.lower()}origin", 0)))
    known |= _on_the_map(page)
    return [known.get(letter) or ome_tiff.other_axis(letter, letters) for letter in letters]


def _on_the_map(page: Any) -> dict[str, Axis | None]:
    """A GeoTIFF's x and y. They are not placed if the picture is turned on the map, or tied to it at several points."""
    matrix, scale, tie = (page.tags.valueof(f"Model{name}Tag") for name in ("Transformation", "PixelScale", "Tiepoint"))
    if matrix is None and tie is None:
        return {}
    with contextlib.suppress(TypeError, ValueError):
        if matrix is None:
            (column, row, _, east, north, _), (dx, dy) = tie, scale[:2]
            matrix = dx, 0, 0, east - column * dx, 0, -dy, 0, north + row * dy
        dx, x_lean, _, left, y_lean, dy, _, top = matrix[:8]
        centre = 0 if (page.geotiff_tags or {}).get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT else 0.5
        if not x_lean and not y_lean:
            return {"X": label("x", dx, left + centre * dx), "Y": label("y", dy, top + centre * dy)}
    return {"X": unplaced("x"), "Y": unplaced("y")}
