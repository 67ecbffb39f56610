"""Linear interpolation between any two grids, metric or frustum."""

from dataclasses import dataclass

import cv2
import numpy as np

from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.constants import VOXEL_SIZE_M
from deep_forest_core.grid import Grid

# A plane's values are valid up to this distance above and below it.
_PLANE_SUPPORT_M = VOXEL_SIZE_M / 2 + 1e-6
_HEIGHT_TOLERANCE_M = 1e-4
# A sample is unknown unless known values have more than this interpolation weight.
_MIN_KNOWN_WEIGHT = 0.49
_HOMOGENEOUS_XY_ROWS = [0, 1, 3]


@dataclass(frozen=True, eq=False)
class ScalarField:
    """Scalar values on a grid.

    Attributes:
        grid: A grid with ascending heights.
        values: The (plane, row, column) array, which is NaN where it is unknown.
    """

    grid: Grid
    values: np.ndarray

    def interpolate_to_grid(self, grid: Grid) -> np.ndarray:
        """Interpolate the field linearly at every sample of `grid`.

        Returns:
            A float32 array of `grid.shape`, which is NaN where no known value is near. If `grid`
            equals the field's grid, the result is `values` itself.
        """
        if grid == self.grid:
            return self.values
        source_heights = self.grid.heights
        target_heights = grid.heights
        world_to_source = np.linalg.inv(
            self.grid.compute_plane_transforms()[:, _HOMOGENEOUS_XY_ROWS]
        )
        target_to_world = grid.compute_plane_transforms()[:, _HOMOGENEOUS_XY_ROWS]
        result = np.empty(grid.shape, np.float32)

        def interpolate_plane(plane: int) -> None:
            sums = np.zeros((*grid.shape[1:], 2), np.float32)
            for source_plane, weight in _find_source_planes(source_heights, target_heights[plane]):
                homography = world_to_source[source_plane] @ target_to_world[plane]
                sums += weight * self._warp_plane(source_plane, homography, grid.shape)
            value_sums, known_weights = sums[..., 0], sums[..., 1]
            means = value_sums / np.maximum(known_weights, _MIN_KNOWN_WEIGHT)
            result[plane] = np.where(known_weights > _MIN_KNOWN_WEIGHT, means, np.nan)

        parallel_map(interpolate_plane, range(len(result)))
        return result

    def _warp_plane(
        self, plane: int, target_to_source: np.ndarray, target_shape: tuple[int, int, int]
    ) -> np.ndarray:
        """Warp the known values and their weights as two channels, so that NaN does not spread."""
        values = self.values[plane].astype(np.float32)
        is_known = ~np.isnan(values)
        channels = np.zeros((*values.shape, 3), np.float32)  # OpenCV is fastest with three.
        channels[..., 0] = np.where(is_known, values, 0)
        channels[..., 1] = is_known
        _, height, width = target_shape
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        warped = cv2.warpPerspective(channels, target_to_source, (width, height), flags=flags)
        return np.asarray(warped[..., :2])


def _find_source_planes(heights: np.ndarray, height: float) -> list[tuple[int, float]]:
    """Return the index and the weight of each plane in `heights` that contributes at `height`."""
    distances = np.abs(heights - height)
    nearest = int(distances.argmin())
    above = int(np.searchsorted(heights, height))
    below = above - 1
    if distances[nearest] > _HEIGHT_TOLERANCE_M and 0 < above < len(heights):
        spacing = heights[above] - heights[below]
        if spacing <= 2 * _PLANE_SUPPORT_M:
            return [
                (below, float(distances[above] / spacing)),
                (above, float(distances[below] / spacing)),
            ]
    return [(nearest, 1.0)] if distances[nearest] <= _PLANE_SUPPORT_M else []
