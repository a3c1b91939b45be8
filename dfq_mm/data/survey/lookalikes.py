"""Finding copies of an image that were resized, recompressed or taken twice."""

import base64
from collections import Counter
from collections.abc import Sequence
from functools import cache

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

_BITS = 512
#: Curvature below this share of a thumbnail's range is rounding, and counts as flat.
_FLAT = 0.001
#: An image with less texture than this, such as a drawing, cannot be told from one of its layout.
_LEAST_TEXTURED_SHARE = 0.3
#: Two hashes are of one image if their bits correlate so well, in (outline, texture).
_COPY = (0.7, 0.6)
#: JPEG wears down a smooth image's faint texture, so its outlines have to agree all the better.
_WORN_COPY = (0.955, 0.35)

_SORTS, _NEIGHBOURS = 32, 3
_BLOCK = 1 << 14


def _thumbnail(scan: Scan) -> np.ndarray:
    """Of a picture's green channel, or of a volume's middle."""
    plane = scan.array
    if scan.is_volume:
        plane = plane[(len(plane) - 1) // 2 : len(plane) // 2 + 1].mean(axis=0, dtype=np.float32)
    elif plane.ndim == 3:
        plane = plane[..., 1]
    picture = Image.fromarray(plane.astype(np.float32))
    return np.asarray(picture.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR), float)


def _detail(thumbnail: np.ndarray) -> np.ndarray:
    # Amplitudes fall with frequency; weighting them evens out each one's say.
    return (fft.dctn(thumbnail, norm="ortho") * _FREQUENCY)[_BAND]


def signature(scan: Scan) -> str:
    """The medium-scale detail of a picture or of a volume's middle, in about 150 characters."""
    if min(scan.shape[-2:]) < _THUMBNAIL:
        return ""
    thumbnail = _thumbnail(scan)
    detail = _detail(thumbnail)
    largest = np.abs(detail).max()
    if not 1e-6 * np.abs(thumbnail).max() < largest < np.inf:
        return ""
    return base64.b64encode(np.rint(detail / largest * 127).astype(np.int8).tobytes()).decode()


@cache
def _projection(length: int) -> np.ndarray:
    # Checkpoints hold these hashes, and NumPy never changes RandomState's stream.
    signs = np.random.RandomState(0).randint(2, size=(_BITS, length))
    return 2 * signs.astype(np.float32) - 1


def copy_hash(scan: Scan) -> str:
    """128 bytes that a copy mostly shares, whatever its format, size or contrast; or nothing.

    They are the signs of random projections (Charikar 2002) of a thumbnail's outlines and of its
    texture. In the texture each place has one vote, the sign of its Laplacian, so images that share
    their outlines differ in it.
    """
    if min(scan.shape[-2:]) < _THUMBNAIL // 2:
        return ""
    small = _thumbnail(scan)
    around = small[:-2, 1:-1] + small[2:, 1:-1] + small[1:-1, :-2] + small[1:-1, 2:]
    curvature = (around - 4 * small[1:-1, 1:-1]).ravel()
    votes = np.sign(curvature) * (np.abs(curvature) > _FLAT * np.ptp(small))
    if np.count_nonzero(votes) < _LEAST_TEXTURED_SHARE * votes.size:
        return ""
    bits = [
        _projection(len(part)) @ part.astype(np.float32) > 0 for part in (_detail(small), votes)
    ]
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def _decoded(texts: Sequence[str]) -> tuple[list[int], np.ndarray]:
    """The indices of the texts that are not empty, and a row of bytes for each."""
    usable = [index for index, text in enumerate(texts) if text]
    packed = b"".join(base64.b64decode(texts[index]) for index in usable)
    return usable, np.frombuffer(packed, np.uint8).reshape(len(usable), -1 if usable else 0)


def _close_pairs(vectors: np.ndarray, least: np.ndarray) -> set[tuple[int, int]]:
    """Pairs of rows whose correlation is above the ``least`` of both.

    Comparing all pairs would take quadratic time. Instead the rows are sorted several times by the
    signs of a random choice of their entries, and only neighbours are compared.
    """
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float32))
    generator = np.random.RandomState(0)
    pairs: set[tuple[int, int]] = set()
    for _ in range(_SORTS if len(vectors) > 1 else 0):
        signs = vectors[:, generator.permutation(vectors.shape[1])[:32]] > 0
        order = np.argsort(signs @ (1 << np.arange(32)), kind="stable")
        for gap in range(1, _NEIGHBOURS + 1):
            for start in range(0, len(order) - gap, _BLOCK):
                b = order[start + gap : start + gap + _BLOCK]
                a = order[start : start + len(b)]
                products = np.einsum("ij,ij->i", vectors[a], vectors[b], dtype=np.float32)
                close = products > np.maximum(least[a], least[b]) * lengths[a] * lengths[b]
                first, second = np.sort([a[close], b[close]], axis=0).tolist()
                pairs.update(zip(first, second, strict=True))
    return pairs


def _rare_pairs(pairs: set[tuple[int, int]]) -> set[tuple[int, int]]:
    """What resembles many images is a common layout, such as a frame or an atlas."""
    partners = Counter(index for pair in pairs for index in pair)
    return {pair for pair in pairs if max(partners[index] for index in pair) <= _MOST_PARTNERS}


def similar_pairs(signatures: Sequence[str], axes: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of indices whose signatures nearly agree. ``axes`` is 2 for a picture, 3 a volume."""
    usable, rows = _decoded(signatures)
    least = np.array([_LEAST_CORRELATION[axes[index]] for index in usable])
    pairs = _close_pairs(rows.view(np.int8), least)
    return sorted((usable[i], usable[j]) for i, j in _rare_pairs(pairs))


def copied_pairs(hashes: Sequence[str]) -> list[tuple[int, int]]:
    """Pairs of indices whose ``copy_hash`` is that of one image."""
    usable, rows = _decoded(hashes)
    signs = 2 * np.unpackbits(rows, axis=1).view(np.int8) - 1
    pairs = _close_pairs(signs, np.full(len(usable), np.mean(_COPY)))
    rare, copies = _rare_pairs(pairs), []
    for i, j in sorted(pairs):
        agreement = (signs[i] * signs[j]).reshape(2, -1).mean(axis=1)
        if all(agreement > _COPY) or ((i, j) in rare and all(agreement > _WORN_COPY)):
            copies.append((usable[i], usable[j]))
    return copies
