"""The part of a box that a turned or sheared resampling reads, so that a source can leave out the chunks around it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clsched.tensor import Array

_MARGIN = 1.01  # A sample reads the elements within one step of it along each axis.
_FAR = 2.0**40  # Beyond this, float64 could miss an element.


class Slab(NamedTuple):
    """The positions p for which low <= normal . p <= high."""

    normal: tuple[float, ...]
    low: float
    high: float


class Region(tuple[Slab, ...]):
    """What lies in all of some slabs. With none, that is everything."""

    @staticmethod
    def around(matrix: Array, shape: Sequence[int], axes: Mapping[int, int]) -> "Region":
        """One that has all the elements beside the positions `matrix @ (*i, 1)`. Only some axes are free.

        Each of those comes with the distance between the elements along it that are interpolated.
        """
        edges, origin = (matrix[:, :-1] * np.subtract(shape, 1)).T, matrix[:, -1]
        if len(axes) not in (2, 3) or max(abs(edges).max(initial=0), abs(origin).max()) > _FAR:
            return Region()
        sides = sorted((edge for edge in edges[:, list(axes)] if edge.any()), key=np.linalg.norm)[-3:]
        if len(axes) == 2:
            normals = [side[::-1] * [1, -1] for side in sides]
        else:
            normals = [
                np.cross(*pair) for pair in itertools.combinations(sides if sides[1:] else [*sides, *np.eye(3)], 2)
            ]
        slabs = []
        for own in (each for each in normals if np.count_nonzero(each) > 1):
            (normal := np.zeros(len(matrix)))[list(axes)] = own / abs(own).sum()
            reaches, start, margin = edges @ normal, origin @ normal, _MARGIN * max(axes.values())
            low, high = start + reaches.clip(None, 0).sum() - margin, start + reaches.clip(0).sum() + margin
            slabs.append(Slab(tuple(normal.tolist()), float(low), float(high)))
        return Region(slabs)

    def touches(self, box: Sequence[range]) -> bool:
        """It is False only if the box has no position in the region."""
        for normal, low, high in self:
            ends = [(each * span[0], each * span[-1]) for each, span in zip(normal, box, strict=True)]
            if sum(map(max, ends)) < low or sum(map(min, ends)) > high:
                return False
        return True

    def share(self, box: Sequence[range], chunk: Sequence[int]) -> float:
        """About what part of the chunks of a box around the region it touches."""
        share = 1.0
        for normal, low, high in self:
            sides = [
                (abs(each), size, span.stop - span.start) for each, size, span in zip(normal, chunk, box, strict=True)
            ]
            width = math.hypot(*(each * (extent + size) for each, size, extent in sides))
            share *= min((high - low + sum(each * size for each, size, _ in sides)) / width, 1)
        return share


EVERYWHERE = Region()
