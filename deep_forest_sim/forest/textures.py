"""Procedural textures: one atlas for each tree mesh, and the ground.

Every texture is (row, column, 4) uint8, as in `Mesh.texture`. From left to right, an atlas holds
stem bark (one half), twig bark, and a grid of leaves with different tints.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft, ndimage

from deep_forest_sim.config.enums import GroundCover, Season
from deep_forest_sim.config.species import BarkConfig, LeafConfig, SpeciesConfig
from deep_forest_sim.forest.srgb import encode_srgb

BARK_U_RANGE = (0.02, 0.48)
TWIG_U_RANGE = (0.53, 0.60)
_ATLAS_SIZE = 256
_LEAF_CELL_SIZE = 32
_LEAF_GRID_SHAPE = (8, 3)
_FIRST_LEAF_COLUMN = _ATLAS_SIZE - _LEAF_GRID_SHAPE[1] * _LEAF_CELL_SIZE
_TWIG_NIR_REFLECTANCE = 0.35
_AUTUMN_NIR_FACTOR = 0.93
_GROUND_TEXTURE_SIZE = 1024
_GROUND_TEXTURE_SHAPE = (_GROUND_TEXTURE_SIZE, _GROUND_TEXTURE_SIZE)


class _GroundColors(NamedTuple):
    """The sRGB red, green and blue and the NIR reflectance of bare and of vegetated ground."""

    bare: tuple[int, int, int, float]
    vegetated: tuple[int, int, int, float]


_GROUND_COLORS = {
    GroundCover.LITTER: _GroundColors((122, 98, 66, 0.28), (84, 100, 54, 0.38)),
    GroundCover.GRASS: _GroundColors((128, 124, 80, 0.38), (92, 120, 58, 0.48)),
    GroundCover.SOIL: _GroundColors((128, 106, 86, 0.22), (104, 104, 70, 0.30)),
    GroundCover.GRAVEL: _GroundColors((150, 145, 146, 0.28), (124, 126, 104, 0.32)),
    GroundCover.PARK: _GroundColors((140, 138, 140, 0.2), (104, 132, 62, 0.45)),  # Pavement, lawn.
}


def generate_tree_atlas(species: SpeciesConfig, rng: np.random.Generator) -> np.ndarray:
    """Generate the summer texture atlas of one tree mesh."""
    twig_width = _FIRST_LEAF_COLUMN - _ATLAS_SIZE // 2
    twig_colors = np.multiply(species.bark.twig, np.ones((_ATLAS_SIZE, twig_width, 1)))
    regions = [
        _append_nir_band(_generate_bark_colors(species.bark, rng), species.bark.nir),
        _append_nir_band(twig_colors, _TWIG_NIR_REFLECTANCE),
        _append_nir_band(_generate_leaf_colors(species.leaves, rng), species.leaves.nir),
    ]
    return np.hstack(regions)


def apply_autumn_colors(
    atlas: np.ndarray, leaves: LeafConfig, progress: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a copy of `atlas` with each leaf tint blended towards the autumn colour.

    Args:
        atlas: The result of `generate_tree_atlas`.
        leaves: Provides the summer and autumn colours.
        progress: The mean blend factor, from 0 (summer) to 1 (autumn).
        rng: The source of each tint's own blend factor.
    """
    cell_blend = rng.normal(progress, 0.25, _LEAF_GRID_SHAPE).clip(0, 1)
    blend = np.kron(cell_blend, np.ones((_LEAF_CELL_SIZE, _LEAF_CELL_SIZE)))
    color_gains = np.divide(leaves.autumn or leaves.colour, np.maximum(leaves.colour, 1))
    band_gains = np.append(color_gains, _AUTUMN_NIR_FACTOR)
    autumn_atlas = atlas.astype(float)
    autumn_atlas[:, _FIRST_LEAF_COLUMN:] *= 1 + blend[..., None] * (band_gains - 1)
    return _convert_to_uint8(autumn_atlas)


def sample_leaf_uv(leaf_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (leaf, 2, 2, 2) atlas coordinates of the corners of a random tint for each leaf."""
    cells = rng.integers(0, _LEAF_GRID_SHAPE[::-1], (leaf_count, 1, 1, 2))
    corners = np.stack(np.meshgrid([0.15, 0.85], [0.15, 0.85]), axis=-1)
    return ((cells + corners) * _LEAF_CELL_SIZE + (_FIRST_LEAF_COLUMN, 0)) / _ATLAS_SIZE


def generate_plantation_ground_texture(rng: np.random.Generator) -> np.ndarray:
    """Generate leaf litter and soil with patches of moss."""
    large_patches, small_patches, fine_detail, coarse_detail = (
        _generate_smooth_noise(_GROUND_TEXTURE_SHAPE, (sigma, sigma), rng)
        for sigma in (28, 4, 0.7, 3)
    )
    moss_fraction = np.clip(large_patches + 0.6 * small_patches, -1, 1) / 2 + 0.5
    gain = 1 + 0.13 * fine_detail + 0.09 * coarse_detail
    return _blend_ground_colors(GroundCover.LITTER, moss_fraction, gain[..., None])


def generate_woodland_ground_texture(
    cover: GroundCover, season: Season, rng: np.random.Generator
) -> np.ndarray:
    """Generate a seamlessly tiling ground texture with a random tint, contrast and patches."""
    coarse, medium, fine = (
        _generate_periodic_noise(sigma, rng) for sigma in (rng.uniform(15, 50), 4, 0.8)
    )
    vegetation_bias = rng.normal(0, 0.5) - (0 if season is Season.LEAF_ON else 0.7)
    patch_noise = coarse + 0.7 * medium + 0.5 * fine.T
    vegetated_fraction = np.tanh(0.5 * patch_noise + vegetation_bias) / 2 + 0.5
    contrast = rng.uniform(0.4, 1.2) * (0.5 if cover is GroundCover.GRASS else 1)
    if cover is GroundCover.PARK:  # Pavement and lawn have sharp edges and little texture.
        vegetated_fraction = np.tanh(20 * (coarse + vegetation_bias + 0.5)) / 2 + 0.5
        contrast = 0.25 * rng.random() ** 2
    detail = 0.13 * fine + 0.07 * medium.T + 0.02 * rng.standard_normal(_GROUND_TEXTURE_SHAPE)
    gain = 1 + contrast * detail
    tint = rng.normal(rng.uniform(0.75, 1.05), 0.025, 3)
    return _blend_ground_colors(cover, vegetated_fraction, gain[..., None] * tint)


def _blend_ground_colors(
    cover: GroundCover, vegetated_fraction: np.ndarray, gain: np.ndarray
) -> np.ndarray:
    bare, vegetated = np.array(_GROUND_COLORS[cover])
    blended = bare + vegetated_fraction[..., None] * (vegetated - bare)
    return _append_nir_band(blended[..., :3] * gain, blended[..., 3])


def _append_nir_band(colors: np.ndarray, mean_reflectance: float | np.ndarray) -> np.ndarray:
    """Add a NIR band that follows the brightness pattern of `colors` with lower contrast."""
    brightness = np.maximum(colors.sum(axis=2), 1)
    nir = mean_reflectance * np.sqrt(brightness / brightness.mean())
    return np.dstack([_convert_to_uint8(colors), encode_srgb(nir)])


def _generate_bark_colors(bark: BarkConfig, rng: np.random.Generator) -> np.ndarray:
    shape = (_ATLAS_SIZE, _ATLAS_SIZE // 2)
    mark_width, mark_length = bark.mark_size
    pattern = _generate_smooth_noise(shape, (mark_width, mark_length / 2), rng)
    mark_mask = pattern < np.quantile(pattern, bark.mark_cover)
    gain = 1 + 0.05 * _generate_smooth_noise(shape, (1, 1), rng)
    return np.where(mark_mask[..., None], bark.marks, bark.colour) * gain[..., None]


def _generate_leaf_colors(leaves: LeafConfig, rng: np.random.Generator) -> np.ndarray:
    row, column = np.mgrid[:_LEAF_CELL_SIZE, :_LEAF_CELL_SIZE]
    midrib_gain = 1 + 0.15 * (np.abs(row - column) < 2)
    vein_gain = 1 - 0.08 * ((np.minimum(row, column) % 6) == 0)
    tree_tint = rng.normal(1, (0.04, 0.02, 0.04)) * rng.normal(1, 0.06)
    cell_brightness = rng.normal(1, 0.12, (*_LEAF_GRID_SHAPE, 1))
    cell_tints = cell_brightness * rng.normal(1, (0.06, 0.02, 0.06), (*_LEAF_GRID_SHAPE, 3))
    return np.kron(cell_tints * tree_tint * leaves.colour, (midrib_gain * vein_gain)[..., None])


def _generate_smooth_noise(
    shape: tuple[int, int], sigma: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Return blurred white noise with unit variance; `sigma` is in columns and rows."""
    white_noise = rng.standard_normal(shape, np.float32)
    blurred = cv2.GaussianBlur(white_noise, (0, 0), sigmaX=sigma[0], sigmaY=sigma[1])
    return np.asarray(blurred / blurred.std())


def _generate_periodic_noise(sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Return blurred white noise with unit variance that tiles; `sigma` is in texels."""
    spectrum = fft.rfft2(rng.standard_normal(_GROUND_TEXTURE_SHAPE, np.float32))
    blurred = fft.irfft2(ndimage.fourier_gaussian(spectrum, sigma, _GROUND_TEXTURE_SIZE))
    return np.asarray(blurred / blurred.std())


def _convert_to_uint8(colors: np.ndarray) -> np.ndarray:
    return colors.clip(0, 255).astype(np.uint8)
