"""A queue that shares service by cost: by weight between priorities and then tenants, and equally between clients."""

import heapq
import itertools
from collections import deque
from typing import Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Priority = Literal["high", "normal", "low"]

MAX_WEIGHT = 10_000

_WEIGHTS = {"high": 256, "normal": 16, "low": 1}
_TICKS = 1 << 24  # A unit of cost takes this long on a virtual clock, at a weight of 1.
_REMEMBERED = 256  # How many idle children of one level keep their credit or debt.


class Flow(NamedTuple):
    """The jobs that share one place in the order."""

    priority: Priority
    tenant: str
    client: str
    weight: int = 1
    """The tenant's."""

    def outranks(self, other: "Flow") -> bool:
        return _WEIGHTS[self.priority] > _WEIGHTS[other.priority]


def virtual_time(cost: int, weight: int) -> int:
    return cost * _TICKS // weight


class FairQueue(Generic[T]):
    """Start-time fair queueing at each level of a flow. Items of one flow leave in the order in which they came.

    Each child has a start on a virtual clock, which moves on by the cost of what it is served over its weight. The
    child with the earliest start goes next. A tenant or client that was away gets back up to `credit` of what it
    missed, so that one which waits for each answer before it asks again still gets its share.
    """

    def __init__(self, credit: int, level: int = 0) -> None:
        self._credit, self._level = credit, level
        self._length, self._weight = 0, 1
        self._items: deque[tuple[T, int]] = deque()  # Only the last level has any.
        self._busy: dict[str, FairQueue[T]] = {}
        self._idle: dict[str, FairQueue[T]] = {}  # The longest idle comes first.
        self._turns: list[tuple[int, int, str]] = []  # A heap of the busy children's starts.
        self._ties = itertools.count()
        self._now = 0  # The latest start that was served, on the children's clock.
        self._finish = 0  # The end of this queue's last item, on its parent's clock.

    def __len__(self) -> int:
        return self._length

    def push(self, flow: Flow, item: T, cost: int) -> bool:
        """Gives whether the flow had no items, and so whether the next item may now be another."""
        queue = self
        for key, weight in (flow.priority, _WEIGHTS[flow.priority]), (flow.tenant, flow.weight), (flow.client, 1):
            queue._length += 1
            queue = queue._busy[key] if key in queue._busy else queue._activate(key, weight)
            queue._weight = weight
        queue._length += 1
        queue._items.append((item, cost))
        return queue._length == 1

    def peek(self) -> tuple[T, bool]:
        """The next item, and whether its flow is owed service: it has had less than those that never left."""
        queue, owed = self, False
        while not queue._items:
            start, _, key = queue._turns[0]
            owed = owed or start < queue._now
            queue = queue._busy[key]
        return queue._items[0][0], owed

    def pop(self, *, charged: bool = True) -> T:
        """The next item. Its flow is not charged for one that is dropped."""
        return self._pop(charged)[0]

    def _pop(self, charged: bool) -> tuple[T, int]:
        self._length -= 1
        if self._items:
            item, cost = self._items.popleft()
            return item, cost * charged
        start, _, key = self._turns[0]
        child = self._busy[key]
        item, cost = child._pop(charged)
        if start > self._now:
            self._now = start
        child._finish = start + virtual_time(cost, child._weight)
        if child._length:
            heapq.heapreplace(self._turns, (child._finish, next(self._ties), key))
        else:
            heapq.heappop(self._turns)
            self._idle[key] = self._busy.pop(key)
            if len(self._idle) > _REMEMBERED:
                del self._idle[next(iter(self._idle))]
        return item, cost

    def _activate(self, key: str, weight: int) -> "FairQueue[T]":
        # A newcomer, or a priority that was idle, is owed the least possible: its first item goes next.
        start = self._now - 1
        if key in self._idle:
            child = self._idle.pop(key)
            start = max(child._finish, start - (virtual_time(self._credit, weight) if self._level else 0))
        else:
            child = FairQueue(self._credit, self._level + 1)
        self._busy[key] = child
        heapq.heappush(self._turns, (start, next(self._ties), key))
        return child
