"""Small scans, written by other means than the project's own writers."""

from itertools import permutations, product

import numpy as np
import SimpleITK as sitk
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from scipy.spatial.transform import Rotation

#: All 48 ways to store a volume, in ITK's letters.
ORIENTATIONS = [
    "".join(letters) for axes in permutations(("LR", "PA", "SI")) for letters in product(*axes)
]


def noise(shape, dtype=np.int16, high=1000, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def itk_volume(array, degrees=(0, 0, 0), spacing=(0.5, 0.75, 3.0), origin=(-20.0, 11.0, 140.0)):
    """``array`` is [Z, Y, X] in LPS, turned by ``degrees``."""
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix().ravel())
    return image


def save_volume(path, array, orientation="LPS", compress=False, **geometry):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.DICOMOrient(itk_volume(array, **geometry), orientation)
    sitk.WriteImage(image, str(path), useCompression=compress)
    return path


def save_picture(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def assert_same_grid(first, second):
    assert first.GetSize() == second.GetSize()
    for getter in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(first, getter)(), getattr(second, getter)(), atol=1e-4)


def dicom_slice(pixels, **fields):
    """A CT slice. A field that is given as None is left out."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    fields = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "SeriesInstanceUID": "1.2.3",
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.75, 0.5],
        "SliceThickness": 5,
        **fields,
    }
    colours = fields.pop("PhotometricInterpretation", "MONOCHROME2")
    dataset.set_pixel_data(np.ascontiguousarray(pixels), colours, 8 * pixels.itemsize)
    for keyword, value in fields.items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def save_dicom(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_series(folder, array, numbers=None, step=(0, 0, 3), name="i{}.dcm", **fields):
    """Slice z of ``array`` goes to the file, and gets the instance number, ``numbers[z]``."""
    for z, number in enumerate(range(len(array)) if numbers is None else numbers):
        position = np.round(np.add((-20, 11, 140), np.multiply(step, z)), 4).tolist()
        own = {"ImagePositionPatient": position, "InstanceNumber": int(number), **fields}
        save_dicom(folder / name.format(number), dicom_slice(array[z], **own))
    return folder
