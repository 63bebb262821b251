import gzip
import struct

import nibabel
import numpy as np
import pytest
from PIL import Image

from fedmq import DataError
from fedmq.node.datasets import pseudonyms, readers, scan_files
from fedmq.node.state.catalog import files_of
from fedmq.node.state.reading import Reading
from fedmq.shared.data import images
from support.formats import contents, read

RAMP = np.arange(6 * 16).reshape(6, 16)


def picture(folder, pixels, name, **options):
    (folder / "mole").mkdir(exist_ok=True)
    Image.fromarray(pixels).save(folder / "mole" / name, **options)
    return folder


def loaded(folder, **flags):
    """The first image, which must be the same in the node's copy."""
    table = readers.read(folder, Reading(**flags))
    scan_files.with_files(snapshot := folder / ".snapshot", table, folder, pseudonyms.PUBLIC, hiding=False)
    [copy] = files_of(snapshot).glob("*/*")
    assert b"Secret" not in copy.read_bytes()
    with images.opened(copy) as image:
        assert set(image.getexif().get_ifd(0x8825)) == set()  # GPS
        copied = images.scaled(image, table.shape[0], table.pixel_range).clip(0, 1)
    np.testing.assert_array_equal(copied, images.load(table, 0))
    return copied


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("0.jpg", "RGB", {"progressive": True, "comment": "Secret", "xmp": b"Secret"}),
        ("0.jpg", "CMYK", {"restart_marker_blocks": 1}),
        ("0.png", "P", {"icc_profile": b"Secret"}),
        ("0.png", "RGBA", {}),
        ("0.tif", "CMYK", {"description": "Secret"}),
        ("0.tif", "1", {"compression": "group4"}),
        ("0.webp", "RGB", {}),
        ("0.gif", "P", {"comment": "Secret"}),
        ("0.bmp", "L", {}),
    ],
)
def test_the_nodes_copy_of_an_image_has_its_pixels_alone(tmp_path, name, mode, options):
    (path := tmp_path / "mole" / name).parent.mkdir()
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "Secret"
    if path.suffix != ".tif":
        exif[0x8825] = {1: "N"}
    noise = np.random.default_rng(0).integers(0, 255, (24, 40, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(path, exif=exif, **options)
    path.write_bytes(original := path.read_bytes() + b"Secret")
    assert loaded(tmp_path).std() > 0.05
    assert path.read_bytes() == original


def test_an_image_that_cannot_be_copied_is_named(tmp_path):
    table = readers.read(picture(tmp_path, RAMP.astype(np.uint8), "0.png"), Reading())
    (tmp_path / "mole/0.png").write_bytes(b"no longer an image")
    with pytest.raises(DataError, match=r"0\.png is cut short or damaged"):
        scan_files.with_files(tmp_path / ".snapshot", table, tmp_path, pseudonyms.PUBLIC, hiding=False)


def test_the_copy_of_a_deep_tiff_keeps_its_white_and_its_depth(tmp_path):
    picture(tmp_path, RAMP.astype(np.uint16), "0.tif", tiffinfo={262: 0})
    np.testing.assert_allclose(loaded(tmp_path, pixel_range=[0, 100])[0], 1 - RAMP / 100, atol=1e-6)
    path = picture(tmp_path, np.full((2, 2), 0xFFFF, np.uint16), "0.tif") / "mole/0.tif"
    sixteen, twelve = (struct.pack("<HHIH", 258, 3, 1, bits) for bits in (16, 12))
    assert sixteen in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(sixteen, twelve))
    assert (loaded(tmp_path) == 1).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg", "mpo.jpg"])
@pytest.mark.parametrize(("orientation", "turn"), [(3, lambda a: a[::-1, ::-1]), (6, lambda a: np.rot90(a, -1))])
def test_an_image_is_turned_upright_once_in_every_format(tmp_path, suffix, orientation, turn):
    exif, pixels = Image.Exif(), (RAMP * 2).astype(np.uint8)
    exif[0x0112] = orientation
    preview = {"format": "MPO", "save_all": True, "append_images": [Image.fromarray(pixels)]}
    options = {"webp": {"lossless": True}, "mpo.jpg": preview}.get(suffix, {})
    found = loaded(picture(tmp_path, pixels, f"0.{suffix}", exif=exif, **options))
    np.testing.assert_allclose(found[0], turn(pixels) / 255, atol=0.03)


@pytest.mark.parametrize(
    ("pixels", "name", "white"),
    [
        (RAMP > 40, "0.png", 1),
        (RAMP.astype(np.uint16) * 600, "0.png", 65535),
        (RAMP.astype(">u2") * np.uint16(600), "0.tif", 65535),
        (RAMP.astype(np.int32) * 600, "0.tif", 65535),
        (RAMP.astype(np.float32) / 100, "0.tif", 1),
    ],
)
def test_each_depth_is_scaled_from_0_to_1(tmp_path, pixels, name, white):
    np.testing.assert_allclose(loaded(picture(tmp_path, pixels, name))[0], pixels / white, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_values_that_no_depth_explains_need_a_range(tmp_path, dtype):
    hounsfield = (RAMP * 50 - 1000).astype(dtype)
    pytest.raises(DataError, loaded, picture(tmp_path, hounsfield, "0.tif")).match("--range")
    expected = np.clip((hounsfield + 1000) / 4000, 0, 1)
    np.testing.assert_allclose(loaded(tmp_path, pixel_range=[-1000, 3000])[0], expected, rtol=1e-6)


def test_a_stack_and_a_broken_image_are_refused_until_they_are_left_out(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (40, 40), np.uint8)
    for name in ("0.png", "1.png"):
        picture(tmp_path, noise, name)
    picture(tmp_path, noise, "2.tif", save_all=True, append_images=[Image.fromarray(noise)])
    pytest.raises(DataError, read, tmp_path).match("2.tif has 2 pages.*--leave-out 'mole/2.tif'")
    (tmp_path / "mole/1.png").write_bytes((tmp_path / "mole/1.png").read_bytes()[:900])
    pytest.raises(DataError, read, tmp_path, leave_out=["*.tif"]).match("1.png is cut short")
    notes = []
    assert read(tmp_path, notes, leave_out=["*.tif", "mole/1.png"])["label"][1] == ["mole"]
    assert notes[0] == "Left out as --leave-out says: 2 files (mole/1.png, mole/2.tif)."


def test_folders_that_are_no_classes_are_refused(tmp_path):
    for name in ("train/benign", "test/benign"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").touch()
    pytest.raises(DataError, readers.read, tmp_path).match("parts of a split")
    (tmp_path / "train" / "malignant").symlink_to(tmp_path / "test" / "benign")
    pytest.raises(DataError, readers.read, tmp_path / "train").match("link to a folder")


VOLUME = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


def scan(path, flipped=False):
    """The same head, whichever way its first axis is stored."""
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = nibabel.affines.from_matvec(np.diag([-1, 1, 1]), [1, 0, 0]) if flipped else np.eye(4)
    nibabel.save(nibabel.Nifti1Image(VOLUME[::-1] if flipped else VOLUME, affine.astype(float)), path)
    return path


def test_a_bids_folder_with_derivatives(tmp_path):
    for subject in ("sub-01", "sub-02"):
        scan(tmp_path / subject / "anat" / f"{subject}_T1w.nii.gz")
    scan(tmp_path / "derivatives/manual/sub-02/anat/sub-02_dseg.nii.gz")
    scan(tmp_path / "derivatives/manual/template.nii.gz")
    scan(tmp_path / "sourcedata/sub-01/raw.nii.gz")
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-02\t70\nsub-01\tn/a\n")
    notes = []
    found = read(tmp_path, notes)
    assert list(found) == ["participant_id", "age", "T1w", "manual_dseg"]
    assert found["age"][1] == [70, None]
    assert found["manual_dseg"][1] == [str(tmp_path / "derivatives/manual/sub-02/anat/sub-02_dseg.nii.gz"), None]
    assert notes[0].startswith("Left out as no scans of a subject: 2 files")


def test_subjects_are_matched_loosely_only_where_that_is_clear(tmp_path):
    scan(tmp_path / "sub-01/T1.nii")
    (tmp_path / "participants.csv").write_text("id,age\n1,60\n")
    assert read(tmp_path)["age"][1] == [60]
    (tmp_path / "participants.csv").write_text("row,id,age\n1,2,60\n2,1,70\n")
    pytest.raises(DataError, read, tmp_path).match("'row' could be the folder, or 'id'.*--id")
    assert [bool(path) for path in read(tmp_path, identifier="id")["T1"][1]] == [False, True]
    (tmp_path / "participants.csv").write_text("id,age\n1,60\n")
    scan(tmp_path / "sub-001/T1.nii")
    pytest.raises(DataError, read, tmp_path).match("No column of participants.csv matches")


def test_a_column_that_counts_the_rows_does_not_stand_in_for_a_mistyped_subject(tmp_path):
    for number in (1, 2, 3):
        scan(tmp_path / f"sub-0{number}/T1.nii")
    (tmp_path / "participants.csv").write_text("no,participant_id\n1,sub-02\n2,sub-01\n3,sub-09\n")
    pytest.raises(DataError, read, tmp_path).match("no row for the folders sub-03")


def test_a_name_in_a_scans_file_or_header_reaches_no_researcher(tmp_path):
    folder, snapshot = tmp_path / "scans", tmp_path / "snapshot"
    scan(folder / "a/T1.nii.gz")
    named = nibabel.load(path := scan(folder / "b/Secret_T1.nii"), mmap=False)
    pytest.raises(DataError, read, folder).match("'Secret_T1', which researchers would see")
    named.header["descrip"] = b"Secret"
    named.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Secret"))
    with (folder / "b/T1.nii.gz").open("wb") as file, gzip.GzipFile("Secret", "wb", fileobj=file) as packed:
        packed.write(named.to_bytes())
    path.unlink()
    table = readers.read(folder, Reading(hide=["subject"]))
    _, name = contents(scan_files.with_files(snapshot, table, folder, pseudonyms.PUBLIC, True))["T1"][1]
    copy = (files_of(snapshot) / name).read_bytes()
    assert b"Secret" not in copy + gzip.decompress(copy)
    np.testing.assert_array_equal(nibabel.load(files_of(snapshot) / name).dataobj, VOLUME)


def test_a_scan_that_states_no_orientation_is_not_turned_on_a_guess(tmp_path):
    (tmp_path / "a").mkdir()
    nibabel.save(nibabel.Nifti1Image(VOLUME, None), tmp_path / "a/T1.nii")
    assert readers.read(tmp_path).orientation == ""
    pytest.raises(DataError, read, tmp_path, orient="RAS").match("states no orientation")


def test_scans_that_differ_in_orientation_are_noticed_and_can_be_turned(tmp_path):
    folder, snapshot = tmp_path / "scans", tmp_path / "snapshot"
    scan(folder / "a/T1.nii.gz")
    scan(folder / "b/T1.nii.gz", flipped=True)
    pytest.raises(DataError, read, folder).match("1 in RAS, 1 in LAS, such as .*b/T1.nii.gz.*--orient RAS")
    assert readers.read(folder, Reading(orient="keep")).orientation == ""
    table = scan_files.with_files(
        snapshot, readers.read(folder, Reading(orient="RAS")), folder, pseudonyms.PUBLIC, False
    )
    for name in contents(table)["T1"][1]:
        turned = nibabel.load(files_of(snapshot) / name)
        np.testing.assert_array_equal(turned.dataobj, VOLUME)
        np.testing.assert_array_equal(turned.affine, np.eye(4))


@pytest.mark.parametrize("name", ["T1.nii", "T1.nii.gz"])
def test_a_scan_that_is_cut_short_is_refused(tmp_path, name):
    (tmp_path / "a").mkdir()
    nibabel.save(nibabel.Nifti1Image(np.random.default_rng(0).random((20, 20, 20)), np.eye(4)), tmp_path / "a" / name)
    (tmp_path / "a" / name).write_bytes((tmp_path / "a" / name).read_bytes()[:-500])
    pytest.raises(DataError, read, tmp_path).match("cut short")


def test_a_packed_scan_with_one_wrong_bit_is_refused(tmp_path):
    (path := tmp_path / "a/T1.nii.gz").parent.mkdir()
    nibabel.save(nibabel.Nifti1Image(np.random.default_rng(0).random((20, 20, 20)), np.eye(4)), path)
    packed = bytearray(gzip.compress(gzip.decompress(path.read_bytes()), compresslevel=0))
    packed[30_000] ^= 1
    path.write_bytes(packed)
    pytest.raises(DataError, read, tmp_path).match("damaged")
