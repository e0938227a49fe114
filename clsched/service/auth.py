"""Tokens, and the gate that every call but health passes."""

import hashlib
import hmac
import re
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from clsched.errors import InvalidArgument, Unauthenticated
from clsched.limits import Limits
from clsched.store.clients import Tenant
from clsched.wire.status import to_status

_QUOTAS = ("memory", "tensors", "shared_arrays", "shared_bytes", "disk_bytes")


class Identity(NamedTuple):
    tenant: Tenant
    may_publish: bool


class Tokens:
    def __init__(self, file: Path | None, limits: Limits) -> None:
        """Without a file, every caller is the one unnamed tenant."""
        self._anyone = None if file else Identity(Tenant("", limits), may_publish=True)
        self._known: dict[bytes, Identity] = {}
        self.tenants = {"": self._anyone.tenant} if self._anyone else {}
        for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines() if file else (), 1):
            if (words := line.split()) and not words[0].startswith("#"):
                try:
                    self._add(words, limits)
                except InvalidArgument as error:
                    raise error.within(f"{file}, line {number}") from None
        if file and not self._known:
            raise InvalidArgument(f"{file} holds no token; write lines of `tenant token [key=value ...]`")

    def identify(self, metadata: Iterable[tuple[str, Any]] | None) -> Identity:
        if self._anyone:
            return self._anyone
        scheme, _, token = next((value for key, value in metadata or () if key == "authorization"), "").partition(" ")
        digest = hashlib.sha256(token.encode(errors="replace")).digest()
        matches = [identity for known, identity in self._known.items() if hmac.compare_digest(known, digest)]
        if scheme.lower() != "bearer" or not matches:
            raise Unauthenticated("the token is not known to this server" if token else "this server needs a token")
        return matches[0]

    def _add(self, words: list[str], limits: Limits) -> None:
        """No message quotes the line, since any word of a malformed one could be a token."""
        if len(words) < 2 or not words[1].isascii():
            raise InvalidArgument("write `tenant token [key=value ...]`, with the token in ASCII")
        name, token, *options = words
        if not re.fullmatch(r"\w[\w.-]*", name) or name == "shared":
            raise InvalidArgument("a tenant's name is made of letters, digits, '_', '.' and '-', and is not 'shared'")
        if (digest := hashlib.sha256(token.encode()).digest()) in self._known:
            raise InvalidArgument("this token is on an earlier line too")
        tenant, may_publish = self.tenants.setdefault(name, Tenant(name, limits)), False
        for option in options:
            key, _, value = option.removeprefix("tenant_").partition("=")
            if option.startswith("#"):
                break
            if key == "publish" and value.lower() in ("true", "false"):
                may_publish = value.lower() == "true"
            elif key in _QUOTAS:
                try:
                    tenant.limits = tenant.limits.with_setting(f"tenant_{key}={value}")
                except InvalidArgument:
                    raise InvalidArgument(f"{key}= needs a positive size, such as 4096 or 2GiB") from None
            else:
                raise InvalidArgument(f"an option is not publish=true, nor one of {'=, '.join(_QUOTAS)}=")
        self._known[digest] = Identity(tenant, may_publish)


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
