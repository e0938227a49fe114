"""PNG."""

import numpy as np
from PIL import Image

from clsched.errors import brief
from clsched.formats.picture import picture_shape, to_bytes
from clsched.images import Note
from clsched.labels import Attrs
from clsched.tensor import Array


def picture(values: Array, attrs: Attrs, note: Note) -> Image.Image:
    plane = values.reshape(picture_shape(values.shape))
    photometric, palette = attrs.get("photometric"), np.asarray(attrs.get("palette", []), object)
    indexed = plane.ndim == 2 and plane.dtype.kind in "biu" and palette.shape[1:] in ((3,), (4,))
    has_colours = all(isinstance(each, int | float) and 0 <= each <= 255 for each in palette.flat)
    if indexed and has_colours and 0 <= plane.min() <= plane.max() < len(palette):
        return Image.fromarray(palette.astype(np.uint8)[plane.astype(np.intp)])
    if photometric == "miniswhite":
        return Image.fromarray(255 - to_bytes(plane))
    if photometric == "separated" and plane.shape[2:] == (4,):
        return Image.frombytes("CMYK", (plane.shape[1], plane.shape[0]), to_bytes(plane).tobytes()).convert("RGB")
    note_colours(attrs, note)
    return Image.fromarray(to_bytes(plane))


def note_colours(attrs: Attrs, note: Note) -> None:
    if photometric := attrs.get("photometric"):
        note(f"the values are as stored, and the output cannot say that their colours are {brief(photometric)}")
