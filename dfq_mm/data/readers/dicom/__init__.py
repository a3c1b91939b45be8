"""DICOM: series of slices, their pixels, and the objects that annotate them."""
