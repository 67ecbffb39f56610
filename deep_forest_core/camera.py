"""Pinhole cameras and camera poses.

Cameras use OpenCV's axes (x right, y down, z forward), with the centre of the first pixel at
(0, 0). A pose is a 4 × 4 camera-to-world matrix.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from deep_forest_core.errors import InputError, OptionError

NADIR_ROTATION = np.diag([1.0, -1.0, -1.0])
"""Camera-to-world rotation for looking straight down, with image right +x and image up +y."""

MAX_COORDINATE = 1e12
"""A coordinate of this magnitude, in any unit, is rejected like an infinite one."""

_MIN_QUATERNION_COMPONENT = 1e-9


@dataclass(frozen=True)
class Camera:
    """The intrinsics of a pinhole camera, in pixels.

    Raises:
        InputError: A value is not finite, or a focal length is not positive.
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float

    def __post_init__(self) -> None:
        is_finite = np.abs(self.matrix).max() < MAX_COORDINATE
        if not (is_finite and min(self.fx, self.fy) > 1 / MAX_COORDINATE):
            raise InputError(f"focal lengths must be positive and finite, got {self}")

    @classmethod
    def from_fov(cls, width: int, height: int, fov: float) -> Self:
        """Create a camera with square pixels and a centred principal point.

        Args:
            width: The image width in pixels.
            height: The image height in pixels.
            fov: The horizontal field of view in degrees.

        Raises:
            OptionError: `fov` is not between 0 and 180 degrees.
        """
        if not 0 < fov < 180:
            raise OptionError(
                f"the field of view (fov) must be between 0 and 180 degrees, got {fov}"
            )
        focal_length = width / 2 / math.tan(math.radians(fov) / 2)
        return cls(width, height, focal_length, focal_length, (width - 1) / 2, (height - 1) / 2)

    @property
    def matrix(self) -> np.ndarray:
        """The 3 × 3 intrinsic matrix."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    @property
    def fov(self) -> float:
        """The horizontal field of view in degrees."""
        return math.degrees(2 * math.atan(self.width / 2 / self.fx))

    def resize_to(self, width: int, height: int) -> "Camera":
        """Return the camera of the image resized to `width` × `height` pixels."""
        scale_x, scale_y = width / self.width, height / self.height
        cx = (self.cx + 0.5) * scale_x - 0.5
        cy = (self.cy + 0.5) * scale_y - 0.5
        return Camera(width, height, self.fx * scale_x, self.fy * scale_y, cx, cy)

    def crop_margins(self, columns: int, rows: int) -> "Camera":
        """Return the camera of the image with `columns` and `rows` removed from each side."""
        width, height = self.width - 2 * columns, self.height - 2 * rows
        return Camera(width, height, self.fx, self.fy, self.cx - columns, self.cy - rows)

    def compute_projection(self, pose: np.ndarray) -> np.ndarray:
        """Return the 3 × 4 matrix from world points to (column × depth, row × depth, depth)."""
        return self.matrix @ np.linalg.inv(pose)[:3]

    def compute_corner_rays(self, rotation: np.ndarray) -> np.ndarray:
        """Return the directions through the outer corners of the image.

        Args:
            rotation: The 3 × 3 camera-to-world rotation.

        Returns:
            A (4, 3) array of rays of unit depth: top left, top right, bottom left, bottom right.
        """
        corners = [(x, y, 1) for y in (-0.5, self.height - 0.5) for x in (-0.5, self.width - 0.5)]
        return np.array(corners) @ (rotation @ np.linalg.inv(self.matrix)).T


def create_pose(rotation: np.ndarray, position: np.ndarray | tuple[float, ...]) -> np.ndarray:
    """Return the 4 × 4 matrix of a 3 × 3 `rotation` and an (x, y, z) `position`."""
    pose = np.eye(4)
    pose[:3, :3] = rotation
    pose[:3, 3] = position
    return pose


def create_pose_from_quaternion(xyzw: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return the 4 × 4 matrix of a scalar-last quaternion and an (x, y, z) `position`.

    Raises:
        InputError: A value is not finite, or the quaternion is zero.
    """
    is_finite = np.abs([*xyzw, *position]).max() < MAX_COORDINATE
    if not (is_finite and np.abs(xyzw).max() > _MIN_QUATERNION_COMPONENT):
        raise InputError(
            "a pose needs a finite position and a finite, non-zero quaternion, "
            f"got position {position}, quaternion {xyzw}"
        )
    return create_pose(Rotation.from_quat(xyzw).as_matrix(), position)


def get_quaternion(pose: np.ndarray) -> np.ndarray:
    """Return the rotation of a 4 × 4 `pose` as a quaternion (x, y, z, w)."""
    return np.asarray(Rotation.from_matrix(pose[:3, :3]).as_quat())
