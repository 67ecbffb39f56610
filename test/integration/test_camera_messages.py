"""Decoding of camera messages that have the real ROS 1 and ROS 2 types."""

import cv2
import numpy as np
import pytest

from deep_forest_core.camera import Camera
from deep_forest_core.flight import View
from deep_forest_core.messages.decoding import decode_camera_info, decode_image_message
from deep_forest_infer.sources.bag.recording import Recording
from support.bags import build_message, get_test_typestore

MAX_JPEG_MEAN_ERROR = 6


def test_raw_and_compressed_frames_of_real_camera_agree(shared_data):
    directory = shared_data / "bags/cras"
    with (
        Recording(directory / "raw.bag") as raw_bag,
        Recording(directory / "compressed.bag") as compressed_bag,
    ):
        assert len(raw_bag.message_types) == 4
        for topic in raw_bag.message_types:
            [raw] = raw_bag.read_messages(topic)
            [compressed] = compressed_bag.read_messages(f"{topic}/compressed")
            expected = decode_image_message(raw.message).astype(float)
            actual = decode_image_message(compressed.message)
            assert np.abs(actual - expected).mean() < MAX_JPEG_MEAN_ERROR


@pytest.mark.parametrize("is_ros1", [False, True])
@pytest.mark.parametrize(
    ("distortion_model", "coefficients"),
    [
        ("plumb_bob", [-0.2, 0.05, 0.002, -0.003, 0.01]),
        ("rational_polynomial", [0.5, 0.1, 0.001, 0.002, 0.0, 0.7, 0.2, 0.01]),
        ("equidistant", [0.03, -0.01, 0.002, 0.0]),
        ("equidistant", [0.0] * 4),
    ],
)
def test_undistorted_point_matches_pinhole_projection_after_binning_and_cropping(
    is_ros1, distortion_model, coefficients
):
    sensor = Camera(1280, 960, 900, 910, 650.5, 470)
    point = np.array([[[0.3, -0.22, 1.0]]])
    project = cv2.fisheye.projectPoints if distortion_model == "equidistant" else cv2.projectPoints
    distorted_pixel, _ = project(
        point, np.zeros(3), np.zeros(3), sensor.matrix, np.array(coefficients)
    )
    offsets = np.indices((1280, 960)).T - distorted_pixel.ravel()
    sensor_image = np.exp(-(offsets**2).sum(axis=2) / 50)
    image = cv2.resize(sensor_image[100:900, 200:1200], (500, 400), interpolation=cv2.INTER_AREA)
    fields = {
        "width": 1280,
        "height": 960,
        "k": sensor.matrix.ravel(),
        "d": coefficients,
        "distortion_model": distortion_model,
        "binning_x": 2,
        "binning_y": 2,
        "roi": {"x_offset": 200, "y_offset": 100, "width": 1000, "height": 800},
    }
    info = build_message(get_test_typestore(is_ros1), "sensor_msgs/msg/CameraInfo", fields)

    lens = decode_camera_info(info)
    intensity = lens.undistort_view(View("", image, lens.camera, np.eye(4))).image[..., 0]

    centroid = (np.indices(intensity.shape)[::-1] * intensity).sum(axis=(1, 2)) / intensity.sum()
    np.testing.assert_allclose(centroid, (lens.camera.matrix @ point.ravel())[:2], atol=0.1)
