"""The mapping between the ground and one texture that covers all of it without repeating."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

GROUND_TEXTURE_SIZE = 2048
# Smooth fields are evaluated on a lattice with this many points per side, and then interpolated.
_LATTICE_SIZE = 256
# The width of a texel outside the focus, relative to one inside it.
_OUTER_TEXEL_RATIO = 3


@dataclass(frozen=True, eq=False)
class TexelGrid:
    """A piecewise linear map per axis, with the smallest texels in a rectangular focus.

    Attributes:
        world_knots: (4, 2) x and y of the ground's start, the focus's limits and the ground's end.
        uv_knots: (4, 2) texture coordinates at `world_knots`, from 0 to 1.
    """

    world_knots: np.ndarray
    uv_knots: np.ndarray

    @classmethod
    def from_rectangles(cls, ground: np.ndarray, focus: np.ndarray) -> Self:
        """Create the grid from the (2, 2) minimum and maximum corners of each, in metres."""
        # The knots lie on vertices of the ground mesh, so the map is linear in each face.
        knots = np.vstack([ground[0], focus.round().clip(ground[0] + 1, ground[1] - 1), ground[1]])
        lengths = np.diff(knots, axis=0) * np.array([[1], [_OUTER_TEXEL_RATIO], [1]])
        return cls(knots, np.vstack([(0, 0), lengths.cumsum(axis=0) / lengths.sum(axis=0)]))

    def compute_uv(self, points: np.ndarray) -> np.ndarray:
        """Return the (point, 2) texture coordinates of (point, 2 or more) world positions."""
        axes = zip(points.T, self.world_knots.T, self.uv_knots.T, strict=False)
        return np.column_stack([np.interp(*axis) for axis in axes])

    def compute_centers(self, size: int = GROUND_TEXTURE_SIZE) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 (1, size) x and (size, 1) y of the texels of a texture of `size`."""
        uv = (np.arange(size) + 0.5) / size
        x, y = map(np.interp, (uv, uv), self.uv_knots.T, self.world_knots.T)
        return x[None].astype(np.float32), y[:, None].astype(np.float32)

    def compute_lattice(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the x and y of a coarse lattice, whose values `upsample_field` interpolates."""
        return self.compute_centers(_LATTICE_SIZE)

    def sample_texture(self, texture: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the texel of the square `texture` at each of the (point, 2) world positions."""
        indices = (self.compute_uv(points) * len(texture)).astype(int).clip(0, len(texture) - 1)
        return np.asarray(texture[indices[:, 1], indices[:, 0]])


def upsample_field(values: np.ndarray, size: int = GROUND_TEXTURE_SIZE) -> np.ndarray:
    """Interpolate (row, column) `values` to a float32 square of `size`."""
    return cv2.resize(values.astype(np.float32), (size, size), interpolation=cv2.INTER_LINEAR)


def generate_fractal_noise(
    size: int, wavelength_range: tuple[float, float], exponent: float, rng: np.random.Generator
) -> np.ndarray:
    """Return (size, size) float32 noise with unit variance.

    Args:
        size: The side, in texels.
        wavelength_range: The smallest and the largest octave, in texels.
        exponent: The amplitude of an octave is its wavelength to this power.
        rng: The source of the noise.
    """
    min_wavelength, wavelength = wavelength_range
    noise = np.zeros((2, 2), np.float32)
    while wavelength >= min_wavelength:
        side = int(size / wavelength) + 2
        noise = cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)
        noise += rng.standard_normal((side, side), np.float32) * np.float32(wavelength**exponent)
        wavelength /= 2
    noise = (noise - noise.mean()) / noise.std()
    return cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC)
