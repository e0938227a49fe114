"""Running expressions whose resident inputs, or whose names, may belong to different servers."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from clsched.errors import DeadlineExceeded, NotFound
from clsched.graph.expression import Expression, flatten
from clsched.tasks import together
from clsched.wire import clsched_pb2 as pb
from clsched.wire.turnstile import Turnstile
from clsched_client._arrays import destination
from clsched_client._gather import Gatherer
from clsched_client._jobs import Job, Keep, Sink
from clsched_client._leaves import Handle, Handles, in_use
from clsched_client._servers import Server, Servers, persistently
from clsched_client._values import Options


class Dispatcher:
    def __init__(self, servers: Servers) -> None:
        self.servers, self.handles = servers, Handles()
        self.gatherer = Gatherer(self.run)
        self._turnstile = Turnstile()

    async def run(self, outputs: Sequence[Expression], sinks: Sequence[Sink], options: Options) -> list[Expression]:
        """Fills the sinks that are arrays. Gives a leaf for each of the others; a job has only one kind."""
        if options.timeout is None:
            return await self._route(outputs, sinks, options)
        try:
            async with asyncio.timeout(options.timeout) as scope:
                return await self._route(outputs, sinks, options)
        except TimeoutError:
            if not scope.expired():
                raise
            raise DeadlineExceeded(f"the job did not finish within its timeout of {options.timeout:g} s") from None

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

    async def _route(self, outputs: Sequence[Expression], sinks: Sequence[Sink], options: Options) -> list[Expression]:
        if len(self.servers.all) == 1:
            return await self._run_on(None, outputs, sinks, options)
        leaves = flatten(outputs).leaves
        in_use(leaves, 1)  # before the first wait, or a deletion could overtake the job
        try:
            return await self._spread(outputs, sinks, options)
        finally:
            in_use(leaves, -1)

    async def _spread(self, outputs: Sequence[Expression], sinks: Sequence[Sink], options: Options) -> list[Expression]:
        homes = _homes(outputs)
        groups: dict[Server | None, list[int]] = defaultdict(list)
        for number, (output, sink) in enumerate(zip(outputs, sinks, strict=True)):
            if isinstance(sink, Keep) and sink.name:
                groups[await self._server_for(sink.name)].append(number)
            else:
                groups[max(homes[output], key=homes[output].__getitem__, default=None)].append(number)

        async def run_group(server: Server | None, numbers: list[int]) -> dict[int, Expression]:
            local = await self._localized([outputs[n] for n in numbers], homes, server, options)
            return dict(
                zip(numbers, await self._run_on(server, local, [sinks[n] for n in numbers], options), strict=False)
            )

        kept = {
            n: leaf
            for part in await together(run_group(*group) for group in groups.items())
            for n, leaf in part.items()
        }
        return [kept[number] for number in sorted(kept)]

    async def _run_on(
        self, server: Server | None, outputs: Sequence[Expression], sinks: Sequence[Sink], options: Options
    ) -> list[Expression]:
        server, result = await Job(outputs, sinks, options, self._turnstile).run(self.servers, server)
        return (
            [self.handles.leaf(server, output.kept) for output in result.outputs] if isinstance(sinks[0], Keep) else []
        )

    async def _server_for(self, name: str) -> Server:
        """A name stays where it is, even if the list of servers has changed since it was given."""
        try:
            return (await persistently(lambda: self.locate(pb.TensorRef(name=name))))[0]
        except NotFound:
            return self.servers.home(name)

    async def _localized(
        self,
        outputs: list[Expression],
        homes: dict[Expression, dict[Server, int]],
        server: Server | None,
        options: Options,
    ) -> list[Expression]:
        """The same outputs, with each largest part that lies on one other server read from there first."""
        flat = flatten(outputs)
        foreign = {value for value in flat.numbers if len(homes[value]) == 1 and server not in homes[value]}
        if not foreign:
            return outputs
        wanted = [*outputs, *(operand for step in flat.steps if step not in foreign for operand in step.operands)]
        fetched = {value: destination(None, value.info) for value in wanted if value in foreign}
        await self._route(list(fetched), list(fetched.values()), Options(priority=options.priority))
        local = {value: Expression(value.info, source=array) for value, array in fetched.items()}
        for step in flat.steps:
            if step not in foreign:
                local[step] = Expression(step.info, step.op, tuple(local.get(o, o) for o in step.operands), step.name)
        return [local.get(output, output) for output in outputs]


def _homes(outputs: Sequence[Expression]) -> dict[Expression, dict[Server, int]]:
    """For each value, the servers that hold its resident inputs, and about how many bytes come from each."""
    flat = flatten(outputs)
    homes: dict[Expression, dict[Server, int]] = {}
    for leaf in flat.leaves:
        homes[leaf] = (
            {leaf.source.server: leaf.info.nbytes} if isinstance(leaf.source, Handle) and leaf.source.server else {}
        )
    for step in flat.steps:
        homes[step] = {}
        for operand in step.operands:
            for server, nbytes in homes[operand].items():
                homes[step][server] = min(homes[step].get(server, 0) + nbytes, step.info.nbytes)
    return homes
