"""Files as people save them, each written by its format's own library."""

import json
import shutil

import h5py
import mrcfile
import nibabel
import numcodecs
import numpy as np
import safetensors.numpy
import tifffile
import zarr

from clsched.formats import open_file
from tests.support.arrays import noise

VOLUME = noise((11, 6, 5), "int16")
GREY = {"photometric": "minisblack"}


def read_one(path, key=None):
    return open_file(path).one(key).read()


def save_npy(path, array, version=None):
    with path.open("wb") as file:
        np.lib.format.write_array(file, array, version)


def save_pages(path, array):
    with tifffile.TiffWriter(path) as writer:
        for page in array:
            writer.write(page)


def save_folder(path, array):
    path.mkdir()
    for number, page in enumerate(array):
        tifffile.imwrite(path / f"slice{number}.TIF", page)


def save_mixed(path, array):
    with tifffile.TiffWriter(path) as writer:
        for number, page in enumerate(array):
            writer.write(page, metadata=None, compression={3: "zlib", 4: "lzw"}.get(number))


def ome_text(shape, names, own=""):
    """Describes a volume with one plane in each of the named files."""
    links = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{name}">urn:uuid:{z}</UUID></TiffData>'
        for z, name in enumerate(names)
    )
    sizes = 'SizeZ="{}" SizeY="{}" SizeX="{}" SizeC="1" SizeT="1"'.format(*shape)
    return (
        f'<?xml version="1.0"?><OME UUID="urn:uuid:{own}"><Image ID="Image:0"><Pixels DimensionOrder="XYZCT" '
        f'Type="int16" {sizes}><Channel SamplesPerPixel="1"/>{links}</Pixels></Image></OME>'
    )


def save_linked(path, array, companion=False):
    """One OME file for each plane, each of which describes them all or names a companion that does."""
    path.mkdir()
    names = [f"z{z}.ome.tif" for z in range(len(array))]
    if companion:
        (path / "all.companion.ome").write_text(ome_text(array.shape, names))
    for z, page in enumerate(array):
        pointer = '<OME><BinaryOnly MetadataFile="all.companion.ome"/></OME>'
        text = pointer if companion else ome_text(array.shape, names, z)
        tifffile.imwrite(path / names[z], page, description=text, metadata=None)


def save_nifti(path, array, kind=nibabel.Nifti1Image):
    kind(array, np.eye(4)).to_filename(lower := path.with_name(path.name.lower()))
    lower.rename(path)


def save_shards(path, tensors):
    path.mkdir()
    places = {key: f"model-{n + 1:05}-of-{len(tensors):05}.safetensors" for n, key in enumerate(tensors)}
    for key, name in places.items():
        safetensors.numpy.save_file({key: tensors[key]}, path / name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def save_zip_store(path, array):
    with zarr.storage.ZipStore(path, mode="w") as store:
        zarr.create_array(store, data=array, chunks=(2, 3, 5), shards=(4, 6, 5))


def save_zipped_folder(path, array):
    zarr.save_array(folder := path.with_suffix(""), array)
    shutil.make_archive(folder, "zip", folder.parent, folder.name)


def save_hdf5(path, array, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=array, **options)


def save_virtual(path, array):
    """The even planes lie in one file, and each odd one in a file of its own."""
    layout = h5py.VirtualLayout(array.shape, array.dtype)
    for number, index in enumerate([np.s_[::2], *range(1, len(array), 2)]):
        save_hdf5(part := path.with_name(f"{path.stem} {number}.h5"), array[index])
        layout[index] = h5py.VirtualSource(part.name, "data", array[index].shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)


def save_external(path, array):
    array.tofile(raw := path.with_suffix(".raw"))
    with h5py.File(path, "w") as file:
        file.create_dataset("data", array.shape, array.dtype, external=[(raw.name, 0, array.nbytes)])


def save_mrc(path, array, **options):
    with mrcfile.new(path, array, **options) as file:
        file.set_extended_header(np.zeros(3, "V4"))


def version_2(**options):
    return lambda path, a: zarr.create_array(path, data=a, chunks=(4, 4, 4), zarr_format=2, **options)


def version_3(**options):
    return lambda path, a: zarr.create_array(path, data=a, chunks=(4, 4, 4), **options)


SAVERS = {
    "plain.npy": save_npy,
    "fortran order.NPY": lambda path, a: save_npy(path, np.asfortranarray(a)),
    "big-endian é.npy": lambda path, a: save_npy(path, np.asfortranarray(a.astype(">i2"))),
    "two.npy": lambda path, a: save_npy(path, a, (2, 0)),
    "three.npy": lambda path, a: save_npy(path, a, (3, 0)),
    "stored.npz": lambda path, a: np.savez(path, x=a),
    "deflated.npz": lambda path, a: np.savez_compressed(path, x=np.asfortranarray(a)),
    "one.SafeTensors": lambda path, a: safetensors.numpy.save_file({"x": a}, path, {"note": "metadata"}),
    "checkpoint": lambda path, a: save_shards(path, {"x": a}),
    "scan.nii": save_nifti,
    "my scan.NII.GZ": save_nifti,
    "second.nii": lambda path, a: save_nifti(path, a, nibabel.Nifti2Image),
    "pair.Hdr": lambda path, a: save_nifti(path, a, nibabel.Nifti1Pair),
    "packed pair.img.gz": lambda path, a: save_nifti(path, a, nibabel.Nifti1Pair),
    "analyze.img": lambda path, a: save_nifti(path, a, nibabel.AnalyzeImage),
    "stack.TIFF": lambda path, a: tifffile.imwrite(path, a, **GREY),
    "strips.tif": lambda path, a: tifffile.imwrite(path, a, compression="zlib", predictor=True, rowsperstrip=4, **GREY),
    "tiles.tif": lambda path, a: tifffile.imwrite(path, a, tile=(16, 16), byteorder=">", **GREY),
    "planar.tif": lambda path, a: tifffile.imwrite(path, a, compression="lzw", planarconfig="separate", **GREY),
    "samples.tif": lambda path, a: tifffile.imwrite(path, a, compression="zstd", planarconfig="contig", **GREY),
    "volumetric.tif": lambda path, a: tifffile.imwrite(path, a, volumetric=True, tile=(4, 16, 16), **GREY),
    "imagej.tif": lambda path, a: tifffile.imwrite(path, a, imagej=True, truncate=True),
    "big.ome.btf": lambda path, a: tifffile.imwrite(path, a, bigtiff=True, ome=True, byteorder=">", **GREY),
    "pages.tif": save_pages,
    "mixed.tif": save_mixed,
    "slices": save_folder,
    "linked": save_linked,
    "with a companion": lambda path, a: save_linked(path, a, companion=True),
    "volume.zarr": lambda path, a: zarr.save_array(path, a),
    "group": lambda path, a: zarr.save_group(path, only=a),
    "sharded.zarr": version_3(shards=(8, 8, 8), compressors=zarr.codecs.BloscCodec()),
    "checked.zarr": version_3(
        filters=zarr.codecs.TransposeCodec(order=(2, 0, 1)),
        compressors=[zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()],
    ),
    "blosc 2.zarr": version_2(compressors=numcodecs.Blosc(), order="F"),
    "delta 2.zarr": version_2(compressors=numcodecs.LZ4(), filters=[numcodecs.Delta("<i2", "<i8")]),
    "bz2 2.zarr": version_2(compressors=numcodecs.BZ2(), chunk_key_encoding={"name": "v2", "separator": "/"}),
    "lzma 2.zarr": version_2(compressors=numcodecs.LZMA()),
    "store.zarr.zip": save_zip_store,
    "folder.zarr.zip": save_zipped_folder,
    "contiguous.h5": lambda path, a: save_hdf5(path, a.astype(">i2")),
    "gzip.HDF5": lambda path, a: save_hdf5(path, a, chunks=(4, 4, 4), compression=4, shuffle=True, fletcher32=True),
    "lzf.nxs": lambda path, a: save_hdf5(path, a, chunks=(1, 6, 5), compression="lzf"),
    "virtual.h5": save_virtual,
    "external.h5": save_external,
    "tomogram.mrc": save_mrc,
    "big-endian.map.gz": lambda path, a: save_mrc(path, a.astype(">i2"), compression="gzip"),
}
