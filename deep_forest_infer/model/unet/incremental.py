"""Ray counts that are accumulated during the flight, on a grid that grows with it."""

import math
from collections.abc import Sequence

import numpy as np

from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_infer.model.unet.accumulation import accumulate_evidence, encode_evidence
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.model.unet.ray_count_grid import RayCountGrid
from deep_forest_infer.model.unet.ray_counts import MAX_COUNTED_VIEWS
from deep_forest_infer.reconstruction.base import ViewDepth

_MAX_CACHED_VOXELS = 10_000_000
# The margins that are allocated beyond a requested grid, so that few requests reallocate.
_HORIZONTAL_MARGIN_M = 4.0
_VERTICAL_MARGIN_LAYERS = 8


class IncrementalRayCounts:
    """A cache of ray counts.

    Every method takes all view depths so far, always in the same order, and counts only the new
    ones. If the cache cannot serve a request, the evidence is accumulated from the start.
    """

    def __init__(self) -> None:
        self._counts: RayCountGrid | None = None

    @property
    def view_count(self) -> int:
        """The number of views in the cache."""
        return self._counts.added_view_count if self._counts else 0

    def release_counts(self) -> None:
        """Drop the cache, and free its memory."""
        self._counts = None

    def add_pending_depths(
        self, view_depths: Sequence[ViewDepth], grid: MetricGrid | None, max_count: int
    ) -> bool:
        """Count up to `max_count` new views, and return whether there were any.

        Args:
            view_depths: All view depths so far.
            grid: The voxels to cover, or None to drop the cache. It must contain every column
                that a view reaches above `get_bottom_z(grid)`.
            max_count: The maximum number of views to count in this call.
        """
        if grid is None or len(view_depths) >= MAX_COUNTED_VIEWS:
            self.release_counts()
            return False
        self._counts = self._allocate_covering_counts(grid)
        if self._counts is None:
            return False
        start = self._counts.added_view_count
        pending = view_depths[start : start + max_count]
        self._counts.add_view_depths(pending)
        return bool(pending)

    def lacks_only_columns(self, grid: MetricGrid) -> bool:
        """Return whether the cache has all layers of `grid`, but not all of its columns."""
        counts = self._get_counts_spanning_layers(grid)
        return counts is not None and not counts.grid.contains_grid(grid)

    def get_bottom_z(self, grid: MetricGrid) -> float:
        """Return the lowest z, in metres, at which rays will be counted for `grid`."""
        counts = self._get_counts_spanning_layers(grid)
        if counts:
            return counts.grid.origin[2]
        return grid.origin[2] - _VERTICAL_MARGIN_LAYERS * grid.voxel

    def build_evidence(
        self, view_depths: Sequence[ViewDepth], grid: MetricGrid, ground: np.ndarray | None = None
    ) -> Evidence:
        """Return the result of `accumulate_evidence`, from the cache if it contains `grid`."""
        counts = self._counts
        if not (
            counts and counts.grid.contains_grid(grid) and len(view_depths) < MAX_COUNTED_VIEWS
        ):
            return accumulate_evidence(view_depths, grid, ground)
        counts.add_view_depths(view_depths[counts.added_view_count :])
        return encode_evidence(counts, grid, ground)

    def build_evidence_and_release(
        self, view_depths: Sequence[ViewDepth], grid: MetricGrid, ground: np.ndarray | None
    ) -> Evidence:
        """Call `build_evidence` and drop the cache, which frees its memory for the network."""
        evidence = self.build_evidence(view_depths, grid, ground)
        self.release_counts()
        return evidence

    def _get_counts_spanning_layers(self, grid: MetricGrid) -> RayCountGrid | None:
        if self._counts is None:
            return None
        cached_bottom, cached_top = self._counts.grid.bounds.z_range
        bottom, top = grid.bounds.z_range
        return self._counts if cached_bottom <= bottom and top <= cached_top else None

    def _allocate_covering_counts(self, grid: MetricGrid) -> RayCountGrid | None:
        """Return counts that contain `grid`, or None if they would be too large.

        Existing counts can gain columns. If they lack layers, counting starts again.
        """
        if self._counts and self._counts.grid.contains_grid(grid):
            return self._counts
        vertical_margin_m = _VERTICAL_MARGIN_LAYERS * grid.voxel
        margin = np.array([_HORIZONTAL_MARGIN_M, _HORIZONTAL_MARGIN_M, vertical_margin_m])
        minimum, maximum = grid.bounds.to_array() + np.array([-margin, margin])
        counts = self._get_counts_spanning_layers(grid)
        if counts:  # Move only the sides that the requested grid has crossed.
            cached_minimum, cached_maximum = counts.grid.bounds.to_array()
            minimum = np.where(minimum + margin < cached_minimum, minimum, cached_minimum)
            maximum = np.where(maximum - margin > cached_maximum, maximum, cached_maximum)
        expanded = MetricGrid.from_snapped_bounds(Bounds.from_corners(minimum, maximum), grid.voxel)
        if math.prod(expanded.shape) > _MAX_CACHED_VOXELS:
            return None
        return counts.expand_to_grid(expanded) if counts else RayCountGrid(expanded)
