"""Splits a grid into tiles that fit in memory, and moves finished tiles out of memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from deep_forest_core.compute.spill_store import SpillStore
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume

MAX_TILE_VOXELS = 7_000_000  # Including the tile's context. Each takes about 100 bytes.
_OUTPUT_VOXEL_WEIGHT = 0.5  # The output spans all layers, but its voxels take less memory.
_TILE_OVERHEAD_FRACTION = 0.03  # The fixed cost of a tile, relative to that of a full one.
# A part with more blocks on a side is only halved, which keeps the search linear in the area.
_MAX_SEARCHED_BLOCK_COUNT = 6
_MIN_BLOCK_SIZE_M = 16.0  # The context of a smaller block would be most of the work.


class Tile(NamedTuple):
    """A part of the output grid, and the grid that a network must read to predict it."""

    grid: MetricGrid
    context_grid: MetricGrid


class _Partition(NamedTuple):
    cost_voxels: float
    tiles: list[Tile]


def fits_in_tile(grid: MetricGrid) -> bool:
    """Return whether a network can process `grid` at once."""
    return math.prod(grid.shape) <= MAX_TILE_VOXELS


def split_into_tiles(
    grid: MetricGrid,
    get_context_grid: Callable[[MetricGrid], MetricGrid | None],
    alignment: int,
    *,
    voxel_weight: float = 1,
) -> Iterator[Tile]:
    """Yield `grid` whole if it fits in memory, and otherwise the tiles with the least context.

    Low vegetation is therefore cut apart from trees, and a slope into steps.

    Args:
        grid: The grid to split. Every tile has its full height.
        get_context_grid: Returns the grid needed to predict a tile, or None to omit the tile.
        alignment: Tiles start at multiples of this number of voxels, unless one such block does
            not fit in memory.
        voxel_weight: The memory of a context voxel, relative to that of the voxel network.
    """
    search = _PartitionSearch(grid, get_context_grid, voxel_weight)
    return iter(search.find_partition(range(grid.shape[1]), range(grid.shape[2]), alignment).tiles)


@dataclass(frozen=True, eq=False)
class _PartitionSearch:
    """Dynamic programming over the straight cuts of a grid; see `split_into_tiles`."""

    grid: MetricGrid
    get_context_grid: Callable[[MetricGrid], MetricGrid | None]
    voxel_weight: float
    _partitions: dict[tuple[range, range, int], _Partition] = field(default_factory=dict)

    def find_partition(self, rows: range, columns: range, block_size: int) -> _Partition:
        key = rows, columns, block_size
        if key not in self._partitions:
            self._partitions[key] = self._compute_partition(*key)
        return self._partitions[key]

    def _compute_partition(self, rows: range, columns: range, block_size: int) -> _Partition:
        part = _crop_columns(self.grid, rows, columns)
        context_grid = self.get_context_grid(part)
        if context_grid is None:
            return _Partition(0, [])
        context_voxels = self.voxel_weight * math.prod(context_grid.shape)
        overhead_voxels = _TILE_OVERHEAD_FRACTION * MAX_TILE_VOXELS
        whole = _Partition(context_voxels + overhead_voxels, [Tile(part, context_grid)])
        fits = max(context_voxels, _OUTPUT_VOXEL_WEIGHT * math.prod(part.shape)) <= MAX_TILE_VOXELS
        if fits and part.shape == self.grid.shape:
            return whole
        candidates = [whole] if fits else []
        for halves in _iterate_cuts(rows, columns, block_size):
            first, second = (self.find_partition(*half, block_size) for half in halves)
            cost_voxels = first.cost_voxels + second.cost_voxels
            candidates.append(_Partition(cost_voxels, first.tiles + second.tiles))
        if not candidates and block_size * part.voxel > _MIN_BLOCK_SIZE_M and block_size > 1:
            return self.find_partition(rows, columns, block_size // 2)
        return min(candidates, key=lambda candidate: candidate.cost_voxels, default=whole)


def spill_volume(volume: Volume, spill_store: SpillStore) -> Volume:
    """Return an equal volume whose arrays are held by `spill_store`."""
    arrays = volume.arrays
    for name, values in arrays.items():
        arrays[name] = spill_store.store_array(np.ascontiguousarray(values))
    return replace(volume, **arrays)


def _iterate_cuts(
    rows: range, columns: range, block_size: int
) -> Iterator[tuple[tuple[range, range], tuple[range, range]]]:
    """Yield the rows and columns of both parts, for each cut between blocks that is considered."""
    row_cuts, column_cuts = (range(block_size, len(axis), block_size) for axis in (rows, columns))
    longer_cuts = max(row_cuts, column_cuts, key=len)
    if len(longer_cuts) >= _MAX_SEARCHED_BLOCK_COUNT:
        middle_cut = longer_cuts[len(longer_cuts) // 2 :][:1]
        is_row_cut = longer_cuts is row_cuts
        row_cuts, column_cuts = (middle_cut, range(0)) if is_row_cut else (range(0), middle_cut)
    for cut in row_cuts:
        yield (rows[:cut], columns), (rows[cut:], columns)
    for cut in column_cuts:
        yield (rows, columns[:cut]), (rows, columns[cut:])


def _crop_columns(grid: MetricGrid, rows: range, columns: range) -> MetricGrid:
    x, y, z = grid.origin
    origin = x + columns.start * grid.voxel, y + rows.start * grid.voxel, z
    return MetricGrid(origin, (grid.shape[0], len(rows), len(columns)), grid.voxel)
