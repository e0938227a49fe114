"""The transactions that need no job: new tensors that share the contents of others, derived ones, and deletions."""

import contextlib
import itertools
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from clsched.errors import Error, InvalidArgument, brief
from clsched.graph.growth import Growth
from clsched.labels import NO_LABELS
from clsched.store.clients import Client
from clsched.store.records import Derivation, Input
from clsched.store.resolving import Reading, Resolver, attrs_passed_on
from clsched.store.tensors import Definition, Derived, Resident, Store, Terms
from clsched.store.transaction import Claim, Transaction
from clsched.tensor import TensorInfo

_MAX_SNAPSHOT_ID_LENGTH = 48


class Deriving(NamedTuple):
    """A derived tensor that is asked for."""

    inputs: Sequence[Resident]
    serialized: bytes
    definition: Definition
    growth: Growth
    terms: Terms


async def share(store: Store, client: Client, wanted: Sequence[tuple[Resident, TensorInfo, Terms]]) -> list[Resident]:
    """Each new tensor has the rows of its source that the info says, as they are when this is called."""
    with contextlib.closing(_Copies(store, client)) as copies:
        claims = [copies.copy(source, info, terms) for source, info, terms in wanted]
        await copies.finish()
    return [claim.tensor for claim in claims if claim.tensor]


async def derive(store: Store, client: Client, wanted: Sequence[Deriving]) -> list[Resident]:
    with contextlib.closing(_Copies(store, client)) as copies:
        claims = list(map(copies.derive, wanted))
        await copies.finish()
    return [claim.tensor for claim in claims if claim.tensor]


async def snapshot(store: Store, client: Client, prefix: str, snapshot_id: str = "") -> dict[str, Resident]:
    """An unnamed tensor for each named one under the prefix, by the rest of its name."""
    if not client.leased:
        raise InvalidArgument("a snapshot needs a client id, and so a lease")
    if len(snapshot_id) > _MAX_SNAPSHOT_ID_LENGTH:
        raise InvalidArgument(f"the id {brief(snapshot_id)} is over {_MAX_SNAPSHOT_ID_LENGTH} characters")
    snapshot_id = snapshot_id or secrets.token_hex(16)
    for number in itertools.count():
        if not (earlier := store.with_id(client.tenant, f"{snapshot_id}.{number}")) or earlier.name:
            break
        store.remove(earlier)
    sources = [store.readable(client, "", each.name, "") for each in store.listed(client, prefix) if each.name]
    Resolver(store, client.tenant).refresh(sources)
    wanted = [(source, source.info, Terms(id=f"{snapshot_id}.{n}")) for n, source in enumerate(sources)]
    tensors = await share(store, client, wanted)
    return {source.name.removeprefix(prefix): tensor for source, tensor in zip(sources, tensors, strict=True)}


async def delete(store: Store, client: Client, tensors: Sequence[Resident]) -> None:
    transaction = Transaction(store, client)
    transaction.removals = tensors
    await transaction.commit()


class _Copies(Transaction):
    """A copy of a derived tensor has a copy of each input as a part, so that no later change reaches it."""

    def __init__(self, store: Store, client: Client) -> None:
        super().__init__(store, client)
        self._resolver, self._parts = Resolver(store, client.tenant), 0

    def copy(self, source: Resident, info: TensorInfo, terms: Terms) -> Claim:
        claim = self.claim(terms, info, source.contents.worker, source.labels, source.known_as)
        try:
            reading = self._resolver.reading(source, info)
        except Error:
            if terms.name or not isinstance(source, Derived):
                raise
            # It must not spoil a snapshot of others. Its copy has no inputs, so that cannot be read either.
            gone = (Input(""),) * len(source.derivation.inputs)
            claim.derive(source.derivation._replace(inputs=gone), source.definition)
        else:
            self._fill(claim, reading)
        return claim

    def derive(self, wanted: Deriving) -> Claim:
        graph, inputs = wanted.definition.graph, []
        claim = self.claim(wanted.terms, graph.results[0], wanted.inputs[0].contents.worker, NO_LABELS, "")
        for tensor, info in zip(wanted.inputs, graph.inputs, strict=True):
            if tensor.name:
                attrs = attrs_passed_on(tensor.labels.attrs, wanted.terms.labels.attrs)
                inputs.append(Input(tensor.name, axes=tensor.labels.axes, attrs=attrs))
            else:
                inputs.append(self._part(claim, self._resolver.reading(tensor, info)))
        claim.derive(Derivation(wanted.serialized, tuple(inputs), wanted.growth), wanted.definition)
        return claim

    def _fill(self, claim: Claim, reading: Reading) -> None:
        if isinstance(source := reading.tensor, Derived):
            inputs = tuple(self._part(claim, each) for each in reading.inputs)
            claim.derive(source.derivation._replace(inputs=inputs), source.definition)
        else:
            claim.share(source.contents)

    def _part(self, owner: Claim, reading: Reading) -> Input:
        self._parts += 1
        self._client.tenant.limits.check("graph_nodes", self._parts, "the inputs that one call has to hold")
        part = self.claim(Terms(id=secrets.token_hex(16)), reading.info, reading.tensor.contents.worker, NO_LABELS, "")
        part.part_of = owner
        self._fill(part, reading)
        return Input("", part.terms.id)
