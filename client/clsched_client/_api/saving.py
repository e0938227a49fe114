"""From the arguments of `save` to the outputs of its job."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from clsched.errors import InvalidArgument, brief
from clsched.graph.expression import Expression
from clsched.images import Labelled, laid_out
from clsched.labels import Labels, attrs_json, parsed_attrs
from clsched.tensor import integers
from clsched_client._api.attrs import labels_for
from clsched_client._lazy import Lazy
from clsched_client._transport.encoding import Save
from clsched_client._transport.values import Options, SaveOptions, options_of, text


def saving(
    tensors: Mapping[Any, Lazy],
    path: Any,
    chunks: Sequence[int] | None,
    levels: int | None,
    method: str | None,
    given: Mapping[str, Any],
) -> tuple[list[Expression], list[Save], Options]:
    path, options = text("a path", os.fspath(path) if isinstance(path, os.PathLike) else path), dict(given)
    axes, attrs = options.pop("axes", None), options.pop("attrs", None)
    if not tensors:
        raise InvalidArgument(f"there is no tensor to save in {brief(path)}")

    def note(cause: str) -> None:
        warnings.warn(f"{brief(path)}: {cause}", stacklevel=1)

    labelled = {}
    for key, tensor in tensors.items():
        own = labels_for(tensor._expression, axes, attrs, note)
        labelled[text("a key", key)] = Labelled(tensor, own.axes or tensor.axes, parsed_attrs(own.attrs))
    if any(tensor.quantization for tensor in tensors.values()):
        note("the values are as stored, and the file cannot say that they are quantized; dequantize gives real ones")
    laid, sizes = laid_out(path, labelled, note, levels, method), integers("chunks", () if chunks is None else chunks)
    sinks = [Save(path, key, Labels(each.axes, attrs_json(each.attrs)), sizes) for key, each in laid.items()]
    return [each.values._expression for each in laid.values()], sinks, options_of(options, SaveOptions)
