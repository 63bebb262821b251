"""Made-up DICOM files, with a name and a birth date in each."""

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, generate_uid


def image(path, pixels, patient="MRN-001", series=1, z=0.0, **tags):
    """One CT slice, whose stored values are 1024 above Hounsfield's. A tag of None is left out."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(np.asarray(pixels, np.uint16), tags.pop("PhotometricInterpretation", "MONOCHROME2"), 12)
    usual = {
        "SOPClassUID": CTImageStorage,
        "Modality": "CT",
        "PatientName": "Secret^Name",
        "PatientBirthDate": "19540317",
        "PatientAge": "070Y",
        "PatientID": patient,
        "StudyInstanceUID": generate_uid(entropy_srcs=[patient]),
        "SeriesInstanceUID": generate_uid(entropy_srcs=[patient, str(series)]),
        "ImagePositionPatient": [-10, -20, z],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.5, 0.75],
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    for keyword, value in (usual | tags).items():
        if value is not None:
            setattr(dataset, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def series(folder, volume, **options):
    """The slices along the first axis, 2.5 mm apart. Their names and numbers are in another order than they are."""
    for number, at in enumerate(np.random.default_rng(0).permutation(len(volume))):
        image(folder / f"IM{number}", volume[at], z=2.5 * at, InstanceNumber=number, **options)
