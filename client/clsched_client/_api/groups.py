"""Tensors that belong together, as those of a checkpoint do: they share a prefix, and are best on one server."""

import asyncio
import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from google.protobuf.message import Message

from clsched.errors import Unavailable, name_taken
from clsched.graph.expression import Expression, flatten, replaced
from clsched.labels import NO_LABELS
from clsched.tasks import Background, abandonable, together
from clsched.wire import clsched_pb2 as pb
from clsched_client._interop.arrays import AnyArray
from clsched_client._transport.dispatch import Dispatcher, within
from clsched_client._transport.encoding import Keep
from clsched_client._transport.jobs import sparing_inputs
from clsched_client._transport.leaves import Handle, in_use
from clsched_client._transport.retry import retry
from clsched_client._transport.servers import Server
from clsched_client._transport.values import Options

T = TypeVar("T")


class Groups:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._servers, self._handles = dispatcher, dispatcher.servers, dispatcher.handles
        self._snapshots = Background()

    async def listed(self, prefix: str) -> list[Expression]:
        """The tensors whose names begin so, on every server that answers."""

        async def ask(server: Server) -> list[Expression]:
            leaves, request = [], pb.ListTensorsRequest(prefix=prefix)
            while True:
                page = await server.call("ListTensors", request)
                for tensor in page.tensors:
                    # A second handle for an unnamed tensor, whose first is on its way, would free it when dropped.
                    if tensor.ref.name or self._handles.holds(server, tensor):
                        leaves.append(self._handles.leaf(server, tensor))
                if not page.next_page_token:
                    return leaves
                request.page_token = page.next_page_token

        answers = await retry(lambda: self._servers.ask_all(ask))
        return [leaf for leaves in answers.values() for leaf in leaves]

    async def snapshot(self, prefix: str) -> dict[str, Expression]:
        """Every server must answer, since a snapshot that lacks some tensors would pass for a whole one."""

        async def ask(server: Server, request: pb.SnapshotRequest) -> dict[str, Expression]:
            await server.free_dropped()
            pages = await server.stream("Snapshot", request)
            pairs = (pair for page in pages for pair in zip(page.keys, page.tensors, strict=True))
            return {key: self._handles.leaf(server, tensor) for key, tensor in pairs}

        requests = {server: pb.SnapshotRequest(prefix=prefix, id=os.urandom(12).hex()) for server in self._servers.all}
        # A cancelled caller leaves the calls running, so that each tensor gets the handle whose dropping frees it.
        answers = asyncio.gather(*(retry(partial(ask, *each)) for each in requests.items()))
        self._snapshots.start(abandonable(answers))
        leaves = {key: leaf for answer in await asyncio.shield(answers) for key, leaf in answer.items()}
        return {key: leaves[key] for key in sorted(leaves)}

    async def read(self, outputs: Sequence[Expression], arrays: Sequence[AnyArray], options: Options) -> None:
        """It is one job, unless that would be over the server's limit."""

        async def work() -> None:
            batches = list(self._batches(outputs, slice(0, len(outputs))))
            with sparing_inputs(outputs, arrays, len(batches)) as targets:
                async with self._frozen(outputs, len(batches)) as frozen:
                    for batch in batches:
                        await self._dispatcher.run(frozen[batch], targets[batch], options)

        await as_one_job(outputs, options, work())

    async def keep(
        self, outputs: Sequence[Expression], sinks: Sequence[Keep], prefix: str, options: Options
    ) -> list[Expression]:
        """What one request cannot list is made unnamed by several, and then named by one call to each server."""

        async def work() -> list[Expression]:
            placed = await self._placed(sinks, prefix)
            batches = list(self._batches(outputs, slice(0, len(outputs))))
            if len(batches) == 1:
                return await self._dispatcher.run(outputs, placed, options)
            named = any(sink.name for sink in sinks)
            if named and not options.replace:
                await self._check_free(sinks, prefix)
            made: list[Expression] = []
            try:
                async with self._frozen(outputs, len(batches)) as frozen:
                    for batch in batches:
                        unnamed = [sink.unnamed() for sink in placed[batch]]
                        own = replace(options, ttl=None) if named else options
                        made += await self._dispatcher.run(frozen[batch], unnamed, own)
                if named:
                    return await self._name(made, sinks, options)
                kept, made = made, []
                return kept
            finally:  # An error's traceback would keep their handles, and so their memory.
                for leaf in made:
                    leaf.source.server.lease.drop(leaf.source.ref.id)

        return await as_one_job(outputs, options, work())

    @contextlib.asynccontextmanager
    async def _frozen(self, outputs: Sequence[Expression], jobs: int) -> AsyncIterator[Sequence[Expression]]:
        """The same outputs. For several jobs they read copies, which cost nothing, so that no write comes between."""
        resident = [leaf for leaf in flatten(outputs).leaves if isinstance(leaf.source, Handle) and jobs > 1]
        sinks = [Keep.new("", NO_LABELS) for _ in resident]
        try:
            yield replaced(outputs, dict(zip(resident, await self._name(resident, sinks, Options()), strict=True)))
        finally:
            for leaf, sink in zip(resident, sinks, strict=True):
                leaf.source.server.lease.drop(sink.id)

    async def _placed(self, sinks: Sequence[Keep], prefix: str) -> Sequence[Keep]:
        """A name stays where it is. New ones join most of the others, or else go to the prefix's own server."""
        if len(self._servers.all) == 1 or not any(sink.name for sink in sinks):
            return sinks
        holders = {leaf.source.ref.name: leaf.source.server for leaf in await self.listed(prefix)}
        counts = Counter(holders[sink.name] for sink in sinks if sink.name in holders)
        usual = counts.most_common(1)[0][0] if counts else self._servers.home(prefix)
        return [sink._replace(server=holders.get(sink.name, usual)) for sink in sinks]

    async def _check_free(self, sinks: Sequence[Keep], prefix: str) -> None:
        """The server would tell only after all the work."""
        if taken := {leaf.source.ref.name for leaf in await self.listed(prefix)} & {sink.name for sink in sinks} - {""}:
            raise name_taken(min(taken))

    def _batches(self, outputs: Sequence[Expression], part: slice) -> Iterator[slice]:
        some, most_nodes = outputs[part], min(server.limits.graph_nodes for server in self._servers.all)
        flat = flatten(some)
        if len(some) == 1 or max(len(some), len(flat.leaves), len(flat.steps)) <= most_nodes:
            yield part
        else:
            middle = (part.start + part.stop) // 2
            yield from self._batches(outputs, slice(part.start, middle))
            yield from self._batches(outputs, slice(middle, part.stop))

    async def _name(self, leaves: Sequence[Expression], sinks: Sequence[Keep], options: Options) -> list[Expression]:
        requests: dict[Server, pb.NameTensorsRequest] = defaultdict(pb.NameTensorsRequest)
        for leaf, sink in zip(leaves, sinks, strict=True):
            wanted = requests[leaf.source.server].namings.add(source=leaf.source.ref)
            sink._replace(labels=NO_LABELS).encode(options, wanted.keep)

        async def ask(server: Server, request: pb.NameTensorsRequest) -> dict[str, Expression]:
            tensors = await naming(server, "NameTensors", request, options)
            return {tensor.ref.id: self._handles.leaf(server, tensor) for tensor in tensors}

        answers = await together(retry(partial(ask, *each)) for each in requests.items())
        by_id = {tensor_id: leaf for answer in answers for tensor_id, leaf in answer.items()}
        return [by_id[sink.id] for sink in sinks]


async def naming(server: Server, method: str, request: Message, options: Options) -> list[pb.Tensor]:
    """One attempt at a call that gives names."""
    server.limits.check("request_bytes", request.ByteSize(), "the bytes of the request")
    try:
        return [tensor for page in await server.stream(method, request) for tensor in page.tensors]
    except Unavailable as error:
        if options.replace and error.reason == "UNREACHABLE":
            raise Unavailable(f"{error}; the names may or may not have been replaced", "OUTCOME_UNKNOWN") from None
        raise


async def as_one_job(outputs: Sequence[Expression], options: Options, work: Awaitable[T]) -> T:
    """The timeout spans all of the work, and no deletion of an input overtakes any of it."""
    leaves = flatten(outputs).leaves
    in_use(leaves, 1)
    try:
        return await within(options.timeout, work)
    finally:
        in_use(leaves, -1)
