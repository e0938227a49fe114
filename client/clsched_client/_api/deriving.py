"""Naming expressions themselves, as derived tensors."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from clsched.errors import InvalidArgument, NotFound, brief
from clsched.graph.expression import Expression, Flattened, flatten
from clsched.labels import NO_LABELS
from clsched.wire import clsched_pb2 as pb
from clsched.wire.graphs import encode_op
from clsched_client._api.groups import as_one_job, naming
from clsched_client._transport.dispatch import Dispatcher
from clsched_client._transport.encoding import Keep
from clsched_client._transport.leaves import Handle
from clsched_client._transport.retry import retry
from clsched_client._transport.servers import Server
from clsched_client._transport.values import Options


async def derive(
    dispatcher: Dispatcher, outputs: Sequence[Expression], sinks: Sequence[Keep], options: Options
) -> list[Expression]:
    """Host arrays become unnamed tensors first, which the derived ones then hold."""
    if not all(sink.name for sink in sinks):
        raise InvalidArgument("lazy=True needs a name for each tensor; without one, the expression itself serves")
    if options.device is not None:
        raise InvalidArgument("lazy=True takes no device, since a derived tensor lies where its inputs do")
    flats = [flatten([output], as_written=True) for output in outputs]
    leaves = list(dict.fromkeys(leaf for flat in flats for leaf in flat.leaves))

    async def work() -> list[Expression]:
        server = await _server_for(dispatcher, leaves, sinks)
        here = {leaf: own for leaf in leaves if isinstance(own := leaf.source, Handle) and own.server is server}
        away, device = [leaf for leaf in leaves if leaf not in here], next((h.device for h in here.values()), None)
        keeps = [Keep.new("", NO_LABELS)._replace(server=server) for _ in away]
        upload = replace(options, ttl=None, device=device)
        try:
            copies = dict(zip(away, await dispatcher.run(away, keeps, upload) if away else [], strict=True))
            request = pb.DeriveTensorsRequest()
            for flat, sink in zip(flats, sinks, strict=True):
                message = request.derivations.add(inputs=[copies.get(leaf, leaf).source.ref for leaf in flat.leaves])
                _encode_steps(flat, message)
                sink.encode(options, message.keep)
            tensors = await retry(lambda: naming(server, "DeriveTensors", request, options))
        finally:
            for keep in keeps:
                server.lease.drop(keep.id)
        return [dispatcher.handles.leaf(server, tensor) for tensor in tensors]

    return await as_one_job(outputs, options, work())


def _encode_steps(flat: Flattened, message: pb.Derivation) -> None:
    for step in flat.steps:
        op, operands = (step.written or step).op, (step.written or step).operands
        assert op
        encode_op(op, operands[0].info, message.nodes.add(operands=[flat.numbers[each] for each in operands]))


async def _server_for(dispatcher: Dispatcher, leaves: Sequence[Expression], sinks: Sequence[Keep]) -> Server:
    """A server follows only the names that it has itself."""
    if dispatcher.servers.only:
        return dispatcher.servers.only
    handles = [leaf.source for leaf in leaves if isinstance(leaf.source, Handle)]
    places = {handle.server: handle.ref.name for handle in handles if handle.ref.name}
    for sink in sinks:
        with contextlib.suppress(NotFound):
            places.setdefault((await retry(partial(dispatcher.locate, pb.TensorRef(name=sink.name))))[0], sink.name)
    if len(places) > 1:
        apart = " and ".join(map(brief, list(places.values())[:2]))
        raise InvalidArgument(f"a derived tensor and its named inputs must be on one server, unlike {apart}")
    return next(iter(places), None) or dispatcher.servers.home(sinks[0].name)
