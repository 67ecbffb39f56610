"""The general path of the CPU kernel: bilinear sampling through any homography, with gathers."""

from typing import Any

import numpy as np

from deep_forest_core.compute.jit import jit_inline
from deep_forest_core.compute.simd_f32 import (
    LANE_COUNT,
    compute_offsets,
    floor,
    gather,
    lane_indices,
    load,
    store,
    where,
)
from deep_forest_core.volume.visibility import compute_visible_span
from deep_forest_infer.lightfield.accumulator import (
    COUNT_OFFSET,
    SECTION_SIZE,
    SUM_OFFSET,
    Reduction,
    Tile,
    accumulate_sample,
)
from deep_forest_infer.lightfield.view_buffer import (
    HAS_MASK,
    HEIGHT,
    MASK_OFFSET,
    PADDING_COLUMNS,
    PIXEL_OFFSET,
    RECORD_SIZE,
    WIDTH,
)


@jit_inline
def accumulate_projected_view(
    pixels: np.ndarray,
    view_layout: np.ndarray,
    homography: np.ndarray,
    tile: Tile,
    reduction: Reduction,
    accumulator: np.ndarray,
) -> None:
    """Add one view's samples and counts to a tile.

    Args:
        pixels: `PackedViews.pixels`.
        view_layout: The view's row of `PackedViews.layout`.
        homography: (3, 3), from the plane's pixels to the view's.
        tile: The part of the plane to sample.
        reduction: What to accumulate.
        accumulator: The tile's sums, which are updated in place.
    """
    top, row_count, left, column_count = tile
    band_count = reduction[0]
    width, height = view_layout[WIDTH], view_layout[HEIGHT]
    stride = band_count * RECORD_SIZE
    may_overlap, covers_tile = _classify_tile(homography, tile, width, height)
    if not may_overlap:
        return
    start, stop = left, left + column_count
    for tile_row in range(row_count):
        row = top + tile_row
        if not covers_tile:
            start, stop = compute_visible_span(homography, row, left + column_count, width, height)
        if max(start, left) >= stop:
            continue
        tile_offset = tile_row * LANE_COUNT
        weight = where((lane_indices() >= start - left) & (lane_indices() < stop - left), 1, 0)
        depth = _transform_lanes(homography, 2, left, row)
        x = min(max(_transform_lanes(homography, 0, left, row) / depth, 0), width - 1)
        y = min(max(_transform_lanes(homography, 1, left, row) / depth, 0), height - 1)
        x_floor, y_floor = floor(x), floor(y)
        corners = _compute_pixel_offsets(x_floor, y_floor, height, stride)
        if view_layout[HAS_MASK]:
            nearest = _compute_pixel_offsets(floor(x + 0.5), floor(y + 0.5), height, RECORD_SIZE)
            weight = weight * gather(pixels, view_layout[MASK_OFFSET], nearest)
        count_offset = tile_offset + COUNT_OFFSET
        store(accumulator, count_offset, weight + load(accumulator, count_offset))
        for band in range(band_count):
            band_origin = view_layout[PIXEL_OFFSET] + band * RECORD_SIZE
            upper = _sample_row(pixels, band_origin, corners, x - x_floor)
            lower = _sample_row(pixels, band_origin + stride, corners, x - x_floor)
            value = _interpolate_linear(upper, lower, y - y_floor)
            sum_offset = tile_offset + SUM_OFFSET + band * SECTION_SIZE
            accumulate_sample(accumulator, sum_offset, value, weight, reduction)


@jit_inline
def _classify_tile(
    homography: np.ndarray, tile: Tile, width: int, height: int
) -> tuple[bool, bool]:
    """Return whether an image may contain any sample of `tile`, and whether it contains all."""
    top, row_count, left, column_count = tile
    outside_any, outside_all = 0, 0b1111  # One bit for each edge of the image.
    for corner in range(4):
        column = left + corner % 2 * (column_count - 1)
        row = top + corner // 2 * (row_count - 1)
        depth = _transform_pixel(homography, 2, column, row)
        x = _transform_pixel(homography, 0, column, row) + 0.5 * depth
        y = _transform_pixel(homography, 1, column, row) + 0.5 * depth
        outside = (x <= 0) + 2 * (y <= 0) + 4 * (x >= width * depth) + 8 * (y >= height * depth)
        outside_any |= outside
        outside_all &= outside
    return outside_all == 0, outside_any == 0


@jit_inline
def _compute_pixel_offsets(columns: Any, rows: Any, height: int, stride: int) -> Any:
    """Return the offsets of pixels in a packed image, whose rows of a strip are `stride` apart."""
    strips = floor((columns + PADDING_COLUMNS) * (1 / LANE_COUNT))
    strip_columns = columns + PADDING_COLUMNS - strips * LANE_COUNT
    return compute_offsets(strips * (height + 2) + rows + 1, stride, strip_columns)


@jit_inline
def _transform_lanes(homography: np.ndarray, axis: int, column: int, row: int) -> Any:
    """Return one homogeneous coordinate of the vector of pixels that starts at `column`."""
    return lane_indices() * homography[axis, 0] + _transform_pixel(homography, axis, column, row)


@jit_inline
def _transform_pixel(homography: np.ndarray, axis: int, column: int, row: int) -> Any:
    return homography[axis, 0] * column + homography[axis, 1] * row + homography[axis, 2]


@jit_inline
def _sample_row(pixels: np.ndarray, origin: int, offsets: Any, fraction: Any) -> Any:
    left, right = gather(pixels, origin, offsets), gather(pixels, origin + 1, offsets)
    return _interpolate_linear(left, right, fraction)


@jit_inline
def _interpolate_linear(start: Any, end: Any, fraction: Any) -> Any:
    return (end - start) * fraction + start
