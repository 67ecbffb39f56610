import numpy as np
import pytest

from deep_forest_core.camera import (
    NADIR_ROTATION,
    Camera,
    create_pose,
    create_pose_from_quaternion,
    get_quaternion,
)
from deep_forest_core.errors import InputError, OptionError


def test_from_fov_matches_thesis_camera():
    camera = Camera.from_fov(512, 512, 50)
    assert (camera.cx, camera.fx) == (255.5, pytest.approx(548.99, abs=0.01))


@pytest.mark.parametrize("fov", [0, 180, np.nan])
def test_from_fov_rejects_angle_out_of_range(fov):
    with pytest.raises(OptionError, match="between 0 and 180"):
        Camera.from_fov(4, 4, fov)


def test_resize_preserves_corner_rays():
    camera = Camera(640, 480, 500, 510, 300.5, 250)
    np.testing.assert_allclose(
        camera.resize_to(160, 100).compute_corner_rays(NADIR_ROTATION),
        camera.compute_corner_rays(NADIR_ROTATION),
    )


def test_quaternion_round_trip_preserves_pose():
    pose = create_pose(NADIR_ROTATION, (1, 2, 3))
    np.testing.assert_allclose(create_pose_from_quaternion(get_quaternion(pose), pose[:3, 3]), pose)


def test_create_pose_rejects_zero_quaternion():
    with pytest.raises(InputError, match="non-zero quaternion"):
        create_pose_from_quaternion(np.zeros(4), np.zeros(3))
