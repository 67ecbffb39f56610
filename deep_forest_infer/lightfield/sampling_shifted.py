"""The fast path of the CPU kernel, for a homography that is a translation and a scale near 1.

The lanes of a vector then sample adjacent pixels, so plain loads replace gathers.
"""

from typing import Any

import numpy as np

from deep_forest_core.compute.jit import jit_inline
from deep_forest_core.compute.simd_f32 import LANE_COUNT, lane_indices, load, splat, store, where
from deep_forest_infer.lightfield.accumulator import (
    COUNT_OFFSET,
    MODE_MASK,
    MODE_SQUARES,
    MODE_SUM,
    SECTION_SIZE,
    SUM_OFFSET,
    TILE_ROWS,
    TILE_SIZE,
    Reduction,
    Tile,
    accumulate_sample,
)
from deep_forest_infer.lightfield.column_interpolation import WEIGHT_ONE, interpolate_columns
from deep_forest_infer.lightfield.view_buffer import (
    HAS_MASK,
    HEIGHT,
    MASK_BLOCK_SIZE,
    MASK_OFFSET,
    PADDING_COLUMNS,
    PIXEL_OFFSET,
    RECORD_SIZE,
    TABLE_OFFSET,
    WIDTH,
)

# With a scale this close to 1, the samples of a vector lie within two columns of their lanes.
MAX_SCALE_DEVIATION = 1 / LANE_COUNT
_POSITION_TOLERANCE_PX = 1e-6
# The weights of each row's upper and lower source row, in the padding of the first section.
_UPPER_WEIGHT_OFFSET = TILE_SIZE
_LOWER_WEIGHT_OFFSET = TILE_SIZE + TILE_ROWS

# Rows of a tile that sample consecutive source rows: the tile offset, the row count, and the last
# two arguments of `interpolate_columns`.
type _Run = tuple[int, int, Any, Any]


def compute_shifts(homographies: np.ndarray) -> np.ndarray:
    """Return the (..., 4) x step, y step, x origin and y origin of (..., 3, 3) `homographies`.

    All are 0 where `accumulate_shifted_view` cannot sample through the homography.
    """
    matrices = np.moveaxis(homographies, (-2, -1), (0, 1))
    unit = matrices[2, 2]
    perspective = abs(matrices[2, 0]) + abs(matrices[2, 1])
    skew = abs(matrices[0, 1]) + abs(matrices[1, 0]) + 1e3 * perspective
    scale_deviation = np.maximum(abs(matrices[0, 0] - unit), abs(matrices[1, 1] - unit))
    is_shift = (skew < 1e-6 * unit) & (scale_deviation <= MAX_SCALE_DEVIATION * unit)
    shifts = np.stack([matrices[0, 0], matrices[1, 1], matrices[0, 2], matrices[1, 2]], axis=-1)
    return np.asarray(shifts / np.where(is_shift, unit, np.inf)[..., None])


def compute_footprints(shifts: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """Return the (view, 4) left, top, right and bottom that bound each view on all planes.

    Args:
        shifts: (plane, view, 4), from `compute_shifts`. A view is unbounded if a shift is 0.
        layout: `PackedViews.layout`.
    """
    is_shift = shifts[..., :1] > 0
    steps, origins = np.where(is_shift, shifts[..., :2], 1), shifts[..., 2:]
    starts = np.where(is_shift, (-1 - origins) / steps, -np.inf)
    stops = np.where(is_shift, (layout[:, [WIDTH, HEIGHT]] - origins) / steps, np.inf)
    return np.hstack([starts.min(axis=0), stops.max(axis=0)])


@jit_inline
def accumulate_shifted_view(
    pixels: np.ndarray,
    mask_tables: np.ndarray,
    view_layout: np.ndarray,
    shift: np.ndarray,
    tile: Tile,
    reduction: Reduction,
    accumulator: np.ndarray,
) -> bool:
    """Add one view's samples to a tile.

    Args:
        pixels: `PackedViews.pixels`.
        mask_tables: `PackedViews.mask_tables`.
        view_layout: The view's row of `PackedViews.layout`.
        shift: (4,), the map from the plane's pixels to the view's, from `compute_shifts`.
        tile: The part of the plane to sample.
        reduction: What to accumulate.
        accumulator: The tile's sums, which are updated in place.

    Returns:
        Whether the view covers the whole tile. If so, the caller must add it to the view counts.
    """
    top, row_count, left, column_count = tile
    width, height = view_layout[WIDTH], view_layout[HEIGHT]
    x_step, y_step, x_origin, y_origin = shift[0], shift[1], shift[2], shift[3]
    x, y = x_step * left + x_origin, y_step * top + y_origin
    last_x, last_y = x + x_step * (column_count - 1), y + y_step * (row_count - 1)
    if last_x <= -0.5 or last_y <= -0.5 or x >= width - 0.5 or y >= height - 0.5:
        return False
    any_valid, covers_tile = _query_validity(mask_tables, view_layout, (x, y, last_x, last_y))
    if not any_valid:
        return False
    row = 0 if y > -0.5 else int(np.ceil((-0.5 - y) / y_step))
    if last_y >= height - 0.5:
        row_count = min(int(np.ceil((height - 0.5 - y) / y_step)), row_count)
    lane_x = lane_indices() * x_step + x
    is_inside = (lane_x > -0.5) & (lane_x < width - 0.5)
    lane_drift = min((x_step - 1) * (LANE_COUNT - 1), 0.0)
    source_column = np.floor(x + lane_drift + _POSITION_TOLERANCE_PX)
    positions = lane_indices() * (x_step - 1) + (x - source_column)
    strip, strip_column = divmod(int(source_column) + PADDING_COLUMNS, LANE_COUNT)
    band_count, _, variance_offset = reduction
    is_masked = not covers_tile and view_layout[HAS_MASK] != 0
    while row < row_count:
        source_row, run_length = _start_run(y + y_step * row, y_step, row_count - row, accumulator)
        record_offset = (strip * (height + 2) + source_row + 1) * RECORD_SIZE
        run = row * LANE_COUNT, run_length, positions, is_inside
        if is_masked:
            mask_offset = view_layout[MASK_OFFSET] + record_offset + strip_column
            mask_reduction = 1, MODE_MASK, variance_offset
            _add_band(pixels, mask_offset, run, COUNT_OFFSET, mask_reduction, accumulator, False)
        elif not covers_tile:
            _count_lanes(accumulator, run)
        source_offset = view_layout[PIXEL_OFFSET] + record_offset * band_count + strip_column
        _add_bands(pixels, source_offset, run, reduction, accumulator, is_masked)
        row += run_length
    return covers_tile


@jit_inline
def _query_validity(
    mask_tables: np.ndarray, view_layout: np.ndarray, box: tuple[float, float, float, float]
) -> tuple[bool, bool]:
    """Return whether any, and whether all, of the pixels around a box of samples are valid."""
    min_x, min_y, max_x, max_y = box
    width, height = view_layout[WIDTH], view_layout[HEIGHT]
    is_inside = min(min_x, min_y) >= 0 and max_x <= width - 1 and max_y <= height - 1
    if not view_layout[HAS_MASK]:
        return True, is_inside
    table_stride = width // MASK_BLOCK_SIZE + 2
    left = int(max(min_x, 0.0)) // MASK_BLOCK_SIZE
    top = int(max(min_y, 0.0)) // MASK_BLOCK_SIZE
    right = min(int(max_x + 1), width - 1) // MASK_BLOCK_SIZE + 1
    bottom = min(int(max_y + 1), height - 1) // MASK_BLOCK_SIZE + 1
    top_offset = view_layout[TABLE_OFFSET] + top * table_stride
    bottom_offset = view_layout[TABLE_OFFSET] + bottom * table_stride
    valid_count = (
        mask_tables[bottom_offset + right]
        - mask_tables[bottom_offset + left]
        - mask_tables[top_offset + right]
        + mask_tables[top_offset + left]
    )
    pixel_count = (right - left) * (bottom - top) * MASK_BLOCK_SIZE**2
    return valid_count > 0, is_inside and valid_count == pixel_count


@jit_inline
def _start_run(y: float, y_step: float, row_count: int, accumulator: np.ndarray) -> tuple[int, int]:
    """Store the row weights of a run, which ends where `y_step` skips or repeats a source row.

    Returns:
        The source row above `y`, and the length of the run, from 1 to `row_count`.
    """
    source_row = np.floor(y)
    fraction, drift = y - source_row, y_step - 1
    if abs(fraction + drift * (row_count - 1) - 0.5) > 0.5 + _POSITION_TOLERANCE_PX:
        row_count = min(int(((drift > 0) - fraction) / drift) + 1, row_count)
    for row in range(0, TILE_ROWS, LANE_COUNT):
        fractions = min(max((lane_indices() + row) * drift + fraction, 0), 1)
        store(accumulator, _UPPER_WEIGHT_OFFSET + row, (1 - fractions) * (1 / WEIGHT_ONE))
        store(accumulator, _LOWER_WEIGHT_OFFSET + row, fractions * (1 / WEIGHT_ONE))
    return int(source_row), row_count


@jit_inline
def _count_lanes(accumulator: np.ndarray, run: _Run) -> None:
    """Add 1 to the view counts of the samples of `run` that are inside the image."""
    tile_offset, row_count, _, is_inside = run
    for row in range(row_count):
        offset = COUNT_OFFSET + tile_offset + row * LANE_COUNT
        store(accumulator, offset, load(accumulator, offset) + where(is_inside, 1, 0))


@jit_inline
def _add_bands(
    pixels: np.ndarray,
    source_offset: int,
    run: _Run,
    reduction: Reduction,
    accumulator: np.ndarray,
    is_masked: bool,
) -> None:
    """Add all bands of a run. If `is_masked`, each sample is multiplied by its stored weight."""
    band_count, mode, variance_offset = reduction
    stride = band_count * RECORD_SIZE
    # Each call below is inlined separately, with its constant arguments folded.
    first_band = 3 if mode == MODE_SUM and band_count >= 3 else 0
    if first_band and is_masked:
        _add_three_bands(pixels, source_offset, stride, run, accumulator, True)
    elif first_band:
        _add_three_bands(pixels, source_offset, stride, run, accumulator, False)
    sum_reduction = band_count, MODE_SUM, variance_offset
    square_reduction = band_count, MODE_SQUARES, variance_offset
    for band in range(first_band, band_count):
        band_offset = source_offset + band * RECORD_SIZE
        sum_offset = SUM_OFFSET + band * SECTION_SIZE
        if mode == MODE_SQUARES:
            _add_band(
                pixels, band_offset, run, sum_offset, square_reduction, accumulator, is_masked
            )
        else:
            _add_band(pixels, band_offset, run, sum_offset, sum_reduction, accumulator, is_masked)


@jit_inline
def _add_band(
    pixels: np.ndarray,
    source_offset: int,
    run: _Run,
    section_offset: int,
    reduction: Reduction,
    accumulator: np.ndarray,
    is_masked: bool,
) -> None:
    """Add one band from top to bottom. Each source row serves two rows of the tile.

    In `MODE_MASK`, the samples are rounded to 0 or 1, and are also stored as the weights.
    """
    tile_offset, row_count, positions, is_inside = run
    band_count, mode, _ = reduction
    upper = interpolate_columns(pixels, source_offset, positions, is_inside)
    for row in range(row_count):
        source_offset += band_count * RECORD_SIZE
        lower = interpolate_columns(pixels, source_offset, positions, is_inside)
        upper_weight, lower_weight = _load_row_weights(accumulator, row)
        value = upper * upper_weight + lower * lower_weight
        if mode == MODE_MASK:
            value = where(value > 0.5, 1, 0)
            store(accumulator, tile_offset, value)
        weight = where(is_inside, 1, 0) if mode == MODE_SQUARES else splat(1)
        if is_masked:
            weight = load(accumulator, tile_offset)
        accumulate_sample(accumulator, tile_offset + section_offset, value, weight, reduction)
        upper = lower
        tile_offset += LANE_COUNT


@jit_inline
def _add_three_bands(
    pixels: np.ndarray,
    source_offset: int,
    stride: int,
    run: _Run,
    accumulator: np.ndarray,
    is_masked: bool,
) -> None:
    """Add the first three bands in one pass, in which they share the weights of each row."""
    tile_offset, row_count, positions, is_inside = run
    first = interpolate_columns(pixels, source_offset, positions, is_inside)
    second = interpolate_columns(pixels, source_offset + RECORD_SIZE, positions, is_inside)
    third = interpolate_columns(pixels, source_offset + 2 * RECORD_SIZE, positions, is_inside)
    for row in range(row_count):
        source_offset += stride
        weights = _load_row_weights(accumulator, row)
        if is_masked:
            validity = load(accumulator, tile_offset)
            weights = weights[0] * validity, weights[1] * validity
        offset = SUM_OFFSET + tile_offset
        lower = interpolate_columns(pixels, source_offset, positions, is_inside)
        first = _add_row(accumulator, offset, first, lower, weights)
        lower = interpolate_columns(pixels, source_offset + RECORD_SIZE, positions, is_inside)
        second = _add_row(accumulator, offset + SECTION_SIZE, second, lower, weights)
        lower = interpolate_columns(pixels, source_offset + 2 * RECORD_SIZE, positions, is_inside)
        third = _add_row(accumulator, offset + 2 * SECTION_SIZE, third, lower, weights)
        tile_offset += LANE_COUNT


@jit_inline
def _load_row_weights(accumulator: np.ndarray, row: int) -> Any:
    """Return the weights of the upper and the lower source row, for one `row` of the run."""
    upper_index = np.uint64(_UPPER_WEIGHT_OFFSET + row)  # An unsigned index needs no wraparound.
    lower_index = np.uint64(_LOWER_WEIGHT_OFFSET + row)
    return splat(accumulator[upper_index]), splat(accumulator[lower_index])


@jit_inline
def _add_row(accumulator: np.ndarray, offset: int, upper: Any, lower: Any, weights: Any) -> Any:
    """Add the blend of two source rows at `offset`, and return the next row's upper source row."""
    store(
        accumulator, offset, lower * weights[1] + (upper * weights[0] + load(accumulator, offset))
    )
    return lower
