"""An occupancy volume that is produced in tiles, and may be too large for memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from deep_forest_core.flight import Flight
from deep_forest_core.grid import MetricGrid
from deep_forest_core.io.volume_file import (
    VolumeArrays,
    open_volume,
    read_attributes,
    read_grid,
    write_volume,
)
from deep_forest_core.io.volume_schema import CHUNK_SHAPE, VOLUME_VARIABLES
from deep_forest_core.progress import create_progress_bar
from deep_forest_core.volume.dense import Volume, format_volume_summary

_READ_TILE_SIZE_VOXELS = 4 * CHUNK_SHAPE[-1]
# A tall volume has narrower tiles. The allocator reuses arrays of this size without page faults.
_MAX_READ_TILE_VOXELS = 8_000_000


@dataclass(frozen=True, eq=False)
class TiledVolume:
    """A volume whose tiles are computed or read on demand.

    Attributes:
        grid: The grid of the whole volume.
        attributes: The metadata that the file stores.
        tile_factory: A function that returns a new iterable of volumes on subgrids of `grid`.
            Voxels outside all tiles are unknown.
        flight: The flight as it was mapped, if it was mapped in this process.
        progress_description: The label of the progress bar of an iteration over the tiles.
    """

    grid: MetricGrid
    attributes: dict[str, Any]
    tile_factory: Callable[[], Iterable[Volume]]
    flight: Flight | None = None
    progress_description: str = "Predicting columns"

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open `volume.nc`, the directory that contains it, or a scene's `labels.nc`.

        Raises:
            InputError: The file is not a volume of a supported version.
        """
        file_path = Path(path, "volume.nc") if Path(path).is_dir() else Path(path)
        with open_volume(file_path) as dataset:
            grid = read_grid(dataset)
            attributes = read_attributes(dataset)
        absolute_path = file_path.absolute()

        def read_tiles() -> Iterator[Volume]:
            chunk_size = CHUNK_SHAPE[-1]
            chunk_count = max(math.isqrt(_MAX_READ_TILE_VOXELS // grid.shape[0]) // chunk_size, 1)
            tile_size_m = min(chunk_count * chunk_size, _READ_TILE_SIZE_VOXELS) * grid.voxel
            with open_volume(absolute_path) as dataset:
                for _, tile_grid in grid.iterate_tiles(tile_size_m, grid.origin[:2]):
                    yield Volume.from_dataset(dataset, tile_grid)

        return cls(grid, attributes, read_tiles, progress_description="Reading columns")

    @property
    def tiles(self) -> Iterator[Volume]:
        """A new iterator over the tiles. Every iteration computes or reads them again."""
        column_count = math.prod(self.grid.shape[1:])
        with create_progress_bar(self.progress_description, column_count) as progress_bar:
            for tile in self.tile_factory():
                yield tile
                progress_bar.update(math.prod(tile.grid.shape[1:]))

    def to_volume(self) -> Volume:
        """Assemble all tiles in memory.

        Raises:
            LimitExceededError: The grid has more than `MAX_VOXELS` voxels.
        """
        grid = self.grid.check_memory_limit()
        arrays: dict[str, Any] = {}
        for tile in self.tiles:
            for name, values in tile.arrays.items():
                spec = VOLUME_VARIABLES[name]
                if name not in arrays:
                    shape = spec.get_shape(grid.shape, values)
                    arrays[name] = np.full(shape, spec.fill_value, spec.dtype)
                if (missing_layer_count := len(values) - len(arrays[name])) > 0:
                    padding = [(0, missing_layer_count)] + [(0, 0)] * (values.ndim - 1)
                    arrays[name] = np.pad(arrays[name], padding, constant_values=spec.fill_value)
                arrays[name][spec.select_slices(grid.get_slices(tile.grid), values)] = values
        return Volume(grid, attributes=self.attributes, **arrays)

    def save(self, path: str | Path) -> str:
        """Write the volume atomically as NetCDF-4, holding one tile in memory at a time.

        Returns:
            One line with the number of occupied voxels and the bounds.

        Raises:
            OutputError: The file cannot be written, or `path` is a file of another format.
        """
        occupied_counts = []

        def iterate_tile_arrays() -> Iterator[tuple[MetricGrid, VolumeArrays]]:
            for tile in self.tiles:
                occupied_counts.append(tile.count_occupied_voxels())
                yield tile.grid, tile.arrays

        write_volume(self.grid, self.attributes, iterate_tile_arrays(), Path(path))
        return format_volume_summary(self.grid, sum(occupied_counts))
