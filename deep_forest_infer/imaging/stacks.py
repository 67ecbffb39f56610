"""Images of one size with their cameras, which are processed together on the host or a device."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_infer.imaging.filters import resize_images, resize_masks, warp_images
from deep_forest_infer.imaging.rectification import compute_downscaled_size
from deep_forest_infer.nn.arrays import Array, cast_array, get_namespace, is_on_host


class ImageStack(NamedTuple):
    """Several images of one size.

    Attributes:
        cameras: The camera of each image.
        images: (image, row, column, channel) float32, with at most four channels.
        masks: (image, row, column), true for valid pixels.
    """

    cameras: Sequence[Camera]
    images: Array
    masks: Array

    def downscale_by(self, factor: float) -> Self:
        """Return the stack as `downscale_view` would scale each image."""
        size = compute_downscaled_size(self.cameras[0], factor)
        if size is None:
            return self
        return type(self)(
            [camera.resize_to(*size) for camera in self.cameras],
            resize_images(self.images, size, cv2.INTER_AREA),
            resize_masks(self.masks, size),
        )

    def warp_to(self, cameras: Sequence[Camera], homographies: np.ndarray) -> Self:
        """Return the stack as `warp_view` would resample each image, with zeros where masked."""
        xp = get_namespace(self.images)
        size = cameras[0].width, cameras[0].height
        masks = cast_array(self.masks, "uint8" if is_on_host(self.masks) else "float32")
        masks = warp_images(masks, homographies, size, cv2.INTER_NEAREST) > 0
        images = warp_images(self.images, homographies, size, cv2.INTER_CUBIC)
        limits = (
            reduce(self.images, axis=(1, 2, 3), keepdims=True) for reduce in (xp.amin, xp.amax)
        )
        images = images.clip(*limits)
        images[~masks] = 0
        return type(self)(cameras, images, masks)
