"""The texture of the open ground: lawn, sand, snow, paving and the body of the water."""

from enum import IntEnum
from typing import NamedTuple

import cv2
import numpy as np

from deep_forest_sim.config.land import LandConfig
from deep_forest_sim.forest.land.paving import PavingMasks
from deep_forest_sim.forest.land.texels import (
    GROUND_TEXTURE_SIZE,
    TexelGrid,
    generate_fractal_noise,
    upsample_field,
)
from deep_forest_sim.forest.terrain import TEXTURE_TILE_SIZE_M, CoverRegion, TerrainSurface

_REGION_WAVELENGTH_RANGE_M = (25, 220)
_SNOW_WAVELENGTH_RANGE_M = (4, 60)


class Cover(IntEnum):
    """The topmost layer at a texel."""

    WOODLAND = 0
    LAWN = 1
    SAND = 2
    PAVING = 3
    WATER = 4


class _Material(NamedTuple):
    """A distribution over textures.

    Attributes:
        colors: Typical sRGB red, green and blue and sRGB-encoded NIR. A texture mixes two.
        max_contrast: The largest relative standard deviation of the fine pattern.
    """

    colors: tuple[tuple[int, int, int, int], ...]
    max_contrast: float


_LAWN = _Material(
    (
        (76, 108, 52, 180),
        (54, 86, 42, 180),
        (98, 120, 56, 185),
        (84, 108, 66, 175),
        (112, 116, 70, 170),
        (146, 134, 100, 165),
    ),
    0.09,
)
_SAND = _Material(((204, 184, 146, 175), (170, 146, 128, 155), (150, 142, 132, 145)), 0.08)
_SNOW = _Material(((236, 238, 244, 220), (222, 226, 236, 210)), 0.025)
_ASPHALT = _Material(((72, 72, 76, 80), (118, 116, 120, 110), (160, 154, 158, 135)), 0.05)
_FOOTPATH = _Material(((190, 186, 178, 160), (158, 134, 110, 145), (96, 94, 98, 95)), 0.06)
_MARKING = _Material(((230, 230, 226, 200), (226, 208, 130, 195), (170, 170, 168, 160)), 0.06)
_WATER = _Material(
    (
        (24, 36, 40, 20),
        (58, 78, 62, 30),
        (42, 72, 96, 20),
        (104, 94, 68, 50),
        (70, 118, 116, 25),
        (66, 92, 44, 45),
    ),
    0.004,
)
_LEAF_LITTER = _Material(((134, 94, 68, 160), (116, 98, 80, 150), (144, 118, 88, 165)), 0.14)


class _GroundPainter:
    """Composites layers into `texture`, which is (row, column, 4) uint8."""

    def __init__(self, texture: np.ndarray, rng: np.random.Generator) -> None:
        self.texture = texture
        self._rng = rng
        self._noises = [
            generate_fractal_noise(GROUND_TEXTURE_SIZE, (1.4, max_wavelength), exponent, rng)
            for max_wavelength, exponent in ((12, 0.0), (48, 0.15), (384, 0.45))
        ]

    def sample_noise(self, index: int) -> np.ndarray:
        """Return a random reflection of the fine (0), medium (1) or coarse (2) noise."""
        return cv2.flip(self._noises[index], int(self._rng.integers(-1, 2)))

    def paint_layer(
        self, material: _Material, opacity: np.ndarray, pattern: np.ndarray | float = 0.0
    ) -> None:
        """Blend a new texture of `material` in, with the relative brightness `pattern` added."""
        if not opacity.any():
            return
        rng = self._rng
        color, other_color = rng.choice(material.colors, 2) * rng.normal(1, 0.03, (2, 4))
        contrast = material.max_contrast * rng.uniform(0.15, 1) ** 2
        gain = self.sample_noise(int(rng.integers(2))) * contrast + (1 + pattern)
        coarse_noise = self.sample_noise(2)
        gain += coarse_noise * rng.uniform(0, 0.03)
        patches = (coarse_noise * rng.uniform(0.1, 0.5) - rng.uniform(-0.2, 0.5)).clip(0, 1)
        color_matrix = np.column_stack([color, (other_color - color) * rng.uniform(0.2, 1)])
        layer = cv2.transform(cv2.merge([gain, gain * patches]), color_matrix)
        opacity = opacity.astype(np.float32).clip(0, 1)
        self.texture = cv2.blendLinear(
            cv2.convertScaleAbs(layer), self.texture, opacity, 1 - opacity
        )


def paint_ground(
    land: LandConfig,
    terrain: TerrainSurface,
    grid: TexelGrid,
    woodland_tile: np.ndarray,
    paving: PavingMasks,
    rng: np.random.Generator,
    *,
    has_fallen_leaves: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Paint the layers of `land` over the woodland floor.

    Args:
        land: The fraction of each layer.
        terrain: Provides the outline of the water.
        grid: The position of each texel.
        woodland_tile: The repeating texture of the woodland floor.
        paving: The roads and car parks.
        rng: The source of the outlines and the materials.
        has_fallen_leaves: Whether fresh leaf litter lies in the woodland.

    Returns:
        The (row, column, 4) uint8 texture, and the (row, column) uint8 `Cover` of each texel.
    """
    x, y = grid.compute_centers()
    columns, rows = (
        (values.ravel() / TEXTURE_TILE_SIZE_M * len(woodland_tile)).astype(int) for values in (x, y)
    )
    painter = _GroundPainter(
        woodland_tile.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap"), rng
    )
    covers = np.full(painter.texture.shape[:2], Cover.WOODLAND, np.uint8)
    lattice = grid.compute_lattice()

    def sample_opacity(fraction: float, wavelength_range: tuple[float, float]) -> np.ndarray:
        region = CoverRegion.from_rng(fraction, wavelength_range, rng)
        edge_width = 0.2 * rng.uniform(0.2, 1) ** 2
        depth = upsample_field(region.compute_depth(*lattice) / edge_width)
        return np.asarray((depth + 0.4 * painter.sample_noise(1) + 0.5).clip(0, 1))

    if has_fallen_leaves:
        painter.paint_layer(_LEAF_LITTER, rng.uniform(0, 0.9) + 0.25 * painter.sample_noise(2))
    if land.lawn:
        opacity = sample_opacity(land.lawn, _REGION_WAVELENGTH_RANGE_M)
        painter.paint_layer(_LAWN, opacity, _sample_mowing_stripes(x, y, rng))
        covers[opacity > 0.5] = Cover.LAWN
    if land.sand:
        opacity = sample_opacity(land.sand, _REGION_WAVELENGTH_RANGE_M)
        painter.paint_layer(_SAND, opacity)
        covers[opacity > 0.5] = Cover.SAND
    if land.snow:
        painter.paint_layer(_SNOW, sample_opacity(land.snow, _SNOW_WAVELENGTH_RANGE_M))
    if land.asphalt:
        painter.paint_layer(_FOOTPATH, paving.footpath)
        is_crack = np.abs(painter.sample_noise(2)) < rng.uniform(-0.02, 0.03)
        painter.paint_layer(_ASPHALT, paving.asphalt, is_crack * np.float32(-0.2))
        painter.paint_layer(_MARKING, paving.markings * np.float32(rng.uniform(0, 2)))
        covers[paving.asphalt | paving.footpath] = Cover.PAVING
    if terrain.water:
        depth = upsample_field(terrain.water.compute_depth(*lattice))
        beach_width = rng.uniform(0.01, 0.25)
        painter.paint_layer(_SAND, 3 + depth * (3 / beach_width) + 0.4 * painter.sample_noise(1))
        # The bed is visible in the shallows.
        painter.paint_layer(_WATER, (depth > 0) * (0.6 + depth * rng.uniform(0.5, 8)))
        covers[depth > 0] = Cover.WATER
    return painter.texture, covers


def _sample_mowing_stripes(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a relative brightness pattern, which is 0 for half of all lawns."""
    heading, period_m = rng.uniform(0, np.pi), rng.uniform(1, 5)
    wave_x, wave_y = 2 * np.pi / period_m * np.array([np.cos(heading), np.sin(heading)], np.float32)
    return np.asarray(max(rng.uniform(-0.05, 0.05), 0) * np.sin(wave_x * x + wave_y * y))
