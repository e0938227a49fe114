"""NIfTI. The tensor comes as it is to lie in the file, so NIfTI's first axis is its last."""

import contextlib
import gzip
from pathlib import Path

import numpy as np

from clsched.errors import InvalidArgument
from clsched.formats.disk import Disk
from clsched.formats.nifti import SPACE_UNITS, TIME_UNITS
from clsched.formats.reader import Reader
from clsched.formats.writers.output import Member, pieces_of
from clsched.images import Note
from clsched.labels import Axis
from clsched.tensor import Array, TensorInfo
from clsched.units import conversion, unit_name

_LONGEST_AXIS = (1 << 15) - 1  # Of version 1.


def check_nifti(info: TensorInfo) -> None:
    if info.dtype in (np.bool_, np.float16):
        raise InvalidArgument(f"NIfTI cannot hold {info.dtype}; convert it first, or write a .zarr")
    if not info.size or not 1 <= info.ndim <= 7:
        raise InvalidArgument(f"NIfTI holds 1 to 7 axes that are not empty, and the result is {info}; write a .zarr")


def header_of(member: Member, note: Note) -> bytes:
    nibabel = Disk().library("nibabel")
    (info, axes, attrs), first = member, [*member.axes[::-1], *[None] * 4]
    header = nibabel.Nifti1Header() if max(info.shape) <= _LONGEST_AXIS else nibabel.Nifti2Header()
    header.set_data_dtype(info.dtype)
    header.set_data_shape(info.shape[::-1])
    units = [unit_name(axis.unit) for axis in first[:3] if axis and axis.placed]
    unit = next((each for each in units if each in SPACE_UNITS.values()), "millimeter" if any(units) else None)
    known = all(conversion(each, unit) for each in units)
    if (affine := _given_affine(attrs.get("affine"))) is not None:
        affine[:3] *= conversion(units[0], unit) or 1 if units else 1
    elif known and len(units) == len(axes[-3:]):
        affine = _affine_of(first[:3], unit)
        note("it has no affine, so it gets one from its labels, in which x, y and z point right, forward and up")
    if affine is not None:
        header.set_sform(affine, "aligned")
        header["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    elif units:
        note("NIfTI has one position for each voxel, and only some of the axes have any, so it gets none")
    elif info.ndim >= 3:
        note("it has neither an affine nor positions, so viewers will take its voxels for cubes with no place")
    time = first[3] if first[3] and first[3].placed else Axis("t")
    header["pixdim"][4], header["toffset"] = time.spacing, time.origin
    codes = {name: code for code, name in (SPACE_UNITS | TIME_UNITS).items()}
    header["xyzt_units"] = (
        codes.get(unit if known and unit else "", 0) & 7 | codes.get(unit_name(time.unit) or "", 0) & 56
    )
    header["vox_offset"] = header.single_vox_offset
    return bytes(header.binaryblock).ljust(header.single_vox_offset, b"\0")


def write_compressed(path: Path, header: bytes, values: Reader) -> None:
    with gzip.open(path, "xb", compresslevel=1) as stream:
        stream.write(header)
        stream.writelines(piece.tobytes() for _, piece in pieces_of(values))


def _given_affine(affine: object) -> Array | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (array := np.array(affine, float)).shape == (4, 4) and np.isfinite(array).all():
            return array[:, [2, 1, 0, 3]]
    return None


def _affine_of(axes: list[Axis | None], unit: str | None) -> Array:
    """Axes that are named x, y and z go along those of the world, and others in their own order."""
    names, affine = [axis.name.lower() for axis in axes if axis], np.zeros((4, 4))
    rows = ["xyz".index(name) for name in names] if {*names} <= {*"xyz"} and len({*names}) == len(names) else []
    rows += [row for row in range(4) if row not in rows]
    affine[rows, range(4)] = 1
    for column, axis in enumerate(filter(None, axes)):
        scale = conversion(unit_name(axis.unit), unit) or 1
        affine[rows[column], [column, 3]] = axis.spacing * scale, axis.origin * scale
    return affine
