"""The peer's last stage: fuses matched points into an occupancy volume."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from deep_forest_core.volume.dense import Volume

_NORMALIZATION_SIGMA_VOXELS = 8


class FusionOptions(NamedTuple):
    """The rules that convert point counts to occupancy and canopy height.

    Attributes:
        sigma_voxels: The Gaussian that smooths the counts.
        min_density: A surface voxel has this fraction of the points of a typical nearby column.
        fill_depth_m: Voxels down to this distance below a surface voxel are occupied too.
        fill_base_m: The height above the ground at which that fill ends.
        min_height_m: Lower points belong to the ground.
        top_sigma_voxels: `sigma_voxels` for the canopy height.
        top_density: `min_density` for the canopy height.
    """

    sigma_voxels: float = 1
    min_density: float = 0.0105
    fill_depth_m: float = 4
    fill_base_m: float = 3
    min_height_m: float = 1
    top_sigma_voxels: float = 0
    top_density: float = 0.05


def count_points(points, grid):
    """Return the (z, y, x) float32 number of the (point, 3) world coordinates in each voxel."""
    flat_indices = np.zeros(len(points), np.int32)
    is_inside = np.ones(len(points), bool)
    for coordinates, origin, size in zip(
        points.T[::-1], grid.origin[::-1], grid.shape, strict=True
    ):
        indices = np.floor((coordinates - float(origin)) / grid.voxel).astype(np.int32)
        is_inside &= (indices >= 0) & (indices < size)
        flat_indices = flat_indices * size + indices
    counts = np.bincount(flat_indices[is_inside], minlength=math.prod(grid.shape))
    return counts.reshape(grid.shape).astype(np.float32)


def sample_ground(truth, grid):
    """Return the (y, x) z of the true ground under `grid`. The peer has no terrain estimator."""
    return truth.get_ground_heights(np.dstack(np.meshgrid(grid.x, grid.y)))


def fuse_counts(counts, grid, ground, options):
    """Return the `Volume` of the (z, y, x) point `counts`, over the (y, x) z of the `ground`."""
    heights_m = grid.heights[:, None, None] - ground
    column_counts = ndimage.gaussian_filter(counts.sum(axis=0), _NORMALIZATION_SIGMA_VOXELS)
    density = counts / np.maximum(column_counts, 1)

    is_surface = ndimage.gaussian_filter(density, options.sigma_voxels) > options.min_density
    is_surface &= heights_m > options.min_height_m
    surface_heights_m = np.where(is_surface, heights_m, np.inf)
    next_surface_m = np.minimum.accumulate(surface_heights_m[::-1])[::-1]
    is_filled = next_surface_m - heights_m <= options.fill_depth_m
    is_occupied = is_surface | (is_filled & (heights_m > options.fill_base_m))

    return Volume(
        grid,
        is_occupied.astype(np.float32),
        np.ones(grid.shape, np.uint16),
        ground=ground,
        canopy_height=_estimate_canopy_height(density, grid, ground, options),
    )


def _estimate_canopy_height(density, grid, ground, options):
    """Return the (y, x) height at which the density last falls below `options.top_density`."""
    excess = ndimage.gaussian_filter(density, options.top_sigma_voxels) - options.top_density
    excess[-1] = -options.top_density
    is_dense = excess > 0
    top_layers = np.where(is_dense, np.arange(len(excess))[:, None, None], 0).max(axis=0)
    below, above = np.take_along_axis(excess, np.stack([top_layers, top_layers + 1]), axis=0)
    fractions = below.clip(0) / np.maximum(below - above, np.finfo(np.float32).eps)
    heights_m = grid.heights[top_layers] + (fractions - 0.5) * grid.voxel - ground
    nearest_matched_columns = ndimage.distance_transform_edt(
        ~is_dense.any(axis=0), return_distances=False, return_indices=True
    )
    return np.where(heights_m > options.min_height_m, heights_m, 0)[tuple(nearest_matched_columns)]
