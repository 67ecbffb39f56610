"""The camera model and bundle adjustment, on synthetic keypoints."""

import itertools

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.flight import View
from deep_forest_infer.poses.refinement.bundle_adjustment import adjust_bundle
from deep_forest_infer.poses.refinement.camera_model import (
    FOCAL_INDEX,
    LENS_PARAMETER_COUNT,
    compute_row_timing,
    project_directions,
    resample_view,
)
from deep_forest_infer.poses.refinement.keypoint_matching import Keypoints, MatchGraph

CAMERA = Camera.from_fov(160, 120, 70)
ROW_TIMING = np.array(compute_row_timing(CAMERA))
NO_LENS = np.zeros(LENS_PARAMETER_COUNT)
ALTITUDE_M = 40
VIEW_COUNT = 9
POINT_COUNT = 120
KEYPOINT_SIGMA = 2e-4


def adjust_synthetic_flight(
    *, lens=NO_LENS, shutter_sigma_deg=0, tilt_sigma_deg=0, position_sigmas_m=(0.5,) * VIEW_COUNT
):
    """Return the adjustment of a grid of views with noisy poses, their true poses and shutters."""
    rng = np.random.default_rng(0)
    points = rng.uniform((-14, -10, 0), (14, 10, 10), (POINT_COUNT, 3))
    shutters = np.radians(rng.normal(0, shutter_sigma_deg, (VIEW_COUNT, 6)))
    true_poses, views, keypoints = [], [], {}
    for index, (x, y) in enumerate(itertools.product((-8, 0, 8), repeat=2)):
        tilt, angle_error = Rotation.from_rotvec(
            rng.normal(size=(2, 3)) * [[tilt_sigma_deg], [2]], degrees=True
        ).as_matrix()
        pose = create_pose(tilt @ NADIR_ROTATION, (x, y, ALTITUDE_M))
        directions = ((points - pose[:3, 3]) @ pose[:3, :3]).T
        rays = project_directions(directions, lens, shutters[index, :, None], ROW_TIMING).T
        rays += rng.normal(0, KEYPOINT_SIGMA, rays.shape)
        keypoints[index] = Keypoints(rays, rays, np.empty(0), CAMERA.fx)
        sigma_m = position_sigmas_m[index]
        measured_pose = create_pose(angle_error @ pose[:3, :3], rng.normal(pose[:3, 3], sigma_m))
        image = np.zeros((CAMERA.height, CAMERA.width), np.uint8)
        views.append(View("", image, CAMERA, measured_pose, position_sigma_m=(sigma_m, sigma_m)))
        true_poses.append(pose)
    matches = np.tile(np.arange(POINT_COUNT), (2, 1)).T
    correspondences = dict.fromkeys(itertools.pairwise(range(VIEW_COUNT)), matches)
    graph = MatchGraph(np.array([view.pose for view in views]), keypoints, correspondences, 8)
    result = adjust_bundle(views, graph, list(range(VIEW_COUNT)), ALTITUDE_M)
    return result, np.array(true_poses), shutters


def test_adjust_bundle_keeps_pinhole_model_of_ideal_camera():
    result, _, _ = adjust_synthetic_flight()
    assert result.is_consistent.all()
    assert not result.lens.any()
    assert not result.shutters.any()
    assert np.median(result.errors_px) < 1.5 * KEYPOINT_SIGMA * CAMERA.fx


def test_adjust_bundle_recovers_shutters_and_distortion():
    lens = np.array([0, 0.05, 0, 0, 0, 0, 0])
    result, _, shutters = adjust_synthetic_flight(
        lens=lens, shutter_sigma_deg=0.8, position_sigmas_m=(0.03,) * VIEW_COUNT
    )
    assert np.degrees(np.abs(result.shutters - shutters)).mean() < 0.1
    assert result.lens[1] == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize(("tilt_sigma_deg", "expected"), [(0, 0), (10, 0.03)])
def test_adjust_bundle_frees_focal_length_only_with_tilt(tilt_sigma_deg, expected):
    lens = np.array([0.03, 0, 0, 0, 0, 0, 0])
    result, _, _ = adjust_synthetic_flight(lens=lens, tilt_sigma_deg=tilt_sigma_deg)
    assert result.lens[FOCAL_INDEX] == pytest.approx(expected, rel=0.1)


def test_adjust_bundle_follows_positions_with_better_stated_accuracy():
    result, true_poses, _ = adjust_synthetic_flight(position_sigmas_m=(0.02, 3) * 4 + (0.02,))
    assert np.abs(result.poses[:, :3, 3] - true_poses[:, :3, 3]).max() < 0.1


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_project_directions_agrees_with_opencv_distortion(seed):
    rng = np.random.default_rng(seed)
    coefficients = rng.uniform(-1, 1, 4) * (0.1, 0.05, 0.005, 0.005)
    directions = rng.uniform((-0.6, -0.6, 1), (0.6, 0.6, 2), (20, 3))
    lens = np.array([0, *coefficients, 0, 0])
    actual = project_directions(directions.T, lens, np.zeros((6, 1)), ROW_TIMING).T
    expected, _ = cv2.projectPoints(directions, np.zeros(3), np.zeros(3), np.eye(3), coefficients)
    np.testing.assert_allclose(actual, expected[:, 0], atol=1e-9)


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_resample_view_rotates_each_recorded_row_to_middle_row(seed):
    shutter = np.radians(np.random.default_rng(seed).uniform(-2, 2, 6))
    rows, columns = np.indices((CAMERA.height, CAMERA.width)).reshape(2, -1)
    times = (2 * rows[:, None] + 1) / CAMERA.height - 1
    rays = np.linalg.solve(CAMERA.matrix, [columns, rows, np.ones(len(rows))]).T
    rays = Rotation.from_rotvec(times * shutter[:3] + times**2 * shutter[3:]).apply(rays)
    ideal_pixels = (rays / rays[:, 2:] @ CAMERA.matrix.T)[:, :2]
    image = ideal_pixels.reshape(CAMERA.height, CAMERA.width, 2).astype(np.float32)
    view = resample_view(View("", image, CAMERA, np.eye(4)), NO_LENS, shutter)
    errors_px = np.abs(view.image - np.dstack([columns, rows]).reshape(image.shape))
    assert errors_px[16:-16, 16:-16].max() < 0.25
    assert view.mask[16:-16, 16:-16].all()
