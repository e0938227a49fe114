"""The one event loop on which all synchronous clients run, and the doorway to it from other threads."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from clsched.errors import InvalidArgument

T = TypeVar("T")

_THREAD_NAME = "clsched-client"
_starting = threading.Lock()


class Call(Future[T]):
    """A coroutine on the background loop. `cancel` returns only when it has stopped, and touches no array any more."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        super().__init__()
        with _starting:
            self._loop = _loop()
        self._stopped = threading.Event()
        self._loop.call_soon_threadsafe(self._start, coroutine)

    def cancel(self) -> bool:
        if not self.done():
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            if threading.current_thread().name != _THREAD_NAME:
                self._stopped.wait()
        return self.cancelled()

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(coroutine)
        self._task.add_done_callback(self._finish)

    def _finish(self, task: "asyncio.Task[T]") -> None:
        if task.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()
        elif error := task.exception():
            self.set_exception(error)
        else:
            self.set_result(task.result())
        self._stopped.set()


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """On KeyboardInterrupt the coroutine is cancelled."""
    if threading.current_thread().name == _THREAD_NAME:
        coroutine.close()
        raise InvalidArgument("a callback of the client cannot make a blocking call")
    call = Call(coroutine)
    try:
        return call.result()
    finally:
        call.cancel()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    # grpc.aio wakes all loops through one socket. Those that lose the race to read it log this, harmlessly.
    logging.getLogger("asyncio").addFilter(
        lambda record: (
            not (
                record.exc_info and record.exc_info[0] is BlockingIOError and "PollerCompletionQueue" in str(record.msg)
            )
        )
    )
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop
