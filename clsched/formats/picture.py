"""PNG, JPEG, BMP and GIF pictures."""

import numpy as np
from PIL import Image, ImageMode

from clsched.formats.disk import File
from clsched.formats.raw import head
from clsched.formats.reader import Contents, Reader, check_chunk, label, slices, tensor_info
from clsched.tensor import Array
from clsched.view import Box

_FORMATS = "PNG", "JPEG", "BMP", "GIF"  # Some of Pillow's others start programs.
_PNG_DEPTH_AT = 24


def read_picture(contents: Contents, file: File) -> None:
    contents.add("", lambda: _Picture(file))


class _Picture(Reader):
    def __init__(self, file: File) -> None:
        with Image.open(file.stream(), formats=_FORMATS) as image:
            frames = getattr(image, "n_frames", 1) if image.format in ("PNG", "GIF") else 1
            # Each frame of an animation may have a palette of its own, so only the colours have a meaning.
            self._colours = (
                ("RGBA" if "transparency" in image.info else "RGB") if frames > 1 and image.palette else None
            )
            mode = ImageMode.getmode(self._colours or image.mode)
            colours = (len(mode.bands),) if len(mode.bands) > 1 else ()
            info = tensor_info((*[frames] * (frames > 1), image.height, image.width, *colours), np.dtype(mode.typestr))
            check_chunk(file.disk, info.nbytes, info.nbytes)
            super().__init__(file.disk, file.name, info, info.shape)
            self.labelled(map(label, "t" * (frames > 1) + "yx" + "c" * len(colours)))
            if image.format == "PNG" and colours and head(file, _PNG_DEPTH_AT + 1)[-1] == 16:
                self.warn("its colours have 16 bits, and only the upper 8 are read, as in Pillow")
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
        self._file, self._animated = file, frames > 1

    def fill(self, box: Box, out: Array) -> None:
        with Image.open(self._file.stream(), formats=_FORMATS) as image:
            if not self._animated:
                out[...] = np.asarray(image)[slices(box)]
                return
            for place, frame in enumerate(box[0]):
                image.seek(frame)
                out[place] = np.asarray(image.convert(self._colours) if self._colours else image)[slices(box[1:])]
