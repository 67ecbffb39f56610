"""The CPU refocusing kernel: warp every view onto every plane, and reduce to mean and variance.

The kernel renders one tile on many consecutive planes. The tile's sums stay in the L1 cache, and
the pixels that it samples stay in the L2 cache from one plane to the next.

Numba's cache checks only the file that defines a kernel. After a change to `accumulator`,
`column_interpolation`, `view_buffer` or a `sampling_*` module, delete `__pycache__` to recompile.
"""

import itertools
from typing import Any

import numpy as np

from deep_forest_core.compute.allocation import allocate_aligned
from deep_forest_core.compute.jit import jit_inline, jit_kernel
from deep_forest_core.compute.simd_f32 import (
    LANE_COUNT,
    load,
    prefetch,
    splat,
    store,
    store_interleaved,
    where,
)
from deep_forest_core.compute.threads import parallel_map
from deep_forest_infer.lightfield.accumulator import (
    COUNT_OFFSET,
    MODE_SQUARES,
    MODE_SUM,
    SECTION_SIZE,
    SUM_OFFSET,
    TILE_ROWS,
    TILE_SIZE,
    Reduction,
    Tile,
)
from deep_forest_infer.lightfield.sampling_projective import accumulate_projected_view
from deep_forest_infer.lightfield.sampling_shifted import (
    accumulate_shifted_view,
    compute_footprints,
    compute_shifts,
)
from deep_forest_infer.lightfield.view_buffer import PackedViews

F32: Any = np.float32
_PLANES_PER_TASK = 64


def reduce_planes(
    packed_views: PackedViews,
    homographies: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    view_counts: np.ndarray,
) -> None:
    """Render focal planes into C-contiguous output arrays.

    Args:
        packed_views: The views to average.
        homographies: (plane, view, 3, 3), from each plane's pixels to each view's.
        mean: (plane, row, column, band) float32 output, from 0 to 1.
        variance: Output of the same shape, or an empty array to skip it.
        view_counts: (plane, row, column) uint16 output.
    """
    homographies = np.ascontiguousarray(homographies)
    mode = MODE_SQUARES if variance.size else MODE_SUM
    reduction = packed_views.band_count, mode, F32(packed_views.variance_offset)
    sum_count = packed_views.band_count * (2 if variance.size else 1)
    first_planes = range(0, len(homographies), _PLANES_PER_TASK)
    batches = [slice(first_plane, first_plane + _PLANES_PER_TASK) for first_plane in first_planes]
    shifts = compute_shifts(homographies)
    has_shifts = shifts.any()  # Without any, Numba compiles only the projective path.
    footprints = [compute_footprints(shifts[planes], packed_views.layout) for planes in batches]

    def run_task(task: tuple[int, int]) -> None:
        top, batch_index = task
        planes = batches[batch_index]
        _reduce_tile_row(
            packed_views.pixels,
            packed_views.mask_tables,
            packed_views.layout,
            packed_views.white_level,
            reduction,
            homographies[planes],
            shifts[planes] if has_shifts else None,
            footprints[batch_index],
            top,
            allocate_aligned((SUM_OFFSET + sum_count * SECTION_SIZE,), F32),
            np.empty(len(packed_views.layout), np.uint64),
            mean[planes],
            variance[planes],
            view_counts[planes],
        )

    # Concurrent tasks write different planes, so that two threads do not fault on the same page.
    tile_tops = range(0, view_counts.shape[1], TILE_ROWS)
    parallel_map(run_task, itertools.product(tile_tops, range(len(batches))))


@jit_kernel
def _reduce_tile_row(
    pixels: np.ndarray,
    mask_tables: np.ndarray,
    layout: np.ndarray,
    white_level: float,
    reduction: Reduction,
    homographies: np.ndarray,
    shifts: np.ndarray | None,
    footprints: np.ndarray,
    top: int,
    accumulator: np.ndarray,
    view_indices: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    view_counts: np.ndarray,
) -> None:
    """Render the row of tiles that starts at row `top`, on all planes of `homographies`.

    `accumulator` and `view_indices` are scratch buffers.
    """
    row_count = min(TILE_ROWS, view_counts.shape[1] - top)
    for left in range(0, view_counts.shape[2], LANE_COUNT):
        tile = top, row_count, left, min(LANE_COUNT, view_counts.shape[2] - left)
        view_count = _select_views(footprints, tile, view_indices)
        prefetch_row_count = row_count // max(view_count, 1) + 1
        for plane in range(len(homographies)):
            _clear_sums(accumulator)
            full_coverage_count = np.int64(0)  # A literal would compile `_write_tile` twice.
            for position in range(view_count):
                # Prefetch the output between the views, so that the final stores never stall.
                first_row = position * prefetch_row_count
                for row in range(first_row, min(first_row + prefetch_row_count, row_count)):
                    _prefetch_output_row(mean, view_counts, plane, top + row, left)
                full_coverage_count += _accumulate_view(
                    pixels, mask_tables, layout, homographies, shifts, plane,
                    view_indices[position], tile, reduction, accumulator,
                )  # fmt: skip
            _write_tile(
                accumulator, full_coverage_count, tile, white_level, reduction[2], plane, mean,
                variance, view_counts,
            )  # fmt: skip


@jit_inline
def _select_views(footprints: np.ndarray, tile: Tile, view_indices: np.ndarray) -> int:
    """Write the views whose footprint overlaps `tile` to `view_indices`, and return their count."""
    top, row_count, left, column_count = tile
    view_count = 0
    for view in range(len(footprints)):
        footprint = footprints[view]
        view_indices[view_count] = view
        view_count += (
            footprint[0] < left + column_count and footprint[1] < top + row_count
            and footprint[2] >= left and footprint[3] >= top
        )  # fmt: skip
    return view_count


@jit_inline
def _clear_sums(accumulator: np.ndarray) -> None:
    for section_offset in range(COUNT_OFFSET, len(accumulator), SECTION_SIZE):
        for offset in range(0, TILE_SIZE, LANE_COUNT):
            store(accumulator, section_offset + offset, splat(0))


@jit_inline
def _prefetch_output_row(
    mean: np.ndarray, view_counts: np.ndarray, plane: int, row: int, left: int
) -> None:
    _, height, width, band_count = mean.shape
    pixel = (plane * height + row) * width + left
    for band in range(band_count):
        prefetch(mean, pixel * band_count + band * LANE_COUNT)
    prefetch(view_counts, pixel)


@jit_inline
def _accumulate_view(
    pixels: np.ndarray,
    mask_tables: np.ndarray,
    layout: np.ndarray,
    homographies: np.ndarray,
    shifts: np.ndarray | None,
    plane: int,
    view: int,
    tile: Tile,
    reduction: Reduction,
    accumulator: np.ndarray,
) -> bool:
    """Add a view to a tile, and return True if it covers the whole tile and is not yet counted."""
    view_layout = layout[view]
    if shifts is not None and shifts[plane, view, 0]:
        return accumulate_shifted_view(
            pixels, mask_tables, view_layout, shifts[plane, view], tile, reduction, accumulator
        )
    homography = homographies[plane, view]
    accumulate_projected_view(pixels, view_layout, homography, tile, reduction, accumulator)
    return False


@jit_inline
def _write_tile(
    accumulator: np.ndarray,
    full_coverage_count: int,
    tile: Tile,
    white_level: float,
    variance_offset: float,
    plane: int,
    mean: np.ndarray,
    variance: np.ndarray,
    view_counts: np.ndarray,
) -> None:
    """Normalize a tile's sums, and write them to the outputs."""
    band_count = mean.shape[3]
    max_value = 1 if white_level > 1 else np.inf
    scale = F32(1 / white_level)
    for offset in range(0, TILE_SIZE, LANE_COUNT):
        counts = load(accumulator, COUNT_OFFSET + offset) + full_coverage_count
        store(accumulator, COUNT_OFFSET + offset, counts)
        inverse_counts = where(counts > 0, 1 / counts, 0)
        for band in range(band_count):
            sum_offset = SUM_OFFSET + band * SECTION_SIZE + offset
            average = load(accumulator, sum_offset) * inverse_counts
            store(accumulator, sum_offset, min(average * scale, max_value))
            if variance.size:
                square_offset = sum_offset + band_count * SECTION_SIZE
                mean_square = load(accumulator, square_offset) * inverse_counts
                centered = average - variance_offset
                raw_variance = max(mean_square - centered * centered, 0)
                store(accumulator, square_offset, raw_variance * (scale * scale))
    _copy_counts(accumulator, tile, view_counts[plane])
    for index in range(2 if variance.size else 1):
        section_offset = SUM_OFFSET + index * band_count * SECTION_SIZE
        _interleave_sections(
            accumulator, section_offset, tile, (variance if index else mean)[plane]
        )


@jit_inline
def _copy_counts(accumulator: np.ndarray, tile: Tile, output: np.ndarray) -> None:
    """Copy the view counts to the (row, column) `output`."""
    top, row_count, left, column_count = tile
    for row in range(top, top + row_count):
        source = COUNT_OFFSET + (row - top) * LANE_COUNT
        if column_count == LANE_COUNT:
            store_interleaved(output, row * output.shape[1] + left, (load(accumulator, source),))
        else:
            for lane in range(column_count):
                output[row, left + lane] = accumulator[source + lane]


@jit_inline
def _interleave_sections(
    accumulator: np.ndarray, section_offset: int, tile: Tile, output: np.ndarray
) -> None:
    """Copy one section for each band to the (row, column, band) `output`."""
    top, row_count, left, column_count = tile
    _, width, band_count = output.shape
    for row in range(top, top + row_count):
        source = section_offset + (row - top) * LANE_COUNT
        target = (row * width + left) * band_count
        if column_count == LANE_COUNT and band_count == 3:
            bands = (
                load(accumulator, source),
                load(accumulator, source + SECTION_SIZE),
                load(accumulator, source + 2 * SECTION_SIZE),
            )
            store_interleaved(output, target, bands)
        elif column_count == LANE_COUNT and band_count == 1:
            store(output, target, load(accumulator, source))
        else:
            for lane in range(column_count):
                for band in range(band_count):
                    output[row, left + lane, band] = accumulator[
                        source + band * SECTION_SIZE + lane
                    ]
