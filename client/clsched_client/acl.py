"""Arm Compute Library's operators, with dimension 0 the innermost in every list and mask.

A list may be shorter than the rank. Only `perm` may be longer.
"""

from collections.abc import Sequence

from clsched.errors import InvalidArgument, brief
from clsched.tensor import integer, integers
from clsched_client._lazy import L

__all__ = ["permute", "reshape", "slice", "strided_slice"]


def slice(t: L, starts: Sequence[int], ends: Sequence[int]) -> L:
    """Unlike in NumPy, a negative end is inclusive: -1 runs through the last element."""
    whole = [0] * t.ndim, t.shape[::-1]
    return t.slice(_filled("slice: starts", starts, whole[0]), _filled("slice: ends", ends, whole[1]))


def strided_slice(
    t: L,
    starts: Sequence[int],
    ends: Sequence[int],
    strides: Sequence[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> L:
    """Whatever the stride's sign, a missing start is 0 and a missing end the size. A shrunk axis is removed."""
    starts = _filled("strided_slice: starts", starts, [0] * t.ndim)
    ends = _filled("strided_slice: ends", ends, t.shape[::-1])
    strides = _filled("strided_slice: strides", strides, [1] * t.ndim)
    if 0 in strides:
        raise InvalidArgument(f"strided_slice: strides {brief(strides[::-1])} hold a zero")
    begin, end, shrink = (_mirrored(mask, t.ndim) for mask in (begin_mask, end_mask, shrink_axis_mask))
    for axis in range(t.ndim):
        if shrink >> axis & 1:  # unlike TensorFlow's, it heeds the begin mask and takes any stride
            if begin >> axis & 1:
                starts[axis] = 0 if strides[axis] > 0 else -1
            strides[axis] = 1
    return t.strided_slice(starts, ends, strides, begin, end, shrink)


def permute(t: L, perm: Sequence[int]) -> L:
    """Dimension i of the result is dimension `perm[i]` of the source. A longer `perm` adds outer sizes of 1."""
    perm = integers("permute: perm", perm)
    rank = max(t.ndim, len(perm))
    if sorted(full := [*perm, *range(len(perm), rank)]) != list(range(rank)):
        raise InvalidArgument(f"permute: {brief(perm)} is not a permutation of the first {len(perm)} dimensions")
    return t[(None,) * (rank - t.ndim)].permute([rank - 1 - dimension for dimension in reversed(full)])


def reshape(t: L, shape: Sequence[int]) -> L:
    return t.reshape(integers("reshape: shape", shape)[::-1])


def _filled(what: str, values: Sequence[int], defaults: Sequence[int]) -> list[int]:
    """One value for each axis, in NumPy's order."""
    if len(values := integers(what, values)) > len(defaults):
        raise InvalidArgument(f"{what} {brief(values)} are too many for rank {len(defaults)}")
    return [*values, *defaults[len(values) :]][::-1]


def _mirrored(mask: int, rank: int) -> int:
    return sum(
        (integer("strided_slice: a mask", mask) >> dimension & 1) << rank - 1 - dimension for dimension in range(rank)
    )
