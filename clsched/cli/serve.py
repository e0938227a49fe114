"""`clsched serve`."""

import asyncio
import gc
import os
import signal
from collections.abc import Awaitable, Callable
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

import uvloop
from typer import Option

from clsched.cli.process import limit_arenas, trim_arenas, tune_process
from clsched.errors import Unavailable
from clsched.limits import Limits, parse_size
from clsched.service import logs
from clsched.service.settings import Settings

DEFAULTS = Settings()

_MOST_ARENAS = 32
_SHRINK_SECONDS = 10
_Text = str | None
_Path = Path | None
_LISTEN_HELP = f"HOST:PORT or unix:PATH, by default {DEFAULTS.listen[0]}. May repeat. Port 0 picks one."
_LEASE_HELP = "How long a silent client keeps its jobs and unnamed tensors."
_GRACE_HELP = "How long accepted jobs get after SIGTERM."
_LIMIT_HELP = f"May repeat. The names: {', '.join(vars(Limits()))}."
_INSECURE_HELP = "Allows listening beyond loopback without TLS and credentials."
_STORE_HELP = "An s3://, gs:// or https:// prefix, whose Zarr stores clients reach as NAME://path. May repeat."
_Level = Literal["debug", "info", "warning", "error"]
_DIRECT_HELP = "Where unencrypted connections for bulk data arrive. By default a free port, unless TLS."


def option(name: str, text: str, metavar: str | None = None, prefix: str = "CLSCHED") -> Any:
    return Option(f"--{name}", envvar=f"{prefix}_{name.upper().replace('-', '_')}", help=text, metavar=metavar)


def serve(
    listen: Annotated[list[str] | None, option("listen", _LISTEN_HELP, "ADDR")] = None,
    direct: Annotated[_Text, option("direct", _DIRECT_HELP, "ADDR|off")] = None,
    device: Annotated[_Text, option("device", "gpu, cpu or part of a name; or several, with commas.", "NAME")] = None,
    memory: Annotated[_Text, option("memory", "For each device, such as 2GiB.", "SIZE")] = None,
    lease: Annotated[float, option("lease", _LEASE_HELP, "SECONDS")] = DEFAULTS.lease_seconds,
    grace: Annotated[float, option("grace", _GRACE_HELP, "SECONDS")] = DEFAULTS.grace_seconds,
    limit: Annotated[list[str] | None, option("limit", _LIMIT_HELP, "NAME=VALUE")] = None,
    data_root: Annotated[_Path, option("data-root", "Lets clients load files from here.", "DIR")] = None,
    writable: Annotated[bool, option("writable", "Lets clients save files under the data root.")] = False,
    store: Annotated[list[str] | None, option("store", _STORE_HELP, "NAME=URL")] = None,
    state_dir: Annotated[_Path, option("state-dir", "Saves named tensors here, across restarts.", "DIR")] = None,
    shared_memory: Annotated[bool, option("shared-memory", "Lets clients on this host share memory.")] = False,
    token_file: Annotated[_Path, option("token-file", "Lines of `tenant token [key=value ...]`.", "FILE")] = None,
    tls_cert: Annotated[_Path, option("tls-cert", "The server's certificate chain, as PEM.", "FILE")] = None,
    tls_key: Annotated[_Path, option("tls-key", "Its private key.", "FILE")] = None,
    tls_client_ca: Annotated[_Path, option("tls-client-ca", "The authority for mutual TLS.", "FILE")] = None,
    insecure: Annotated[bool, option("insecure", _INSECURE_HELP)] = False,
    health: Annotated[_Text, option("health", "A plaintext port that serves only gRPC health.", "ADDR")] = None,
    metrics: Annotated[_Text, option("metrics", "An HTTP port with Prometheus metrics.", "ADDR")] = None,
    trace: Annotated[_Path, option("trace", "Writes a timeline for Perfetto on exit.", "FILE")] = None,
    spin: Annotated[bool, option("spin", "Spends a core on staying awake 2 ms after a quick answer.")] = False,
    log_level: Annotated[_Level, option("log-level", "debug logs every job.")] = "info",
) -> None:
    """Serve the devices over gRPC, until SIGTERM or Ctrl-C."""
    given = {name: value for name, value in locals().items() if name in vars(DEFAULTS)}  # Most are named as settings.
    given["listen"] = tuple(_items(listen or [])) or DEFAULTS.listen
    given["memory"] = None if memory is None else parse_size(memory)
    given["limits"] = reduce(Limits.with_setting, _items(limit or []), Limits())
    given["stores"] = dict(item.partition("=")[::2] for item in _items(store or []))
    settings = Settings(**given, lease_seconds=lease, grace_seconds=grace)
    logs.configure(log_level)
    _fill_standard_descriptors()
    limit_arenas(min(2 * len(os.sched_getaffinity(0)), _MOST_ARENAS))
    gc.disable()  # Until `tune_process`. What a start makes, such as the stored tensors, is no garbage.
    uvloop.run(_serve(settings))


def _items(values: list[str]) -> list[str]:
    return [item for value in values for item in value.split(",") if item]


def _fill_standard_descriptors() -> None:
    """A supervisor may have closed some. The loop's own would take their numbers, and libuv aborts on closing those."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


async def _serve(settings: Settings) -> None:
    from clsched.service.server import serve  # loads the driver, which the other commands may not need

    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop_on_signals() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)

    stop_on_signals()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until it serves, there is nothing to reload.
    async with serve(settings, on_failure=stop.set) as server:
        # PoCL's compiler has put its own handlers in front, which would fail a build that an accepted job waits for.
        stop_on_signals()
        loop.add_signal_handler(signal.SIGHUP, server.reloader.reload)
        tune_process()
        for address in server.addresses:
            print(f"listening on {address}", flush=True)
        shrinking = asyncio.create_task(_shrink(server.discard_staging))
        await stop.wait()
        shrinking.cancel()
    if server.failed:
        raise Unavailable("every device is lost; restart the server")


async def _shrink(discard_staging: Callable[[], Awaitable[None]]) -> None:
    """Gives back the host memory that the last peak of load has left idle, or the process would grow for days."""
    while True:
        await asyncio.sleep(_SHRINK_SECONDS)
        await discard_staging()
        await asyncio.to_thread(trim_arenas)
