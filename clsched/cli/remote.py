"""The options that say which server a command talks to."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from clsched.cli.options import Command, with_options
from clsched.cli.serve import DEFAULTS
from clsched_client import TLS, sync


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
    tls: Annotated[bool, Option("--tls", help="Use TLS. Any of the next four implies it. Or CLSCHED_TLS.")] = False,
    tls_ca: Annotated[Path | None, Option(help="The authority of the server's certificate. Or CLSCHED_TLS_CA.")] = None,
    client_cert: Annotated[Path | None, Option(help="For mutual TLS. Or CLSCHED_CLIENT_CERT.")] = None,
    client_key: Annotated[Path | None, Option(help="For mutual TLS. Or CLSCHED_CLIENT_KEY.")] = None,
    server_name: Annotated[str | None, Option(help="The server's certified name. Or CLSCHED_SERVER_NAME.")] = None,
) -> Remote:
    secured = TLS.from_environment(tls, tls_ca, client_cert, client_key, server_name)
    return Remote(server.split(",") if server else ..., token, secured)


def with_remote(*, embedded: bool) -> Callable[[Command], Command]:
    """Gives a command those options, as its argument `remote`. `embedded` is what no --server stands for."""

    return with_options(remote=_remote, defaults={"server": None if embedded else DEFAULTS.listen[0]})
