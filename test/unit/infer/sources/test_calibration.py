"""Reading of ROS camera calibration files."""

import pytest

from deep_forest_core.camera import Camera
from deep_forest_core.errors import InputError
from deep_forest_infer.sources.calibration import read_calibration

CALIBRATION = """\
image_width: 640
image_height: 480
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [500.,   0.     , 320.5,
         0.     , 510., 239.,
         0.     ,   0.     ,   1.     ]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.2, 0.05, 2e-3, -3.0e-03, 0.000000]
projection_matrix:
  rows: 3
  cols: 4
  data: [450, 0, 321, 0, 0, 460, 240, 0, 0, 0, 1, 0]
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "camera.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_calibration_returns_camera_matrix_and_distortion(path, encoding):
    path.write_text(CALIBRATION, encoding, newline="\r\n")
    lens = read_calibration(path)
    assert lens.camera == Camera(640, 480, 500, 510, 320.5, 239)
    assert lens.distortion == (-0.2, 0.05, 0.002, -0.003, 0)


def test_read_calibration_returns_projection_matrix_when_rectified(path):
    path.write_text(CALIBRATION)
    lens = read_calibration(path, rectified=True)
    assert lens.camera == Camera(640, 480, 450, 460, 321, 240)
    assert not lens.has_distortion


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "the top level is not a mapping"),
        ("a: [", "not valid YAML"),
        (CALIBRATION.replace("image_width", "width"), "the key 'image_width' is missing"),
        (CALIBRATION.replace("510., ", ""), "camera_matrix must have 9 numbers, got 8"),
    ],
    ids=["empty", "syntax", "missing_key", "short_matrix"],
)
def test_read_calibration_names_file_and_cause_when_invalid(path, text, expected_message):
    path.write_text(text)
    with pytest.raises(InputError, match=rf"camera\.yaml is not .*{expected_message}"):
        read_calibration(path)
