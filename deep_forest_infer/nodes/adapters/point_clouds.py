"""The wire format of the occupancy clouds, and the headers of a survey's messages."""

import numpy as np
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header

from deep_forest_core.frames import WorldFrame
from deep_forest_core.nodes.conversions import ROS_ENCODER, encode_point_cloud
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.live.survey import SurveyProgress

# The frame id of a georeferenced evidence cloud. float32 cannot hold UTM coordinates precisely,
# so its points are offsets from `WorldFrame.origin`.
UTM_OFFSET_FRAME_ID = "utm_offset"
OCCUPANCY_POINT_DTYPE = np.dtype([(name, "<f4") for name in ("x", "y", "z", "occupancy")])


def create_survey_header(progress: SurveyProgress) -> Header:
    """Return a header with the frame of the poses and the stamp of the latest view."""
    return ROS_ENCODER.encode_header(progress.stamp_s, progress.frame_id)


def extract_occupied_points(volume: Volume, frame: WorldFrame) -> np.ndarray:
    """Return the occupied voxels of a volume in the frame of the poses.

    Args:
        volume: The volume.
        frame: The transform from the frame of the poses to the frame of `volume`.

    Returns:
        A float32 array of shape (point, 4): x, y and z in metres, and the occupancy.
    """
    points = volume.get_occupied_points()
    points[:, :3] = frame.transform_to_input(points[:, :3])
    return points.astype("<f4")


def encode_occupancy_cloud(points: np.ndarray, header: Header) -> PointCloud2:
    """Encode float32 points of shape (point, 4) with the fields x, y, z and occupancy."""
    return encode_point_cloud(points.view(OCCUPANCY_POINT_DTYPE)[:, 0], header)
