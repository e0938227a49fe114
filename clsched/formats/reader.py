"""What every format gives: the contents of a file, and a reader for each of its tensors."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clsched.boxes import Box, box_shape, cells_of, index_of, pieces, whole_box
from clsched.errors import Error, InvalidArgument, NotFound, brief, exhaustion, without_frames
from clsched.formats.disk import Disk, File
from clsched.labels import WARNINGS, Attrs, Axes, Axis, fitting_attrs, warnings_in
from clsched.limits import MIB
from clsched.netcdf import MISSING_ATTRS, decoded_fill
from clsched.tensor import Array, DType, Shape, TensorInfo

MAX_HEADER_BYTES = 16 * MIB
MAX_MEMBERS = 1 << 17
SEQUENTIAL_CHUNK_BYTES = 16 * MIB
"""What stands for a chunk in one compressed stream."""
UNLIKE_PALETTES = "its values are indices into palettes that differ from plane to plane, and the palettes are left out"

_NAMED_MEMBERS = 20
_MAX_WARNINGS = 8
_READ_BYTES = 32 * MIB
_PIECE_CHUNKS = 1024  # A library keeps some objects for each chunk of a read, however small the chunks are.


class Reader(ABC):
    """One tensor of a file, of which only the header has been read. Any number of threads may use it at once."""

    sequential = False
    """Whether the data is one compressed stream, which is quick to read only from front to back."""
    parallel = False
    """Whether it decodes on threads of its own, so that few large reads are best."""
    decoder: "Callable[[Reader], Reader] | None" = None
    """It makes the reader of the values that the format's own readers show, if those are not the stored numbers."""
    chunks_changed_ns = 0
    """If it is pinned and its chunks are files, the disk's time of the last change of any kind to those."""

    def __init__(self, disk: Disk, name: str, info: TensorInfo, chunk: Shape | None = None) -> None:
        self.disk, self.name, self.info = disk, name, info
        self.chunk = chunk or (1,) * info.ndim
        """The shape of what is decoded at once. It is all ones if any element can be read alone."""
        self.axes: Axes = (None,) * info.ndim
        self.attrs: Attrs = {}
        self.order = tuple(range(info.ndim))
        """The axes as they lie in the file, from the slowest to the fastest."""

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.info.dtype.itemsize

    def read(self, box: Box | None = None, out: Array | None = None) -> Array:
        """A box of the tensor, by default all of it. `out` has the box's shape and the dtype, and any strides."""
        box = whole_box(self.info.shape) if box is None else box
        if out is None:
            with reading(self.name, self.disk):
                out = np.empty([len(box[a]) for a in self.order], self.info.dtype).transpose(np.argsort(self.order))
        inside = all(r.step > 0 and r[0] >= 0 and r[-1] < n for r, n in zip(box, self.info.shape, strict=True) if r)
        if not inside or (out.shape, out.dtype) != (box_shape(box), self.info.dtype):
            raise InvalidArgument(f"{brief(box)} of {self.info} cannot be read into {out.dtype}{list(out.shape)}")
        most = _PIECE_CHUNKS * self.chunk_bytes if max(self.chunk, default=1) > 1 else _READ_BYTES
        with reading(self.name, self.disk):
            for piece in pieces(box, self.chunk, min(_READ_BYTES, most) // self.chunk_bytes, self.order):
                self.fill(piece, out[index_of(piece, box)])
        if out.dtype == np.bool_:  # A library may take any byte but 0 for true, and devices count on 1.
            np.minimum(out.view(np.uint8), 1, out=out.view(np.uint8))
        return out

    def shown(self) -> "Reader":
        """The reader of the values that the format's own readers show."""
        return self.decoder(self) if self.decoder else self

    def pinned(self, box: Box | None = None) -> "Reader":
        """A reader that gives that box, by default all, as it is now or else an error. One that is pinned stays so."""
        return self

    @property
    def version(self) -> str:
        """That of a pinned reader differs if its values may. It is the same in every process, and on every mount."""
        return self.disk.version

    def labelled(self, axes: Iterable[Axis | None] | None = None, attrs: Mapping[str, Any] | None = None) -> "Reader":
        """Takes a file's labels. Those that cannot be valid are left out, since they must not cost the data."""
        if axes is not None and len(labels := tuple(axes)) == self.info.ndim:
            names = [axis and axis.name for axis in labels]
            self.axes = tuple(axis if axis and names.count(axis.name) == 1 else None for axis in labels)
        if attrs:
            plain = {key: decoded_fill(value) if key in MISSING_ATTRS else value for key, value in attrs.items()}
            self.attrs = fitting_attrs(plain, self.attrs)
        return self

    def warn(self, text: str) -> None:
        """Records something that the user should know, though the tensor can be read."""
        if text not in (known := warnings_in(self.attrs)) and len(known) < _MAX_WARNINGS:
            self.labelled(attrs={WARNINGS: [*known, text]})

    @abstractmethod
    def fill(self, box: Box, out: Array) -> None:
        """Does the work of `read`, for a piece that has been checked and is not empty."""


class Permuted(Reader):
    """Another reader's tensor with its axes in another order, as `np.transpose` gives it."""

    def __init__(self, stored: Reader, axes: Sequence[int]) -> None:
        info = TensorInfo([stored.info.shape[a] for a in axes], stored.info.dtype)
        super().__init__(stored.disk, stored.name, info, tuple(stored.chunk[a] for a in axes))
        self.order, self.sequential = tuple(np.argsort(axes).tolist()), stored.sequential
        self._stored = stored

    def fill(self, box: Box, out: Array) -> None:
        self._stored.fill(tuple(box[a] for a in self.order), out.transpose(self.order))


class Unsupported(InvalidArgument):
    """A member is sound, but is nothing that a tensor can hold, such as text."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message, reason or "BAD_DTYPE")


@dataclass
class FileTensors:
    """The tensors of a file, by key. A format that holds just one gives it the empty key."""

    disk: Disk
    name: str
    raw: bool = False
    """Whether its readers give the stored numbers, whatever those stand for."""
    readers: dict[str, Reader] = field(default_factory=dict)
    refused: dict[str, Error] = field(default_factory=dict)
    """Why each of the other members cannot be read."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Further names of a member or a group, which is listed only once."""
    default: str | None = None
    """The key of the member that the file itself calls its main one."""
    checkpoint: bool = False
    """Whether programs look its tensors up by their keys, so that even a lone one needs its key."""

    @property
    def parts(self) -> int:
        """How many members, files and pages it keeps a record of, which is a measure of its memory."""
        return len(self.readers) + len(self.refused) + len(self.aliases) + self.disk.parts

    def add(self, key: str, make: Callable[..., Reader], *arguments: Any) -> None:
        with self.member(key):
            self.readers[key] = make(*arguments)

    @contextlib.contextmanager
    def member(self, key: str) -> Iterator[None]:
        """Whatever goes wrong inside costs only that member."""
        if len(self.readers) + len(self.refused) + len(self.aliases) >= MAX_MEMBERS:
            raise InvalidArgument(f"{self.name} has more than {MAX_MEMBERS} members, which is the limit", "BAD_FILE")
        try:
            with reading(f"{brief(key)} of {self.name}" if key else self.name, self.disk):
                yield
        except Error as error:
            if error.reason in ("OUT_OF_DESCRIPTORS", "OUT_OF_MEMORY", "FILE_CHANGED", "STORE_FAILED"):
                raise
            self.refused[key] = without_frames(error)

    def expect(self, key: str, lister: str) -> None:
        """A member that should be there counts as damaged if it is not."""
        if key not in self.readers and key not in self.refused:
            with self.member(key):
                raise ValueError(f"{lister} names it, but it is missing")

    def warn(self, text: str) -> None:
        for reader in self.readers.values():
            reader.warn(text)

    def decode(self) -> None:
        """Makes the readers give what the format's own readers show, unless the stored numbers are wanted."""
        for key in [key for key, reader in self.readers.items() if reader.decoder and not self.raw]:
            self.add(key, self.readers[key].shown)
            if key in self.refused:
                del self.readers[key]

    def one(self, key: str | None = None) -> Reader:
        """The tensor with that key, or else the only or the main one."""
        return self.readers[self.key_of(key)]

    def key_of(self, key: str | None) -> str:
        """The key under which `one` finds its tensor."""
        if key is None:
            # A member that is missing or damaged may be the one that was meant, so it counts.
            keys = [*self.readers, *self._damaged()] or list(self.refused)[:1]
            if not keys:
                raise InvalidArgument(f"{self.name} holds no tensors")
            if self.default is None and len(keys) != 1:
                raise InvalidArgument(f"{self.name} holds {len(keys)} tensors; give one of the keys {brief(keys)}")
            key = keys[0] if self.default is None else self.default
        if (found := self.resolve(key)) in self.refused:
            raise without_frames(self.refused[found])
        if found not in self.readers:
            raise NotFound(f"{self.name} has no key {brief(key)}; its keys are {brief([*self.readers])}", "NO_SUCH_KEY")
        return found

    def all(self) -> dict[str, Reader]:
        """Every tensor. Unsupported members are left out, and one that is missing or damaged is an error."""
        for key in self._damaged() or ([] if self.readers else self.refused):
            raise without_frames(self.refused[key])
        return dict(self.readers)

    def left_out(self) -> list[str]:
        """What a user is to be told of the members that `all` leaves out."""
        causes = [str(error) for error in itertools.islice(self.refused.values(), _NAMED_MEMBERS)]
        return causes + [f"{len(self.refused) - len(causes)} more members"] * (len(self.refused) > len(causes))

    def resolve(self, key: str) -> str:
        """The key under which a member is listed."""
        if key in self.readers or key in self.refused:
            return key
        found = ""
        for part in (part for part in key.split("/") if part not in ("", ".")):
            found = joined(found, part)
            found = self.aliases.get(found, found)
        return found

    def _damaged(self) -> list[str]:
        return [key for key, error in self.refused.items() if not isinstance(error, Unsupported)]


Format = Callable[[FileTensors, File], set[Path] | None]
"""Adds the tensors of a file. If they may lie in further files, it gives all of those."""


def joined(key: str, name: str) -> str:
    return f"{key}/{name}" if key else name


@contextlib.contextmanager
def reading(name: str, disk: Disk) -> Iterator[None]:
    """Gives every error a type and the file's name. Each library has errors of its own for a damaged file."""
    try:
        yield
    except Error as error:
        raise (error if name.strip("'") in str(error) else error.within(name)) from None
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        cause = f"it{cause.removeprefix(name)}" if cause.startswith(f"{name} ") else cause
        raise exhaustion(error, disk.side) or InvalidArgument(f"cannot read {name}: {cause}", "BAD_FILE") from None


def tensor_info(shape: Iterable[int], dtype: DType) -> TensorInfo:
    if dtype.hasobject or dtype.names or dtype.kind in "SUMm":
        kind = "an object" if dtype.hasobject else "a structured" if dtype.names else f"a {dtype}"
        raise Unsupported(f"it holds {kind} array, and only arrays of numbers can be loaded")
    try:
        return TensorInfo(shape, dtype)
    except InvalidArgument as error:
        raise (Unsupported(str(error)) if error.reason == "BAD_DTYPE" else error) from None


def label(name: Any, spacing: Any = None, origin: Any = None, unit: Any = None) -> Axis | None:
    """An axis from a header. If its numbers are unusable, as a spacing of 0 is, only its name is kept."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return Axis(name, 1.0 if spacing is None else float(spacing), float(origin or 0), unit or None)
    with contextlib.suppress(ValueError):
        return Axis(name)
    return None


def unplaced(name: Any) -> Axis | None:
    """An axis whose positions are uneven or unknown."""
    with contextlib.suppress(ValueError):
        return Axis(name, placed=False)
    return None


def own_axis(fields: Mapping[str, Any] | None) -> Axis | None:
    """An axis as the commands wrote it in a file's metadata."""
    if not (given := dict(fields or {})):
        return None
    return label(**given) if "placed" not in given else unplaced(given.get("name"))


def chunks_of(box: Box, chunk: Shape) -> Iterator[tuple[Shape, Box, tuple[slice, ...]]]:
    """Each chunk that a box touches: its position in the grid, the part of it that is wanted, and where that goes."""
    for cells in itertools.product(*map(cells_of, box, chunk)):
        part = [
            range(span[place][0] - cell * size, span[place][-1] - cell * size + 1, span.step)
            for span, size, (cell, place) in zip(box, chunk, cells, strict=True)
        ]
        yield tuple(cell for cell, _ in cells), tuple(part), tuple(place for _, place in cells)
