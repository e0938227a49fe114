"""Running coroutines side by side, with none left behind."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Executor
from typing import Any, Generic, TypeVar

F = TypeVar("F", bound="asyncio.Future[Any]")
K = TypeVar("K")
T = TypeVar("T")

_TICKS_PER_TIMEOUT = 20


def abandonable(future: F) -> F:
    """For a future whose awaiters may all leave. Its error is then not worth a log."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like a TaskGroup, but raises the first error itself. On an error or a cancellation, the others end first.

    A cancellation wins over an error, even if it comes while the others are ending.
    """
    pending = list(coroutines)
    if len(pending) < 2:
        return [await pending[0]] if pending else []
    tasks = [asyncio.create_task(coroutine) for coroutine in pending]
    results = abandonable(asyncio.gather(*tasks))
    try:
        # Awaiting `results` itself would hand a cancellation to the tasks, which could turn it into something else.
        await asyncio.wait([results])
        return results.result()
    except BaseException:
        for task in tasks:
            task.cancel()
        await wait_out(asyncio.gather(*tasks, return_exceptions=True))
        raise
    finally:
        tasks.clear()  # See `outcome`.
        del results


class Background(set["asyncio.Future[Any]"]):
    """The work that nobody awaits, until it is done. The event loop itself keeps no task alive."""

    def start(self, work: Awaitable[Any]) -> None:
        self.add(future := asyncio.ensure_future(work))
        future.add_done_callback(self.discard)


class Budget:
    """Callers get their bytes in order of arrival. One that needs over the limit gets them when nothing is held."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held_bytes = limit, 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def reserve(self, nbytes: int) -> None:
        """Pair with `release`, unless it raises."""
        if not self._waiting and self._fits(nbytes):
            self.held_bytes += nbytes
            return
        self._waiting.append(entry := (nbytes, asyncio.get_running_loop().create_future()))
        try:
            await entry[1]
        except asyncio.CancelledError:
            self.release(0 if entry[1].cancelled() else nbytes)
            raise

    def release(self, nbytes: int) -> None:
        self.held_bytes -= nbytes
        while self._waiting and ((first := self._waiting[0])[1].cancelled() or self._fits(first[0])):
            if not self._waiting.popleft()[1].cancelled():
                self.held_bytes += first[0]
                first[1].set_result(None)

    def _fits(self, nbytes: int) -> bool:
        return not self.held_bytes or self.held_bytes + nbytes <= self.limit


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int) -> None:
    """Works on so many items at a time, which begin in order."""
    left = iter(items)

    async def worker(first_item: T) -> None:
        for item in itertools.chain([first_item], left):
            await work(item)

    await together(map(worker, itertools.islice(left, at_once)))


async def first(coroutines: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Runs them until one returns or raises. The others end before this does."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await wait_out(asyncio.gather(*tasks, return_exceptions=True))
    for task in tasks:
        if task in done:
            task.result()


async def in_thread(function: Callable[[], T], thread: Executor | None = None) -> T:
    """For a function that uses the caller's memory: a cancellation takes effect only when it has returned."""
    return await outcome(asyncio.get_running_loop().run_in_executor(thread, function))


async def outcome(future: "asyncio.Future[T]") -> T:
    """The future's result. A cancellation takes effect only when it is done."""
    try:
        await wait_out(abandonable(future))
        return future.result()
    finally:
        # The future holds its error, which holds this frame. Such a cycle would keep all that the callers' frames hold,
        # a refused tensor's files for one, until the garbage collector comes by.
        del future


async def wait_out(future: "asyncio.Future[Any]") -> None:
    """Waits until the future is done. If the caller is cancelled meanwhile, that takes effect only then."""
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        raise asyncio.CancelledError


@contextlib.asynccontextmanager
async def peer_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but in ticks of a timer, so that a pause of this loop is not held against the peer."""
    async with asyncio.timeout(None) as scope:
        with contextlib.closing(_Countdown(scope, seconds / _TICKS_PER_TIMEOUT)):
            yield


class _Countdown:
    def __init__(self, scope: asyncio.Timeout, tick_seconds: float) -> None:
        self._scope, self._tick_seconds = scope, tick_seconds
        self._tick(_TICKS_PER_TIMEOUT)

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self, left: int) -> None:
        if left:
            self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick, left - 1)
        else:
            self._scope.reschedule(0)


class SharedCalls(Generic[K, T]):
    """Callers with one key share a call. It begins after they have asked, so it misses nothing that came before."""

    def __init__(self, function: Callable[[K], Awaitable[T]]) -> None:
        self._function = function
        self._running: dict[K, asyncio.Task[T]] = {}
        self._next: dict[K, asyncio.Task[T]] = {}

    async def __call__(self, key: K) -> T:
        if key not in self._next:
            self._next[key] = abandonable(asyncio.create_task(self._run(key)))
        return await asyncio.shield(self._next[key])

    async def _run(self, key: K) -> T:
        if key in self._running:
            await asyncio.wait([self._running[key]])
        self._running[key] = self._next.pop(key)
        try:
            return await self._function(key)
        finally:
            del self._running[key]
