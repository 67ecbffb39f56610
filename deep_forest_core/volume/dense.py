"""An occupancy volume that is held in memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from deep_forest_core.grid import MetricGrid
from deep_forest_core.io.volume_schema import COLUMN_STATISTICS, VOLUME_VARIABLES, LayerQuantity
from deep_forest_core.volume.column_statistics import (
    LAYER_THICKNESS_M,
    MAX_LAYER_COUNT,
    ColumnStatistics,
    is_same_voxel_size,
)
from deep_forest_core.volume.pooling import pool_to_grid

# xarray is slow to import, so the methods that need io.volume_file import it themselves.
if TYPE_CHECKING:
    import xarray as xr

OCCUPANCY_THRESHOLD = 0.5
"""A voxel is occupied if its occupancy is above this probability."""

MIN_VIEWS = 2
"""A voxel that fewer views cover is unknown."""


@dataclass(frozen=True, eq=False)
class Volume:
    """Vegetation on a metric grid. All arrays except `views` are NaN where they are unknown.

    Attributes:
        grid: The voxel grid.
        occupancy: The (z, y, x) probability of vegetation.
        views: The (z, y, x) number of views that cover each voxel.
        attributes: The metadata that the file stores, such as `model` and `frame`.
        seen: The (z, y, x) number of views whose matched rays reach each voxel.
        plant_area_density: The (z, y, x) plant area per volume, in m²/m³.
        ground: The (y, x) z coordinate of the ground, in metres.
        canopy_height: The (y, x) height of the highest plant above the ground, in metres.
        voxel_reflectance: The (band, z, y, x) linear image value of the rays that end in each
            voxel, from 0 to 1. The attribute `bands` names the bands.
        trust: The (y, x) fraction of the held-out views' local contrast that the model predicts.
        canopy_samples: The (sample, y, x) canopy heights of the original columns whose centres
            are in each column, padded with NaN. This array and the following ones are present
            only if the voxel size was changed.
        view_samples: The largest view count of each of those columns.
        known_area: The (y, x) area of those that are known, in m².
        photographed_area: The (y, x) area of those that are photographed, in m².
        layer_totals: The (layer, quantity, y, x) totals of each `LayerQuantity` in the known ones,
            for each `LAYER_THICKNESS_M` above the ground. NaN counts as 0.
    """

    grid: MetricGrid
    occupancy: np.ndarray
    views: np.ndarray
    attributes: dict[str, Any] = field(default_factory=dict)
    seen: np.ndarray | None = None
    plant_area_density: np.ndarray | None = None
    ground: np.ndarray | None = None
    canopy_height: np.ndarray | None = None
    voxel_reflectance: np.ndarray | None = None
    trust: np.ndarray | None = None
    canopy_samples: np.ndarray | None = None
    view_samples: np.ndarray | None = None
    known_area: np.ndarray | None = None
    photographed_area: np.ndarray | None = None
    layer_totals: np.ndarray | None = None

    @classmethod
    def load(cls, path: str | Path, names: Iterable[str] = VOLUME_VARIABLES) -> Self:
        """Read `volume.nc`, or the ground-truth volume in a scene's `labels.nc`.

        Args:
            path: The file.
            names: The optional arrays to read if the file has them. `occupancy` and `views` are
                always read.

        Raises:
            InputError: The file is not a volume of a supported version.
        """
        from deep_forest_core.io.volume_file import open_volume

        with open_volume(Path(path)) as dataset:
            return cls.from_dataset(dataset, names=names)

    @classmethod
    def from_dataset(
        cls,
        dataset: "xr.Dataset",
        grid: MetricGrid | None = None,
        names: Iterable[str] = VOLUME_VARIABLES,
    ) -> Self:
        """Read an open volume file, or only its subgrid `grid`. `names` is as for `load`."""
        from deep_forest_core.io.volume_file import read_arrays, read_attributes, read_grid
        from deep_forest_core.io.volume_layout import normalize_layout

        dataset = normalize_layout(dataset)
        grid = grid or read_grid(dataset)
        arrays = read_arrays(dataset, grid, {"occupancy", "views", *names})
        return cls(grid, attributes=read_attributes(dataset), **arrays)

    @property
    def arrays(self) -> dict[str, Any]:
        """The arrays that are present, keyed by name."""
        arrays = {name: getattr(self, name) for name in VOLUME_VARIABLES}
        return {name: values for name, values in arrays.items() if values is not None}

    @property
    def column_statistics(self) -> ColumnStatistics | None:
        """The statistics of the original columns, if all of their arrays are present."""
        arrays = [getattr(self, name) for name in COLUMN_STATISTICS]
        return None if any(values is None for values in arrays) else ColumnStatistics(*arrays)

    def count_occupied_voxels(self) -> int:
        """Return the number of voxels whose occupancy is above `OCCUPANCY_THRESHOLD`."""
        return int(np.count_nonzero(self.occupancy > OCCUPANCY_THRESHOLD))

    def get_occupied_points(self) -> np.ndarray:
        """Return an (n, 4) array of x, y, z and occupancy, with one row per occupied voxel."""
        z, y, x = np.nonzero(self.occupancy > OCCUPANCY_THRESHOLD)
        columns = self.grid.x[x], self.grid.y[y], self.grid.heights[z], self.occupancy[z, y, x]
        return np.stack(columns, axis=1)

    def compute_top_heights(self) -> np.ndarray:
        """Return the (y, x) z coordinate of each column's highest occupied voxel, or NaN."""
        is_occupied = self.occupancy > OCCUPANCY_THRESHOLD
        top_heights = self.grid.heights[::-1][is_occupied[::-1].argmax(axis=0)]
        return np.where(is_occupied.any(axis=0), top_heights, np.nan)

    def compute_photographed_mask(self) -> np.ndarray:
        """Return the (y, x) mask of the columns that are known or that `MIN_VIEWS` views cover.

        Coverage below the ground does not count, because view frustums widen with depth.
        """
        is_known = False if self.canopy_height is None else np.isfinite(self.canopy_height)
        is_photographed = (self.views.max(axis=0) >= MIN_VIEWS) | is_known
        if self.ground is not None:
            is_undecided = is_photographed & ~np.isnan(self.ground) & np.logical_not(is_known)
            layer_tops = self.grid.heights[:, None] + self.grid.voxel / 2
            is_covered = self.views[:, is_undecided] >= MIN_VIEWS
            is_covered &= layer_tops >= self.ground[is_undecided]
            is_photographed[is_undecided] = is_covered.any(axis=0)
        return np.asarray(is_photographed)

    def compute_column_statistics(
        self, *, layer_thickness_m: float = LAYER_THICKNESS_M, merges_columns: bool = False
    ) -> ColumnStatistics:
        """Compute the statistics of this volume's own voxels. It needs both height maps.

        Args:
            layer_thickness_m: The thickness of the layers of `layer_totals`.
            merges_columns: Sum `layer_totals` over y and x, whose sizes are then 1.
        """
        assert self.ground is not None
        assert self.canopy_height is not None
        known_mask = np.isfinite(self.ground + self.canopy_height)
        column_area_m2 = self.grid.voxel**2
        map_shape = (1, 1) if merges_columns else known_mask.shape
        column_indices = np.flatnonzero(known_mask) * (not merges_columns)
        ground = self.ground[known_mask].astype(float)
        max_height_m = (self.grid.heights[-1] - ground).max(initial=0)
        layer_count = min(int(max_height_m / layer_thickness_m) + 1, MAX_LAYER_COUNT)
        totals = np.zeros((len(LayerQuantity), layer_count * math.prod(map_shape)))
        canopy_height = self.canopy_height[known_mask]
        canopy_bottom = ground.min(initial=np.inf)
        canopy_top = (ground + canopy_height).max(initial=-np.inf) + self.grid.voxel
        for z_index, z in enumerate(self.grid.heights if ground.size else ()):
            if not (canopy_bottom < z < canopy_top or self._has_plants(z_index)):
                continue
            heights = z - ground
            layers = (heights / layer_thickness_m).clip(0, layer_count - 1).astype(int)
            indices = layers * math.prod(map_shape) + column_indices
            is_canopy = (heights > 0) & (heights <= canopy_height)
            for quantity, values in self._classify_voxels(z_index, known_mask, is_canopy).items():
                is_nonzero = values > 0
                np.add.at(totals[quantity], indices[is_nonzero], values[is_nonzero].astype(float))
        totals = totals.reshape(-1, layer_count, *map_shape).swapaxes(0, 1)
        used_layer_count = np.flatnonzero(totals.any(axis=(1, 2, 3))).max(initial=0) + 1
        return ColumnStatistics(
            canopy_samples=np.where(known_mask, self.canopy_height, np.nan)[None],
            view_samples=np.where(known_mask, self.views.max(axis=0), np.float32(np.nan))[None],
            known_area=known_mask * column_area_m2,
            photographed_area=self.compute_photographed_mask() * column_area_m2,
            layer_totals=totals[:used_layer_count] * self.grid.voxel**3,
        )

    def format_summary(self) -> str:
        """Return one line with the number of occupied voxels and the bounds."""
        return format_volume_summary(self.grid, self.count_occupied_voxels())

    def resample_to_grid(self, grid: MetricGrid) -> "Volume":
        """Return the volume on another grid, whose arrays may share memory with this volume's.

        A larger voxel takes the maximum or the mean of the voxels in it, as `VOLUME_VARIABLES`
        specifies. If the voxel size changes, a volume with both height maps keeps the statistics
        of its columns. Voxels outside this volume are unknown.
        """
        arrays: dict[str, Any] = {
            name: pool_to_grid(values, self.grid, grid, VOLUME_VARIABLES[name])
            for name, values in self.arrays.items()
            if name not in COLUMN_STATISTICS
        }
        if statistics := self._pool_column_statistics(grid):
            arrays |= statistics._asdict()
        return Volume(grid, attributes=self.attributes, **arrays)

    def to_dataset(self) -> "xr.Dataset":
        """Return the volume as an in-memory xarray dataset."""
        from deep_forest_core.io.volume_file import create_dataset

        return create_dataset(self.grid, self.attributes, self.arrays)

    def save(self, path: str | Path) -> None:
        """Write the volume atomically as NetCDF-4, or raise `OSError`."""
        from deep_forest_core.io.volume_file import write_volume

        write_volume(self.grid, self.attributes, [(self.grid, self.arrays)], Path(path))

    def _pool_column_statistics(self, grid: MetricGrid) -> ColumnStatistics | None:
        if statistics := self.column_statistics:
            return statistics.pool_to_grid(self.grid, grid)
        if self.ground is None or self.canopy_height is None or is_same_voxel_size(grid, self.grid):
            return None
        cropped = self.resample_to_grid(self.grid.crop_to_bounds(grid.bounds) or self.grid)
        return cropped.compute_column_statistics().pool_to_grid(cropped.grid, grid)

    def _has_plants(self, z_index: int) -> bool:
        density = self.plant_area_density
        has_plant_area = density is not None and (density[z_index] > 0).any()
        return bool(has_plant_area or (self.occupancy[z_index] > OCCUPANCY_THRESHOLD).any())

    def _classify_voxels(
        self, z_index: int, column_mask: np.ndarray, is_canopy: np.ndarray
    ) -> dict[LayerQuantity, np.ndarray]:
        """Return each available quantity per m³, for the voxels of `column_mask` at `z_index`."""
        occupancy = self.occupancy[z_index][column_mask]
        is_occupied = occupancy > OCCUPANCY_THRESHOLD
        values = {
            LayerQuantity.CANOPY: is_canopy,
            LayerQuantity.UNKNOWN_CANOPY: is_canopy & np.isnan(occupancy),
            LayerQuantity.OCCUPIED: is_occupied,
        }
        if self.seen is not None:
            is_seen = self.seen[z_index][column_mask] > 0
            values[LayerQuantity.SEEN_CANOPY] = is_canopy & is_seen
            values[LayerQuantity.SEEN_OCCUPIED] = is_occupied & is_seen
        if self.plant_area_density is not None:
            values[LayerQuantity.PLANT_AREA] = self.plant_area_density[z_index][column_mask]
        return values


def format_volume_summary(grid: MetricGrid, occupied_count: int) -> str:
    """Return one line with `occupied_count` and the bounds of `grid`."""
    ranges = ", ".join(
        f"{axis} {low:.10g} to {high:.10g}"
        for axis, low, high in zip("xyz", grid.bounds.minimum, grid.bounds.maximum, strict=True)
    )
    return f"{occupied_count:,} occupied voxels within {ranges} m"
