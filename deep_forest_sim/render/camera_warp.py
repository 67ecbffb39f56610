"""The rolling shutter and the lens distortion of one view, as a resampling of a pinhole image."""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import Camera
from deep_forest_sim.config.enums import RandomStream
from deep_forest_sim.config.scene import SceneConfig

_QUADRATIC_SHUTTER_RATIO = 0.5
_MAX_SHUTTER_SIGMAS = 2.5
# The radius of the Lanczos kernel, in pixels.
_INTERPOLATION_RADIUS = 4


@dataclass(frozen=True, eq=False)
class CameraWarp:
    """The map from the pixels of a real camera to those of a wider pinhole with the same pose.

    Attributes:
        source_camera: The pinhole camera, which contains the ray of every pixel.
        source_pixels: (row, column, 2) float32 column and row in the image of `source_camera`.
    """

    source_camera: Camera
    source_pixels: np.ndarray

    @classmethod
    def from_config(cls, scene_config: SceneConfig, view_index: int) -> Self:
        """Compute the warp of one view. Its true pose is that of the middle row."""
        camera = scene_config.survey.camera
        rows, columns = np.mgrid[: camera.height, : camera.width]
        points = np.dstack([columns, rows]) - np.array([camera.width - 1, camera.height - 1]) / 2
        squared_radii = np.square(points).sum(axis=2, keepdims=True)
        points *= 1 + scene_config.faults.distortion * squared_radii / squared_radii.max()
        rays = np.dstack([points, np.full(rows.shape, camera.fx)])

        linear, quadratic = sample_shutter_rotations(scene_config, view_index)
        times = np.linspace(-1, 1, camera.height)[:, None]
        rotations = Rotation.from_rotvec(times * linear + times**2 * quadratic, degrees=True)
        rays = rays @ rotations.as_matrix().swapaxes(1, 2)
        points = camera.fx * rays[..., :2] / rays[..., 2:]

        pad_x, pad_y = (
            max(math.ceil(np.abs(points[..., axis]).max() - size / 2), 0) + _INTERPOLATION_RADIUS
            for axis, size in enumerate((camera.width, camera.height))
        )
        source_camera = camera.crop_margins(-pad_x, -pad_y)
        center = np.array([source_camera.width - 1, source_camera.height - 1]) / 2
        return cls(source_camera, (points + center).astype(np.float32))

    def resample_image(self, source_image: np.ndarray) -> np.ndarray:
        """Convert a (row, column, band) image of `source_camera` to that of the real camera."""
        return cv2.remap(
            source_image,
            self.source_pixels[..., 0],
            self.source_pixels[..., 1],
            cv2.INTER_LANCZOS4,
            borderMode=cv2.BORDER_REPLICATE,
        )


def sample_shutter_rotations(scene_config: SceneConfig, view_index: int) -> np.ndarray:
    """Return the (2, 3) linear and quadratic rotation vectors of a view, in degrees.

    With t from -1 in the first row to 1 in the last, `t * linear + t ** 2 * quadratic` rotates the
    rays of a row into the camera frame of the middle row.
    """
    noise = scene_config.create_rng(RandomStream.SHUTTER, view_index).standard_normal((2, 3))
    sigmas = scene_config.faults.rolling_shutter * np.array([[1], [_QUADRATIC_SHUTTER_RATIO]])
    return np.asarray(sigmas * noise.clip(-_MAX_SHUTTER_SIGMAS, _MAX_SHUTTER_SIGMAS))
