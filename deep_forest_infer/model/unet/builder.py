"""Builds the default model's input, offline at once or during a flight in bounded steps."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_core.compute.spill_store import SpillStore
from deep_forest_core.compute.threads import THREAD_COUNT
from deep_forest_core.errors import InputError
from deep_forest_core.flight import Flight
from deep_forest_core.frames import LOCAL_FRAME, WorldFrame
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_infer.model.tiling import fits_in_tile
from deep_forest_infer.model.unet.color_features import create_color_encoder
from deep_forest_infer.model.unet.incremental import IncrementalRayCounts
from deep_forest_infer.model.unet.input import EvidencePredictor
from deep_forest_infer.model.unet.network import UNetNetworks
from deep_forest_infer.model.unet.offline import OfflineUNetInput
from deep_forest_infer.model.unet.terrain import (
    TerrainEstimate,
    compute_search_grid,
    predict_terrain,
)
from deep_forest_infer.model.unet.tile_cache import CachedRegion, IncrementalUNetInput, RegionKey
from deep_forest_infer.options import MappingOptions
from deep_forest_infer.reconstruction.base import DepthEstimator, ViewDepth, compute_frustum_bounds
from deep_forest_infer.reconstruction.dtm import DigitalTerrainModel
from deep_forest_infer.reconstruction.plane_sweep.features import FeatureNetwork
from deep_forest_infer.reconstruction.registry import create_depth_estimator
from deep_forest_infer.tasks.runner import TaskRunner

logger = logging.getLogger(__name__)

# The number of newest views excluded from speculative matching, because their neighbour sets
# can still change.
_UNSTABLE_VIEW_COUNT = 3
_COUNTED_VIEWS_PER_STEP = 4
# About 700 m each way. The terrain of a wider flight is estimated only at its end.
_MAX_PREVIEW_CELLS = 25_000_000


def create_estimator(
    feature_network: FeatureNetwork, *, poses_refined: bool = False
) -> DepthEstimator:
    """Return the model's depth estimator, whose results include the relative colours."""
    return create_depth_estimator(
        network=feature_network,
        poses_refined=poses_refined,
        appearance_encoder_factory=create_color_encoder,
    )


def build_offline_input(
    networks: UNetNetworks, flight: Flight, options: MappingOptions, runner: TaskRunner
) -> OfflineUNetInput:
    """Return the input that a `UNetInputBuilder` would build; see `DistributableModel`."""
    estimator = create_estimator(networks.features, poses_refined=flight.is_refined)
    view_depths = estimator.match_flight(flight.views, runner)
    terrain = predict_terrain(view_depths, networks.terrain, with_visibility=False, runner=runner)
    if options.terrain:
        dtm = DigitalTerrainModel(options.terrain, options.terrain_offset)
        terrain = terrain.apply_dtm(dtm, flight.frame.crs)
    _warn_of_hidden_ground(terrain)
    return OfflineUNetInput(view_depths, terrain, flight.frame, runner=runner)


def _warn_of_hidden_ground(terrain: TerrainEstimate) -> None:
    if not (terrain.dtm or terrain.ground_detected):
        logger.warning(
            "No ground is visible in the images. The ground, the canopy height and low "
            "vegetation may be wrong by many metres; pass --terrain if you have a DTM."
        )


@dataclass
class _WorldCache:
    """The work done in the volume's frame, which is discarded when the georeference changes.

    Attributes:
        finalized_depths: The finalized view depths that have been transformed so far.
        terrain: The last terrain estimate.
        terrain_depths: The deferred and then the finalized view depths at that time.
        counted_state: The numbers of views and of `terrain_depths` when counting last caught up.
        tiled_view_count: The number of `terrain_depths` when no region was left to predict.
    """

    cell_counts: IncrementalRayCounts = field(default_factory=IncrementalRayCounts)
    voxel_counts: IncrementalRayCounts = field(default_factory=IncrementalRayCounts)
    regions: dict[RegionKey, CachedRegion] = field(default_factory=dict)
    spill_store: SpillStore = field(default_factory=SpillStore)
    finalized_depths: list[ViewDepth] = field(default_factory=list)
    terrain: TerrainEstimate | None = None
    terrain_depths: list[ViewDepth] = field(default_factory=list)
    counted_state: tuple[int, int] = (0, 0)
    tiled_view_count: int = 0


class UNetInputBuilder:
    """The default model's `IncrementalInputBuilder`. It does not keep the images.

    Views are matched in their own frame, so a new georeference does not invalidate the depth maps.

    Args:
        networks: The model's networks.
        predict: Runs the voxel network, for the regions that are predicted during the flight.
        options: The mapping options.
    """

    def __init__(
        self, networks: UNetNetworks, predict: EvidencePredictor, options: MappingOptions
    ) -> None:
        self._networks = networks
        self._predict = predict
        self._options = options
        self._dtm = (
            DigitalTerrainModel(options.terrain, options.terrain_offset)
            if options.terrain
            else None
        )
        self._estimator = create_estimator(networks.features)
        self._cameras_and_poses: list[tuple[Camera, np.ndarray]] = []
        self._bands: tuple[str, ...] = ()
        self._view_frame = LOCAL_FRAME
        self.set_georeference(LOCAL_FRAME)

    @property
    def terrain(self) -> TerrainEstimate | None:
        """The result of the last successful `update_terrain`."""
        return self._cache.terrain

    def add_views(self, flight: Flight) -> None:
        """Match the next views, in flight order and with z up.

        Raises:
            InputError: The bands differ from those of earlier views, or the scale is implausible.
        """
        first_view = flight.views[0]
        if not self._cameras_and_poses:
            self._bands = first_view.bands
            self._view_frame = flight.frame
            if flight.is_refined:
                self._estimator = create_estimator(self._networks.features, poses_refined=True)
        if first_view.bands != self._bands:
            raise InputError(
                f"{first_view.name} has the bands {first_view.bands}, "
                f"but earlier views have {self._bands}"
            )
        self._cameras_and_poses += [(view.camera, view.pose) for view in flight]
        self._estimator.add_views(flight.views)

    def set_georeference(self, georeference: WorldFrame) -> None:
        """Set the volume's frame. Rays are counted on its lattice, so counting starts again."""
        self._georeference = georeference
        self._cache = _WorldCache()

    def update_terrain(self) -> None:
        """Estimate the terrain from the depth maps that exist so far.

        Raises:
            InsufficientCoverageError: Too few views overlap so far.
            InputError: The user's terrain model does not fit the area covered so far.
        """
        finalized_count = len(self._estimator.finalized_view_depths)
        all_depths = self._transform_depths(
            self._estimator.finalized_view_depths + self._estimator.deferred_view_depths
        )
        # On a sparse flight most views await another strip. Their rays must not enter the cache.
        is_sparse = len(all_depths) > 2 * finalized_count
        view_depths = all_depths if is_sparse else all_depths[:finalized_count]
        if not view_depths:
            return
        cells = compute_search_grid(view_depths)
        if math.prod(cells.shape) > _MAX_PREVIEW_CELLS:
            return
        cache = self._cache
        cell_counts = IncrementalRayCounts()
        if not is_sparse:
            cell_counts = cache.cell_counts
            counted_cells = self._extend_to_frustums(cells, cell_counts)
            cell_counts.add_pending_depths(view_depths, counted_cells, len(view_depths))
        cache.terrain = self._estimate_terrain(view_depths, cell_counts)
        cache.terrain_depths = all_depths[finalized_count:] + all_depths[:finalized_count]

    def precompute_step(self, *, finishing: bool, predict_tiles: bool) -> bool:
        """Count rays, match the newest views or predict a region; return whether any was due."""
        if finishing:
            return self._match_speculatively(skip_newest=0) or self._count_rays()
        return (
            self._count_rays()
            or self._match_speculatively(skip_newest=_UNSTABLE_VIEW_COUNT)
            or (predict_tiles and self._predict_next_region())
        )

    def build_partial_input(self, *, include_newest: bool) -> IncrementalUNetInput | None:
        """Return an input for the flight so far; see `IncrementalInputBuilder`."""
        cache = self._cache
        view_depths, terrain = cache.terrain_depths, cache.terrain
        if include_newest:
            view_depths = self._transform_depths(self._estimator.get_view_depths())
            terrain = self._estimate_terrain(view_depths, IncrementalRayCounts())
        if terrain is None:
            return None
        return IncrementalUNetInput(
            view_depths, terrain, self._get_frame(), cached_regions=cache.regions
        )

    def build_input(self) -> IncrementalUNetInput:
        """Match the remaining views and estimate the terrain. More views may be added afterwards.

        Raises:
            InsufficientCoverageError: The views are too few, or lack overlap or parallax.
            InputError: The user's terrain model or the scale does not fit the flight.
        """
        # The result takes over the cache, because it adds depth maps that later views may change.
        cache = self._cache
        self._cache = _WorldCache()
        view_depths = self._transform_depths(self._estimator.get_view_depths())
        self._expand_counts(cache.cell_counts, compute_search_grid(view_depths))
        terrain = self._estimate_terrain(view_depths, cache.cell_counts, with_visibility=False)
        if bounds := terrain.compute_bounds():
            self._expand_counts(cache.voxel_counts, MetricGrid.from_snapped_bounds(bounds))
        _warn_of_hidden_ground(terrain)
        return IncrementalUNetInput(
            view_depths,
            terrain,
            self._get_frame(),
            evidence_source=cache.voxel_counts.build_evidence_and_release,
            cached_regions=cache.regions,
        )

    def _get_frame(self) -> WorldFrame:
        return self._georeference.compose_with(self._view_frame)

    def _estimate_terrain(
        self,
        view_depths: Sequence[ViewDepth],
        cell_counts: IncrementalRayCounts,
        *,
        with_visibility: bool = True,
    ) -> TerrainEstimate:
        terrain = predict_terrain(
            view_depths,
            self._networks.terrain,
            cell_counts.build_evidence,
            with_visibility=with_visibility,
        )
        return terrain.apply_dtm(self._dtm, self._get_frame().crs) if self._dtm else terrain

    def _transform_depths(self, view_depths: Sequence[ViewDepth]) -> list[ViewDepth]:
        """Return the view depths in the volume's frame. Finalized ones are transformed once."""
        if self._georeference.is_identity:
            return list(view_depths)
        cached = self._cache.finalized_depths
        transform = self._georeference.input_to_world
        result = cached + [depth.apply_transform(transform) for depth in view_depths[len(cached) :]]
        self._cache.finalized_depths = result[: len(self._estimator.finalized_view_depths)]
        return result

    def _extend_to_frustums(self, grid: MetricGrid, counts: IncrementalRayCounts) -> MetricGrid:
        """Extend `grid` sideways to every column that any view reaches in the counted layers."""
        bottom_z = counts.get_bottom_z(grid)
        corners = [grid.bounds.to_array()]
        for camera, local_pose in self._cameras_and_poses:
            pose = self._georeference.input_to_world @ local_pose
            corners.append(compute_frustum_bounds(camera, pose, pose[2, 3] - bottom_z).to_array())
        bounds = Bounds.from_points(np.array(corners)).with_z_range(*grid.bounds.z_range)
        return MetricGrid.from_snapped_bounds(bounds, grid.voxel)

    def _expand_counts(self, counts: IncrementalRayCounts, grid: MetricGrid) -> None:
        """Let counts that have fallen behind the flight serve `grid`, instead of starting again."""
        # Copying the counts of a few views takes as long as counting them, and twice the memory.
        if 2 * counts.view_count < len(self._cameras_and_poses):
            counts.release_counts()
        elif counts.lacks_only_columns(grid):
            counts.add_pending_depths([], self._extend_to_frustums(grid, counts), 0)

    def _match_speculatively(self, *, skip_newest: int) -> bool:
        return self._estimator.match_speculatively(skip_newest=skip_newest, max_count=THREAD_COUNT)

    def _count_rays(self) -> bool:
        """Count the rays of a few finalized views, while the volume still fits in one tile."""
        cache = self._cache
        state = (len(self._cameras_and_poses), len(cache.terrain_depths))
        if cache.counted_state == state or cache.terrain is None:
            return False
        bounds = cache.terrain.compute_bounds()
        if bounds is None:
            return False
        grid = MetricGrid.from_snapped_bounds(bounds)
        view_depths = self._transform_depths(self._estimator.finalized_view_depths)
        counted_voxels = None
        if fits_in_tile(grid):
            cells = self._extend_to_frustums(cache.terrain.cells, cache.cell_counts)
            cache.cell_counts.add_pending_depths(view_depths, cells, _COUNTED_VIEWS_PER_STEP)
            counted_voxels = self._extend_to_frustums(grid, cache.voxel_counts)
        if cache.voxel_counts.add_pending_depths(
            view_depths, counted_voxels, _COUNTED_VIEWS_PER_STEP
        ):
            return True
        cache.counted_state = state
        return False

    def _predict_next_region(self) -> bool:
        """Predict one region that the flight has left, once the volume exceeds one tile."""
        cache = self._cache
        if cache.terrain is None or cache.tiled_view_count == len(cache.terrain_depths):
            return False
        if self._options.bounds is not None:  # Regions lie on the default grid's lattice.
            return False
        partial_input = IncrementalUNetInput(
            cache.terrain_depths, cache.terrain, self._get_frame(), cached_regions=cache.regions
        )
        if not fits_in_tile(partial_input.grid) and partial_input.cache_next_region(
            self._predict, self._options.voxel, cache.spill_store
        ):
            return True
        cache.tiled_view_count = len(cache.terrain_depths)
        return False
