"""Many small reads of one tensor that differ only in where they start, as one job with one launch.

Its graph depends only on the reads' shape and number. Their offsets are its parameters, so the server plans it once.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import numpy as np

from clsched.errors import Error, without_frames
from clsched.fairness import Priority
from clsched.graph.expression import Expression, flatten
from clsched.limits import KIB
from clsched.ops import Restride, Selection, Take
from clsched.tensor import Array, TensorInfo
from clsched.view import View, coalesce
from clsched_client._transport.encoding import Work
from clsched_client._transport.leaves import Handle
from clsched_client._transport.values import Options

_Key = tuple[Priority, Handle, Hashable]

_MAX_READ_BYTES = 16 * KIB
_FEWEST, _MOST = 8, 64  # fewer are cheaper as jobs of their own, whose plan is cached


class _Group:
    def __init__(self, source: Expression, view: View, priority: Priority) -> None:
        self.source, self.view, self.priority = source, view, priority
        self.offsets: list[int] = []
        self.rows: list[asyncio.Future[Array | None]] = []
        self.task: asyncio.Task[None] | None = None
        self.waiting = 0


class Gatherer:
    def __init__(self, route: Callable[[Work], Awaitable[object]]) -> None:
        self._route = route
        self._open: dict[_Key, _Group | None] = {}  # for this turn of the event loop

    def key(self, work: Work) -> _Key | None:
        """The key of a read's group. One that is alone, or the first of its kind in this turn, is never delayed."""
        flat, (read, *others), sinks, options = work
        if not isinstance(handle := flat.leaves[0].source, Handle) or handle.jobs < 2 or handle.made_from is not None:
            return None
        is_watched = options.on_times is not None or options.progress is not None
        if others or not isinstance(sinks[0], np.ndarray) or is_watched:
            return None
        if options.device is not None or options.traceparent:
            return None
        if not isinstance(read.op, Restride) or not 0 < read.info.nbytes <= _MAX_READ_BYTES:
            return None
        if read.operands[0].source is not handle:
            return None
        if (key := (options.priority, handle, read.op.selection.view[:2])) in self._open:
            return key
        if not self._open:
            asyncio.get_running_loop().call_soon(self._close_all)
        self._open[key] = None
        return None

    async def read(self, key: _Key, work: Any) -> bool:
        """Fills the one sink, or gives False if too few others came."""
        (source,), view, (out,) = work.outputs[0].operands, work.outputs[0].op.selection.view, work.sinks
        group = self._open[key] = self._open[key] or _Group(source, view, key[0])
        group.offsets.append(view.offset)
        group.rows.append(future := asyncio.get_running_loop().create_future())
        group.waiting += 1
        if len(group.rows) == _MOST:
            self._open[key] = None
            self._close(group)
        try:
            if (row := await future) is not None:
                out[...] = row.reshape(out.shape)
            return row is not None
        finally:
            group.waiting -= 1
            if group.task and not group.waiting:
                group.task.cancel()

    def _close_all(self) -> None:
        groups, self._open = self._open.values(), {}
        for group in filter(None, groups):
            self._close(group)

    def _close(self, group: _Group) -> None:
        if group.waiting >= _FEWEST:
            group.task = asyncio.create_task(self._fetch(group))
        else:
            _give(group, [None] * len(group.rows))

    async def _fetch(self, group: _Group) -> None:
        """The view at every possible offset is itself a view, from which `take` picks the wanted ones."""
        (view,), dtype = coalesce(group.view), group.source.info.dtype
        first, count = view.offset - view.extent().start, group.source.info.size - len(view.extent()) + 1
        sliding = View((count, *view.shape), (1, *view.strides), first)
        selection = Selection(sliding, sliding.shape, None)
        windows = Expression(TensorInfo(sliding.shape, dtype), Restride(selection), (group.source,))
        rows = np.empty((len(group.offsets), *view.shape), dtype)
        picked = Expression(TensorInfo(rows.shape, dtype), Take(np.subtract(group.offsets, first)), (windows,))
        try:
            await self._route(Work(flatten([picked]), [picked], [rows], Options(priority=group.priority)))
            _give(group, rows.reshape(len(rows), -1))
        except Error as error:  # Each read then gets the error that is its own, or succeeds after all.
            for future in group.rows if error.reason == "CANCELLED_BY_REQUEST" else ():
                if not future.done():
                    future.set_exception(without_frames(error))
        finally:
            _give(group, [None] * len(group.rows))


def _give(group: _Group, rows: Any) -> None:
    for future, row in zip(group.rows, rows, strict=True):
        if not future.done():
            future.set_result(row)
