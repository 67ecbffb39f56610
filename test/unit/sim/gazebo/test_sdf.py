from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_sim.gazebo import sdf

CAMERA = Camera.from_fov(64, 48, 50)


def test_mesh_path_is_escaped_as_text():
    path = Path("/meshes/{{ 7 * 7 }} 'é'/a<b> & c.glb")
    document = sdf.render_ground_sdf(path)
    assert "a&lt;b&gt; &amp; c.glb" in document
    assert ElementTree.fromstring(document).findtext(".//uri") == str(path)


@pytest.mark.parametrize(("min_range_m", "expected_far_m"), [(50, 200), (750, 750)])
def test_drone_far_plane_covers_requested_range(min_range_m, expected_far_m):
    root = ElementTree.fromstring(sdf.render_drone_sdf("drone", CAMERA, "/image", min_range_m))
    assert float(root.findtext(".//far")) == expected_far_m


def test_slab_sensors_clip_to_their_slabs():
    pose = create_pose(NADIR_ROTATION, (0, 0, 35))
    document = sdf.render_slab_camera_sdf("slabs", CAMERA, pose, {"/low": 1.0, "/high": 10.0})
    sensors = ElementTree.fromstring(document).findall(".//sensor")
    assert [sensor.findtext("topic") for sensor in sensors] == ["/low", "/high"]
    clip_planes = [[float(plane.text) for plane in sensor.find(".//clip")] for sensor in sensors]
    np.testing.assert_allclose(clip_planes, [[33.865, 34.135], [24.865, 25.135]])
