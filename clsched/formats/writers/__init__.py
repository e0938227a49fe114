"""Tensors to files, for the server and the commands alike. A file appears whole or not at all. Everything here blocks.

Zarr is encoded as its values come. A format that is a header and raw values takes them in place. The others take them
in a spool, which is converted piece by piece. So memory never grows with the tensors.
"""

import contextlib
import errno
import json
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clsched.errors import Error, InvalidArgument, PermissionDenied, ResourceExhausted, brief, exhaustion
from clsched.formats import npy, safetensors
from clsched.formats.disk import Disk
from clsched.formats.picture import is_picture
from clsched.formats.reader import Reader
from clsched.formats.writers import nifti
from clsched.formats.writers.output import Mapped, Member, Output, pieces_of
from clsched.formats.writers.picture import note_colours, picture
from clsched.formats.writers.publishing import FileDraft, check_place
from clsched.formats.writers.tiff import check_tiff, write_tiff
from clsched.formats.writers.zarr import ZarrOutput, check_chunks
from clsched.images import MOST_LEVELS, Labelled, Note, as_ome, is_nifti, is_ome_zarr, laid_out
from clsched.labels import METADATA
from clsched.netcdf import MISSING_ATTRS, SCALE_ATTRS
from clsched.tensor import Array, Shape, TensorInfo

__all__ = [
    "WRITTEN",
    "FileDraft",
    "Member",
    "Output",
    "begin",
    "check_members",
    "check_place",
    "check_writable",
    "is_store",
    "write",
    "writing",
]

WRITTEN = ".npy, .npz, .safetensors, .zarr, .ome.zarr, .ome.tif, .tif, .nii, .nii.gz or .png"

Fill = Callable[[dict[str, Any], dict[str, Array], Callable[[int, int], None]], object]
"""Puts the tensors' values in the arrays, and tells the callback as it goes of the bytes done and in all."""

_KINDS = {".npy": "npy", ".npz": "npz", ".safetensors": "safetensors", ".png": "png", ".zarr": "zarr"}
_KINDS |= dict.fromkeys((".tif", ".tiff", ".btf"), "tiff")
_LIBRARIES = {"zarr": "tensorstore", "tiff": "tifffile", "nifti": "nibabel"}


def check_members(name: str, members: Mapping[str, Member], chunks: Shape, disk: Disk) -> None:
    """Refuses what a file of that name cannot hold. The members are as `laid_out` gives them."""
    kind, suffix, first = _kind(name), Path(name).suffix.lower(), next(iter(members.values()), None)
    if kind in _LIBRARIES:
        disk.library(_LIBRARIES[kind])
    if not first or (len(members) > (MOST_LEVELS if is_ome_zarr(name) else 1) and kind not in ("npz", "safetensors")):
        raise InvalidArgument(
            f"a {suffix} file holds one tensor, not {len(members)}; write a .safetensors or .npz file"
        )
    if len(members) > 1 and kind == "safetensors" and METADATA in members:
        raise InvalidArgument("a .safetensors file cannot hold a tensor named __metadata__")
    if chunks and kind != "zarr":
        raise InvalidArgument(f"a {suffix} file has no chunks")
    for member in members.values():
        info = member.info
        if kind not in ("safetensors", "png") and info.dtype.name.startswith(("bfloat", "float8")):
            raise InvalidArgument(f"a {suffix} file cannot say that it holds {info.dtype}; write a .safetensors file")
        if kind == "safetensors" and info.dtype == np.complex128:
            raise InvalidArgument("a .safetensors file cannot hold complex128; write a .npy file")
        if kind == "png" and not is_picture(info.shape):
            raise InvalidArgument(f"a .png holds one plane, and the result is {info}; pick one with an index")
        if is_ome_zarr(name) and not (as_ome(member.axes) and info.ndim == first.info.ndim <= 5):
            raise InvalidArgument("each level of an OME-Zarr needs the same axes, in the order time, channel, space")
        if check := {"tiff": check_tiff, "nifti": nifti.check_nifti}.get(kind):
            check(info)
        if chunks:
            check_chunks(member, chunks)


def begin(draft: FileDraft, name: str, members: Mapping[str, Member], chunks: Shape, note: Note) -> Output:
    """The members have been checked. Only .safetensors and .npz use their keys."""
    kind, path, (key, member) = _kind(name), draft.path, next(iter(members.items()))
    for each in members.values() if kind not in ("zarr", "tiff") else ():
        if kind != "png":
            note_colours(each.attrs, note)
        if (nodata := each.attrs.get("nodata")) is not None:
            note(f"the output cannot say that the value {brief(nodata)} stands for no data")
        if packed := [key for key in (*MISSING_ATTRS, *SCALE_ATTRS) if key in each.attrs]:
            note(f"the numbers are as stored, and the output has no place for {' or '.join(packed)}")

    def spooled(convert: Callable[[Reader], object]) -> Output:
        return Mapped(draft.spool, members, convert=lambda readers: convert(readers[key]))

    match kind:
        case "npy":
            return Mapped(path, members, npy.header(member.info))
        case "safetensors":  # With the widest dtypes first, every tensor is aligned.
            ordered = dict(sorted(members.items(), key=lambda item: -item[1].info.dtype.itemsize))
            keyed = {"tensor" if key == METADATA else key: each.info for key, each in ordered.items()}
            return Mapped(path, ordered, safetensors.header(keyed, _metadata(members, note)))
        case "npz":
            return Mapped(draft.spool, members, convert=partial(_write_npz, path))
        case "nifti" if name.lower().endswith(".gz"):
            return spooled(partial(nifti.write_compressed, path, nifti.header_of(member, note)))
        case "nifti":
            return Mapped(path, members, nifti.header_of(member, note))
        case "tiff":
            return spooled(lambda values: write_tiff(path, values, member.axes, member.attrs, note))
        case "png":
            return spooled(lambda values: picture(values.read(), member.attrs, note).save(path, "PNG"))
    return ZarrOutput(path, members, chunks, sharded=is_ome_zarr(name))


@contextlib.contextmanager
def writing(name: str, side: str) -> Iterator[None]:
    """Gives every error a type and the output's name."""
    start = f"cannot write {brief(name)}"
    try:
        yield
    except Error as error:  # A job's timeout is an OSError too.
        raise error.within(start) from None
    except OSError as error:
        message = f"{start}: {error.strerror or error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ResourceExhausted(message, "DISK_FULL") from None
        kind = PermissionDenied if isinstance(error, PermissionError) else InvalidArgument
        raise exhaustion(error, side) or kind(message) from None


def is_store(name: str) -> bool:
    return _kind(name) == "zarr"


def check_writable(path: Path, tensors: Mapping[str, Labelled]) -> None:
    """Finds what would keep `write` from working, before the job runs."""
    check_members(path.name, _members(laid_out(path.name, tensors, lambda text: None)), (), Disk())
    with writing(str(path), "this machine"):
        if not path.absolute().parent.is_dir():
            raise InvalidArgument("its folder does not exist")
        check_place(path, is_store=is_store(path.name), replace=True)


def _copy(values: dict[str, Array], out: dict[str, Array], progress: object) -> None:
    for key, array in values.items():
        out[key][...] = array


def write(path: Path, tensors: Mapping[str, Labelled], note: Note, fill: Fill = _copy) -> dict[str, TensorInfo]:
    """Writes on this machine, in place of any such file. Gives what was written, but for smaller levels."""
    check_writable(path, tensors)
    members, done = _members(laid := laid_out(path.name, tensors, note)), 0
    guarded = partial(writing, str(path), "this machine")

    def encode(readers: dict[str, Reader]) -> None:
        for key, values in readers.items():
            for box, piece in pieces_of(values, output.unit(key)):
                output.write(key, box, piece)
        output.finish()

    def progress(now: int, total: int) -> None:
        nonlocal done
        mapped.written(abs(now - done))
        done = now

    with contextlib.ExitStack() as cleanup:
        with guarded():
            cleanup.callback((draft := FileDraft(path)).close)
            cleanup.callback((output := begin(draft, path.name, members, (), note)).close)
            mapped = output if isinstance(output, Mapped) else Mapped(draft.spool, members, convert=encode)
        fill({key: tensor.values for key, tensor in laid.items()}, mapped.arrays, progress)
        with guarded():
            mapped.finish()
            draft.flush()
            draft.publish(replace=True)
    infos = [each.info for each in members.values()]
    shown = [TensorInfo(infos[0].shape[::-1], infos[0].dtype)] if is_nifti(path.name) else infos
    return dict(zip(tensors, shown, strict=False))


def _kind(name: str) -> str:
    if (kind := "nifti" if is_nifti(name) else _KINDS.get(Path(name).suffix.lower())) is None:
        raise InvalidArgument(f"cannot write {brief(name)}; the output is a {WRITTEN} file")
    return kind


def _members(tensors: Mapping[str, Labelled]) -> dict[str, Member]:
    return {key: Member(TensorInfo(t.values.shape, t.values.dtype), t.axes, t.attrs) for key, t in tensors.items()}


def _metadata(members: Mapping[str, Member], note: Note) -> dict[str, str]:
    """The entries of safetensors' metadata that the tensors have brought with them."""
    found: dict[str, set[str]] = defaultdict(set)
    for member in members.values():
        for key, value in entries.items() if isinstance(entries := member.attrs.get(METADATA), dict) else ():
            found[key].add(value if isinstance(value, str) else json.dumps(value))
    if disputed := [key for key, values in found.items() if len(values) > 1]:
        note(f"the tensors disagree on {brief(disputed)} of the metadata, which is left out")
    return {key: values.pop() for key, values in found.items() if key not in disputed}


def _write_npz(path: Path, readers: Mapping[str, Reader]) -> None:
    with zipfile.ZipFile(path, "x") as archive:
        for key, values in readers.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                member.write(npy.header(values.info))
                member.writelines(piece.tobytes() for _, piece in pieces_of(values))
