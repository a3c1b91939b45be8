"""Draw one synthetic case. Anatomy is drawn alike at every site; only the imaging differs."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, special


@dataclass(frozen=True)
class _Camera:
    colour: tuple[float, float, float]
    contrast: float
    gamma: float
    blur: float  # as a share of the usual picture's side
    noise: float
    vignette: float
    field: float = 1.0  # the width of retina in view, against the usual
    spacing: float = 1.0  # the width of retina in a pixel, against the usual


_CAMERAS = (
    _Camera((1.00, 0.92, 0.80), contrast=0.95, gamma=1.00, blur=0.005, noise=0.012, vignette=0.25),
    _Camera((0.92, 0.70, 0.50), contrast=1.15, gamma=1.20, blur=0.002, noise=0.025, vignette=0.45),
    _Camera((1.00, 1.10, 1.30), contrast=0.75, gamma=0.85, blur=0.008, noise=0.008, vignette=0.10),
    _Camera((0.80, 0.92, 0.85), contrast=0.85, gamma=1.10, blur=0.013, noise=0.018, vignette=0.30),
)
# Three desktop cameras, and a handheld one: 45 degrees against their 30 or so, with coarse pixels,
# a dim and hazy picture, and the noise of a small sensor.
_SHIFTED_CAMERAS = (
    _CAMERAS[0],
    replace(_CAMERAS[1], field=0.9, spacing=0.7),
    replace(_CAMERAS[2], field=1.1, spacing=1.25),
    _Camera((0.75, 0.95, 1.10), 0.60, 1.30, 0.014, noise=0.035, vignette=0.5, field=1.5, spacing=2),
)


@dataclass(frozen=True)
class _Scanner:
    liver: float  # Hounsfield units, which depend on the contrast agent's phase
    noise: float
    blur: float  # pixels
    slices: int


_SCANNERS = (
    _Scanner(liver=110, noise=12, blur=0.5, slices=16),
    _Scanner(liver=150, noise=22, blur=0.3, slices=20),
    _Scanner(liver=85, noise=8, blur=0.9, slices=12),
    _Scanner(liver=125, noise=30, blur=0.6, slices=16),
)


@dataclass(frozen=True)
class _Stain:
    nuclear: tuple[float, float, float]  # optical density in red, green and blue
    counter: tuple[float, float, float]
    blur: float  # pixels


_STAINS = (
    _Stain((1.10, 1.35, 0.55), (0.12, 0.75, 0.35), blur=0.5),
    _Stain((1.45, 1.60, 0.60), (0.30, 0.90, 0.35), blur=0.3),
    _Stain((1.10, 0.95, 0.45), (0.30, 0.50, 0.70), blur=0.7),
    _Stain((0.80, 1.05, 0.50), (0.06, 0.50, 0.30), blur=0.9),
)


def fundus(
    site: int, size: int, rng: np.random.Generator, *, shifted: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """An RGB picture around an optic disc, and its classes: 0 background, 1 rim, 2 cup.

    ``shifted`` sites also differ in pixel spacing and field of view, and so in size.
    """
    camera = (_SHIFTED_CAMERAS if shifted else _CAMERAS)[site]
    scale = size / camera.spacing
    frame = _grid(*(round(scale * camera.field),) * 2)
    grid = frame * camera.field
    centre = rng.uniform(-0.36, 0.36, 2)
    radii = rng.uniform(0.32, 0.54) * rng.uniform(0.92, 1.08, 2)
    ratio = rng.uniform(0.40, 0.70)
    cup_centre = centre + radii * (1 - ratio) * rng.uniform(-0.35, 0.35, 2)
    disc = _blob(grid, centre, radii, rng, 0.03)
    cup = _blob(grid, cup_centre, radii * ratio, rng, 0.04)

    image = np.array([0.66, 0.30, 0.16]) * (1 + 0.07 * _texture(disc.shape, scale / 10, rng))
    image = _paint(image, special.expit((1 - disc) * 30), (0.88, 0.54, 0.30))
    image = _paint(image, special.expit((1 - cup) * 16), (0.98, 0.80, 0.56))
    image = _paint(image, 0.7 * _vessels(grid, cup_centre, rng), (0.48, 0.12, 0.08))

    image *= (1 - camera.vignette * (frame**2).sum(axis=0) / 2)[..., None]
    mean = image.mean(axis=(0, 1))
    image = (mean + (image - mean) * camera.contrast) * camera.colour
    image = (image * rng.uniform(0.88, 1.08) * rng.uniform(0.95, 1.05, 3)).clip(0) ** camera.gamma
    image = ndimage.gaussian_filter(image, (camera.blur * scale, camera.blur * scale, 0))
    classes = (disc < 1) * (1 + (cup < 1))
    return _to_bytes(image + rng.normal(0, camera.noise, image.shape)), classes.astype(np.uint8)


def ct(
    site: int, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, tuple[float, float, float]]:
    """An abdomen [Z, Y, X] in Hounsfield units, its liver as 0 and 1, and the spacing in mm."""
    scanner = _SCANNERS[site]
    grid = _grid(scanner.slices, size, size)

    def organ(centre: tuple[float, ...], radii: tuple[float, ...], shift: float) -> np.ndarray:
        moved = np.array(centre) + rng.uniform(-shift, shift, 3)
        return _blob(grid, moved, np.array(radii) * rng.uniform(0.8, 1.15, 3), rng, 0.08) < 1

    trunk = np.hypot(grid[1] / rng.uniform(0.74, 0.84), grid[2] / rng.uniform(0.88, 0.97))
    spine = np.hypot(grid[1] - 0.48, grid[2]) < 0.13
    liver = organ((0.0, -0.12, -0.32), (0.70, 0.42, 0.40), 0.16) & (trunk < 0.86) & ~spine
    image = np.where(trunk < 1, -100.0, -1000.0)
    image[trunk < 0.9] = 25
    image[organ((0.2, 0.20, 0.52), (0.5, 0.20, 0.16), 0.08) & (trunk < 0.86)] = scanner.liver
    image[organ((-0.1, -0.30, 0.35), (0.6, 0.14, 0.18), 0.08) & (trunk < 0.86)] = -600
    image[liver] = scanner.liver + rng.uniform(-10, 10)
    image[spine] = 500
    image = ndimage.gaussian_filter(image, (0, scanner.blur, scanner.blur))
    image += rng.normal(0, scanner.noise, image.shape)
    spacing = (240 / scanner.slices, 380 / size, 380 / size)
    return image.round().astype(np.int16), liver.astype(np.uint8), spacing


def histology(site: int, size: int, rng: np.random.Generator, *, epithelium: bool) -> np.ndarray:
    """An RGB tile: crowded round nuclei for epithelium, fibres and few thin nuclei for stroma."""
    # Drawn large and cut after a turn, so that fibres run in any direction.
    shape = (size * 3 // 2,) * 2
    if epithelium:
        nuclei = _texture(shape, 1.8, rng) - rng.uniform(0.3, 0.9)
        tissue = 0.7 + 0.12 * _texture(shape, 4, rng)
    else:
        nuclei = _texture(shape, (1.0, 3.0), rng) - rng.uniform(1.3, 2.0)
        tissue = 0.8 + 0.30 * _texture(shape, (0.9, 7.0), rng)
    amounts = np.concatenate([special.expit(6 * nuclei), tissue.clip(0)], axis=-1)
    amounts = ndimage.rotate(amounts, rng.uniform(0, 180), reshape=False, order=1, mode="reflect")
    start = (shape[0] - size) // 2
    amounts = amounts[start : start + size, start : start + size] * rng.uniform(0.8, 1.2, 2)

    stain = _STAINS[site]
    image = np.exp(-amounts @ np.array([stain.nuclear, stain.counter]))
    image = ndimage.gaussian_filter(image, (stain.blur, stain.blur, 0))
    return _to_bytes(image + rng.normal(0, 0.015, image.shape))


def _grid(*shape: int) -> np.ndarray:
    return np.stack(np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij"))


def _blob(
    grid: np.ndarray, centre: np.ndarray, radii: np.ndarray, rng: np.random.Generator, wobble: float
) -> np.ndarray:
    """A field that is below 1 inside an ellipse or ellipsoid with an uneven outline."""
    offsets = np.stack([(axis - c) / r for axis, c, r in zip(grid, centre, radii, strict=True)])
    angle = np.arctan2(offsets[-2], offsets[-1])
    outline = 1 + sum(wobble * rng.random() * np.cos(k * angle + rng.uniform(0, 7)) for k in (2, 3))
    return np.linalg.norm(offsets, axis=0) / outline


def _vessels(grid: np.ndarray, origin: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The opacity of winding lines that leave ``origin``."""
    down, right = grid - origin[:, None, None]
    radius, angle = np.hypot(down, right), np.arctan2(down, right)
    opacity = np.zeros_like(radius)
    for heading in rng.uniform(0, 2 * np.pi, 6):
        course = (
            heading + rng.uniform(-0.6, 0.6) * radius + 0.1 * np.sin(radius * rng.uniform(4, 9))
        )
        distance = 2 * radius * np.sin((angle - course) / 2)
        opacity = np.maximum(opacity, np.exp(-((distance / rng.uniform(0.012, 0.028)) ** 2)))
    return opacity


def _texture(
    shape: tuple[int, ...], scale: float | tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Smooth noise [H, W, 1] of unit variance."""
    noise = ndimage.gaussian_filter(rng.normal(size=shape), scale, mode="wrap")
    return ((noise - noise.mean()) / noise.std())[..., None]


def _paint(image: np.ndarray, opacity: np.ndarray, colour: tuple[float, ...]) -> np.ndarray:
    return image + opacity[..., None] * (np.array(colour) - image)


def _to_bytes(image: np.ndarray) -> np.ndarray:
    return (image.clip(0, 1) * 255).round().astype(np.uint8)
