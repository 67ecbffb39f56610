"""Estimates the ground and the canopy top on coarse cells that span the whole search range."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy import ndimage

from deep_forest_core.compute.spill_store import release_heap
from deep_forest_core.errors import InsufficientCoverageError
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_core.progress import track_progress
from deep_forest_core.volume.dense import MIN_VIEWS, OCCUPANCY_THRESHOLD, Volume
from deep_forest_infer.model.tiling import Tile, split_into_tiles
from deep_forest_infer.model.unet.accumulation import EvidenceSource, accumulate_evidence
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.model.unet.network import CONTEXT_RADIUS, UNet, run_unet
from deep_forest_infer.model.unet.support import compute_surface_agreement
from deep_forest_infer.nn.arrays import Array, cast_array, download_tree, get_namespace, move_like
from deep_forest_infer.reconstruction.base import ViewDepth
from deep_forest_infer.reconstruction.dtm import DigitalTerrainModel
from deep_forest_infer.reconstruction.frustum_index import FrustumIndex
from deep_forest_infer.tasks.runner import Task, TaskRunner

CELL_SIZE_M = 1.0

_VERTICAL_MARGIN_M = 1.5  # How far a volume extends below the ground and above the plants.
_MAX_SEARCH_DEPTH_RATIO = 1.25  # Relative to the median of the views' search depths.
_TILE_ALIGNMENT_CELLS = 32
_CELL_WEIGHT = 2  # The terrain network keeps its features at full resolution.
# Voxels are predicted up to the highest cell with this probability of vegetation within the reach,
# and at least up to this height. The probability is low, so that a bare crown exceeds it.
_MIN_PLAUSIBLE_PROBABILITY = 0.1
_CROWN_REACH_CELLS = 2
_MIN_CEILING_HEIGHT_M = 5.0
_MIN_VEGETATION_PROBABILITY = 0.3  # A cell above this extends the volume.
# A column belongs to the scene if it has this fraction of the hits at the reference quantile,
# or if the wide-window surfaces agree this well.
_MIN_RELATIVE_HITS = 0.3
_REFERENCE_HITS_QUANTILE = 0.98
_MIN_SURFACE_AGREEMENT = 0.25
# The ground counts as detected if its uncertainty is below this limit at this quantile.
_MAX_DETECTED_UNCERTAINTY_CELLS = 1.0
_DETECTION_QUANTILE = 0.1
_MAX_VISIBLE_UNCERTAINTY_CELLS = 0.75  # For a column to measure the offset of a terrain model.
_MIN_UNCERTAINTY_CELLS = 0.5  # Limits the weight of one column in the smoothing.
_SMOOTHING_ITERATION_COUNT = 3
_MAX_UINT8 = 255


class _SmoothingPass(NamedTuple):
    sigma_cells: float
    regularization: float  # The weight that the data needs to bend the surface at this scale.


_SMOOTHING_PASSES = (
    _SmoothingPass(16.0, 1e-9),
    _SmoothingPass(6.0, 0.05),
    _SmoothingPass(2.5, 0.5),
    _SmoothingPass(1.0, 4.0),
)


class _ColumnStatistics(NamedTuple):
    """The (y, x) float32 summary of each column of cells. Heights are layer indices."""

    ground: np.ndarray
    ground_uncertainty: np.ndarray
    vegetation_top: np.ndarray
    coverage_top: np.ndarray
    hit_sum: np.ndarray
    surface_agreement: np.ndarray


class _CellVisibility(NamedTuple):
    """The (z, y, x) `views` and `seen` of the cells, rounded down to a saturating uint8."""

    views: np.ndarray
    seen: np.ndarray


@dataclass(frozen=True, eq=False)
class TerrainEstimate:
    """The default model's `TerrainMap`. Heights are z coordinates in metres.

    Attributes:
        cells: The coarse grid.
        ground: (y, x) heights, extrapolated smoothly beyond the covered area.
        canopy_top_z: (y, x) height of the highest plant; NaN where too few views cover a column.
        ground_detected: Whether any ground is visible. If not, all of `ground` is extrapolated.
        vegetation_probability: (z, y, x) uint8, in which 255 is 1.
        dtm: The user's terrain model, which overrides `ground` wherever it has a height.
        visible_ground: (y, x) unsmoothed heights; NaN where the ground is not located precisely.
        is_matched: (y, x) whether the views agree on a surface in a column.
        visibility: The view counts of the cells, if they were requested.
    """

    cells: MetricGrid
    ground: np.ndarray
    canopy_top_z: np.ndarray
    ground_detected: bool
    vegetation_probability: np.ndarray
    dtm: DigitalTerrainModel | None = None
    visible_ground: np.ndarray | float = np.nan
    is_matched: np.ndarray | bool = True
    visibility: _CellVisibility | None = None

    @property
    def covered_area_m2(self) -> float:
        """The area that enough views cover."""
        return float(np.isfinite(self.canopy_top_z).sum()) * CELL_SIZE_M**2

    def interpolate_ground(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Interpolate `ground` bilinearly at coordinates of equal shape."""
        indices = (y - self.cells.y[0]) / CELL_SIZE_M, (x - self.cells.x[0]) / CELL_SIZE_M
        return np.asarray(ndimage.map_coordinates(self.ground, indices, order=1, mode="nearest"))

    def sample_ground(self, grid: MetricGrid) -> np.ndarray:
        """Return the (y, x) ground under the columns of `grid`, from the DTM where it has one."""
        estimated_heights = self.interpolate_ground(*np.meshgrid(grid.x, grid.y))
        if self.dtm is None:
            return estimated_heights
        dtm_heights = self.dtm.sample_heights(grid)
        return np.where(np.isnan(dtm_heights), estimated_heights, dtm_heights)

    def create_preview_volume(self) -> Volume:
        """Return the cells within `compute_bounds`, in which only the canopy can be occupied.

        Without `visibility`, the volume has no `seen`, and its `views` is only 0 or 1.
        """
        cells = self.cells.crop_to_bounds(self.compute_bounds() or self.cells.bounds) or self.cells
        slices = self.cells.get_slices(cells)
        ground = self.ground[slices[1:]]
        canopy_top_z = self.canopy_top_z[slices[1:]]
        heights = cells.heights[:, None, None]
        is_in_canopy = (heights > ground) & (heights < canopy_top_z)
        occupancy = self.vegetation_probability[slices] / np.float32(255)
        occupancy[~is_in_canopy & (occupancy > OCCUPANCY_THRESHOLD)] = np.nan
        if self.visibility is None:
            return Volume(cells, occupancy, is_in_canopy.astype(np.uint16))
        views = self.visibility.views[slices].astype(np.uint16)
        occupancy[views < MIN_VIEWS] = np.nan
        is_known = (self.is_matched & np.isfinite(self.canopy_top_z))[slices[1:]]
        return Volume(
            cells,
            occupancy,
            views,
            {"ground_found": int(self.ground_detected or self.dtm is not None)},
            seen=self.visibility.seen[slices].astype(np.float32),
            ground=np.where(is_known, ground, np.nan).astype(np.float32),
            canopy_height=np.where(is_known, (canopy_top_z - ground).clip(0), np.nan).astype("f4"),
        )

    def apply_dtm(self, dtm: DigitalTerrainModel, crs: str = "") -> Self:
        """Return the estimate with its ground replaced wherever `dtm` has a height.

        Args:
            dtm: The terrain model. It is reprojected, and its vertical offset is removed.
            crs: The CRS of `cells`; empty for a local frame.

        Raises:
            InputError: `dtm` does not overlap the flight, or its offset cannot be measured.
        """
        is_covered = np.isfinite(self.canopy_top_z)
        dtm = replace(dtm, volume_crs=crs).fit_to_ground(
            self.cells,
            estimated_ground=np.where(is_covered, self.ground, np.nan),
            visible_ground=np.where(is_covered, self.visible_ground, np.nan),
        )
        dtm_heights = dtm.sample_heights(self.cells)
        overlap = is_covered & np.isfinite(dtm_heights)
        return replace(self, ground=np.where(overlap, dtm_heights, self.ground), dtm=dtm)

    def compute_bounds(self) -> Bounds | None:
        """Return the extent of the covered vegetation, or None if nothing is covered."""
        rows, columns = np.nonzero(np.isfinite(self.canopy_top_z))
        if not rows.size:
            return None
        ground = self.ground[rows, columns]
        top = np.fmax(self.canopy_top_z[rows, columns], ground).max()
        minimum = np.array([self.cells.x[columns.min()], self.cells.y[rows.min()], ground.min()])
        maximum = np.array([self.cells.x[columns.max()], self.cells.y[rows.max()], top])
        margin = np.array([CELL_SIZE_M, CELL_SIZE_M, _VERTICAL_MARGIN_M])
        return Bounds.from_corners(minimum - margin, maximum + margin)

    def compute_z_range(self, tile: MetricGrid) -> tuple[float, float] | None:
        """Return the heights between which `tile` can hold plants; None if it is not covered."""
        cells = self.cells.crop_to_footprint(tile)
        if cells is None:
            return None
        slices = self.cells.get_slices(cells)[1:]
        is_covered = np.isfinite(self.canopy_top_z[slices])
        if not is_covered.any():
            return None
        bottom, top = (
            self.ground[slices][is_covered].min(),
            self._ceiling_z[slices][is_covered].max(),
        )
        return float(bottom - _VERTICAL_MARGIN_M), float(top + _VERTICAL_MARGIN_M)

    @cached_property
    def _ceiling_z(self) -> np.ndarray:
        """The (y, x) height above which no plant is plausible, in or beside each column."""
        ceiling_z = np.fmax(self.canopy_top_z, self.ground + _MIN_CEILING_HEIGHT_M)
        for z, probability in zip(self.cells.heights, self.vegetation_probability, strict=True):
            is_plausible = probability > _MIN_PLAUSIBLE_PROBABILITY * _MAX_UINT8
            np.maximum(ceiling_z, z + CELL_SIZE_M / 2, out=ceiling_z, where=is_plausible)
        return np.asarray(ndimage.maximum_filter(ceiling_z, 2 * _CROWN_REACH_CELLS + 1))


def compute_search_grid(view_depths: Sequence[ViewDepth]) -> MetricGrid:
    """Return the cells within which the depth estimator searched for surfaces."""
    # The limit keeps one badly matched view from extending the grid.
    median_depth = np.median([view_depth.far_depth for view_depth in view_depths])
    max_depth = float(_MAX_SEARCH_DEPTH_RATIO * median_depth)
    frustum_corners = [
        view_depth.compute_frustum_bounds(min(view_depth.far_depth, max_depth)).to_array()
        for view_depth in view_depths
    ]
    bounds = Bounds.from_points(np.array(frustum_corners))
    bottom = bounds.minimum.z
    top = max(view_depth.pose[2, 3] - view_depth.near_depth for view_depth in view_depths)
    bounds = bounds.with_z_range(bottom, max(top, bottom + CELL_SIZE_M))
    return MetricGrid.from_snapped_bounds(bounds, CELL_SIZE_M)


def predict_terrain(
    view_depths: Sequence[ViewDepth],
    network: UNet,
    evidence_source: EvidenceSource = accumulate_evidence,
    *,
    with_visibility: bool = True,
    runner: TaskRunner | None = None,
) -> TerrainEstimate:
    """Run the terrain network, and fit a smooth ground to its output.

    `with_visibility` also keeps the cells' view counts, which only a preview needs. With a
    `runner`, each tile is a task, whose `evidence_source` gets only the depth maps that reach it.

    Raises:
        InsufficientCoverageError: No column is covered by `MIN_VIEWS` views.
    """
    cells = compute_search_grid(view_depths)
    visibility = _CellVisibility(*np.zeros((2, *cells.shape), "u1")) if with_visibility else None
    columns, vegetation_probability = _predict_cells(
        view_depths, cells, network, evidence_source, visibility, runner
    )
    if not columns.hit_sum.any():
        raise InsufficientCoverageError(
            f"no part of the forest is visible in {MIN_VIEWS} or more views"
        )
    # Frustums widen with depth, so beside the flight they overlap only underground, without hits.
    reference_hits = np.quantile(columns.hit_sum[columns.hit_sum > 0], _REFERENCE_HITS_QUANTILE)
    is_matched = columns.hit_sum > _MIN_RELATIVE_HITS * reference_hits
    is_matched |= columns.surface_agreement > _MIN_SURFACE_AGREEMENT
    weights = is_matched / np.maximum(columns.ground_uncertainty, _MIN_UNCERTAINTY_CELLS) ** 4
    ground = _fit_smooth_surface(columns.ground, weights)
    # Without this limit, a slope would be extrapolated indefinitely.
    ground = ground.clip(ground[is_matched].min(), ground[is_matched].max())
    # The third highest of 3 × 3 columns keeps crown tops, and removes isolated false matches.
    vegetation_top = ndimage.rank_filter(is_matched * columns.vegetation_top, -3, 3)
    is_covered = columns.coverage_top > ground + 1
    canopy_top = np.where(is_covered, np.maximum(vegetation_top, ground), np.nan)
    if np.isnan(canopy_top).all():
        raise InsufficientCoverageError(
            f"no part of the ground is visible in {MIN_VIEWS} or more views"
        )
    uncertainty = np.quantile(columns.ground_uncertainty[is_matched], _DETECTION_QUANTILE)
    is_visible = is_matched & (columns.ground_uncertainty < _MAX_VISIBLE_UNCERTAINTY_CELLS)
    visible_ground = np.where(is_visible, columns.ground.astype(float), np.nan)
    return TerrainEstimate(
        cells,
        ground=cells.heights[0] + CELL_SIZE_M * ground,
        canopy_top_z=cells.heights[0] + CELL_SIZE_M * canopy_top.astype(float),
        ground_detected=bool(uncertainty < _MAX_DETECTED_UNCERTAINTY_CELLS),
        vegetation_probability=vegetation_probability,
        visible_ground=cells.heights[0] + CELL_SIZE_M * visible_ground,
        is_matched=is_matched,
        visibility=visibility,
    )


def _predict_cells(
    view_depths: Sequence[ViewDepth],
    cells: MetricGrid,
    network: UNet,
    evidence_source: EvidenceSource,
    visibility: _CellVisibility | None,
    runner: TaskRunner | None,
) -> tuple[_ColumnStatistics, np.ndarray]:
    """Return the column statistics and the uint8 vegetation probability, and fill `visibility`."""
    statistics = np.zeros((len(_ColumnStatistics._fields), *cells.shape[1:]), np.float32)
    vegetation_probability = np.zeros(cells.shape, np.uint8)
    frustum_index = FrustumIndex(view_depths)

    def get_context_grid(tile: MetricGrid) -> MetricGrid | None:
        if not frustum_index.select_views(tile.bounds):
            return None
        return cells.crop_to_bounds(tile.pad_voxels(CONTEXT_RADIUS).bounds)

    def create_task(tile: Tile) -> Task[list[np.ndarray]]:
        depths = frustum_index.select_views(tile.context_grid.bounds) if runner else view_depths
        arguments = network, evidence_source, depths, tile, visibility is not None
        return Task(partial(_predict_tile, *arguments), key=("terrain", tile))

    tiles = list(
        split_into_tiles(cells, get_context_grid, _TILE_ALIGNMENT_CELLS, voxel_weight=_CELL_WEIGHT)
    )
    results = (runner or TaskRunner()).map_tasks(map(create_task, tiles))
    targets: list[np.ndarray] = [statistics, vegetation_probability, *(visibility or ())]
    for tile, arrays in zip(
        tiles, track_progress(results, "Finding the ground", len(tiles)), strict=True
    ):
        for target, values in zip(targets, arrays, strict=True):
            target[:, *cells.get_slices(tile.grid)[1:]] = values
    return _ColumnStatistics(*statistics), vegetation_probability


def _predict_tile(
    network: UNet,
    evidence_source: EvidenceSource,
    view_depths: Sequence[ViewDepth],
    tile: Tile,
    with_visibility: bool,
) -> list[np.ndarray]:
    """Return one tile's part of each array that `_predict_cells` fills."""
    release_heap()
    evidence = evidence_source(view_depths, tile.context_grid, None)
    ground_logits, vegetation_logits = run_unet(network, evidence).unbind(-1)
    is_known = evidence.view_counts >= MIN_VIEWS
    probability = move_like(vegetation_logits.sigmoid(), is_known) * is_known
    columns = _summarize_columns(move_like(ground_logits, is_known), probability, evidence)
    arrays = [columns, cast_array(255 * probability, "uint8")]
    if with_visibility:
        counts = evidence.view_counts, evidence.count_matched_views()
        arrays += [values.clip(max=_MAX_UINT8) for values in counts]
    slices = tile.context_grid.get_slices(tile.grid)[1:]
    return [values[:, *slices].copy() for values in download_tree(arrays)]


def _summarize_columns(ground_logits: Array, vegetation: Array, evidence: Evidence) -> Array:
    """Return the fields of `_ColumnStatistics` as one (field, y, x) array.

    On the host this uses NumPy, because torch's sums would depend on the thread count.
    """
    xp = get_namespace(vegetation)
    layers = move_like(np.arange(len(vegetation), dtype=np.float32)[:, None, None], vegetation)
    ground_probability = xp.exp(ground_logits - xp.amax(ground_logits, axis=0))
    ground_probability /= ground_probability.sum(axis=0)
    median_layer = (ground_probability.cumsum(axis=0) < 0.5).sum(axis=0, dtype=xp.float32)
    peak = ground_probability * (abs(layers - median_layer) <= 1)
    ground = (peak * layers).sum(axis=0) / peak.sum(axis=0).clip(1e-9)
    ground_uncertainty = (ground_probability * abs(layers - ground)).sum(axis=0)
    is_known = evidence.view_counts >= MIN_VIEWS
    vegetation_top = xp.amax((vegetation > _MIN_VEGETATION_PROBABILITY) * (layers + 0.5), axis=0)
    coverage_top = xp.amax(is_known * (layers + 1), axis=0)
    hit_sum = (is_known * evidence.decode_fraction("eighth_hits")).sum(axis=0)
    agreement = xp.amax(is_known * compute_surface_agreement(evidence), axis=0)
    return xp.stack([ground, ground_uncertainty, vegetation_top, coverage_top, hit_sum, agreement])


def _fit_smooth_surface(heights: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit the residual at decreasing scales, wherever the weights support that scale."""
    surface = np.full(heights.shape, np.average(heights, weights=weights), np.float32)
    for sigma, regularization in _SMOOTHING_PASSES:
        # Iterating continues a slope into the gaps, and reduces the weight of outliers.
        for _ in range(_SMOOTHING_ITERATION_COUNT):
            residual = heights - surface
            robust_weights = weights / (1 + (residual / sigma) ** 2)
            terms = np.dstack([robust_weights * residual, robust_weights])
            sums = cv2.GaussianBlur(terms, (0, 0), sigma)
            surface += sums[..., 0] / (sums[..., 1] + regularization)
    return surface.astype(float)
