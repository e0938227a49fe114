"""A plug-in for pydicom, which by itself cannot decode the kinds of JPEG that archives keep CT and MR in."""

from importlib.util import find_spec
from typing import Any

import numpy as np

_JPEG_LOSSLESS, _JPEG_LS = (
    ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70"),
    ("1.2.840.10008.1.2.4.80", "1.2.840.10008.1.2.4.81"),
)
_JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"

DECODER_DEPENDENCIES = dict.fromkeys((_JPEG_EXTENDED, *_JPEG_LOSSLESS, *_JPEG_LS), ("imagecodecs",))


def register(pydicom: Any) -> None:
    for syntax in DECODER_DEPENDENCIES:
        pydicom.pixels.get_decoder(syntax).add_plugin("clsched", (__name__, decode.__name__))


def is_available(syntax: str) -> bool:
    return find_spec("imagecodecs") is not None


def decode(data: bytes, runner: Any) -> bytes:
    """Decoding into an array of the header's size bounds the memory, whatever the stream says of itself."""
    import imagecodecs

    if (
        runner.samples_per_pixel > 1
        and runner.photometric_interpretation != "RGB"
        and runner.transfer_syntax not in _JPEG_LS
    ):
        raise ValueError("it would convert the colours, which pydicom does too")
    shape = runner.rows, runner.columns, *[runner.samples_per_pixel] * (runner.samples_per_pixel > 1)
    decoder = imagecodecs.jpegls_decode if runner.transfer_syntax in _JPEG_LS else imagecodecs.jpeg8_decode
    try:
        frame = decoder(data, out=np.empty(shape, np.uint16))
    except ValueError:  # The stream's own precision decides its dtype.
        frame = decoder(data, out=np.empty(shape, np.uint8))
    runner.set_option("planar_configuration", 0)
    unused = runner.bits_allocated - runner.bits_stored
    words = frame.astype(f"<u{runner.bits_allocated // 8}") << unused
    return bytes(words.view(f"<{'ui'[runner.pixel_representation]}{words.itemsize}") >> unused)
