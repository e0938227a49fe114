"""The pages of TIFF files, and images made of them. Only the strips or tiles that a box touches are decoded."""

import contextlib
import itertools
import math
import struct
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from clsched.boxes import Box, slices
from clsched.formats.disk import File
from clsched.formats.raw import Raw
from clsched.formats.reader import Reader, Unsupported, chunks_of, tensor_info
from clsched.formats.tiff_pictures import PICTURE_CODECS, decode_picture
from clsched.labels import Attrs
from clsched.netcdf import decoded_fill
from clsched.tensor import Array, Shape
from clsched.view import View

MAX_PAGES = 1 << 20

_SEGMENTS_PER_PART = 16
_NO_DATA_TAG = 42113  # GDAL's. It gives the value of the tiles that were left out.
_PLAIN_COLOURS = "minisblack", "rgb"


class Page(NamedTuple):
    """Where one page's data lies. It takes far less memory than tifffile's own page."""

    file: File
    kind: Any
    """A page of tifffile that is laid out and compressed in the same way."""
    offsets: Sequence[int]
    sizes: Sequence[int]
    jpeg_tables: bytes | None
    raw: bool
    """Whether the elements simply follow each other from the first offset."""
    nodata: float | None = None
    """The value of the tiles that were left out."""


class Tiff:
    """An open TIFF file. tifffile would open the files that this one names by itself, so those features are off."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.offsets, self.whole = _find_pages(file)
        """Where the pages' tags lie, and whether the last page says that it is the last."""
        self.count = len(self.offsets)
        if not self.count:
            raise ValueError(f"{file.name} is truncated, or holds no image")
        self.library = file.disk.library("tifffile").TiffFile(
            file.stream(), name=file.path.name, is_ome=False, is_mmstack=False, is_ndtiff=False
        )

    def page(self, page: Any) -> Page:
        """Checks that all of the data of one of tifffile's pages or frames is there."""
        kind = self.file.disk.page_kinds.setdefault(page.keyframe.hash, page.keyframe)
        if kind.dtype is None:
            raise Unsupported(f"its samples of {kind.bitspersample} bits are of no known type")
        offsets, sizes = page.dataoffsets, page.databytecounts
        self.file.disk.parts += 1 + len(offsets) // _SEGMENTS_PER_PART
        absent, nodata = not (all(offsets) and all(sizes)), _nodata(page.keyframe)
        if min(len(offsets), len(sizes)) < math.prod(kind.chunked) or (absent and nodata is None):
            raise ValueError(f"{self.file.name} lacks some of the strips or tiles of a page")
        in_one_run = all(a + size == b for a, size, b in zip(offsets, sizes, offsets[1:], strict=False))
        if raw := bool(kind.is_final and in_one_run and not absent and sum(sizes) >= kind.nbytes):
            self.file.require(offsets[0] + kind.nbytes)
            return Page(self.file, kind, offsets[:1], (), None, raw)
        self.file.require(max(map(sum, zip(offsets, sizes, strict=False))))
        self.file.disk.check_chunk(max(math.prod(kind.chunks) * kind.dtype.itemsize, *sizes), 2 * kind.nbytes)
        if kind.compression != 1:
            self.file.disk.library("imagecodecs")
        return Page(self.file, kind, offsets, sizes, page.jpegtables, raw, nodata)


def _find_pages(file: File) -> tuple[list[int], bool]:
    """tifffile only logs that the chain of pages breaks off, and follows a long loop for ever."""
    stream, seen = file.stream(), set[int]()
    start = stream.read(4)
    if start[:2] not in (b"II", b"MM"):
        raise ValueError(f"{file.name} is truncated, or is not a TIFF file")
    order, big = "<" if start[:2] == b"II" else ">", b"+" in start[2:]
    pointer, tag_count = (struct.Struct(order + code) for code in ("QQ" if big else "IH"))
    try:
        stream.seek(pointer.size)
        (offset,) = pointer.unpack(stream.read(pointer.size))
        while offset:
            if offset in seen or len(seen) == MAX_PAGES:
                raise ValueError(f"the pages of {file.name} form a loop, or are more than {MAX_PAGES}")
            stream.seek(min(offset, file.version.size))
            (tags,) = tag_count.unpack(stream.read(tag_count.size))
            stream.seek(min(tags * (20 if big else 12), file.version.size), 1)
            (following,) = pointer.unpack(stream.read(pointer.size))
            seen.add(offset)
            offset = following
    except struct.error:
        return sorted(seen), False
    return sorted(seen), True


def is_mask(kind: Any) -> bool:
    return bool(kind.is_mask or kind.photometric == 4)


def is_extra(kind: Any) -> bool:
    """Whether a page is a thumbnail, a smaller level or a mask."""
    return bool(kind.is_reduced or is_mask(kind))


def colours(kind: Any) -> Attrs:
    """What the values of a page mean, unless they are plain grey or RGB and each of them counts."""
    return _photometric(kind) | ({} if (nodata := _nodata(kind)) is None else {"nodata": decoded_fill(nodata)})


def _nodata(kind: Any) -> float | None:
    """GDAL's mark, if the page's dtype holds it. tifffile gives 0 for every spelling that it does not expect."""
    with contextlib.suppress(KeyError, ValueError, ArithmeticError, TypeError), np.errstate(over="ignore"):
        number = Decimal(str(kind.tags[_NO_DATA_TAG].value).strip("\0 ").replace(",", "."))
        if kind.dtype.kind in "fc":
            return float(kind.dtype.type(float(number)).real)
        if abs(number) < 1 << 64 and int(kind.dtype.type(int(number))) == number:
            return int(number)
    return None


def _photometric(kind: Any) -> Attrs:
    name = getattr(kind.photometric, "name", str(kind.photometric)).lower()
    if name == "rgb" and kind.axes.startswith("S") and kind.samplesperpixel <= 4:
        return {"channels": ["red", "green", "blue", "alpha"][: kind.samplesperpixel]}  # They do not lie last.
    if name in _PLAIN_COLOURS or (name == "ycbcr" and kind.compression in (6, 7)):  # JPEG is decoded to RGB.
        return {}
    if name != "palette" or (table := kind.colormap) is None or table.ndim != 2 or table.shape[1] > 256:
        return {"photometric": name}
    return {"photometric": name, "palette": (table >> 8 if table.max() > 255 else table).T}


class Pages(Reader):
    """Alike pages in row-major order. The shape ends with that of a page, give or take axes of size 1."""

    def __init__(self, pages: Sequence[Page], shape: Shape) -> None:
        kind = pages[0].kind
        if any((page.kind.shaped, page.kind.dtype) != (kind.shaped, kind.dtype) for page in pages):
            raise ValueError("the pages of one image differ in shape or dtype")
        self._pages, self._long = pages, [a for a, size in enumerate(shape) if size != 1]
        self._inner = [a for a, size in enumerate(kind.shaped) if size != 1]
        self._outer = tuple(shape[a] for a in self._long[: len(self._long) - len(self._inner)])
        if not self.fits(len(pages), kind, shape):
            raise ValueError(f"{len(pages)} pages of shape {kind.shape} do not fill the shape {shape}")
        chunk = [1] * len(shape)
        # A raw page can be read in any pieces, but a row at a time keeps the pieces large.
        sizes = (1, 1, 1, *kind.shaped[3:]) if pages[0].raw else _segment_shape(kind)
        for axis, inner in zip(self._long[len(self._outer) :], self._inner, strict=True):
            chunk[axis] = min(sizes[inner], shape[axis])
        super().__init__(pages[0].file.disk, pages[0].file.name, tensor_info(shape, kind.dtype), tuple(chunk))

    @staticmethod
    def fits(count: int, kind: Any, shape: Shape) -> bool:
        long, inner = [n for n in shape if n != 1], [n for n in kind.shaped if n != 1]
        return long[len(long) - len(inner) :] == inner and math.prod(shape) == count * math.prod(inner)

    def fill(self, box: Box, out: Array) -> None:
        spans = [box[a] for a in self._long]
        outer, inner = spans[: len(self._outer)], [range(1)] * 5
        for axis, span in zip(self._inner, spans[len(outer) :], strict=True):
            inner[axis] = span
        out = out.reshape([len(span) for span in (*outer, *inner)])  # Only axes of size 1 differ, so it is a view.
        strides = View.contiguous(self._outer).strides
        for place in itertools.product(*(range(len(span)) for span in outer)):
            number = sum(span[n] * stride for span, n, stride in zip(outer, place, strides, strict=True))
            _fill_from(self._pages[number], tuple(inner), out[place])


def _segment_shape(kind: Any) -> Shape:
    """On tifffile's five axes: separate samples, depth, length, width, and samples that lie together."""
    if kind.is_tiled:
        return 1, kind.tiledepth, kind.tilelength, kind.tilewidth, kind.shaped[4]
    return 1, 1, kind.rowsperstrip, kind.imagewidth, kind.shaped[4]


def _fill_from(page: Page, box: Box, out: Array) -> None:
    kind = page.kind
    if page.raw:
        Raw(page.file, page.offsets[0], kind.shaped, kind.dtype.newbyteorder(kind.parent.byteorder)).fill(box, out)
        return
    segment = _segment_shape(kind)
    grid = [-(-size // part) for size, part in zip(kind.shaped, segment, strict=True)]
    with page.file.opened() as stream:
        for cell, part, place in chunks_of(box, segment):
            number = int(np.ravel_multi_index(cell, grid))
            if not page.offsets[number] or not page.sizes[number]:
                out[place] = page.nodata
                continue
            stream.seek(page.offsets[number])
            data = stream.read(page.sizes[number])
            if kind.compression in PICTURE_CODECS:
                inside = tuple(min(n, size - at * n) for at, n, size in zip(cell, segment, kind.shaped, strict=True))
                decoded = decode_picture(kind, data, number, page.jpeg_tables, inside[1:])
            else:
                decoded = kind.decode(data, number)[0]
            if (wanted := decoded[None][slices(part)]).shape != out[place].shape:
                raise ValueError("a strip or tile is smaller than it should be")
            out[place] = wanted
