"""What the service's benchmarks share: data, timing and their report."""

import contextlib
import statistics
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np

from clsched_client import TLS
from tests.support.processes import SPAWN, Clients, Served, listening, server, timed

__all__ = [
    "SPAWN",
    "Clients",
    "Served",
    "check",
    "listening",
    "medians",
    "noise",
    "report",
    "server",
    "timed",
    "tls_server",
]


@contextlib.contextmanager
def tls_server(*flags: str) -> Iterator[tuple[Served, TLS]]:
    import trustme

    with tempfile.NamedTemporaryFile() as pem:
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem.name)
        with server("--tls-cert", pem.name, "--tls-key", pem.name, *flags) as served:
            yield served, TLS(authority.cert_pem.bytes())


def noise(shape: tuple[int, ...], dtype: Any = np.uint8, seed: int | None = None) -> np.ndarray:
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    words = np.random.default_rng(seed).bit_generator.random_raw(-(-nbytes // 8))
    return words.view(np.uint8)[:nbytes].view(dtype).reshape(shape)


def check(result: np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(result, expected):
        raise SystemExit("a result was wrong")


async def medians(runs: dict[str, Callable[[], Awaitable[Any]]], rounds: int) -> dict[str, float]:
    """The runs take turns, so that a noisy moment falls on all of them. The first round is left out."""
    seconds = [{name: (await timed(run()))[0] for name, run in runs.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(times[name] for times in seconds[1:]) for name in runs}


def report(measure: str, figure: str, baseline: str = "", ratio: float | None = None) -> None:
    print(f"{measure:58} {figure:>14}   {baseline}{'' if ratio is None else f'   ratio {ratio:.2f}'}", flush=True)
