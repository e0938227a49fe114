"""Dask arrays on the devices of a dask.distributed cluster. Needs the `dask` extra.

A worker uses the server that Dask's configuration names under `clsched.server` (the variable DASK_CLSCHED__SERVER) or
that CLSCHED_SERVER names, with the commands' variables for the token and TLS. With none, it embeds one.
"""

import itertools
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
from clsched.tensor import Array, Shape, TensorInfo, normal_axes
from clsched_client import sync
from clsched_client._lazy import Lazy
from clsched_client._transport.connection import TLS

__all__ = ["relayout", "to_dask"]

_Cut = tuple[int, Any, int]  # A block along one axis, the index within it, and how many positions that gives.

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

    # Dask only picks whole blocks here. Its own slicing gets some reversed ranges wrong, and would copy on the host.
    items, cuts = spelled_out(items, array.ndim), []
    for axis, item in enumerate(item for item in items if isinstance(item, int | slice)):
        cuts.append(cut := _cut(item, array.chunks[axis]))
        array = _blocks_along(array, axis, [block for block, _, _ in cut])
    # Each axis of the source has its number for a label, and each new axis a further one.
    old, new = itertools.count(), itertools.count(array.ndim)
    labels = [next(new if item is None else old) for item in items]
    kept = [label for label, item in zip(labels, items, strict=True) if not isinstance(item, int)]
    positions = [each for axis, cut in enumerate(cuts) for each in (da.arange(len(cut), chunks=1), (axis,))]
    return da.blockwise(
        partial(_relayout_block, items=items, cuts=cuts, axes=order),
        tuple(kept[axis] for axis in order),
        *(array, tuple(range(array.ndim)), *positions),
        new_axes={label: 1 for label in kept if label >= array.ndim},
        adjust_chunks={label: tuple(size for _, _, size in cuts[label]) for label in kept if label < array.ndim},
        align_arrays=False,
        concatenate=True,
        meta=np.empty((0,) * info.ndim, info.dtype),
        token="relayout",
    )


def _blocks_along(array: Any, axis: int, blocks: list[int]) -> Any:
    bounds = [0, *itertools.accumulate(array.chunks[axis])]
    if blocks == list(range(len(bounds) - 1)):
        return array
    picked = (array[(*[slice(None)] * axis, slice(bounds[block], bounds[block + 1]))] for block in blocks)
    return da.concatenate([each.rechunk({axis: -1}) for each in picked], axis)


def to_dask(tensor: Lazy, chunks: Any = "auto") -> Any:
    """A Dask array whose blocks are read from a resident tensor or an expression.

    Workers in other processes connect to the tensor's server themselves, so for them it must be a named tensor.
    """
    meta = np.empty((0,) * tensor.ndim, tensor.dtype)
    name = f"clsched-{dask.base.tokenize(tensor, chunks)}"
    return da.from_array(_Blocks(tensor), chunks, name=name, fancy=False, meta=meta)


class _Blocks:
    """What from_array needs, with reads that work from any thread and, once pickled, from any process."""

    def __init__(self, tensor: Lazy) -> None:
        self.tensor, self.shape, self.dtype, self.ndim = tensor, tensor.shape, tensor.dtype, tensor.ndim
        self._token = dask.base.tokenize(tensor)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __getitem__(self, index: Any) -> Array:
        tensor = self.tensor
        if not isinstance(tensor, sync.Tensor) or tensor._session is None:
            if not tensor.name:
                raise InvalidArgument("to_dask takes a tensor of the synchronous client, or a named one")
            tensor = self.tensor = _client(tensor.server).attach(tensor)
        return tensor[index].read()


def _cut(item: int | slice, sizes: Sequence[int]) -> list[_Cut]:
    """The blocks along one axis that an index reads from, in the order in which it does."""
    whole = range(sum(sizes))
    span = whole[item] if isinstance(item, slice) else whole[whole[item] :][:1]
    direction = 1 if span.step > 0 else -1
    upwards = span[::direction]
    pieces: list[_Cut] = []
    for block, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        if inside := upwards[bisect_left(upwards, start) : bisect_left(upwards, end)][::direction]:
            stop = inside[-1] - start + direction
            local = slice(inside[0] - start, stop if stop >= 0 else None, span.step)
            pieces.append((block, local if isinstance(item, slice) else local.start, len(inside)))
    return pieces[::direction]


def _relayout_block(block: Array, *positions: Array, items: Any, cuts: Sequence[list[_Cut]], axes: Shape) -> Array:
    """`positions` tells which block this is along each axis."""
    local = (cut[position.item()][1] for cut, position in zip(cuts, positions, strict=True))
    index = tuple(None if item is None else next(local) for item in items)
    address = dask.config.get("clsched.server", None) or os.environ.get("CLSCHED_SERVER")
    return _client(address).tensor(block)[index].permute(axes).read()


def _client(address: str | None) -> sync.Client:
    with _connecting:
        return _connected(address)


@cache
def _connected(address: str | None) -> sync.Client:
    tls = TLS.from_environment()
    return sync.connect(address.split(",") if address else ..., token=os.environ.get("CLSCHED_TOKEN"), tls=tls)
