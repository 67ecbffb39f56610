import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.grid import MetricGrid
from deep_forest_infer.reconstruction.base import DEPTH_STEP_COUNT, DepthMap, RayTexture, ViewDepth

CAMERA = Camera.from_fov(8, 8, 90)


def create_view_depth():
    """Return a view from (0, 0, 30) of a plane 20 m below."""
    depth_map = DepthMap(
        NADIR_ROTATION @ np.linalg.inv(CAMERA.matrix),
        np.full((8, 8), DEPTH_STEP_COUNT // 2, np.uint16),
        np.full((8, 8), 255, np.uint8),
    )
    pose = create_pose(NADIR_ROTATION, (0, 0, 30))
    texture = RayTexture(depth_map.pixel_to_ray, np.zeros((8, 8, 4), np.int8))
    return ViewDepth(
        CAMERA, pose, [depth_map], depth_map, texture, np.empty(0), near_depth=5, far_depth=40
    )


def compute_world_point(view_depth, row, column):
    pixel_to_ray, depth, _ = view_depth.depth_maps[0]
    depth_m = depth[row, column] * view_depth.depth_unit
    return view_depth.pose[:3, 3] + pixel_to_ray @ (column, row, 1) * depth_m


def test_matched_bounds_end_at_matched_depth():
    bounds = create_view_depth().matched_bounds
    np.testing.assert_allclose(bounds.to_tuple(), (-20, -20, 10, 20, 20, 30))


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [((25, 0, 0, 28, 3, 3), True), ((25, 0, 10, 28, 3, 13), False), ((0, 0, 31, 3, 3, 34), False)],
)
def test_intersects_grid_uses_frustum_at_grid_floor(bounds, expected):
    assert create_view_depth().intersects_grid(MetricGrid.from_bounds(bounds, 1)) == expected


@given(st.floats(-180, 180), st.floats(-1000, 1000))
def test_apply_transform_moves_surface_points(yaw_deg, offset_m):
    rotation = Rotation.from_euler("z", yaw_deg, degrees=True).as_matrix()
    transform = create_pose(rotation, (offset_m, 2, 3))
    view_depth = create_view_depth()
    expected = transform @ [*compute_world_point(view_depth, 1, 6), 1]
    actual = compute_world_point(view_depth.apply_transform(transform), 1, 6)
    np.testing.assert_allclose(actual, expected[:3], atol=1e-9)
