"""The CPU kernels of the plane sweep, in saturating 8-bit SIMD arithmetic.

Feature maps are (3, row, column) uint8 arrays from `sweep.pad_features`. Each tile of the reference
view moves as a whole, by the whole-pixel translation of its centre.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from deep_forest_core.compute.jit import jit_inline, jit_kernel
from deep_forest_core.compute.simd_u8 import (
    LANE_COUNT,
    absolute_difference,
    add_saturating,
    average_neighbors,
    average_rounding_up,
    circular_distance,
    compare_greater,
    load,
    maximum,
    minimum,
    store,
    subtract_saturating,
)
from deep_forest_infer.reconstruction.plane_sweep.constants import (
    BEST_PLANE,
    BEST_SCORE,
    FEATURE_COUNT,
    FULL_CONFIDENCE_LEAD,
    MAX_NEIGHBOR_COUNT,
    MAX_PIXEL_COST,
    MIN_SCORE_VARIANCE,
    NEXT_SCORE,
    PADDING_COLUMNS,
    PADDING_ROWS,
    PEAK_RADIUS,
    PREVIOUS_SCORE,
    RANKING_CHANNEL_COUNT,
    RUNNER_UP_SCORE,
    TILE_COLUMNS,
    TILE_HALO,
    TILE_ROWS,
    VOTE_THRESHOLD,
)

F32: Any = np.float32
_PLANES_PER_GROUP = 16  # Planes that a neighbour votes on while its pixels are in the cache.
_VOTE_ROWS = TILE_ROWS + 2  # Scores average the votes of adjacent rows.
_SCORE_PADDING = 2  # Planes with a score of zero before the first plane and after the last.
_PLANES_PER_RANKING = 256  # A ranking stores a plane's index in one byte.


def find_peaks(
    reference: np.ndarray, neighbors: Sequence[np.ndarray], warps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one view's result of `sweep.sweep_planes`, before masked pixels are excluded."""
    ranking = rank_planes(reference, neighbors, warps[:_PLANES_PER_RANKING]).astype(np.int16, "C")
    for first_plane in range(_PLANES_PER_RANKING, len(warps), _PLANES_PER_RANKING):
        batch_warps = warps[first_plane : first_plane + _PLANES_PER_RANKING]
        _merge_rankings(ranking, rank_planes(reference, neighbors, batch_warps), first_plane)
    plane_index, confidence = np.empty((2, *ranking.shape[1:]), np.float32)
    _interpolate_peaks(ranking, len(warps), plane_index, confidence)
    return plane_index, confidence


def rank_planes(
    reference: np.ndarray, neighbors: Sequence[np.ndarray], warps: np.ndarray
) -> np.ndarray:
    """Vote on up to 256 planes, and return the (5, row, column) uint8 channels of `constants`."""
    height = reference.shape[1] - 2 * PADDING_ROWS
    width = reference.shape[2] - 2 * PADDING_COLUMNS
    shapes = np.array([neighbor.shape for neighbor in neighbors])
    tile_counts = math.ceil(height / TILE_ROWS), math.ceil(width / TILE_COLUMNS)
    tile_offsets = _locate_tiles(reference, shapes, warps, *tile_counts)
    ranking = _rank_tiles(reference, pad_neighbors(neighbors), tile_offsets)
    return np.asarray(ranking[:, :height, :width])


def pad_neighbors(neighbors: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Repeat the first neighbour up to a fixed count. Numba compiles for each tuple length."""
    return (*neighbors, *[neighbors[0]] * (MAX_NEIGHBOR_COUNT - len(neighbors)))


@jit_kernel
def _merge_rankings(ranking: np.ndarray, batch_ranking: np.ndarray, first_plane: int) -> None:
    """Update the int16 `ranking` with that of further planes, which start at `first_plane`."""
    for row in range(ranking.shape[1]):
        for column in range(ranking.shape[2]):
            merged, batch = ranking[:, row, column], batch_ranking[:, row, column]
            is_separate_peak = first_plane + batch[BEST_PLANE] - merged[BEST_PLANE] > PEAK_RADIUS
            lower_peak = min(merged[BEST_SCORE], batch[BEST_SCORE]) * is_separate_peak
            runner_up = max(merged[RUNNER_UP_SCORE], batch[RUNNER_UP_SCORE], lower_peak)
            if batch[BEST_SCORE] > merged[BEST_SCORE]:
                for channel in range(RANKING_CHANNEL_COUNT):
                    merged[channel] = batch[channel]
                merged[BEST_PLANE] += first_plane
            merged[RUNNER_UP_SCORE] = runner_up


@jit_kernel
def _interpolate_peaks(
    ranking: np.ndarray, plane_count: int, plane_index: np.ndarray, confidence: np.ndarray
) -> None:
    """Fit a parabola to each pixel's peak, and measure the peak's lead over the runner-up.

    Args:
        ranking: (5, row, column).
        plane_count: Number of planes that were swept.
        plane_index: (row, column) float32 output: the fractional index of the parabola's maximum.
        confidence: (row, column) float32 output, from 0 to 1.
    """
    for row in range(plane_index.shape[0]):
        for column in range(plane_index.shape[1]):
            best_plane = ranking[BEST_PLANE, row, column]
            best_score = F32(ranking[BEST_SCORE, row, column])
            previous_score = F32(ranking[PREVIOUS_SCORE, row, column])
            next_score = F32(ranking[NEXT_SCORE, row, column])
            runner_up = F32(ranking[RUNNER_UP_SCORE, row, column])
            curvature = max(best_score + best_score - previous_score - next_score, F32(1))
            peak_offset = (next_score - previous_score) / (curvature + curvature)
            plane_index[row, column] = best_plane + peak_offset
            deviation = np.sqrt(runner_up + F32(MIN_SCORE_VARIANCE))
            lead = (best_score - runner_up) / deviation / F32(FULL_CONFIDENCE_LEAD)
            # A peak on the first or the last plane may really lie outside the swept range.
            confidence[row, column] = min(lead, F32(0 < best_plane < plane_count - 1))


@jit_kernel
def _locate_tiles(
    reference: np.ndarray,
    shapes: np.ndarray,
    warps: np.ndarray,
    tile_row_count: int,
    tile_column_count: int,
) -> np.ndarray:
    """Return the (tile row, tile column, 1 + neighbor, plane) flat offset of each tile's halo.

    The reference's is first. An offset is -1 if the tile is empty or lies outside that neighbour.
    """
    shape = tile_row_count, tile_column_count, 1 + len(shapes), len(warps)
    offsets = np.full(shape, -1, np.int64)
    for tile_row in range(tile_row_count):
        for tile_column in range(tile_column_count):
            top = tile_row * TILE_ROWS - TILE_HALO + PADDING_ROWS
            left = tile_column * TILE_COLUMNS - TILE_HALO + PADDING_COLUMNS
            offsets[tile_row, tile_column, 0] = top * reference.shape[2] + left
            if reference[0, top : top + TILE_ROWS + 2 * TILE_HALO, left : left + LANE_COUNT].any():
                x, y = (tile_column + 0.5) * TILE_COLUMNS, (tile_row + 0.5) * TILE_ROWS
                _locate_in_neighbors(warps, x, y, shapes, offsets[tile_row, tile_column, 1:])
    return offsets


@jit_inline
def _locate_in_neighbors(
    warps: np.ndarray, x: float, y: float, shapes: np.ndarray, offsets: np.ndarray
) -> None:
    """Fill the (neighbor, plane) `offsets` of the tile whose centre is at (`x`, `y`)."""
    for neighbor in range(len(shapes)):
        stride = shapes[neighbor, 2]
        height = shapes[neighbor, 1] - 2 * PADDING_ROWS
        width = stride - 2 * PADDING_COLUMNS
        for plane in range(len(warps)):
            warp = warps[plane, neighbor]
            center_x = warp[0, 0] * x + warp[0, 1] * y + warp[0, 2]
            center_y = warp[1, 0] * x + warp[1, 1] * y + warp[1, 2]
            left = np.floor(center_x - TILE_COLUMNS / 2 + 0.5) - TILE_HALO
            top = np.floor(center_y - TILE_ROWS / 2 + 0.5) - TILE_HALO
            if -PADDING_ROWS < top < height and -LANE_COUNT < left < width:
                row_offset = (int(top) + PADDING_ROWS) * stride
                offsets[neighbor, plane] = row_offset + int(left) + PADDING_COLUMNS


@jit_kernel
def _rank_tiles(
    reference: np.ndarray, neighbors: tuple[np.ndarray, ...], tile_offsets: np.ndarray
) -> np.ndarray:
    tile_row_count, tile_column_count, view_count, plane_count = tile_offsets.shape
    height = tile_row_count * TILE_ROWS
    width = tile_column_count * TILE_COLUMNS + LANE_COUNT
    ranking = np.zeros((RANKING_CHANNEL_COUNT, height, width), np.uint8)
    votes = _allocate_vectors(plane_count * _VOTE_ROWS).reshape(plane_count, _VOTE_ROWS, LANE_COUNT)
    tile_memory = _allocate_vectors(FEATURE_COUNT * (TILE_ROWS + 2 * TILE_HALO))
    tile = tile_memory.reshape(-1, FEATURE_COUNT, LANE_COUNT)
    scores = _allocate_vectors(plane_count + 2 * _SCORE_PADDING)
    # The additional row keeps the load of the last channel, which skips the halo, in bounds.
    row_ranking = np.empty((RANKING_CHANNEL_COUNT + 1, LANE_COUNT), np.uint8)
    channel_size = reference.shape[1] * reference.shape[2]
    for tile_row in range(tile_row_count):
        for tile_column in range(tile_column_count):
            offsets = tile_offsets[tile_row, tile_column]
            if offsets[1:].max() < 0:
                # The stores of the previous tile are whole vectors, which reach into this one.
                top, left = tile_row * TILE_ROWS, tile_column * TILE_COLUMNS
                ranking[:, top : top + TILE_ROWS, left : left + LANE_COUNT - TILE_COLUMNS] = 0
                continue
            for row in range(len(tile)):
                source = offsets[0, 0] + row * reference.shape[2]
                for channel in range(FEATURE_COUNT):
                    features = load(reference, source + channel * channel_size)
                    store(tile, (row * FEATURE_COUNT + channel) * LANE_COUNT, features)
            for start in range(0, plane_count, _PLANES_PER_GROUP):
                stop = min(start + _PLANES_PER_GROUP, plane_count)
                votes[start:stop] = 0
                for index in range(view_count - 1):
                    _vote_on_planes(tile, neighbors[index], offsets[1 + index], start, stop, votes)
            for row in range(TILE_ROWS):
                _rank_row(votes, row, scores, row_ranking)
                for channel in range(RANKING_CHANNEL_COUNT):
                    output_row = channel * height + tile_row * TILE_ROWS + row
                    target = output_row * width + tile_column * TILE_COLUMNS
                    store(ranking, target, load(row_ranking, channel * LANE_COUNT + TILE_HALO))
    return ranking


@jit_kernel
def _allocate_vectors(vector_count: int) -> np.ndarray:
    """Return zeros that start on a cache line, because a load that spans two costs double."""
    memory = np.zeros((vector_count + 1) * LANE_COUNT, np.uint8)
    start = -np.int64(memory.ctypes.data) % LANE_COUNT
    return memory[start : start + vector_count * LANE_COUNT]


@jit_inline
def _vote_on_planes(
    tile: np.ndarray,
    neighbor: np.ndarray,
    offsets: np.ndarray,
    plane: int,
    stop: int,
    votes: np.ndarray,
) -> None:
    """Add one neighbour's votes on the planes from `plane` to `stop`.

    With a short baseline, consecutive planes have the same whole-pixel offset. Two such planes
    share one computation.
    """
    while plane < stop:
        offset = offsets[plane]
        is_repeated = plane + 1 < stop and offsets[plane + 1] == offset
        if offset >= 0 and is_repeated:
            _add_votes(tile, neighbor, offset, votes, plane, 2)
        elif offset >= 0:
            _add_votes(tile, neighbor, offset, votes, plane, 1)
        plane += 1 + is_repeated


@jit_inline
def _add_votes(
    tile: np.ndarray,
    neighbor: np.ndarray,
    offset: int,
    votes: np.ndarray,
    first_plane: int,
    plane_count: int,
) -> None:
    stride = neighbor.shape[2]
    channel_size = neighbor.shape[1] * neighbor.shape[2]
    above = _compute_row_cost(tile, 0, neighbor, offset, channel_size)
    center = _compute_row_cost(tile, 1, neighbor, offset + stride, channel_size)
    for row in range(_VOTE_ROWS):
        row_offset = offset + (row + 2) * stride
        below = _compute_row_cost(tile, row + 2, neighbor, row_offset, channel_size)
        patch_cost = average_rounding_up(center, _average_adjacent(above, center, below))
        vote = subtract_saturating(VOTE_THRESHOLD, patch_cost)
        for plane_step in range(plane_count):
            target = ((first_plane + plane_step) * _VOTE_ROWS + row) * LANE_COUNT
            store(votes, target, add_saturating(load(votes, target), vote))
        above, center = center, below


@jit_inline
def _average_adjacent(above: Any, center: Any, below: Any) -> Any:
    """Return the mean of the four pixels that are adjacent to each pixel of the `center` row."""
    return average_rounding_up(average_neighbors(center), average_rounding_up(above, below))


@jit_inline
def _compute_row_cost(
    tile: np.ndarray, row: int, neighbor: np.ndarray, offset: int, channel_size: int
) -> Any:
    start = row * FEATURE_COUNT * LANE_COUNT
    cost_0 = circular_distance(load(tile, start), load(neighbor, offset))
    cost_1 = circular_distance(
        load(tile, start + LANE_COUNT), load(neighbor, offset + channel_size)
    )
    cost_2 = circular_distance(
        load(tile, start + 2 * LANE_COUNT), load(neighbor, offset + 2 * channel_size)
    )
    return minimum(add_saturating(add_saturating(cost_0, cost_1), cost_2), MAX_PIXEL_COST)


@jit_inline
def _rank_row(votes: np.ndarray, row: int, scores: np.ndarray, row_ranking: np.ndarray) -> None:
    """Fill `row_ranking` for one row of a tile, with `scores` as working memory.

    A comparison gives 255 or 0, so `minimum` and `subtract_saturating` select lanes by it.
    """
    zeros = add_saturating(0, 0)
    best_plane = best_score = previous_score = next_score = runner_up = zeros
    for plane in range(len(votes)):
        score = _compute_score(votes, plane, row)
        store(scores, (plane + _SCORE_PADDING) * LANE_COUNT, score)
        best_plane = maximum(best_plane, minimum(compare_greater(score, best_score), plane))
        best_score = maximum(best_score, score)
    for plane in range(len(votes)):
        offset = (plane + _SCORE_PADDING) * LANE_COUNT
        distance = absolute_difference(best_plane, plane)
        is_outside_peak = compare_greater(distance, PEAK_RADIUS)
        runner_up = maximum(runner_up, minimum(load(scores, offset), is_outside_peak))
        is_not_best = compare_greater(distance, 0)
        score_before = subtract_saturating(load(scores, offset - LANE_COUNT), is_not_best)
        score_after = subtract_saturating(load(scores, offset + LANE_COUNT), is_not_best)
        previous_score = maximum(previous_score, score_before)
        next_score = maximum(next_score, score_after)
    store(row_ranking, BEST_PLANE * LANE_COUNT, best_plane)
    store(row_ranking, BEST_SCORE * LANE_COUNT, best_score)
    store(row_ranking, PREVIOUS_SCORE * LANE_COUNT, previous_score)
    store(row_ranking, NEXT_SCORE * LANE_COUNT, next_score)
    store(row_ranking, RUNNER_UP_SCORE * LANE_COUNT, runner_up)


@jit_inline
def _compute_score(votes: np.ndarray, plane: int, row: int) -> Any:
    """Return a row's votes, averaged with those of the adjacent pixels."""
    offset = (plane * votes.shape[1] + row + 1) * LANE_COUNT
    center = load(votes, offset)
    above, below = load(votes, offset - LANE_COUNT), load(votes, offset + LANE_COUNT)
    adjacent = _average_adjacent(above, center, below)
    return average_rounding_up(adjacent, average_rounding_up(center, adjacent))
