"""Counts the rays that cross each voxel, and sums the colours of all that point at it."""

from typing import NamedTuple

import cv2
import numpy as np

from deep_forest_core.compute.jit import jit_kernel
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.visibility import compute_visible_span
from deep_forest_infer.model.unet.ray_counts import (
    F32,
    PASS_CHANNEL_COUNT,
    PASS_UNITS_PER_VIEW,
    LayerLocks,
    create_confidence_ramp,
    pack_colors,
)
from deep_forest_infer.reconstruction.base import ViewDepth

PASS_FRACTION_BITS = 9  # The extra precision of a block's count until it is complete.
_PASS_INTEGER_MASK = 0x007F_007F_007F_007F  # The bits of four counts that remain after that shift.
_PASS_CLEARANCE_VOXELS = 0.7  # How far beyond a voxel's centre a ray must end to pass it.
_MIN_BLOCK_LEVEL = 1  # A block has 2**level pixels on each side.
_MAX_BLOCK_LEVEL = 5
_BLOCK_LEVEL_BIAS = 0.3  # Keeps a block slightly smaller than a voxel.
_WINDOW_ALIGNMENT = 4  # Blocks that span a whole pixel of the coarsest depth map.
# One entry for each depth map of a view, finest first.
_PASS_WEIGHTS = (
    create_confidence_ramp(0.05, 0.25),
    create_confidence_ramp(0.05, 0.3),
    create_confidence_ramp(0.05, 0.3),
    create_confidence_ramp(0, 0.3),
)
RAY_WEIGHTS = np.array(
    [
        [
            ramp * ((PASS_UNITS_PER_VIEW << PASS_FRACTION_BITS) / 4 ** max(level - map_level, 0))
            + 0.5
            for map_level, ramp in enumerate(_PASS_WEIGHTS)
        ]
        for level in range(_MAX_BLOCK_LEVEL + 1)
    ],
    np.uint16,
)
"""A ray's weight by the block level, the level of its depth map and its confidence."""


class BlockLayout(NamedTuple):
    """How a view's rays are pooled in pixel blocks of about one voxel.

    Attributes:
        level: A block has 2**level pixels of the finest depth map on each side.
        shape: The numbers of block rows and columns.
        color_size: The numbers of block columns and rows that have a colour.
        homographies: (layer, 3, 3), from the voxels of the layers below the camera to blocks.
        top_layer: A ray passes the layers from the floor of this, less its depth in layers. Layers
            are numbered from the world's z = 0, so that a count does not depend on the grid.
        layers_per_depth_unit: The scale of `DepthMap.depth`.
    """

    level: int
    shape: list[int]
    color_size: tuple[int, int]
    homographies: np.ndarray
    top_layer: float
    layers_per_depth_unit: float


def locate_blocks(view_depth: ViewDepth, grid: MetricGrid) -> BlockLayout:
    """Return the blocks of a view for the voxels of `grid`."""
    pixel_to_ray, depth, _ = view_depth.depth_maps[0]
    camera_position = view_depth.pose[:3, 3]
    pixel_size_m = view_depth.near_depth * np.linalg.norm(pixel_to_ray[:, 0])
    voxel_level = np.log2(grid.voxel / pixel_size_m) - _BLOCK_LEVEL_BIAS
    level = int(np.clip(voxel_level, _MIN_BLOCK_LEVEL, _MAX_BLOCK_LEVEL))
    block_size = 2**level
    color_height, color_width = (max(round(size / block_size), 1) for size in depth.shape)
    camera_layer = camera_position[2] / grid.voxel
    first_layer = round(grid.origin[2] / grid.voxel)
    layer_count = int(np.clip(camera_layer - 0.5 - first_layer, 0, grid.shape[0]))
    voxel_to_world = grid.compute_plane_transforms()[:layer_count, :3]
    voxel_to_ray = voxel_to_world - np.outer(camera_position, (0, 0, 1))
    block_offset = (1 - block_size) / 2
    pixel_to_block = np.array([[1, 0, block_offset], [0, 1, block_offset], [0, 0, block_size]])
    return BlockLayout(
        level,
        [(size >> level) + 1 for size in depth.shape],
        (color_width, color_height),
        pixel_to_block @ np.linalg.inv(pixel_to_ray) @ voxel_to_ray,
        camera_layer + _PASS_CLEARANCE_VOXELS + 0.5,
        view_depth.depth_unit / grid.voxel,
    )


def accumulate_passes(
    view_depth: ViewDepth, grid: MetricGrid, passes: np.ndarray, locks: LayerLocks
) -> None:
    """Add a view's passes and colours in place to the array from `allocate_packed_counts`."""
    layout = locate_blocks(view_depth, grid)
    block_level, block_shape, _, homographies, *depth_scale = layout
    window = _find_block_window(homographies, grid, block_shape)
    if window is None:
        return
    homographies[:, :2] -= window[0, ::-1, None] * homographies[:, 2:]

    # For each block: the passes so far, and its colour.
    blocks = np.zeros((*(window[1] - window[0]), 2), np.uint64)
    blocks[..., 1] = _pool_block_colors(view_depth, layout)[*map(slice, *window)]
    pixel_windows = [
        tuple(map(slice, start.astype(int), np.ceil(stop).astype(int)))
        for start, stop in (
            window * 2**block_level / 2**level for level in range(PASS_CHANNEL_COUNT)
        )
    ]
    max_ray_count = sum(
        blocks[..., 0].size * 4 ** max(block_level - level, 0)
        for level in range(PASS_CHANNEL_COUNT)
    )
    rays = np.empty((max_ray_count, 3), np.int32)
    last_rays = np.full(len(homographies) + 1, -1, np.int32)
    ray_count = 0
    for map_level, depth_map in enumerate(view_depth.depth_maps):
        ray_count = _list_ray_ends(
            np.array(depth_map.depth[pixel_windows[map_level]]),
            np.array(depth_map.confidence[pixel_windows[map_level]]),
            RAY_WEIGHTS[block_level, map_level],
            *depth_scale,
            round(grid.origin[2] / grid.voxel),
            map_level,
            block_level,
            blocks.shape[:2],
            last_rays,
            rays,
            ray_count,
        )
    for layers in locks.iterate_locked_layers():
        layer_passes = passes.view(np.uint64)[layers]
        _gather_passes(rays, last_rays[layers], blocks, homographies[layers], layer_passes)


def _find_block_window(
    homographies: np.ndarray, grid: MetricGrid, block_shape: list[int]
) -> np.ndarray | None:
    """Return the (2, 2) start and stop of the block rows and columns that the grid projects to.

    The result is None if there are none.
    """
    if not len(homographies):
        return None
    corners = [(x, y, 1) for x in (0, grid.shape[2]) for y in (0, grid.shape[1])]
    projected = np.concatenate(corners @ homographies[[0, -1]].swapaxes(1, 2))
    blocks = projected[:, 1::-1] / projected[:, 2:]
    start = (blocks.min(axis=0) - 1).clip(0) // _WINDOW_ALIGNMENT * _WINDOW_ALIGNMENT
    stop = np.minimum(blocks.max(axis=0) + 2, block_shape)
    window = np.array([start, stop]).astype(int)
    return window if (window[0] < window[1]).all() else None


def _pool_block_colors(view_depth: ViewDepth, layout: BlockLayout) -> np.ndarray:
    """Return each block's mean colour and its squared norm, packed as (row, column) uint64."""
    appearance = view_depth.appearance.astype(F32)
    colors = cv2.resize(appearance, layout.color_size, interpolation=cv2.INTER_AREA)
    packed_colors = np.zeros(layout.shape, np.int64)
    pack_colors(colors, packed_colors)
    return packed_colors.view(np.uint64)


@jit_kernel
def _list_ray_ends(
    depth: np.ndarray,
    confidence: np.ndarray,
    weights: np.ndarray,
    top_layer: float,
    layers_per_depth_unit: float,
    first_layer: int,
    map_level: int,
    block_level: int,
    block_shape: tuple[int, int],
    last_rays: np.ndarray,
    rays: np.ndarray,
    ray_count: int,
) -> int:
    """Append each ray to the linked list of the lowest layer that it passes; return `ray_count`.

    A row of `rays` holds the previous row of its list, the flat uint16 index of its count in the
    blocks, and its weight. `last_rays` holds each layer's last row. A list ends with -1.
    """
    row_count, column_count = block_shape
    # A pixel that is larger than a block is counted in each block that it covers.
    upsample_shift = max(map_level - block_level, 0)
    downsample_shift = max(block_level - map_level, 0)
    row_end = min(depth.shape[0] << upsample_shift, row_count << downsample_shift)
    column_end = min(depth.shape[1] << upsample_shift, column_count << downsample_shift)
    for row in range(row_end):
        for column in range(column_end):
            y = np.uint32(row >> upsample_shift)
            x = np.uint32(column >> upsample_shift)
            world_layer = int(np.floor(top_layer - layers_per_depth_unit * depth[y, x]))
            layer = np.uint32(min(max(world_layer - first_layer, 0), len(last_rays) - 1))
            block = (row >> downsample_shift) * column_count + (column >> downsample_shift)
            weight = weights[confidence[y, x]]
            ray = np.uint32(ray_count)
            rays[ray, 0] = last_rays[layer]
            rays[ray, 1] = block * 2 * PASS_CHANNEL_COUNT + map_level
            rays[ray, 2] = weight
            # A ray without weight is overwritten by the next one, which avoids a branch.
            last_rays[layer] = ray_count if weight else last_rays[layer]
            ray_count += weight > 0
    return ray_count


@jit_kernel
def _gather_passes(
    rays: np.ndarray,
    last_rays: np.ndarray,
    blocks: np.ndarray,
    homographies: np.ndarray,
    passes: np.ndarray,
) -> None:
    """For each layer, add its rays to `blocks`, and each block to the voxels that it covers."""
    height, width, _ = blocks.shape
    block_indices = np.empty(passes.shape[2], np.int32)
    for layer, homography in enumerate(homographies):
        ray = last_rays[layer]
        while ray >= 0:
            word, channel = rays[ray, 1] >> 2, rays[ray, 1] & 3
            blocks.flat[word] += np.uint64(rays[ray, 2]) << np.uint64(16 * channel)
            ray = rays[ray, 0]
        x_step = homography[0, 0] / homography[2, 2]
        y_step = homography[1, 0] / homography[2, 2]
        for row in range(passes.shape[1]):
            start, end = compute_visible_span(homography, row, passes.shape[2], width, height)
            # Adding just over 0.5 makes the truncation below round to the nearest block.
            x0 = (homography[0, 1] * row + homography[0, 2]) / homography[2, 2] + 0.500001
            y0 = (homography[1, 1] * row + homography[1, 2]) / homography[2, 2] + 0.500001
            # The geometry has a loop of its own, without scattered loads, so that it vectorizes.
            for step in range(end - start):
                column = np.float64(np.int32(start + step))
                block_y = min(np.int32(y0 + y_step * column), np.int32(height - 1))
                block_x = min(np.int32(x0 + x_step * column), np.int32(width - 1))
                block_indices[step] = 2 * (block_y * width + block_x)
            row_passes = passes[layer, row, start:end]
            for step in range(end - start):
                index = np.uint32(block_indices[step])
                shifted_counts = blocks.flat[index] >> np.uint64(PASS_FRACTION_BITS)
                row_passes[step, 0] += shifted_counts & np.uint64(_PASS_INTEGER_MASK)
                row_passes[step, 1] += blocks.flat[index + np.uint32(1)]
