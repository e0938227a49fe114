"""Threads that take their work in fair order."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from clsched.fairness import FairQueue, Flow
from clsched.lending import Shares, lenders
from clsched.queue.waiter import Cause, Waiter
from clsched.tasks import abandonable, outcome

T = TypeVar("T")

DISK_THREADS = 8
"""So many may read and write one tenant's files for a device, and as many flush them."""

URGENT_DISK_THREADS = 4
_SPARE_THREADS = 2  # One tenant's files may hang, and the others then still have these, for each sort of priority.


class FairExecutor:
    """Each submission has a thread run one piece of work, which is whichever is next by then."""

    def __init__(self, count: int, name: str) -> None:
        self._pool, self._changed = ThreadPoolExecutor(count, f"clsched-{name}"), threading.Condition()
        self._waiting: FairQueue[tuple[Future[Any], Callable[[], Any]]] = FairQueue(credit=count)
        self.count, self._allowed, self._busy = count, count, 0

    def submit(self, flow: Flow, work: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._changed:
            self._waiting.push(flow, (future, work), cost=1)
        try:
            self._pool.submit(self._run_next)
        except RuntimeError:  # There was no thread to be had, and the caller is about to free what the work uses.
            if future.cancel():
                raise
        return future

    def allow(self, count: int) -> None:
        """From now on, work begins only while fewer threads than that are busy."""
        with self._changed:
            self._allowed = count
            self._wake()

    def shutdown(self, *, wait: bool = True) -> None:
        self.allow(self.count)
        self._pool.shutdown(wait)

    def _run_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._busy < self._allowed)
            self._busy += 1
            future, work = self._waiting.pop()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
                del future, work  # The error holds this frame.
        with self._changed:
            self._busy -= 1
            self._wake()

    def _wake(self) -> None:
        """A thread that woke only to wait again would take the interpreter's lock from the event loop."""
        self._changed.notify(max(self._allowed - self._busy, 0))


class FairThreads:
    """For work that may take any time. A tenant has only its share of the threads, and high priority has its own."""

    def __init__(self, name: str, cause: Cause, count: int, share: int) -> None:
        self._cause, self._shares = cause, Shares(share, share)
        self._ordinary, self._urgent = FairExecutor(count, name), FairExecutor(count, name)

    async def run(self, waiter: Waiter, work: Callable[[], T], *, abandon: bool = True) -> T:
        """Work that has its turn keeps it until it ends. A cancellation waits for that unless it may `abandon` it."""
        flow = waiter.flow
        with waiter.waiting_for(self._cause):
            await (share := self._shares.of(flow)).acquire(flow)
            try:
                executor = self._urgent if flow.priority == "high" else self._ordinary
                future = asyncio.wrap_future(executor.submit(flow, work))
            except BaseException:
                share.release(None)
                raise
            future.add_done_callback(lambda _: share.release(None))
            try:
                return await (asyncio.shield(abandonable(future)) if abandon else outcome(future))
            finally:
                del future  # See `outcome`.

    def shutdown(self, *, wait: bool = False) -> None:
        """With `wait` it blocks until the work that was abandoned has ended."""
        for executor in self._ordinary, self._urgent:
            executor.shutdown(wait=wait)


class DiskThreads:
    """A job has one of these for several calls in a row, with the transfers that belong to them."""

    def __init__(self) -> None:
        ordinary, urgent = DISK_THREADS + _SPARE_THREADS, URGENT_DISK_THREADS + _SPARE_THREADS
        self._threads = [ThreadPoolExecutor(1, "clsched-disk") for _ in range(ordinary + urgent)]
        self._lenders, self._shares = lenders(self._threads, urgent), Shares(DISK_THREADS, URGENT_DISK_THREADS)

    @contextlib.asynccontextmanager
    async def lent(self, waiter: Waiter) -> AsyncIterator[Executor]:
        flow = waiter.flow
        with waiter.waiting_for("the disk"):
            async with self._shares.of(flow).lent(flow), self._lenders[flow.priority].lent(flow) as thread:
                yield thread

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown(wait=False)
