"""One plane sweep: for each pixel of a reference view, the plane on which most neighbours agree."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from deep_forest_infer.imaging.filters import erode_images, warp_images
from deep_forest_infer.nn.arrays import (
    Array,
    cast_array,
    download_tree,
    is_on_host,
    move_to_device,
    pad_array,
    stack_arrays,
)
from deep_forest_infer.reconstruction.plane_sweep import kernel_cpu
from deep_forest_infer.reconstruction.plane_sweep.constants import (
    FEATURE_COUNT,
    PADDING_COLUMNS,
    PADDING_ROWS,
    TILE_HALO,
)


def pad_features(features: Array) -> Array:
    """Pad (..., 3, row, column) uint8 `features` with zeros, which match no feature.

    On a device, the result is a view of memory that has one 32-bit word for each pixel.
    """
    unpadded_axes = [(0, 0)] * (features.ndim - 3)
    image_widths = (PADDING_ROWS,) * 2, (PADDING_COLUMNS,) * 2
    if is_on_host(features):
        return pad_array(features, [*unpadded_axes, (0, 0), *image_widths])
    words = pad_array(features.movedim(-3, -1), [*unpadded_axes, *image_widths, (0, 1)])
    return words.contiguous()[..., :FEATURE_COUNT].movedim(-1, -3)


def unpad_features(padded_features: Array) -> Array:
    """Return the array that `pad_features` padded, without copying."""
    return padded_features[..., PADDING_ROWS:-PADDING_ROWS, PADDING_COLUMNS:-PADDING_COLUMNS]


def move_features(padded_features: Array, device: Any) -> Array:
    """Return padded features on `device` in its layout, or on the host if that is None."""
    if device is None:
        return download_tree(padded_features)
    if is_on_host(padded_features):
        return pad_features(move_to_device(unpad_features(padded_features), device))
    return padded_features


def undistort_features(padded_features: Array, linear_part: np.ndarray) -> tuple[Array, np.ndarray]:
    """Resample features by the inverse of the (2, 2) `linear_part` of their warp.

    Returns:
        The padded features, and the (2, 3) map from their old pixels to the new ones.
    """
    channels = unpad_features(padded_features)
    _, height, width = channels.shape
    inverse = np.linalg.inv(linear_part)
    corners = np.array([(0, 0), (0, height), (width, 0), (width, height)]) @ inverse.T
    resampling = np.column_stack([inverse, -corners.min(axis=0)])
    size = np.ceil(np.ptp(corners, axis=0)).astype(int).tolist()
    if is_on_host(channels):
        resampled = np.array([cv2.warpAffine(channel, resampling, size) for channel in channels])
    else:
        homography = np.vstack([resampling, (0, 0, 1)])[None]
        images = channels.movedim(0, -1)[None].float()
        warped = warp_images(images, homography, size, cv2.INTER_LINEAR)
        resampled = warped[0].movedim(-1, 0).round().byte()
    return pad_features(resampled), resampling


def sweep_planes(
    references: Sequence[Array], neighbors: Sequence[Sequence[Array]], warps: Sequence[np.ndarray]
) -> tuple[Array, Array]:
    """Find the best plane for each pixel of several reference views of one size.

    Args:
        references: The padded features of each view.
        neighbors: For each view, the padded features of up to `MAX_NEIGHBOR_COUNT` other views.
        warps: For each view, (plane, neighbor, 2, 3) affine maps from its pixels to a neighbour's.
            Each must be close to a translation.

    Returns:
        The fractional plane index and the confidence from 0 to 1, each (view, row, column) float32.
    """
    codes = stack_arrays([unpad_features(reference)[0] for reference in references])
    if is_on_host(codes):
        peaks = map(kernel_cpu.find_peaks, references, neighbors, warps)
        plane_index, confidence = map(stack_arrays, zip(*peaks, strict=True))
    else:
        from deep_forest_infer.reconstruction.plane_sweep import kernel_triton

        codes = cast_array(codes, "float32")
        feature_maps = [[own, *others] for own, others in zip(references, neighbors, strict=True)]
        plane_index, confidence = kernel_triton.find_peaks(feature_maps, warps, codes)
    # Masked reference pixels are zero, so they would match a neighbour's masked pixels.
    confidence *= erode_images(codes, 2 * TILE_HALO + 1) > 0
    return plane_index, confidence
