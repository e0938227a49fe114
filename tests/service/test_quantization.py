import numpy as np
import pytest

from clsched_client import InvalidArgument, Quantization, ResourceExhausted, concatenate, stack
from tests.support.arrays import noise

ARRAY = noise((2, 4, 6, 2), "int8")
CHANNELS = Quantization([0.5, 1.0, 2.0, 4.0], [1, 2, 3, 4], axis=1)


def real(array, quantization):
    shape = [-1 if axis == quantization.axis else 1 for axis in range(array.ndim)]
    return np.reshape(quantization.scale, shape) * (array - np.reshape(quantization.zero_point, shape))


@pytest.mark.parametrize("quantization", [Quantization(0.25, 3), CHANNELS])
@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t[:, ::-1],
        lambda t: t[1, 1:3, None],
        lambda t: t[:, 2],
        lambda t: t[..., 0],
        lambda t: t.slice([0, 1], [1, -2]),
        lambda t: t.transpose(3, 0, 2, 1),
        lambda t: t.reshape(2, 4, 12),
        lambda t: t.flip(),
        lambda t: t.tile((2, 1, 3, 1, 1)),
        lambda t: t[:, :1].broadcast_to((3, 2, 5, 6, 2)),
        lambda t: t.take([3, 3, 0], 1),
        lambda t: t.take([[1], [0]], 0),
        lambda t: t.channel_shuffle(2),
        lambda t: t.rearrange("n c h w -> c (n h w)"),
        lambda t: t.split(2, 1)[1],
        lambda t: concatenate([t[:, 1:], t], 1),
        lambda t: concatenate([t, t], 2),
        lambda t: stack([t, t]),
        lambda t: stack(t.unstack(1), -1),
    ],
)
async def test_real_values_move_as_if_they_were_floats(client, quantization, operation):
    kept = await operation(await client.put(ARRAY, quantization=quantization)).keep()
    expected = await operation(client.tensor(real(ARRAY, quantization))).read()
    np.testing.assert_array_equal(real(await kept.read(), kept.quantization), expected)


async def test_a_large_permuted_array_keeps_its_quantized_axis(client):
    quantization = Quantization(np.arange(1, 1501), axis=1)
    tensor = await client.put(np.asfortranarray(noise((1000, 1500), "int8")), quantization=quantization, name="q")
    assert tensor.quantization == (await client.get("q")).quantization == quantization


@pytest.mark.parametrize(
    "operation",
    [lambda t: t.reshape(8, -1), lambda t: t.pad(1), lambda t: t.space_to_depth(2), lambda t: t.take([[0], [1]], 1)],
)
def test_mixing_the_quantized_axis_is_an_error(blocking, operation):
    with pytest.raises(InvalidArgument, match="axis 1 is quantized"):
        operation(blocking.tensor(ARRAY, quantization=CHANNELS))


def test_bad_quantization(blocking):
    with pytest.raises(InvalidArgument, match="4 scales for axis 1, whose size is 6"):
        blocking.tensor(ARRAY[0], quantization=CHANNELS)
    with pytest.raises(InvalidArgument, match="positive and finite"):
        Quantization(float("nan"))
    with pytest.raises(InvalidArgument, match="tensor 1 has quantization None"):
        concatenate([blocking.tensor(ARRAY, quantization=Quantization(1.0)), blocking.tensor(ARRAY)])
    with pytest.raises(ResourceExhausted, match="cannot be stretched"):
        blocking.tensor(ARRAY, quantization=CHANNELS).tile((2**30, 1, 1))
