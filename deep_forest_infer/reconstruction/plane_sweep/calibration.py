"""Derives the parameters of matching from the first views that determine the scene depth."""

import math
from collections.abc import Sequence

import numpy as np

from deep_forest_core.compute.spill_store import SpillStore
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.errors import InsufficientCoverageError
from deep_forest_core.flight import Flight, View
from deep_forest_core.volume.dense import MIN_VIEWS
from deep_forest_infer.reconstruction.base import AppearanceEncoderFactory
from deep_forest_infer.reconstruction.plane_sweep.config import MatchingConfig
from deep_forest_infer.reconstruction.plane_sweep.features import (
    FeatureNetwork,
    compute_mean_local_contrast,
)
from deep_forest_infer.reconstruction.plane_sweep.matcher import ViewMatcher
from deep_forest_infer.reconstruction.pyramid import prepare_view
from deep_forest_infer.reconstruction.scene_depth import (
    MIN_DEPTH_CONFIDENCE,
    SEGMENT_VIEW_COUNT,
    check_scene_depth,
    estimate_flight_depth,
    estimate_scene_depth,
    select_spread_views,
)
from deep_forest_infer.reconstruction.thumbnails import compute_correlation_size

# The scene depth is first estimated from this many views, and again whenever they have grown by
# the factor.
FIRST_ATTEMPT_VIEW_COUNT = 12
_ATTEMPT_GROWTH_FACTOR = 1.5
_MIN_FLIGHT_EXTENT = 0.2  # As a fraction of the scene depth, before its estimate is accepted.
# The features of earlier views are kept up to this size, but for at least this many views.
_HISTORY_BYTES = 500e6
_MIN_HISTORY_VIEW_COUNT = 60


class FlightCalibrator:
    """Prepares a flight's views, and creates its `ViewMatcher` as soon as they allow it.

    The arguments are those of `PlaneSweepEstimator`.

    Attributes:
        matcher: The result, once there is one.
    """

    def __init__(
        self,
        network: FeatureNetwork,
        *,
        poses_refined: bool,
        appearance_encoder_factory: AppearanceEncoderFactory | None,
    ) -> None:
        self._network = network
        self._poses_refined = poses_refined
        self._appearance_encoder_factory = appearance_encoder_factory
        self._received_count = 0
        self._pending_views: list[View] = []
        self._spill_store = SpillStore()
        self._next_attempt_count = FIRST_ATTEMPT_VIEW_COUNT
        self.matcher: ViewMatcher | None = None

    def add_views(self, views: Sequence[View]) -> None:
        """Prepare the next views, and attempt a calibration if there is none yet."""
        self._received_count += len(views)
        for view in filter(None, parallel_map(prepare_view, views)):
            self._pending_views.append(view if self.matcher else self._spill_store.store_view(view))
        while not self.matcher and len(self._pending_views) >= self._next_attempt_count:
            self._attempt_calibration(self._pending_views[: self._next_attempt_count])

    def take_pending_views(self) -> list[View]:
        """Return the prepared views that were added since the last call."""
        views, self._pending_views = self._pending_views, []
        return views

    def force_calibration(self) -> ViewMatcher:
        """Return `matcher`. Without one, use the best depth estimate that all views give.

        Raises:
            InsufficientCoverageError: There are too few usable views, or too little parallax.
        """
        if self.matcher:
            return self.matcher
        views = self._pending_views
        if len(views) < MIN_VIEWS:
            raise InsufficientCoverageError(
                f"a volume needs {MIN_VIEWS} or more views that look down and are not blank, "
                f"but only {len(views)} of {self._received_count} qualify"
            )
        self.matcher = self._create_matcher(views, estimate_flight_depth(views))
        return self.matcher

    def _attempt_calibration(self, views: list[View]) -> None:
        """Calibrate on `views` if they determine the scene depth with confidence."""
        self._next_attempt_count = math.ceil(_ATTEMPT_GROWTH_FACTOR * len(views))
        # Only the newest views are used, so that a take-off cannot block every attempt.
        depth, confidence = estimate_scene_depth(views[-SEGMENT_VIEW_COUNT:])
        extent = np.ptp(Flight(views).positions[:, :2], axis=0).max()
        if confidence > MIN_DEPTH_CONFIDENCE and extent > _MIN_FLIGHT_EXTENT * depth:
            self.matcher = self._create_matcher(views, depth)

    def _create_matcher(self, views: list[View], scene_depth: float) -> ViewMatcher:
        check_scene_depth(scene_depth)
        config = MatchingConfig.from_views(views, scene_depth)
        pyramids = parallel_map(config.build_pyramid, select_spread_views(views)[::3])
        factory = self._appearance_encoder_factory
        bytes_per_view = sum(level.image.size for level in pyramids[0])
        return ViewMatcher(
            self._network,
            config,
            [compute_mean_local_contrast(level) for level in zip(*pyramids, strict=True)],
            factory(config.whitening, views[0].bands, pyramids) if factory else None,
            compute_correlation_size(pyramids[0][-1]),
            max(int(_HISTORY_BYTES / bytes_per_view), _MIN_HISTORY_VIEW_COUNT),
            self._poses_refined,
        )
