"""`clsched web` and `clsched view`."""

import asyncio
import contextlib
import os
import re
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from clsched.cli.demo import phantom
from clsched.cli.options import Raw, Remote, with_options, with_remote
from clsched.cli.process import tune_process
from clsched.cli.readers import name_of, open_input, several
from clsched.cli.serve import option
from clsched.errors import InvalidArgument, Unavailable
from clsched.formats import Reader, stem
from clsched.formats.buckets import is_url
from clsched.graph.expression import Expression
from clsched.service import logs, reloading
from clsched.service.certificates import HttpsCertificates
from clsched.service.listeners import tcp_listener
from clsched.service.reloading import Reloader, Watched
from clsched.service.settings import host_and_port, is_local
from clsched_client import Axis, Client, Tensor, connect

_Fill = Callable[[Client], Awaitable[None]]
_option = partial(option, prefix="CLSCHED_WEB")  # The server may share this command's environment.


class Site(NamedTuple):
    listener: socket.socket
    secret: str
    tls: HttpsCertificates | None
    printed_url: str


def _site(
    listen: Annotated[str, _option("listen", "HOST:PORT. Port 0 picks one.", "ADDR")] = "127.0.0.1:0",
    secret: Annotated[
        str | None, _option("secret", "The URL's path; by default random. Prefer the variable.", "TEXT")
    ] = None,
    hide_secret: Annotated[
        bool, _option("hide-secret", "Leaves the secret out of the printed URL, for when output is logged.")
    ] = False,
    tls_cert: Annotated[Path | None, _option("tls-cert", "A certificate chain for HTTPS, as PEM.", "FILE")] = None,
    tls_key: Annotated[Path | None, _option("tls-key", "Its private key.", "FILE")] = None,
    insecure: Annotated[bool, _option("insecure", "Allows listening beyond loopback without HTTPS.")] = False,
) -> Site:
    if missing := [module for module in ("aiohttp", "numcodecs") if not find_spec(module)]:
        raise Unavailable(f"this command needs {missing[0]}; install the web extra: pip install 'clsched[web]'")
    host, port = host_and_port(listen)
    if bool(tls_cert) != bool(tls_key):
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
    tls = HttpsCertificates(tls_cert, tls_key) if tls_cert and tls_key else None
    if not (is_local(listen) or tls or insecure):
        cure = "That needs TLS (--tls-cert, --tls-key); or pass --insecure"
        raise InvalidArgument(f"listening on {listen} is open to other hosts. {cure}")
    if secret is None and hide_secret:
        raise InvalidArgument("--hide-secret needs --secret or CLSCHED_WEB_SECRET, since nobody knows a random one")
    secret = secrets.token_hex(16) if secret is None else secret.strip()
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,256}", secret):
        raise InvalidArgument("the secret must be 16 to 256 letters, digits, - and _; try `openssl rand -hex 16`")
    listener = tcp_listener(host, port)
    scheme, address = "https" if tls else "http", f"{listen.rpartition(':')[0]}:{listener.getsockname()[1]}"
    return Site(listener, secret, tls, f"{scheme}://{address}/{'SECRET' if hide_secret else secret}/")


@with_remote(embedded=False)
@with_options(site=_site)
def web(remote: Remote, site: Site) -> None:
    """Serve a server's tensors to browsers, napari, neuroglancer and Zarr readers, until SIGTERM or Ctrl-C."""
    _run(site, connect(remote.address, token=remote.token, tls=remote.tls))


@with_options(site=_site)
def view(
    site: Site,
    file: Annotated[str | None, Argument(help="Any file that put reads. By default, a synthetic head.")] = None,
    key: Annotated[str | None, Option(help="Which of the file's tensors. By default, all.")] = None,
    raw: Raw = False,
    labels: Annotated[str | None, Option(help="A label image to lay over it.", metavar="FILE")] = None,
    labels_key: Annotated[str | None, Option(help="Which of that file's tensors.")] = None,
) -> None:
    """Show a file in the browser. Runs an embedded server, and serves it as the web command does."""
    if labels is None and labels_key is not None:
        raise InvalidArgument("--labels-key needs --labels")
    if file is None:
        if key is not None or labels is not None:
            raise InvalidArgument("--key and --labels go with a file, and no file was given")
        _run(site, connect(), _put_demo)
        return
    # The headers are read here first, to find mistakes before a device takes its seconds to open.
    contents, name, path = open_input(file, raw=raw), _name_for(file), _path_for(file, "image")
    keys: list[str | None] = list(several(contents, key)) if labels is None else []
    tensors = {f"{name}/{each}": (path, each, raw) for each in keys} or {name: (path, key, raw)}
    first_view, image = {}, None if keys else contents.one(key)
    if image and labels is not None:
        _check_labels(open_input(labels, raw=False).one(labels_key), image)
        overlay = _name_for(labels) + " labels" * (_name_for(labels) == name)
        tensors[overlay], first_view = (
            (_path_for(labels, "labels"), labels_key, False),
            {"name": name, "overlay": overlay},
        )

    async def open_all(client: Client) -> None:
        for name, (path, key, raw) in tensors.items():
            await client.open(path, key=key, raw=raw, name=name)

    _run(site, connect(), open_all, first_view)


def _name_for(file: str) -> str:
    return stem(place := Path(name_of(file))) or place.name


def _path_for(file: str, store: str) -> str:
    """Lets the embedded server reach the file, and gives its path there."""
    if is_url(file):
        stores = [*filter(None, [os.environ.get("CLSCHED_STORE")]), f"{store}={file.replace(',', '%2C')}"]
        os.environ["CLSCHED_STORE"] = ",".join(stores)
        return f"{store}://"
    # A link to a file keeps its own name, which tells its format.
    place = given.resolve() if (given := Path(file)).is_dir() else given.parent.resolve() / given.name
    # Links may lead anywhere, as they may for `put`. The web gains nothing by that, since it opens no files.
    os.environ["CLSCHED_DATA_ROOT"] = place.anchor
    return str(place.relative_to(place.anchor))


def _check_labels(labels: Reader, image: Reader) -> None:
    from clsched.web.image import Image, can_overlay

    draft = Tensor(None, Expression(image.info, labels=image.axes))
    if labels.info.dtype.kind == "c" or not can_overlay(labels.info.shape, Image.of(draft)):
        raise InvalidArgument(
            f"the labels are {labels.info}, and must be real and have the shape of the image, {image.info}"
        )


async def _put_demo(client: Client) -> None:
    await client.put(phantom(), name="demo", axes=[Axis(name, unit="millimeter") for name in "xyz"])


def _run(
    site: Site,
    connecting: AbstractAsyncContextManager[Client],
    fill: _Fill | None = None,
    first_view: dict[str, str] | None = None,
) -> None:
    from clsched.web import serve

    async def main() -> None:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with connecting as client, contextlib.AsyncExitStack() as cleanup:
            if fill:
                await fill(client)
            if tls := site.tls:  # Otherwise SIGHUP keeps its usual meaning, so that `view` ends with its terminal.
                reloading.log.setLevel("INFO")
                reloader = Reloader([Watched("certificates", tls.files, tls.load)])
                cleanup.push_async_callback(reloader.close)
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.reload)
            async with serve(client, site.listener, site.secret, tls.context() if tls else None, first_view):
                tune_process()
                print(f"listening on {site.printed_url}", flush=True)
                await asyncio.Event().wait()

    logs.configure("warning")
    with site.listener, contextlib.suppress(asyncio.CancelledError):
        asyncio.run(main())
