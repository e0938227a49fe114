"""MRC and CCP4 maps, tomograms and stacks of images."""

import numpy as np

from clsched.formats.disk import File
from clsched.formats.raw import Raw, decompressed, head
from clsched.formats.reader import Contents, Reader, Unsupported, label, library

_IMOD_STAMP, _IMOD_STAMP_AT = 1146047817, 152


def read_mrc(contents: Contents, file: File) -> None:
    """Only parts of mrcfile are used, since its reader takes in the extended header, which may claim any size."""
    utils, layout = library("mrcfile.utils", file.disk), library("mrcfile.dtypes", file.disk).HEADER_DTYPE
    source = decompressed(file)
    if len(block := head(source, layout.itemsize)) < layout.itemsize:
        raise ValueError("the header is truncated")
    # Many writers leave the machine stamp out, but only one byte order gives small numbers for these fields.
    readings = [np.frombuffer(block, layout.newbyteorder(order)).reshape(()).view(np.recarray) for order in "<>"]
    header = min(readings, key=lambda h: sum(int(h[field]) % (1 << 32) for field in ("mode", "mapc", "nz")))
    if not 0 <= header.mode < 256 or header.nsymbt < 0:
        raise ValueError("the header is not an MRC header")

    def volume() -> Reader:
        try:
            dtype = utils.data_dtype_from_header(header)
        except ValueError:
            raise Unsupported(f"it has the unsupported mode {header.mode}") from None
        stamp, flags = np.frombuffer(block, header.dtype["mode"], 2, _IMOD_STAMP_AT)
        if header.mode == 0 and stamp == _IMOD_STAMP and not flags & 1:
            dtype = np.dtype(np.uint8)  # IMOD says so when its bytes have no sign, and mrcfile does not look.
        shape = utils.data_shape_from_header(header)
        order = [int(header[field]) for field in ("maps", "mapr", "mapc")]
        names = ["xyz"[number - 1] for number in order] if sorted(order) == [1, 2, 3] else list("zyx")
        axes = []
        for name, start in zip(names, (header.nzstart, header.nystart, header.nxstart), strict=True):
            samples = int(header[f"m{name}"])
            spacing = float(str(np.float32(header.cella[name] / samples))) if samples else 0
            axes.append(label(name, spacing, float(header.origin[name]) or int(start) * spacing, "angstrom"))
        if file.path.suffix.lower() == ".mrcs" or header.ispg == utils.IMAGE_STACK_SPACEGROUP:
            axes[0] = axes[0] if header.ispg == 0 and header.mz == header.nz > 1 else None  # IMOD marks volumes so.
        return Raw(source, layout.itemsize + int(header.nsymbt), shape, dtype).labelled([None, *axes][-len(shape) :])

    contents.add("", volume)
