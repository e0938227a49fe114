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
_MOST_AHEAD = 1 << 16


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
        if (ahead := integer("prefetch: ahead", ahead)) not in range(_MOST_AHEAD + 1):
            raise InvalidArgument(f"prefetch: ahead must be from 0 to {_MOST_AHEAD}, not {brief(ahead)}")
        options_of(options)
        self.depth = ahead + 1
        """The batch that the caller waits for or has, and those after it."""
        self._session, self._options, self._cards = session, options, cards_for(None) if cuda else []
        self._slots = deque[_Slot]()  # Of the batches that the caller has not finished with, in order.
        self._spare: _Slot | None = None

    def job(self, batch: Any) -> _Job:
        """Lists and dicts are copied now, since the caller may reuse them. Their other members pass as they are."""
        self._slots.append(slot := self._spare or _Slot())
        self._spare, tensors = None, list[Lazy]()
        if not isinstance(batch, Lazy | Mapping | list | tuple):
            return _failing(InvalidArgument(f"a batch is a tensor, or a list or a dict of them, not {brief(batch)}"))
        _mapped(batch, tensors.append)
        return self._read(_mapped(batch, lambda tensor: tensor), tensors, slot)

    def release(self) -> None:
        """The caller has enqueued all its work on the oldest batch."""
        slot = self._spare = self._slots.popleft()
        slot.wait = None if slot.block is None else slot.block._card.fence()

    def close(self) -> None:
        self._slots.clear()
        self._spare = None

    async def _read(self, batch: Any, tensors: list[Lazy], slot: _Slot) -> Any:
        if self._cards and tensors:
            infos = [TensorInfo(each.shape, each.dtype) for each in tensors]
            block = await self._block(slot, (offsets := packed_offsets(each.nbytes for each in infos))[-1])
            places = list(zip(offsets, infos, strict=False))
            await self._session.read(tensors, out=[IdleArray._in(block, *at) for at in places], **self._options)
            results: Iterator[Any] = iter([CudaArray._in(block, *at) for at in places])
        else:
            results = iter(await self._session.read(tensors, **self._options))
        return _mapped(batch, lambda _: next(results))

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
            if not isinstance(batches, Iterable):
                raise InvalidArgument("only the asynchronous client prefetches from an asynchronous iterable")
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

    async def top_up() -> None:
        while len(pending) < feed.depth and (job := await anext(upcoming, None)):
            pending.append(asyncio.create_task(job))
            started.set()
        started.set()

    # A live source may keep its next batch waiting, which must not hold back those that are ready.
    pending, upcoming, started = deque[asyncio.Task[Any]](), jobs(), asyncio.Event()
    starting = asyncio.create_task(top_up())
    try:
        while True:
            while not pending and not starting.done():
                started.clear()
                await started.wait()
            if not pending:
                return
            await asyncio.wait([pending[0]])
            yield pending[0].result()
            pending.popleft()
            feed.release()
            starting = asyncio.create_task(top_up()) if starting.done() else starting
    finally:
        for task in (starting, *pending):
            task.cancel()
        await wait_out(asyncio.gather(starting, *pending, return_exceptions=True))
        pending.clear()
        feed.close()


def _mapped(batch: Any, change: Callable[[Lazy], Any]) -> Any:
    if isinstance(batch, Mapping):
        return {key: _mapped(each, change) for key, each in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", list if isinstance(batch, list) else tuple)(
            [_mapped(each, change) for each in batch]
        )
    return change(batch) if isinstance(batch, Lazy) else batch


async def _failing(error: Exception) -> None:
    raise error
