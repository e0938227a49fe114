"""Where a plan's temporaries lie in its workspace."""

from bisect import bisect_left, insort
from itertools import accumulate

from clsched.graph.plan import Move, Role, Slot
from clsched.view import View

_ALIGNMENT = 256


def lay_out(moves: list[Move], temporaries: list[int]) -> tuple[tuple[Move, ...], int]:
    """Gives each temporary a region of the workspace. A region is free again after the last move that touches it."""
    touched = [{slot.number for slot in (*move.sources, move.target) if slot.role is Role.WORKSPACE} for move in moves]
    last_use = {temporary: n for n, numbers in enumerate(touched) for temporary in numbers}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []  # (size, region), sorted
    regions: dict[int, int] = {}
    for n, (_, target, _) in enumerate(moves):
        if target.role is Role.WORKSPACE and target.number not in regions:
            needed = -(-temporaries[target.number] // _ALIGNMENT) * _ALIGNMENT
            if not free:
                free.append((0, len(sizes)))
                sizes.append(0)
            size, region = free.pop(min(bisect_left(free, (needed, 0)), len(free) - 1))
            regions[target.number], sizes[region] = region, max(size, needed)
        for temporary in touched[n]:
            if last_use[temporary] == n:
                insort(free, (sizes[regions[temporary]], regions[temporary]))
    starts = [0, *accumulate(sizes)]

    def settle(slot: Slot, view: View, itemsize: int) -> tuple[Slot, View]:
        if slot.role is not Role.WORKSPACE:
            return slot, view
        return Slot(Role.WORKSPACE), view._replace(offset=view.offset + starts[regions[slot.number]] // itemsize)

    settled = []
    for slots, target, copy in moves:
        slots, views = zip(*map(settle, slots, copy.sources, copy.source_itemsizes), strict=True)
        target, dst = settle(target, copy.dst, copy.itemsize)
        settled.append(Move(slots, target, copy._replace(sources=views, dst=dst)))
    return tuple(settled), starts[-1]
