"""The arrays that one attempt at a job streams, and how far it has got. Either route can carry them."""

from collections.abc import Callable, Iterator

from clsched.limits import CHUNK_BYTES
from clsched_client._arrays import AnyArray, is_wire_ready, slabs, wire_bytes
from clsched_client._values import Priority, call_back


class Transfer:
    def __init__(self, priority: Priority, progress: Callable[[int, int], object] | None) -> None:
        self.priority, self._progress = priority, progress
        self.inputs: dict[int, AnyArray] = {}
        self.outputs: dict[int, AnyArray] = {}
        self._total = self._moved = self.missing = 0
        """`missing` is the bytes of the outputs that have yet to come."""

    def add_input(self, number: int, array: AnyArray) -> None:
        self.inputs[number] = array
        self._total += array.nbytes

    def add_output(self, number: int, array: AnyArray) -> None:
        self.outputs[number] = array
        self._total += array.nbytes
        self.missing += array.nbytes

    def pieces(self, size_for: Callable[[int], int]) -> Iterator[tuple[int, int, memoryview]]:
        """The input, offset and bytes of each piece to send. `size_for` gives the largest for a tensor's size."""
        for number, array in self.inputs.items():
            # An array that must be converted is copied on the event loop, so its pieces stay small.
            offset, size = 0, size_for(array.nbytes)
            for slab in slabs(array, size if is_wire_ready(array) else min(size, CHUNK_BYTES)):
                yield number, offset, wire_bytes(slab)
                offset += slab.nbytes

    def sent(self, size: int) -> None:
        self._moved += size
        if self._progress:
            call_back(self._progress, self._moved, self._total)

    def received(self, size: int) -> None:
        self.missing -= size
        self.sent(size)
