"""MRC and CCP4 maps, tomograms and stacks of images."""

from typing import Any

import numpy as np

from clsched.formats.decoded import refuse_decoding
from clsched.formats.disk import File
from clsched.formats.raw import Raw, decompressed, head
from clsched.formats.reader import Reader, Unsupported, label
from clsched.labels import Attrs, Axis

_IMOD_STAMP, _IMOD_STAMP_AT = 1146047817, 152
_SIGNED_BYTES, _STANDARD_ORIGIN, _HALF_BYTES = 1, 4, 16  # IMOD's flags.
_MRC_2014 = 20140


def read_mrc(file: File) -> Reader:
    """Only parts of mrcfile are used, since its reader takes in the extended header, which may claim any size."""
    utils, layout = file.disk.library("mrcfile.utils"), file.disk.library("mrcfile.dtypes").HEADER_DTYPE
    source = decompressed(file)
    if len(block := head(source, layout.itemsize)) < layout.itemsize:
        raise ValueError("the header is truncated")
    # Many writers leave the machine stamp out, but only one byte order gives small numbers for these fields.
    readings = [np.frombuffer(block, layout.newbyteorder(order)).reshape(()).view(np.recarray) for order in "<>"]
    header = min(readings, key=lambda h: sum(int(h[field]) % (1 << 32) for field in ("mode", "mapc", "nz")))
    if not 0 <= header.mode < 256 or header.nsymbt < 0:
        raise ValueError("the header is not an MRC header")
    try:
        dtype = utils.data_dtype_from_header(header)
    except ValueError:
        raise Unsupported(f"it has the unsupported mode {header.mode}") from None
    stamp, flags = np.frombuffer(block, header.dtype["mode"], 2, _IMOD_STAMP_AT)
    by_imod = stamp == _IMOD_STAMP  # mrcfile does not look at its flags.
    if by_imod and header.mode == 0 and (flags & _HALF_BYTES or not flags & _SIGNED_BYTES):
        dtype = np.dtype(np.uint8)
    inverted = by_imod and not flags & _STANDARD_ORIGIN and header.nversion < _MRC_2014
    shape, axes = utils.data_shape_from_header(header), _axes(header, -1 if inverted else 1)
    if file.path.suffix.lower() == ".mrcs" or header.ispg == utils.IMAGE_STACK_SPACEGROUP:
        axes[0] = axes[0] if header.ispg == 0 and header.mz == header.nz > 1 else None  # IMOD marks volumes so.
    reader = Raw(source, layout.itemsize + int(header.nsymbt), shape, dtype)
    reader.labelled([None, *axes][-len(shape) :], _skew(header, axes) if len(shape) > 2 else None)
    if by_imod and header.mode == 0 and flags & _HALF_BYTES:
        refuse_decoding(reader, "each of its bytes holds two values of 4 bits, which is unsupported")
    return reader


def _axes(header: Any, sign: int) -> list[Axis | None]:
    """A map is placed by its origin, or else by the numbers of its first samples."""
    order = [int(header[field]) for field in ("maps", "mapr", "mapc")]
    names = ["xyz"[number - 1] for number in order] if sorted(order) == [1, 2, 3] else list("zyx")
    axes = []
    for name, start in zip(names, (header.nzstart, header.nystart, header.nxstart), strict=True):
        samples = int(header[f"m{name}"])
        spacing = float(str(np.float32(header.cella[name] / samples))) if samples else 0
        origin = sign * float(str(header.origin[name])) + 0.0 if _has_origin(header) else int(start) * spacing
        axes.append(label(name, spacing, origin, "angstrom"))
    return axes


def _has_origin(header: Any) -> bool:
    return any(header.origin[name] for name in "xyz")


def _skew(header: Any, axes: list[Axis | None]) -> Attrs:
    """The affine of a cell whose angles are not right. As usual, a lies along x, and b in the plane of x and y."""
    angles = np.array([header.cellb[name] for name in ("alpha", "beta", "gamma")], float)
    placed = [axis for axis in axes if axis and axis.unit]
    if len(placed) < 3 or not ((angles > 0) & (angles < 180)).all() or np.allclose(angles, 90):
        return {}
    (alpha, beta, gamma), sine = np.cos(np.radians(angles)), np.sin(np.radians(angles[2]))
    lean = (alpha - beta * gamma) / sine
    if (height := 1 - beta**2 - lean**2) <= 0:
        return {}
    edges = {"x": (1, 0, 0), "y": (gamma, sine, 0), "z": (beta, lean, np.sqrt(height))}
    directions, origins = np.transpose([edges[axis.name] for axis in placed]), {a.name: a.origin for a in placed}
    affine = np.eye(4)
    affine[:3, :3] = directions * [axis.spacing for axis in placed]
    # The origin is a point in space, and the numbers of the first samples count along the edges.
    affine[:3, 3] = [origins[name] for name in "xyz"] if _has_origin(header) else directions @ [*origins.values()]
    return {"affine": affine.round(12)}
