"""One version of a tensor in the state directory.

The tensor is cut into *slabs*, contiguous boxes of up to 16 MiB. Each has a stack of segments, of which a later one
hides what it overlaps, and where there is none the tensor is zero. So a write or an append only adds segments, for its
own region. A slab whose stack has grown to twice its own size is written anew as one segment.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np

from clsched import boxes
from clsched.boxes import Box, box_shape, box_size, index_of, overlap, view_of, whole_box
from clsched.limits import KIB, MIB
from clsched.store.backing import Backing
from clsched.store.segments import SPAN_BYTES, Segment, SegmentFolder
from clsched.tensor import MAX_BYTES, Array, Shape, TensorInfo, raw_bytes

_SLAB_BYTES = 16 * MIB  # It is part of the format.
_FILE_COST_BYTES = 64 * KIB  # Opening a file takes about as long as reading this much.
_FREE_FILES = 16  # So many segments never count against a slab, however small it is.

Stack = tuple[Segment, ...]


class Stored(Backing):
    decodes = False

    def __init__(self, folder: SegmentFolder, info: TensorInfo, stacks: Mapping[Shape, Stack] | None = None) -> None:
        self.folder, self.info, self.order = folder, info, tuple(range(info.ndim))
        self._stacks = stacks or {}  # By the first position of each slab.
        # Neither shape depends on the first axis's size, which appends change.
        self.chunk, self.slab = _span_and_slab((MAX_BYTES, *info.shape[1:])[: info.ndim], info.dtype.itemsize)

    def segments(self) -> Iterator[Segment]:
        """Of two that overlap, the hidden one comes first."""
        return (segment for stack in self._stacks.values() for segment in stack)

    def without(self, other: "Stored | None") -> list[Segment]:
        """Its segments that the other lacks, in the same order. Versions share most stacks, so this is quick."""
        others = other._stacks if other else {}  # noqa: SLF001
        changed = [(stack, others.get(key, ())) for key, stack in self._stacks.items() if stack is not others.get(key)]
        return [segment for stack, old in changed for known in [set(old)] for segment in stack if segment not in known]

    def slabs(self, region: Box) -> Iterator[Box]:
        return boxes.cells(whole_box(self.info.shape), self.slab, region)

    def resized(self, info: TensorInfo) -> "Stored":
        """With more or fewer rows. The rows that it gains must be written before anything reads them."""
        if info.size >= self.info.size:
            return Stored(self.folder, info, self._stacks)
        kept = (segment for segment in self.segments() if segment.box[0].start < info.shape[0])
        return Stored(self.folder, info).under(kept)

    def within(self, space: Box) -> "Stored":
        if not space:
            return self
        first = space[0].start - space[0].start % self.slab[0]
        stacks = {key: stack for key, stack in self._stacks.items() if first <= key[0] < space[0].stop}
        return Stored(self.folder, self.info, stacks)

    def under(self, segments: Iterable[Segment], region: Box | None = None) -> "Stored":
        """With these on top, each of which lies in one slab. They hide all that lies in the region, if given."""
        added: dict[Shape, list[Segment]] = defaultdict(list)
        for segment in segments:
            added[self._key(segment.box)].append(segment)
        stacks = dict(self._stacks)
        for key, new in added.items():
            stacks[key] = (
                *(old for old in stacks.get(key, ()) if region is None or not boxes.covers(region, old.box)),
                *new,
            )
        return Stored(self.folder, self.info, stacks)

    def with_slab(self, segment: Segment) -> "Stored":
        """With this in place of its slab's whole stack."""
        return Stored(self.folder, self.info, {**self._stacks, self._key(segment.box): (segment,)})

    def is_overgrown(self, slab: Box) -> bool:
        stack = self._stacks.get(self._key(slab), ())
        cost = sum(segment.nbytes for segment in stack) + max(len(stack) - _FREE_FILES, 0) * _FILE_COST_BYTES
        return cost > 2 * box_size(slab) * self.info.dtype.itemsize

    def rewritten(self, slab: Box) -> Segment:
        """Blocks. Gives one new segment with all of the slab."""
        self.read(slab, data := np.empty(box_shape(slab), self.info.dtype))
        segment = Segment(self.folder, slab, data.itemsize)
        segment.extend(raw_bytes(data))
        segment.seal()
        return segment

    def read(self, box: Box, out: Array) -> None:
        for slab in self.slabs(box):
            part = overlap(box, slab)
            assert part is not None
            stack = self._stacks.get(self._key(slab), ())
            hiding = [number for number, segment in enumerate(stack) if boxes.covers(segment.box, part)]
            if not hiding:
                out[index_of(part, box)].view(f"V{out.itemsize}")[...] = bytes(out.itemsize)
            for segment in stack[hiding[-1] if hiding else 0 :]:
                if (shown := boxes.common(segment.box, part)) is not None:
                    _gather(segment, shown, out[index_of(shown, box)])

    def _key(self, box: Box) -> Shape:
        return tuple(span.start - span.start % size for span, size in zip(box, self.slab, strict=True))


@lru_cache(256)
def _span_and_slab(shape: Shape, itemsize: int) -> tuple[Shape, Shape]:
    return boxes.run_shape(shape, SPAN_BYTES // itemsize), boxes.run_shape(shape, _SLAB_BYTES // itemsize)


def _gather(segment: Segment, box: Box, out: Array) -> None:
    view, itemsize = view_of(box, segment.box), out.itemsize
    extent = view.extent()
    if (len(extent) - view.size) * itemsize > max(out.nbytes, 2 * SPAN_BYTES):  # Most of that lies between its rows.
        axis = next(axis for axis, size in enumerate(view.shape) if size > 1)
        if view.strides[axis] * itemsize > 2 * SPAN_BYTES:
            for at in range(view.shape[axis]):
                row = slice(at, at + 1)
                _gather(segment, (*box[:axis], box[axis][row], *box[axis + 1 :]), out[(slice(None),) * axis + (row,)])
            return
    data = segment.read(extent.start * itemsize, extent.stop * itemsize)
    out[...] = np.ndarray(view.shape, out.dtype, data, strides=[stride * itemsize for stride in view.strides])
