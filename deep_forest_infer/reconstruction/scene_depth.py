"""Estimation of the typical distance from the cameras down to the scene."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.errors import InputError, InsufficientCoverageError
from deep_forest_core.flight import Flight, View
from deep_forest_infer.imaging.rectification import compute_nadir_rotation, downscale_view
from deep_forest_infer.reconstruction.pyramid import BandWhitening, build_pyramid
from deep_forest_infer.reconstruction.thumbnails import (
    MIN_THUMBNAIL_SIZE_PX,
    PairCorrelations,
    Thumbnail,
    compute_correlation_size,
)

MIN_DEPTH_CONFIDENCE = 12.0  # Unrelated images do not reach this confidence.
SEGMENT_VIEW_COUNT = 36  # Consecutive views, of which enough overlap for an estimate.
_MAX_SEGMENT_COUNT = 8
_SAMPLE_VIEW_COUNT = 12
_CANDIDATE_DEPTH_COUNT = 400
_SHIFT_TOLERANCE_PX = 2
_MIN_SHIFT_PX = 4  # A camera's own shading pattern matches at a shift of zero.
_CHANCE_CORRELATION = 3  # Any pair reaches about this within the tolerance.
_PEAK_FRACTION = 0.97
# A scene depth outside this range means that the poses have the wrong scale.
_MIN_SCENE_DEPTH_M = 1.0
_MAX_SCENE_DEPTH_M = 1000.0


class SceneDepth(NamedTuple):
    """An estimate of the scene's typical depth.

    Attributes:
        depth: Distance below the cameras, in the unit of the poses, or NaN if nothing matches.
        confidence: Strength of the match, or 0; compare it with `MIN_DEPTH_CONFIDENCE`.
    """

    depth: float
    confidence: float


class InsufficientParallaxError(InsufficientCoverageError):
    """The views do not determine the depth."""

    def __init__(
        self,
        message: str = (
            "the views show too little parallax to estimate depth: the camera must move "
            "horizontally by a few per cent of its height, and the images must overlap"
        ),
    ) -> None:
        super().__init__(message)


def check_scene_depth(depth_m: float) -> None:
    """Raise `InputError` if `depth_m` shows that the poses are not in metres."""
    if not _MIN_SCENE_DEPTH_M < depth_m < _MAX_SCENE_DEPTH_M:
        raise InputError(
            f"the images and poses put the forest {depth_m:.3g} m below the cameras, "
            f"outside {_MIN_SCENE_DEPTH_M:g} to {_MAX_SCENE_DEPTH_M:g} m; "
            "check the scale and the field of view"
        )


def select_spread_views(views: Sequence[View]) -> list[View]:
    """Select up to 12 views by farthest-point sampling from the first, and keep their order."""
    camera_xy = Flight(views).positions[:, :2]
    indices = [0]
    distances = np.linalg.norm(camera_xy - camera_xy[0], axis=1)
    while len(indices) < _SAMPLE_VIEW_COUNT and distances.max() > 1e-6:
        # On a regular grid many views are about equally far, and the first of them is taken.
        index = int((distances > 0.99 * distances.max()).argmax())
        indices.append(index)
        distances = np.minimum(distances, np.linalg.norm(camera_xy - camera_xy[index], axis=1))
    return [views[index] for index in sorted(indices)]


def estimate_scene_depth(views: Sequence[View]) -> SceneDepth:
    """Estimate the typical depth by correlating a sample of downward `views`, with z up."""
    views = select_spread_views(views)
    if len(views) < 2:
        return SceneDepth(math.nan, 0.0)
    camera = views[0].camera
    rotation = compute_nadir_rotation(views[0].pose)
    scale = min(1.5 * MIN_THUMBNAIL_SIZE_PX / min(camera.width, camera.height), 1)
    focal_length_px = camera.fx * scale
    thumbnails = _create_thumbnails(views, rotation, focal_length_px)
    baselines = [
        (second.position - first.position) @ rotation
        for first, second in itertools.combinations(views, 2)
    ]
    parallax = focal_length_px * np.array(baselines)[:, :2]
    parallax_lengths = np.linalg.norm(parallax, axis=1)
    depths = np.geomspace(
        parallax_lengths.min() / MIN_THUMBNAIL_SIZE_PX,
        parallax_lengths.max() / 2,
        _CANDIDATE_DEPTH_COUNT,
    )
    correlations = PairCorrelations(list(itertools.combinations(thumbnails, 2)), parallax)
    excess = correlations.score_depths(depths, _SHIFT_TOLERANCE_PX) - _CHANCE_CORRELATION
    shifts_px = parallax_lengths / depths[:, None]
    is_informative = (shifts_px > _MIN_SHIFT_PX) & (shifts_px < MIN_THUMBNAIL_SIZE_PX)
    scores = (is_informative * excess).sum(axis=1) / np.sqrt(is_informative.sum(axis=1) + 1)
    best_score = scores.max()
    if best_score > 0:
        peak_depths = depths[scores >= _PEAK_FRACTION * best_score]
        return SceneDepth(float(np.median(peak_depths)), float(best_score))
    return SceneDepth(math.nan, 0.0)


def estimate_flight_depth(views: Sequence[View]) -> float:
    """Return the most confident depth of the whole flight or of one of its first segments.

    Args:
        views: Results of `prepare_view`, in flight order and with z up.

    Returns:
        The typical distance below the cameras, in the unit of the poses.

    Raises:
        InsufficientParallaxError: No depth explains the images.
    """
    segments = list(itertools.batched(views, SEGMENT_VIEW_COUNT))[:_MAX_SEGMENT_COUNT]
    estimates = [estimate_scene_depth(segment) for segment in [*segments, views]]
    best_estimate = max(estimates, key=lambda estimate: estimate.confidence)
    if not best_estimate.confidence:
        raise InsufficientParallaxError
    return best_estimate.depth


def _create_thumbnails(
    views: Sequence[View], rotation: np.ndarray, focal_length_px: float
) -> list[Thumbnail]:
    downscaled_views = parallel_map(
        lambda view: downscale_view(view, focal_length_px / view.camera.fx), views
    )
    whitening = BandWhitening.from_views(downscaled_views)
    nadir_views = [
        build_pyramid(view, whitening, rotation, focal_length_px, 1)[0] for view in downscaled_views
    ]
    correlation_size = compute_correlation_size(nadir_views[0])
    return [Thumbnail(view.camera, view.image, view.mask, correlation_size) for view in nadir_views]
