"""Derived tensors as inputs. Their graphs are put in front of the job's own, and their inputs become its sources."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from clsched.endpoints.resident import ResidentSource
from clsched.engine.endpoint import Recipe, Source
from clsched.graph.expression import Expression, flatten, substitute
from clsched.graph.graph import Graph, Node
from clsched.graph.growth import grown
from clsched.store.clients import Tenant
from clsched.store.resolving import Reading
from clsched.store.tensors import Definition, Derived, Resident
from clsched.tensor import TensorInfo


class _Leaf(NamedTuple):
    position: int
    info: TensorInfo


class _Branch(NamedTuple):
    """It refers to no tensor, so a cache may keep it."""

    definition: Definition
    inputs: tuple["_Leaf | _Branch", ...]


def expanded(recipe: Recipe, inputs: Sequence[Source | Reading], reader: Tenant) -> tuple[Recipe, list[Source]]:
    """The same job over sources alone. Its views go in front of the derived tensors' formulas, as in a client."""
    sources: list[Source] = []
    positions: dict[Hashable, int] = {}
    definitions: list[Definition] = []

    def tree(reading: Reading, top: Resident) -> _Leaf | _Branch:
        tensor, info, below = reading
        if isinstance(tensor, Derived):
            definitions.append(tensor.definition)
            return _Branch(tensor.definition, tuple([tree(each, top) for each in below]))
        if (position := positions.setdefault((tensor, info, top), len(sources))) == len(sources):
            sources.append(ResidentSource(tensor, info, reader, top))
        return _Leaf(position, info)

    roots: list[int | _Leaf | _Branch] = []
    for given in inputs:
        roots.append(tree(given, given.tensor) if isinstance(given, Reading) else len(sources))
        sources += [given] if isinstance(given, Source) else []

    def build() -> tuple[Sequence[Node], tuple[int, ...]]:
        values = [_value(_Leaf(root, sources[root].info) if isinstance(root, int) else root) for root in roots]
        nodes, outputs = recipe.build()
        # The job's own graph is checked against the derived tensors, so no view of one can reach past its values.
        results = substitute(Graph(tuple([value.info for value in values]), tuple(nodes), outputs), values)
        flat = flatten(results)
        numbers = {leaf: leaf.source for leaf in flat.leaves} | {s: n for n, s in enumerate(flat.steps, len(sources))}
        steps = [Node(s.op, tuple([numbers[operand] for operand in s.operands]), s.name) for s in flat.steps if s.op]
        return steps, tuple([numbers[result] for result in results])

    node_count = recipe.node_count + sum(len(each.graph.nodes) for each in definitions)
    argument_bytes = recipe.argument_bytes + sum(each.nbytes for each in definitions)
    return Recipe(build, node_count, argument_bytes, recipe.key and (recipe.key, tuple(roots))), sources


def _value(tree: _Leaf | _Branch) -> Expression:
    if isinstance(tree, _Leaf):
        return Expression(tree.info, source=tree.position)
    definition, inputs = tree
    if (latest := definition.latest) is None or latest[0] != inputs:
        latest = definition.latest = inputs, grown(definition.graph, list(map(_value, inputs)))
    return latest[1]
