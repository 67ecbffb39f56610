"""The contract of `DepthEstimator`, run on every registered implementation."""

from dataclasses import replace

import numpy as np
import pytest

from deep_forest_core.errors import InputError, InsufficientCoverageError, OptionError
from deep_forest_core.io.checkpoints import compute_digest
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.reconstruction.base import DEPTH_MAP_COUNT
from deep_forest_infer.reconstruction.registry import DEPTH_ESTIMATORS, create_depth_estimator
from deep_forest_infer.tasks.runner import TaskRunner
from support.synthetic_flights import create_plane_flight

pytestmark = pytest.mark.xdist_group("depth_estimators")

ALTITUDE_M = 30
# A new estimator adds the source of its trained network here.
NETWORK_LOADERS = {"plane_sweep": lambda: load_model().network.features}


@pytest.fixture(scope="module", params=DEPTH_ESTIMATORS)
def create_estimator(request):
    network = NETWORK_LOADERS[request.param]()

    def create_with_views(views, **options):
        estimator = create_depth_estimator(request.param, network=network, **options)
        estimator.add_views(views)
        return estimator

    return create_with_views


@pytest.fixture(scope="module")
def plane_flight():
    return create_plane_flight(ALTITUDE_M)


@pytest.fixture(scope="module")
def view_depths(create_estimator, plane_flight):
    return create_estimator(plane_flight.views).get_view_depths()


def assert_view_depths_equal(actual, expected):
    for view_depth, expected_view_depth in zip(actual, expected, strict=True):
        depth_maps = zip(view_depth.depth_maps, expected_view_depth.depth_maps, strict=True)
        for depth_map, expected_map in depth_maps:
            np.testing.assert_array_equal(depth_map.depth, expected_map.depth)
            np.testing.assert_array_equal(depth_map.confidence, expected_map.confidence)


def test_estimator_returns_cameras_and_poses_in_flight_order(plane_flight, view_depths):
    for view, view_depth in zip(plane_flight, view_depths, strict=True):
        assert view_depth.camera == view.camera
        np.testing.assert_array_equal(view_depth.pose, view.pose)


def test_estimator_returns_quantized_maps_of_halving_size(view_depths):
    depth_maps = view_depths[0].depth_maps
    assert len(depth_maps) == DEPTH_MAP_COUNT
    for level, (_, depth, confidence) in enumerate(depth_maps):
        assert (depth.dtype, confidence.dtype) == (np.uint16, np.uint8)
        assert depth.shape == confidence.shape
        np.testing.assert_allclose(depth.shape, np.divide(depth_maps[0].depth.shape, 2**level))


def test_estimator_reconstructs_plane(view_depths):
    for view_depth in view_depths:
        pixel_to_ray, depth, confidence = view_depth.depth_maps[0]
        rows, columns = np.nonzero(confidence > 50)
        rays = pixel_to_ray @ [columns, rows, np.ones(len(rows))]
        heights = view_depth.pose[2, 3] + rays[2] * depth[rows, columns] * view_depth.depth_unit
        assert len(rows) > 0.5 * depth.size
        assert np.median(np.abs(heights)) < 0.02 * ALTITUDE_M
        assert view_depth.near_depth < ALTITUDE_M < view_depth.far_depth


def test_estimator_result_is_independent_of_batching_and_speculation(
    create_estimator, plane_flight, view_depths
):
    estimator = create_estimator([])
    for view in plane_flight:
        estimator.add_views([view])
        estimator.match_speculatively(skip_newest=1, max_count=2)
    assert_view_depths_equal(estimator.get_view_depths(), view_depths)


def test_match_flight_equals_incremental_result_with_unusable_views(create_estimator):
    views = list(create_plane_flight(ALTITUDE_M, grid_size=5))
    blank_view = replace(views[3], image=np.zeros_like(views[3].image), pose=views[-1].pose)
    mask = np.ones(views[14].image.shape[:2], bool)
    mask[:10] = False
    views[14] = replace(views[14], mask=mask)
    views[15:15] = [blank_view, views[2]]
    expected = create_estimator(views).get_view_depths()
    actual = create_estimator([]).match_flight(views, TaskRunner())
    assert len(actual) == len(views) - 2
    assert compute_digest(actual) == compute_digest(expected)


def test_estimator_keeps_finalized_results_when_views_are_added(create_estimator, plane_flight):
    estimator = create_estimator(plane_flight.views[:14])
    assert len(estimator.get_view_depths()) == 14
    finalized = list(estimator.finalized_view_depths)
    estimator.add_views(plane_flight.views[14:])
    assert estimator.finalized_view_depths[: len(finalized)] == finalized
    assert estimator.get_view_depths()[: len(finalized)] == finalized


def test_match_speculatively_returns_false_when_all_views_are_matched(
    create_estimator, plane_flight
):
    estimator = create_estimator(plane_flight.views)
    estimator.match_speculatively(skip_newest=0, max_count=len(plane_flight))
    assert not estimator.match_speculatively(skip_newest=0, max_count=1)


def test_estimator_stores_encoded_appearance(create_estimator, plane_flight):
    factory_bands = []

    def create_encoder(whitening, bands, sample_pyramids):
        factory_bands.append(bands)
        return lambda pyramid: pyramid[0].masks.sum(axis=(1, 2))[:, None]

    estimator = create_estimator(plane_flight.views, appearance_encoder_factory=create_encoder)
    appearances = [view_depth.appearance for view_depth in estimator.get_view_depths()]
    np.testing.assert_array_equal(appearances, [[128**2]] * len(plane_flight))
    assert factory_bands == [plane_flight.views[0].bands]


def test_estimator_omits_blank_view(create_estimator, plane_flight):
    views = list(plane_flight)
    views[5] = replace(views[5], image=np.zeros_like(views[5].image))
    assert len(create_estimator(views).get_view_depths()) == len(views) - 1


def test_estimator_rejects_too_few_views(create_estimator, plane_flight):
    with pytest.raises(InsufficientCoverageError, match="or more views"):
        create_estimator(plane_flight.views[:1]).get_view_depths()


def test_estimator_rejects_stationary_camera(create_estimator, plane_flight):
    with pytest.raises(InsufficientCoverageError, match="too little parallax"):
        create_estimator([plane_flight.views[0]] * 8).get_view_depths()


def test_estimator_rejects_poses_in_millimeters(create_estimator, plane_flight):
    with pytest.raises(InputError, match="check the scale"):
        create_estimator(plane_flight.scale_positions(1000).views).get_view_depths()


def test_create_depth_estimator_rejects_unknown_name():
    with pytest.raises(OptionError, match="plane_sweep, got 'other'"):
        create_depth_estimator("other", network=None)
