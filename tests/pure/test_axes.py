"""Labels, and how they follow operators. The oracle is NumPy, on arrays that hold each element's position."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clsched.errors import InvalidArgument
from clsched.graph.expression import Expression, flatten, substitute
from clsched.labels import Axis, attrs_json, checked_axes, parsed_attrs
from clsched.tensor import TensorInfo
from clsched_client import concatenate, stack, sync

Z, Y, X = AXES = Axis("z", 2.5, -10, "micrometer"), Axis("y", 0.5, 3), Axis("x", -0.25, 100)


def labelled(shape=(4, 6, 8), axes=AXES):
    return sync.Tensor(None, Expression(TensorInfo(shape, "float32"), labels=axes))


def axes_of(tensor):
    return tensor._expression.axes


def positions(shape):
    """For each name, where every element lies along that axis."""
    return {axis.name: axis.origin + axis.spacing * grid for axis, grid in zip(AXES, np.indices(shape), strict=True)}


def assert_true(axes, truth):
    for number, axis in enumerate(axes):
        if axis:
            actual = np.moveaxis(truth[axis.name], number, -1)
            claimed = axis.origin + axis.spacing * np.arange(actual.shape[-1])
            np.testing.assert_allclose(actual, np.broadcast_to(claimed, actual.shape), atol=1e-9)


@st.composite
def views(draw, shape, names):
    """A step that tensors and arrays both take, and the names that must be left after it."""
    if draw(st.booleans()):
        order = draw(st.permutations(range(len(shape))))
        return lambda a: a.transpose(order), [names[a] for a in order]
    index, left = [], []
    for size, name in zip(shape, names, strict=True):
        if draw(st.integers(0, 5)) == 0:
            index.append(None)
            left.append(None)
        single = size and draw(st.integers(0, 4)) == 0
        index.append(draw(st.integers(-size, size - 1) if single else st.slices(size)))
        left += [] if single else [name]
    return lambda a: a[(*index, ...)], left


@given(st.data(), st.tuples(*[st.integers(1, 7)] * 3))
def test_views_keep_every_label_and_position(data, shape):
    tensor, plain, truth, names = labelled(shape), labelled(shape, None), positions(shape), list("zyx")
    for _ in range(data.draw(st.integers(1, 4))):
        step, names = data.draw(views(tensor.shape, names))
        tensor, plain = step(tensor).astype("float64"), step(plain)
        truth = {name: step(array) for name, array in truth.items()}
    assert [axis and axis.name for axis in axes_of(tensor)] == names
    assert_true(axes_of(tensor), truth)
    graph = flatten([plain._expression]).graph([plain._expression])
    assert_true(substitute(graph, [labelled(shape)._expression])[0].axes, truth)


@given(st.tuples(*[st.integers(1, 6)] * 3), st.data())
def test_a_reshape_claims_no_wrong_position(shape, data):
    sizes, left = [], int(np.prod(shape))
    while left > 1 and len(sizes) < 5:
        sizes.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= sizes[-1]
    truth = {name: array.reshape(*sizes, -1) for name, array in positions(shape).items()}
    assert_true(axes_of(labelled(shape).reshape(*sizes, -1)), truth)


def test_a_graph_that_was_built_without_labels_follows_them():
    result = labelled(axes=None)[1:, ::-2, 3].T._expression
    (applied,) = substitute(flatten([result]).graph([result]), [labelled()._expression])
    assert applied.axes == (Axis("y", -1, 5.5), Axis("z", 2.5, -7.5, "micrometer"))


def test_downsampling_puts_each_value_at_the_centre_of_its_block():
    truth = {name: a.reshape(2, 2, 2, 3, 8, 1).mean((1, 3, 5)) for name, a in positions((4, 6, 8)).items()}
    axes = axes_of(labelled().downsample((2, 3, 1)))
    assert all(axes)
    assert_true(axes, truth)
    assert axes_of(labelled().downsample((2, 3, 1), "stride")) == axes_of(labelled()[::2, ::3])


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda t: t.max(1), (Z, X)),
        (lambda t: t.sum((0, -1), keepdims=True), (None, Y, None)),
        (lambda t: t.mean(), ()),
        (lambda t: t.histogram(4, (0, 1)), (None,)),
        (lambda t: t.rescale(2, 1), AXES),
        (lambda t: t.view("int32"), AXES),
        (lambda t: t.view("uint8"), (Z, Y, None)),
        (lambda t: t.reshape(-1, 8), (None, X)),
        (lambda t: t.rearrange("z (a b) x -> x a z b", a=2), (X, None, Z, None)),
        (lambda t: t[:1].rearrange("z y x -> y x z"), (Y, X, Z)),
        (lambda t: t.flip(1), (Z, Axis("y", -0.5, 5.5), X)),
        (lambda t: t[:1].squeeze().expand_dims(1), (Y, None, X)),
        (lambda t: t[:1].broadcast_to((2, 3, 6, 8)), (None, None, Y, X)),
        (lambda t: t.tile((2, 1, 3, 1)), (None, Z, None, X)),
        (lambda t: t.channel_shuffle(2), (Z, None, X)),
        (lambda t: t[:, None].space_to_depth(2), (Z, None, None, None)),
        (lambda t: t.pad([(0, 1), (2, 0), (0, 0)]), (Z, Axis("y", 0.5, 2), X)),
        (lambda t: t.take([[0, 3]], 1), (Z, None, None, X)),
        (lambda t: t.patches([[0, 2, 0], [1, 2, 0]], (2, 2, 2)), (None, None, Axis("y", 0.5, 4), X)),
        (lambda t: concatenate(t.split(3, 1), 1), AXES),
        (lambda t: concatenate([t, t], 1), (Z, None, X)),
        (lambda t: concatenate([t, labelled(axes=None)]), (None,) * 3),
        (lambda t: stack([t[:2], t[2:]]), (None, None, Y, X)),
        (lambda t: t[:: 10**400], (None, Y, X)),
    ],
)
def test_each_operator(step, expected):
    assert axes_of(step(labelled())) == expected


def test_axes_are_labels_names_or_none():
    assert checked_axes([Z, "y", None], 3) == (Z, Axis("y"), None)
    assert checked_axes("yx", 2) == (Axis("y"), Axis("x"))
    assert checked_axes(None, 2) == (None, None)
    for axes, cause in (
        (["z"], "rank 2"),
        ("zz", "repeat"),
        (5, "sequence"),
        ({"y", "x"}, "sequence"),
        ([1, 2], "name"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            checked_axes(axes, 2)


@pytest.mark.parametrize(
    "fields", [("",), ("a\n",), ("a" * 257,), ("z", 0), ("z", np.nan), ("z", "1"), ("z", 1, 10**400), ("z", 1, 0, 5)]
)
def test_a_bad_axis_is_refused(fields):
    with pytest.raises(InvalidArgument, match="an axis's"):
        Axis(*fields)


def test_attrs_are_a_bounded_json_object():
    text = attrs_json({"affine": np.eye(2), "n": (np.int16(3),)})
    assert parsed_attrs(text) == {"affine": [[1, 0], [0, 1]], "n": [3]}
    full, loop = {"a": "x" * (65536 - 8)}, {}
    assert parsed_attrs(attrs_json(full)) == full
    loop["self"] = loop
    for attrs in ([1], {1: 2}, {"a": np.nan}, {"a": b""}, {"a": "\ud800"}, loop, {"a": "x" * (65536 - 7)}):
        with pytest.raises(InvalidArgument, match="attrs"):
            attrs_json(attrs)
