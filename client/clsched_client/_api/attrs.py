"""Which of its inputs' attrs an expression passes on to a file, and to a new tensor."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from clsched import ops
from clsched.graph.axes import result_axes
from clsched.graph.expression import Expression, flatten
from clsched.images import CHANNEL_ATTRS, LABEL_IMAGE, is_in_affine, moved_affine
from clsched.labels import METADATA, Attrs, Axes, attrs_json, parsed_attrs
from clsched.units import kind_of
from clsched_client._interop.chunked import Chunked
from clsched_client._transport.leaves import Handle

_SAME_PLACE = 1e-4  # Programs that write the same affine round it differently.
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
    """An expression has no attrs. These are those of its inputs that its labels show to hold."""
    leaves, steps, _ = flatten([value])
    given = {leaf: parsed_attrs(_attrs_of(leaf)) for leaf in leaves}
    if not steps:
        return given[value]
    main = max(leaves, key=lambda leaf: (leaf.info.ndim, bool(given[leaf])))
    before, after = (
        [p for p in zip(each.info.shape, each.axes, strict=True) if kind_of(p[1]) == "channel"]
        for each in (main, value)
    )
    keys = [*CHANNEL_ATTRS] * (before == after and all(axis and axis.placed for _, axis in before))
    keys += [LABEL_IMAGE] * all(_keeps_values(step.op) for step in steps)
    kept = {key: given[main][key] for key in keys if key in given[main]}
    kept |= next(({METADATA: attrs[METADATA]} for attrs in given.values() if METADATA in attrs), {})
    affines = {leaf: attrs["affine"] for leaf, attrs in given.items() if "affine" in attrs}
    return kept | ({"affine": affine} if affines and (affine := _affine(value, steps, affines)) else {})


def _affine(value: Expression, steps: list[Expression], affines: dict[Expression, Any]) -> Any:
    """That of the inputs whose voxels have a known place in the result, if those agree."""
    found = [
        affines[leaf] if stayed else moved_affine(affines[leaf], leaf.axes, value.axes)
        for leaf, stayed in _placed(value, steps, affines).items()
    ]
    first, *others = [each for each in found if each] or [None]
    with contextlib.suppress(TypeError, ValueError):  # An attr may hold anything.
        if all(np.allclose(first, other, 1e-5, _SAME_PLACE) for other in others):
            return first
    return None


def _placed(value: Expression, steps: list[Expression], leaves: Iterable[Expression]) -> dict[Expression, bool]:
    """Those of the leaves whose voxels have a known place in the value, and whether that is where they were."""
    placed = defaultdict[Expression, dict[Expression, bool]](dict, {leaf: {leaf: True} for leaf in leaves})
    labels = dict[Expression, Axes]()
    for step in steps:
        assert step.op
        # A step that a view has moved through has no labels of its own.
        sources = [each.info for each in step.operands], [labels.get(each, each.axes) for each in step.operands]
        labels[step] = step.labels or result_axes(step.op, *sources, step.info.ndim)
        own, is_pointwise = placed[step], isinstance(step.op, ops.Pointwise)
        for operand in step.operands:
            stays, sizes = is_pointwise and operand.info.shape == step.info.shape, _space(operand, labels)
            is_labelled = len(sizes) == 3 and (not is_pointwise or sizes == _space(step, labels))
            for leaf, stayed in placed[operand].items():
                if is_labelled or (stayed and stays):
                    own[leaf] = own.get(leaf, False) or (stayed and stays)
    return placed[value]


def _space(value: Expression, labels: dict[Expression, Axes]) -> dict[str, int]:
    pairs = zip(labels.get(value, value.axes), value.info.shape, strict=True)
    return {axis.name: size for axis, size in pairs if is_in_affine(axis)}


def _keeps_values(op: ops.Operator | None) -> bool:
    is_nearest = isinstance(op, ops.Resample | ops.Resize) and not op.order
    return is_nearest or isinstance(op, _PICKING) or (isinstance(op, ops.Downsample) and op.method != "mean")


def _attrs_of(leaf: Expression) -> str:
    source = leaf.source
    return source.attrs if isinstance(source, Handle) else source._attrs if isinstance(source, Chunked) else ""
