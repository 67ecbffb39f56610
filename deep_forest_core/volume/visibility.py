"""Which samples of a grid project into which views."""

from collections.abc import Iterable

import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_core.compute.jit import jit_kernel
from deep_forest_core.flight import View
from deep_forest_core.grid import Grid, MetricGrid


def compute_homographies(view: View, grid: Grid) -> np.ndarray:
    """Return (plane, 3, 3) matrices from the (column, row, 1) of `grid` to the pixels of `view`."""
    return np.asarray(view.camera.compute_projection(view.pose) @ grid.compute_plane_transforms())


def count_views(
    cameras_and_poses: Iterable[tuple[Camera, np.ndarray]], grid: MetricGrid
) -> np.ndarray:
    """Count the views whose image contains each voxel centre, ignoring masks and occlusion.

    Args:
        cameras_and_poses: The camera and the 4 × 4 camera-to-world matrix of each view.
        grid: The voxels.

    Returns:
        A (z, y, x) array of uint16.
    """
    plane_count, row_count, column_count = grid.shape
    differences = np.zeros((plane_count, row_count, column_count + 1), np.uint16)
    plane_transforms = grid.compute_plane_transforms()
    for camera, pose in cameras_and_poses:
        homographies = camera.compute_projection(pose) @ plane_transforms
        _accumulate_spans(homographies, camera.width, camera.height, differences)
    # Negative differences wrap around in uint16, and the cumulative sum wraps back.
    return differences[..., :-1].cumsum(axis=2, dtype=np.uint16)


@jit_kernel
def compute_visible_span(
    homography: np.ndarray, row: int, column_count: int, width: int, height: int
) -> tuple[int, int]:
    """Find the columns of one grid row that project into an image.

    Args:
        homography: The 3 × 3 matrix from (column, row, 1) to the image's pixels.
        row: The grid row.
        column_count: The length of the row.
        width: The image width in pixels.
        height: The image height in pixels.

    Returns:
        The start and the exclusive stop of the visible columns, or (0, 0) if there are none.
    """
    low, high = 0.0, float(column_count - 1)
    for axis, size in ((0, width), (1, height)):
        for sign, edge in ((1.0, -0.5), (-1.0, size - 0.5)):
            # A column is inside this image edge if slope * column + intercept >= 0.
            slope = sign * (homography[axis, 0] - edge * homography[2, 0])
            intercept = sign * (
                homography[axis, 1] * row
                + homography[axis, 2]
                - edge * (homography[2, 1] * row + homography[2, 2])
            )
            if slope > 0:
                low = max(low, -intercept / slope)
            elif slope < 0:
                high = min(high, -intercept / slope)
            elif intercept < 0:
                return 0, 0
    return (int(np.ceil(low)), int(high) + 1) if low <= high else (0, 0)


@jit_kernel
def _accumulate_spans(
    homographies: np.ndarray, width: int, height: int, differences: np.ndarray
) -> None:
    column_count = differences.shape[2] - 1
    for plane in range(len(homographies)):
        for row in range(differences.shape[1]):
            start, stop = compute_visible_span(
                homographies[plane], row, column_count, width, height
            )
            differences[plane, row, start] += 1
            differences[plane, row, stop] -= 1
