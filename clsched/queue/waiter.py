"""Whose turn a job takes in each queue, and what it waits for."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from clsched.fairness import Flow

Cause = Literal["memory", "planning", "a build", "the disk", "its reader", "its sender", "its turn"]


class Waiter:
    """A job, or a call that changes the store, as all that it waits for sees it."""

    __slots__ = ("causes", "flow")

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.causes: list[Cause] = []
        """Each of its tiles may have one. The oldest comes first."""

    @contextlib.contextmanager
    def waiting_for(self, cause: Cause) -> Iterator[None]:
        self.causes.append(cause)
        try:
            yield
        finally:
            self.causes.remove(cause)
