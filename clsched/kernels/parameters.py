"""Giving a plan's tables other origins and constants, so that its launches serve another run."""

import math
from collections.abc import Callable

import numpy as np

from clsched.formula import Formula
from clsched.graph.plan import Plan, Resampling
from clsched.kernels.layout import WIDEST, Tables
from clsched.tensor import Array
from clsched.view import Copy


class Parameters:
    def __init__(self, plan: Plan, tables: Tables) -> None:
        self._gathers, self._constants, self._tables = plan.gathers, plan.parameters, tables
        self._resamplings = plan.resamplings
        self._alignments: list[list[int]] = []  # For each table of picks, one for each source.

    @property
    def nbytes(self) -> int:
        """The size of one run's own tables."""
        return len(self._tables.data) if self._tables.picks or self._constants or self._resamplings else 0

    def follow(self, copy: Copy) -> None:
        """Call it when a copy's launches have added their tables. They were chosen for the alignment of its origins."""
        if copy.origins is not None:
            sources = zip(
                copy.sources, np.bitwise_or.reduce(copy.origins).tolist(), copy.source_itemsizes, strict=False
            )
            alignments = [math.gcd(WIDEST, math.gcd(view.offset, origins) * size) for view, origins, size in sources]
            self._alignments += [alignments] * (len(self._tables.picks) - len(self._alignments))

    def tables(
        self, origins: Callable[[int], Array], formula: Callable[[int], Formula], records: Callable[[Resampling], bytes]
    ) -> bytearray | None:
        """It is None if the origins are aligned less well than the plan's. An integer is a value of the graph."""
        data = bytearray(self._tables.data)
        if self._tables.picks:
            moves = [(origins(each.value) - each.origins) @ each.steps for each in self._gathers]
            moved = np.concatenate([[0], *moves])
            for (start, picks), alignments in zip(self._tables.picks, self._alignments, strict=True):
                if (np.bitwise_or.reduce(shifts := moved[picks]) % alignments).any():
                    return None
                np.ndarray((len(picks), len(alignments) + 1), np.int64, data, start)[:, :-1] += shifts
        for value, starts in self._constants:
            for start, constant in zip(starts, formula(value).constants, strict=True):
                data[start : start + len(constant.data)] = constant.data
        for planned in self._resamplings:
            own = records(planned)
            data[planned.start : planned.start + len(own)] = own
        return data
