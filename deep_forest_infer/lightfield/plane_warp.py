"""Resamples finished focal planes from the nadir canvas to a tilted reference camera.

All planes share one homography, so each pixel's taps and weights are computed once.
"""

from typing import NamedTuple

import numpy as np

from deep_forest_core.compute.jit import jit_inline, jit_kernel
from deep_forest_core.compute.threads import parallel_map
from deep_forest_infer.lightfield.stack_buffers import StackBuffers

_PLANES_PER_TASK = 8  # Planes that use a row of the table in turn, while it is in the L1 cache.


class WarpTable(NamedTuple):
    """The bilinear interpolation of each target pixel.

    Attributes:
        taps: (row, column, 4) uint32 flat indices of source pixels, the nearest one first.
        weights: (row, column, 4) float32 weight of each tap.
    """

    taps: np.ndarray
    weights: np.ndarray


def create_warp_table(
    target_to_source: np.ndarray, source_shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> WarpTable:
    """Tabulate a (3, 3) homography between two (row, column) shapes, replicating the border."""
    height, width = source_shape
    rows, columns = np.ogrid[: target_shape[0], : target_shape[1]]
    x, y, depth = (a * columns + (b * rows + c) for a, b, c in target_to_source)
    x_taps, x_weights = _compute_linear_taps(x / depth, width)
    y_taps, y_weights = _compute_linear_taps(y / depth, height)
    return WarpTable(
        np.dstack([row * np.uint32(width) + column for row in y_taps for column in x_taps]),
        np.dstack([y_weight * x_weight for y_weight in y_weights for x_weight in x_weights]),
    )


def warp_planes(source: StackBuffers, table: WarpTable, target: StackBuffers) -> None:
    """Fill all planes of `target` from the first planes of `source`."""

    def run_task(first_plane: int) -> None:
        planes = slice(first_plane, first_plane + _PLANES_PER_TASK)
        images = [(source.mean, target.mean)]
        if target.has_variance:
            images.append((source.variance, target.variance))
        for source_image, target_image in images:
            _warp_images(
                *table,
                source_image[planes],
                source.view_counts[planes],
                target_image[planes],
                target.view_counts[planes],
            )

    parallel_map(run_task, range(0, len(target.mean), _PLANES_PER_TASK))


def _compute_linear_taps(
    positions: np.ndarray, size: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the indices, and the weights, of the nearer and the farther pixel on one axis."""
    positions = positions.clip(0, size - 1)
    nearer = np.rint(positions)
    offsets = (positions - nearer).astype(np.float32)
    farther = nearer + np.sign(offsets)
    return [nearer.astype(np.uint32), farther.astype(np.uint32)], [1 - abs(offsets), abs(offsets)]


@jit_kernel
def _warp_images(
    taps: np.ndarray,
    weights: np.ndarray,
    source: np.ndarray,
    source_counts: np.ndarray,
    target: np.ndarray,
    target_counts: np.ndarray,
) -> None:
    """Resample (plane, row, column, band) images, and their (plane, row, column) view counts."""
    plane_count, row_count, _, band_count = target.shape
    for row in range(row_count):
        table = taps[row].ravel(), weights[row].ravel()
        for plane in range(plane_count):
            sources = source[plane].ravel(), source_counts[plane].ravel()
            targets = target[plane, row].ravel(), target_counts[plane, row]
            if band_count == 3:  # A constant band count unrolls the loop over the bands.
                _warp_row(table, sources, targets, np.uint64(3))
            else:
                _warp_row(table, sources, targets, np.uint64(band_count))


@jit_inline
def _warp_row(
    table: tuple[np.ndarray, np.ndarray],
    sources: tuple[np.ndarray, np.ndarray],
    targets: tuple[np.ndarray, np.ndarray],
    band_count: np.uint64,
) -> None:
    """Fill one row of a plane. All indices are unsigned, which avoids Numba's wraparound checks."""
    taps, weights = table
    source, source_counts = sources
    target, target_counts = targets
    for column in range(len(target_counts)):
        a, b, c, d = _read_four(taps, column)
        weight_a, weight_b, weight_c, weight_d = _read_four(weights, column)
        target_counts[column] = source_counts[a]
        if not (source_counts[a] and source_counts[b] and source_counts[c] and source_counts[d]):
            # Samples that no view covers are 0. Renormalize, so that they do not darken the result.
            coverage = weight_a + weight_b * np.float32(source_counts[b] > 0)
            coverage += weight_c * np.float32(source_counts[c] > 0)
            coverage += weight_d * np.float32(source_counts[d] > 0)
            gain = np.float32(source_counts[a] > 0) / coverage
            weight_a, weight_b = weight_a * gain, weight_b * gain
            weight_c, weight_d = weight_c * gain, weight_d * gain
        for band in range(np.uint64(0), band_count):
            target[np.uint64(column) * band_count + band] = (
                source[a * band_count + band] * weight_a
                + source[b * band_count + band] * weight_b
                + source[c * band_count + band] * weight_c
                + source[d * band_count + band] * weight_d
            )


@jit_inline
def _read_four(values: np.ndarray, index: int) -> tuple[np.generic, ...]:
    start = 4 * index
    return (
        values[np.uint64(start)],
        values[np.uint64(start + 1)],
        values[np.uint64(start + 2)],
        values[np.uint64(start + 3)],
    )
