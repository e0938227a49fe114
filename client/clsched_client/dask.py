"""Dask arrays on the devices of a dask.distributed cluster. Needs the `dask` extra.

A worker uses the server that Dask's configuration names under `clsched.server` (the variable DASK_CLSCHED__SERVER) or
that CLSCHED_SERVER names, with the commands' variables for the token and TLS. With none, it embeds one.
"""

import math
import os
import threading
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from clsched.errors import InvalidArgument
from clsched.graph.expression import Expression, apply
from clsched.ops import Index, Permute
from clsched.ops.slicing import spelled_out
from clsched.tensor import Array, TensorInfo, normal_axes
from clsched_client import sync
from clsched_client._connection import TLS
from clsched_client._lazy import Lazy

__all__ = ["relayout", "to_dask"]

_connecting = threading.Lock()


def relayout(array: Any, index: Any = (), axes: Sequence[int] | None = None) -> Any:
    """`array[index].transpose(axes)`, with each block sliced and permuted on a device by the worker that holds it.

    None leaves either out. Blocks keep their bounds: `rechunk` exchanges them between nodes.
    """
    if not isinstance(array, da.Array) or isinstance(array._meta, np.ma.MaskedArray):
        raise InvalidArgument("relayout takes a Dask array with no mask")
    if any(math.isnan(size) for size in array.shape):
        raise InvalidArgument("relayout: the array's chunk sizes are unknown; call compute_chunk_sizes first")
    items = Index(() if index is None else index).items
    sliced = apply(Index(items), [Expression(TensorInfo(array.shape, array.dtype))])
    order = tuple(range(sliced.info.ndim)) if axes is None else axes
    info = apply(Permute(order), [sliced]).info
    order = normal_axes(Permute(order).axes, info.ndim)
    if not info.size:
        return da.empty(info.shape, dtype=info.dtype)

    # Dask's own slicing is not used, since it gets some reversed ranges wrong and would copy on the host.
    cuts: list[list[tuple[int | None, Any, int]]] = []  # for each item: (source block, index within it, size)
    blocks = iter(array.chunks)
    for item in (items := spelled_out(items, array.ndim)):
        cuts.append([(None, None, 1)] if item is None else _cut(item, next(blocks)))
    kept = [number for number, item in enumerate(items) if not isinstance(item, int)]
    name = f"relayout-{dask.base.tokenize(array, items, order)}"
    tasks: dict[Any, Any] = {}
    for position in np.ndindex(*map(len, cuts)):
        chosen = [cut[n] for cut, n in zip(cuts, position, strict=True)]
        source = (array.name, *(block for block, _, _ in chosen if block is not None))
        step = partial(_relayout_block, index=tuple(local for _, local, _ in chosen), axes=order)
        tasks[name, *(position[kept[axis]] for axis in order)] = (step, source)
    chunks = tuple(tuple(size for _, _, size in cuts[kept[axis]]) for axis in order)
    graph = dask.highlevelgraph.HighLevelGraph.from_collections(name, tasks, dependencies=[array])  # type: ignore[list-item]
    return da.Array(graph, name, chunks, meta=np.empty((0,) * info.ndim, info.dtype))


def to_dask(tensor: Lazy, chunks: Any = "auto") -> Any:
    """A Dask array whose blocks are read from a resident tensor or an expression.

    Workers in other processes connect to the tensor's server themselves, so for them it must be a named tensor.
    """
    meta = np.empty((0,) * tensor.ndim, tensor.dtype)
    return da.from_array(
        _Blocks(tensor), chunks, name=f"clsched-{dask.base.tokenize(tensor, chunks)}", fancy=False, meta=meta
    )


class _Blocks:
    """What from_array needs, with reads that work from any thread and, once pickled, from any process."""

    def __init__(self, tensor: Lazy) -> None:
        self.tensor, self.shape, self.dtype, self.ndim = tensor, tensor.shape, tensor.dtype, tensor.ndim

    def __getitem__(self, index: Any) -> Array:
        tensor = self.tensor
        if not isinstance(tensor, sync.Tensor) or tensor._session is None:
            if not tensor.name:
                raise InvalidArgument("to_dask takes a tensor of the synchronous client, or a named one")
            tensor = self.tensor = _client(tensor.server).attach(tensor)
        return tensor[index].read()


def _cut(item: int | slice, sizes: Sequence[int]) -> list[tuple[int | None, Any, int]]:
    """The blocks along one axis that an index reads from, in the order in which it does."""
    whole = range(sum(sizes))
    span = whole[item] if isinstance(item, slice) else whole[whole[item] :][:1]
    upwards, start = span[:: 1 if span.step > 0 else -1], 0
    pieces: list[tuple[int | None, Any, int]] = []
    for block, size in enumerate(sizes):
        if inside := upwards[bisect_left(upwards, start) : bisect_left(upwards, start + size)][
            :: 1 if span.step > 0 else -1
        ]:
            stop = inside[-1] - start + (1 if span.step > 0 else -1)
            local = slice(inside[0] - start, stop if stop >= 0 else None, span.step)
            pieces.append((block, local if isinstance(item, slice) else local.start, len(inside)))
        start += size
    return pieces if span.step > 0 else pieces[::-1]


def _relayout_block(block: Array, index: tuple[Any, ...], axes: tuple[int, ...]) -> Array:
    address = dask.config.get("clsched.server", None) or os.environ.get("CLSCHED_SERVER")
    return _client(address).tensor(block)[index].permute(axes).read()


def _client(address: str | None) -> sync.Client:
    with _connecting:
        return _connected(address)


@cache
def _connected(address: str | None) -> sync.Client:
    details = [
        os.environ.get(f"CLSCHED_{name}") or None for name in ("TLS_CA", "CLIENT_CERT", "CLIENT_KEY", "SERVER_NAME")
    ]
    switched_on = os.environ.get("CLSCHED_TLS", "").lower() not in ("", "0", "false", "f", "no", "n", "off")
    tls = TLS(*details) if any(details) else switched_on
    return sync.connect(address.split(",") if address else ..., token=os.environ.get("CLSCHED_TOKEN"), tls=tls)
