"""Running coroutines side by side, with none left behind."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like a TaskGroup, but raises the first error itself. On an error or a cancellation, the others end first."""
    pending = list(coroutines)
    if len(pending) == 1:
        return [await pending[0]]
    tasks = [asyncio.create_task(coroutine) for coroutine in pending]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await wait_out(asyncio.gather(*tasks, return_exceptions=True))
        raise


async def wait_out(future: "asyncio.Future[Any]") -> None:
    """Waits until the future is done, however often the caller is cancelled meanwhile."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])
