"""The transactions that need no job: new tensors that share the contents of others, and deletions."""

import contextlib
import itertools
import secrets
from collections.abc import Sequence

from clsched.errors import InvalidArgument, brief
from clsched.store.clients import Client
from clsched.store.tensors import Resident, Store, Terms
from clsched.store.transaction import Transaction
from clsched.tensor import TensorInfo

_MAX_SNAPSHOT_ID_LENGTH = 48


async def share(store: Store, client: Client, wanted: Sequence[tuple[Resident, TensorInfo, Terms]]) -> list[Resident]:
    """Each new tensor has the rows of its source that the info says, as they are when this is called."""
    with contextlib.closing(Transaction(store, client)) as transaction:
        for source, info, terms in wanted:
            claim = transaction.claim(terms, info, source.contents.worker, source.labels, source.known_as)
            claim.share(source.contents)
        await transaction.finish()
    return [claim.tensor for claim in transaction.claims if claim.tensor]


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
    wanted = [(source, source.info, Terms(id=f"{snapshot_id}.{n}")) for n, source in enumerate(sources)]
    tensors = await share(store, client, wanted)
    return {source.name.removeprefix(prefix): tensor for source, tensor in zip(sources, tensors, strict=True)}


async def delete(store: Store, client: Client, tensors: Sequence[Resident]) -> None:
    transaction = Transaction(store, client)
    transaction.removals = tensors
    await transaction.commit()
