"""Other libraries' ways to make x[index].transpose(axes) contiguous.

Each takes the case and gives three functions: start one run, wait for all runs, and fetch the result.
"""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

Runner = tuple[Callable[[], Any], Callable[[], Any], Callable[[], np.ndarray]]
Peer = Callable[[np.ndarray, tuple[slice, ...], tuple[int, ...], bool], Runner]


def installed(gpu: bool) -> dict[str, Peer]:
    on_gpu = {"XLA": ("jax", _xla), "PyTorch": ("torch", _torch), "CuPy": ("cupy", _cupy)}
    on_cpu = {"PyTorch": ("torch", _torch), "NumPy": ("numpy", _numpy)}
    return {name: peer for name, (module, peer) in (on_gpu if gpu else on_cpu).items() if find_spec(module)}


def _numpy(x: np.ndarray, index: tuple[slice, ...], axes: tuple[int, ...], gpu: bool) -> Runner:
    view = x[index].transpose(axes)
    out = np.empty(view.shape, x.dtype)
    return lambda: np.copyto(out, view), lambda: None, lambda: out


def _cupy(x: np.ndarray, index: tuple[slice, ...], axes: tuple[int, ...], gpu: bool) -> Runner:
    import cupy

    view = cupy.asarray(x)[index].transpose(axes)
    out = cupy.empty(view.shape, x.dtype)
    return lambda: cupy.copyto(out, view), cupy.cuda.Device().synchronize, out.get


def _torch(x: np.ndarray, index: tuple[slice, ...], axes: tuple[int, ...], gpu: bool) -> Runner:
    import torch

    # PyTorch has no negative strides: it slices upwards, and flips.
    spans = [range(size)[item] for size, item in zip(x.shape, index, strict=False)]
    flipped = [axis for axis, span in enumerate(spans) if span.step < 0]
    upwards = tuple(slice(min(span[0], span[-1]), max(span[0], span[-1]) + 1, abs(span.step)) for span in spans)
    view = torch.from_numpy(x.view(f"i{x.itemsize}")).to("cuda" if gpu else "cpu")[upwards]
    results = [torch.empty(view.permute(axes).shape, dtype=view.dtype, device=view.device)]

    def run() -> None:
        if flipped:
            results[0] = view.flip(flipped).permute(axes).contiguous()
        else:
            results[0].copy_(view.permute(axes))

    return run, torch.cuda.synchronize if gpu else lambda: None, lambda: results[0].cpu().numpy()


def _xla(x: np.ndarray, index: tuple[slice, ...], axes: tuple[int, ...], gpu: bool) -> Runner:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    resident, function = jax.device_put(x), jax.jit(lambda x: x[index].transpose(axes))
    results = [function(resident)]

    def run() -> None:
        results[0] = function(resident)

    return run, lambda: results[0].block_until_ready(), lambda: np.asarray(results[0])
