"""Groups of options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def with_options(defaults: dict[str, Any] | None = None, **group: Callable[..., Any]) -> Callable[[Command], Command]:
    """Gives a command the parameters of a function as options. One of its arguments gets what the function makes."""
    ((argument, make),) = group.items()
    added = [
        parameter.replace(default=(defaults or {}).get(name, parameter.default))
        for name, parameter in inspect.signature(make).parameters.items()
    ]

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
