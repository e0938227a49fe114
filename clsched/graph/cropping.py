"""Finds the box of an input that a graph reads, and restates the graph for an input that is just that box."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from clsched.graph.expression import Expression, flatten, substitute
from clsched.graph.graph import Graph, Node
from clsched.ops import Restride
from clsched.tensor import TensorInfo
from clsched.view import Box, Leg, View, Walk, box_shape


def cropped(graph: Graph, inputs: Collection[int]) -> tuple[Graph, dict[int, Box]]:
    """The box that each of those inputs can be cut down to, if any, and the graph that takes those boxes instead."""
    if not inputs or not graph.nodes:
        return graph, {}
    leaves = [Expression(info) for info in graph.inputs]
    outputs = substitute(graph, leaves)  # This folds each chain of views into one.
    steps = flatten(outputs).steps
    numbers = {expression: number for number, expression in enumerate(leaves + steps)}
    nodes = [Node(step.op, tuple(numbers[each] for each in step.operands), step.name) for step in steps if step.op]
    users = defaultdict(list)
    for position, node in enumerate(nodes):
        for operand in node.operands:
            users[operand].append(position)

    infos, boxes = list(graph.inputs), {}
    for n in set(inputs) - set(graph.outputs):
        views = {
            p: op.selection for p in users[n] if isinstance(op := nodes[p].op, Restride) and op.selection.view.size
        }
        walks = {p: walk for p, each in views.items() if infos[n].ndim and (walk := Walk.of(each.view, infos[n].shape))}
        if not walks or len(walks) < len(users[n]):
            continue
        if box_shape(box := _bounds(list(walks.values()))) != infos[n].shape:
            boxes[n], infos[n] = box, TensorInfo(box_shape(box), infos[n].dtype)
            for p, walk in walks.items():
                nodes[p] = nodes[p]._replace(op=Restride(views[p]._replace(view=_inside(walk, box))))
    if not boxes:
        return graph, {}
    return Graph(tuple(infos), tuple(nodes), tuple(numbers[output] for output in outputs)), boxes


def _bounds(walks: Sequence[Walk]) -> Box:
    """The smallest box that holds every position of the walks."""
    box = []
    for axis, first in enumerate(walks[0].start):
        ends, step = [], 0
        for walk in walks:
            legs = [leg for leg in walk.legs if leg.axis == axis]
            reaches = [(leg.size - 1) * leg.step for leg in legs]
            ends += [walk.start[axis] + sum(bound(reach, 0) for reach in reaches) for bound in (min, max)]
            step = math.gcd(step, walk.start[axis] - first, *(leg.step for leg in legs))
        box.append(range(min(ends), max(ends) + 1, step or 1))
    return tuple(box)


def _inside(walk: Walk, box: Box) -> View:
    start = tuple(span.index(position) for span, position in zip(box, walk.start, strict=True))
    legs = tuple(Leg(leg.size, leg.axis, leg.step // box[leg.axis].step) for leg in walk.legs)
    return Walk(start, legs).over(View.contiguous(box_shape(box)).strides, 0)
