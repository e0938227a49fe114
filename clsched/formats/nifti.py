"""NIfTI-1 and NIfTI-2, as one file or as a .hdr and .img pair, and the Analyze pairs that came before them."""

import contextlib
import logging
import re
from functools import partial
from typing import Any

import numpy as np

from clsched.errors import NotFound
from clsched.formats.decoded import Decoded
from clsched.formats.disk import File
from clsched.formats.raw import Raw, decompressed, head
from clsched.formats.reader import Permuted, Reader, label, unplaced
from clsched.netcdf import SCALE_ATTRS
from clsched.tensor import TensorInfo

SPACE_UNITS = {1: "meter", 2: "millimeter", 3: "micrometer"}
TIME_UNITS = {8: "second", 16: "millisecond", 24: "microsecond", 32: "hertz", 40: "ppm", 48: "radian per second"}
_CIFTI_INTENTS = range(3000, 3100)
_PAIRED = re.compile(r"(?i)\.(hdr|img)(\.gz|\.bz2)?$")

_repairs = logging.Logger("nifti repairs", logging.CRITICAL)  # nibabel reports each harmless flaw that it mends.


def read_nifti(file: File) -> Reader:
    nibabel = file.disk.library("nibabel")
    paired = _PAIRED.search(file.path.name)
    header = _header(nibabel, _partner(file, "hdr") if paired else file)
    data = decompressed(_partner(file, "img") if paired else file)
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    cifti = isinstance(header, nibabel.Nifti2Header) and int(header["intent_code"]) in _CIFTI_INTENTS
    shape = shape[4:] if cifti else shape
    colours = (len(dtype.names),) if dtype.names else ()
    # In one file the data never starts inside the header, though some writers leave the offset at 0.
    offset = header.get_data_offset() or (0 if paired else header.single_vox_offset)
    stored = Raw(data, offset, shape[::-1] + colours, np.dtype(np.uint8) if colours else dtype)
    reader = Permuted(stored, [*range(len(shape))[::-1], *[len(shape)] * len(colours)])
    slope, intercept = header.get_slope_inter()
    if not colours and (slope not in (None, 1) or intercept):
        reader.labelled(attrs={"scale_factor": slope, "add_offset": intercept or 0.0})
        reader.decoder = partial(_scaled, nibabel=nibabel, slope=slope, intercept=intercept or 0)
    if cifti:
        return reader
    units = int(header["xyzt_units"]) if "xyzt_units" in header else 0
    zooms = [float(str(zoom)) for zoom in header.get_zooms()]  # As text, a float32 of 0.1 stays 0.1.
    axes = [label(name, zoom, 0, SPACE_UNITS.get(units & 7)) for name, zoom in zip("xyz", zooms, strict=False)]
    if len(shape) > 3:
        axes.append(label("t", zooms[3], header.get("toffset", 0), TIME_UNITS.get(units & 56)))
    axes += [None] * (len(shape) - 4) + [label("c")] * len(colours)
    if paired and isinstance(header, nibabel.Spm2AnalyzeHeader) and _is_placed_by_spm(file):
        reader.warn("SPM's .mat file beside it is not read, so it has no affine and no voxel size")
        return reader.labelled([axis and unplaced(axis.name) for axis in axes[:3]] + axes[3:])
    return reader.labelled(axes, {"affine": header.get_best_affine()})


def _header(nibabel: Any, file: File) -> Any:
    """The extensions are not read: they say nothing about the data, and may claim any size."""
    block = head(decompressed(file), nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header, nibabel.Spm2AnalyzeHeader):
        if kind.may_contain_header(block):
            header = kind(block[: kind.sizeof_hdr], check=False)
            header.check_fix(logger=_repairs)
            return header
    raise ValueError("the header is truncated, or is not a NIfTI header")


def _partner(file: File, extension: str) -> File:
    """One file of a pair, given either. Each may be compressed, and have its extension in any case."""
    stem = _PAIRED.sub(".", file.path.name)
    pattern = re.compile(rf"{re.escape(stem)}(?i:{extension}(\.gz|\.bz2)?)")
    if pattern.fullmatch(file.path.name):
        return file
    if name := next(filter(pattern.fullmatch, file.disk.names(file.path.parent, watch=False)), None):
        return file.disk.file(file.path.with_name(name))
    missing = file.disk.name(file.path.with_name(stem + extension))
    raise NotFound(f"its other half, {missing}, is missing", "NO_SUCH_FILE")


def _scaled(stored: Reader, nibabel: Any, slope: float, intercept: float) -> Reader:
    """The stored values times a slope plus an intercept, as nibabel computes them."""
    scale = partial(nibabel.volumeutils.apply_read_scaling, slope=np.float64(slope), inter=np.float64(intercept))
    info = TensorInfo(stored.info.shape, scale(np.zeros(1, stored.info.dtype)).dtype)
    return Decoded(stored, info, scale, SCALE_ATTRS)


def _is_placed_by_spm(file: File) -> bool:
    """SPM keeps the orientation of an Analyze pair in a MATLAB file beside it, which overrules the header."""
    with file.disk.for_labels(), contextlib.suppress(NotFound):
        return bool(file.disk.file(file.path.with_name(_PAIRED.sub(".mat", file.path.name))).version.size)
    return False
