"""The errors that a real camera and autopilot add to ideal images and poses."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from deep_forest_sim.config.enums import RandomStream
from deep_forest_sim.config.scene import SceneConfig, SensorErrorConfig
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR, encode_srgb

# The linear intensity that the tone curve maps to itself.
_MID_GRAY = 0.15
# The correlation of the slow error component between consecutive views.
_ERROR_AUTOCORRELATION = 0.9
# Weights of red, green, blue and NIR. Automatic exposure excludes NIR, because leaves are so bright
# in that band that the same gain would saturate it.
_AUTO_EXPOSURE_WEIGHTS = np.array([1, 1, 1, 0])
_WARMTH_WEIGHTS = np.array([1, 0, -1, 0])


def compute_reported_poses(scene_config: SceneConfig, true_poses: np.ndarray) -> np.ndarray:
    """Return the (view, 4, 4) camera-to-world `true_poses` with the configured errors added.

    Half of each error's variance drifts slowly, as with GPS, and half is independent per view.
    """
    errors = scene_config.faults
    noise = _sample_correlated_noise(
        (len(true_poses), 6), scene_config.create_rng(RandomStream.POSES)
    )
    rotations = Rotation.from_rotvec(errors.angle_error * noise[:, :3], degrees=True).as_matrix()
    reported_poses = true_poses.copy()
    reported_poses[:, :3, :3] = rotations @ true_poses[:, :3, :3]
    reported_poses[:, :3, 3] += errors.position_error * noise[:, 3:]
    return reported_poses


def compute_exposure_stops(errors: SensorErrorConfig, first_image: np.ndarray) -> float:
    """Return the gain in stops that gives `first_image` the mean intensity `errors.brightness`.

    The gain applies to the whole flight, and is 0 if `errors.brightness` is None. `first_image`
    is (row, column, band) uint8 sRGB.
    """
    if errors.brightness is None:
        return 0.0
    mean_intensity = SRGB_TO_LINEAR[first_image[::4, ::4, :3]].mean(dtype=float)
    return float(np.log2(errors.brightness / max(mean_intensity, 1e-3)))


def apply_sensor_model(
    scene_config: SceneConfig, view_index: int, image: np.ndarray, exposure_stops: float
) -> np.ndarray:
    """Apply the effects of the atmosphere, lens, sensor and JPEG encoder to one view.

    Args:
        scene_config: Provides the error magnitudes and the random streams.
        view_index: The index of the view in the flight.
        image: (row, column, band) uint8 sRGB: red, green, blue and optionally NIR.
        exposure_stops: The result of `compute_exposure_stops`.

    Returns:
        An image with the same shape and type.
    """
    errors = scene_config.faults
    if errors.auto_exposure:
        deviation_stops = compute_exposure_stops(errors, image) - exposure_stops
        exposure_stops += errors.auto_exposure * deviation_stops
    exposure_noise = _sample_correlated_noise(
        (scene_config.survey.views,), scene_config.create_rng(RandomStream.IMAGES)
    )
    band_stops = (
        errors.exposure * exposure_noise[view_index]
        + exposure_stops * _AUTO_EXPOSURE_WEIGHTS
        + errors.warmth * _WARMTH_WEIGHTS
    )[: image.shape[2]]
    if band_stops.any() or errors.haze or errors.vignetting or errors.blur or errors.contrast:
        linear_image = _apply_optics(image, errors, 2**band_stops)
        if errors.contrast:
            _apply_tone_curve(linear_image, errors.contrast)
        image = encode_srgb(linear_image)
    if errors.noise:  # Gazebo's own camera noise is not reproducible, even with --seed.
        noise_rng = scene_config.create_rng(RandomStream.IMAGES, view_index)
        image = _add_pixel_noise(image, errors.noise, noise_rng)
    if errors.jpeg:
        image = _add_jpeg_artifacts(image, errors.jpeg)
    return image


def _apply_optics(image: np.ndarray, errors: SensorErrorConfig, gains: np.ndarray) -> np.ndarray:
    """Return the linear image after the band `gains`, haze, blur and vignetting."""
    lookup_table = SRGB_TO_LINEAR[:, None, None] * gains + errors.haze
    linear_image = cv2.LUT(image, lookup_table.astype(np.float32))
    if errors.blur:
        linear_image = cv2.GaussianBlur(linear_image, (0, 0), errors.blur)
    y, x = (np.arange(size, dtype=np.float32) - (size - 1) / 2 for size in image.shape[:2])
    squared_radius = (y[:, None] ** 2 + x**2) / (y[0] ** 2 + x[0] ** 2)
    return np.asarray(linear_image * (1 - errors.vignetting * squared_radius)[..., None])


def _apply_tone_curve(linear_image: np.ndarray, contrast: float) -> None:
    """Apply a consumer camera's S-curve in place to the luminance, which preserves the hue."""
    luminance = cv2.cvtColor(linear_image[..., :3], cv2.COLOR_RGB2GRAY)
    luminance = np.maximum(luminance, 1e-6).clip(None, 1)
    bright_weight = (luminance / _MID_GRAY) ** (1 + contrast) * _MID_GRAY
    dark_weight = ((1 - luminance) / (1 - _MID_GRAY)) ** (1 + contrast) * (1 - _MID_GRAY)
    mapped_luminance = bright_weight / (bright_weight + dark_weight)
    linear_image[..., :3] *= (mapped_luminance / luminance)[..., None]


def _add_pixel_noise(image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    # Bands are the outer axis, so that the RGB noise does not depend on the presence of NIR.
    noise = rng.standard_normal((image.shape[2], *image.shape[:2]), np.float32)
    noisy_image = image + np.float32(255 * sigma) * noise.transpose(1, 2, 0)
    return noisy_image.round().clip(0, 255).astype(np.uint8)


def _add_jpeg_artifacts(image: np.ndarray, quality: int) -> np.ndarray:
    """Compress the colour bands together, and NIR as a separate greyscale image."""
    bands = [_round_trip_jpeg(image[..., 2::-1], quality)[..., ::-1]]
    if image.shape[2] > 3:
        bands.append(_round_trip_jpeg(image[..., 3], quality))
    return np.dstack(bands)


def _round_trip_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    _, encoded = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, quality))
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED))


def _sample_correlated_noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return unit-variance noise: half AR(1) along the first axis, and half white."""
    drift, white_noise = rng.standard_normal((2, *shape))
    innovation_scale = np.sqrt(1 - _ERROR_AUTOCORRELATION**2)
    for index in range(1, len(drift)):
        drift[index] = _ERROR_AUTOCORRELATION * drift[index - 1] + innovation_scale * drift[index]
    return np.asarray((drift + white_noise) / np.sqrt(2))
