"""The plane sweep's `DepthEstimator`, which matches a flight's views as they arrive."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from deep_forest_core.compute.spill_store import SpillStore, release_pages
from deep_forest_core.flight import View
from deep_forest_core.progress import track_progress
from deep_forest_infer.nn.arrays import retain_tree
from deep_forest_infer.reconstruction.base import AppearanceEncoderFactory, ViewDepth
from deep_forest_infer.reconstruction.plane_sweep.calibration import FlightCalibrator
from deep_forest_infer.reconstruction.plane_sweep.features import FeatureNetwork
from deep_forest_infer.reconstruction.plane_sweep.matcher import BATCH_SIZE, EncodedView
from deep_forest_infer.reconstruction.plane_sweep.neighbors import (
    LOOKAHEAD_VIEW_COUNT,
    NeighborSchedule,
)
from deep_forest_infer.reconstruction.plane_sweep.offline import match_flight
from deep_forest_infer.reconstruction.scene_depth import InsufficientParallaxError
from deep_forest_infer.tasks.runner import TaskRunner


class _ProvisionalResult(NamedTuple):
    neighbor_indices: list[int]  # The result is valid for as long as these stay the same.
    view_depth: ViewDepth


class PlaneSweepEstimator:
    """A `DepthEstimator` that matches each view against the neighbours that overlap it.

    Args:
        network: The trained feature network.
        poses_refined: Whether the poses are refined, which saves the coarse alignment.
        appearance_encoder_factory: Creates the encoder of `ViewDepth.appearance`.
    """

    def __init__(
        self,
        network: FeatureNetwork,
        *,
        poses_refined: bool = False,
        appearance_encoder_factory: AppearanceEncoderFactory | None = None,
    ) -> None:
        self._create_calibrator = partial(
            FlightCalibrator,
            network,
            poses_refined=poses_refined,
            appearance_encoder_factory=appearance_encoder_factory,
        )
        self._calibrator = self._create_calibrator()
        self._encoded_views: dict[int, EncodedView] = {}
        self._provisional_results: dict[int, _ProvisionalResult] = {}
        self._finalized_view_depths: list[ViewDepth] = []
        self._feature_store = SpillStore()
        self._result_store = SpillStore()

    @property
    def finalized_view_depths(self) -> list[ViewDepth]:
        """The results that no later view can change."""
        return self._finalized_view_depths

    @property
    def deferred_view_depths(self) -> list[ViewDepth]:
        """The speculative results of older views that still await better neighbours."""
        if not self._calibrator.matcher:
            return []
        return self._get_provisional_depths(self._schedule.view_count - LOOKAHEAD_VIEW_COUNT)

    def match_flight(self, views: Sequence[View], runner: TaskRunner) -> list[ViewDepth]:
        """Match a complete flight as tasks, independently of the views that were added."""
        return match_flight(views, self._create_calibrator(), runner)

    def add_views(self, views: Sequence[View]) -> None:
        """Add the next views, and match those whose neighbours are final."""
        for batch in itertools.batched(track_progress(views, "Matching views"), BATCH_SIZE):
            self._calibrator.add_views(batch)
            if self._calibrator.matcher:
                self._encode_pending_views()
            release_pages()

    def match_speculatively(self, *, skip_newest: int, max_count: int) -> bool:
        """Match up to `max_count` unfinalized views, and return whether there were any.

        The `skip_newest` newest views are excluded. A result is reused unless a later view changes
        its neighbours.
        """
        if not self._calibrator.matcher:
            return False
        stop = self._schedule.view_count - skip_newest
        open_neighbors = self._schedule.open_neighbors
        neighbors = {index: indices for index, indices in open_neighbors.items() if index < stop}
        return self._match_views(neighbors, max_count) > 0

    def get_view_depths(self) -> list[ViewDepth]:
        """Match the unfinalized views, and return the results for all views so far."""
        self._encode_pending_views()
        self._match_views(self._schedule.open_neighbors)
        provisional_depths = self._get_provisional_depths(self._schedule.view_count)
        view_depths = self._finalized_view_depths + provisional_depths
        if not view_depths:
            raise InsufficientParallaxError
        return view_depths

    @cached_property
    def _schedule(self) -> NeighborSchedule:
        matcher = self._calibrator.force_calibration()
        return NeighborSchedule(matcher.config.scene_depth, matcher.history_view_count)

    def _get_provisional_depths(self, stop_index: int) -> list[ViewDepth]:
        results = sorted(self._provisional_results.items())
        return [result.view_depth for index, result in results if index < stop_index]

    def _encode_pending_views(self) -> None:
        """Replace the pending views by their features, and match the views that they finalize."""
        matcher, schedule = self._calibrator.force_calibration(), self._schedule
        for batch in itertools.batched(self._calibrator.take_pending_views(), BATCH_SIZE):
            views: dict[int, View] = {}
            final_neighbors: dict[int, list[int]] = {}
            for view in batch:
                if not schedule.is_duplicate(view.pose):
                    views[schedule.view_count] = view
                    final_neighbors |= schedule.add_view(view.camera, view.pose)
            encoded_views = retain_tree(
                matcher.encode_views([*views.values()]), self._feature_store
            )
            self._encoded_views.update(zip(views, encoded_views, strict=True))
            self._finalize_views(final_neighbors)

    def _finalize_views(self, final_neighbors: Mapping[int, list[int]]) -> None:
        """Match these views for the last time, and discard the features that no view will need."""
        self._match_views(final_neighbors)
        self._finalized_view_depths += [
            self._provisional_results.pop(index).view_depth for index in final_neighbors
        ]
        self._encoded_views = {
            index: self._encoded_views[index] for index in self._schedule.retained_indices
        }

    def _match_views(self, neighbors: Mapping[int, list[int]], max_count: int | None = None) -> int:
        """Match the views that have no result for these `neighbors`, and return how many."""
        stale_items = []
        for index, neighbor_indices in neighbors.items():
            result = self._provisional_results.get(index)
            is_current = result is not None and result.neighbor_indices == neighbor_indices
            if neighbor_indices and not is_current:
                stale_items.append((index, neighbor_indices))
        stale_items = stale_items[:max_count]
        matcher = self._calibrator.force_calibration()
        tracked_items = track_progress(stale_items, "Matching neighbours")
        for batch in itertools.batched(tracked_items, BATCH_SIZE):
            view_depths = matcher.match_views(self._encoded_views, dict(batch))
            view_depths = retain_tree(view_depths, self._result_store)
            for (index, neighbor_indices), view_depth in zip(batch, view_depths, strict=True):
                self._provisional_results[index] = _ProvisionalResult(neighbor_indices, view_depth)
            release_pages()
        return len(stale_items)
