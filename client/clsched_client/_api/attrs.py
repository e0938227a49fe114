"""Which of its input's attrs an expression passes on to a file, and to a new tensor."""

from clsched import ops
from clsched.graph.expression import Expression, flatten
from clsched.images import CHANNEL_ATTRS, LABEL_IMAGE, moved
from clsched.labels import METADATA, Attrs, attrs_json, parsed_attrs
from clsched.units import kind_of
from clsched_client._interop.chunked import Chunked
from clsched_client._transport.leaves import Handle

_PICKING = ops.Restride, ops.Take, ops.Patches, ops.Concatenate, ops.Pad, ops.AsType  # With these, labels stay labels.


def inherited(value: Expression, *, with_own_axes: bool) -> str:
    """What a new tensor gets. It must have the affine: its axes alone would put it in another place in the world."""
    if not value.operands:
        return _attrs_of(value)
    if not any(map(_attrs_of, flatten([value]).leaves)):
        return ""
    attrs, keys = still_true(value), [METADATA, *["affine"] * with_own_axes]
    return attrs_json(kept) if (kept := {key: attrs[key] for key in keys if key in attrs}) else ""


def still_true(value: Expression) -> Attrs:
    """An expression has no attrs. These are those of its main input that its labels show to hold."""
    leaves, steps, _ = flatten([value])
    origin = max(
        leaves, key=lambda leaf: (leaf.info.ndim, "affine" in parsed_attrs(_attrs_of(leaf)), bool(_attrs_of(leaf)))
    )
    attrs = parsed_attrs(_attrs_of(origin))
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


def _attrs_of(leaf: Expression) -> str:
    source = leaf.source
    return source.attrs if isinstance(source, Handle) else source._attrs if isinstance(source, Chunked) else ""
