"""Running expressions whose resident inputs, or whose names, may belong to different servers."""

import asyncio
import contextlib
import warnings
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from clsched.errors import DeadlineExceeded, Error, NotFound, brief
from clsched.graph.expression import Expression, Flattened, flatten, replaced
from clsched.tasks import together
from clsched.wire import clsched_pb2 as pb
from clsched_client._interop.arrays import destination
from clsched_client._transport.encoding import Edit, Keep, Save, Sink, Work
from clsched_client._transport.gather import Gatherer
from clsched_client._transport.jobs import Job, sparing_inputs
from clsched_client._transport.leaves import Handle, Handles, in_use
from clsched_client._transport.retry import retry
from clsched_client._transport.servers import Server, Servers
from clsched_client._transport.values import CallbackFailed, Options

T = TypeVar("T")

_DELETIONS_PER_CALL = 4096


class Dispatcher:
    def __init__(self, servers: Servers) -> None:
        self.servers, self.handles = servers, Handles()
        self._gatherer = Gatherer(self._route)

    async def run(self, outputs: Sequence[Expression], sinks: Sequence[Sink], options: Options) -> list[Expression]:
        """Fills the sinks that are arrays. Gives a leaf for each of the others; a job has only one kind."""
        work = Work(flat := flatten(outputs), outputs, sinks, options)
        # The count spans every wait and every attempt, or a deletion that was started later could overtake the job.
        in_use(flat.leaves, 1)
        try:
            if options.timeout is not None:
                return await within(options.timeout, self._route(work))
            if (key := self._gatherer.key(work)) and await self._gatherer.read(key, work):
                return []
            return await self._route(work)
        except CallbackFailed as failure:
            raise failure.error from failure.error.__cause__
        finally:
            in_use(flat.leaves, -1)

    async def delete(self, handles: Sequence[Handle]) -> None:
        """Waits for this client's jobs on them, some of which may not have reached the server yet."""
        await self._following(handles, partial(self._delete, handles))

    async def _following(self, sources: Iterable[object], work: Callable[[], Awaitable[T]]) -> T:
        """Tries once more if a stored tensor turns out to lie elsewhere, as when pods come back at other addresses."""
        try:
            return await work()
        except Error as error:
            if error.reason not in ("SERVER_RESTARTED", "UNREACHABLE") or self.servers.only:
                raise
            named = {each for each in sources if isinstance(each, Handle) and each.ref.name}
            if not any(await together(map(self._has_moved, named))):
                raise
        return await work()

    async def _has_moved(self, handle: Handle) -> bool:
        with contextlib.suppress(Error):
            server, tensor = await self.locate(handle.ref)
            if server is not handle.server:
                handle.move_to(server, tensor.device)
                return True
        return False

    async def _delete(self, handles: Sequence[Handle]) -> None:
        by_server: dict[Server, list[Handle]] = defaultdict(list)
        for handle in (handle.first or handle for handle in handles):
            assert handle.server
            by_server[handle.server].append(handle)
            if handle.jobs:
                handle.unused = handle.unused if handle.unused and not handle.unused.is_set() else asyncio.Event()
                await handle.unused.wait()
        for server, own in by_server.items():
            for start in range(0, len(own), _DELETIONS_PER_CALL):
                batch = own[start : start + _DELETIONS_PER_CALL]
                await retry(partial(server.delete, [handle.ref for handle in batch]))
                for handle in batch:
                    handle.deleted()

    async def locate(self, ref: pb.TensorRef) -> tuple[Server, pb.Tensor]:
        """Asks every server."""
        errors: dict[Server, NotFound] = {}

        async def ask(server: Server) -> pb.Tensor | None:
            try:
                return (await server.call("GetTensor", pb.GetTensorRequest(ref=ref))).tensor  # type: ignore[no-any-return]
            except NotFound as error:
                errors[server] = error
                return None

        answers, home = await self.servers.ask_all(ask), self.servers.home(ref.name)
        if home not in errors and home not in answers and not any(answers.values()):
            answers[home] = await ask(home)  # it seemed to be away, and only it can tell that there is no such tensor
        for server in (home, *answers):
            if tensor := answers.get(server):
                return server, tensor
        raise min(errors.values(), key=lambda error: error.reason == "SERVER_RESTARTED")

    async def _route(self, work: Work) -> list[Expression]:
        if self.servers.only:
            return await self._run_on(self.servers.only, work)
        edited = [sink.tensor for sink in work.sinks if isinstance(sink, Edit)]
        return await self._following([leaf.source for leaf in work.flat.leaves] + edited, partial(self._spread, work))

    async def _spread(self, work: Work) -> list[Expression]:
        (_, outputs, sinks, options), homes = work, _homes(work.flat)
        groups: dict[Server | None, list[int]] = defaultdict(list)
        for number, (output, sink) in enumerate(zip(outputs, sinks, strict=True)):
            if isinstance(sink, Edit):
                groups[sink.tensor.server].append(number)
            elif isinstance(sink, Save) and groups:  # One server writes all of a file.
                next(iter(groups.values())).append(number)
            elif isinstance(sink, Keep) and sink.server:
                groups[sink.server].append(number)
            elif isinstance(sink, Keep) and sink.name:
                groups[await self.server_for(sink.name)].append(number)
            else:
                groups[max(homes[output], key=homes[output].__getitem__, default=None)].append(number)

        async def run_group(server: Server | None, numbers: list[int]) -> dict[int, Expression]:
            foreign = {value for value, holders in homes.items() if len(holders) == 1 and server not in holders}
            local = await self._local([outputs[n] for n in numbers], foreign, options)
            own = Work(flatten(local), local, [targets[n] for n in numbers], options)
            return dict(zip(numbers, await self._run_on(server, own), strict=False))

        with sparing_inputs(outputs, sinks, len(groups)) as targets:
            parts = await together(run_group(*group) for group in groups.items())
        kept = {n: leaf for part in parts for n, leaf in part.items()}
        return [kept[number] for number in sorted(kept)]

    async def _run_on(self, server: Server | None, work: Work) -> list[Expression]:
        server, result = await Job(work).run(self.servers, server)
        if isinstance(sink := work.sinks[0], Save):
            for cause in result.outputs[0].notes:
                warnings.warn(f"{brief(sink.path)}: {cause}", stacklevel=1)
        resident = isinstance(sink, Keep | Edit)
        return [self.handles.leaf(server, output.kept) for output in result.outputs] if resident else []

    async def server_for(self, name: str) -> Server:
        """A name stays where it is, even if the list of servers has changed since it was given."""
        try:
            return (await retry(lambda: self.locate(pb.TensorRef(name=name))))[0]
        except NotFound:
            return self.servers.home(name)

    async def _local(self, outputs: list[Expression], foreign: set[Expression], options: Options) -> list[Expression]:
        """The same outputs, with each largest part that lies on one other server read from there first."""
        if foreign.isdisjoint((flat := flatten(outputs)).numbers):
            return outputs
        wanted = [*outputs, *(operand for step in flat.steps if step not in foreign for operand in step.operands)]
        fetched = {value: destination(None, value.info) for value in wanted if value in foreign}
        await self.run(list(fetched), list(fetched.values()), Options(priority=options.priority))
        return replaced(outputs, {value: Expression(value.info, source=array) for value, array in fetched.items()})


async def within(seconds: float | None, job: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(seconds) as scope:
            return await job
    except TimeoutError:
        if not scope.expired():
            raise
        raise DeadlineExceeded(f"the job did not finish within its timeout of {seconds:g} s") from None


def _homes(flat: Flattened) -> dict[Expression, dict[Server, int]]:
    """For each value, the servers that hold its resident inputs, and about how many bytes come from each."""
    homes: dict[Expression, dict[Server, int]] = {}
    for leaf in flat.leaves:
        server = leaf.source.server if isinstance(leaf.source, Handle) else None
        homes[leaf] = {server: leaf.info.nbytes} if server else {}
    for step in flat.steps:
        homes[step] = {}
        for operand in step.operands:
            for server, nbytes in homes[operand].items():
                homes[step][server] = min(homes[step].get(server, 0) + nbytes, step.info.nbytes)
    return homes
