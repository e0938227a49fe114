"""From the arguments of the calls that take several tensors to their members, names and labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from clsched.graph.expression import Expression
from clsched.labels import Axis
from clsched_client._api.attrs import labels_for
from clsched_client._lazy import Lazy
from clsched_client._transport.encoding import Keep
from clsched_client._transport.values import KeepOptions, Options, options_of, text

Names = str | Sequence[str | None] | None
AxesLike = Sequence[Axis | str | None] | None


def members(tensors: Any) -> Iterable[Any]:
    if isinstance(tensors, Mapping):
        return tensors.values()
    return tensors if isinstance(tensors, Iterable) and not isinstance(tensors, Lazy | str) else [tensors]


def checked_prefix(prefix: object) -> str:
    return text("a prefix", prefix, may_be_empty=True)


def prefixed(prefix: str | None, keys: Iterable[Any]) -> list[str | None]:
    if prefix is None:
        return [None for _ in keys]
    return [checked_prefix(prefix) + text("a key", key, may_be_empty=True) or None for key in keys]


def keep_sinks(
    outputs: Sequence[Expression], names: Sequence[Any], given: Mapping[str, Any]
) -> tuple[list[Keep], Options]:
    options = dict(given)
    axes, attrs = options.pop("axes", None), options.pop("attrs", None)
    sinks = [
        Keep.new("" if name is None else text("a name", name), labels_for(output, axes, attrs))
        for output, name in zip(outputs, names, strict=True)
    ]
    return sinks, options_of(options, KeepOptions)
