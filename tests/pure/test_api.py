"""The public API is a promise: a line of api.txt may be added to, but never changed or removed.

After adding to the API, run `python -m tests.pure.test_api > tests/api.txt`.
"""

import importlib
import inspect
import re
import typing
from pathlib import Path
from unittest.mock import Mock

import typer

from clsched.cli import application
from clsched.limits import Limits
from clsched.web.app import routes
from clsched.wire import clsched_pb2 as pb

MODULES = [
    "clsched",
    "clsched.device",
    "clsched_client",
    "clsched_client.acl",
    "clsched_client.sync",
    "clsched_client.dask",
    "clsched_client.xarray",
]
NAMESAKES = ["CommandQueue.write"]  # The manual has the word for another class's method.


def signature(function):
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            words.append(f"**{{{', '.join(typing.get_args(parameter.annotation)[0].__annotations__)}}}")
        elif parameter.name != "self":
            words.append(
                "*" * (parameter.kind is parameter.KEYWORD_ONLY) + str(parameter.replace(annotation=parameter.empty))
            )
    return f"({', '.join(words)})"


def python_lines():
    manual = Path("docs/api.md").read_text()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not callable(getattr(module, name)):
                continue
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            made_by_users = inspect.isfunction(value) or not (
                issubclass(value, Exception) or "Made by" in (value.__doc__ or "")
            )
            yield full + (signature(value) if made_by_users else "")
            for member, attribute in inspect.getmembers(value) if inspect.isclass(value) else ():
                if member[0] != "_" and f"{name}.{member}" not in NAMESAKES and re.search(rf"\b{member}\b", manual):
                    yield f"{full}.{member}" + (signature(attribute) if inspect.isfunction(attribute) else "")


def command_lines():
    root = typer.main.get_command(application())
    yield from (f"clsched {'/'.join(parameter.opts)}" for parameter in root.params)
    for name, command in root.commands.items():
        yield from (f"clsched {name} {'/'.join(parameter.opts)}" for parameter in command.params)
    yield from (f"--limit {name}" for name in vars(Limits()))


def proto_lines():
    for name, message in pb.DESCRIPTOR.message_types_by_name.items():
        for field in message.fields:
            kind = field.message_type.name if field.message_type else field.type
            yield f"{name}.{field.name} = {field.number}: {kind}"
    yield from (f"{name} = {number}" for name, number in pb.Priority.items())
    for method in pb.DESCRIPTOR.services_by_name["SchedulerService"].methods:
        yield f"rpc {method.name}({'stream' * method.client_streaming}) ({'stream' * method.server_streaming})"


def route_lines():
    return [f"GET /SECRET/{path}" for path in routes(client=Mock()) if not path.startswith(("api/", "static/"))]


def lines():
    return [*python_lines(), *command_lines(), *proto_lines(), *route_lines()]


def test_the_api_is_as_pinned():
    assert lines() == Path("tests/api.txt").read_text().splitlines()


def test_the_manual_lists_every_export():
    manual = Path("docs/api.md").read_text()
    names = [name for module in MODULES for name in importlib.import_module(module).__all__]
    assert [name for name in names if not re.search(rf"`{name}\b", manual)] == []


if __name__ == "__main__":
    print(*lines(), sep="\n")
