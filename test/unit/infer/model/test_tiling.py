from dataclasses import replace
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model import tiling

ALIGNMENT = 8


@given(st.integers(1, 60), st.integers(1, 60), st.integers(200, 5000))
def test_split_into_tiles_partitions_grid_within_limit(row_count, column_count, max_voxels):
    grid = MetricGrid((-3.0, 2.0, 0.0), (3, row_count, column_count))
    cover_counts = np.zeros(grid.shape, int)
    with patch.object(tiling, "MAX_TILE_VOXELS", max_voxels):
        for tile, _ in tiling.split_into_tiles(grid, lambda tile: tile, ALIGNMENT):
            slices = grid.get_slices(tile)
            cover_counts[slices] += 1
            assert tiling.fits_in_tile(tile)
            assert all(axis_slice.start % ALIGNMENT == 0 for axis_slice in slices)
    assert (cover_counts == 1).all()


def test_split_into_tiles_omits_tile_without_context():
    grid = MetricGrid((0.0, 0.0, 0.0), (3, 20, 20))
    assert not list(tiling.split_into_tiles(grid, lambda _: None, ALIGNMENT))


def test_split_into_tiles_cuts_low_vegetation_apart_from_trees(monkeypatch):
    grid = MetricGrid((0.0, 0.0, 0.0), (20, 16, 40))
    monkeypatch.setattr(tiling, "MAX_TILE_VOXELS", 12_000)

    def get_context_grid(tile):
        has_trees = tile.origin[0] < ALIGNMENT * grid.voxel
        return replace(tile, shape=(20 if has_trees else 2, *tile.shape[1:]))

    tiles = tiling.split_into_tiles(grid, get_context_grid, ALIGNMENT)
    assert [tile.context_grid.shape for tile in tiles] == [(20, 16, 8), (2, 16, 32)]


def test_split_into_tiles_splits_block_of_large_voxels():
    grid = MetricGrid((0.0, 0.0, 0.0), (20, 64, 64), 2.0)
    tiles = list(
        tiling.split_into_tiles(grid, lambda tile: MetricGrid.from_bounds(tile.bounds), 64)
    )
    assert sum(np.prod(tile.grid.shape) for tile in tiles) == np.prod(grid.shape)
    assert all(tiling.fits_in_tile(tile.context_grid) for tile in tiles)
