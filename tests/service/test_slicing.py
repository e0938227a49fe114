"""Slices, permutations and reshapes, through a client and a server."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from clsched import Index
from clsched_client import InvalidArgument, acl
from tests.support.arrays import ALL_DTYPES, assert_same, noise
from tests.support.graphs import regroupings

TEN = np.arange(10)


@settings(max_examples=400)
@given(
    data=st.data(),
    shape=hnp.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=7),
    dtype=st.sampled_from(ALL_DTYPES),
)
def test_random_chains_equal_numpy(blocking, data, shape, dtype):
    array = noise(shape, dtype)
    tensor = blocking.tensor(array)
    for kind in data.draw(st.lists(st.sampled_from(["index", "permute", "reshape"]), max_size=6)):
        if kind == "index":
            index = data.draw(hnp.basic_indices(array.shape, allow_newaxis=True, max_dims=7))
            tensor, array = tensor[index], np.asarray(array[index])
        elif kind == "permute":
            axes = data.draw(st.permutations(range(array.ndim)))
            tensor, array = tensor.permute(axes), array.transpose(axes)
        else:
            sizes = data.draw(regroupings(array.shape))
            tensor, array = tensor.reshape(sizes), array.reshape(sizes)
    assert_same(tensor.read(), array)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
async def test_every_dtype_moves_bit_for_bit(client, dtype):
    array = noise((37, 41, 5), dtype)
    assert_same(await (await client.put(array))[1:, ::-2].T.read(), array[1:, ::-2].T)


async def test_a_chain_is_one_launch(client):
    array = noise((40, 50, 60))
    volume = await client.put(array)
    before = (await client.devices())[0].launches
    assert_same(
        await volume[3:30, ::2].transpose(2, 0, 1).reshape(-1).read(), array[3:30, ::2].transpose(2, 0, 1).ravel()
    )
    assert (await client.devices())[0].launches == before + 1


@pytest.mark.parametrize(
    ("index", "expected"),
    [(np.s_[5:-11:-1], [5, 4, 3, 2, 1, 0]), (np.s_[0::-1], [0]), (np.s_[6:3], []), (np.s_[:: 2**70], [0])],
)
async def test_bounds_that_other_tools_got_wrong(client, index, expected):
    assert (await client.tensor(TEN)[index].read()).tolist() == expected


@pytest.mark.parametrize(
    ("shape", "axes"), [((1, 0), (-1, -2)), ((2,) * 20, range(19, -1, -1)), ((), ()), ((1, 2) * 16, range(31, -1, -1))]
)
async def test_unusual_ranks_and_sizes(client, shape, axes):
    array = noise(shape, "uint8")
    assert_same(await (await client.put(array)).permute(axes).read(), array.transpose(axes))


async def test_an_empty_tensor_takes_no_memory_and_no_launch(client):
    (before, *_) = await client.devices()
    empty = await client.put(np.empty((18, 0)))
    assert (await empty.T.read()).shape == (0, 18)
    (after, *_) = await client.devices()
    assert (after.launches, after.memory_used) == (before.launches, before.memory_used)


async def test_all_bfloat16_bit_patterns_survive(client):
    array = np.arange(65_536, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(256, 256)
    assert_same(await client.tensor(array).T.read(), array.T)


@pytest.mark.parametrize(
    ("starts", "ends", "index"),
    [
        ([2], [-1], np.s_[2:]),
        ([2], [-2], np.s_[2:9]),
        ([0, 1], [-10, -3], np.s_[:1, 1:4]),
        ([0], [-11], np.s_[:0]),
        ([4], [-99], np.s_[:0]),
        ([3, 99], [99], np.s_[3:, 6:]),
        ([], [], np.s_[:]),
    ],
)
async def test_a_negative_end_of_slice_is_inclusive(client, starts, ends, index):
    array = noise((10, 6))
    assert_same(await client.tensor(array).slice(starts, ends).read(), array[index])


@pytest.mark.parametrize(
    ("arguments", "index"),
    [
        (([1, 1], [3, 1], [1, -1], 0b01, 0b10), np.s_[:3, 1::-1]),
        (([-1, 0], [0, 9], [1, 2], 0b01, 0, 0b01), np.s_[-1, ::2]),
        (([0, 0, 1], [0, 0, 3], [1, 1, 1], 0, 0, 0b011, 0b001, 0b011), np.s_[..., None, 1:3]),
    ],
)
async def test_strided_slice_masks(client, arguments, index):
    array = noise((4, 5, 6))
    assert_same(await client.tensor(array).strided_slice(*arguments).read(), array[index])


async def test_the_acl_adaptor_counts_from_the_innermost_dimension(client):
    array = noise((4, 5, 6))
    tensor = client.tensor(array)
    for result, expected in (
        (acl.slice(tensor, [1], [-2, 3]), array[:, :3, 1:5]),
        (acl.strided_slice(tensor, [5, 2], [0], [-2], shrink_axis_mask=0b10), array[:, 2, 5:0:-2]),
        (acl.strided_slice(tensor, [2], [0], [-1], begin_mask=1, shrink_axis_mask=1), array[..., -1]),
        (acl.strided_slice(tensor, [], [], [-1]), array[..., :0]),
        (acl.permute(tensor, [1, 0]), array.transpose(0, 2, 1)),
        (acl.permute(tensor, [3, 0, 1, 2]), array[None].transpose(1, 2, 3, 0)),
        (acl.reshape(tensor, [30, 4]), array.reshape(4, 30)),
    ):
        assert_same(await result.read(), expected)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda t: t[::0], "step on axis 0 is zero"),
        (lambda t: t.slice([-1], [2]), "must be 0 or more"),
        (lambda t: t.strided_slice([0], [1, 2], [1]), "of one length"),
        (lambda t: t.strided_slice([0, 0], [1, 1], [1, 1], ellipsis_mask=3), "more than one ellipsis"),
        (lambda t: t.strided_slice([0], [1], [-1], shrink_axis_mask=1), "positive stride"),
        (lambda t: t.permute((0, 0)), "repeat an axis"),
        (lambda t: t.permute((0,)), "each of the 2 axes"),
        (lambda t: t.reshape(7, -1), "do not fill"),
        (lambda t: t.reshape(-1, -1), "one -1"),
        (lambda t: t.reshape(2.5, 8), "must be integers"),
        (lambda t: t[(None,) * 31], "rank 33"),
        (lambda t: acl.permute(t, [1, 1]), "not a permutation"),
        (lambda t: acl.slice(t, [0, 0, 0], []), "too many"),
    ],
)
def test_bad_arguments_raise_at_once(blocking, build, cause):
    with pytest.raises(InvalidArgument, match=cause):
        build(blocking.tensor(np.zeros((4, 5))))


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (4, "index 4 is out of range"),
        ((0, 0, 0), "too many"),
        ((..., ...), "one ellipsis"),
        (True, "take"),
        (([0, 1], [1, 2]), "only one"),
        (np.arange(2.0), "integers or bools"),
        ([0, 4], "out of range"),
        (np.ones(3, bool), "mask"),
        (1.0, "take"),
    ],
)
def test_a_bad_index_is_an_index_error_too(blocking, index, cause):
    with pytest.raises(IndexError, match=cause) as raised:
        blocking.tensor(np.zeros((4, 5)))[index]
    assert isinstance(raised.value, InvalidArgument)


def test_an_index_as_text():
    assert Index.parse(" [..., None, -1, 1:, ::-2 ] ").items == np.s_[..., None, -1, 1:, ::-2]
    for text in ("a", "1:2:3:4", "1,,2", "__import__('os')"):
        with pytest.raises(InvalidArgument, match="cannot read"):
            Index.parse(text)
    assert Index.parse("np.newaxis, 1").items == (None, 1)
    with pytest.raises(InvalidArgument, match="FULLWIDTH COMMA"):
        Index.parse("1\uff0c2")


@pytest.mark.parametrize(
    "text", ["1:3, ::\u22121", "np.s_[1:3, ::-1]", "volume[1:3, \u2026, ::\u20131]", "\u201c1:3, Ellipsis, ::-1\u201d"]
)
def test_pasted_index_text_is_read(text):
    array = np.arange(30).reshape(5, 6)
    np.testing.assert_array_equal(array[Index.parse(text).items], array[1:3, ::-1])


class OneElement:
    """Like an array of PyTorch, it passes for an integer whatever its dtype and rank."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype

    def __index__(self):
        return 1


@pytest.mark.parametrize(
    "item", [True, np.True_, np.array([1]), OneElement((1,), "int64"), OneElement((), "torch.bool"), np.ma.masked]
)
def test_an_array_or_a_bool_is_no_index(item):
    assert Index(OneElement((), "int64")).items == (1,)
    with pytest.raises(InvalidArgument, match="take"):
        Index(item)
