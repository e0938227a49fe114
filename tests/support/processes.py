"""Servers and clients in their own processes, for long runs."""

import asyncio
import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import psutil

SPAWN = multiprocessing.get_context("spawn")


class Served(NamedTuple):
    address: str
    process: psutil.Process


@contextlib.contextmanager
def listening(*command: str, cores: Sequence[int] | None = None, **options: Any) -> Iterator[Served]:
    """Runs a Python module that prints `listening on ADDR`."""
    pin = None if cores is None else lambda: os.sched_setaffinity(0, cores)
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, preexec_fn=pin, **options
    ) as process:
        try:
            yield Served(process.stdout.readline().split()[-1], psutil.Process(process.pid))
        finally:
            process.terminate()


def server(*flags: str, **options: Any) -> contextlib.AbstractContextManager[Served]:
    return listening(
        "clsched", "serve", "--listen", "127.0.0.1:0", "--log-level", "warning", "--grace", "1", *flags, **options
    )


class Clients(ProcessPoolExecutor):
    """Processes that each run one coroutine at a time."""

    def __init__(self, count: int) -> None:
        super().__init__(count, SPAWN)
        self.manager = SPAWN.Manager()

    def __exit__(self, kind: Any, *rest: Any) -> None:
        if kind:  # the clients may be waiting for a signal that will never come
            for child in multiprocessing.active_children():
                child.kill()
        super().__exit__(kind, *rest)

    def start(self, function: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> Future[Any]:
        return self.submit(_run, function, arguments)


def _run(function: Callable[..., Coroutine[Any, Any, Any]], arguments: tuple[Any, ...]) -> Any:
    return asyncio.run(function(*arguments))


async def timed(awaitable: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = await awaitable
    return time.perf_counter() - start, result
