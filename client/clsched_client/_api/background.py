"""The one event loop on which all synchronous clients run, and the doorway to it from other threads."""

import asyncio
import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, Generic, TypeVar

from clsched.errors import InvalidArgument

T = TypeVar("T")

_THREAD_NAME = "clsched-client"
_starting = threading.Lock()


class _Call(Generic[T]):
    """A coroutine on the background loop.

    Ctrl-C can interrupt the caller between any two bytecodes, even just after it has taken a lock. So the caller's side
    takes no lock that the loop needs, and `stop` is right however far `start` got.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, T], on_end: Callable[[], None] = lambda: None) -> None:
        with _starting:
            self._loop = _loop()
        self.task: asyncio.Task[T] | None = None
        self._coroutine, self._on_end = coroutine, on_end
        self._ended = False
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        self._loop.call_soon_threadsafe(self._begin)

    def wait(self) -> None:
        # Several threads may wait, and one may be interrupted before it passes the lock on. The others then time out.
        while not self._ended:
            if self._running.acquire(timeout=1):
                self._running.release()

    def stop(self) -> None:
        """Returns only when the coroutine touches no array any more. A further Ctrl-C is raised only then."""
        interrupt = None
        while not self._ended and not sys.is_finalizing():  # By then the loop's thread has stopped for good.
            try:
                self._loop.call_soon_threadsafe(self._cancel)
                if threading.current_thread().name == _THREAD_NAME:
                    return
                self.wait()
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt

    def _begin(self) -> None:
        if not self.task:
            self.task = self._loop.create_task(self._coroutine)
            self.task.add_done_callback(self._end)

    def _cancel(self) -> None:
        self._begin()  # A task that is cancelled before its first step runs nothing.
        if self.task and not self.task.cancelling():
            self.task.cancel()

    def _end(self, task: "asyncio.Task[T]") -> None:
        try:
            self._on_end()
        finally:
            self._ended = True
            self._running.release()


class _Submitted(Future[T]):
    """`cancel` returns only when the coroutine has stopped."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        super().__init__()
        self.call: _Call[T] | None = _Call(coroutine, self._settle)

    def cancel(self) -> bool:
        if call := self.call:
            call.stop()
        return self.cancelled()

    def _settle(self) -> None:
        assert self.call and self.call.task
        task = self.call.task
        try:
            if task.cancelled():
                super().cancel()
                self.set_running_or_notify_cancel()
            elif error := task.exception():
                self.set_exception(error)
            else:
                self.set_result(task.result())
        finally:
            self.call = None  # It refers back to this future, which would keep the result until a collection.


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    future = _Submitted(coroutine)
    try:
        assert future.call
        future.call.start()
        return future
    except BaseException:
        future.cancel()
        raise


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """On KeyboardInterrupt the coroutine is cancelled."""
    if threading.current_thread().name == _THREAD_NAME:
        coroutine.close()
        raise InvalidArgument("a callback of the client cannot make a blocking call")
    call = _Call(coroutine)
    try:
        call.start()
        call.wait()
    finally:
        call.stop()
    assert call.task
    return call.task.result()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    # grpc.aio wakes all loops through one socket. Those that lose the race to read it log this, harmlessly.
    def is_harmless(record: logging.LogRecord) -> bool:
        kind = record.exc_info and record.exc_info[0]
        return kind is BlockingIOError and "PollerCompletionQueue" in str(record.msg)

    logging.getLogger("asyncio").addFilter(lambda record: not is_harmless(record))
    loop = asyncio.new_event_loop()
    threading.Thread(target=_run_for_good, args=(loop,), name=_THREAD_NAME, daemon=True).start()
    return loop


def _run_for_good(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio stops a loop when a user's callback raises one of these. The call that it belongs to reports it."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
