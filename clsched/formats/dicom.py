"""DICOM images: one file, of one frame or many, or a folder of series under any names.

Only the pixels, their geometry and the modality are ever looked at, so nothing about a patient can reach attrs or logs.
"""

import contextlib
import itertools
import logging
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from clsched.boxes import Box, slices
from clsched.errors import Error, InvalidArgument, NotFound, PermissionDenied, brief
from clsched.formats import dicom_codecs
from clsched.formats.dicom_geometry import Plane, arranged, planes_of, shared
from clsched.formats.disk import Disk, File
from clsched.formats.reader import MAX_MEMBERS, FileTensors, Reader, Unsupported, label, reading, tensor_info
from clsched.limits import MIB
from clsched.tensor import FLOAT32, FLOAT64, Array, DType, Shape

EXTENSIONS = ".dcm", ".dicom", ".ima"

_PREAMBLE_BYTES, _MAGIC = 128, b"DICM"
_PIXELS = "PixelData", "FloatPixelData", "DoubleFloatPixelData"
_UNREAD_BYTES = 1024  # A longer element is skipped until it is asked for.
_MOST_INFLATED_BYTES = 256 * MIB
_MOST_FRAMES = 1 << 20
_DEPTH = 4  # A disc has a folder for the patient, the study and the series.


class _Frame(NamedTuple):
    file: File
    number: int
    plane: Plane
    slope: float
    intercept: float
    table: Any
    """A data set with only a lookup table, which takes the place of those two."""


class _Kind(NamedTuple):
    """What all frames of a tensor have in common."""

    series: str
    shape: Shape
    dtype: DType
    bits: int
    photometric: str
    modality: str


class _Damaged(ValueError):
    """Its message quotes nothing of the file."""


@contextlib.contextmanager
def _discreetly() -> Iterator[None]:
    """pydicom's errors quote what it could not parse, and in a damaged file that may be anything."""
    try:
        yield
    except (_Damaged, Error, OSError, MemoryError):
        raise
    except Exception as error:
        raise _Damaged(f"it is truncated or damaged, or its encoding is unknown ({type(error).__name__})") from None


def is_dicom(disk: Disk, path: Path) -> bool:
    with disk.unwatched(path) as (_, stream):
        return stream.read(_PREAMBLE_BYTES + len(_MAGIC))[_PREAMBLE_BYTES:] == _MAGIC


def files_in(disk: Disk, folder: Path, others: tuple[str, ...], descends: bool, depth: int = 0) -> Iterator[Path]:
    """Those that are DICOM files. A name with one of the other extensions is not even opened."""
    for path in (folder / name for name in disk.names(folder, watch=False) if not name.lower().endswith(others)):
        if path.name.lower().endswith(EXTENSIONS) and not disk.is_folder(path):
            yield path
            continue
        with contextlib.suppress(InvalidArgument, NotFound, PermissionDenied):  # It may be anything at all.
            if not disk.is_folder(path):
                yield from [path] * is_dicom(disk, path)
            elif descends and depth < _DEPTH and not path.is_symlink():
                yield from files_in(disk, path, others, descends, depth + 1)


def read_file(contents: FileTensors, file: File) -> None:
    kind, frames, attrs = _parsed(file)
    contents.add("", _Series, contents.name, kind, frames, attrs)


def read_folder(contents: FileTensors, folder: Path, paths: Sequence[Path]) -> None:
    """A damaged file fails the whole folder, since nobody can tell which series it would be missing from."""
    disk, groups, seen = contents.disk, defaultdict[_Kind, list[list[_Frame]]](list), dict[object, Path]()
    numbers, attrs = dict[_Kind, int](), dict[_Kind, dict[str, Any]]()
    if len(paths) > MAX_MEMBERS:
        raise ValueError(f"it has more than {MAX_MEMBERS} DICOM files, which is the limit")
    for parent in {folder, *(path.parent for path in paths)}:
        disk.names(parent)
    for path in paths:
        try:
            with reading(disk.name(path), disk):
                kind, frames, own = _parsed(disk.file(path))
            if frames[0].plane.instance and seen.setdefault(frames[0].plane, path) != path:
                raise Unsupported(f"it is a copy of {disk.name(seen[frames[0].plane])}", "BAD_FILE")
        except Unsupported as error:
            with contents.member(path.relative_to(folder).as_posix()):
                raise error from None
            continue
        alike = (stack for stack in groups[kind] if stack[0].plane.is_parallel_to(frames[0].plane))
        if (stack := next(alike, None)) is None:
            groups[kind].append(stack := [])
        stack += frames
        numbers[kind], attrs[kind] = frames[0].plane.series_number, own
    stacks = [(numbers[kind], -len(stack), kind, stack) for kind in groups for stack in groups[kind]]
    for number, members in itertools.groupby(sorted(stacks, key=lambda each: each[:2]), lambda each: each[0]):
        for count, (*_, kind, stack) in enumerate(members):
            key = "" if len(stacks) == 1 else f"{number}.{count}" if count else str(number)
            contents.add(key, _Series, contents.name, kind, stack, attrs[kind])


@cache
def _prepare(pydicom: Any) -> None:
    """pydicom warns of every value that bends the standard, and quotes it."""
    warnings.filterwarnings("ignore", module=r"pydicom\b")
    logging.getLogger("pydicom").propagate = False
    dicom_codecs.register(pydicom)


def _data_set(pydicom: Any, stream: Any, *, whole: bool) -> Any:
    """pydicom would inflate a deflated file to any size."""
    if stream.read(_PREAMBLE_BYTES + len(_MAGIC))[_PREAMBLE_BYTES:] == _MAGIC:
        meta = pydicom.filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
        if meta.get("TransferSyntaxUID") == pydicom.uid.DeflatedExplicitVRLittleEndian:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(
                stream.read(_MOST_INFLATED_BYTES), _MOST_INFLATED_BYTES
            )
            if len(data) == _MOST_INFLATED_BYTES:
                raise _Damaged(f"it inflates to {_MOST_INFLATED_BYTES} bytes or more, which is the limit")
    stream.seek(0)
    data_set = pydicom.dcmread(stream, defer_size=None if whole else _UNREAD_BYTES, force=True)
    if "TransferSyntaxUID" not in data_set.file_meta:  # Old files begin with the data set itself.
        syntaxes = {(True, True): "ImplicitVRLittleEndian", (False, False): "ExplicitVRBigEndian"}
        name = syntaxes.get(data_set.original_encoding, "ExplicitVRLittleEndian")
        data_set.file_meta.TransferSyntaxUID = getattr(pydicom.uid, name)
    return data_set


@_discreetly()
def _parsed(file: File) -> tuple[_Kind, list[_Frame], dict[str, Any]]:
    pydicom = file.disk.library("pydicom")
    _prepare(pydicom)
    # Given a stream with a name, pydicom would open that path itself for the elements that it has skipped.
    stream = file.stream()
    header = _data_set(pydicom, SimpleNamespace(read=stream.read, seek=stream.seek, tell=stream.tell), whole=False)
    if not (pixels := next((name for name in _PIXELS if name in header), None)):
        uid = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
        if "Rows" in header or not uid or not header.keys() or "Image Storage" in uid.name:
            raise _Damaged("it has no pixels; it may be truncated, or no DICOM file")
        raise Unsupported("it is a DICOM file that holds no image, such as a report or a directory", "BAD_FILE")
    if missing := [name for name in ("Rows", "Columns", "BitsAllocated") if not header.get(name)]:
        raise _Damaged(f"its header lacks {' and '.join(missing)}")
    syntax, colours = header.file_meta.TransferSyntaxUID, header.get("SamplesPerPixel") or 1
    if not (decoder := pydicom.pixels.get_decoder(syntax)).is_available:
        needs = f"{file.disk.side} needs one of {brief(decoder.missing_dependencies)}"
        raise InvalidArgument(f"it is compressed as {syntax.name}, for which {needs}", "MISSING_LIBRARY")
    letter = "f" if pixels != _PIXELS[0] else "i" if header.get("PixelRepresentation") else "u"
    dtype = np.dtype(f"{letter}{max(header.BitsAllocated // 8, 1)}")
    shape = header.Rows, header.Columns, *[colours] * (colours > 1)
    if not 0 < (count := int(header.get("NumberOfFrames") or 1)) <= _MOST_FRAMES:
        raise _Damaged(f"it says that it has {count} frames")
    element = header.get_item(pixels, keep_deferred=True)
    if not syntax.is_encapsulated and not syntax.is_deflated:
        file.require(element.value_tell + element.length)
    texts = (str(header.get(name) or "") for name in ("SeriesInstanceUID", "PhotometricInterpretation", "Modality"))
    series, photometric, modality = texts
    kind, frames = (
        _Kind(series, shape, dtype, header.get("BitsStored") or 8 * dtype.itemsize, photometric, modality),
        [],
    )
    for number, plane in enumerate(planes_of(header, count)):
        scales, table = shared(header, number, "PixelValueTransformationSequence"), None
        if scales.get("ModalityLUTSequence"):
            (table := pydicom.Dataset()).ModalityLUTSequence = scales.ModalityLUTSequence
            table.set_original_encoding(*header.original_encoding)
        slope, intercept = float(scales.get("RescaleSlope") or 1), float(scales.get("RescaleIntercept") or 0)
        frames.append(_Frame(file, number, plane, slope, intercept, table))
    dose = header.get("DoseGridScaling")
    return kind, frames, {"scale_factor": float(dose)} if dose else {}


class _Series(Reader):
    def __init__(
        self, name: str, kind: _Kind, frames: list[_Frame], attrs: dict[str, Any], *, real: bool = False
    ) -> None:
        numbers, axes, affine, warning = arranged([frame.plane for frame in frames])
        info = tensor_info((*numbers.shape, *kind.shape), _real_dtype(kind, frames) if real else kind.dtype)
        super().__init__(frames[0].file.disk, name, info, (1,) * numbers.ndim + kind.shape)
        self.disk.check_chunk(self.chunk_bytes, info.nbytes)
        self._frames, self._numbers, self._real = frames, numbers, real
        own: dict[str, Any] = {
            "modality": kind.modality if len(kind.modality) <= 8 and kind.modality.isupper() else None
        }
        own |= {"affine": affine, "photometric": {"MONOCHROME1": "miniswhite"}.get(kind.photometric)}
        self.labelled([*axes, *[label("c")] * (len(kind.shape) - 2)], {k: v for k, v in own.items() if v} | attrs)
        scales = {(frame.slope, frame.intercept) for frame in frames}
        if not real and (scales != {(1, 0)} or any(frame.table for frame in frames)):
            self.decoder = lambda _: _Series(name, kind, frames, attrs, real=True)
            if len(scales) == 1 and not frames[0].table:
                self.labelled(attrs={"scale_factor": frames[0].slope, "add_offset": frames[0].intercept})
        if kind.photometric == "PALETTE COLOR":
            self.warn("its values are indices into a palette, which is left out")
        if warning:
            self.warn(warning)

    @_discreetly()
    def fill(self, box: Box, out: Array) -> None:
        pydicom, rank = self.disk.library("pydicom"), self._numbers.ndim
        wanted = defaultdict[File, list[tuple[_Frame, Shape]]](list)
        for place, number in np.ndenumerate(self._numbers[slices(box[:rank])]):
            wanted[self._frames[number].file].append((self._frames[number], place))
        for file, frames in wanted.items():
            is_one_of_many = file.version.size > 2 * len(frames) * self.chunk_bytes and is_dicom(self.disk, file.path)
            with file.stream() as stream:
                source = stream if is_one_of_many else _data_set(pydicom, stream, whole=True)
                for frame, place in frames:
                    values = pydicom.pixels.pixel_array(source, index=frame.number)[slices(box[rank:])]
                    if self._real and frame.table:
                        values = pydicom.pixels.apply_modality_lut(values, frame.table)
                    elif self._real:
                        values = values.astype(FLOAT64) * frame.slope + frame.intercept
                    out[place] = values


def _real_dtype(kind: _Kind, frames: Sequence[_Frame]) -> DType:
    """The narrowest that holds every value which pydicom would give in float64."""
    scales = np.array([(frame.slope, frame.intercept) for frame in frames])
    if kind.dtype.kind == "f" or (scales % 1).any():
        return FLOAT64
    least = -(1 << kind.bits - 1) * (kind.dtype.kind == "i")
    largest = abs(scales @ [[least, least + (1 << kind.bits) - 1], [1, 1]]).max()
    fits_int16 = largest < 1 << 15 and not any(frame.table for frame in frames)
    return np.dtype(np.int16) if fits_int16 else FLOAT32 if largest <= 1 << 24 else FLOAT64
