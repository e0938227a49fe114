"""A queue that shares service by cost: between priorities by weight, then equally between tenants and their clients."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Priority = Literal["high", "normal", "low"]

WEIGHTS = {"high": 256, "normal": 16, "low": 1}

_REMEMBERED = 256  # idle children of one level, whose credit and debt are kept


class Flow(NamedTuple):
    """The jobs that share one place in the order."""

    priority: Priority
    tenant: str
    client: str


class FairQueue(Generic[T]):
    """Start-time fair queueing at each level of a flow. Items of one flow leave in the order in which they came.

    A tenant or client that was away briefly gets back up to `credit` of what it missed, so that one which waits for
    each answer before it asks again still gets its share.
    """

    def __init__(self, credit: int, level: int = 0) -> None:
        self._credit, self._level = credit, level
        self._length = 0
        self._items: deque[tuple[T, int]] = deque()  # at the last level
        self._busy: dict[str, FairQueue[T]] = {}
        self._idle: dict[str, FairQueue[T]] = {}  # longest idle first
        self._turns: list[tuple[float, int, str]] = []  # a heap of the busy children's starts
        self._ties = itertools.count()
        self._now = 0.0  # on the children's virtual clock
        self._finish = 0.0  # of the last item served, on the parent's

    def __len__(self) -> int:
        return self._length

    def push(self, flow: Flow, item: T, cost: int) -> None:
        self._length += 1
        if self._level == len(flow):
            self._items.append((item, cost))
            return
        key = flow[self._level]
        if key not in self._busy:
            if key in self._idle:
                child = self._idle.pop(key)
                start = max(child._finish, self._now - (self._credit if self._level else 0))
            else:
                child, start = FairQueue(self._credit, self._level + 1), self._now
            self._busy[key] = child
            heapq.heappush(self._turns, (start, next(self._ties), key))
        self._busy[key].push(flow, item, cost)

    def pop(self, wanted: Callable[[T], bool]) -> tuple[T, int]:
        """The next item, and what its flow was charged: its cost, or nothing if it is no longer wanted."""
        self._length -= 1
        if self._items:
            item, cost = self._items.popleft()
            return item, cost if wanted(item) else 0
        start, _, key = heapq.heappop(self._turns)
        child = self._busy[key]
        item, cost = child.pop(wanted)
        self._now = max(self._now, start)
        child._finish = start + cost / (1 if self._level else WEIGHTS[key])
        if child._length:
            heapq.heappush(self._turns, (child._finish, next(self._ties), key))
        else:
            self._idle[key] = self._busy.pop(key)
            if len(self._idle) > _REMEMBERED:
                del self._idle[next(iter(self._idle))]
        return item, cost
