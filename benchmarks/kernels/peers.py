"""Other libraries' ways to compute a case.

Each takes the source and the case's call, and gives three functions: start one run, wait for all runs, and fetch the
result. One that cannot do a case raises.
"""

import itertools
import math
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from clsched.tensor import DTYPES


class Call(NamedTuple):
    """x[index].transpose(axes).op(**args), made contiguous."""

    index: tuple[slice, ...]
    axes: tuple[int, ...]
    op: str | None
    args: dict[str, Any]


Runner = tuple[Callable[[], Any], Callable[[], Any], Callable[[], np.ndarray]]
Peer = Callable[[np.ndarray, Call, bool], Runner]


def installed(gpu: bool) -> dict[str, Peer]:
    on_gpu = {
        "XLA": ("jax", _xla),
        "torch.compile": ("torch", partial(_torch, compiled=True)),
        "PyTorch": ("torch", _torch),
        "CuPy": ("cupy", _cupy),
    }
    on_cpu = {"PyTorch": ("torch", _torch), "NumPy": ("numpy", _numpy), "TensorStore": ("tensorstore", _tensorstore)}
    return {name: peer for name, (module, peer) in (on_gpu if gpu else on_cpu).items() if find_spec(module)}


def array_program(xp: Any, x: Any, op: str, args: dict[str, Any]) -> Any:
    """The operator as a user of NumPy, CuPy or JAX would write it."""
    if op == "astype":
        return x.astype(DTYPES[args["dtype"]])
    if op == "rescale":
        dtype = DTYPES[args["dtype"]]
        y = x.astype(np.float32) * xp.asarray(args["scale"], np.float32) + xp.asarray(args["offset"], np.float32)
        return (xp.clip(xp.rint(y), np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else y).astype(
            dtype
        )
    if op == "histogram":
        return xp.histogram(x, args["bins"], tuple(args["range"]))[0].astype(np.int64)
    if op == "mean" and x.dtype.kind in "iu":  # JAX gives float32 for small integers, and the others float64.
        return xp.mean(x, args["axis"]).astype(np.float64, copy=False)
    if op != "downsample":
        return getattr(xp, op)(x, args["axis"])
    factors, method, integer = args["factors"], args["method"], x.dtype.kind in "iu"
    widths = [(0, -size % factor) for size, factor in zip(x.shape, factors, strict=True)]
    padded = xp.pad(x, widths, "constant" if method == "mean" else "edge") if np.any(widths) else x
    if xp is np:  # It is many times faster over whole slices than over short axes.
        for axis, factor in enumerate(factors):
            first, *others = (padded[(*[slice(None)] * axis, slice(n, None, factor))] for n in range(factor))
            padded = first.astype(np.int32 if method == "mean" and integer else x.dtype, copy=bool(others))
            for other in others:
                {"mean": np.add, "max": np.maximum, "min": np.minimum}[method](padded, other, out=padded)
        reduced = padded
    else:
        blocks = padded.reshape(_block_shape(padded.shape, factors))
        inner = tuple(range(1, blocks.ndim, 2))
        reduced = blocks.astype(np.float32).sum(inner) if method == "mean" else getattr(blocks, method)(inner)
    if method != "mean":
        return reduced
    mean = reduced / math.prod(xp.asarray(counts) for counts in _block_counts(x.shape, factors))
    return (xp.rint(mean) if integer else mean).astype(x.dtype)


def _block_shape(shape: tuple[int, ...], factors: list[int]) -> list[int]:
    return list(itertools.chain(*((size // factor, factor) for size, factor in zip(shape, factors, strict=True))))


def _block_counts(shape: tuple[int, ...], factors: list[int]) -> list[np.ndarray]:
    """For each axis, how many positions each block has along it."""
    counts = [np.minimum(n - np.arange(0, n if n % f else 1, f), f) for n, f in zip(shape, factors, strict=True)]
    return [each.astype(np.float32) for each in np.ix_(*counts)]


def repeating(function: Callable[[], Any], wait: Callable[[Any], Any], fetch: Callable[[Any], np.ndarray]) -> Runner:
    results = [function()]

    def run() -> None:
        results[0] = function()

    return run, lambda: wait(results[0]), lambda: fetch(results[0])


def _eager(xp: Any, x: Any, call: Call) -> Callable[[], Any]:
    view = x[call.index].transpose(call.axes)
    if call.op:
        return lambda: xp.asarray(array_program(xp, view, call.op, call.args), order="C")
    out = xp.empty(view.shape, x.dtype)
    return lambda: xp.copyto(out, view) or out


def _numpy(x: np.ndarray, call: Call, gpu: bool) -> Runner:
    return repeating(_eager(np, x, call), id, np.asarray)


def _cupy(x: np.ndarray, call: Call, gpu: bool) -> Runner:
    import cupy

    return repeating(_eager(cupy, cupy.asarray(x), call), lambda _: cupy.cuda.Device().synchronize(), cupy.asnumpy)


def _tensorstore(x: np.ndarray, call: Call, gpu: bool) -> Runner:
    import tensorstore

    if call.op != "downsample":
        raise NotImplementedError
    view = tensorstore.downsample(tensorstore.array(x, copy=False), call.args["factors"], call.args["method"])
    return repeating(lambda: view.read().result(), id, np.asarray)


def _xla(x: np.ndarray, call: Call, gpu: bool) -> Runner:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    def program(x: Any) -> Any:
        view = x[call.index].transpose(call.axes)
        return array_program(jax.numpy, view, call.op, call.args) if call.op else view

    jax.config.update("jax_enable_x64", True)
    return repeating(partial(jax.jit(program), jax.device_put(x)), lambda y: y.block_until_ready(), np.asarray)


def _torch(x: np.ndarray, call: Call, gpu: bool, compiled: bool = False) -> Runner:
    import torch

    # PyTorch has no negative strides: it slices upwards, and flips.
    spans = [range(size)[item] for size, item in zip(x.shape, call.index, strict=False)]
    flipped = [axis for axis, span in enumerate(spans) if span.step < 0]
    upwards = tuple(slice(min(span[0], span[-1]), max(span[0], span[-1]) + 1, abs(span.step)) for span in spans)
    source = torch.from_numpy(x.view(f"i{x.itemsize}")).to("cuda" if gpu else "cpu")
    operator = _torch_operator(torch, x, call, source.device) if call.op else lambda view: view

    def program(source: Any) -> Any:
        view = source[upwards].flip(flipped) if flipped else source[upwards]
        return operator(view.permute(call.axes)).contiguous()

    if compiled:
        torch.compiler.reset()
        program = torch.compile(program, dynamic=False)
    source = source.view(getattr(torch, x.dtype.name)) if call.op else source
    wait = (lambda _: torch.cuda.synchronize()) if gpu else id
    return repeating(partial(program, source), wait, lambda y: y.reshape(-1).view(torch.uint8).cpu().numpy())


def _torch_operator(torch: Any, source: np.ndarray, call: Call, device: Any) -> Callable[[Any], Any]:
    """It has few kernels for uint16, so reductions widen first, which torch.compile fuses."""
    op, args, integer = call.op, call.args, source.dtype.kind in "iu"
    own = getattr(torch, source.dtype.name)
    wide = torch.int32 if source.dtype == np.uint16 else own
    if op == "astype":
        return lambda x: x.to(getattr(torch, args["dtype"]))
    if op == "rescale":
        scale, offset = (torch.tensor(args[name], device=device) for name in ("scale", "offset"))
        dtype = getattr(torch, args["dtype"])
        if dtype.is_floating_point:
            return lambda x: (x.float() * scale + offset).to(dtype)
        limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return lambda x: (x.float() * scale + offset).round().clamp(*limits).to(dtype)
    if op == "histogram":
        return lambda x: torch.histc(x.to(torch.int32) if integer else x, args["bins"], *args["range"]).long()
    if op != "downsample":
        axes = tuple(range(source.ndim)) if args["axis"] is None else args["axis"]
        if op in ("min", "max"):
            return lambda x: getattr(x.to(wide), f"a{op}")(axes).to(own)
        return lambda x: getattr(x, op)(
            axes, dtype=(torch.float64 if op == "mean" else torch.int64) if integer else own
        )
    factors, method = args["factors"], args["method"]
    widths = [n for size, factor in zip(source.shape[::-1], factors[::-1], strict=True) for n in (0, -size % factor)]
    counts = [torch.tensor(each, device=device) for each in _block_counts(source.shape, factors)]
    filler = 0 if method == "mean" else getattr(np.iinfo(source.dtype), "min" if method == "max" else "max")

    def downsample(x: Any) -> Any:
        padded = torch.nn.functional.pad(x.to(wide), widths, value=filler)
        blocks, inner = padded.reshape(_block_shape(padded.shape, factors)), tuple(range(1, 2 * x.ndim, 2))
        if method != "mean":
            return getattr(blocks, f"a{method}")(inner).to(own)
        mean = blocks.float().sum(inner) / math.prod(counts)
        return (mean.round() if integer else mean).to(own)

    return downsample
