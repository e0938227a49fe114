"""Random puts, writes, appends, snapshots, evictions and restarts, against NumPy."""

import asyncio
import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from clsched.limits import KIB
from clsched.store import grid, stored
from tests.support.arrays import assert_same, noise
from tests.support.servers import closed_port, eventually, running

MEMORY, ROW = 512 * KIB, (12, 40)
NAMES, SEEDS, ROWS = st.sampled_from("abc"), st.integers(0, 999), st.integers(0, 12)


class Model:
    """One tensor, and some of the handles that it has had."""

    def __init__(self, array, handle):
        self.array, self.handles = array, [handle]


class Tensors(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop, self.stack, self.folder = (
            asyncio.new_event_loop(),
            contextlib.AsyncExitStack(),
            Path(tempfile.mkdtemp()),
        )
        self.address, self.models = closed_port(), {}
        self.run = self.loop.run_until_complete

    @initialize(durable=st.sampled_from([True, True, False]))
    def start(self, durable):
        self.durable = durable
        serving = running(listen=(self.address,), memory=MEMORY, state_dir=self.folder if durable else None)
        self.server = self.run(self.stack.enter_async_context(serving))
        self.client = self.run(self.server.client())

    def pick(self, data):
        model = self.models[data.draw(st.sampled_from(sorted(self.models)))]
        return model, data.draw(st.sampled_from(model.handles))

    @rule(name=NAMES, rows=ROWS, seed=SEEDS, kind=st.sampled_from(["put", "zeros", "large"]))
    def make(self, name, rows, seed, kind):
        array = noise((600 if kind == "large" and self.durable else rows, *ROW), seed=seed)
        if kind == "zeros":
            array, call = array * 0, self.client.zeros(array.shape, array.dtype, name=name, replace=True)
        else:
            call = self.client.put(array, name=name, replace=True)
        self.models[name] = Model(array, self.run(call))

    @precondition(lambda self: self.models)
    @rule(data=st.data(), seed=SEEDS)
    def write(self, data, seed):
        model, handle = self.pick(data)
        first = data.draw(st.integers(0, len(handle)))
        part = model.array[first : min(first + 20, len(handle))]
        index = data.draw(hnp.basic_indices(part.shape, allow_newaxis=True))
        part[index] = noise(np.shape(part[index]), seed=seed)
        self.run(handle[first : first + 20][index].write(part[index]))

    @precondition(lambda self: self.models)
    @rule(data=st.data(), rows=st.integers(0, 3), seed=SEEDS)
    def append(self, data, rows, seed):
        model, handle = self.pick(data)
        model.array = np.concatenate([model.array, added := noise((rows, *ROW), seed=seed)])
        model.handles = [*model.handles[-1:], self.run(handle.append(added))]
        assert model.handles[-1].shape == model.array.shape

    @precondition(lambda self: self.models)
    @rule(data=st.data(), name=st.sampled_from(["a", "b", "unnamed"]))
    def copy(self, data, name):
        model, handle = self.pick(data)
        kept = handle.keep() if name == "unnamed" else handle.keep(name, replace=True)
        self.models[name] = Model(model.array[: len(handle)].copy(), self.run(kept))

    @rule()
    def snapshot(self):
        for name, handle in self.run(self.client.snapshot("")).items():
            self.models[f"old {name}"] = Model(self.models[name].array.copy(), handle)

    @precondition(lambda self: self.models)
    @rule(data=st.data())
    def delete(self, data):
        self.run(self.client.delete(self.models.pop(data.draw(st.sampled_from(sorted(self.models)))).handles[-1]))

    @rule()
    def evict(self):
        self.server.worker.pool.make_room(MEMORY)

    @precondition(lambda self: self.durable)
    @rule()
    def restart(self):
        self.run(self.stack.aclose())
        self.start(durable=True)
        self.models = {name: model for name, model in self.models.items() if len(name) == 1}
        for model in self.models.values():
            model.handles = [self.run(self.client.attach(handle)) for handle in model.handles]

    @precondition(lambda self: self.models)
    @rule(data=st.data(), row=st.integers(0, ROW[0] - 1))
    def read_a_part(self, data, row):
        model, handle = self.pick(data)
        assert_same(self.run(handle[-3:, row].read()), model.array[: len(handle)][-3:, row])

    @rule()
    def read_all(self):
        for model in self.models.values():
            for handle in model.handles:
                assert_same(self.run(handle.read()), model.array[: len(handle)])

    @invariant()
    def memory_is_accounted_for(self):
        worker = self.server.worker
        assert worker.pool.used - worker.cache.nbytes <= worker.policy.memory.resident + worker.policy.memory.reserved

    def teardown(self):
        try:
            self.read_all()
            self.run(self.client.delete(self.run(self.client.tensors())))
            self.run(self.server.empty())
            self.run(eventually(lambda: not list(self.folder.glob("segments/*"))))
        finally:
            self.run(self.stack.aclose())
            self.loop.close()
            shutil.rmtree(self.folder)


@pytest.mark.slow
def test_the_store_equals_its_model(monkeypatch):
    """Slabs and pages are made small, so that small tensors have many."""
    monkeypatch.setattr(stored, "_SLAB_BYTES", 8 * KIB)
    monkeypatch.setattr(stored, "SPAN_BYTES", 400)
    monkeypatch.setattr(grid, "_PAGE_BYTES", 2 * KIB)
    run_state_machine_as_test(Tensors, settings=settings(max_examples=15, stateful_step_count=60))
