"""The terrain surface, and the smooth noise from which it and the woodland patterns are built."""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import Self

import numpy as np

from deep_forest_sim.forest.mesh import Surface, triangulate_grids

# The period of the ground texture.
TEXTURE_TILE_SIZE_M = 64
_WAVE_COUNT = 24
_RELIEF_WAVELENGTH_RANGE_M = (5, 60)
_GRADIENT_PER_ROUGHNESS = 0.4
# The fraction of a `CoverRegion` is exact within this distance of the origin along x and y.
_COVER_HALF_SIZE_M = 40
_FULL_COVER_THRESHOLD = 100.0
# The bank reaches its full height at a `CoverRegion` depth of minus this value.
_BANK_WIDTH = 0.3


@dataclass(frozen=True, eq=False)
class NoiseField:
    """A sum of plane waves with unit variance.

    It is defined on the whole plane, so a stand does not depend on its extent.

    Attributes:
        wave_vectors: (wave, 2) spatial frequencies, in radians per metre.
        phases: (wave,) phases, in radians.
        amplitudes: (wave,) amplitudes.
    """

    wave_vectors: np.ndarray
    phases: np.ndarray
    amplitudes: np.ndarray

    @classmethod
    def from_rng(
        cls, min_wavelength: float, max_wavelength: float, rng: np.random.Generator
    ) -> Self:
        """Sample a field with wavelengths between these limits, in metres.

        Each amplitude is proportional to its wavelength, as in natural terrain.
        """
        wavelengths = np.geomspace(min_wavelength, max_wavelength, _WAVE_COUNT)
        headings, phases = rng.uniform(0, 2 * np.pi, (2, _WAVE_COUNT))
        directions = np.stack([np.cos(headings), np.sin(headings)], 1)
        wave_vectors = directions * 2 * np.pi / wavelengths[:, None]
        return cls(wave_vectors, phases, wavelengths * np.sqrt(2 / np.sum(wavelengths**2)))

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Evaluate the field at the broadcast coordinates `x` and `y`, in metres."""
        waves = zip(self.wave_vectors, self.phases, self.amplitudes, strict=True)
        return np.asarray(
            sum(amplitude * np.sin(kx * x + ky * y + phase) for (kx, ky), phase, amplitude in waves)
        )


@dataclass(frozen=True, eq=False)
class CoverRegion:
    """The part of the plane where a noise field is below a threshold."""

    field: NoiseField
    threshold: float

    @classmethod
    def from_rng(
        cls, fraction: float, wavelength_range: tuple[float, float], rng: np.random.Generator
    ) -> Self:
        """Sample a region that covers `fraction` of the ground near the origin; 1 covers all."""
        field = NoiseField.from_rng(*wavelength_range, rng)
        if fraction == 1:
            return cls(field, _FULL_COVER_THRESHOLD)
        offsets = np.linspace(-_COVER_HALF_SIZE_M, _COVER_HALF_SIZE_M, 64)
        return cls(field, float(np.quantile(field(offsets, offsets[:, None]), fraction)))

    def compute_depth(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return `threshold` minus the field, which is positive inside the region."""
        return self.threshold - self.field(x, y)


@dataclass(frozen=True, eq=False)
class TerrainSurface:
    """A rough slope through the origin, with two planar triangles per square metre.

    Attributes:
        gradient: (2,) rise of the slope per metre along x and y.
        roughness: The standard deviation of the height around the slope, in metres.
        relief: The noise that `roughness` scales.
        water: The region that is level at z = 0, or None. The land is above it, without a slope.
    """

    gradient: np.ndarray
    roughness: float
    relief: NoiseField
    water: CoverRegion | None = None

    @classmethod
    def from_rng(cls, slope_deg: float, roughness: float, rng: np.random.Generator) -> Self:
        """Sample the uphill direction and the relief. `roughness` is in metres."""
        azimuth = rng.uniform(0, 2 * np.pi)
        gradient = np.tan(np.radians(slope_deg)) * np.array([np.cos(azimuth), np.sin(azimuth)])
        return cls(gradient, roughness, NoiseField.from_rng(*_RELIEF_WAVELENGTH_RANGE_M, rng))

    @property
    def steepness(self) -> float:
        """A rise per metre that the surface rarely exceeds."""
        return float(np.hypot(*self.gradient) + _GRADIENT_PER_ROUGHNESS * self.roughness)

    def compute_height(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Interpolate the height of the triangle mesh at the broadcast `x` and `y`, in metres."""
        cell_x, u = np.divmod(x, 1)
        cell_y, v = np.divmod(y, 1)
        min_x, max_x = int(np.min(cell_x)), int(np.max(cell_x))
        min_y, max_y = int(np.min(cell_y)), int(np.max(cell_y))
        vertex_y, vertex_x = np.ogrid[min_y : max_y + 2, min_x : max_x + 2]
        vertex_z = self._compute_vertex_heights(vertex_x, vertex_y)
        column, row = (cell_x - min_x).astype(int), (cell_y - min_y).astype(int)
        off_diagonal_z = np.where(u > v, vertex_z[row, column + 1], vertex_z[row + 1, column])
        larger, smaller = np.maximum(u, v), np.minimum(u, v)
        return np.asarray(
            (1 - larger) * vertex_z[row, column]
            + (larger - smaller) * off_diagonal_z
            + smaller * vertex_z[row + 1, column + 1]
        )

    def build_surfaces(self, min_xy: np.ndarray, max_xy: np.ndarray) -> list[Surface]:
        """Triangulate the rectangle between two (2,) corners, with one surface per texture tile."""
        x_tiles, y_tiles = map(_split_at_tile_edges, np.floor(min_xy), np.ceil(max_xy))
        surfaces = []
        for tile_x, tile_y in product(x_tiles, y_tiles):
            x, y = np.meshgrid(tile_x, tile_y)
            uv = np.dstack([x, y]) / TEXTURE_TILE_SIZE_M
            points = np.dstack([x, y, self._compute_vertex_heights(x, y)])
            surfaces.append(triangulate_grids(points[None], uv - np.floor(uv[0, 0])))
        return surfaces

    def _compute_vertex_heights(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        relief = self.relief(x, y) - self.relief(np.zeros(()), np.zeros(()))
        if self.water:
            bank_fraction = np.clip(-self.water.compute_depth(x, y) / _BANK_WIDTH, 0, 1)
            relief = bank_fraction * (1 + np.abs(relief)) / 2
        return np.asarray(self.gradient[0] * x + self.gradient[1] * y + self.roughness * relief)


def _split_at_tile_edges(start: float, end: float) -> list[np.ndarray]:
    """Return the vertex coordinates of each texture tile from `start` to `end`, inclusive."""
    first_edge = np.ceil(start / TEXTURE_TILE_SIZE_M) * TEXTURE_TILE_SIZE_M
    edges = np.unique([start, *np.arange(first_edge, end, TEXTURE_TILE_SIZE_M), end])
    return [np.arange(tile_start, tile_end + 1) for tile_start, tile_end in pairwise(edges)]
