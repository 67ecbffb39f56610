"""Visualization of the trajectory and the camera, for RViz and Foxglove."""

from collections.abc import Sequence

import numpy as np
from geometry_msgs.msg import Point
from nav_msgs.msg import Path
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker

from deep_forest_core.camera import Camera
from deep_forest_core.nodes.base import LATCHED_QOS, ForestNode
from deep_forest_core.nodes.conversions import ROS_ENCODER

_MAX_PATH_POSES = 400
_FRUSTUM_DEPTH_M = 4.0
_LINE_WIDTH_M = 0.1
# Pairs of vertex indices: 0 to 3 are the image corners, and 4 is the camera centre.
_FRUSTUM_EDGES = [4, 0, 4, 1, 4, 2, 4, 3, 0, 1, 1, 3, 3, 2, 2, 0]


class TrajectoryPublisher:
    """Publishes the latched topics `flight/path` and `flight/camera`."""

    def __init__(self, node: ForestNode) -> None:
        self._node = node
        self._path_publisher = node.create_publisher(Path, "flight/path", LATCHED_QOS)
        self._camera_publisher = node.create_publisher(Marker, "flight/camera", LATCHED_QOS)

    @property
    def is_only_publisher(self) -> bool:
        """Whether no other node publishes `flight/path`."""
        return bool(self._node.count_publishers(self._path_publisher.topic_name) == 1)

    def publish_trajectory(
        self, poses: Sequence[np.ndarray] | np.ndarray, camera: Camera, header: Header
    ) -> None:
        """Publish the path through `poses`, and the frustum of `camera` at the last pose.

        Args:
            poses: One or more 4 × 4 camera-to-world matrices. A long path is subsampled, and
                always ends at the last pose.
            camera: The camera of the last pose.
            header: The header of both messages.
        """
        stride = 1 + len(poses) // _MAX_PATH_POSES
        sampled_poses = poses[(len(poses) - 1) % stride :: stride]
        pose_messages = [ROS_ENCODER.encode_pose(pose, header) for pose in sampled_poses]
        self._path_publisher.publish(Path(header=header, poses=pose_messages))

        corners = camera.compute_corner_rays(np.eye(3)) * _FRUSTUM_DEPTH_M
        vertices = np.vstack([corners, np.zeros(3)])
        marker = Marker(
            header=header,
            ns="camera",
            type=Marker.LINE_LIST,
            pose=pose_messages[-1].pose,
            points=[Point(x=x, y=y, z=z) for x, y, z in vertices[_FRUSTUM_EDGES].tolist()],
            color=ColorRGBA(r=1.0, g=0.6, b=0.0, a=1.0),
        )
        marker.scale.x = _LINE_WIDTH_M
        self._camera_publisher.publish(marker)
