"""Finding copies of an image that were resized, recompressed or taken twice."""

import base64
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import fft

from dfq_mm.data.scans import Scan

_THUMBNAIL = 32
# The coarsest frequencies are shared by all images of one organ, so they are left out.
_FREQUENCY = np.hypot(*np.mgrid[:_THUMBNAIL, :_THUMBNAIL])
_BAND = (_FREQUENCY >= 5) & (_FREQUENCY < 13)
# By the number of axes. Two photographs of one eye still agree well, and different eyes do not;
# but in volumes the body's outline makes different patients alike, so only copies can be told.
_LEAST_CORRELATION = {2: 0.9, 3: 0.995}
_MOST_PARTNERS = 3
_SORTS, _NEIGHBOURS = 32, 3
_BLOCK = 1 << 14


def signature(scan: Scan) -> str:
    """The medium-scale detail of a picture or of a volume's middle, in about 150 characters."""
    plane = scan.array
    if min(scan.shape[-2:]) < _THUMBNAIL:
        return ""
    if scan.is_volume:
        plane = plane[(len(plane) - 1) // 2 : len(plane) // 2 + 1].mean(axis=0, dtype=np.float32)
    elif plane.ndim == 3:
        plane = plane[..., 1]
    thumbnail = Image.fromarray(plane.astype(np.float32)).resize(
        (_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR
    )
    # Amplitudes fall with frequency; weighting them evens out each one's say.
    detail = (fft.dctn(np.asarray(thumbnail, float), norm="ortho") * _FREQUENCY)[_BAND]
    largest = np.abs(detail).max()
    if not 1e-6 * np.abs(np.asarray(thumbnail)).max() < largest < np.inf:
        return ""
    return base64.b64encode(np.rint(detail / largest * 127).astype(np.int8).tobytes()).decode()


def similar_pairs(signatures: Sequence[str], axes: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of indices whose signatures nearly agree. ``axes`` is 2 for a picture, 3 for a volume.

    Comparing all pairs would take quadratic time. Instead the signatures are sorted several times
    by the signs of a random choice of their entries, and only neighbours are compared.
    """
    usable = [index for index, text in enumerate(signatures) if text]
    if len(usable) < 2:
        return []
    packed = b"".join(base64.b64decode(signatures[index]) for index in usable)
    vectors = np.frombuffer(packed, np.int8).reshape(len(usable), -1)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float32))
    least = np.array([_LEAST_CORRELATION[axes[index]] for index in usable])
    generator = np.random.default_rng(0)
    pairs = set()
    for _ in range(_SORTS):
        signs = vectors[:, generator.permutation(vectors.shape[1])[:32]] > 0
        order = np.argsort(signs @ (1 << np.arange(32)), kind="stable")
        for gap in range(1, _NEIGHBOURS + 1):
            for start in range(0, len(order) - gap, _BLOCK):
                b = order[start + gap : start + gap + _BLOCK]
                a = order[start : start + len(b)]
                products = np.einsum("ij,ij->i", vectors[a], vectors[b], dtype=np.float32)
                close = products > np.maximum(least[a], least[b]) * lengths[a] * lengths[b]
                for i, j in zip(a[close], b[close], strict=True):
                    pairs.add((usable[min(i, j)], usable[max(i, j)]))
    # What resembles many images is a common layout, such as a frame or an atlas.
    partners = Counter(index for pair in pairs for index in pair)
    return sorted(pair for pair in pairs if max(partners[i] for i in pair) <= _MOST_PARTNERS)
