import math
from dataclasses import replace

import numpy as np
import pytest

from deep_forest_infer.reconstruction.scene_depth import (
    MIN_DEPTH_CONFIDENCE,
    InsufficientParallaxError,
    estimate_flight_depth,
    estimate_scene_depth,
    select_spread_views,
)
from support.synthetic_flights import create_plane_flight


@pytest.fixture(scope="module")
def plane_flight():
    return create_plane_flight(30)


@pytest.mark.parametrize(("altitude_m", "scale"), [(18, 1), (24, 1e-3), (31, 40)])
def test_estimate_scene_depth_equals_altitude_above_plane_in_any_unit(altitude_m, scale):
    # The baselines are the same at every altitude, so only the images determine the result.
    # The estimate is this precise only if adjacent thumbnails are shifted by over 4 pixels.
    flight = create_plane_flight(altitude_m).scale_positions(scale)
    depth, confidence = estimate_scene_depth(flight.views)
    assert depth == pytest.approx(altitude_m * scale, rel=0.03)
    assert confidence > MIN_DEPTH_CONFIDENCE


def test_estimate_scene_depth_has_low_confidence_for_unrelated_images(plane_flight):
    rng = np.random.default_rng(0)
    views = [replace(view, image=rng.permutation(view.image)) for view in plane_flight]
    assert estimate_scene_depth(views).confidence < MIN_DEPTH_CONFIDENCE


def test_estimate_scene_depth_returns_nan_for_stationary_camera(plane_flight):
    depth, confidence = estimate_scene_depth([plane_flight.views[0]] * 5)
    assert math.isnan(depth)
    assert confidence == 0


def test_estimate_flight_depth_raises_for_stationary_camera(plane_flight):
    with pytest.raises(InsufficientParallaxError, match="too little parallax"):
        estimate_flight_depth([plane_flight.views[0]] * 5)


def test_select_spread_views_keeps_corners_in_flight_order(plane_flight):
    indices = [plane_flight.views.index(view) for view in select_spread_views(plane_flight.views)]
    assert len(indices) == 12
    assert indices == sorted(indices)
    assert {0, 3, 12, 15} <= set(indices)
