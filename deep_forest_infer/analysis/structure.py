"""Forest structure of a volume: raster maps, the vertical profile and summary metrics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tabulate import tabulate

from deep_forest_core.constants import VOXEL_SIZE_M
from deep_forest_core.grid import MetricGrid
from deep_forest_core.io.volume_schema import LayerQuantity
from deep_forest_core.volume.column_statistics import (
    LAYER_THICKNESS_M,
    MAX_LAYER_COUNT,
    ColumnStatistics,
)
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.analysis.calibration import describe_calibration, describe_terrain
from deep_forest_infer.analysis.heights import add_height_maps, get_canopy_height
from deep_forest_infer.analysis.observation import (
    Observation,
    compute_known_mask,
    divide_or_nan,
    format_percentage,
)

COVER_HEIGHT_M = 2.0  # lidR's `th`.
HEIGHT_PERCENTILES = (25, 50, 75, 95)
OBSERVED_LABEL = "Observed"

_MIN_LAYER_VOLUME_M3 = 1e-4  # A smaller known volume is a rounding error.


@dataclass(frozen=True, eq=False)
class VerticalProfile:
    """Statistics per layer above the ground, each an array of shape (layer,).

    The first two statistics exclude the unknown voxels below the canopy top.

    Attributes:
        height_m: Height of the layer's centre above the ground.
        occupied_fraction: Fraction of the layer's voxels that are occupied.
        plant_area_density: Mean plant area density in m²/m³; NaN if the volume has none.
        seen_fraction: Fraction of the voxels below the canopy top that matched rays reach;
            NaN if the volume has no `seen` variable.
    """

    height_m: np.ndarray
    occupied_fraction: np.ndarray
    plant_area_density: np.ndarray
    seen_fraction: np.ndarray


class ForestStructure:
    """Accumulates the structure of a volume, one tile at a time.

    The profile and the metrics include only the known columns, at their original voxel size. Each
    map is a float32 array of shape (y, x), NaN where unknown.

    Attributes:
        grid: Grid of the whole volume.
        canopy_height: Canopy height above the ground, in metres.
        ground: The ground's z coordinate, in metres.
        cover: The fraction of the column's known part with a canopy above `COVER_HEIGHT_M`.
        plant_area_index: Plant area per ground area, in m²/m².
        view_counts: Largest number of views that cover any voxel of the column.
        photographed_mask: Boolean (y, x) mask of the photographed columns, known or not.
        layer_thickness_m: Thickness of a profile layer. It is at least one voxel if the volume
            has no statistics of its original columns.
    """

    def __init__(self, grid: MetricGrid) -> None:
        """Create the structure of a volume on `grid` in which every column is unknown."""
        self.grid = grid
        self.canopy_height = np.full(grid.shape[1:], np.nan, np.float32)
        self.ground = self.canopy_height.copy()
        self.cover = self.canopy_height.copy()
        self.plant_area_index = self.canopy_height.copy()
        self.view_counts = self.canopy_height.copy()
        self.photographed_mask = np.zeros(grid.shape[1:], bool)
        self.layer_thickness_m = max(LAYER_THICKNESS_M, grid.voxel)
        self._known_height_tiles = [np.empty(0, np.float32)]
        self._known_view_count_tiles = [np.empty(0, np.float32)]
        self._photographed_area_m2 = self._known_area_m2 = 0.0
        self._layer_totals = np.zeros((MAX_LAYER_COUNT, len(LayerQuantity)))

    @classmethod
    def from_tiles(cls, grid: MetricGrid, tiles: Iterable[Volume]) -> Self:
        """Compute the structure of the volume on `grid` that consists of `tiles`."""
        structure = cls(grid)
        for tile in tiles:
            structure.add_tile(tile)
        return structure

    @property
    def known_mask(self) -> np.ndarray:
        """Boolean (y, x) mask of the known columns."""
        return np.asarray(np.isfinite(self.cover))

    @property
    def unknown_mask(self) -> np.ndarray:
        """Boolean (y, x) mask of the columns that are photographed but not known."""
        return np.asarray(self.photographed_mask & ~self.known_mask)

    @property
    def observation(self) -> Observation:
        """How much of the volume was observed."""
        canopy, unknown_canopy, seen_canopy, occupied, seen_occupied, _ = self._layer_totals.sum(0)
        return Observation(
            photographed_area_m2=self._photographed_area_m2,
            known_area_m2=self._known_area_m2,
            canopy_known_fraction=1 - divide_or_nan(unknown_canopy, canopy),
            canopy_seen_fraction=divide_or_nan(seen_canopy, canopy),
            occupied_seen_fraction=divide_or_nan(seen_occupied, occupied),
        )

    def add_tile(self, tile: Volume) -> None:
        """Accumulate a tile that spans the grid's full height and overlaps no earlier tile."""
        known_mask = compute_known_mask(tile)
        self._update_maps(tile, known_mask)
        if statistics := tile.column_statistics:
            self.layer_thickness_m = LAYER_THICKNESS_M
            layer_totals = np.nansum(statistics.layer_totals[..., known_mask], axis=2, dtype=float)
        else:
            statistics = add_height_maps(tile).compute_column_statistics(
                layer_thickness_m=self.layer_thickness_m, merges_columns=True
            )
            layer_totals = statistics.layer_totals[..., 0, 0]
        self._layer_totals[: len(layer_totals)] += layer_totals
        if tile.plant_area_density is None:
            self._layer_totals[:, LayerQuantity.PLANT_AREA] = np.nan
        if tile.seen is None:
            self._layer_totals[:, [LayerQuantity.SEEN_CANOPY, LayerQuantity.SEEN_OCCUPIED]] = np.nan
        is_known_sample = np.isfinite(statistics.canopy_samples) & known_mask
        self._known_height_tiles.append(statistics.canopy_samples[is_known_sample])
        self._known_view_count_tiles.append(statistics.view_samples[is_known_sample])
        self._photographed_area_m2 += float(np.nansum(statistics.photographed_area, dtype=float))
        self._known_area_m2 += float(np.nansum(statistics.known_area[known_mask], dtype=float))

    def compute_median_view_count(self) -> float | None:
        """Return the median of the known columns' largest view counts, if any column is known."""
        view_counts = np.concatenate(self._known_view_count_tiles)
        return float(np.median(view_counts)) if view_counts.size else None

    def compute_profile(self) -> VerticalProfile:
        """Compute the vertical profile, from the ground up to the highest vegetation."""
        return compute_vertical_profile(
            self._layer_totals, self._known_area_m2, self.layer_thickness_m
        )

    def compute_metrics(self) -> dict[str, float]:
        """Return `compute_structure_metrics` of the known columns."""
        heights = np.concatenate(self._known_height_tiles)
        return compute_structure_metrics(
            heights, self._layer_totals, self._known_area_m2, self.layer_thickness_m
        )

    def format_metrics(self) -> dict[str, str]:
        """Return the summary metrics as text for users, by label."""
        metrics = self.compute_metrics()
        observation = self.observation
        if not metrics:
            return {OBSERVED_LABEL: observation.format_area()}
        percentiles = ", ".join(
            f"{percentile} % below {metrics[f'zq{percentile}']:.1f} m"
            for percentile in HEIGHT_PERCENTILES
        )
        plant_area_index = "not available" if np.isnan(metrics["pai"]) else f"{metrics['pai']:.2f}"
        if observation.canopy_known_fraction < 1 and not np.isnan(metrics["pai"]):
            known_percentage = format_percentage(observation.canopy_known_fraction)
            plant_area_index += f", from the {known_percentage} of the canopy that is known"
        diversity = f"{metrics['fhd']:.2f}"
        if not np.isnan(metrics["entropy"]):
            diversity += f" (normalized entropy {metrics['entropy']:.2f})"
        return {
            OBSERVED_LABEL: observation.format_area(),
            "Visibility": observation.format_visibility() or "not available",
            "Area": f"{metrics['area']:,.0f} m² of known columns, which the metrics describe",
            "Cover": f"{metrics['pzabove2']:.0f} % of the known area has vegetation above "
            f"{COVER_HEIGHT_M:g} m",
            "Canopy height": f"{percentiles}; maximum {metrics['zmax']:.1f} m",
            "Plant area index": plant_area_index,
            "Foliage height diversity": diversity,
        }

    def format_summary(self, attributes: Mapping[str, Any] | None = None) -> str:
        """Return a text table of the metrics, the calibration in `attributes` and any warning."""
        texts = {
            **self.format_metrics(),
            "Calibration": describe_calibration(attributes or {}),
            "Terrain": describe_terrain(attributes or {}),
            "Warning": self.observation.format_warning(),
        }
        rows = [(f"{label}:", text) for label, text in texts.items() if text]
        return tabulate(rows, tablefmt="plain", disable_numparse=True)

    def _update_maps(self, tile: Volume, known_mask: np.ndarray) -> None:
        window = self.grid.get_slices(tile.grid)[1:]
        self.canopy_height[window] = get_canopy_height(tile)
        self.view_counts[window] = tile.views.max(axis=0)
        self.photographed_mask[window] = tile.compute_photographed_mask() | known_mask
        if tile.ground is not None:
            self.ground[window] = tile.ground
        cover = self.canopy_height[window] > COVER_HEIGHT_M
        plant_area_index = None
        # A smaller voxel repeats the original values, and may contain no original column's centre.
        if tile.grid.voxel > VOXEL_SIZE_M and (statistics := tile.column_statistics):
            cover, plant_area_index = _compute_mean_maps(statistics)
        self.cover[window] = np.where(known_mask, cover, np.nan)
        if tile.plant_area_density is not None and known_mask.any():
            if plant_area_index is None:
                plant_area_index = np.fmax(tile.plant_area_density, 0).sum(axis=0) * tile.grid.voxel
            self.plant_area_index[window] = np.where(known_mask, plant_area_index, np.nan)


def compute_vertical_profile(
    layer_totals: np.ndarray, known_area_m2: float, layer_thickness_m: float
) -> VerticalProfile:
    """Compute the profile of columns with the (layer, quantity) totals of each `LayerQuantity`."""
    is_used = layer_totals[:, [LayerQuantity.CANOPY, LayerQuantity.OCCUPIED]].any(axis=1)
    layer_count = int(np.flatnonzero(is_used).max(initial=0)) + 1
    totals = layer_totals[:layer_count].T
    canopy, unknown_canopy, seen_canopy, occupied, _, plant_area = totals
    known_volumes_m3 = known_area_m2 * layer_thickness_m - unknown_canopy
    known_volumes_m3[known_volumes_m3 < _MIN_LAYER_VOLUME_M3] = np.nan
    return VerticalProfile(
        height_m=(np.arange(layer_count) + 0.5) * layer_thickness_m,
        occupied_fraction=occupied / known_volumes_m3,
        plant_area_density=plant_area / known_volumes_m3,
        seen_fraction=seen_canopy / np.where(canopy > 0, canopy, np.nan),
    )


def compute_structure_metrics(
    heights: np.ndarray, layer_totals: np.ndarray, known_area_m2: float, layer_thickness_m: float
) -> dict[str, float]:
    """Compute the summary metrics, treating each column's top as a lidar first return.

    Args:
        heights: The (column,) canopy heights of the known columns, in metres.
        layer_totals: Their (layer, quantity) totals of each `LayerQuantity`.
        known_area_m2: Their area.
        layer_thickness_m: The thickness of a layer.

    Returns:
        lidR's `pzabove2` (%), `zq25`, `zq50`, `zq75`, `zq95`, `zmax` (m) and `entropy`, as well
        as `area` (m²), `pai` (plant area index) and `fhd` (foliage height diversity). The
        dictionary is empty if no column is known.
    """
    if not heights.size:
        return {}
    profile = compute_vertical_profile(layer_totals, known_area_m2, layer_thickness_m)
    foliage = profile.plant_area_density
    if np.isnan(foliage).all():
        foliage = profile.occupied_fraction
    proportions = foliage[foliage > 0] / np.nansum(foliage)
    # A thicker layer counts as several of the standard thickness, with equal shares.
    sublayer_count = layer_thickness_m / LAYER_THICKNESS_M
    diversity = abs(float((proportions * np.log(proportions / sublayer_count)).sum()))
    layer_count = len(foliage) * sublayer_count
    plant_area_m2 = float(layer_totals[:, LayerQuantity.PLANT_AREA].sum())
    quantiles = zip(HEIGHT_PERCENTILES, np.percentile(heights, HEIGHT_PERCENTILES), strict=True)
    return {
        "area": known_area_m2,
        "pzabove2": 100 * float((heights > COVER_HEIGHT_M).mean()),
        **{f"zq{percentile}": float(height) for percentile, height in quantiles},
        "zmax": float(heights.max()),
        "pai": plant_area_m2 / known_area_m2,
        "fhd": diversity,
        "entropy": diversity / np.log(layer_count) if layer_count > 1 else np.nan,
    }


def format_metric_rows(structures: Iterable[ForestStructure]) -> dict[str, list[str]]:
    """Return a table with one row per label of the first structure and one cell per structure."""
    columns = [structure.format_metrics() for structure in structures]
    return {label: [column.get(label, "") for column in columns] for label in columns[0]}


def _compute_mean_maps(statistics: ColumnStatistics) -> tuple[np.ndarray, np.ndarray]:
    """Return the (y, x) cover and plant area index of the known original columns, or NaN."""
    samples = statistics.canopy_samples
    plant_areas_m2 = np.nansum(statistics.layer_totals[:, LayerQuantity.PLANT_AREA], axis=0)
    with np.errstate(invalid="ignore"):
        cover = (samples > COVER_HEIGHT_M).sum(axis=0) / np.isfinite(samples).sum(axis=0)
        return cover, plant_areas_m2 / statistics.known_area
