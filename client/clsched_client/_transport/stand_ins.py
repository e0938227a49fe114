"""Getting a job's CUDA arrays ready for a server, which can reach only those that it shares."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import numpy as np

from clsched.errors import Error, ResourceExhausted
from clsched.tasks import in_thread
from clsched.tensor import TensorInfo
from clsched_client._interop.cuda import Card
from clsched_client._interop.cuda_array import CudaArray, IdleArray, packed_offsets
from clsched_client._transport.connection import Connection
from clsched_client._transport.retry import is_outage
from clsched_client._transport.shared import Regions

Lent = dict[tuple[CudaArray, bool], CudaArray]
"""Stand-ins, by the array and by whether it is an output."""

_SPARE_SECONDS = 5  # Making shared memory takes milliseconds, which a loop should pay only once.


class StandIns:
    """A shared array stands in for each other one on the same card. Without one, the data goes through the host."""

    def __init__(self, connection: Connection, regions: Regions) -> None:
        self._connection, self._regions = connection, regions
        self._spares: dict[CudaArray, asyncio.TimerHandle] = {}
        self._refused: set[tuple[str, Card]] = set()  # With the run of the server that refused.

    @contextlib.asynccontextmanager
    async def lend(self, inputs: Sequence[CudaArray], outputs: Sequence[CudaArray]) -> AsyncIterator[Lent]:
        """Within the block, this process's earlier work is done, and the inputs' stand-ins hold their data."""
        arrays = [*((array, False) for array in inputs), *((array, True) for array in outputs)]
        cards, blocks, stand_ins = {array._card for array, _ in arrays}, [], Lent()
        for card in cards:
            foreign = [key for key in arrays if key[0]._card is card and key[0].size and not self._regions.find(key[0])]
            offsets = packed_offsets(array.nbytes for array, _ in foreign)
            if foreign and (block := await self._block(card, offsets[-1])) is not None:
                blocks.append(block)
                stand_ins |= {
                    key: CudaArray._in(block, at, key[0]._info) for key, at in zip(foreign, offsets, strict=False)
                }

        busy = {array._card for array, _ in arrays if not isinstance(array, IdleArray)}

        def before() -> None:
            for card in busy:
                card.synchronize()
            for (array, is_output), stand_in in stand_ins.items():
                if not is_output:
                    array._card.copy(stand_in._address, array._address, array.nbytes)

        def after() -> None:
            for (array, is_output), stand_in in stand_ins.items():
                if is_output:
                    array._card.copy(array._address, stand_in._address, array.nbytes)

        if busy:
            await in_thread(before)
        yield stand_ins
        if any(is_output for _, is_output in stand_ins):
            await in_thread(after)
        # After a failure the server may still be writing to a block, so only now do they become spares.
        for block in blocks:
            self._spares[block] = asyncio.get_running_loop().call_later(_SPARE_SECONDS, self._spares.pop, block)

    def close(self) -> None:
        while self._spares:
            self._spares.popitem()[1].cancel()

    async def _block(self, card: Card, nbytes: int) -> CudaArray | None:
        if fitting := [block for block in self._spares if block._card is card and block.nbytes >= nbytes]:
            self._spares.pop(block := min(fitting, key=len)).cancel()
            return block
        if (refusal := (self._connection.server_run, card)) in self._refused:
            return None
        self.close()  # The spares are too small, and would count against the card and the quota.
        try:
            return await self._regions.allocate_on(card, TensorInfo((card.rounded(nbytes),), np.uint8))
        except ResourceExhausted:
            return None
        except Error as error:
            if is_outage(error):
                raise
            self._refused.add(refusal)
            return None
