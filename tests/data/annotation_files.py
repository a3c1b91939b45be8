"""Masks as annotation tools write them, on the grid of ``scan_files``' volumes and series."""

import numpy as np
import SimpleITK as sitk
from contourpy import contour_generator
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.pixels import pack_bits

from tests.data.scan_files import itk_volume, save_dicom

#: From (i, j, k, 1) to LPS.
AFFINE = np.array([[0.5, 0, 0, -20], [0, 0.75, 0, 11], [0, 0, 3, 140], [0, 0, 0, 1]])


def item(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def _save(path, kind, modality, **fields):
    dataset = item(SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), Modality=modality, **fields)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return save_dicom(path, dataset)


def _decimals(values):
    return np.round(values, 5).ravel().tolist()


def save_seg(path, segments, affine=AFFINE, kind="BINARY", series="1.2.3", **fields):
    """``segments`` are stored arrays by name. Empty frames are left out, and the rest reversed."""
    layers = list(segments.values())
    if kind == "LABELMAP":
        layers = [sum(number * layer for number, layer in enumerate(layers, 1))]
    frames = [
        (number, k, plane.astype(np.uint8))
        for number, layer in enumerate(layers, 1)
        for k, plane in enumerate(layer)
        if plane.any()
    ][::-1]
    pixels = np.stack([plane for *_, plane in frames])
    sizes, bits = np.linalg.norm(affine[:3, :2], axis=0), 1 if kind == "BINARY" else 8
    shared = item(
        PixelMeasuresSequence=[item(PixelSpacing=_decimals(sizes[::-1]))],
        PlaneOrientationSequence=[
            item(ImageOrientationPatient=_decimals((affine[:3, :2] / sizes).T))
        ],
    )
    groups = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=_decimals(affine[:3] @ (0, 0, k, 1)))],
            SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
        )
        for number, k, _ in frames
    ]
    return _save(
        path,
        uid.SegmentationStorage,
        "SEG",
        SegmentationType=kind,
        SegmentSequence=[item(SegmentNumber=n, SegmentLabel=s) for n, s in enumerate(segments, 1)],
        ReferencedSeriesSequence=[item(SeriesInstanceUID=series)],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=groups,
        NumberOfFrames=len(pixels),
        Rows=pixels.shape[1],
        Columns=pixels.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=bits,
        BitsStored=bits,
        PixelRepresentation=0,
        PixelData=pack_bits(pixels.ravel()) if bits == 1 else pixels.tobytes(),
        **fields,
    )


def outlines(layer):
    """The (i, j, k) corners of each line around a stored array's voxels, by marching squares."""
    return [
        np.column_stack([line[:-1] - 1, np.full(len(line) - 1, k)])
        for k, plane in enumerate(layer)
        for line in contour_generator(z=np.pad(plane, 1).astype(float)).lines(0.5)
    ]


def save_rtstruct(path, structures, affine=AFFINE, series="1.2.3"):
    """``structures`` are lists of (i, j, k) corners by name."""
    contours = [
        item(
            ReferencedROINumber=number,
            ContourSequence=[
                item(
                    ContourGeometricType="CLOSED_PLANAR" if len(line) > 1 else "POINT",
                    ContourData=_decimals(np.array(line) @ affine[:3, :3].T + affine[:3, 3]),
                )
                for line in lines
            ],
        )
        for number, lines in enumerate(structures.values(), 1)
    ]
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series)])
    return _save(
        path,
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        StructureSetROISequence=[item(ROINumber=n, ROIName=s) for n, s in enumerate(structures, 1)],
        ROIContourSequence=contours,
        ReferencedFrameOfReferenceSequence=[item(RTReferencedStudySequence=[study])],
    )


def save_slicer(path, segments, layered=False, orientation="LPS", **geometry):
    """``segments`` are LPS arrays by name. The file is cropped to them."""
    layers = [layer.astype(np.uint8) for layer in segments.values()]
    box = tuple(slice(int(own.min()), int(own.max()) + 1) for own in np.nonzero(sum(layers))[::-1])
    if not layered:
        layers = [sum(number * layer for number, layer in enumerate(layers, 1))]
    images = [sitk.DICOMOrient(itk_volume(one, **geometry)[box], orientation) for one in layers]
    image = sitk.Compose(images) if layered else images[0]
    for index, name in enumerate(segments):
        image[f"Segment{index}_Name"] = name
        image[f"Segment{index}_Layer"] = str(index if layered else 0)
        image[f"Segment{index}_LabelValue"] = str(1 if layered else index + 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path
