"""Estimates the reliability of a flight's volume without ground truth, from two halves of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from deep_forest_core.errors import InsufficientCoverageError, OptionError
from deep_forest_core.flight import Flight, View
from deep_forest_core.grid import FrustumGrid
from deep_forest_core.volume.dense import MIN_VIEWS, OCCUPANCY_THRESHOLD, Volume
from deep_forest_core.volume.resampling import ScalarField
from deep_forest_infer.evaluation.metrics import Score
from deep_forest_infer.imaging.rectification import downscale_view, is_near_nadir
from deep_forest_infer.lightfield.refocus import focal_stack
from deep_forest_infer.mapping import infer
from deep_forest_infer.model.base import OccupancyModel
from deep_forest_infer.options import MappingOptions
from deep_forest_infer.pipeline import MappingPipeline

SHIFT_M = 3.0
_SHIFT_DIRECTIONS = ((1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0))
_MAX_HELD_OUT_VIEW_COUNT = 8
# Number of nearest views that supply the colours of each held-out view.
_SOURCE_VIEW_COUNT = 4
# Projected area per unit of leaf area, for randomly oriented leaves.
_EXTINCTION_COEFFICIENT = 0.5
_MIN_CAMERA_CLEARANCE_M = 1
_PIXELS_PER_VOXEL = 2
_MIN_COMPARED_PIXEL_COUNT = 100
# Keeps detail finer than about 1 m, because coarse shading matches at any depth.
_HIGH_PASS_SIGMA_PX = 4
_CORRELATION_EPSILON = 1e-30


@dataclass(frozen=True)
class SplitHalfResult:
    """Two consistency measures, each with its chance level.

    Attributes:
        iou: The IoU of the volumes from the even and the odd views.
        shifted_iou: The mean IoU with one volume shifted horizontally by SHIFT_M, which is the
            agreement due to chance and terrain.
        correlation: The mean correlation of views of one half with their prediction from the other
            half's views and volume. It is NaN if no view can be predicted.
        planar_correlation: The same correlation with the volume replaced by the best horizontal
            plane for each view.
    """

    iou: float
    shifted_iou: float
    correlation: float
    planar_correlation: float

    def format_summary(self) -> str:
        """Return the four values as two sentences."""
        return (
            f"Halves agree at IoU {self.iou:.3f}, against {self.shifted_iou:.3f} with one shifted "
            f"{SHIFT_M:g} m.\nHeld-out views are predicted with a correlation of "
            f"{self.correlation:.3f}, against {self.planar_correlation:.3f} for a level plane."
        )


class _ViewCorrelations(NamedTuple):
    volumetric: float
    planar: float


def check_split_half_consistency(
    flight: Flight,
    model: OccupancyModel,
    *,
    bounds: Sequence[float] | None = None,
    refine: bool = True,
) -> SplitHalfResult:
    """Map the even and the odd views separately, and compare the results.

    Args:
        flight: The flight, which needs at least twice `MIN_VIEWS` views.
        model: A model that predicts plant area density and the ground.
        bounds: The outer edges X0 Y0 Z0 X1 Y1 Z1 in metres. By default they are estimated.
        refine: Whether to refine inaccurate poses before the flight is split.

    Raises:
        OptionError: `model` does not predict plant area density.
        InsufficientCoverageError: The flight has too few views, or too little overlap or parallax.
        PoseValidationError: The pose error exceeds its limit.
    """
    if "plant_area_density" not in model.spec.output_variables:
        raise OptionError(
            f"the split-half check requires plant area density, which model {model.name!r} "
            "does not predict"
        )
    if len(flight) < 2 * MIN_VIEWS:
        raise InsufficientCoverageError(
            f"the split-half check requires at least {2 * MIN_VIEWS} views, got {len(flight)}"
        )
    pipeline = MappingPipeline(MappingOptions(refine=refine), model=model)
    pipeline.add_views(flight)
    even_flight, odd_flight = split_flight(pipeline.validate_poses())
    even_volume = infer(even_flight, model=model, bounds=bounds, refine=False)
    odd_volume = infer(odd_flight, model=model, bounds=bounds, refine=False)

    iou, shifted_iou = compare_halves(even_volume, odd_volume)
    correlations = _correlate_held_out_views(odd_flight, even_flight, even_volume)
    return SplitHalfResult(
        iou=iou,
        shifted_iou=shifted_iou,
        correlation=correlations.volumetric,
        planar_correlation=correlations.planar,
    )


def split_flight(flight: Flight) -> tuple[Flight, Flight]:
    """Return the flights of the even and of the odd views."""
    return replace(flight, views=flight.views[0::2]), replace(flight, views=flight.views[1::2])


def compare_halves(even_volume: Volume, odd_volume: Volume) -> tuple[float, float]:
    """Return the `iou` and the `shifted_iou` of a `SplitHalfResult`."""
    shifted_ious = [
        _compute_shifted_iou(even_volume, odd_volume, shift)
        for shift in SHIFT_M * np.array(_SHIFT_DIRECTIONS)
    ]
    return _compute_shifted_iou(even_volume, odd_volume, np.zeros(3)), float(np.mean(shifted_ious))


def _compute_shifted_iou(volume: Volume, other_volume: Volume, shift: np.ndarray) -> float:
    """Return the IoU where both volumes are known, with `other_volume` moved by `shift` metres."""
    shifted_grid = replace(other_volume.grid, origin=tuple(other_volume.grid.origin + shift))
    shifted = replace(other_volume, grid=shifted_grid).resample_to_grid(volume.grid).occupancy
    is_known = ~np.isnan(volume.occupancy + shifted)
    score = Score.from_probabilities(
        volume.occupancy[is_known],
        shifted[is_known] > OCCUPANCY_THRESHOLD,
        np.zeros(is_known.sum()),
    )
    return score.iou


def _correlate_held_out_views(
    held_out_flight: Flight, source_flight: Flight, volume: Volume
) -> _ViewCorrelations:
    """Return the mean correlations of evenly spaced nadir views of `held_out_flight`."""
    views = [view for view in held_out_flight if is_near_nadir(view.camera, view.pose)]
    view_stride = 1 + len(views) // _MAX_HELD_OUT_VIEW_COUNT
    results = [_correlate_view(view, source_flight, volume) for view in views[::view_stride]]
    correlations = [result for result in results if result is not None]
    if not correlations:
        return _ViewCorrelations(np.nan, np.nan)
    return _ViewCorrelations(*np.mean(correlations, axis=0).tolist())


def _correlate_view(view: View, source_flight: Flight, volume: Volume) -> _ViewCorrelations | None:
    """Predict `view` from the nearest source views, or return None if too few pixels allow it.

    Each pixel takes the source views' mean at the depth where its ray's transmittance falls to 0.5.
    """
    grid = volume.grid
    heights = grid.heights[grid.heights < view.position[2] - _MIN_CAMERA_CLEARANCE_M]
    if not heights.size:
        return None
    focal_length_px = (view.position[2] - heights.mean()) / (grid.voxel / _PIXELS_PER_VOXEL)
    distances = np.linalg.norm(source_flight.positions - view.position, axis=1)
    source_views = [
        _downscale_to_focal_length(source_flight.views[index], focal_length_px)
        for index in distances.argsort()[:_SOURCE_VIEW_COUNT]
    ]
    view = _downscale_to_focal_length(view, focal_length_px)

    frustum = FrustumGrid(view.camera, view.pose, heights)
    is_occluded_from_top = _compute_optical_depth(volume, frustum) > np.log(2)
    surface_planes = len(heights) - 1 - is_occluded_from_top.argmax(axis=0)[None]
    stack = focal_stack(Flight(source_views), grid=frustum)
    is_compared = is_occluded_from_top[-1] & (
        np.take_along_axis(stack.views, surface_planes, 0)[0] > 0
    )
    if view.mask is not None:
        is_compared &= view.mask
    observed_detail = _apply_high_pass(view.image.mean(axis=2, dtype=np.float32))[is_compared]
    if observed_detail.size < _MIN_COMPARED_PIXEL_COUNT or not observed_detail.any():
        return None

    def compute_correlation(image: np.ndarray) -> float:
        detail = _apply_high_pass(image)[is_compared]
        norm_product = np.linalg.norm(observed_detail) * np.linalg.norm(detail)
        return float(observed_detail @ detail / (norm_product + _CORRELATION_EPSILON))

    grey_planes = stack.mean.mean(axis=3)
    predicted_image = np.take_along_axis(grey_planes, surface_planes, 0)[0]
    fill_value = predicted_image[is_compared].mean()
    filled_planes = np.where(stack.views > 0, grey_planes, fill_value)
    return _ViewCorrelations(
        volumetric=compute_correlation(np.where(is_compared, predicted_image, fill_value)),
        planar=max(map(compute_correlation, filled_planes)),
    )


def _compute_optical_depth(volume: Volume, frustum: FrustumGrid) -> np.ndarray:
    """Return the cumulative optical depth of shape (plane, row, column), top plane first."""
    assert volume.plant_area_density is not None
    assert volume.ground is not None
    grid = volume.grid
    attenuation = _EXTINCTION_COEFFICIENT * grid.voxel * volume.plant_area_density
    attenuation[grid.heights[:, None, None] < volume.ground + grid.voxel / 2] = 1
    frustum_attenuation = np.nan_to_num(ScalarField(grid, attenuation).interpolate_to_grid(frustum))
    return frustum_attenuation[::-1].cumsum(axis=0)


def _downscale_to_focal_length(view: View, focal_length_px: float) -> View:
    return downscale_view(view, focal_length_px / view.camera.fx)


def _apply_high_pass(image: np.ndarray) -> np.ndarray:
    return np.asarray(image - cv2.GaussianBlur(image, (0, 0), _HIGH_PASS_SIGMA_PX))
