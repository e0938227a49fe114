"""The arrays that one attempt at a job streams, and how far it has got. Either route can carry them."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from clsched.boxes import BOX_NUMBERS, Box, part_at
from clsched.errors import Internal
from clsched.fairness import Flow, Priority
from clsched.limits import CHUNK_BYTES
from clsched.tasks import in_thread
from clsched.tensor import raw_bytes
from clsched.wire import clsched_pb2 as pb
from clsched_client._interop.arrays import AnyArray, is_wire_ready, slabs, wire_bytes, write_box, write_bytes
from clsched_client._interop.chunked import Chunked
from clsched_client._transport.values import call_back

Piece = tuple[int, int, memoryview]
"""A stream, an offset in it, and bytes."""


class Progress:
    """The total is the bytes that a job streams, or else its tiles' work. Only success reaches it."""

    def __init__(self, callback: Callable[[int, int], object] | None) -> None:
        self.callback, self.streamed = callback, 0
        self.unstreamed = 0
        """The bytes that it has yet to work through once its uploads have ended."""
        self._total = self._moved = self._done = 0

    def moved(self, nbytes: int) -> None:
        self._moved += nbytes
        self._reach(self._moved * self.streamed // (self.streamed + self.unstreamed or 1), self.streamed)

    def tiled(self, done: int, total: int) -> None:
        self._reach(done * (self.streamed or total) // total, self.streamed or total)

    def finish(self, nbytes: int) -> None:
        """`nbytes` stands for the work of a job that had one tile, and streamed nothing."""
        if self.callback is not None:
            call_back(self.callback, total := self.streamed or self._total or nbytes or 1, total)

    def _reach(self, done: int, total: int) -> None:
        if self.callback is not None and self._done < (done := min(done, total - 1)):
            self._done, self._total = done, total
            call_back(self.callback, done, total)


class Transfer:
    def __init__(self, priority: Priority, progress: Progress) -> None:
        self.flow, self._progress = Flow(priority, "", ""), progress
        self.inputs: dict[int, AnyArray | Chunked] = {}
        self.outputs: dict[int, AnyArray] = {}
        self.missing = 0
        """The bytes of the outputs that have yet to come."""
        self.started = asyncio.Event()
        self.wanted: asyncio.Queue[pb.Wanted] = asyncio.Queue()
        self._unsent = 0  # A box that is wanted again is no progress.
        self._turn, self._stream, self._offset = asyncio.Lock(), 0, 0
        self._parts: Iterator[Callable[[], AnyArray]] = iter(())  # Each blocks.
        self._slabs: Iterator[AnyArray] = iter(())

    def add_input(self, number: int, array: AnyArray | Chunked) -> None:
        self.inputs[number] = array
        self._progress.streamed += array.nbytes
        self._unsent += array.nbytes

    def add_output(self, number: int, array: AnyArray) -> None:
        self.outputs[number] = array
        self._progress.streamed += array.nbytes
        self.missing += array.nbytes

    async def next_piece(self, size_for: Callable[[int], int]) -> Piece:
        """Waits until the server wants one. `size_for` gives the largest for an array's size."""
        async with self._turn:
            while (slab := next(self._slabs, None)) is None:
                array = await self._next_array()
                # An array that must be converted is copied on the event loop, so its pieces stay small.
                size = size_for(array.nbytes)
                self._slabs = slabs(array, size if is_wire_ready(array) else min(size, CHUNK_BYTES))
            offset, self._offset = self._offset, self._offset + slab.nbytes
            return self._stream, offset, wire_bytes(slab)

    def sent(self, size: int) -> None:
        counted = min(size, self._unsent)
        self._unsent -= counted
        self._progress.moved(counted)

    def landing(self, number: int, offset: int, size: int) -> memoryview | None:
        """The output's own memory for a chunk, if that can be received in place."""
        array = self.outputs.get(number)
        if array is not None and offset + size > array.nbytes:
            raise Internal(f"the server sent bytes up to {offset + size} of a result that has {array.nbytes}")
        return raw_bytes(array)[offset:][:size] if isinstance(array, np.ndarray) else None

    def place(self, number: int, offset: int, data: memoryview) -> None:
        """Copies a chunk that was not received in place. Any thread may place a box."""
        if number >= BOX_NUMBERS:
            write_box(np.asarray(self.outputs[number - BOX_NUMBERS]), offset, data)
        else:
            write_bytes(self.outputs[number], offset, data)

    def received(self, number: int, size: int) -> None:
        self.missing -= (size := size - 8 * (number >= BOX_NUMBERS))
        self._progress.moved(size)

    async def _next_array(self) -> AnyArray:
        while (read := next(self._parts, None)) is None:
            wanted = await self.wanted.get()
            array, self._stream, self._offset = self.inputs[wanted.input], wanted.stream, 0
            box: Box = tuple(range(span.start, span.stop, span.step) for span in wanted.box)
            if not isinstance(array, Chunked):
                return part_at(array, box) if isinstance(array, np.ndarray) else array  # A CUDA array goes whole.
            self._parts = (partial(call_back, array._part, part) for part in array._parts(box))
        return await in_thread(read)
