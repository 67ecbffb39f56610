"""Data augmentation: symmetries of crops, and degraded flights that need no new rendering."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import create_pose
from deep_forest_core.flight import Flight, View
from deep_forest_infer.imaging.rectification import downscale_view

# The matching time of a degraded flight is bounded by this number of views.
_MAX_VIEW_COUNT = 28
_KEEP_FRACTION_RANGE = (0.25, 0.8)
_MIN_THINNED_VIEW_COUNT = 8
_FEW_VIEWS_PROBABILITY = 0.25
_FEW_VIEW_COUNTS = (2, 3, 4, 5)
# The few views are drawn from a group of adjacent views that is this many times larger.
_FEW_VIEWS_GROUP_FACTOR = 2
# A rim is created by keeping this fraction of the views, on one side of the flight.
_RIM_PROBABILITY = 0.5
_RIM_FRACTION_RANGE = (0.25, 0.55)

# Without downscaling, the ground sample distance would reveal the type of forest.
_DOWNSCALE_PROBABILITY = 0.4
_DOWNSCALE_FACTOR_RANGE = (0.35, 0.85)
_MIN_IMAGE_SIZE_PX = 160

_DEGRADATION_PROBABILITY = 0.3
_SINGLE_BAND_PROBABILITY = 0.6
_MIN_BLUR_SIGMA_PX = 0.3
_MAX_EXTRA_BLUR_SIGMA_PX = 1.5
_MAX_NOISE_SIGMA = 0.01

_THERMAL_PROBABILITY = 0.25
_THERMAL_CONTRAST_RANGE = (0.2, 0.7)
_THERMAL_BLUR_SIGMA_RANGE_PX = (0.6, 1.8)
_THERMAL_NOISE_SIGMA_RANGE = (0.001, 0.008)
_THERMAL_OFFSET_SIGMA = 0.02  # An uncooled sensor drifts between views.

# The residual of a calibration, as the standard deviation of a view's displacement in the image.
_POSE_NOISE_PROBABILITY = 0.55
_POSE_ERROR_RANGE_PX = (0.5, 2.0)


def apply_random_symmetry(
    values: np.ndarray, axes: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Return a view of `values`, randomly mirrored and rotated by a multiple of 90° in `axes`."""
    if rng.choice([-1, 1]) < 0:
        values = np.flip(values, axes[1])
    return np.rot90(values, int(rng.integers(4)), axes)


def augment_flight(flight: Flight, scene_depth_m: float, rng: np.random.Generator) -> Flight:
    """Drop views, and randomly reduce the resolution, image quality and pose accuracy.

    Args:
        flight: A flight with RGB images.
        scene_depth_m: The distance from the cameras to the ground.
        rng: The random generator.
    """
    views = [flight.views[index] for index in select_view_indices(flight.positions[:, :2], rng)]
    if rng.random() < _DOWNSCALE_PROBABILITY:
        min_factor = _MIN_IMAGE_SIZE_PX / min(views[0].image.shape[:2])
        factor = max(rng.uniform(*_DOWNSCALE_FACTOR_RANGE), min_factor)
        views = [downscale_view(view, factor) for view in views]
    if rng.random() < _THERMAL_PROBABILITY:
        views = simulate_thermal_images(views, rng)
    elif rng.random() < _DEGRADATION_PROBABILITY:
        views = degrade_images(views, rng)
    if rng.random() < _POSE_NOISE_PROBABILITY:
        error_px = np.exp(rng.uniform(*np.log(_POSE_ERROR_RANGE_PX)))
        views = [perturb_pose(view, error_px, scene_depth_m, rng) for view in views]
    return Flight(views)


def select_view_indices(positions_xy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the ascending indices of a few adjacent views, or of a thinned flight or side of it.

    Args:
        positions_xy: The (view, 2) camera positions.
        rng: The random generator.
    """
    candidates = np.arange(len(positions_xy))
    if rng.random() < _FEW_VIEWS_PROBABILITY:
        view_count = int(rng.choice(_FEW_VIEW_COUNTS))
        distances = np.linalg.norm(positions_xy - rng.choice(positions_xy), axis=1)
        candidates = np.argsort(distances)[: _FEW_VIEWS_GROUP_FACTOR * view_count]
    elif rng.random() < _RIM_PROBABILITY:
        side_count = round(rng.uniform(*_RIM_FRACTION_RANGE) * len(candidates))
        candidates = np.argsort(positions_xy @ rng.normal(size=2))
        candidates = candidates[: max(side_count, _MIN_THINNED_VIEW_COUNT)]
        view_count = len(candidates)
    else:
        view_count = round(rng.uniform(*_KEEP_FRACTION_RANGE) * len(candidates))
        view_count = max(view_count, _MIN_THINNED_VIEW_COUNT)
    view_count = min(view_count, len(candidates), _MAX_VIEW_COUNT)
    return np.sort(rng.choice(candidates, view_count, replace=False))


def simulate_thermal_images(views: Sequence[View], rng: np.random.Generator) -> list[View]:
    """Return views with one blurred, noisy float32 band of low contrast around mid grey."""
    gain = rng.uniform(*_THERMAL_CONTRAST_RANGE) * rng.choice([-1, 1])
    band_mixture = gain * rng.dirichlet(np.ones(3))[None]
    blur_sigma_px = rng.uniform(*_THERMAL_BLUR_SIGMA_RANGE_PX)
    noise_sigma = rng.uniform(*_THERMAL_NOISE_SIGMA_RANGE)
    thermal_views = []
    for view in views:
        image = _filter_image(view, band_mixture, blur_sigma_px, noise_sigma, rng)
        image += (1 - gain) / 2 + rng.normal(0, _THERMAL_OFFSET_SIGMA)
        thermal_views.append(replace(view, image=image, bands=()))
    return thermal_views


def degrade_images(views: Sequence[View], rng: np.random.Generator) -> list[View]:
    """Add blur and noise, and often mix the bands into one, with the same settings for all views.

    A single band is sometimes negated, because leaves can be darker than their shadows.

    Returns:
        Views with float32 images, scaled so that the magnitude of white is 1.
    """
    blur_sigma_px = _MIN_BLUR_SIGMA_PX + _MAX_EXTRA_BLUR_SIGMA_PX * rng.random() ** 3
    band_mixture = np.eye(3)
    if rng.random() < _SINGLE_BAND_PROBABILITY:
        band_mixture = rng.dirichlet(np.ones(3))[None] * rng.choice([-1, 1, 1])
    noise_sigma = _MAX_NOISE_SIGMA * rng.random() ** 2

    images = [_filter_image(view, band_mixture, blur_sigma_px, noise_sigma, rng) for view in views]
    return [replace(view, image=image, bands=()) for view, image in zip(views, images, strict=True)]


def perturb_pose(
    view: View, error_px: float, scene_depth_m: float, rng: np.random.Generator
) -> View:
    """Return `view` with a pose error that displaces its image by `error_px`, as a 2D RMS."""
    # Two rotations and two translations contribute equally to the displacement.
    angle_sigma = error_px / view.camera.fx / 2
    rotation = Rotation.from_rotvec(rng.normal(0, angle_sigma, 3)).as_matrix()
    position = view.position + rng.normal(0, angle_sigma * scene_depth_m, 3)
    return replace(view, pose=create_pose(rotation @ view.pose[:3, :3], position))


def _filter_image(
    view: View,
    band_mixture: np.ndarray,
    blur_sigma_px: float,
    noise_sigma: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Mix the RGB bands by the (output band, 3) `band_mixture`, blur them and add noise."""
    rgb_image = view.image[..., :3].astype(np.float32)
    image = cv2.transform(rgb_image, band_mixture / view.white_level)
    image = cv2.GaussianBlur(image, (0, 0), blur_sigma_px)
    return np.asarray(
        image + np.float32(noise_sigma) * rng.standard_normal(image.shape, np.float32)
    )
