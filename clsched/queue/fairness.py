"""A queue that shares service by cost: between priorities by weight, then equally between tenants and their clients."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Priority = Literal["high", "normal", "low"]

WEIGHTS = {"high": 256, "normal": 16, "low": 1}

_REMEMBERED = 256  # How many idle children of one level keep their credit or debt.


class Flow(NamedTuple):
    """The jobs that share one place in the order."""

    priority: Priority
    tenant: str
    client: str


class FairQueue(Generic[T]):
    """Start-time fair queueing at each level of a flow. Items of one flow leave in the order in which they came.

    Each child has a start on a virtual clock, which moves on by the cost of what the child is served. The child with
    the earliest start goes next. A tenant or client that was away gets back up to `credit` of what it missed, so that
    one which waits for each answer before it asks again still gets its share.
    """

    def __init__(self, credit: int, level: int = 0) -> None:
        self._credit, self._level = credit, level
        self._length = 0
        self._items: deque[tuple[T, int]] = deque()  # Only the last level has any.
        self._busy: dict[str, FairQueue[T]] = {}
        self._idle: dict[str, FairQueue[T]] = {}  # The longest idle comes first.
        self._turns: list[tuple[int, int, str]] = []  # A heap of the busy children's starts.
        self._ties = itertools.count()
        self._now = 0  # The latest start that was served, on the children's clock.
        self._finish = 0  # The end of this queue's last item, on its parent's clock.

    def __len__(self) -> int:
        return self._length

    def push(self, flow: Flow, item: T, cost: int) -> None:
        self._length += 1
        if self._level == len(flow):
            self._items.append((item, cost))
            return
        key = flow[self._level]
        if key not in self._busy:
            # A newcomer, or a priority that was idle, is owed the least possible: its first item goes next.
            start = self._now - 1
            if key in self._idle:
                child = self._idle.pop(key)
                start = max(child._finish, start - (self._credit if self._level else 0))
            else:
                child = FairQueue(self._credit, self._level + 1)
            self._busy[key] = child
            heapq.heappush(self._turns, (start, next(self._ties), key))
        self._busy[key].push(flow, item, cost)

    def peek(self) -> tuple[T, bool]:
        """The next item, and whether its flow is owed service: it has had less than those that never left."""
        if self._items:
            return self._items[0][0], False
        start, _, key = self._turns[0]
        item, owed = self._busy[key].peek()
        return item, owed or start < self._now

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
        child._finish = start + cost * (1 if self._level else WEIGHTS["high"] // WEIGHTS[key])
        if child._length:
            heapq.heappush(self._turns, (child._finish, next(self._ties), key))
        else:
            self._idle[key] = self._busy.pop(key)
            if len(self._idle) > _REMEMBERED:
                del self._idle[next(iter(self._idle))]
        return item, cost
