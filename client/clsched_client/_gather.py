"""Many small reads of one tensor that differ only in where they start, as one job with one launch.

A job costs a server some hundreds of microseconds however little it moves, which is what limits row look-ups.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import numpy as np

from clsched.errors import Error
from clsched.graph.expression import Expression
from clsched.limits import KIB
from clsched.ops import Restride, Selection, Take
from clsched.tensor import Array, TensorInfo
from clsched.view import View, coalesce
from clsched_client._leaves import Handle
from clsched_client._values import Options, Priority

Run = Callable[[list[Expression], list[Array], Options], Awaitable[Any]]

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
    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: dict[Hashable, _Group | None] = {}  # for this turn of the event loop

    def takes(self, read: Expression, priority: Priority) -> Hashable | None:
        """The key of the read's group, unless it is the first of its kind in this turn. That one is never delayed."""
        if not isinstance(read.op, Restride) or not 0 < read.info.nbytes <= _MAX_READ_BYTES:
            return None
        if not isinstance(handle := read.operands[0].source, Handle):
            return None
        if (key := (handle, priority, *read.op.selection.view[:2])) in self._open:
            return key
        if not self._open:
            asyncio.get_running_loop().call_soon(self._close_all)
        self._open[key] = None
        return None

    async def read(self, key: Hashable, read: Expression, out: Array, priority: Priority) -> bool:
        """Fills `out`, or gives False if too few others came."""
        (source,), view = read.operands, read.op.selection.view  # type: ignore[union-attr]
        group = self._open[key] = self._open[key] or _Group(source, view, priority)
        group.offsets.append(view.offset)
        group.rows.append(future := asyncio.get_running_loop().create_future())
        group.waiting += 1
        if len(group.rows) == _MOST:
            self._open[key] = None
            self._close(group)
        source.source.count(jobs=1)
        try:
            if (row := await future) is not None:
                out[...] = row.reshape(out.shape)
            return row is not None
        finally:
            source.source.count(jobs=-1)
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
        (view,), dtype, first = coalesce(group.view), group.source.info.dtype, min(group.offsets)
        sliding = View((max(group.offsets) - first + 1, *view.shape), (1, *view.strides), first)
        windows = Expression(
            TensorInfo(sliding.shape, dtype), Restride(Selection(sliding, sliding.shape, None)), (group.source,)
        )
        rows = np.empty((len(group.offsets), *view.shape), dtype)
        picked = Expression(TensorInfo(rows.shape, dtype), Take(np.subtract(group.offsets, first)), (windows,))
        try:
            await self._run([picked], [rows], Options(priority=group.priority))
            _give(group, rows.reshape(len(rows), -1))
        except Error:  # each read then gets the error that is its own, or succeeds after all
            pass
        finally:
            _give(group, [None] * len(group.rows))


def _give(group: _Group, rows: Any) -> None:
    for future, row in zip(group.rows, rows, strict=True):
        if not future.done():
            future.set_result(row)
