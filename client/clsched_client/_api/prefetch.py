"""Reading batches ahead of their use, into new arrays or into a ring of CUDA memory."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from clsched.errors import InvalidArgument, brief
from clsched.tasks import in_thread, wait_out
from clsched.tensor import TensorInfo, integer
from clsched_client._api.background import submit
from clsched_client._api.session import Session
from clsched_client._interop.cuda import cards_for
from clsched_client._interop.cuda_array import CudaArray, IdleArray, packed_offsets
from clsched_client._lazy import Lazy
from clsched_client._transport.values import RunOptions, options_of

_Job = Coroutine[Any, Any, Any]


class _Slot:
    """One batch's share of the ring."""

    def __init__(self) -> None:
        self.block: CudaArray | None = None
        self.wait: Callable[[], None] | None = None
        """It blocks until the work has ended that may still read the block."""


class Feed:
    """It makes a job of each batch. Use it on the caller's thread, since the current card is that thread's."""

    def __init__(self, session: Session[Any], batches: object, ahead: int, cuda: bool, options: RunOptions) -> None:
        if not isinstance(batches, Iterable | AsyncIterable) or isinstance(batches, Lazy | Mapping):
            raise InvalidArgument(f"prefetch takes an iterable of batches, not {brief(batches)}")
        if (ahead := integer("prefetch: ahead", ahead)) < 0:
            raise InvalidArgument(f"prefetch: ahead must be 0 or more, not {ahead}")
        options_of(options)
        self.depth = ahead + 1
        """The batch that the caller waits for or has, and those after it."""
        self._session, self._options, self._cards = session, options, cards_for(None) if cuda else []
        self._slots = deque[_Slot]()  # Of the batches that the caller has not finished with, in order.
        self._spare: _Slot | None = None

    def job(self, batch: Any) -> _Job:
        """A list or a dict is copied now, since the caller may reuse it. Any other members pass as they are."""
        self._slots.append(slot := self._spare or _Slot())
        self._spare = None
        if isinstance(batch, Mapping):
            keys = list(batch)
            return self._read(list(batch.values()), slot, lambda values: dict(zip(keys, values, strict=True)))
        if isinstance(batch, list | tuple):
            kind = getattr(batch, "_make", list if isinstance(batch, list) else tuple)
            return self._read(list(batch), slot, kind)
        if isinstance(batch, Lazy):
            return self._read([batch], slot, lambda values: values[0])
        return _failing(InvalidArgument(f"a batch is a tensor, or a list or a dict of them, not {brief(batch)}"))

    def release(self) -> None:
        """The caller has enqueued all its work on the oldest batch."""
        slot = self._spare = self._slots.popleft()
        slot.wait = None if slot.block is None else slot.block._card.fence()

    def close(self) -> None:
        self._slots.clear()
        self._spare = None

    async def _read(self, members: list[Any], slot: _Slot, assemble: Callable[[list[Any]], Any]) -> Any:
        tensors = [each for each in members if isinstance(each, Lazy)]
        if self._cards and tensors:
            infos = [TensorInfo(each.shape, each.dtype) for each in tensors]
            block = await self._block(slot, (offsets := packed_offsets(each.nbytes for each in infos))[-1])
            places = list(zip(offsets, infos, strict=False))
            await self._session.read(tensors, out=[IdleArray._in(block, *at) for at in places], **self._options)
            results: Iterator[Any] = iter([CudaArray._in(block, *at) for at in places])
        else:
            results = iter(await self._session.read(tensors, **self._options))
        return assemble([next(results) if isinstance(each, Lazy) else each for each in members])

    async def _block(self, slot: _Slot, nbytes: int) -> CudaArray:
        if slot.wait:
            await in_thread(slot.wait)
        if slot.block is None or slot.block.nbytes < nbytes:
            await in_thread(lambda: setattr(slot, "block", None))  # Freeing it waits for the card.
            slot.block = await self._session._cuda_array(nbytes, np.uint8, self._cards)
        return slot.block


def prefetched(feed: Feed, batches: Iterable[Any]) -> Iterator[Any]:
    def jobs() -> Iterator[_Job]:
        try:
            yield from map(feed.job, batches)
        except Exception as error:
            yield _failing(error)

    pending, upcoming = deque[Future[Any]](), jobs()
    try:
        while True:
            pending.extend(map(submit, itertools.islice(upcoming, feed.depth - len(pending))))
            if not pending:
                return
            pending[0].result()
            yield pending.popleft().result()
            feed.release()
    finally:
        for future in reversed(pending):
            future.cancel()
        pending.clear()
        feed.close()


async def prefetched_async(feed: Feed, batches: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[Any]:
    async def jobs() -> AsyncIterator[_Job]:
        try:
            if isinstance(batches, AsyncIterable):
                async for batch in batches:
                    yield feed.job(batch)
            else:
                for batch in batches:
                    yield feed.job(batch)
        except Exception as error:
            yield _failing(error)

    pending, upcoming = deque[asyncio.Task[Any]](), jobs()
    try:
        while True:
            while len(pending) < feed.depth and (job := await anext(upcoming, None)):
                pending.append(asyncio.create_task(job))
            if not pending:
                return
            await asyncio.wait([pending[0]])
            yield pending.popleft().result()
            feed.release()
    finally:
        for task in pending:
            task.cancel()
        await wait_out(asyncio.gather(*pending, return_exceptions=True))
        pending.clear()
        feed.close()


async def _failing(error: Exception) -> None:
    raise error
