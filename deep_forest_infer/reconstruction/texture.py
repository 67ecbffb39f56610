"""A view's pattern of light and shade at the scale of branches, with unit local contrast.

Unlike single leaves, this pattern survives wide baselines, wind and changes of exposure.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_infer.imaging.filters import blur_images, erode_images, resize_images
from deep_forest_infer.imaging.stacks import ImageStack
from deep_forest_infer.nn.arrays import Array, cast_array, get_namespace, is_on_host, pad_array

TEXTURE_UNIT = 32  # The root mean square of a pixel's norm, wherever the image has contrast.
_OVERSAMPLING = 2  # Nearest-neighbour reads at this multiple of the resolution are accurate enough.
_OFFSET_PX = (_OVERSAMPLING - 1) / 2 + 1
OVERSAMPLING_MAP = np.array(
    [[_OVERSAMPLING, 0, _OFFSET_PX], [0, _OVERSAMPLING, _OFFSET_PX], [0, 0, 1]]
)

_MIN_IMAGE_SIZE_PX = 48
_MAX_SCALE = 0.5
_HIGH_PASS_SIGMA_PX = 2.5
_CONTRAST_SIGMA_PX = 1.5
_MIN_CONTRAST = 0.03  # In whitened units. Weaker texture is not amplified to full contrast.
_MAX_CODE = 127


class TextureMap(NamedTuple):
    """A nadir image of unit local contrast.

    Attributes:
        camera: Its camera.
        texture: (row, column, 4) int8: three channels, and 1 for a valid pixel. An invalid pixel
            is 0 in all four.
    """

    camera: Camera
    texture: Array


def create_texture_maps(pyramid: Sequence[ImageStack], scale: float) -> list[TextureMap]:
    """Return each view's texture from a whitened `pyramid`, at `scale` times its finest level."""
    finest = pyramid[0].cameras[0]
    scale = min(max(scale, _MIN_IMAGE_SIZE_PX / min(finest.width, finest.height)), _MAX_SCALE)
    # Resampling by a factor of at least 2 blurs the image equally at any scale.
    source = pyramid[min(int(-np.log2(scale)), len(pyramid)) - 1]
    cameras, images, masks = source.downscale_by(scale * finest.fx / source.cameras[0].fx)
    xp = get_namespace(images)
    is_valid = erode_images(cast_array(masks, "float32"), 3)[..., None]

    def blur_valid_pixels(values: Array, sigma_px: float) -> Array:
        sums = blur_images(xp.concatenate([values * is_valid, is_valid], axis=3), sigma_px)
        return sums[..., :-1] / sums[..., -1:].clip(1e-6)

    detail = images - blur_valid_pixels(images, _HIGH_PASS_SIGMA_PX)
    variance = blur_valid_pixels((detail**2).sum(axis=3, keepdims=True), _CONTRAST_SIGMA_PX)
    codes = detail * (TEXTURE_UNIT * is_valid / xp.sqrt(variance + _MIN_CONTRAST**2))
    textures = xp.concatenate([codes.round().clip(-_MAX_CODE, _MAX_CODE), is_valid], axis=3)
    return list(map(TextureMap, cameras, cast_array(textures, "int8")))


def oversample_textures(textures: Array) -> Array:
    """Interpolate (view, row, column, 4) int8 `textures`, and add a border of zeros.

    `OVERSAMPLING_MAP` maps the old pixels to the new ones.
    """
    size = _OVERSAMPLING * textures.shape[2], _OVERSAMPLING * textures.shape[1]
    values = cast_array(textures, "int16" if is_on_host(textures) else "float32")
    codes = resize_images(values, size, cv2.INTER_CUBIC).round().clip(-_MAX_CODE, _MAX_CODE)
    return pad_array(cast_array(codes, "int8"), [(0, 0), (1, 1), (1, 1), (0, 0)])
