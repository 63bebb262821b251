import shutil
from datetime import datetime
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset
from pydicom.uid import SecondaryCaptureImageStorage

from fedmq import ConfigError, DataError
from fedmq.node.datasets import pseudonyms, scan_files
from fedmq.node.governance import registration
from fedmq.node.state.catalog import files_of
from fedmq.node.state.reading import Reading
from support import dicom
from support.formats import contents

VOLUME = np.arange(5 * 3 * 4).reshape(5, 3, 4) * 20  # slices, rows and columns
SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def offered(folder, tmp_path_factory):
    """The columns that researchers get, the scans in the order of the rows, and the notes."""

    def register(**flags):
        snapshot = tmp_path_factory.mktemp("home") / "snapshot"
        table, notes = registration.read(folder, Reading(**flags))
        table = scan_files.with_files(snapshot, table, folder, pseudonyms.PUBLIC, hiding=False)
        columns = {name: values for name, (_, values) in contents(table).items()}
        return columns, [nibabel.load(files_of(snapshot) / name) for name in columns["scan"]], " ".join(notes)

    return register


def test_a_series_is_sorted_by_position_and_rescaled_and_keeps_its_geometry(folder, offered):
    dicom.series(folder / "Secret Name", VOLUME)
    dicom.series(folder / "Secret Name" / "second", VOLUME[:2], series=2, RescaleSlope=0.25)
    second, first = sorted(offered()[1], key=lambda scan: scan.shape)
    np.testing.assert_array_equal(first.dataobj, VOLUME.T - 1024)
    np.testing.assert_array_equal(second.dataobj, VOLUME[:2].T / 4 - 1024)
    # Column 2 and row 1 of slice 3, with DICOM's left and back turned into NIfTI's right and front.
    np.testing.assert_allclose(first.affine @ [2, 1, 3, 1], [10 - 2 * 0.75, 20 - 0.5, 7.5, 1])


def test_a_plan_gets_only_the_tags_that_were_opened(folder, offered):
    for number in (1, 2):
        dicom.series(folder / "Secret Name" / str(number), VOLUME, series=number, StudyDate="20240115", KVP="120")
    columns, scans, _ = offered()
    assert list(columns) == ["scan", "PatientID"]
    assert len(set(columns["PatientID"])) == 1
    everything = repr(columns).encode() + b"".join(Path(scan.get_filename()).read_bytes() for scan in scans)
    assert not any(secret in everything for secret in (b"Secret", b"MRN", b"1954", b"1.2.826"))
    columns, _, _ = offered(open=["PatientAge", "StudyDate", "KVP"])
    assert [columns[name][0] for name in ("PatientAge", "StudyDate", "KVP")] == [70, datetime(2024, 1, 15), 120]
    pytest.raises(ConfigError, offered, open=["Age"]).match("no DICOM keyword")
    pytest.raises(ConfigError, offered, open=["InstanceNumber"]).match("differs between the slices")


def test_labels_are_joined_and_their_key_stays_hidden(folder, offered):
    for number in (1, 2):
        dicom.series(folder / str(number), VOLUME + number, patient=f"00{number}5")
    (folder / "labels.csv").write_text("mrn,tumour\n25,yes\n35,yes\n15,no\n")
    columns, scans, notes = offered()
    assert list(columns) == ["scan", "PatientID", "tumour"]
    assert {int(scan.dataobj[0, 0, 0]): label for scan, label in zip(scans, columns["tumour"], strict=True)} == {
        -1023: "no",
        -1022: "yes",
    }
    assert "labels of no scan: 1 row" in notes
    (folder / "labels.csv").write_text("mrn,tumour\n0025,yes\n")
    pytest.raises(DataError, offered).match("no row for 1 scan")
    (folder / "labels.csv").write_text("mrn,tumour\n0015,yes\n0015,no\n0025,no\n")
    pytest.raises(DataError, offered).match("several rows for '0015'")


def test_every_key_among_the_labels_is_hidden_and_keys_that_disagree_are_refused(folder, offered):
    files = [dicom.image(folder / str(at) / "IM0", VOLUME[0], patient=str(3 - at)) for at in (1, 2)]
    rows = [f"{one.PatientID},{one.StudyInstanceUID},{one.SeriesInstanceUID},x" for one in map(pydicom.dcmread, files)]
    (folder / "labels.csv").write_text("\n".join(["PatientID,study,SeriesInstanceUID,y", *rows, ""]))
    assert list(offered()[0]) == ["scan", "PatientID", "y"]
    (folder / "labels.csv").write_text("case,y\n1,a\n2,b\n")
    pytest.raises(DataError, offered).match("'case' could be the PatientID, or 'case' the folder")
    (folder / "labels.csv").write_text("folder,y\n1,a\n2,b\n")
    assert "'folder' is the folder" in offered()[2]


def test_burnt_in_text_and_screen_captures_are_withheld_and_counted(folder, offered):
    dicom.series(folder / "clean", VOLUME)
    dicom.image(folder / "clean/dose", VOLUME[0], SOPClassUID=SecondaryCaptureImageStorage)
    dicom.image(folder / "clean/scout", VOLUME[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    dicom.image(folder / "saved", VOLUME[0], series=2, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])
    dicom.series(folder / "marked", VOLUME, series=3)
    dicom.image(folder / "marked/last", VOLUME[0], series=3, z=12.5, BurnedInAnnotation="YES")
    shutil.copy(folder / "clean/IM0", folder / "copy")
    _, [scan], notes = offered()
    assert scan.shape == (4, 3, 5)
    for counted in (
        "burnt-in text, which are withheld: 1 file",
        "captures, which are withheld: 2 files",
        "withheld: 5 files",
        "localizers: 1 file",
        "copies of other files: 1 file",
    ):
        assert counted in notes


@pytest.mark.parametrize(
    ("extra", "reason"),
    [({"z": 20}, "some are missing"), ({"z": 5}, "at one position"), ({"z": 12.5, "PixelSpacing": [1, 1]}, "in size")],
)
def test_a_series_that_is_no_volume_is_refused_until_it_is_left_out(folder, offered, extra, reason):
    dicom.series(folder / "good", VOLUME)
    dicom.series(folder / "odd", VOLUME, series=2, SeriesDescription="dynamic")
    dicom.image(folder / "odd/extra", VOLUME[0], series=2, SeriesDescription="dynamic", **extra)
    pytest.raises(DataError, offered).match(f"{reason}.*--leave-out 'dynamic'")
    assert len(offered(leave_out=["dynamic"])[1]) == 1


def test_series_in_several_orientations_are_turned_alike(folder, offered):
    dicom.series(folder / "supine", VOLUME)
    dicom.series(folder / "prone", VOLUME, series=2, ImageOrientationPatient=[-1, 0, 0, 0, -1, 0])
    pytest.raises(DataError, offered).match("differ in orientation")
    prone, supine = offered(orient="LPS")[1]  # or the other way round
    np.testing.assert_array_equal(np.asarray(prone.dataobj)[::-1, ::-1], supine.dataobj)


def test_radiographs_are_a_row_each_and_all_have_bright_bone(folder, offered):
    flat = {"ImagePositionPatient": None, "RescaleIntercept": 0, "Modality": "DX"}
    dicom.image(folder / "front.dcm", VOLUME[1], **flat)
    dicom.image(folder / "side.dcm", 4095 - VOLUME[1], PhotometricInterpretation="MONOCHROME1", **flat)
    _, [front, side], _ = offered()
    np.testing.assert_array_equal(front.dataobj, side.dataobj)
    dicom.image(folder / "marked.dcm", VOLUME[1], BurnedInAnnotation="YES", **flat)
    pytest.raises(DataError, offered).match("No image is left")


def test_a_file_with_many_frames_is_read_whole(folder, offered):
    def groups(z):
        group, position, units = Dataset(), Dataset(), Dataset()
        position.ImagePositionPatient, units.RescaleSlope, units.RescaleIntercept = [0, 0, z], 2, 0
        group.PlanePositionSequence, group.PixelValueTransformationSequence = [position], [units]
        return group

    dicom.image(folder / "all.dcm", VOLUME, PerFrameFunctionalGroupsSequence=[groups(-z) for z in range(5)])
    np.testing.assert_array_equal(offered()[1][0].dataobj, VOLUME[::-1].T * 2)


@pytest.mark.parametrize(
    "name", ["CT_small.dcm", "MR_small_bigendian.dcm", "MR_small_RLE.dcm", "MR_small_jp2klossless.dcm"]
)
def test_pydicoms_own_files(folder, offered, name):
    folder.mkdir()
    original = pydicom.dcmread(shutil.copy(SAMPLES / name, folder))
    expected = pydicom.pixels.apply_modality_lut(original.pixel_array, original)
    np.testing.assert_array_equal(offered()[1][0].dataobj[:, :, 0], expected.T)


@pytest.mark.parametrize("kept", [100, 400, -10])
def test_a_file_that_is_cut_short_is_refused(folder, offered, kept):
    dicom.series(folder, VOLUME)
    (folder / "IM0").rename(path := folder / "IM0.dcm")
    path.write_bytes(path.read_bytes()[:kept])
    pytest.raises(DataError, offered).match("IM0.dcm.*cut short")
