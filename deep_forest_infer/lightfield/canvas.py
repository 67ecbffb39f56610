"""Refocusing on the CPU, through a nadir canvas where that is faster.

The CPU kernel's fast path needs homographies that are nearly translations. For a deep stack on a
camera's frustum, the views are therefore rectified to a common nadir camera, the canvas. If the
reference camera is tilted, each plane is then warped back from the canvas.
"""

from dataclasses import replace

import numpy as np

from deep_forest_core.camera import create_pose
from deep_forest_core.flight import View
from deep_forest_core.grid import FrustumGrid
from deep_forest_core.progress import create_progress_bar
from deep_forest_infer.imaging.rectification import (
    compute_nadir_camera,
    compute_nadir_rotation,
    compute_rotation_homography,
    is_near_nadir,
    rectify_view,
)
from deep_forest_infer.lightfield.kernel_cpu import reduce_planes
from deep_forest_infer.lightfield.plane_warp import create_warp_table, warp_planes
from deep_forest_infer.lightfield.sampling_shifted import MAX_SCALE_DEVIATION
from deep_forest_infer.lightfield.stack_buffers import StackBuffers
from deep_forest_infer.lightfield.view_buffer import PackedViews

_MIN_PLANES_FOR_CANVAS = 8  # With fewer planes, rectification costs more time than it saves.
_CANVAS_BATCH_PLANES = 64  # Canvas planes in memory at once, for a tilted reference.
_PROGRESS_BATCH_SAMPLES = 4 * 10**9
_MIN_PROGRESS_BATCH_PLANES = 4  # The kernel reuses cached pixels from one plane to the next.
# Limits on a view's distance from the planes, relative to the canvas's, for rectification.
_MIN_DISTANCE_RATIO = 0.5
_MAX_DISTANCE_RATIO = 2
_MAX_RESOLUTION_LOSS = 0.3


def create_nadir_canvas(grid: FrustumGrid) -> FrustumGrid | None:
    """Return `grid` rotated to look straight down, or None if rectification is not worthwhile."""
    if len(grid.heights) < _MIN_PLANES_FOR_CANVAS or not is_near_nadir(grid.camera, grid.pose):
        return None
    rotation = compute_nadir_rotation(grid.pose)
    camera = compute_nadir_camera(grid.camera, grid.pose, rotation, grid.camera.fx, grid.camera.fy)
    return FrustumGrid(camera, create_pose(rotation, grid.pose[:3, 3]), grid.heights)


def rectify_to_canvas(view: View, canvas: FrustumGrid) -> View:
    """Resample `view` to the rotation and the scale of `canvas`.

    The view is returned unchanged if it already fits, cannot be rectified, or would lose detail.
    """
    height_range = np.array([canvas.heights.min(), canvas.heights.max()])
    distance_ratios = (view.position[2] - height_range) / (canvas.pose[2, 3] - height_range)
    canvas_focal_lengths = np.array([canvas.camera.fx, canvas.camera.fy])
    focal_ratios = np.array([view.camera.fx, view.camera.fy]) / canvas_focal_lengths
    scale_errors = focal_ratios[:, None] - distance_ratios
    rotation = canvas.pose[:3, :3]
    has_canvas_rotation = np.allclose(view.pose[:3, :3], rotation, rtol=0, atol=1e-7)
    if has_canvas_rotation and (np.abs(scale_errors) < MAX_SCALE_DEVIATION * distance_ratios).all():
        return view
    is_in_range = (distance_ratios > _MIN_DISTANCE_RATIO) & (distance_ratios < _MAX_DISTANCE_RATIO)
    if not is_in_range.all() or not is_near_nadir(view.camera, view.pose):
        return view
    if (scale_errors > _MAX_RESOLUTION_LOSS * distance_ratios).any():
        return view
    fx, fy = canvas_focal_lengths * distance_ratios.mean()
    camera = compute_nadir_camera(view.camera, view.pose, rotation, fx, fy)
    return rectify_view(view, camera, rotation)


def render_planes(
    packed_views: PackedViews, homographies: np.ndarray, output: StackBuffers
) -> None:
    """Call `reduce_planes` on batches of planes that take seconds, under a progress bar."""
    plane_count, view_count = homographies.shape[:2]
    plane_sample_count = view_count * output.view_counts[0].size
    batch_size = max(_PROGRESS_BATCH_SAMPLES // plane_sample_count, _MIN_PROGRESS_BATCH_PLANES)
    with create_progress_bar("Rendering planes", plane_count) as progress_bar:
        for start in range(0, plane_count, batch_size):
            planes = slice(start, start + batch_size)
            reduce_planes(packed_views, homographies[planes], *(array[planes] for array in output))
            progress_bar.update(len(homographies[planes]))


def render_through_canvas(
    packed_views: PackedViews,
    homographies: np.ndarray,
    canvas: FrustumGrid,
    grid: FrustumGrid,
    output: StackBuffers,
) -> None:
    """Render the planes of `canvas`, and warp them to `grid`.

    Args:
        packed_views: The views, after `rectify_to_canvas`.
        homographies: (plane, view, 3, 3), from the canvas's pixels to each view's.
        canvas: The result of `create_nadir_canvas`.
        grid: The reference camera's frustum.
        output: Buffers of the shape of `grid`.
    """
    if np.allclose(canvas.pose, grid.pose, rtol=0, atol=1e-9):
        render_planes(packed_views, homographies, output)
        return
    grid_to_canvas = compute_rotation_homography(
        grid.camera, grid.pose, canvas.camera, canvas.pose[:3, :3]
    )
    batch_grid = replace(canvas, heights=canvas.heights[:_CANVAS_BATCH_PLANES])
    batch = StackBuffers.allocate_for_grid(
        batch_grid, packed_views.band_count, with_variance=output.has_variance
    )
    table = create_warp_table(grid_to_canvas, canvas.shape[1:], grid.shape[1:])
    with create_progress_bar("Rendering planes", len(homographies)) as progress_bar:
        for start in range(0, len(homographies), _CANVAS_BATCH_PLANES):
            planes = slice(start, start + _CANVAS_BATCH_PLANES)
            reduce_planes(packed_views, homographies[planes], *batch)
            warp_planes(batch, table, StackBuffers(*(array[planes] for array in output)))
            progress_bar.update(len(homographies[planes]))
