"""Wide-window matching and its evidence, on textured planes with known heights."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.flight import View
from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.model.unet.accumulation import accumulate_evidence
from deep_forest_infer.model.unet.evidence import CHANNELS
from deep_forest_infer.reconstruction.plane_sweep.surface import (
    match_surfaces,
    select_surface_neighbors,
)
from deep_forest_infer.reconstruction.texture import TEXTURE_UNIT

pytestmark = pytest.mark.xdist_group("depth_estimators")

CAMERA = Camera.from_fov(256, 256, 60)
CAMERA_HEIGHT_M = 40
PLANE_HEIGHT_M = 10
SECTION = MetricGrid.from_bounds((-3, -3, 0, 3, 3, 20))


def create_noise_texture(rng):
    values = cv2.GaussianBlur(rng.normal(size=(60, 120, 3)), (0, 0), 0.7)
    codes = values * TEXTURE_UNIT / np.sqrt(3) / values.std()
    return np.dstack([codes, np.ones(codes.shape[:2])]).astype(np.int8)


def create_shift_warps(plane_count):
    warps = np.tile(np.eye(2, 3), (plane_count, 1, 1, 1))
    warps[:, 0, 0, 2] = np.arange(plane_count)
    return warps


@given(st.integers(0, 10**6), st.integers(2, 27))
@settings(max_examples=10)
def test_match_surface_finds_plane_from_one_noisy_neighbor(seed, plane):
    rng = np.random.default_rng(seed)
    reference, noise = create_noise_texture(rng), create_noise_texture(rng)
    neighbor = np.roll(0.7 * reference + 0.7 * noise, plane, axis=1).astype(np.int8)
    [plane_index, _], [confidence, chance_confidence] = match_surfaces(
        [reference] * 2, [[neighbor], [noise]], [np.ones(1)] * 2, [create_shift_warps(30)] * 2
    )
    assert (np.abs(plane_index[:, :85] - plane) < 1).mean() > 0.99
    assert np.median(confidence[:, :85]) > 3 * np.median(chance_confidence)


def test_select_surface_neighbors_covers_all_sides():
    baselines = np.array([(x, 0.0) for x in np.linspace(0.1, 0.2, 10)] + [(-0.25, 0), (0, 0.25)])
    indices, weights = select_surface_neighbors(baselines)
    assert {10, 11} <= set(indices)
    assert len(set(indices)) == len(indices) == len(weights)


@pytest.fixture(scope="module")
def view_depths():
    """Three views of a plane whose fine detail differs in each, as leaves do in wind."""
    rng = np.random.default_rng(0)
    pattern = cv2.GaussianBlur(rng.normal(size=(256, 384)), (0, 0), 3)
    pixel_size_m = (CAMERA_HEIGHT_M - PLANE_HEIGHT_M) / CAMERA.fx
    views = []
    for shift_px in (0, 64, 128):
        detail = rng.normal(size=(256, 256))
        image = 128 + 20 * (pattern[:, shift_px : shift_px + 256] / pattern.std() + detail)
        position = ((shift_px - 64) * pixel_size_m, 0, CAMERA_HEIGHT_M)
        pose = create_pose(NADIR_ROTATION, position)
        views.append(View(str(shift_px), image.clip(0, 255).astype(np.uint8), CAMERA, pose))
    estimator = load_model().create_depth_estimator(poses_refined=True)
    estimator.add_views(views)
    return estimator.get_view_depths()


@pytest.mark.parametrize("channel", ["surface_hits", "coherence", "wide_coherence"])
def test_evidence_peaks_at_surface_whose_detail_does_not_match(view_depths, channel):
    codes = accumulate_evidence(view_depths, SECTION).channels[..., CHANNELS.index(channel)]
    peak_height_m = SECTION.heights[codes.mean(axis=(1, 2)).argmax()]
    assert peak_height_m == pytest.approx(PLANE_HEIGHT_M, abs=0.5)


def test_evidence_has_passes_above_surface_and_shadow_below(view_depths):
    evidence = accumulate_evidence(view_depths, SECTION)
    passes = evidence.decode_fraction("surface_passes")
    shadow = evidence.decode_fraction("surface_shadow")
    is_above = SECTION.heights > PLANE_HEIGHT_M + 2
    is_below = SECTION.heights < PLANE_HEIGHT_M - 2
    assert min(passes[is_above].mean(), shadow[is_below].mean()) > 0.5
    assert max(passes[is_below].mean(), shadow[is_above].mean()) < 0.02


def test_evidence_of_tile_equals_that_of_whole_grid(view_depths):
    whole_grid = MetricGrid.from_bounds((-16, -16, 0, 16, 16, 20))
    whole = accumulate_evidence(view_depths, whole_grid).channels[whole_grid.get_slices(SECTION)]
    tile = accumulate_evidence(view_depths, SECTION).channels
    differences = np.delete(np.abs(whole.astype(int) - tile), CHANNELS.index("wide_coherence"), 3)
    assert (differences > 1).mean() < 1e-3
