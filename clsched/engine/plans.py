"""Plans with parameters. A form is checked and configured once, and serves every job and tile that has it."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from clsched.device import Buffer, ConfiguredOperator
from clsched.errors import Error
from clsched.formula import Formula
from clsched.graph.cropping import picks_of
from clsched.graph.form import Form
from clsched.graph.graph import Graph, scale_count
from clsched.graph.plan import Resampling
from clsched.graph.planner import passed_through
from clsched.graph.tiling import exceeds_one_run
from clsched.kernels.gpu_shapes import SEARCHED_BYTES
from clsched.limits import KIB, MIB, footprint
from clsched.ops import Histogram, Pointwise, Restride, TensorPack
from clsched.queue.worker import Worker
from clsched.tensor import Array, TensorInfo

BYTES_PER_VALUE = 1024
"""About what the Python objects of one node take."""

_CACHE_BYTES = 32 * MIB
_BYTES_PER_SCALE, _BYTES_PER_BIN = 48, 24
_LIGHT_NODES, _LIGHT_ARGUMENT_BYTES = 64, 128 * KIB  # Within both, new parameters are bound in under a millisecond.


class FormPlan:
    """It holds no tensors, so any number of jobs may use it at once."""

    def __init__(self, form: Form) -> None:
        """Checks the graph, which blocks."""
        graph = self.graph = form.graph()
        self.form, self.results = form, graph.results
        self.passed = passed_through(graph)
        """The outputs that need no kernel, each with the input that it is a part of."""
        self.computed = [n for n in range(len(graph.outputs)) if n not in self.passed]
        live = set(graph.outputs)
        for value in reversed(range(len(graph.inputs), len(graph.values))):
            live.update(graph.nodes[value - len(graph.inputs)].operands if value in live else ())
        self.read = [n for n in range(len(graph.inputs)) if n in live]
        """The inputs that the outputs depend on."""
        self.rank = max(value.ndim for value in graph.values)
        self.may_run_whole = not exceeds_one_run(graph.nodes, graph.values) and not _needs_cropping(graph)
        self.operators: dict[Worker, ConfiguredOperator] = {}
        self.shifts: list[tuple[int, int, int]] = []
        """For each of the form's views: its input, the bytes of an element, and its offset in the plan."""
        self._offsets: list[range] = []  # Those at which each stays inside its input.
        for value, offset in form.views.items():
            op, (operand,), _ = graph.nodes[value - len(graph.inputs)]
            assert isinstance(op, Restride)
            extent, source = op.selection.view.extent(), graph.inputs[operand]
            self.shifts.append((operand, source.dtype.itemsize, offset))
            self._offsets.append(range(offset - extent.start, offset + source.size - extent.stop + 1))
        self._samplings = {
            value: op.sampling(self._infos(form, operands)).structure
            for value, (op, operands, _) in enumerate(graph.nodes, len(graph.inputs))
            if op.resamples
        }
        argument_bytes = sum(len(getattr(node.op, "data", b"")) for node in graph.nodes)
        self.is_light = len(graph.nodes) <= _LIGHT_NODES and argument_bytes <= _LIGHT_ARGUMENT_BYTES
        self.host_bytes = BYTES_PER_VALUE * (len(graph.values) + len(graph.outputs)) + argument_bytes
        bins = sum(node.op.bins for node in graph.nodes if isinstance(node.op, Histogram))
        self.host_bytes += _BYTES_PER_SCALE * scale_count(graph.values) + _BYTES_PER_BIN * bins

    def serves(self, form: Form) -> bool:
        """Whether the parameters of an equal form are valid, and give the same results' metadata."""
        if form is self.form:
            return True
        if not all(map(range.__contains__, self._offsets, form.views.values())):
            return False
        if not form.arguments or self._has_arguments_of(form):
            return True
        values, nodes = self.graph.values, enumerate(form.nodes, len(form.inputs))
        try:
            for value, (op, operands, _) in nodes:
                if op.structure is not None and (op != (own := self.form.node(value).op) or op.resamples):
                    if op.validate(sources := self._infos(form, operands)) != values[value]:
                        return False
                    if op.resamples and op.sampling(sources).structure != self._samplings[value]:
                        return False
                    if isinstance(op, Pointwise) and op.formula(sources).steps != own.formula(sources).steps:  # type: ignore[attr-defined]
                        return False
        except Error:
            return False
        return True

    def run(self, form: Form, worker: Worker) -> "Run | None":
        """It is None if it is not configured for that device, or its kernels need origins that are better aligned."""
        if (operator := self.operators.get(worker)) is None:
            return None
        if not operator.parameters.nbytes or self._has_arguments_of(form):
            return Run(self, form, operator, None)

        def origins(value: int) -> Array:
            op, operands, _ = form.node(value)
            return picks_of(op, self.graph.values[operands[0]])[1]  # type: ignore[arg-type]

        def formula(value: int) -> Formula:
            op, operands, _ = form.node(value)
            assert isinstance(op, Pointwise)
            return op.formula([self.graph.values[n] for n in operands])

        def records(planned: Resampling) -> bytes:
            op, operands, _ = form.node(planned.value)
            views = zip(operands, planned.views, strict=True)
            own = [form.volumes[n].view if n in form.volumes else view for n, view in views]
            return planned.records(op.sampling(self._infos(form, operands)), own)

        tables = operator.parameters.tables(origins, formula, records)
        return None if tables is None else Run(self, form, operator, tables)

    def _has_arguments_of(self, form: Form) -> bool:
        return form.arguments == self.form.arguments and form.volumes == self.form.volumes

    def _infos(self, form: Form, values: Sequence[int]) -> list[TensorInfo]:
        return [form.volumes[n].info if n in form.volumes else self.graph.values[n] for n in values]


class Run(NamedTuple):
    """A plan on one device, with the parameters of one job or tile."""

    plan: FormPlan
    form: Form
    operator: ConfiguredOperator
    tables: bytearray | None
    """What the kernels are to read in place of the plan's own tables."""

    @property
    def scratch_bytes(self) -> int:
        """The memory that it may need besides its inputs and its results."""
        return footprint(self.operator.workspace()) + footprint(self.operator.parameters.nbytes)

    def pack(self, inputs: list[Buffer], results: list[Buffer], workspace: Buffer) -> TensorPack[Buffer]:
        """The results are those that it computes."""
        shifts = zip(self.plan.shifts, self.form.views.values(), strict=True)
        moved = [inputs[number].part((offset - planned) * size, 0) for (number, size, planned), offset in shifts]
        return TensorPack(inputs + moved, results, workspace)

    def passed(self, number: int, inputs: Sequence[Buffer]) -> Buffer:
        """Where an output lies that needs no kernel."""
        buffer, info, value = inputs[self.plan.passed[number]], self.plan.results[number], self.form.outputs[number]
        if info.nbytes == buffer.nbytes:
            return buffer
        view = self.form.node(value).op.selection.view  # type: ignore[attr-defined]
        return buffer.part(view.offset * info.dtype.itemsize, info.nbytes)


class Plans:
    """A bounded cache, for any thread. With `at_once`, a method gives None rather than hold up the event loop."""

    def __init__(self) -> None:
        self._cache: LRUCache[Hashable, tuple[Any, int]] = LRUCache(_CACHE_BYTES, lambda entry: entry[1])
        self._lock = threading.Lock()

    def recall(self, key: Hashable) -> Any:
        with self._lock:
            try:
                return self._cache[key][0]
            except KeyError:
                return None

    def remember(self, key: Hashable, value: object, nbytes: int) -> None:
        with self._lock:
            self._cache.pop(key, None)  # An equal key would keep the older one's parameters alive.
            if nbytes <= _CACHE_BYTES // 2:
                self._cache[key] = value, nbytes

    def plan(self, form: Form, *, at_once: bool = False) -> FormPlan | None:
        plan: FormPlan | None = self.recall(form)
        if plan and (plan.is_light or plan.form is form or not at_once) and plan.serves(form):
            return plan
        if at_once and not _is_trivial(form):
            return None
        self.remember(form, plan := FormPlan(form), plan.host_bytes)
        return plan

    def run(self, form: Form, plan: FormPlan, worker: Worker, *, at_once: bool = False) -> Run | None:
        """The plan serves the form. Its results must fit on the device."""
        if at_once and not plan.is_light and plan.form is not form:
            return None
        if run := plan.run(form, worker):
            return run
        if at_once and not (_is_trivial(form) and all(plan.results[n].nbytes <= SEARCHED_BYTES for n in plan.computed)):
            return None
        plan = FormPlan(form) if worker in plan.operators else plan
        values = [plan.graph.outputs[n] for n in plan.computed]
        operator = plan.operators[worker] = worker.device.configure_values(plan.graph, values, plan.form)
        plan.host_bytes += BYTES_PER_VALUE + operator.host_bytes
        self.remember(plan.form, plan, plan.host_bytes)
        return self.run(form, plan, worker)


def _needs_cropping(graph: Graph) -> bool:
    """Whether a resampling takes computed values, of which it may need only a few."""

    def is_computed(value: int) -> bool:
        node = graph.nodes[value - len(graph.inputs)] if value >= len(graph.inputs) else None
        return bool(node and (not isinstance(node.op, Restride) or node.operands[0] >= len(graph.inputs)))

    return any(is_computed(value) for op, operands, _ in graph.nodes if op.resamples for value in operands)


def _is_trivial(form: Form) -> bool:
    """Whether the graph is at most one view, which is quicker to plan than to hand to a thread."""
    few = len(form.inputs) + len(form.outputs) <= _LIGHT_NODES and not scale_count(form.inputs)
    return few and len(form.nodes) <= len(form.views) <= 1
