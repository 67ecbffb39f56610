"""The raw counts behind the evidence, to which views can be added at any time."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np

from deep_forest_core.compute.spill_store import release_pages
from deep_forest_core.compute.threads import get_thread_limit, parallel_map
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.visibility import count_views
from deep_forest_infer.model.unet.hit_counts import accumulate_hits, allocate_hits
from deep_forest_infer.model.unet.pass_counts import accumulate_passes
from deep_forest_infer.model.unet.ray_counts import LayerLocks, allocate_packed_counts
from deep_forest_infer.model.unet.surface_counts import accumulate_surfaces
from deep_forest_infer.nn import cuda
from deep_forest_infer.reconstruction.base import ViewDepth

_MIN_BAND_ROW_COUNT = 32
_RELEASE_INTERVAL = 16  # Views between two calls of `release_pages`.
_DEVICE_BATCH_SIZE = 128


class RayCountGrid:
    """The ray counts of up to `MAX_COUNTED_VIEWS` views on one grid.

    They are on the device if there is one, except for `view_counts`, which needs only the poses.

    Attributes:
        grid: The voxels.
        hits: See `accumulate_hits`.
        passes: See `accumulate_passes`.
        surfaces: See `accumulate_surfaces`.
        view_counts: (z, y, x) uint16, the number of views whose frustum contains each voxel.
        added_view_count: The number of views added so far.
    """

    def __init__(self, grid: MetricGrid) -> None:
        self.grid = grid
        self._device = cuda.find_mapping_device()
        self.hits = allocate_hits(grid, self._device)
        self.passes = allocate_packed_counts(grid, self._device)
        self.surfaces = allocate_packed_counts(grid, self._device)
        self.view_counts = np.zeros(grid.shape, np.uint16)
        self.added_view_count = 0

    def add_view_depths(self, view_depths: Sequence[ViewDepth]) -> None:
        """Add the rays of these views to the counts."""
        if not view_depths:
            return
        if self._device:
            self._count_on_device(view_depths)
        else:
            self._count_on_host(view_depths)
        self.view_counts += count_covering_views(view_depths, self.grid)
        self.added_view_count += len(view_depths)

    def _count_on_device(self, view_depths: Sequence[ViewDepth]) -> None:
        from deep_forest_infer.model.unet import ray_counts_cuda

        for batch in itertools.batched(view_depths, _DEVICE_BATCH_SIZE):
            moved = [view_depth.move_to(self._device) for view_depth in batch]
            ray_counts_cuda.accumulate_hits(moved, self.grid, self.hits)
            ray_counts_cuda.accumulate_passes(moved, self.grid, self.passes)
            ray_counts_cuda.accumulate_surfaces(moved, self.grid, self.surfaces)
            release_pages()

    def _count_on_host(self, view_depths: Sequence[ViewDepth]) -> None:
        grid = self.grid
        pass_locks, surface_locks = LayerLocks(grid), LayerLocks(grid)

        def add_view(index: int) -> None:
            accumulate_passes(view_depths[index], grid, self.passes, pass_locks)
            accumulate_surfaces(view_depths[index], grid, self.surfaces, surface_locks)
            if (index + 1) % _RELEASE_INTERVAL == 0:
                release_pages()

        # Hits are floats, so a voxel must receive them in one order: each thread has its own rows.
        rows = range(grid.shape[1])
        band_size = max(math.ceil(len(rows) / get_thread_limit()), _MIN_BAND_ROW_COUNT)
        tasks = [
            partial(accumulate_hits, view_depths, grid, rows[start:][:band_size], self.hits)
            for start in rows[::band_size]
        ]
        tasks += [partial(add_view, index) for index in range(len(view_depths))]
        parallel_map(operator.call, tasks)
        release_pages()

    def expand_to_grid(self, grid: MetricGrid) -> "RayCountGrid":
        """Return a copy on a grid with the same layers and more columns.

        No view that has been added may reach the new columns, because they start empty.
        """
        expanded = RayCountGrid(grid)
        _, rows, columns = grid.get_slices(self.grid)
        expanded.hits[rows, columns] = self.hits
        expanded.passes[:, rows, columns] = self.passes
        expanded.surfaces[:, rows, columns] = self.surfaces
        expanded.view_counts[:, rows, columns] = self.view_counts
        expanded.added_view_count = self.added_view_count
        return expanded


def count_covering_views(view_depths: Sequence[ViewDepth], grid: MetricGrid) -> np.ndarray:
    """Return the (z, y, x) uint16 number of views whose frustum contains each voxel."""
    return count_views([(view_depth.camera, view_depth.pose) for view_depth in view_depths], grid)
