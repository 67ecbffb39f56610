"""Steps on the depth images of a batch of views: conversion, statistics and quantization.

Each takes a sequence over views for each argument; see `batching.Step`. `depths` are (row, column)
float32 metres, and `confidences` are (row, column) float32 from 0 to 1.
"""

from collections.abc import Sequence

import numpy as np

from deep_forest_infer.imaging.filters import erode_images
from deep_forest_infer.nn.arrays import (
    Array,
    cast_array,
    compute_masked_quantiles,
    get_namespace,
    move_like,
    stack_arrays,
)
from deep_forest_infer.reconstruction.base import DEPTH_STEP_COUNT
from deep_forest_infer.reconstruction.plane_sweep.constants import CHANCE_CONFIDENCE

_MIN_SURFACE_CONFIDENCE = 0.2
_SURFACE_QUANTILES = (0.001, 0.5, 0.98)
_NEAREST_SURFACE_QUANTILE = 0.005
_IMAGE_AXES = (1, 2)


def convert_to_depths(
    plane_indices: Sequence[Array], inverse_depths: Sequence[np.ndarray]
) -> tuple[Array]:
    """Return the depths of each view's fractional indices into its evenly spaced planes."""
    indices = stack_arrays(plane_indices)
    spacings = [(values[0], values[1] - values[0]) for values in inverse_depths]
    first, step = _broadcast_by_view(spacings, indices)
    return (1 / ((indices * step).clip(0) + first),)


def sum_confidences(confidences: Sequence[Array]) -> tuple[Array, Array, Array]:
    """Return each view's total confidence, its total above chance, and its matched pixel count."""
    confidence = stack_arrays(confidences)
    terms = confidence, (confidence - CHANCE_CONFIDENCE).clip(0), confidence != 0
    total, significant_total, matched_count = (term.sum(axis=_IMAGE_AXES) for term in terms)
    return total, significant_total, matched_count


def measure_patch_depths(
    depths: Sequence[Array], confidences: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """Measure the depths at which whole 2 × 2 patches match.

    Returns:
        For each view: the (3,) nearest, median and farthest such depth, the number of such pixels,
        and the number of pixels with any confidence.
    """
    confidence = stack_arrays(confidences)
    is_surface = erode_images(confidence, 2) > _MIN_SURFACE_CONFIDENCE
    quantiles = compute_masked_quantiles(stack_arrays(depths), is_surface, _SURFACE_QUANTILES)
    return quantiles, is_surface.sum(axis=_IMAGE_AXES), (confidence != 0).sum(axis=_IMAGE_AXES)


def measure_nearest_depths(
    depths: Sequence[Array], confidences: Sequence[Array]
) -> tuple[Array, Array]:
    """Return each view's nearest confident depth, and its number of confident pixels."""
    is_surface = stack_arrays(confidences) > _MIN_SURFACE_CONFIDENCE
    nearest = compute_masked_quantiles(
        stack_arrays(depths), is_surface, [_NEAREST_SURFACE_QUANTILE]
    )
    return nearest[:, 0], is_surface.sum(axis=_IMAGE_AXES)


def quantize_depths(
    depths: Sequence[Array], confidences: Sequence[Array], far_depths: Sequence[float]
) -> tuple[Array, Array]:
    """Return the `depth` and the `confidence` of each view's `DepthMap`."""
    depth = stack_arrays(depths)
    far, scale = _broadcast_by_view([(far, DEPTH_STEP_COUNT / far) for far in far_depths], depth)
    depth_codes = get_namespace(depth).minimum(depth, far) * scale
    confidence_codes = stack_arrays(confidences) * (depth <= far) * 255
    return cast_array(depth_codes, "uint16"), cast_array(confidence_codes, "uint8")


def _broadcast_by_view(values: Sequence[Sequence[float]], images: Array) -> Array:
    """Return (view, n) `values` as (n, view, 1, 1) float32, beside `images`."""
    return move_like(np.array(values, np.float32).T[..., None, None], images)
