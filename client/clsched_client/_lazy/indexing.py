"""NumPy's indexing with one array of integers or bools, as a view and a take."""

from typing import Any

import numpy as np

from clsched import ops
from clsched.errors import BadIndex
from clsched.graph.expression import Expression, apply
from clsched.tensor import Array
from clsched_client._interop.arrays import as_array
from clsched_client._lazy.base import Described

_PLAIN = int, slice, type(None), type(...)


def indexed(source: Expression, index: Any) -> Expression:
    items = index if isinstance(index, tuple) else (index,)
    listed = [n for n, item in enumerate(items) if not isinstance(item, _PLAIN) and _is_array(item)]
    if not listed:
        return apply(ops.Index(index), (source,))
    if len(listed) > 1:
        raise BadIndex("index: only one item may be an array; for several, use take on one axis after another")
    picks, at = _picks(items[listed[0]]), listed[0]
    width = picks.ndim if picks.dtype == np.bool_ else 1
    basic = ops.Index((*items[:at], *[slice(None)] * width, *items[at + 1 :]))
    view = apply(basic, (source,))
    # An ellipsis before the array may stand for any number of axes, but the items after it are then all given.
    before, after = basic.items[:at], basic.items[at + width :]
    axis = view.info.ndim - width - _axes_of(after) if ... in before else _axes_of(before)
    if picks.dtype == np.bool_:
        shape = view.info.shape
        if picks.shape != shape[axis : axis + width]:
            raise BadIndex(f"index: a mask of shape {picks.shape} does not match sizes {shape[axis : axis + width]}")
        view = apply(ops.Reshape((*shape[:axis], picks.size, *shape[axis + width :])), (view,)) if width > 1 else view
        picks = np.flatnonzero(picks)
    taken = apply(ops.Take(picks, axis), (view,))
    # Beside an array, NumPy counts integers as arrays. If anything stands between those, their axes come first.
    arrays = [n for n, item in enumerate(basic.items) if isinstance(item, int) or at <= n < at + width]
    if arrays[-1] - arrays[0] < len(arrays):
        return taken
    moved = range(axis, axis + picks.ndim)
    return apply(ops.Permute([*moved, *(a for a in range(taken.info.ndim) if a not in moved)]), (taken,))


def _is_array(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or bool(getattr(item, "ndim", 0))


def _picks(item: Any) -> Array:
    if isinstance(item, Described):
        cure = "use np.where to keep the shape, or read the index first"
        raise BadIndex(f"index: an array of indices must be on the host, where the result's shape is known; {cure}")
    picks = np.asarray(as_array(item))
    if picks.dtype.kind not in "biu" and (picks.size or isinstance(item, np.ndarray)):
        raise BadIndex(f"index: an array of indices must hold integers or bools, not {picks.dtype}")
    return picks if picks.dtype.kind in "biu" else picks.astype(np.int64)


def _axes_of(items: tuple[Any, ...]) -> int:
    return sum(not isinstance(item, int) for item in items)
