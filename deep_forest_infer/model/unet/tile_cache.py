"""Predicts the regions that a long flight has left behind, and keeps them on disk."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, override

import numpy as np

from deep_forest_core.compute.spill_store import SpillStore
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_infer.model.tiling import spill_volume
from deep_forest_infer.model.unet.input import EvidencePredictor, TilePrediction, UNetInput

# A region is predicted once this many consecutive views have not overlapped it.
MIN_VIEWS_SINCE_OVERLAP = 60

_REGION_SIZE_M = 32.0
_OVERLAP_MARGIN_M = 3.0  # A view within this distance of a region changes its prediction.

type RegionKey = tuple[int, int]  # The row and the column, on a lattice fixed to the world.


class CachedRegion(NamedTuple):
    """The predictions for one region, and the number of views that overlapped it at the time."""

    view_count: int
    predictions: list[TilePrediction]


@dataclass(frozen=True, eq=False)
class IncrementalUNetInput(UNetInput):
    """A `UNetInput` that reuses a cached region unless a later view has overlapped it."""

    cached_regions: dict[RegionKey, CachedRegion] = field(default_factory=dict)

    @override
    def iterate_predictions(
        self, predict: EvidencePredictor, grid: MetricGrid
    ) -> Iterator[TilePrediction]:
        if not self.cached_regions:
            yield from super().iterate_predictions(predict, grid)
            return
        stale_regions = {}
        for key, region in _iterate_regions(grid):
            if not self._is_cache_valid(key, region):
                stale_regions[key] = region
                continue
            for cached_tile, volume in self.cached_regions[key].predictions:
                if tile := grid.crop_to_footprint(cached_tile):
                    yield TilePrediction(tile, volume)
        # A region's context is 1.7 times its area, and adjacent regions can share theirs.
        for first_key, last_key in merge_into_rectangles(stale_regions):
            bounds = Bounds(
                stale_regions[first_key].bounds.minimum, stale_regions[last_key].bounds.maximum
            )
            yield from super().iterate_predictions(predict, grid.crop_to_bounds(bounds) or grid)

    def cache_next_region(
        self, predict: EvidencePredictor, voxel_size: float, spill_store: SpillStore
    ) -> bool:
        """Predict one region that the flight has left, and return whether there was any."""
        for key, region in _iterate_regions(
            MetricGrid.from_snapped_bounds(self.bounds, voxel_size)
        ):
            is_overlapping = self._find_overlapping_views(region)
            if is_overlapping[-MIN_VIEWS_SINCE_OVERLAP:].any() or self._is_cache_valid(key, region):
                continue
            predictions = []
            for tile, volume in super().iterate_predictions(predict, region):
                cropped = volume.resample_to_grid(volume.grid.crop_to_footprint(tile) or tile)
                predictions.append(TilePrediction(tile, spill_volume(cropped, spill_store)))
            self.cached_regions[key] = CachedRegion(int(is_overlapping.sum()), predictions)
            return True
        return False

    def _is_cache_valid(self, key: RegionKey, region: MetricGrid) -> bool:
        if key not in self.cached_regions:
            return False
        return self.cached_regions[key].view_count == self._find_overlapping_views(region).sum()

    def _find_overlapping_views(self, region: MetricGrid) -> np.ndarray:
        """Return a (view,) mask of the views whose matched area is near `region`."""
        bounds = region.bounds.pad_by(_OVERLAP_MARGIN_M).with_z_range(-math.inf, math.inf)
        return np.array([depth.matched_bounds.intersects(bounds) for depth in self.view_depths])


def merge_into_rectangles(keys: Iterable[RegionKey]) -> Iterator[tuple[RegionKey, RegionKey]]:
    """Yield the first and the last key of disjoint rectangles that cover exactly `keys`."""
    remaining_keys = set(keys)
    while remaining_keys:
        first_row, first_column = last_row, last_column = min(remaining_keys)
        while (first_row, last_column + 1) in remaining_keys:
            last_column += 1
        columns = range(first_column, last_column + 1)
        while remaining_keys.issuperset(product([last_row + 1], columns)):
            last_row += 1
        remaining_keys.difference_update(product(range(first_row, last_row + 1), columns))
        yield (first_row, first_column), (last_row, last_column)


def _iterate_regions(grid: MetricGrid) -> Iterator[tuple[RegionKey, MetricGrid]]:
    return grid.iterate_tiles(math.ceil(_REGION_SIZE_M / grid.voxel) * grid.voxel)
