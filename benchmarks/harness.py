"""What the service's benchmarks share: servers and clients in their own processes, and their report."""

import asyncio
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import psutil

from clsched_client import TLS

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


@contextlib.contextmanager
def tls_server(*flags: str) -> Iterator[tuple[Served, TLS]]:
    import trustme

    with tempfile.NamedTemporaryFile() as pem:
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem.name)
        with server("--tls-cert", pem.name, "--tls-key", pem.name, *flags) as served:
            yield served, TLS(authority.cert_pem.bytes())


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


def noise(shape: tuple[int, ...], dtype: Any = np.uint8, seed: int | None = None) -> np.ndarray:
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    words = np.random.default_rng(seed).bit_generator.random_raw(-(-nbytes // 8))
    return words.view(np.uint8)[:nbytes].view(dtype).reshape(shape)


def check(result: np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(result, expected):
        raise SystemExit("a result was wrong")


async def timed(awaitable: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = await awaitable
    return time.perf_counter() - start, result


async def medians(runs: dict[str, Callable[[], Awaitable[Any]]], rounds: int) -> dict[str, float]:
    """The runs take turns, so that a noisy moment falls on all of them. The first round is left out."""
    seconds = [{name: (await timed(run()))[0] for name, run in runs.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(times[name] for times in seconds[1:]) for name in runs}


def report(measure: str, figure: str, baseline: str = "", ratio: float | None = None) -> None:
    print(f"{measure:58} {figure:>14}   {baseline}{'' if ratio is None else f'   ratio {ratio:.2f}'}", flush=True)
