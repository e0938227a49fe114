"""Giving a plan's tables other origins and scales, so that its launches serve another run."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from clsched.graph.plan import Gather
from clsched.kernels.formats import working_terms
from clsched.kernels.layout import WIDEST, Tables
from clsched.tensor import Array
from clsched.view import Copy


class Parameters:
    def __init__(self, gathers: Sequence[Gather], tables: Tables) -> None:
        self._gathers, self._tables = gathers, tables
        self._alignments: list[int] = []  # One for each table of picks.

    @property
    def nbytes(self) -> int:
        """The size of one run's own tables."""
        return len(self._tables.data) if self._tables.picks or self._tables.terms else 0

    def follow(self, copy: Copy) -> None:
        """Call it when a copy's launches have added their tables. They were chosen for the alignment of its origins."""
        if copy.origins is not None:
            starts = math.gcd(copy.src.offset, int(np.bitwise_or.reduce(copy.origins[:, 0])))
            added = len(self._tables.picks) - len(self._alignments)
            self._alignments += [math.gcd(WIDEST, starts * copy.src_itemsize)] * added

    def tables(self, origins: Callable[[int], Array], pairs: Callable[[int], Array]) -> bytearray | None:
        """It is None if the origins are aligned less well than the plan's. Both functions take a value of the graph."""
        data = bytearray(self._tables.data)
        if self._tables.picks:
            moves = [(origins(each.value) - each.origins) @ each.steps for each in self._gathers]
            moved = np.concatenate([[0], *moves])
            for (start, picks), alignment in zip(self._tables.picks, self._alignments, strict=True):
                if np.bitwise_or.reduce(shifts := moved[picks]) % alignment:
                    return None
                np.frombuffer(data, np.int64, 2 * len(picks), start)[::2] += shifts
        for start, conversion in self._tables.terms:
            assert conversion.parameter is not None
            terms = working_terms(conversion, pairs(conversion.parameter)).tobytes()
            data[start : start + len(terms)] = terms
        return data
