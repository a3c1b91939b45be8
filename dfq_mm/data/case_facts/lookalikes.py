"""Finding copies of an image that were resized, recompressed, flipped, turned or taken twice."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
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
#: A pair stands out if its distance is under this share of that to the next images. Two photographs
#: of one eye reach 0.2. Whole photographs of different eyes, whose rims agree, start at 0.35.
_STANDS_OUT = 0.3

_BITS = 512
COPY_HASH = re.compile(r"[A-Za-z0-9+/]{171}=")
#: Curvature below this share of a thumbnail's range is rounding, and counts as flat.
_FLAT = 0.0005
#: Curvature of this many times its lower quartile is an outline, which others may share.
_OUTLINE = 8
#: An image with less than this, such as a drawing, cannot be told from another of its layout.
_LEAST_SIDE, _LEAST_TEXTURED_SHARE, _LEAST_SHADES = 20, 0.3, 8
#: Two hashes are of one image if their bits correlate so well, in (outline, texture).
_COPY = (0.8, 0.52)
#: JPEG wears down a smooth image's faint texture, so its outlines have to agree all the better.
_WORN_COPY = (0.955, 0.33)
#: Two photographs of one eye agree so well in texture, and two drawings of one shape do not.
_SAME_SUBJECT = 0.3

_SORTS, _NEIGHBOURS = 32, 3
_BLOCK = 1 << 14


@dataclass(frozen=True, slots=True)
class ImageHashes:
    """What an image is recognised by. Each is empty if the image shows too little for it.

    Attributes:
        digest: of its pixels, so the same in any lossless format.
        signature: its medium-scale detail.
        copy_hash: 128 bytes that a copy mostly shares, whatever its format, size or contrast.
        upright_hash: the same, and also shared by a copy that was flipped or turned.
        axes: 2 for a picture, and 3 for a volume, of which only the middle slice is hashed.
    """

    digest: str = ""
    signature: str = ""
    copy_hash: str = ""
    upright_hash: str = ""
    axes: int = 2


def hash_image(scan: Scan) -> ImageHashes:
    thumbnail, side = _thumbnail(scan), min(scan.shape[-2:])
    sample = scan.array.reshape(-1)[:: scan.array.size // 4096 | 1]
    is_shaded = side >= _LEAST_SIDE and len(np.unique(sample)) >= _LEAST_SHADES
    return ImageHashes(
        _pixel_digest(scan.array),
        _signature(thumbnail) if side >= _THUMBNAIL else "",
        _copy_hash(thumbnail) if is_shaded else "",
        _copy_hash(_upright(thumbnail)) if is_shaded else "",
        len(scan.shape),
    )


def _pixel_digest(array: np.ndarray) -> str:
    is_rgb = array.ndim == 3 and array.shape[2] == 3
    if is_rgb and all(np.array_equal(array[..., 0], array[..., other]) for other in (1, 2)):
        array = array[..., 0]
    digest = hashlib.sha256(str(array.shape).encode())
    # In one type, because converters change it; in blocks, to spare a copy of a whole volume.
    flat = array.reshape(-1)
    for start in range(0, flat.size, 1 << 20):
        digest.update(flat[start : start + (1 << 20)].astype(np.float32).data)
    return digest.hexdigest()[:24]


def _thumbnail(scan: Scan) -> np.ndarray:
    """Of a picture's green channel, or of a volume's middle."""
    plane = scan.array
    if scan.is_volume:
        plane = plane[(len(plane) - 1) // 2 : len(plane) // 2 + 1].mean(axis=0, dtype=np.float32)
    elif plane.ndim == 3:
        plane = plane[..., 1]
    picture = Image.fromarray(plane.astype(np.float32))
    return np.asarray(picture.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR), float)


def _upright(thumbnail: np.ndarray) -> np.ndarray:
    """Of its eight flips and turns, the one that is brightest at the top, and then at the left."""
    (_, across), (down, _) = fft.dctn(thumbnail)[:2, :2]
    flipped = thumbnail[:: 1 if down > 0 else -1, :: 1 if across > 0 else -1]
    return flipped if abs(down) > abs(across) else flipped.T


def _detail(thumbnail: np.ndarray) -> np.ndarray:
    # Amplitudes fall with frequency; weighting them evens out each one's say.
    return (fft.dctn(thumbnail, norm="ortho") * _FREQUENCY)[_BAND]


def _signature(thumbnail: np.ndarray) -> str:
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


def _copy_hash(small: np.ndarray) -> str:
    """The signs of random projections (Charikar 2002) of a thumbnail's outlines and its texture.

    The texture is the sign of the Laplacian away from the outlines. Two images of one layout
    differ in it.
    """
    around = small[:-2, 1:-1] + small[2:, 1:-1] + small[1:-1, :-2] + small[1:-1, 2:]
    curvature = (around - 4 * small[1:-1, 1:-1]).ravel()
    strength = np.abs(curvature)
    textured = strength > _FLAT * np.ptp(small)
    if textured.mean() < _LEAST_TEXTURED_SHARE:
        return ""
    textured &= strength < _OUTLINE * np.quantile(strength[textured], 0.25)
    votes = np.sign(curvature) * textured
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


def similar_pairs(images: Sequence[ImageHashes]) -> list[tuple[int, int]]:
    """Pairs of indices that agree in outline, and either in texture too or as no others do."""
    usable, rows = _decoded([image.signature for image in images])
    least = np.array([_LEAST_CORRELATION[images[index].axes] for index in usable])
    pairs = _rare_pairs(_close_pairs(rows.view(np.int8), least))
    directions = rows.view(np.int8).astype(np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)

    def stands_out(i: int, j: int) -> bool:
        distances = 1 - directions[[i, j]] @ directions.T
        to_others = np.sort(distances)[:, : _MOST_PARTNERS + 2][:, -1].min()
        return bool(distances[0, j] < _STANDS_OUT * to_others)

    return sorted(
        (usable[i], usable[j])
        for i, j in pairs
        if share_texture(images[usable[i]], images[usable[j]]) or stands_out(i, j)
    )


def _signs(rows: np.ndarray) -> np.ndarray:
    return 2 * np.unpackbits(rows, axis=1).view(np.int8) - 1


def _agreement(signs: np.ndarray) -> np.ndarray:
    """Of two hashes, in (outline, texture)."""
    return signs.prod(axis=0).reshape(2, -1).mean(axis=1)


def share_texture(first: ImageHashes, second: ImageHashes) -> bool:
    """Whether two lookalikes agree in more than their outlines."""
    usable, rows = _decoded([first.copy_hash, second.copy_hash])
    return len(usable) == 2 and bool(_agreement(_signs(rows))[1] > _SAME_SUBJECT)


def copied_pairs(hashes: Sequence[str]) -> list[tuple[int, int]]:
    """Pairs of indices whose copy hashes, or whose upright hashes, are those of one image."""
    usable, rows = _decoded(hashes)
    signs = _signs(rows)
    pairs = _close_pairs(signs, np.full(len(usable), np.mean(_COPY)))
    rare, copies = _rare_pairs(pairs), []
    for i, j in sorted(pairs):
        agreement = _agreement(signs[[i, j]])
        if all(agreement > _COPY) or ((i, j) in rare and all(agreement > _WORN_COPY)):
            copies.append((usable[i], usable[j]))
    # Where nearly every image is a copy of every other, they are made from one template.
    partners = Counter(index for pair in copies for index in pair)
    usual = {index for index, count in partners.items() if count >= max(3, 0.75 * len(usable))}
    return [pair for pair in copies if usual.isdisjoint(pair)]
