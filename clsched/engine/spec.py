"""What goes into the engine: a job's description."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from clsched.engine.endpoint import Sink, Source
from clsched.graph.graph import Node
from clsched.queue.fairness import Priority
from clsched.store.clients import Client


class Recipe(NamedTuple):
    """A graph's nodes and outputs, not yet built. Building them can take far more time and memory than they came in."""

    build: Callable[[], Sequence[Node]]
    """It may be called on any thread, or not at all."""
    outputs: tuple[int, ...]
    node_count: int
    argument_bytes: int
    """The size of the nodes' arguments, at a byte or more for each index."""
    key: Hashable = None
    """If it has one, that is equal only for recipes whose nodes are equal."""


class JobSpec(NamedTuple):
    client: Client
    recipe: Recipe
    sources: Sequence[Source]
    """One for each input of the graph."""
    sinks: Sequence[Sink]
    """One for each output."""
    priority: Priority = "normal"
    timeout_seconds: float | None = None
    device: str = ""
    """A device's position, kind or part of its name."""
    id: int | None = None
    """The client's own number for the job."""
    request_bytes: int = 0
    """The host memory that the recipe and the sources hold."""
    dry_run: bool = False
    """Whether the job ends once it has been checked and planned."""
    on_progress: Callable[[int, int], None] | None = None
    """It is called as tiles finish, with the work done and in all."""
