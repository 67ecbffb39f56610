"""Encoding of arrays as standard ROS messages, with the classes of either rclpy or rosbags."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from deep_forest_core.camera import Camera, get_quaternion

WORLD_FRAME_ID = "world"
CAMERA_FRAME_ID = "camera_optical"
NANOSECONDS_PER_SECOND = 10**9

DTYPES_BY_DEPTH = {"8U": "u1", "16U": "u2", "32F": "f4", "16S": "i2", "64F": "f8"}
"""The NumPy type of each channel depth that an image encoding can name."""

_NAMED_ENCODINGS = {"8UC1": "mono8", "8UC3": "rgb8", "16UC1": "mono16", "16UC3": "rgb16"}


def get_image_encoding(pixels: np.ndarray) -> str:
    """Return the ROS encoding of a (row, column, band) array, such as `rgb8` or `32FC4`."""
    depth = next(depth for depth, dtype in DTYPES_BY_DEPTH.items() if pixels.dtype == dtype)
    encoding = f"{depth}C{pixels.shape[2]}"
    return _NAMED_ENCODINGS.get(encoding, encoding)


@dataclass(frozen=True)
class MessageEncoder:
    """Builds messages from the classes of one message library.

    Attributes:
        get_message_class: Returns the class of a type name such as `sensor_msgs/msg/Image`.
        convert_bytes: Converts bytes to the library's representation of `uint8[]`.
        convert_floats: Converts a list to the library's representation of `float64[]`.
    """

    get_message_class: Callable[[str], Any]
    convert_bytes: Callable[[bytes], Any]
    convert_floats: Callable[[Any], Any]

    def encode_header(self, stamp_s: float, frame_id: str) -> Any:
        """Return a `std_msgs/Header`."""
        sec, nanosec = divmod(round(stamp_s * 1e9), NANOSECONDS_PER_SECOND)
        stamp = self._create_message("builtin_interfaces/msg/Time", sec=sec, nanosec=nanosec)
        return self._create_message("std_msgs/msg/Header", stamp=stamp, frame_id=frame_id)

    def encode_string(self, text: str) -> Any:
        """Return a `std_msgs/String`."""
        return self._create_message("std_msgs/msg/String", data=text)

    def encode_image(self, pixels: np.ndarray, header: Any) -> Any:
        """Return a `sensor_msgs/Image` of a (row, column) or (row, column, band) array."""
        pixels = np.atleast_3d(pixels)
        height, width, band_count = pixels.shape
        return self._create_message(
            "sensor_msgs/msg/Image",
            header=header,
            height=height,
            width=width,
            encoding=get_image_encoding(pixels),
            is_bigendian=0,
            step=width * band_count * pixels.itemsize,
            data=self.convert_bytes(pixels.tobytes()),
        )

    def encode_camera_info(self, camera: Camera, header: Any) -> Any:
        """Return a `sensor_msgs/CameraInfo` without distortion, binning or cropping."""
        full_image_roi = self._create_message(
            "sensor_msgs/msg/RegionOfInterest",
            x_offset=0,
            y_offset=0,
            height=0,
            width=0,
            do_rectify=False,
        )
        return self._create_message(
            "sensor_msgs/msg/CameraInfo",
            header=header,
            width=camera.width,
            height=camera.height,
            distortion_model="plumb_bob",
            d=self.convert_floats([0.0] * 5),
            k=camera.matrix.ravel(),
            r=np.eye(3).ravel(),
            p=camera.compute_projection(np.eye(4)).ravel(),
            binning_x=0,
            binning_y=0,
            roi=full_image_roi,
        )

    def encode_pose(self, pose: np.ndarray, header: Any) -> Any:
        """Return a `geometry_msgs/PoseStamped` of a 4 × 4 matrix."""
        pose_message = self._create_message(
            "geometry_msgs/msg/Pose",
            position=self._encode_components("Point", pose[:3, 3]),
            orientation=self._encode_components("Quaternion", get_quaternion(pose)),
        )
        return self._create_message(
            "geometry_msgs/msg/PoseStamped", header=header, pose=pose_message
        )

    def encode_transform(self, pose: np.ndarray, header: Any, child_frame_id: str) -> Any:
        """Return a `geometry_msgs/TransformStamped` of a 4 × 4 child-to-parent matrix."""
        transform = self._create_message(
            "geometry_msgs/msg/Transform",
            translation=self._encode_components("Vector3", pose[:3, 3]),
            rotation=self._encode_components("Quaternion", get_quaternion(pose)),
        )
        return self._create_message(
            "geometry_msgs/msg/TransformStamped",
            header=header,
            child_frame_id=child_frame_id,
            transform=transform,
        )

    def _encode_components(self, type_name: str, values: np.ndarray) -> Any:
        components = dict(zip("xyzw", values.tolist(), strict=False))
        return self._create_message(f"geometry_msgs/msg/{type_name}", **components)

    def _create_message(self, message_type: str, /, **fields: Any) -> Any:
        return self.get_message_class(message_type)(**fields)
