from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.flight import View
from deep_forest_infer.imaging.rectification import (
    compute_nadir_camera,
    compute_nadir_rotation,
    crop_to_nadir_cone,
    fill_masked_pixels,
    is_near_nadir,
    limit_view_size,
    rectify_view,
)
from support.synthetic_flights import SEEDS, create_random_flight


def project_point(view, point):
    x, y, depth = view.camera.compute_projection(view.pose) @ [*point, 1]
    return np.array([x, y]) / depth


@given(SEEDS)
@settings(max_examples=10)
def test_rectify_view_looks_down_and_keeps_projection_consistent(seed):
    view = create_random_flight(seed, 1, tilt_sigma_deg=4, vary_cameras=True).views[0]
    point = view.position + 30 * view.pose[:3, 2]
    rows, columns = np.indices(view.image.shape[:2])
    x, y = project_point(view, point)
    view = replace(view, image=np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 8))
    rotation = compute_nadir_rotation(view.pose)
    camera = compute_nadir_camera(view.camera, view.pose, rotation, view.camera.fx, view.camera.fy)

    rectified = rectify_view(view, camera, rotation)

    blob = rectified.image[..., 0]
    centroid = (np.indices(blob.shape)[::-1] * blob).sum(axis=(1, 2)) / blob.sum()
    np.testing.assert_allclose(rectified.pose[:3, 2], (0, 0, -1), atol=1e-9)
    np.testing.assert_allclose(centroid, project_point(rectified, point), atol=0.1)


def test_limit_view_size_downscales_image_and_keeps_fov():
    view = create_random_flight(0, 5).views[0]
    limited = limit_view_size(view, 16)
    assert max(limited.image.shape[:2]) == 16
    assert limited.camera.fov == pytest.approx(view.camera.fov)


@pytest.mark.parametrize("max_image_size", [None, 1000])
def test_limit_view_size_returns_same_view_within_limit(max_image_size):
    view = create_random_flight(0, 3).views[0]
    assert limit_view_size(view, max_image_size) is view


def test_fill_masked_pixels_copies_nearest_valid_pixel():
    view = create_random_flight(0, 3).views[0]
    mask = np.ones(view.image.shape[:2], bool)
    mask[:, :4] = False
    filled = fill_masked_pixels(replace(view, mask=mask))
    np.testing.assert_array_equal(filled[:, :4], view.image[:, [4] * 4])
    np.testing.assert_array_equal(filled[:, 4:], view.image[:, 4:])


def create_tilted_view(tilt_deg, roll_deg=0):
    """Return a view whose two bands hold each pixel's column and row."""
    tilt = Rotation.from_euler("zx", (roll_deg, tilt_deg), degrees=True).as_matrix()
    image = np.indices((96, 128), np.uint8)[::-1].transpose(1, 2, 0).copy()
    pose = create_pose(tilt @ NADIR_ROTATION, (0, 0, 50))
    return View("tilted", image, Camera.from_fov(128, 96, 74), pose)


@given(st.floats(-52, 52), st.sampled_from([0, 90, 180, 270, 15]))
def test_crop_to_nadir_cone_keeps_rays_of_oblique_view(tilt_deg, roll_deg):
    view = create_tilted_view(tilt_deg, roll_deg)
    cropped = crop_to_nadir_cone(view)
    assert is_near_nadir(cropped.camera, cropped.pose)
    first_column, first_row = cropped.image[0, 0]
    assert cropped.camera.cx + first_column == view.camera.cx
    assert cropped.camera.cy + first_row == view.camera.cy


def test_crop_to_nadir_cone_returns_nadir_view_itself_and_rejects_level_view():
    nadir_view = create_tilted_view(0)
    assert crop_to_nadir_cone(nadir_view) is nadir_view
    assert crop_to_nadir_cone(create_tilted_view(90)) is None
