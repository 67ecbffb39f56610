"""Preprocessing of views for matching: nadir image pyramids with three normalized channels.

Matching is then independent of the input's bands, exposure and contrast.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cv2
import numpy as np

from deep_forest_core.camera import Camera, create_pose
from deep_forest_core.flight import View
from deep_forest_infer.imaging.filters import blur_images, resize_images, transform_channels
from deep_forest_infer.imaging.rectification import (
    compute_nadir_camera,
    compute_rotation_homography,
    crop_to_nadir_cone,
    downscale_view,
    fill_masked_pixels,
    limit_view_size,
)
from deep_forest_infer.imaging.stacks import ImageStack
from deep_forest_infer.nn.arrays import (
    Array,
    cast_array,
    get_namespace,
    move_to_device,
    stack_arrays,
)

MAX_IMAGE_SIZE_PX = 2048  # Finer detail is never matched.
_CHANNEL_COUNT = 3
_LOG_OFFSET = 0.15  # Fraction of the value range that is added before the logarithm.
_RANGE_QUANTILES = 0.001, 0.999
_SAMPLED_ROW_COUNT = 32
_WHITENING_EXPONENT = -0.25  # Full whitening would be -0.5.
_MIN_VARIANCE_RATIO = 1e-3
# Brightness is averaged in blocks of this size, and then blurred over two blocks. What remains is
# treated as exposure, and removed.
_EXPOSURE_BLOCK_SIZE_PX = 16
_SIZE_STEPS = 8  # The number of rounded sizes between two powers of two.


def prepare_view(view: View) -> View | None:
    """Crop off a view's horizon, fill its masked pixels, and limit it to `MAX_IMAGE_SIZE_PX`.

    Returns:
        The prepared view, or None if it is blank, fully masked or too far from nadir.
    """
    cropped_view = crop_to_nadir_cone(view)
    if cropped_view is None:
        return None
    view = cropped_view
    image = fill_masked_pixels(view)
    samples_by_band = image[::4, ::4].reshape(-1, image.shape[2]).T.copy()
    if not np.ptp(samples_by_band, axis=1).any():
        return None
    if view.mask is not None and not view.mask.any():
        return None
    return limit_view_size(replace(view, image=image), MAX_IMAGE_SIZE_PX)


@dataclass(frozen=True, eq=False)
class BandWhitening:
    """A map from a flight's bands to three channels of about unit contrast between adjacent pixels.

    A logarithm gives shade the same contrast as sunlit areas, and partial whitening increases the
    weight of hue.

    Attributes:
        black_level: The flight's darkest value, on a scale from 0 to 1.
        value_range: The difference between its brightest and darkest values.
        matrix: (3, band), which is applied after the logarithm.
    """

    black_level: float
    value_range: float
    matrix: np.ndarray

    @classmethod
    def from_views(cls, views: Sequence[View]) -> Self:
        """Fit the map to the principal components of the pixel differences in `views`."""
        pixels = np.concatenate(
            [_sample_valid_pixels(view) / np.float32(view.white_level) for view in views]
        )
        black_level, bright_level = np.quantile(pixels[::5], _RANGE_QUANTILES).tolist()
        unwhitened = cls(black_level, max(bright_level - black_level, 1e-9), np.empty(0))
        differences = np.diff(unwhitened._apply_logarithm(pixels, 1), axis=0)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(differences.T)))
        variances = np.maximum(variances[::-1][:_CHANNEL_COUNT], 1e-12)
        axes = axes[:, ::-1][:, :_CHANNEL_COUNT]
        # An eigenvector's sign is arbitrary, so make its largest component positive.
        axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), range(len(variances))])
        variance_ratios = np.maximum(variances / variances[0], _MIN_VARIANCE_RATIO)
        gains = variance_ratios**_WHITENING_EXPONENT / np.sqrt(variances[0])
        matrix = np.pad((axes * gains).T, [(0, _CHANNEL_COUNT - len(gains)), (0, 0)])
        return replace(unwhitened, matrix=matrix)

    def transform_view(self, view: View) -> np.ndarray:
        """Return the whitened image of `view` as (row, column, 3) float32."""
        return np.asarray(self.transform_images(view.image[None], view.white_level)[0])

    def transform_images(self, images: Array, white_level: float) -> Array:
        """Whiten (image, row, column, band) `images`, in which `white_level` is full intensity."""
        log_images = self._apply_logarithm(images, white_level)
        return transform_channels(log_images, self.matrix.astype(np.float32))

    def _apply_logarithm(self, image: Array, white_level: float) -> Array:
        xp = get_namespace(image)
        scaled = cast_array(image, "float32") * (1 / white_level / self.value_range)
        scaled += _LOG_OFFSET - self.black_level / self.value_range
        return xp.log(xp.clip(scaled, _LOG_OFFSET / 3, None, out=scaled), out=scaled)


class PyramidSource(NamedTuple):
    """A view at the scale of its pyramid's finest level, and the nadir camera of that level."""

    view: View
    nadir_camera: Camera

    @classmethod
    def from_view(cls, view: View, rotation: np.ndarray, focal_length_px: float) -> Self:
        """Downscale a `view` for which `is_near_nadir` holds; see `build_pyramid`."""
        return cls(
            downscale_view(view, focal_length_px / view.camera.fx),
            compute_nadir_camera(
                view.camera, view.pose, rotation, focal_length_px, focal_length_px
            ),
        )

    def round_size_up(self) -> Self:
        """Add masked pixels to the nadir camera, so that similarly tilted views share a size."""
        camera = self.nadir_camera
        step = 2 ** int(math.log2(max(camera.width, camera.height, _SIZE_STEPS) / _SIZE_STEPS))
        width, height = (math.ceil(size / step) * step for size in (camera.width, camera.height))
        return self._replace(nadir_camera=replace(camera, width=width, height=height))

    @property
    def stack_key(self) -> Hashable:
        """A value that is equal for all sources that `build_pyramids` can take together."""
        image, camera = self.view.image, self.nadir_camera
        return image.shape, image.dtype, self.view.mask is None, camera.width, camera.height


def build_pyramids(
    sources: Sequence[PyramidSource],
    whitening: BandWhitening,
    rotation: np.ndarray,
    level_count: int,
    device: str | None = None,
) -> list[ImageStack]:
    """Compute `build_pyramid` for `sources` of one `stack_key`, on `device` or on the host."""
    views, cameras = zip(*sources, strict=True)
    images = move_to_device(stack_arrays([view.image for view in views]), device)
    images = whitening.transform_images(images, views[0].white_level)
    if views[0].mask is None:
        xp = get_namespace(images)
        masks = xp.ones_like(images[..., 0], dtype=xp.uint8) > 0
        images -= _estimate_exposures(images, None)
    else:
        masks = move_to_device(stack_arrays([view.mask for view in views]), device)
        images -= _estimate_exposures(images, masks)
    homographies = np.array(
        [
            compute_rotation_homography(view.camera, view.pose, camera, rotation)
            for view, camera in sources
        ]
    )
    stack = ImageStack([view.camera for view in views], images, masks)
    levels = [stack.warp_to(cameras, homographies)]
    while len(levels) < level_count:
        levels.append(levels[-1].downscale_by(0.5))
    return levels


def build_pyramid(
    view: View,
    whitening: BandWhitening,
    rotation: np.ndarray,
    focal_length_px: float,
    level_count: int,
) -> list[View]:
    """Whiten a view, remove its exposure, rectify it to nadir, and halve it repeatedly.

    Args:
        view: A view for which `is_near_nadir` holds.
        whitening: The flight's band whitening.
        rotation: The (3, 3) camera-to-world rotation of the nadir camera.
        focal_length_px: The focal length of the finest level.
        level_count: Number of levels.

    Returns:
        Views with (row, column, 3) float32 images, finest first. Each has a mask, and the finest
        image is 0 where it is masked.
    """
    source = PyramidSource.from_view(view, rotation, focal_length_px)
    pose = create_pose(rotation, view.position)
    return [
        replace(view, image=images[0], camera=cameras[0], pose=pose, mask=masks[0], bands=())
        for cameras, images, masks in build_pyramids([source], whitening, rotation, level_count)
    ]


def _sample_valid_pixels(view: View) -> np.ndarray:
    """Return the unmasked pixels of evenly spaced rows, as (pixel, band) in raster order."""
    rows = slice(None, None, 1 + len(view.image) // _SAMPLED_ROW_COUNT)
    pixels = view.image[rows].reshape(-1, len(view.bands))
    return pixels if view.mask is None else pixels[view.mask[rows].ravel()]


def _estimate_exposures(images: Array, masks: Array | None) -> Array:
    """Return low-pass filtered `images`, computed from their unmasked pixels only."""
    height, width = images.shape[1:3]
    size = max(width // _EXPOSURE_BLOCK_SIZE_PX, 1), max(height // _EXPOSURE_BLOCK_SIZE_PX, 1)

    def blur_blocks(values: Array) -> Array:
        return blur_images(resize_images(values, size, cv2.INTER_AREA), 2)

    if masks is None:
        block_means = blur_blocks(images)
    else:
        valid_fractions = blur_blocks(cast_array(masks, "float32"))[..., None]
        block_means = blur_blocks(images * masks[..., None]) / valid_fractions.clip(1e-6)
    return resize_images(block_means, (width, height), cv2.INTER_LINEAR)
