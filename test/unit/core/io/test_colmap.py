import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import Camera, create_pose
from deep_forest_core.errors import InputError
from deep_forest_core.flight import View
from deep_forest_core.io.colmap import encode_model, read_model


def test_text_model_round_trip_preserves_camera_and_pose(tmp_path):
    camera = Camera(4, 2, 5.0, 6.0, 1.5, 0.25)
    pose = create_pose(Rotation.from_rotvec([3, 0.1, 0.2]).as_matrix(), (1, 2, 30))
    view = View("view 1.png", np.zeros((2, 4), np.uint8), camera, pose)
    for name, contents in encode_model([view]).items():
        (tmp_path / name).write_bytes(contents)
    [image] = read_model(tmp_path)
    assert (image.name, image.lens.camera) == ("view 1.png", camera)
    np.testing.assert_allclose(image.pose, pose, atol=1e-12)


def test_read_model_locates_unsupported_camera_model(tmp_path):
    (tmp_path / "cameras.txt").write_text("# comment\n1 FOV 4 2 5 5 2 1 0.9\n")
    with pytest.raises(InputError, match=r"cameras\.txt, line 2: the camera model FOV"):
        read_model(tmp_path)
