"""The `clsched` command."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from clsched import __version__
from clsched.cli.terminal import printable
from clsched.errors import Error


def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"clsched {__version__}")
        raise typer.Exit


def application() -> typer.Typer:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log repeats what errors say; it is read at import
    from clsched.cli import backup, bench, demo, serve, status, tensors, web

    app = typer.Typer(
        help="Slices, permutes, converts and reduces tensors on OpenCL devices, and serves them over gRPC.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(invoke_without_command=True)(_options)
    commands = serve.serve, demo.demo, tensors.run, tensors.put, tensors.get, tensors.ls, tensors.rm
    operating = status.devices, status.top, status.jobs, status.cancel, backup.backup
    for command in (*commands, *operating, bench.bench, web.web, web.view):
        app.command()(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        application()(arguments, prog_name="clsched")
    except (Error, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        sys.exit(f"clsched: {printable(cause)}")
