"""From the arguments of `save` to the outputs of its job."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from clsched import ops
from clsched.errors import InvalidArgument, brief
from clsched.graph.expression import Expression, flatten
from clsched.images import CHANNEL_ATTRS, LABEL_IMAGE, Labelled, laid_out, moved
from clsched.labels import METADATA, Attrs, Labels, attrs_json, checked_axes, parsed_attrs
from clsched.tensor import integers
from clsched.units import kind_of
from clsched_client._api.arguments import attrs_of
from clsched_client._lazy import Lazy
from clsched_client._transport.encoding import Save
from clsched_client._transport.values import Options, SaveOptions, options_of, text

_PICKING = ops.Restride, ops.Take, ops.Patches, ops.Concatenate, ops.Pad, ops.AsType  # With these, labels stay labels.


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
    note = partial(warnings.warn, stacklevel=1)
    labelled = {
        text("a key", key): Labelled(
            tensor,
            tensor.axes if axes is None else checked_axes(axes, tensor.ndim),
            _still_true(tensor._expression) if attrs is None else parsed_attrs(attrs_json(attrs)),
        )
        for key, tensor in tensors.items()
    }
    if any(tensor.quantization for tensor in tensors.values()):
        note("the values are as stored, and the file cannot say that they are quantized; dequantize gives real ones")
    laid, sizes = laid_out(path, labelled, note, levels, method), integers("chunks", () if chunks is None else chunks)
    sinks = [Save(path, key, Labels.of(each.axes, each.attrs), sizes) for key, each in laid.items()]
    return [each.values._expression for each in laid.values()], sinks, options_of(options, SaveOptions)


def _still_true(value: Expression) -> Attrs:
    """An expression has no attrs. But a file should keep those of its main input that its labels show to hold."""
    leaves, steps, _ = flatten([value])
    origin = max(
        leaves, key=lambda leaf: (leaf.info.ndim, "affine" in parsed_attrs(attrs_of(leaf)), bool(attrs_of(leaf)))
    )
    attrs = parsed_attrs(attrs_of(origin))
    if not steps:
        return attrs
    keys = [METADATA, "affine"]
    before, after = (
        [p for p in zip(each.info.shape, each.axes, strict=True) if kind_of(p[1]) == "channel"]
        for each in (origin, value)
    )
    keys += CHANNEL_ATTRS * (before == after and all(axis and axis.placed for _, axis in before))
    keys += [LABEL_IMAGE] * all(_keeps_values(step.op) for step in steps)
    kept = {key: attrs[key] for key in keys if key in attrs}
    is_in_place = origin.info.shape == value.info.shape and all(isinstance(step.op, ops.Pointwise) for step in steps)
    return kept if is_in_place else moved(kept, origin.axes, value.axes)


def _keeps_values(op: ops.Operator | None) -> bool:
    is_nearest = isinstance(op, ops.Resample | ops.Resize) and not op.order
    return is_nearest or isinstance(op, _PICKING) or (isinstance(op, ops.Downsample) and op.method != "mean")
