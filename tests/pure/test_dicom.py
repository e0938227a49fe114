"""DICOM files and series, against pydicom."""

import logging
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RLELossless, generate_uid

from clsched.errors import Error, InvalidArgument
from clsched.formats import open_file
from clsched.labels import Axis, warnings_in
from tests.support.arrays import noise

PIXELS = noise((6, 5, 4), "u2") >> 4
ROW, COLUMN = np.array([0.6, 0.8, 0]), np.array([0, 0, -1.0])
NORMAL = np.cross(ROW, COLUMN)


def image(pixels, position=None, series=1, slope=1, **more):
    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID, data.SOPClassUID = ExplicitVRLittleEndian, CTImageStorage
    data.set_pixel_data(pixels, "MONOCHROME2", 12)
    data.update({"SeriesInstanceUID": f"1.2.{series}", "SeriesNumber": series, "SOPInstanceUID": generate_uid()})
    data.update(
        {"PatientName": "Secret^Name", "Modality": "CT", "RescaleSlope": slope, "RescaleIntercept": -1024} | more
    )
    if position is not None:
        data.ImagePositionPatient, data.PixelSpacing = np.round(position, 3).tolist(), [0.5, 0.7]
        data.ImageOrientationPatient = [*ROW.tolist(), *COLUMN.tolist()]
    return data


def series(folder, positions, pixels=PIXELS, **options):
    """The names are in no order, and have no extension."""
    for plane, position in zip(pixels, positions, strict=True):
        image(plane, position, **options).save_as(folder / generate_uid()[-9:], enforce_file_format=True)


def places(reader):
    """Of every voxel, in DICOM's own coordinates."""
    indices = np.stack([*np.indices(reader.info.shape[-3:]), np.ones(reader.info.shape[-3:])], -1)
    return (indices @ np.transpose(reader.attrs["affine"]))[..., :3] * [-1, -1, 1]


@pytest.mark.parametrize("tilt", [0, 0.3])
def test_a_series_is_ordered_rescaled_and_placed(tmp_path, tilt, caplog):
    positions = [10, -20, 5] + np.arange(6)[:, None] * (2.5 * NORMAL + tilt * COLUMN)
    series(tmp_path, positions)
    (tmp_path / "notes.txt").write_text("of no use")
    with caplog.at_level(logging.DEBUG):
        reader = open_file(tmp_path).one()
        np.testing.assert_array_equal(reader.read(), PIXELS.astype("i2") - 1024, strict=True)
    rows, columns = np.indices((5, 4))[..., None]
    np.testing.assert_allclose(
        places(reader), positions[:, None, None] + rows * 0.5 * COLUMN + columns * 0.7 * ROW, 0, 0.01
    )
    assert reader.axes[0].spacing == pytest.approx(2.5, 1e-3)
    assert (reader.axes[1].placed, reader.axes[2].spacing) == (not tilt, 0.7)
    assert "Secret" not in f"{reader.attrs}{caplog.text}"
    np.testing.assert_array_equal(open_file(tmp_path, raw=True).one().read(), PIXELS, strict=True)


def test_uneven_gaps_give_no_positions(tmp_path):
    series(tmp_path, np.outer([0, 1, 2, 4, 5, 6], NORMAL))
    reader = open_file(tmp_path).one()
    assert (reader.axes[0], "affine" in reader.attrs) == (Axis("z", placed=False), False)
    assert "unevenly" in warnings_in(reader.attrs)[0]


def test_each_slice_has_its_own_slope_and_repeated_positions_make_another_axis(tmp_path):
    for number, plane in enumerate(PIXELS):
        data = image(plane, number % 3 * NORMAL, slope=0.5 + number, InstanceNumber=number)
        data.compress(RLELossless)
        data.save_as(tmp_path / f"{-number}.dcm", enforce_file_format=True)
    expected = PIXELS * (0.5 + np.arange(6))[:, None, None] - 1024
    np.testing.assert_array_equal(open_file(tmp_path).one().read(), expected.reshape(2, 3, 5, 4), strict=True)


def test_several_series_are_keys_and_a_copy_of_a_slice_is_left_out(tmp_path):
    (deep := tmp_path / "study" / "b").mkdir(parents=True)
    series(deep, np.outer(range(6), NORMAL), series=7)
    series(tmp_path / "study", np.outer(range(2), NORMAL), PIXELS[:2], series=3)
    (deep / "z copy").write_bytes(min(deep.iterdir()).read_bytes())
    contents = open_file(tmp_path)
    assert {key: reader.info.shape[0] for key, reader in contents.all().items()} == {"3": 2, "7": 6}
    assert "is a copy of" in contents.left_out()[0]
    path = min(deep.iterdir())
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InvalidArgument, match="truncated"):
        open_file(tmp_path)


def test_a_slice_that_is_cut_off_anywhere_fails_its_folder(tmp_path):
    series(tmp_path, np.outer(range(6), NORMAL))
    whole = (path := min(tmp_path.iterdir())).read_bytes()
    for size in range(132, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(InvalidArgument, match="truncated"):
            open_file(tmp_path)


@pytest.mark.slow
def test_no_damage_brings_the_patients_name_into_an_error(tmp_path):
    image(PIXELS[0]).save_as(path := tmp_path / "a.dcm", enforce_file_format=True)
    whole, errors = path.read_bytes(), []
    for place in range(132, whole.index(b"Secret")):
        path.write_bytes(whole[:place] + b"\xf0" + whole[place + 1 :])
        try:
            open_file(path).one().read()
        except Error as error:
            errors.append(str(error))
    assert errors
    assert "Secret" not in "".join(errors)


def test_slices_may_lie_closer_than_clinical_scanners_round(tmp_path):
    for number, plane in enumerate(PIXELS):
        data = image(plane, (0, 0, 0), InstanceNumber=-number)
        data.ImagePositionPatient, data.PixelSpacing = np.round(0.009 * number * NORMAL, 6).tolist(), [0.009] * 2
        data.save_as(tmp_path / f"{number}.dcm", enforce_file_format=True)
    reader = open_file(tmp_path, raw=True).one()
    np.testing.assert_array_equal(reader.read(), PIXELS)
    assert reader.axes[0].spacing == pytest.approx(0.009)


def test_a_file_of_many_frames_has_their_positions(tmp_path):
    def group(name, **elements):
        (inner := Dataset()).update(elements)
        (outer := Dataset()).update({name: [inner]})
        return outer

    data, order = image(PIXELS), [3, 0, 1, 5, 4, 2]
    data.PerFrameFunctionalGroupsSequence = [
        group("PlanePositionSequence", ImagePositionPatient=np.round(2 * n * NORMAL, 3).tolist()) for n in order
    ]
    common = group("PlaneOrientationSequence", ImageOrientationPatient=[*ROW.tolist(), *COLUMN.tolist()])
    common.update(group("PixelMeasuresSequence", PixelSpacing=[1, 1]))
    data.SharedFunctionalGroupsSequence = [common]
    data.save_as(tmp_path / "frames", enforce_file_format=True)
    reader = open_file(tmp_path / "frames").one()
    np.testing.assert_array_equal(reader.read((range(1, 2), range(5), range(4)))[0], PIXELS[2] - 1024.0)
    np.testing.assert_array_equal(reader.read()[order], PIXELS - 1024.0)
    np.testing.assert_allclose(places(reader)[:, 0, 0], np.outer(range(0, 12, 2), NORMAL), 0, 0.01)


def test_the_files_that_come_with_pydicom_equal_its_pixels_or_are_refused():
    folder, equal = Path(pydicom.__file__).parent / "data" / "test_files", 0
    open_file(folder / "MR_small.dcm")  # It registers the plug-in.
    for path in sorted(folder.glob("*.dcm")):
        try:
            with warnings.catch_warnings(action="ignore"):
                data = pydicom.dcmread(path, force=True)
                expected = pydicom.pixels.apply_modality_lut(data.pixel_array, data)
        except Exception:
            with pytest.raises(Error, match=path.name):
                open_file(path).one().read()
        else:
            np.testing.assert_array_equal(open_file(path).one().read(), expected, err_msg=path.name)
            equal += 1
    assert equal > 50
    # pydicom decodes these two only by the plug-in that is under test.
    for name, same in (("MR_small_jpeg_ls_lossless", "MR_small"), ("SC_rgb_jpeg_gdcm", "SC_rgb_rle")):
        np.testing.assert_array_equal(
            open_file(folder / f"{name}.dcm").one().read(), pydicom.dcmread(folder / f"{same}.dcm").pixel_array
        )
