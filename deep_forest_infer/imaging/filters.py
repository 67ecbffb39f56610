"""Image filters that use OpenCV on the host, and give its results on a device.

`images` are (image, row, column) or (image, row, column, channel), with at most four channels. On a
device they must be floats, except for `resize_masks`. A `size` is a width and a height.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from deep_forest_core.compute.threads import parallel_map
from deep_forest_infer.nn.arrays import (
    Array,
    get_namespace,
    is_on_host,
    move_like,
    move_to_device,
    stack_arrays,
)

_TORCH_MODES = {
    cv2.INTER_NEAREST: "nearest",
    cv2.INTER_LINEAR: "bilinear",
    cv2.INTER_CUBIC: "bicubic",
}
_CACHED_MATRIX_COUNT = 32


def resize_images(images: Array, size: tuple[int, int], interpolation: int) -> Array:
    """Resize with `cv2.INTER_LINEAR` or `cv2.INTER_CUBIC`, or shrink with `cv2.INTER_AREA`."""
    if is_on_host(images):
        return _map_images(
            lambda image: cv2.resize(image, size, interpolation=interpolation), images
        )
    if interpolation == cv2.INTER_AREA:
        rows = _create_area_matrix(images.shape[1], size[1], images.device)
        columns = _create_area_matrix(images.shape[2], size[0], images.device)
        return _map_channels(lambda channels: rows @ channels @ columns.T, images)
    interpolate = get_namespace(images).nn.functional.interpolate
    mode = _TORCH_MODES[interpolation]
    return _map_channels(lambda channels: interpolate(channels, size[::-1], mode=mode), images)


def resize_masks(masks: Array, size: tuple[int, int]) -> Array:
    """Resize boolean `masks` by the nearest pixel."""

    def resize_nearest(values: np.ndarray, target_size: tuple[int, int]) -> np.ndarray:
        return np.asarray(cv2.resize(values, target_size, interpolation=cv2.INTER_NEAREST_EXACT))

    if is_on_host(masks):
        return _map_images(lambda mask: resize_nearest(mask.view(np.uint8), size).view(bool), masks)
    for axis, count in ((2, size[0]), (1, size[1])):
        indices = resize_nearest(np.arange(masks.shape[axis], dtype=np.int32)[None], (count, 1))[0]
        masks = masks.index_select(axis, move_like(indices, masks))
    return masks


def blur_images(images: Array, sigma_px: float, kernel_size: int = 0) -> Array:
    """Apply a Gaussian filter. Without a `kernel_size`, `sigma_px` determines it."""
    if is_on_host(images):
        kernel_shape = kernel_size, kernel_size
        return _map_images(lambda image: cv2.GaussianBlur(image, kernel_shape, sigma_px), images)
    rows, columns = (
        _create_blur_matrix(count, sigma_px, kernel_size, images.device)
        for count in images.shape[1:3]
    )
    return _map_channels(lambda channels: rows @ channels @ columns.T, images)


def erode_images(images: Array, kernel_size: int) -> Array:
    """Return the minimum in a square around each pixel."""
    if is_on_host(images):
        kernel = np.ones((kernel_size, kernel_size))
        return _map_images(lambda image: cv2.erode(image, kernel), images)
    functional = get_namespace(images).nn.functional
    widths = (kernel_size // 2, (kernel_size - 1) // 2) * 2

    def erode_channels(channels: Array) -> Array:
        padded = functional.pad(-channels, widths, value=-np.inf)
        return -functional.max_pool2d(padded, kernel_size, stride=1)

    return _map_channels(erode_channels, images)


def transform_channels(images: Array, matrix: np.ndarray) -> Array:
    """Multiply each pixel by a (new channel, channel) `matrix`. The channel count is unlimited."""
    if is_on_host(images):
        return stack_arrays([cv2.transform(image, matrix) for image in images])
    return images @ move_like(matrix.T.astype(np.float32), images)


def warp_images(
    images: Array, homographies: np.ndarray, size: tuple[int, int], interpolation: int
) -> Array:
    """Resample `images` by (image, 3, 3) maps from their pixels to those of the result.

    Beyond an image, `cv2.INTER_CUBIC` repeats its border, and the other interpolations read zeros.
    """
    is_cubic = interpolation == cv2.INTER_CUBIC
    if is_on_host(images):
        border = cv2.BORDER_REPLICATE if is_cubic else cv2.BORDER_CONSTANT
        return stack_arrays(
            [
                cv2.warpPerspective(image, matrix, size, flags=interpolation, borderMode=border)
                for image, matrix in zip(images, homographies, strict=True)
            ]
        )
    torch = get_namespace(images)
    height, width = images.shape[1:3]
    to_unit = np.array([[2 / width, 0, 1 / width - 1], [0, 2 / height, 1 / height - 1], [0, 0, 1]])
    transposed = (to_unit @ np.linalg.inv(homographies)).swapaxes(1, 2).astype(np.float32)
    column_steps, row_steps, origins = move_like(transposed, images)[:, None, None].unbind(3)
    columns, rows = (torch.arange(count, device=images.device)[:, None] for count in size)
    points = column_steps * columns + (row_steps * rows[:, None] + origins)
    grid = points[..., :2] / points[..., 2:]
    modes = _TORCH_MODES[interpolation], "border" if is_cubic else "zeros"
    return _map_channels(
        lambda channels: torch.nn.functional.grid_sample(channels, grid, *modes, False), images
    )


def _map_images(function: Callable[[np.ndarray], np.ndarray], images: np.ndarray) -> np.ndarray:
    results = stack_arrays(parallel_map(function, images))
    # OpenCV drops a channel axis of size 1.
    return np.reshape(results, (*results.shape[:3], *images.shape[3:]))


def _map_channels(function: Callable[[Array], Array], images: Array) -> Array:
    """Apply a `function` of (image, channel, row, column) tensors."""
    if images.ndim == 3:
        return function(images[:, None])[:, 0]
    return function(images.movedim(3, 1)).movedim(1, 3)


@lru_cache(_CACHED_MATRIX_COUNT)
def _create_area_matrix(count: int, target_count: int, device: Any) -> Array:
    """Return the (target, source) fraction of each target pixel that each source pixel covers."""
    scale = count / target_count
    starts = move_to_device(np.arange(target_count, dtype=np.float32)[:, None] * scale, device)
    offsets = get_namespace(starts).arange(count, device=device) - starts
    return ((offsets + 1).clip(0, scale) - offsets.clip(0, scale)) / scale


@lru_cache(_CACHED_MATRIX_COUNT)
def _create_blur_matrix(count: int, sigma_px: float, kernel_size: int, device: Any) -> Array:
    """Return OpenCV's filter along one axis, including its reflection at the borders."""
    identity = np.eye(count, dtype=np.float32)
    matrix = cv2.GaussianBlur(identity, (1, kernel_size), sigma_px, sigmaY=sigma_px)
    return move_to_device(matrix, device)
