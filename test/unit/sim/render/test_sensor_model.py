"""The simulated errors of poses and images."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR
from deep_forest_sim.render.sensor_model import (
    apply_sensor_model,
    compute_exposure_stops,
    compute_reported_poses,
)
from support.woodlands import create_woodland_config

GRAY_IMAGE = np.full((96, 128, 4), 120, np.uint8)
RANDOM_IMAGE = np.random.default_rng(0).integers(60, 180, GRAY_IMAGE.shape, np.uint8)


def apply_errors(image, **errors):
    config = create_woodland_config(faults=errors, survey={"grid": 20})
    return apply_sensor_model(config, 0, image, compute_exposure_stops(config.faults, image))


def test_pose_errors_have_configured_standard_deviation():
    errors = {"position_error": 0.5, "angle_error": 2}
    config = create_woodland_config(survey={"grid": 21}, faults=errors)
    true_poses = SceneLayout.from_config(config).poses
    reported_poses = compute_reported_poses(config, true_poses)
    assert (reported_poses - true_poses)[:, :3, 3].std() == pytest.approx(0.5, rel=0.15)
    rotations = Rotation.from_matrix((reported_poses @ np.linalg.inv(true_poses))[:, :3, :3])
    assert rotations.as_rotvec(degrees=True).std() == pytest.approx(2, rel=0.15)


def test_sensor_model_is_identity_by_default():
    np.testing.assert_array_equal(apply_errors(RANDOM_IMAGE), RANDOM_IMAGE)


def test_vignetting_darkens_corners_by_configured_fraction():
    linear = SRGB_TO_LINEAR[apply_errors(GRAY_IMAGE, vignetting=0.4)]
    assert linear[0, 0, 0] / linear[48, 64, 0] == pytest.approx(0.6, abs=0.02)


def test_noise_has_configured_standard_deviation():
    assert apply_errors(GRAY_IMAGE, noise=0.02).std() == pytest.approx(0.02 * 255, rel=0.05)


def test_brightness_sets_mean_intensity():
    red = apply_errors(GRAY_IMAGE, brightness=0.4)[0, 0, 0]
    assert SRGB_TO_LINEAR[red] == pytest.approx(0.4, abs=0.01)


def test_haze_raises_black_level():
    assert apply_errors(np.zeros_like(GRAY_IMAGE), haze=0.05).min() == 63


def test_warmth_amplifies_red_and_attenuates_blue():
    red, green, blue, _ = apply_errors(GRAY_IMAGE, warmth=0.3)[0, 0]
    assert red > green > blue


def test_contrast_increases_standard_deviation():
    assert apply_errors(RANDOM_IMAGE, contrast=1)[..., 1].std() > 1.3 * RANDOM_IMAGE.std()


def test_blur_reduces_standard_deviation():
    assert apply_errors(RANDOM_IMAGE, blur=1).std() < 0.4 * RANDOM_IMAGE.std()


def test_jpeg_error_decreases_with_quality():
    low_quality_error, high_quality_error = (
        np.abs(apply_errors(RANDOM_IMAGE, jpeg=quality) - RANDOM_IMAGE.astype(int)).mean()
        for quality in (30, 95)
    )
    assert low_quality_error > high_quality_error > 0


def test_exposure_varies_between_views_by_configured_stops():
    config = create_woodland_config(faults={"exposure": 0.3}, survey={"grid": 20})
    image = GRAY_IMAGE[:2, :2]
    levels = [apply_sensor_model(config, index, image, 0.0)[0, 0, 1] for index in range(400)]
    assert np.log2(SRGB_TO_LINEAR[levels]).std() == pytest.approx(0.3, rel=0.25)
