"""Tokens, and the gate that every call but health passes."""

import asyncio
import contextlib
import hashlib
import hmac
import itertools
import re
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from clsched.errors import InvalidArgument, Unauthenticated
from clsched.fairness import MAX_WEIGHT
from clsched.limits import Limits
from clsched.store.clients import Client, Clients, Tenant
from clsched.wire.status import to_status

_QUOTAS = ("memory", "tensors", "shared_arrays", "shared_bytes", "disk_bytes")
_LIMITS = {key: f"tenant_{key}" for key in _QUOTAS} | {"job_seconds": "job_seconds"}
_RIGHTS = ("publish", "admin")


class Identity(NamedTuple):
    tenant: Tenant
    may_publish: bool
    is_admin: bool = False
    digest: bytes = b""
    """Of its token."""


@dataclass
class _Terms:
    """What the lines of one tenant say of it."""

    limits: Limits
    weight: int | None = None


class Tokens:
    def __init__(self, file: Path | None, limits: Limits) -> None:
        """Without a file, every caller is the one unnamed tenant."""
        self.tenants: dict[str, Tenant] = {}
        """A tenant stays here when its tokens go, so that it finds its tensors again with a new one."""
        self._file, self._limits = file, limits
        self._anyone = None if file else Identity(self.tenant(""), may_publish=True)
        self._known: dict[bytes, Identity] = {}
        self.load()
        if file and not self._known:
            raise _no_token(file)

    def tenant(self, name: str) -> Tenant:
        return self.tenants.get(name) or self.tenants.setdefault(name, Tenant(name, self._limits))

    def load(self) -> None:
        """Reads the file, or raises and changes nothing."""
        if not (file := self._file):
            return
        granted: dict[bytes, tuple[str, dict[str, bool]]] = {}
        terms: dict[str, _Terms] = {}
        if not (text := file.read_text("utf-8-sig", "replace")).strip():
            raise _no_token(file)  # It is more likely cut short than meant. One with only comments revokes every token.
        for number, line in enumerate(text.splitlines(), 1):
            if (words := line.split()) and not words[0].startswith("#"):
                try:
                    name, digest = _name_and_digest(words)
                    if digest in granted:
                        raise InvalidArgument("this token is on an earlier line too")
                    granted[digest] = name, _apply(words[2:], terms.setdefault(name, _Terms(self._limits)))
                except InvalidArgument as error:
                    raise error.within(f"{file}, line {number}") from None
        for name, own in terms.items():
            self.tenant(name).limits, self.tenant(name).weight = own.limits, own.weight or 1
        self._known = {
            digest: Identity(self.tenant(name), rights["publish"], rights["admin"], digest)
            for digest, (name, rights) in granted.items()
        }

    def is_valid(self, identity: Identity) -> bool:
        """Each call looks `admin` up anew, so a change to that ends nothing."""
        now = self._anyone or self._known.get(identity.digest)
        return now is not None and (now.tenant, now.may_publish) == (identity.tenant, identity.may_publish)

    def identify(self, metadata: Iterable[tuple[str, Any]] | None) -> Identity:
        if self._anyone:
            return self._anyone
        scheme, _, token = next((value for key, value in metadata or () if key == "authorization"), "").partition(" ")
        digest = hashlib.sha256(token.encode(errors="replace")).digest()
        matches = [identity for known, identity in self._known.items() if hmac.compare_digest(known, digest)]
        if scheme.lower() != "bearer" or not matches:
            raise Unauthenticated("the token is not known to this server" if token else "this server needs a token")
        return matches[0]


def _no_token(file: Path) -> InvalidArgument:
    return InvalidArgument(f"{file} holds no token; write lines of `tenant token [key=value ...]`")


def _name_and_digest(words: list[str]) -> tuple[str, bytes]:
    """No message quotes the line, since any word of a malformed one could be a token."""
    if len(words) < 2 or not words[1].isascii():
        raise InvalidArgument("write `tenant token [key=value ...]`, with the token in ASCII")
    if not re.fullmatch(r"\w[\w.-]*", words[0]) or words[0] == "shared":
        raise InvalidArgument("a tenant's name is made of letters, digits, '_', '.' and '-', and is not 'shared'")
    return words[0], hashlib.sha256(words[1].encode()).digest()


def _apply(options: list[str], terms: _Terms) -> dict[str, bool]:
    """Changes the tenant's terms by a line's options, and gives the rights of that line's token."""
    rights = dict.fromkeys(_RIGHTS, False)
    for option in itertools.takewhile(lambda word: not word.startswith("#"), options):
        key, _, value = option.partition("=")
        if key in rights:
            if value.lower() not in ("true", "false"):
                raise InvalidArgument(f"{key}= needs true or false")
            rights[key] = value.lower() == "true"
        elif key == "weight":
            if not re.fullmatch(r"[0-9]{1,9}", value) or not 1 <= int(value) <= MAX_WEIGHT:
                raise InvalidArgument(f"weight= needs a whole number from 1 to {MAX_WEIGHT}")
            if terms.weight not in (None, int(value)):
                raise InvalidArgument("weight= differs from an earlier one of the same tenant")
            terms.weight = int(value)
        elif (key := key.removeprefix("tenant_")) in _LIMITS:
            try:
                terms.limits = terms.limits.with_setting(f"{_LIMITS[key]}={value}")
            except InvalidArgument:
                what = "number" if key == "job_seconds" else "size, such as 4096 or 2GiB"
                raise InvalidArgument(f"{key}= needs a positive {what}") from None
        else:
            raise InvalidArgument(f"an option is none of {'=, '.join([*_RIGHTS, 'weight', *_LIMITS])}=")
    return rights


class Access:
    """Which token each open call and each client came with, so that they end when it is revoked."""

    def __init__(self, tokens: Tokens, clients: Clients) -> None:
        self.tokens, self._clients = tokens, clients
        self._calls: dict[asyncio.Timeout, tuple[Identity, Client]] = {}
        self._latest: weakref.WeakKeyDictionary[Client, Identity] = weakref.WeakKeyDictionary()

    @contextlib.asynccontextmanager
    async def call(self, identity: Identity, client: Client) -> AsyncIterator[None]:
        scope, self._latest[client] = asyncio.timeout(None), identity
        try:
            async with scope:
                self._calls[scope] = identity, client
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise revoked() from None
        finally:
            self._calls.pop(scope, None)
            if not self.tokens.is_valid(identity):
                self._end_if_revoked([client])

    def reload(self) -> None:
        """A client that has moved on to a valid token keeps its lease."""
        self.tokens.load()
        for scope, (identity, client) in self._calls.items():
            if self.tokens.is_valid(identity):
                self._latest[client] = identity
            elif not scope.expired():
                scope.reschedule(0)
        self._end_if_revoked(list(self._latest))

    def _end_if_revoked(self, clients: list[Client]) -> None:
        """A client ends only after its calls, which would otherwise miss its tensors and give that as the cause."""
        calling = {client for _, client in self._calls.values()}
        for client in clients:
            if client not in calling and not self.tokens.is_valid(self._latest[client]):
                self._clients.end(client, revoked())


def revoked() -> Unauthenticated:
    return Unauthenticated("the token has been revoked, or its tenant or rights have changed", "TOKEN_REVOKED")


class Gate(grpc.aio.ServerInterceptor):
    """Turns a caller away before any of its messages is read."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        try:
            if not handler_call_details.method.startswith("/grpc.health.v1.Health/"):
                self._tokens.identify(handler_call_details.invocation_metadata)
        except Unauthenticated as error:
            status = to_status(error)

            async def refuse(requests: Any, context: Any) -> None:
                await context.abort_with_status(status)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)
