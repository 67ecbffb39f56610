"""The plane sweep of a batch of views in Triton. It finds the same planes as `kernel_cpu`.

A task is one tile of one view on one plane. Its slots are the reference and then the neighbours.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from deep_forest_infer.nn.arrays import move_like, stack_with_padding
from deep_forest_infer.reconstruction.plane_sweep.constants import (
    FULL_CONFIDENCE_LEAD,
    MAX_PIXEL_COST,
    MIN_SCORE_VARIANCE,
    PADDING_COLUMNS,
    PADDING_ROWS,
    PEAK_RADIUS,
    TILE_COLUMNS,
    TILE_HALO,
    TILE_ROWS,
    VOTE_THRESHOLD,
)

BLOCK_SIZE = 512
"""The number of elements that one program processes."""

_MAX_VOTE_BYTES = 2**29
_VOTE_BLOCK_PIXELS = 128  # It divides the votes of a tile.

_ROWS, _COLUMNS, _HALO = map(tl.constexpr, (TILE_ROWS, TILE_COLUMNS, TILE_HALO))
_PADDING_ROWS, _PADDING_COLUMNS = map(tl.constexpr, (PADDING_ROWS, PADDING_COLUMNS))
_MAX_COST, _THRESHOLD, _PEAK_RADIUS = map(
    tl.constexpr, (MAX_PIXEL_COST, VOTE_THRESHOLD, PEAK_RADIUS)
)
_MIN_VARIANCE, _FULL_LEAD = map(tl.constexpr, (MIN_SCORE_VARIANCE, FULL_CONFIDENCE_LEAD))
# A tile's votes have a halo of one pixel, and two unused columns.
_VOTE_WIDTH = tl.constexpr(TILE_COLUMNS + 2 * TILE_HALO)
_VOTE_COUNT = tl.constexpr((TILE_ROWS + 2) * _VOTE_WIDTH.value)


def find_peaks(
    feature_maps: Sequence[Sequence[torch.Tensor]],
    warps: Sequence[np.ndarray],
    reference_codes: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute `kernel_cpu.find_peaks` for several views.

    Args:
        feature_maps: For each view, its own padded features and then those of its neighbours.
        warps: For each view, (plane, neighbor, 2, 3).
        reference_codes: (view, row, column) float32, which is 0 where a view is masked.
    """
    view_count, height, width = reference_codes.shape
    # The kernels read the feature maps by their addresses, as one 32-bit word for each pixel.
    layouts = [np.array([(x.data_ptr(), *x.shape[1:]) for x in maps]) for maps in feature_maps]
    slot_warps = [np.insert(view_warps, 0, np.eye(2, 3), axis=1) for view_warps in warps]
    layout_table, warp_table, plane_counts = (
        move_like(table, reference_codes)
        for table in (
            stack_with_padding(layouts),
            stack_with_padding(slot_warps, np.nan),
            np.array([len(view_warps) for view_warps in warps]),
        )
    )
    _, plane_count, slot_count = warp_table.shape[:3]
    has_pixels = _find_occupied_tiles(reference_codes)
    _, tile_row_count, tile_column_count = has_pixels.shape
    tile_count = has_pixels.numel()
    batch_size = min(max(_MAX_VOTE_BYTES // (plane_count * _VOTE_COUNT.value), 1), tile_count)
    votes = has_pixels.new_empty(batch_size * plane_count * _VOTE_COUNT.value)
    windows = layout_table.new_empty((batch_size * plane_count, slot_count, 2))
    plane_index, confidence = reference_codes.new_empty((2, view_count, height, width))
    block_tasks = BLOCK_SIZE // _VOTE_BLOCK_PIXELS
    for first_tile in range(0, tile_count, batch_size):
        batch_tile_count = min(batch_size, tile_count - first_tile)
        task_count = batch_tile_count * plane_count
        tiling = first_tile, tile_row_count, tile_column_count, plane_count
        locate_kernel[triton.cdiv(task_count * slot_count, BLOCK_SIZE),](
            layout_table, warp_table, has_pixels, windows,
            task_count, slot_count, *tiling, BLOCK_SIZE,
        )  # fmt: skip
        vote_kernel[triton.cdiv(task_count, block_tasks), _VOTE_COUNT.value // _VOTE_BLOCK_PIXELS](
            windows, votes, task_count, slot_count, block_tasks, _VOTE_BLOCK_PIXELS, votes.is_cuda
        )
        rank_kernel[triton.cdiv(batch_tile_count * TILE_ROWS * TILE_COLUMNS, BLOCK_SIZE),](
            votes, plane_counts, plane_index, confidence,
            batch_tile_count, height, width, *tiling, BLOCK_SIZE,
        )  # fmt: skip
    return plane_index, confidence


def _find_occupied_tiles(codes: torch.Tensor) -> torch.Tensor:
    """Return (view, tile row, tile column) uint8: whether a tile or its halo has a valid pixel."""
    _, height, width = codes.shape
    right, bottom = -width % TILE_COLUMNS, -height % TILE_ROWS
    widths = TILE_HALO, TILE_HALO + right, TILE_HALO, TILE_HALO + bottom
    maxima = torch.nn.functional.max_pool2d(
        torch.nn.functional.pad(codes, widths),
        (TILE_ROWS + 2 * TILE_HALO, TILE_COLUMNS + 2 * TILE_HALO),
        (TILE_ROWS, TILE_COLUMNS),
    )
    return (maxima > 0).to(torch.uint8, memory_format=torch.contiguous_format)


_TILING_NAMES = ["first_tile", "tile_row_count", "tile_column_count", "plane_count"]


@triton.jit(do_not_specialize=["task_count", "slot_count", *_TILING_NAMES])
def locate_kernel(
    layouts: tl.tensor, warps: tl.tensor, has_pixels: tl.tensor, windows: tl.tensor,
    task_count: tl.tensor, slot_count: tl.tensor,
    first_tile: tl.tensor, tile_row_count: tl.tensor, tile_column_count: tl.tensor,
    plane_count: tl.tensor, block_size: tl.constexpr,
) -> None:  # fmt: skip
    """Write the address and the row stride of each task's window in each slot, or the address 0."""
    index = tl.program_id(0) * block_size + tl.arange(0, block_size)
    is_valid = index < task_count * slot_count
    task = tl.minimum(index // slot_count, task_count - 1)
    slot = index % slot_count
    tile = first_tile + task // plane_count
    view = tile // tile_column_count // tile_row_count
    x = (tile % tile_column_count * _COLUMNS + _COLUMNS // 2).to(tl.float64)
    y = (tile // tile_column_count % tile_row_count * _ROWS + _ROWS // 2).to(tl.float64)
    warp = warps + ((view * plane_count + task % plane_count) * slot_count + slot) * 6
    center_x = tl.load(warp) * x + tl.load(warp + 1) * y + tl.load(warp + 2)
    center_y = tl.load(warp + 3) * x + tl.load(warp + 4) * y + tl.load(warp + 5)
    # These coordinates include the padding of the feature map.
    left = tl.floor(center_x - _COLUMNS // 2 + 0.5) + (_PADDING_COLUMNS - _HALO)
    top = tl.floor(center_y - _ROWS // 2 + 0.5) + (_PADDING_ROWS - _HALO)
    layout = layouts + (view * slot_count + slot) * 3
    stride = tl.load(layout + 2)
    is_inside = (left > 0) & (left < stride - _PADDING_COLUMNS) & (tl.load(has_pixels + tile) > 0)
    is_inside &= (top > 0) & (top < tl.load(layout + 1) - _PADDING_ROWS)
    offset = tl.where(is_inside, top * stride + left, 0).to(tl.int64)
    tl.store(windows + 2 * index, tl.where(is_inside, tl.load(layout) + 4 * offset, 0), is_valid)
    tl.store(windows + 2 * index + 1, stride, is_valid)


@triton.jit
def _average_rounding_up(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return (first + second + 1) >> 1


@triton.jit
def _average_adjacent(
    left: tl.tensor, right: tl.tensor, above: tl.tensor, below: tl.tensor
) -> tl.tensor:
    return (((left + right + 1) >> 1) + ((above + below + 1) >> 1) + 1) >> 1


@triton.jit
def _compute_cost(first: tl.tensor, second: tl.tensor, has_ptx: tl.constexpr) -> tl.tensor:
    """Return the truncated L1 distance between packed features."""
    if has_ptx:
        cost = tl.inline_asm_elementwise(
            "vabsdiff4.u32.u32.u32.add $0, $1, $2, $3;", "=r,r,r,r",
            [first, second, tl.zeros_like(first)], tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        cost = tl.abs((first & 255) - (second & 255)) + tl.abs((first >> 16) - (second >> 16))
        cost += tl.abs((first >> 8 & 255) - (second >> 8 & 255))
    return tl.minimum(cost, _MAX_COST)


@triton.jit
def _load_patches(window: tl.tensor, row: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return whether each window exists, and its pixels with their four adjacent ones."""
    address, stride = tl.load(window), tl.load(window + 1).to(tl.int32)
    exists = address != 0
    pixels = address.to(tl.pointer_type(tl.int32)) + (row * stride + column)
    left, right = tl.load(pixels - 1, exists, 0), tl.load(pixels + 1, exists, 0)
    above, below = tl.load(pixels - stride, exists, 0), tl.load(pixels + stride, exists, 0)
    return exists, tl.load(pixels, exists, 0), left, right, above, below


@triton.jit(do_not_specialize=["task_count", "slot_count"])
def vote_kernel(
    windows: tl.tensor, votes: tl.tensor, task_count: tl.tensor, slot_count: tl.tensor,
    block_tasks: tl.constexpr, block_pixels: tl.constexpr, has_ptx: tl.constexpr,
) -> None:  # fmt: skip
    """Count the neighbours' votes for a few rows of a few tasks. The sums stay in registers."""
    task = tl.program_id(0) * block_tasks + tl.arange(0, block_tasks)[:, None]
    pixel = tl.program_id(1) * block_pixels + tl.arange(0, block_pixels)[None, :]
    row = 1 + pixel // _VOTE_WIDTH
    column = 1 + tl.minimum(pixel % _VOTE_WIDTH, _VOTE_WIDTH - 3)
    window = windows + tl.minimum(task, task_count - 1) * slot_count * 2
    _, own_center, own_left, own_right, own_above, own_below = _load_patches(window, row, column)
    total = tl.full((block_tasks, block_pixels), 0, tl.int32)
    for slot in range(1, slot_count):
        exists, center, left, right, above, below = _load_patches(window + 2 * slot, row, column)
        adjacent_cost = _average_adjacent(
            _compute_cost(own_left, left, has_ptx),
            _compute_cost(own_right, right, has_ptx),
            _compute_cost(own_above, above, has_ptx),
            _compute_cost(own_below, below, has_ptx),
        )
        cost = _average_rounding_up(_compute_cost(own_center, center, has_ptx), adjacent_cost)
        total += tl.maximum(tl.where(exists, _THRESHOLD, 0) - cost, 0)
    total = tl.minimum(total, 255).to(tl.uint8)
    tl.store(votes + task * _VOTE_COUNT + pixel, total, task < task_count)


@triton.jit
def _compute_score(votes: tl.tensor) -> tl.tensor:
    """Return the votes at these pointers, averaged with those of the adjacent pixels."""
    adjacent = _average_adjacent(
        tl.load(votes - 1).to(tl.int32),
        tl.load(votes + 1).to(tl.int32),
        tl.load(votes - _VOTE_WIDTH).to(tl.int32),
        tl.load(votes + _VOTE_WIDTH).to(tl.int32),
    )
    center = tl.load(votes).to(tl.int32)
    return _average_rounding_up(adjacent, _average_rounding_up(center, adjacent))


@triton.jit(do_not_specialize=["tile_count", "height", "width", *_TILING_NAMES])
def rank_kernel(
    votes: tl.tensor, plane_counts: tl.tensor, plane_index: tl.tensor, confidence: tl.tensor,
    tile_count: tl.tensor, height: tl.tensor, width: tl.tensor,
    first_tile: tl.tensor, tile_row_count: tl.tensor, tile_column_count: tl.tensor,
    plane_count: tl.tensor, block_size: tl.constexpr,
) -> None:  # fmt: skip
    """Find each pixel's best plane, and interpolate its peak as `kernel_cpu` does."""
    index = tl.program_id(0) * block_size + tl.arange(0, block_size)
    row, column = index // _COLUMNS % _ROWS, index % _COLUMNS
    batch_tile = tl.minimum(index // (_ROWS * _COLUMNS), tile_count - 1)
    votes += batch_tile * plane_count * _VOTE_COUNT + (row + 1) * _VOTE_WIDTH + column + 1
    zeros = tl.full((block_size,), 0, tl.int32)
    best_plane, best_score, previous_score, next_score, runner_up = (
        zeros,
        zeros,
        zeros,
        zeros,
        zeros,
    )
    for plane in range(plane_count):
        score = _compute_score(votes + plane * _VOTE_COUNT)
        best_plane = tl.where(score > best_score, plane, best_plane)
        best_score = tl.maximum(best_score, score)
    for plane in range(plane_count):
        score = _compute_score(votes + plane * _VOTE_COUNT)
        distance = plane - best_plane
        previous_score = tl.where(distance == -1, score, previous_score)
        next_score = tl.where(distance == 1, score, next_score)
        runner_up = tl.maximum(runner_up, tl.where(tl.abs(distance) > _PEAK_RADIUS, score, 0))

    tile = first_tile + batch_tile
    view = tile // tile_column_count // tile_row_count
    row += tile // tile_column_count % tile_row_count * _ROWS
    column += tile % tile_column_count * _COLUMNS
    is_inside = (index < tile_count * _ROWS * _COLUMNS) & (row < height) & (column < width)
    pixel = (view * height + row) * width + column
    curvature = tl.maximum(2 * best_score - previous_score - next_score, 1).to(tl.float32)
    peak_offset = (next_score - previous_score).to(tl.float32) / (2 * curvature)
    tl.store(plane_index + pixel, best_plane.to(tl.float32) + peak_offset, is_inside)
    deviation = tl.sqrt((runner_up + _MIN_VARIANCE).to(tl.float32))
    lead = (best_score - runner_up).to(tl.float32) / deviation / _FULL_LEAD
    is_interior = (best_plane > 0) & (best_plane < tl.load(plane_counts + view) - 1)
    tl.store(confidence + pixel, tl.minimum(lead, tl.where(is_interior, 1.0, 0.0)), is_inside)
