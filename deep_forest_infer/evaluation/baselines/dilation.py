"""Voxelizes a point cloud, and scores it after each number of dilation steps."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from deep_forest_core.errors import require_extra
from deep_forest_core.grid import FrustumGrid, Grid
from deep_forest_core.slabs import get_slab_height, get_slab_index
from deep_forest_infer.evaluation.ground_truth import GroundTruth
from deep_forest_infer.evaluation.metrics import MAX_DILATION_STEPS, Score

# Lower points belong to the ground, which is not vegetation.
_MIN_HEIGHT_ABOVE_GROUND_M = 0.25
_CHUNK_POINT_COUNT = 2_000_000


def score_dilated_points(points: np.ndarray, truth: GroundTruth) -> Score:
    """Score a point cloud over all dilation step counts.

    One step adds the six neighbours of each occupied sample. In the frustum, the dilation runs
    through every slab, including those that are not scored.

    Args:
        points: World coordinates of shape (point, 3), in metres.
        truth: The ground truth, on the voxel grid or in the frustum.
    """
    grid = truth.grid
    scored_planes = np.arange(grid.shape[0])
    if isinstance(grid, FrustumGrid):
        scored_slabs = get_slab_index(grid.heights)
        first_slab = min(scored_slabs[0], truth.slab_range[0])
        last_slab = max(scored_slabs[-1], truth.slab_range[1])
        grid = replace(grid, heights=get_slab_height(np.arange(first_slab, last_slab + 1)))
        scored_planes = scored_slabs - first_slab

    is_vegetation = points[:, 2] > truth.get_ground_heights(points) + _MIN_HEIGHT_ABOVE_GROUND_M
    occupied = voxelize_points(points[is_vegetation], grid)
    if occupied.any():
        dilation_steps = ndimage.distance_transform_cdt(~occupied, "taxicab")[scored_planes]
    else:
        dilation_steps = np.full(truth.grid.shape, MAX_DILATION_STEPS + 1, np.int32)
    return Score.from_dilation_steps(
        dilation_steps[truth.scored_mask], truth.occupied, truth.canopy_depth
    )


def voxelize_points(points: np.ndarray, grid: Grid) -> np.ndarray:
    """Return a boolean array of shape `grid.shape` that marks the cells that contain a point.

    Args:
        points: World coordinates of shape (point, 3), in metres.
        grid: A voxel grid, or a frustum of consecutive slabs.

    Raises:
        MissingDependencyError: Open3D is not installed.
    """
    with require_extra("baselines"):
        import open3d

    occupied = np.zeros(grid.shape, bool)
    grid_size = np.array(grid.shape, float)
    for start in range(0, len(points), _CHUNK_POINT_COUNT):
        coordinates = _compute_cell_coordinates(points[start : start + _CHUNK_POINT_COUNT], grid)
        coordinates = coordinates[((coordinates >= 0) & (coordinates < grid_size)).all(axis=1)]
        if len(coordinates):
            cloud = open3d.t.geometry.PointCloud(open3d.core.Tensor.from_numpy(coordinates))
            cell_indices = cloud.voxel_down_sample(1).point.positions.numpy().astype(int)
            occupied[tuple(cell_indices.T)] = True
    return occupied


def _compute_cell_coordinates(points: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the fractional (plane, row, column) of each point, from the grid's outer corner."""
    x, y, z = points.T.astype(float)
    if isinstance(grid, FrustumGrid):
        projection = grid.camera.compute_projection(grid.pose)
        scaled_column, scaled_row, depth = projection @ [x, y, z, np.ones_like(z)]
        depth = np.where(depth > 0, depth, np.nan)
        plane = get_slab_index(z) - get_slab_index(grid.heights[:1])
        return np.stack([plane, scaled_row / depth, scaled_column / depth], axis=1) + 0.5
    return np.asarray((np.stack([z, y, x], axis=1) - grid.origin[::-1]) / grid.voxel)
