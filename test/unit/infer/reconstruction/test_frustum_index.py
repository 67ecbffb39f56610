"""The frustum index finds exactly the views that a test of each frustum would."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.grid import Bounds
from deep_forest_infer.reconstruction.base import compute_frustum_bounds
from deep_forest_infer.reconstruction.frustum_index import FrustumIndex

CAMERA = Camera.from_fov(40, 30, 50)


def create_view(position, angles_deg):
    rotation = Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix() @ NADIR_ROTATION
    return SimpleNamespace(camera=CAMERA, pose=create_pose(rotation, position))


@given(st.integers(0, 1000))
def test_select_views_agrees_with_frustum_bounds(seed):
    rng = np.random.default_rng(seed)
    views = [
        create_view((*rng.uniform(-50, 50, 2), 40), rng.uniform(-1, 1, 3) * (25, 25, 180))
        for _ in range(20)
    ]
    bounds = Bounds.from_corners((*rng.uniform(-20, 0, 2), 0), (*rng.uniform(1, 20, 2), 15))
    expected_ids = [
        id(view)
        for view in views
        if compute_frustum_bounds(CAMERA, view.pose, 40).intersects(bounds)
    ]
    assert list(map(id, FrustumIndex(views).select_views(bounds))) == expected_ids


def test_view_with_horizon_reaches_only_as_far_as_its_usable_rays():
    index = FrustumIndex([create_view((0, 0, 10), (70, 0, 0))])
    assert index.select_views(Bounds.from_corners((0, 18, 0), (1, 19, 1)))
    assert not index.select_views(Bounds.from_corners((0, 40, 0), (1, 41, 1)))
