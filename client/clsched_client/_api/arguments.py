"""From the arguments of the calls that take several tensors to their members, names and labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from clsched.graph.expression import Expression
from clsched.labels import METADATA, Axis, Labels, attrs_json, checked_axes, parsed_attrs
from clsched_client._interop.chunked import Chunked
from clsched_client._lazy import Lazy
from clsched_client._transport.encoding import Keep
from clsched_client._transport.leaves import File, Handle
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


def attrs_of(leaf: Expression) -> str:
    source = leaf.source
    return source.attrs if isinstance(source, Handle) else source._attrs if isinstance(source, Chunked) else ""


def _inherited(output: Expression) -> str:
    """A checkpoint's metadata says nothing of the values, so it is the one attr that operators leave true."""
    origin = output
    while origin.operands:
        origin = origin.operands[0]
    attrs = attrs_of(origin)
    if origin is output:
        return attrs
    metadata = parsed_attrs(attrs).get(METADATA) if METADATA in attrs else None
    return attrs_json({METADATA: metadata}) if metadata else ""


def keep_sinks(
    outputs: Sequence[Expression], names: Sequence[Any], given: Mapping[str, Any]
) -> tuple[list[Keep], Options]:
    """Unless others are given, each tensor has its expression's axes, and a copy of a resident one has its attrs."""
    options = dict(given)
    axes, attrs = options.pop("axes", None), options.pop("attrs", None)
    attrs = None if attrs is None else attrs_json(attrs)
    sinks = []
    for output, name in zip(outputs, names, strict=True):
        rank = None if isinstance(output.source, File) else output.info.ndim
        labels = Labels(output.labels or () if axes is None else checked_axes(axes, rank), attrs or _inherited(output))
        sinks.append(Keep.new("" if name is None else text("a name", name), labels))
    return sinks, options_of(options, KeepOptions)
