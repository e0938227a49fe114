"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from clsched.cli.serve import DEFAULTS
from clsched_client import TLS, sync

Command = Callable[..., None]
_Text = str | None
Key = Annotated[_Text, Option(help="Which of the file's tensors.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Raw = Annotated[bool, Option("--raw", help="The stored numbers, with no scale or mask of the file's applied.")]


def with_options(defaults: dict[str, Any] | None = None, **group: Callable[..., Any]) -> Callable[[Command], Command]:
    """Gives a command the parameters of a function as options. One of its arguments gets what the function makes."""
    ((argument, make),) = group.items()
    own = inspect.signature(make).parameters
    added = [each.replace(default=(defaults or {}).get(name, each.default)) for name, each in own.items()]

    def decorate(command: Command) -> Command:
        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != argument] + added

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            made = make(**{parameter.name: arguments.pop(parameter.name) for parameter in added})
            command(**arguments, **{argument: made})

        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


class Remote(NamedTuple):
    address: Any
    token: str | None
    tls: bool | TLS

    def connect(self) -> sync.Client:
        return sync.connect(self.address, token=self.token, tls=self.tls)


def _remote(
    server: Annotated[_Text, Option(envvar="CLSCHED_SERVER", help="HOST:PORT or unix:PATH; or several, with commas.")],
    token: Annotated[_Text, Option(envvar="CLSCHED_TOKEN", help="The variable hides it from other users.")] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS. Any of the next four implies it. Or CLSCHED_TLS.")] = False,
    tls_ca: Annotated[Path | None, Option(help="The authority of the server's certificate. Or CLSCHED_TLS_CA.")] = None,
    client_cert: Annotated[Path | None, Option(help="For mutual TLS. Or CLSCHED_CLIENT_CERT.")] = None,
    client_key: Annotated[Path | None, Option(help="For mutual TLS. Or CLSCHED_CLIENT_KEY.")] = None,
    server_name: Annotated[_Text, Option(help="The server's certified name. Or CLSCHED_SERVER_NAME.")] = None,
) -> Remote:
    secured = TLS.from_environment(tls, tls_ca, client_cert, client_key, server_name)
    return Remote(server.split(",") if server else ..., token, secured)


def with_remote(*, embedded: bool) -> Callable[[Command], Command]:
    """Gives a command those options, as its argument `remote`. `embedded` is what no --server stands for."""
    return with_options(remote=_remote, defaults={"server": None if embedded else DEFAULTS.listen[0]})
