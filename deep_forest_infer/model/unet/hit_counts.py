"""Counts the rays that end in each voxel."""

from collections.abc import Sequence

import numpy as np

from deep_forest_core.compute.jit import jit_kernel
from deep_forest_core.compute.simd_f32 import LANE_COUNT, lane_indices, load, splat, store, where
from deep_forest_core.compute.spill_store import iterate_releasing_pages
from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.unet.ray_counts import (
    F32,
    HIT_CHANNEL_COUNT,
    create_confidence_ramp,
    find_pixel_window,
)
from deep_forest_infer.nn.arrays import Array, allocate_zeros
from deep_forest_infer.reconstruction.base import ViewDepth


def _create_hit_weights(first_channel: int, *ramps: tuple[float, float]) -> np.ndarray:
    """Return the (confidence, 2, channel) weights of a hit, for a voxel and the one above it."""
    weights = np.zeros((256, 2, HIT_CHANNEL_COUNT), F32)
    for channel, (low, high) in enumerate(ramps, first_channel):
        weights[1:, :, channel] = create_confidence_ramp(low, high)[1:, None]
    return weights


# One entry for each depth map of a view, finest first.
HIT_WEIGHTS = (
    _create_hit_weights(0, (-1, 0), (0.04, 0.14), (0.15, 0.5)),
    _create_hit_weights(3, (0, 0.15), (0.15, 0.6)),
    _create_hit_weights(5, (0, 0.2), (0.2, 0.7)),
    _create_hit_weights(7, (0, 0.6)),
)


def allocate_hits(grid: MetricGrid, device: str | None) -> Array:
    """Return (y, x, z, HIT_CHANNEL_COUNT) zeros: float32 on the host, and int32 on a device."""
    layer_count, row_count, column_count = grid.shape
    shape = row_count, column_count, layer_count, HIT_CHANNEL_COUNT
    return allocate_zeros(shape, "int32" if device else "float32", device)


def compute_ray_steps(
    view_depth: ViewDepth, level: int, grid: MetricGrid
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `pixel_to_step` and the `ray_origin` of `_scatter_hits` for one depth map."""
    pixel_to_step = view_depth.depth_maps[level].pixel_to_ray * view_depth.depth_unit / grid.voxel
    ray_origin = (view_depth.pose[:3, 3] - grid.origin) / grid.voxel
    return pixel_to_step.astype(F32), ray_origin.astype(F32)


def accumulate_hits(
    view_depths: Sequence[ViewDepth], grid: MetricGrid, rows: range, hits: np.ndarray
) -> None:
    """Add the rays that end in `rows` in place to `hits`, which `allocate_hits` returned."""
    band = grid.bounds.to_array()
    band[:, 1] = grid.origin[1] + grid.voxel * np.array([rows.start, rows.stop])
    for view_depth in iterate_releasing_pages(view_depths):
        for level, (pixel_to_ray, depth, confidence) in enumerate(view_depth.depth_maps):
            _scatter_hits(
                depth,
                confidence,
                find_pixel_window(pixel_to_ray, depth.shape, view_depth.pose, band),
                *compute_ray_steps(view_depth, level, grid),
                HIT_WEIGHTS[level],
                (rows.start, rows.stop),
                hits,
            )


@jit_kernel
def _scatter_hits(
    depth: np.ndarray,
    confidence: np.ndarray,
    window: np.ndarray,
    pixel_to_step: np.ndarray,
    ray_origin: np.ndarray,
    weights: np.ndarray,
    rows: tuple[int, int],
    hits: np.ndarray,
) -> None:
    """Split each hit linearly between the two nearest layers, which preserves its exact height.

    `pixel_to_step` maps a pixel to its ray's step for one depth unit, and `ray_origin` is the
    camera's position. Both are in voxels. Only the pixels in `window` are read, and only
    the range of `rows` is written.
    """
    _, column_count, layer_count, _ = hits.shape
    pixel_area = abs(
        pixel_to_step[0, 0] * pixel_to_step[1, 1] - pixel_to_step[0, 1] * pixel_to_step[1, 0]
    )
    first_column, width = window[0, 1], window[1, 1] - window[0, 1]
    voxel_indices = np.empty(width, np.int32)
    ray_areas, upper_fractions = np.empty((2, width), F32)
    x0, y0, z0 = ray_origin[0], ray_origin[1], ray_origin[2] - F32(0.5)
    for row in range(window[0, 0], window[1, 0]):
        row_depth, row_confidence = depth[row, first_column:], confidence[row, first_column:]
        x_step = pixel_to_step[0, 1] * F32(row) + pixel_to_step[0, 2]
        y_step = pixel_to_step[1, 1] * F32(row) + pixel_to_step[1, 2]
        z_step = pixel_to_step[2, 2]
        x_step_per_column = pixel_to_step[0, 0]
        y_step_per_column = pixel_to_step[1, 0]
        # The geometry has a loop of its own, without scattered stores, so that it vectorizes.
        for column in range(width):
            distance = F32(row_depth[column])
            pixel_x = F32(np.int32(first_column + column))
            x = x0 + distance * (x_step + x_step_per_column * pixel_x)
            y = y0 + distance * (y_step + y_step_per_column * pixel_x)
            z = z0 + distance * z_step
            is_inside = (
                (x >= 0) & (x < F32(column_count)) & (y >= F32(rows[0])) & (y < F32(rows[1]))
            )
            is_inside &= (z >= 0) & (z < F32(layer_count - 1))
            voxel_index = (np.int32(y) * column_count + np.int32(x)) * layer_count + np.int32(z)
            voxel_indices[column] = voxel_index if is_inside else -1
            ray_areas[column] = pixel_area * distance * distance
            upper_fractions[column] = z - np.floor(z)
        for column in range(width):
            if voxel_indices[column] >= 0:
                offset = voxel_indices[column] * HIT_CHANNEL_COUNT
                upper_fraction = splat(upper_fractions[column])
                is_upper_voxel = lane_indices() >= F32(HIT_CHANNEL_COUNT)
                fractions = where(is_upper_voxel, upper_fraction, F32(1) - upper_fraction)
                areas = fractions * ray_areas[column]
                channel_weights = load(weights, row_confidence[column] * LANE_COUNT)
                store(hits, offset, load(hits, offset) + areas * channel_weights)
