"""One reader for each file format, shared by the server and the commands. Everything here blocks."""

from collections.abc import Callable
from pathlib import Path

from clsched.errors import InvalidArgument, brief
from clsched.formats import dicom, hdf5, mrc, nifti, npy, ome_tiff, picture, safetensors, tiff, zarr
from clsched.formats.buckets import Bucket
from clsched.formats.disk import Disk, File
from clsched.formats.raw import head
from clsched.formats.reader import FileTensors, Format, Reader, Unsupported, reading
from clsched.formats.slices import read_slices

__all__ = ["FileTensors", "Reader", "open_file", "open_url", "stem"]


def _single(read: Callable[[File], Reader]) -> Format:
    return lambda contents, file: contents.add("", read, file)


def _compressible(*extensions: str) -> tuple[str, ...]:
    return tuple(extension + more for extension in extensions for more in ("", ".gz", ".bz2"))


_INDEX, _SHARD = (".safetensors.index.json", ".index.json"), (".safetensors",)
_TIFF = ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk", ".svs", ".qptiff", ".ptif", ".ptiff", ".gtiff"
_HDF5 = ".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx", ".nx5", ".nexus", ".cxi", ".emd", ".ims"
_ZIPPED_ZARR = ".zarr.zip", ".zip", ".ozx", ".zarr"
_PICTURE = ".png", ".jpg", ".jpeg", ".bmp", ".gif"
_FORMATS: dict[tuple[str, ...], Format] = {
    (".npy",): _single(npy.read_npy),
    (".npz",): npy.read_npz,
    _SHARD: safetensors.read_safetensors,
    _INDEX: safetensors.read_index,
    _compressible(".nii", ".hdr", ".img"): _single(nifti.read_nifti),
    _TIFF: tiff.read_tiff,
    (".companion.ome", ".ome.xml"): ome_tiff.read_companion,
    _ZIPPED_ZARR: zarr.read_zip,
    _HDF5: hdf5.read_hdf5,
    _compressible(".mrc", ".mrcs", ".map", ".ccp4", ".rec", ".st", ".ali"): _single(mrc.read_mrc),
    _PICTURE: _single(picture.Picture),
    dicom.EXTENSIONS: dicom.read_file,
}
_NOT_DICOM = *_PICTURE, *_TIFF, *_ZIPPED_ZARR, ".npy", ".json", ".txt", ".xml"
_STARTS: dict[tuple[bytes, ...], tuple[str, ...]] = {
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): _TIFF,
    (b"\x89HDF\r\n\x1a\n",): _HDF5,
    (b"\x93NUMPY",): (".npy",),
    (b"PK\x03\x04",): (".zip", ".npz", *_ZIPPED_ZARR),
    (b"\x89PNG",): (".png",),
    (b"\xff\xd8\xff",): (".jpg", ".jpeg"),
    (b"\x1f\x8b\x08",): (".gz",),
}
"""The first bytes of some kinds of file, and the extensions that go with them."""
_KNOWN = ".npy, .npz, safetensors, NIfTI, TIFF, Zarr, HDF5, MRC, DICOM, pictures, and folders of slices or shards"
_UNREAD = {
    (b"ZISRAWFILE",): "a Zeiss CZI file",
    (b"\xda\xce\xbe\x0a",): "a Nikon ND2 file",
    (b"NRRD000",): "an NRRD file",
    (b"ObjectType",): "a MetaImage file",
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "a classic netCDF file, and not netCDF-4",
    (b"\x0e\x03\x13\x01",): "an HDF4 file",
    (b"MATLAB 5.0",): "a MATLAB file that was saved without -v7.3",
    (b"SIMPLE  =",): "a FITS file",
    (b"GRIB",): "a GRIB file",
    (b"\0\0\0\x0cjP  ",): "a JPEG 2000 file",
    (b"v/1\x01",): "an OpenEXR file",
    (b"GGUF",): "a GGUF file",
    (b"PAR1",): "a Parquet file",
    (b"%PDF",): "a PDF file",
}
_START_BYTES = 16
_USER_BLOCKS = 0, 512, 1024, 2048, 4096  # HDF5 may begin after one of these, as it does in MATLAB's files.


def open_file(path: Path, root: Path | None = None, *, raw: bool = False) -> FileTensors:
    """Reads the headers of a file or a folder. With a root, which is a real path, nothing may lead outside it."""
    disk = Disk(root)
    contents = FileTensors(disk, disk.name(path), raw)
    with reading(contents.name, disk):
        if disk.is_folder(path):
            _read_folder(contents, path)
        elif path.name in zarr.MARKERS:
            zarr.read_folder(contents, path.parent)
        else:
            _read_file(contents, disk.file(path))
        contents.decode()
    _require_readable(contents)
    return contents


def open_url(url: str, path: str, name: str, root: Path | None = None, *, raw: bool = False) -> FileTensors:
    """Reads the metadata of the Zarr store at a path under a URL. Errors call it `name`. A server gives a root."""
    bucket = Bucket(url, path, brief(name), root)
    contents = FileTensors(bucket, brief(name), raw)
    with reading(contents.name, bucket):
        zarr.read_bucket(contents, bucket)
        contents.decode()
    _require_readable(contents)
    return contents


def stem(path: Path) -> str:
    """A file's name without the extension of its format."""
    name = path.name or path.absolute().name
    ends = [end for ends in _FORMATS for end in ends if name.lower().endswith(end)]
    if ends:
        return name[: -max(map(len, ends))]
    return Path(name).stem if Path(name).suffix[1:].isalpha() else name  # A folder may be named model-3.1 or dose_0.5.


def _require_readable(contents: FileTensors) -> None:
    """With nothing to read, the first member's error is the file's."""
    if not contents.readers:
        contents.all()


def _read_file(contents: FileTensors, file: File) -> None:
    """If the file cannot be read and is not what its name says, that is the cause to give."""
    read = _format(file)
    try:
        with reading(file.name, file.disk):
            read(contents, file)
        _require_readable(contents)
    except InvalidArgument as error:
        if error.reason != "BAD_FILE":
            raise
        if not (start := head(file, _START_BYTES)):
            raise ValueError("the file is empty") from None
        _refuse_unread(file)
        for starts, ends in _STARTS.items():
            fitting = file.path.name.lower().endswith(ends) or read in (_FORMATS.get(ends), dicom.read_file)
            if start.startswith(starts) and not fitting:
                raise ValueError(f"it starts as a {ends[0]} file does, so its extension seems to be wrong") from None
        raise


def _format(file: File) -> Format:
    """The extension decides. TIFF, HDF5 and DICOM go by too many to list, so they are also known by their start."""
    for ends, read in _FORMATS.items():
        if file.path.name.lower().endswith(ends):
            return read
    safetensors.refuse_pickle(file.disk, file.path)
    if dicom.is_dicom(file.disk, file.path):
        return dicom.read_file
    start = head(file, _USER_BLOCKS[-1] + _START_BYTES)
    for ends, offsets in ((_TIFF, [0]), (_HDF5, _USER_BLOCKS)):
        if any(start.startswith(_starts(ends), offset) for offset in offsets):
            return _FORMATS[ends]
    _refuse_unread(file)
    raise InvalidArgument(f"cannot tell the format of {file.name}; clsched reads {_KNOWN}", "BAD_FILE")


def _starts(ends: tuple[str, ...]) -> tuple[bytes, ...]:
    return next(starts for starts, own in _STARTS.items() if own == ends)


def _refuse_unread(file: File) -> None:
    start = head(file, _START_BYTES)
    for starts, kind in _UNREAD.items():
        if start.startswith(starts):
            raise InvalidArgument(f"{file.name} is {kind}; clsched reads {_KNOWN}", "BAD_FILE") from None


def _read_folder(contents: FileTensors, folder: Path) -> None:
    if any(contents.disk.exists(folder / marker) for marker in zarr.MARKERS):
        zarr.read_folder(contents, folder)
        return
    names = contents.disk.names(folder)

    def files(extensions: tuple[str, ...]) -> list[Path]:
        return [folder / name for name in names if name.lower().endswith(extensions)]

    if paths := files(_TIFF):
        read_slices(contents, paths, tiff.read_tiff)
        for path in files(_SHARD + _PICTURE):
            with contents.member(path.name):
                raise Unsupported("it is not a TIFF file, and the folder is read as a stack of those", "BAD_FILE")
    elif paths := files(_INDEX[:1]):
        if len(paths) > 1:
            raise ValueError(f"it holds several checkpoints; give one of {brief([path.name for path in paths])}")
        safetensors.read_index(contents, contents.disk.file(paths[0]))
    elif paths := files(_SHARD):
        safetensors.read_folder(contents, paths)
    elif len(series := list(dicom.files_in(contents.disk, folder, _NOT_DICOM, not files(_PICTURE)))) > len(
        files(_PICTURE)
    ):
        dicom.read_folder(contents, folder, series)
    elif paths := files(_PICTURE):
        read_slices(contents, paths, _FORMATS[_PICTURE])
    else:
        for name in names:
            safetensors.refuse_pickle(contents.disk, folder / name)
        raise ValueError(
            "the folder is no Zarr store, and holds no TIFF files, DICOM files, pictures or safetensors files"
        )
