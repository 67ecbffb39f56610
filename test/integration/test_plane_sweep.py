"""The plane sweep's compiled kernels, and its estimator on a simulated forest."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_infer.model.registry import load_model
from deep_forest_infer.reconstruction.plane_sweep.coarse_to_fine import CoarseToFineMatcher
from deep_forest_infer.reconstruction.plane_sweep.estimator import PlaneSweepEstimator
from deep_forest_infer.reconstruction.plane_sweep.neighbors import LOOKAHEAD_VIEW_COUNT
from deep_forest_infer.reconstruction.plane_sweep.sweep import pad_features, sweep_planes
from deep_forest_infer.reconstruction.scene_depth import estimate_scene_depth
from support.flights import add_pose_noise

pytestmark = pytest.mark.xdist_group("depth_estimators")


@pytest.fixture(scope="module")
def network():
    return load_model().network.features


@pytest.fixture(scope="module")
def view_depths(network, flight):
    return estimate_view_depths(network, flight.views)


def estimate_view_depths(network, views):
    estimator = PlaneSweepEstimator(network)
    estimator.add_views(views)
    return estimator.get_view_depths()


def compute_mean_confidence(view_depths):
    return np.mean([view_depth.depth_maps[0].confidence.mean() for view_depth in view_depths])


@given(st.integers(0, 10**6), st.integers(2, 17))
@settings(max_examples=10)
def test_sweep_planes_finds_plane_when_most_neighbors_are_occluded(seed, plane):
    rng = np.random.default_rng(seed)
    reference, *occluded = rng.integers(40, 256, (7, 3, 70, 130), np.uint8)
    shifts = [(1, 0), (0, -1), (-1, 1), *[(1, 1)] * len(occluded)]
    unoccluded = [np.roll(reference, (plane * y, plane * x), (1, 2)) for x, y in shifts[:3]]
    warps = np.tile(np.eye(2, 3), (20, len(shifts), 1, 1))
    warps[..., 2] = np.arange(20)[:, None, None] * np.array(shifts)
    neighbors = [pad_features(features) for features in unoccluded + occluded]
    [plane_index], [confidence] = sweep_planes([pad_features(reference)], [neighbors], [warps])
    np.testing.assert_allclose(plane_index[20:-20, 20:-20], plane, atol=0.2)
    assert np.median(confidence) > 0.5


@pytest.mark.parametrize("plane", [100, 255, 256, 500])
def test_sweep_planes_finds_any_of_600_planes_at_unmasked_pixels(plane):
    reference = np.random.default_rng(0).integers(40, 256, (3, 40, 700), np.uint8)
    reference[:, :10] = 0
    warps = np.tile(np.eye(2, 3), (600, 4, 1, 1))
    warps[..., 0, 2] = np.arange(600)[:, None]
    neighbors = [pad_features(np.roll(reference, plane, 2))] * 4
    [plane_index], [confidence] = sweep_planes([pad_features(reference)], [neighbors], [warps])
    np.testing.assert_allclose(plane_index[15:-5, 5:100], plane, atol=0.2)
    assert confidence[15:-5, 5:100].min() > 0.3
    assert not confidence[:10].any()


def test_estimator_gives_same_depths_when_views_arrive_singly(network, flight, view_depths):
    estimator = PlaneSweepEstimator(network)
    for view in flight:
        estimator.add_views([view])
    for actual, expected in zip(estimator.get_view_depths(), view_depths, strict=True):
        np.testing.assert_array_equal(actual.depth_maps[0].depth, expected.depth_maps[0].depth)


def test_get_view_depths_matches_only_lookahead_views(network, flight):
    estimator = PlaneSweepEstimator(network)
    estimator.add_views(flight.views)
    with patch.object(
        CoarseToFineMatcher,
        "estimate_depth",
        autospec=True,
        side_effect=CoarseToFineMatcher.estimate_depth,
    ) as estimate_depth:
        assert len(estimator.get_view_depths()) == len(flight)
    assert estimate_depth.call_count == LOOKAHEAD_VIEW_COUNT


def test_alignment_keeps_confidence_when_poses_are_off_by_pixels(network, flight, view_depths):
    noisy_view_depths = estimate_view_depths(network, add_pose_noise(flight, 0.1, 0.4).views)
    assert compute_mean_confidence(noisy_view_depths) > 0.6 * compute_mean_confidence(view_depths)


def test_estimator_omits_view_with_outlier_position(network, flight):
    views = list(flight)
    views[15] = replace(views[15], pose=views[15].pose + 1e5 * np.eye(4, k=3))
    assert len(estimate_view_depths(network, views)) == len(flight) - 1


@pytest.mark.parametrize("scale", [1e-3, 1, 40])
def test_estimate_scene_depth_is_between_crowns_and_ground_in_any_unit(flight, scale):
    assert 20 < estimate_scene_depth(flight.scale_positions(scale).views).depth / scale < 35
