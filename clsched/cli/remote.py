"""The options that say which server a command talks to."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from clsched.service.settings import Settings
from clsched_client import TLS, sync

Command = Callable[..., None]


class Remote(NamedTuple):
    address: Any
    token: str | None
    tls: bool | TLS

    def connect(self) -> sync.Client:
        return sync.connect(self.address, token=self.token, tls=self.tls)


def _remote(
    server: Annotated[
        str | None, Option(envvar="CLSCHED_SERVER", help="HOST:PORT or unix:PATH; or several, with commas.")
    ],
    token: Annotated[
        str | None, Option(envvar="CLSCHED_TOKEN", help="Prefer the variable: others can see arguments.")
    ] = None,
    tls: Annotated[
        bool, Option("--tls", envvar="CLSCHED_TLS", help="Use TLS. Any of the next four implies it.")
    ] = False,
    tls_ca: Annotated[
        Path | None, Option(envvar="CLSCHED_TLS_CA", help="The authority of the server's certificate.")
    ] = None,
    client_cert: Annotated[Path | None, Option(envvar="CLSCHED_CLIENT_CERT", help="For mutual TLS.")] = None,
    client_key: Annotated[Path | None, Option(envvar="CLSCHED_CLIENT_KEY", help="For mutual TLS.")] = None,
    server_name: Annotated[
        str | None, Option(envvar="CLSCHED_SERVER_NAME", help="The name in the server's certificate.")
    ] = None,
) -> Remote:
    details = tls_ca, client_cert, client_key, server_name
    return Remote(server.split(",") if server else ..., token, TLS(*details) if any(details) else tls)


def with_remote(*, embedded: bool) -> Callable[[Command], Command]:
    """Gives a command those options, and passes it a Remote first. `embedded` is what no --server stands for."""

    def decorate(command: Command) -> Command:
        server, *others = inspect.signature(_remote).parameters.values()
        added = [server.replace(default=None if embedded else Settings().listen[0]), *others]
        parameters = [*list(inspect.signature(command).parameters.values())[1:], *added]

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            command(_remote(**{parameter.name: arguments.pop(parameter.name) for parameter in added}), **arguments)

        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
