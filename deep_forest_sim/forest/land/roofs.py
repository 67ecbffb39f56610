"""The textures of buildings. The last rows of each hold the colour of the walls."""

import colorsys
from collections.abc import Callable

import cv2
import numpy as np

from deep_forest_sim.forest.land.texels import generate_fractal_noise

# The roof occupies the texture rows up to this fraction.
ROOF_V_LIMIT = 0.85
_TYPICAL_COLORS = (
    (150, 80, 60),
    (186, 112, 78),
    (70, 70, 76),
    (120, 120, 124),
    (170, 168, 162),
    (222, 222, 220),
    (112, 92, 76),
    (70, 110, 72),
    (100, 124, 66),
)
_RANDOM_COLOR_PROBABILITY = 0.3
_NIR_RANGE = (70, 190)

type _Pattern = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]


def sample_paint_color(rng: np.random.Generator) -> np.ndarray:
    """Return the sRGB red, green, blue and NIR of a building material or of any paint."""
    color = rng.choice(_TYPICAL_COLORS) * rng.normal(1, 0.05, 3)
    if rng.random() < _RANDOM_COLOR_PROBABILITY:
        color = 255 * np.array(colorsys.hsv_to_rgb(*rng.uniform((0, 0, 0.2), (1, 0.8, 0.9))))
    return np.append(color, rng.uniform(*_NIR_RANGE)).clip(0, 255)


def generate_building_texture(
    roof_size: np.ndarray, texture_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a (texture_size, texture_size, 4) uint8 texture for a (2,) `roof_size` in metres."""
    fractions = (np.arange(texture_size) + 0.5) / texture_size
    x, y = np.meshgrid(fractions * roof_size[0], fractions * roof_size[1] / ROOF_V_LIMIT)
    pattern = _PATTERNS[rng.integers(len(_PATTERNS))](x, y, rng)
    stains = generate_fractal_noise(texture_size, (2, texture_size / 2), 0.6, rng)
    gain = 1 + rng.uniform(0.2, 1) * pattern + 0.08 * rng.random() ** 2 * stains
    color = sample_paint_color(rng)
    texture = gain[..., None] * color
    if rng.random() < 0.25:  # Moss, rust or repairs.
        texture += (stains - rng.uniform(0, 1)).clip(0, 0.8)[..., None] * (
            sample_paint_color(rng) - color
        )
    for _ in range(rng.integers(-3, 6)):  # Skylights and solar panels.
        offsets = np.abs(np.dstack([x, y]) - rng.uniform(0, roof_size))
        texture[(offsets < rng.uniform(0.3, 2, 2)).all(axis=2)] = sample_paint_color(rng)

    wall = texture[int(ROOF_V_LIMIT * texture_size) + 1 :]
    wall[:] = sample_paint_color(rng)
    is_window_column = x[0] % rng.uniform(2, 4) < rng.uniform(-0.5, 1.5)
    wall[np.ix_(np.arange(len(wall)) % 6 > 3, is_window_column)] *= 0.35
    return cv2.convertScaleAbs(texture.clip(0, None))


def _generate_plain(x: np.ndarray, _: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(0, 0.01, x.shape)


def _generate_gravel(x: np.ndarray, _: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 0.16 * generate_fractal_noise(len(x), (1, 4), 0, rng)


def _generate_blotches(x: np.ndarray, _: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 0.22 * generate_fractal_noise(len(x), (2, 24), 0.3, rng)


def _generate_stripes(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    phases = (x if rng.random() < 0.7 else y) * 2 * np.pi / rng.uniform(0.3, 1.5)
    return np.asarray(0.3 * (0.5 + 0.5 * np.sin(phases)) ** rng.uniform(1, 4) - 0.1)


def _generate_tiles(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tile_width, tile_length = rng.uniform(0.3, 1.2, 2)
    rows, row_fractions = np.divmod(y / tile_length, 1)
    columns, column_fractions = np.divmod(x / tile_width + rows % 2 / 2, 1)
    gains = rng.normal(0, rng.uniform(0, 0.12), (int(rows.max()) + 1, int(columns.max()) + 1))
    is_joint = np.minimum(row_fractions, column_fractions) < 0.2
    return np.asarray(gains[rows.astype(int), columns.astype(int)] - 0.22 * is_joint)


_PATTERNS: tuple[_Pattern, ...] = (
    _generate_plain,
    _generate_gravel,
    _generate_blotches,
    _generate_stripes,
    _generate_tiles,
)
