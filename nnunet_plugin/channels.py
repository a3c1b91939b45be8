"""Fitting a picture to a data set's channels, alike for training and for predicting."""

import numpy as np

from dfq_mm.data.scans import Scan

_LUMA = (0.299, 0.587, 0.114)


def fitted_channels(scan: Scan, count: int) -> list[np.ndarray]:
    """The array of each of a case's files. Colour stays in one, if there are three channels."""
    array, colour = scan.array, scan.array.ndim > len(scan.shape)
    if scan.others or colour == (count == 3):
        return [array, *scan.others]
    if colour:
        grey = array @ _LUMA
        return [(grey if array.dtype.kind == "f" else np.rint(grey)).astype(array.dtype)]
    return [np.repeat(array[..., None], 3, -1)]
