"""Graphs, the operators that assemble their results, and the planner."""

import einops
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import clsched
from clsched import ConcatLayer, InputLayer, OutputLayer, PermuteLayer, SliceLayer, Stream, StridedSliceLayer
from clsched.graph.expression import flatten
from clsched.graph.planner import plan
from clsched_client import InvalidArgument, ResourceExhausted, concatenate, stack
from tests.support.arrays import assert_same, noise
from tests.support.graphs import compute, grow


@pytest.mark.slow
@pytest.mark.parametrize("computing", [False, True])
@settings(max_examples=400)
@given(
    data=st.data(),
    shape=hnp.array_shapes(max_dims=3, min_side=2, max_side=6),
    dtype=st.sampled_from(["uint8", "int16", "int64"]),
)
def test_random_graphs_equal_numpy(blocking, computing, data, shape, dtype):
    values = [(blocking.tensor(array), array) for array in (noise(shape, dtype, seed) for seed in range(2))]
    for _ in range(data.draw(st.integers(2, 10))):
        operand = data.draw(
            st.sampled_from([value for value in values if value[1].size < 5000 and value[1].ndim < 7][-3:])
        )
        computes = computing and operand[1].size and data.draw(st.booleans())
        values.append(compute(data.draw, *operand) if computes else grow(data.draw, *operand, values))
    tensors, arrays = zip(values[-1], *data.draw(st.lists(st.sampled_from(values), max_size=3)), strict=True)
    for result, array in zip(blocking.read(tensors), arrays, strict=True):
        assert_same(result, array)


async def test_the_other_view_operators(client):
    array = noise((2, 8, 6, 4))
    tensor, pattern = client.tensor(array), "n (c a) h w -> (n h) c (w a)"
    for result, expected in (
        (tensor.rearrange(pattern, a=2), einops.rearrange(array, pattern, a=2)),
        (tensor.channel_shuffle(2), array[:, [0, 4, 1, 5, 2, 6, 3, 7]]),
        (tensor.space_to_depth(2, "NHWC"), einops.rearrange(array, "n (h y) (w x) c -> n h w (y x c)", y=2, x=2)),
        (tensor[:1].squeeze(), array[0]),
        (tensor.unstack(2)[3], array[:, :, 3]),
        (tensor.take([5, -1]), array.take([5, -1])),
        (tensor.take([9, -7], 1, mode="wrap"), array.take([9, -7], 1, mode="wrap")),
        (tensor.reshape(16, -1, order="F"), array.reshape(16, -1, order="F")),
    ):
        assert_same(await result.read(), expected)


async def test_a_finalized_stream_runs_on_many_inputs(client):
    stream = Stream(device=0) << InputLayer((4, 6), "uint16") << StridedSliceLayer((0, 5), (4, 0), (1, -2), name="odd")
    stream << PermuteLayer((1, 0)) << OutputLayer()
    other = stream.branch() << InputLayer((2, 3), "uint16")
    stream << ConcatLayer(stream.branch("odd"), other) << OutputLayer()
    graph = stream.finalize()
    for seed in range(3):
        a, b = noise((4, 6), seed=seed), noise((2, 3), seed=seed)
        turned, joined = await client.run(graph, [await client.put(a), b])
        assert_same(turned, a[:, 5:0:-2].T)
        assert_same(joined, np.concatenate([a[:, 5:0:-2], b]))
    with pytest.raises(InvalidArgument, match=r"input 1 must be uint16\[2, 3\]"):
        await client.run(graph, [a, a])


def test_both_front_ends_build_the_same_graph(blocking):
    lazy = blocking.tensor(np.zeros((4, 6), "f4")).slice((1,), (3,)).T.pad(1)._expression
    stream = Stream() << InputLayer((4, 6)) << SliceLayer((1,), (3,)) << PermuteLayer((1, 0)) << clsched.PadLayer(1)
    assert stream.finalize() == flatten([lazy]).graph([lazy])


def test_an_error_names_the_layer():
    with pytest.raises(InvalidArgument, match="node 'turn': permute: axis 5"):
        Stream() << InputLayer((4, 6)) << PermuteLayer((0, 5), name="turn")
    with pytest.raises(InvalidArgument, match="no layer is named 'gone'"):
        Stream().branch("gone")


def planned(*tensors):
    outputs = [tensor._expression for tensor in tensors]
    return plan(flatten(outputs).graph(outputs))


def test_concatenation_writes_straight_into_its_output(blocking, capsys):
    a, b = (blocking.tensor(np.zeros((8, n), "f4")) for n in (3, 5))
    concatenate([a[::-1], b], 1).T.explain()
    assert capsys.readouterr().out.startswith("launches: 2, bytes moved: 256, workspace: 0\n")


def test_common_work_is_shared_and_workspace_is_reused(blocking):
    tensor = blocking.tensor(np.zeros((35, 6), "f4"))

    def scramble(value):
        return value.T.reshape(35, 6)

    assert len(planned(scramble(scramble(tensor))[:3], scramble(scramble(tensor))[3:]).moves) == 2 + 2
    for _ in range(20):
        tensor = scramble(tensor)
    assert planned(tensor).workspace_bytes == 2 * 1024


async def test_stacking_1024_crops_is_one_launch(client):
    array, rng = noise((64, 20, 20, 3), "uint8"), np.random.default_rng(0)
    images = await client.put(array)
    crops = [np.s_[n, y : y + 8, x : x + 8] for n, y, x in rng.integers(0, (64, 12, 12), (1024, 3))]
    before = (await client.devices())[0].launches
    result = await stack([images[crop] for crop in crops]).transpose(0, 3, 1, 2).read()
    assert_same(result, np.stack([array[crop] for crop in crops]).transpose(0, 3, 1, 2))
    assert (await client.devices())[0].launches == before + 1


async def test_repeated_diamonds_do_not_multiply_the_work(client):
    array = noise((8, 8))
    tensor = client.tensor(array)
    for _ in range(300):
        tensor, array = concatenate([tensor[3:], tensor[:3]]).T, np.concatenate([array[3:], array[:3]]).T
    assert len(planned(tensor).moves) < 3000
    assert_same(await tensor.read(), array)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda c, t: concatenate([t, t.T]), "may differ only on axis 0"),
        (lambda c, t: concatenate([t, c.tensor(np.zeros((4, 5), "f4"))]), "dtypes are not promoted"),
        (lambda c, t: concatenate([t, np.zeros((4, 5))]), "wrap an array"),
        (lambda c, t: stack([t, t[1:]]), "tensor 1 has shape"),
        (lambda c, t: t.take([0, 4], 0), "index 4 is out of range"),
        (lambda c, t: t.take([0.5], 0), "array of integers"),
        (lambda c, t: t.split(3), "does not divide"),
        (lambda c, t: t.pad(-1), "0 or more"),
        (lambda c, t: t.pad(1, 300), "not a value of uint8"),
        (lambda c, t: t.tile((2**40, 2**40)), "overflows"),
        (lambda c, t: t.rearrange("a b -> a"), "does not apply"),
    ],
)
def test_bad_graphs_raise_at_once(blocking, build, cause):
    with pytest.raises(InvalidArgument, match=cause):
        build(blocking, blocking.tensor(np.zeros((4, 5), "u1")))


async def test_an_output_too_large_for_the_device_launches_nothing(client):
    tensor, before = await client.put(noise((4, 5))), (await client.devices())[0].launches
    for huge in (tensor.tile((2**20, 2**20)), tensor.pad(2**20)):
        for call in (huge.keep, huge.read):
            with pytest.raises(ResourceExhausted, match="TiB"):
                await call()
    assert (await client.devices())[0].launches == before
