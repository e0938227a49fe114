"""PNG, JPEG, BMP and GIF pictures."""

import numpy as np
from PIL import Image, ImageMode

from clsched.boxes import Box, slices
from clsched.formats.disk import File
from clsched.formats.raw import head
from clsched.formats.reader import MAX_HEADER_BYTES, Reader, Unsupported, label, tensor_info
from clsched.tensor import Array, Shape

_FORMATS = "PNG", "JPEG", "BMP", "GIF"  # Some of Pillow's others start programs.
_PNG_DEPTH_AT = 24
_PNG_COLOURS = {2: 3, 4: 2, 6: 4}  # By the kind of pixel, which follows the depth in the header.


class Picture(Reader):
    def __init__(self, file: File) -> None:
        with Image.open(file.stream(), formats=_FORMATS) as image:
            frames = getattr(image, "n_frames", 1) if image.format in ("PNG", "GIF") else 1
            # Each frame of an animation may have a palette of its own, so only the colours have a meaning.
            full_colour = "RGBA" if "transparency" in image.info else "RGB"
            self._colours = full_colour if frames > 1 and image.palette else None
            mode = ImageMode.getmode(self._colours or image.mode)
            colours = (len(mode.bands),) if len(mode.bands) > 1 else ()
            dtype = np.dtype(mode.typestr)
            depth, kind = head(file, _PNG_DEPTH_AT + 2)[-2:]
            self._deep = image.format == "PNG" and depth == 16 and kind in _PNG_COLOURS
            if self._deep:  # Pillow gives only the upper 8 bits of colours.
                if frames > 1:
                    raise Unsupported("it is an animation with colours of 16 bits", "BAD_FILE")
                file.disk.library("imagecodecs")
                colours, dtype = (_PNG_COLOURS[kind],), np.dtype(np.uint16)
            info = tensor_info((*[frames] * (frames > 1), image.height, image.width, *colours), dtype)
            file.disk.check_chunk(info.nbytes, info.nbytes)
            super().__init__(file.disk, file.name, info, info.shape)
            self.labelled(map(label, "t" * (frames > 1) + "yx" + "c" * len(colours)))
            if image.mode == "P" and image.palette and frames == 1:
                swatch = Image.new("P", (1, 1))  # Asking the picture itself would decode it.
                swatch.putpalette(image.palette.palette, image.palette.rawmode or "RGB")
                palette = np.reshape(swatch.getpalette() or [], (-1, 3))
                if (clear := image.info.get("transparency")) is not None:
                    alpha = list(clear) if isinstance(clear, bytes) else [255] * clear + [0]
                    palette = np.column_stack([palette, (alpha + [255] * len(palette))[: len(palette)]])
                self.labelled(attrs={"photometric": "palette", "palette": palette})
            elif "transparency" in image.info and not self._colours:
                self.labelled(attrs={"nodata": image.info["transparency"]})
            elif image.mode == "CMYK":
                self.labelled(attrs={"photometric": "separated"})
            elif colours == (2,):
                self.labelled(attrs={"channels": ["grey", "alpha"]})
        self._file, self._animated = file, frames > 1

    def fill(self, box: Box, out: Array) -> None:
        if self._deep:
            data = self._file.read(2 * self.info.nbytes + MAX_HEADER_BYTES)
            out[...] = self.disk.library("imagecodecs").png_decode(data)[slices(box)]
            return
        with Image.open(self._file.stream(), formats=_FORMATS) as image:
            if not self._animated:
                out[...] = np.asarray(image)[slices(box)]
                return
            for place, frame in enumerate(box[0]):
                image.seek(frame)
                out[place] = np.asarray(image.convert(self._colours) if self._colours else image)[slices(box[1:])]


def picture_shape(shape: Shape) -> Shape:
    """Without the axes of size 1 that a slice such as 90:91 leaves."""
    while len(shape) > 2 and 1 in shape and not (len(shape) == 3 and shape[2] in (3, 4) and shape[0] != 1):
        shape = shape[: shape.index(1)] + shape[shape.index(1) + 1 :]
    return shape


def is_picture(shape: Shape) -> bool:
    """Whether it is one plane that is not empty, in grey or with 3 or 4 colours."""
    return len(shape) >= 2 and 0 not in shape and picture_shape(shape)[2:] in ((), (3,), (4,))


def to_bytes(values: Array, low: float | None = None, high: float | None = None) -> Array:
    """Scales `low` to 0 and `high` to 255. By default they are the extreme finite values, and bytes stay the same."""
    with np.errstate(all="ignore"):
        values = np.abs(values) if values.dtype.kind == "c" else values
        ends = np.array([0, 255]) if values.dtype == np.uint8 else values[np.isfinite(values)]
        low = float(ends.min() if ends.size else 0) if low is None else low
        high = float(ends.max() if ends.size else 0) if high is None else high
        scaled = np.divide(values, 2, dtype=np.float64)  # Halves have a difference that cannot overflow.
        scaled -= low / 2
        scaled /= max(high / 2 - low / 2, 0)
        scaled *= 255
        np.rint(np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled), out=scaled)  # fmax makes a NaN black.
    return scaled.astype(np.uint8)
