import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.flight import View
from deep_forest_infer.training.augmentation import (
    apply_random_symmetry,
    perturb_pose,
    select_view_indices,
    simulate_thermal_images,
)

ALTITUDE_M = 40


@pytest.fixture
def view():
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    pose = create_pose(NADIR_ROTATION, (0, 0, ALTITUDE_M))
    return View("view.png", image, Camera.from_fov(64, 64, 50), pose)


def test_random_symmetry_produces_eight_orientations():
    rng = np.random.default_rng(0)
    square = np.arange(4).reshape(2, 2)
    assert len({apply_random_symmetry(square, (0, 1), rng).tobytes() for _ in range(100)}) == 8


@given(view_count=st.integers(2, 200), seed=st.integers(0, 1000))
def test_selected_views_are_distinct_ordered_and_bounded(view_count, seed):
    rng = np.random.default_rng(seed)
    indices = select_view_indices(rng.random((view_count, 2)), rng)
    assert 2 <= len(indices) <= min(view_count, 28)
    assert (np.diff(indices) > 0).all()


def test_selected_views_include_few_views_one_side_and_whole_flight():
    positions = np.stack([np.arange(60.0), np.zeros(60)], axis=1)
    rng = np.random.default_rng(0)
    selections = [select_view_indices(positions, rng) for _ in range(200)]
    assert {2, 3, 4, 5} <= set(map(len, selections))
    assert all(np.ptp(indices) < 10 for indices in selections if len(indices) <= 5)
    spans = [np.ptp(indices) for indices in selections if len(indices) > 5]
    assert min(spans) < 20
    assert max(spans) > 50


def test_perturbed_pose_displaces_image_by_requested_error(view):
    rng = np.random.default_rng(0)
    poses = [perturb_pose(view, 1.5, ALTITUDE_M, rng).pose for _ in range(500)]
    origins = np.array([view.camera.compute_projection(pose)[:, 3] for pose in poses])
    pixels = origins[:, :2] / origins[:, 2:]
    assert np.sqrt(pixels.var(axis=0).sum()) == pytest.approx(1.5, rel=0.1)


def test_thermal_image_has_one_band_of_low_contrast(view):
    [thermal_view] = simulate_thermal_images([view], np.random.default_rng(0))
    assert thermal_view.image.size == 64 * 64
    assert thermal_view.image.mean() == pytest.approx(0.5, abs=0.1)
    assert 0 < thermal_view.image.std() < 0.1
