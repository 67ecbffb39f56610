"""Accumulates the views' wide-window surfaces and their textures into voxels.

Each voxel reads the pixel that it projects to in every view of the flight. The surface says whether
the voxel lies on it, in front of it or behind it. The textures' sum is large only where the views
show the same pattern, so it also reveals a sparse crown in front of well matched ground.

As in `ray_counts`, four uint16 counts are packed in one uint64.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np

from deep_forest_core.compute.jit import jit_kernel
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.visibility import compute_visible_span
from deep_forest_infer.model.unet.ray_counts import (
    PASS_UNITS_PER_VIEW,
    LayerLocks,
    create_confidence_ramp,
    find_pixel_window,
    pack_colors,
)
from deep_forest_infer.reconstruction.base import ViewDepth
from deep_forest_infer.reconstruction.texture import (
    OVERSAMPLING_MAP,
    TEXTURE_UNIT,
    oversample_textures,
)

F32: Any = np.float32

SURFACE_CHANNEL_COUNT = 4
SUMMED_TEXTURE_UNIT = 13  # The root mean square norm of one view's texture in the sums.
TEXTURE_SCALE = SUMMED_TEXTURE_UNIT / TEXTURE_UNIT

_MIN_SURFACE_HALF_THICKNESS_M = 0.6
LIKELY_WEIGHTS = PASS_UNITS_PER_VIEW * create_confidence_ramp(0.04, 0.2)
SURE_WEIGHTS = PASS_UNITS_PER_VIEW * create_confidence_ramp(0.2, 0.7)


class SurfaceLayout(NamedTuple):
    """The relation of a view's texture and surface to a grid. Depths are in the view's unit.

    Attributes:
        homographies: (layer, 3, 3), from the voxels of the layers below the camera to the texture.
        surface_to_texture: (2, 3), between the pixels of the two.
        layer_depths: (layer,) float32, for all layers.
        half_thickness: A voxel that is nearer than this to the surface lies on it.
    """

    homographies: np.ndarray
    surface_to_texture: np.ndarray
    layer_depths: np.ndarray
    half_thickness: float


def locate_surface(view_depth: ViewDepth, grid: MetricGrid, pixel_map: np.ndarray) -> SurfaceLayout:
    """Return the layout for a texture that has been resampled by the (3, 3) `pixel_map`."""
    ray_to_pixel = pixel_map @ np.linalg.inv(view_depth.texture.pixel_to_ray)
    camera_position = view_depth.pose[:3, 3]
    layer_depths = camera_position[2] - grid.heights
    layer_count = np.count_nonzero(layer_depths > grid.voxel / 2)
    voxel_to_world = grid.compute_plane_transforms()[:layer_count, :3]
    return SurfaceLayout(
        ray_to_pixel @ (voxel_to_world - np.outer(camera_position, (0, 0, 1))),
        (ray_to_pixel @ view_depth.surface.pixel_to_ray)[:2],
        (layer_depths / view_depth.depth_unit).astype(F32),
        max(grid.voxel, _MIN_SURFACE_HALF_THICKNESS_M) / view_depth.depth_unit,
    )


def accumulate_surfaces(
    view_depth: ViewDepth, grid: MetricGrid, counts: np.ndarray, locks: LayerLocks
) -> None:
    """Add a view in place to `counts`, which `allocate_packed_counts` returned.

    The first four channels count likely hits, sure hits, passes and occluded voxels. The others are
    the texture's three sums and the sum of its squared norms.
    """
    pixel_to_ray, texture = view_depth.texture
    start, stop = find_pixel_window(
        pixel_to_ray, texture.shape[:2], view_depth.pose, grid.bounds.to_array()
    )
    if (stop <= start).any():
        return
    texture = oversample_textures(texture[None, *map(slice, start, stop)])[0]
    pixel_map = OVERSAMPLING_MAP.copy()
    pixel_map[:2, 2] -= pixel_map[:2, :2] @ start[::-1]
    layout = locate_surface(view_depth, grid, pixel_map)
    packed_texture = np.empty(texture.shape[:2], np.int64)
    pack_colors(texture * F32(TEXTURE_SCALE), packed_texture)
    depth, confidence = (
        cv2.warpAffine(
            values, layout.surface_to_texture, texture.shape[1::-1], flags=cv2.INTER_NEAREST
        )
        for values in (view_depth.surface.depth, view_depth.surface.confidence)
    )
    for layers in locks.iterate_locked_layers():
        _gather_surface(
            depth,
            confidence,
            packed_texture.view(np.uint64),
            layout.homographies[layers],
            layout.layer_depths[layers],
            layout.half_thickness,
            counts.view(np.uint64)[layers],
        )


@jit_kernel
def _gather_surface(
    depth: np.ndarray,
    confidence: np.ndarray,
    packed_texture: np.ndarray,
    homographies: np.ndarray,
    layer_depths: np.ndarray,
    half_thickness: float,
    counts: np.ndarray,
) -> None:
    """Add one view. `layer_depths` and `half_thickness` are in the unit of `depth`."""
    height, width = depth.shape
    inverse_thickness = F32(1 / half_thickness)
    pixel_indices = np.empty(counts.shape[2], np.int32)
    for layer, homography in enumerate(homographies):
        affine = homography / homography[2, 2]
        x_step, y_step = F32(affine[0, 0]), F32(affine[1, 0])
        for row in range(counts.shape[1]):
            start, end = compute_visible_span(homography, row, counts.shape[2], width, height)
            x0 = F32(affine[0, 0] * start + affine[0, 1] * row + affine[0, 2] + 0.5)
            y0 = F32(affine[1, 0] * start + affine[1, 1] * row + affine[1, 2] + 0.5)
            # The geometry has a loop of its own, without scattered loads, so that it vectorizes.
            for step in range(end - start):
                x = min(np.int32(x0 + x_step * F32(np.int32(step))), np.int32(width - 1))
                y = min(np.int32(y0 + y_step * F32(np.int32(step))), np.int32(height - 1))
                pixel_indices[step] = y * width + x
            row_counts = counts[layer, row, start:end]
            for step in range(end - start):
                pixel = np.uint32(pixel_indices[step])
                code = confidence.flat[pixel]
                clearance = (F32(depth.flat[pixel]) - layer_depths[layer]) * inverse_thickness
                nearness = F32(1) - abs(clearance)
                if nearness > 0:
                    likely_hit = np.int64(nearness * LIKELY_WEIGHTS[code])
                    word = likely_hit + (np.int64(nearness * SURE_WEIGHTS[code]) << 16)
                else:
                    word = np.int64(LIKELY_WEIGHTS[code]) << (32 if clearance > 0 else 48)
                row_counts[step, 0] += np.uint64(word)
                row_counts[step, 1] += packed_texture.flat[pixel]
