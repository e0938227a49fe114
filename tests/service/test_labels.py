"""Labels on resident tensors: through the wire, from files, and into xarray."""

import pickle

import grpc
import nibabel
import numpy as np
import pytest
import tifffile

from clsched.wire import clsched_pb2 as pb
from clsched_client import Axis, InvalidArgument, TensorInfo
from clsched_client.xarray import to_xarray
from tests.support.arrays import noise
from tests.support.files import GREY
from tests.support.messages import inline

ARRAY = noise((4, 6, 8), "uint16")
AXES = Axis("z", 2, 10, "micrometer"), None, Axis("x", 0.5)
ATTRS = {"sample": "é", "gains": [1, 2.5], "more": {"a": None}}


async def test_labels_stay_with_a_tensor(start):
    server = await start()
    client, other = await server.client(), await server.client()
    tensor = await client.put(ARRAY, name="scan", axes=AXES, attrs=ATTRS | {"gains": np.array([1, 2.5])})
    tensor.attrs["sample"] = "changed in a copy"
    unpickled = pickle.loads(pickle.dumps(tensor))
    found = [tensor, unpickled, await other.get("scan"), await other.attach(unpickled), *await other.tensors()]
    found += [await tensor.keep(), *(await other.snapshot("scan")).values()]
    assert [(each.axes, each.attrs) for each in found] == [(AXES, ATTRS)] * 7
    assert "uint16[4, 6, 8] (z: 2 micrometer, -, x: 0.5) 'scan'" in repr(tensor)

    kept = await tensor[::-1, 2, 2:].T.keep()
    assert (kept.axes, kept.attrs) == ((Axis("x", 0.5, 1), Axis("z", -2, 16, "micrometer")), {})
    relabelled = await tensor.keep(axes=[None] * 3, attrs={})
    assert (relabelled.axes, relabelled.attrs) == ((None,) * 3, {})
    assert (await client.tensor(ARRAY, axes="zyx").max(0).keep(attrs={"a": 1})).axes == (Axis("y"), Axis("x"))
    assert (await client.put(noise((700, 800)).T, axes="xy")).axes == (Axis("x"), Axis("y"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"axes": "yx"}, "do not fit a tensor of rank 3"),
        ({"axes": "zzx"}, "repeat the name 'z'"),
        ({"attrs": [1]}, "JSON object"),
        ({"attrs": {"a": float("nan")}}, "must be JSON"),
        ({"attrs": {"a": "a" * 65536}}, "over the limit"),
        ({"axis": "zyx"}, "unexpected keyword argument 'axis'.*axes, attrs"),
    ],
)
async def test_bad_labels_are_refused(client, data_root, options, cause):
    np.save(data_root / "labelled.npy", ARRAY)
    with pytest.raises(InvalidArgument, match=cause):
        await client.put(ARRAY, **options)
    with pytest.raises(InvalidArgument, match=cause):
        await client.load("labelled.npy", **options)
    assert await client.tensors() == []


async def test_an_unknown_keyword_is_named(client):
    with pytest.raises(TypeError, match=r"'attrs'; this call's options are priority, timeout"):
        await client.tensor(ARRAY).read(attrs={})


async def test_the_server_checks_a_stock_clients_labels(start):
    server = await start()

    async def keep(source, **labels):
        job = pb.Job(inputs=[source], outputs=[{"keep": {"name": "x", "replace": True, "labels": labels}}])
        return (await server.stub.Run(pb.RunRequest(job=job))).result.outputs[0].kept.labels

    given = await keep(inline(ARRAY), axes=[{"name": "z"}, {}, {"name": "x", "spacing": 2}], attrs='{ "a": 1 }')
    assert ([axis.spacing for axis in given.axes], given.attrs) == ([1, 0, 2], '{"a":1}')
    assert await keep({"resident": {"name": "x"}}) == given
    bad = [{"attrs": text} for text in ("[]", "null", "{", '{"a": NaN}', '{"a": "\\ud800"}', "[" * 60000)]
    bad += [
        {"axes": axes} for axes in ([{"name": "z"}], [{"name": "z", "spacing": 0}, {}, {}], [{"origin": 1}, {}, {}])
    ]
    for labels in bad:
        with pytest.raises(grpc.aio.AioRpcError) as refused:
            await keep(inline(ARRAY), **labels)
        assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    await keep(inline(ARRAY), attrs=f'{{"a": "{"a" * 65000}"}}')
    job = pb.Job(inputs=[{"resident": {"name": "x"}}], outputs=[{"keep": {"name": str(n)}} for n in range(300)])
    with pytest.raises(grpc.aio.AioRpcError, match="of labels in one job"):
        await server.stub.Run(pb.RunRequest(job=job))


async def test_a_files_labels_come_with_it(client, data_root):
    affine = np.diag([0.5, 1.5, 2, 1])
    image = nibabel.Nifti1Image(ARRAY, affine)
    image.header.set_xyzt_units("mm")
    image.to_filename(data_root / "labelled.nii")
    axes = tuple(Axis(name, size, 0, "millimeter") for name, size in zip("xyz", (0.5, 1.5, 2), strict=True))
    (info,) = (await client.inspect("labelled.nii")).values()
    assert info == TensorInfo(ARRAY.shape, ARRAY.dtype) == info
    for each in (info, await client.load("labelled.nii"), (await client.load_all("labelled.nii", None))[""]):
        assert (each.axes, each.attrs) == (axes, {"affine": affine.tolist()})
    renamed = await client.load("labelled.nii", axes="abc")
    assert (renamed.axes[0], renamed.attrs) == (Axis("a"), info.attrs)
    tifffile.imwrite(data_root / "labelled.ome.tif", ARRAY, metadata={"axes": "ZYX", "PhysicalSizeZ": 3}, **GREY)
    assert (await client.load("labelled.ome.tif")).axes == (Axis("z", 3, 0, "micrometer"), Axis("y"), Axis("x"))


def test_xarray_reads_only_what_is_selected(blocking):
    def downloaded():
        return blocking.devices()[0].bytes_downloaded

    tensor, before = blocking.put(ARRAY, axes=AXES, attrs=ATTRS), downloaded()
    array = to_xarray(tensor)
    assert (array.dims, array.attrs, array.z.attrs) == (("z", "dim_1", "x"), ATTRS, {"units": "micrometer"})
    assert array.z.values.tolist() == [10, 12, 14, 16]
    part = array.sel(z=12, x=[0.5, 3.0]).isel(dim_1=slice(None, None, -2))
    assert "uint16" in repr(part)
    assert downloaded() == before
    np.testing.assert_array_equal(part.values, ARRAY[1, ::-2][:, [1, 6]])
    assert downloaded() == before + part.nbytes
    np.testing.assert_array_equal((array + 1).max("z").T, (ARRAY + 1).max(0).T)
    assert to_xarray(tensor.downsample(2)).z.values.tolist() == [11, 15]
    assert to_xarray(tensor[1, 2, 3]).item() == ARRAY[1, 2, 3]
    with pytest.raises(InvalidArgument, match="synchronous"):
        to_xarray(ARRAY)


@pytest.mark.parametrize("index", [np.s_[-20:-15:-2], np.s_[-20::-1], np.s_[1:3:-1], np.s_[:0], np.s_[2:-20:-1]])
def test_xarray_slices_as_numpy_does(blocking, index):
    array = to_xarray(blocking.put(ARRAY, axes=AXES))
    for pick in (lambda a: a[index], lambda a: a[::-1][index], lambda a: a[index][::-1], lambda a: a[index, [1, 0]]):
        np.testing.assert_array_equal(pick(array).values, pick(ARRAY), strict=True)
