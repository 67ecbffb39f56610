"""The kernels of wide-window matching: windowed correlation and semi-global aggregation."""

from typing import Any

import numpy as np

from deep_forest_core.compute.jit import jit_inline, jit_kernel
from deep_forest_infer.reconstruction.texture import TEXTURE_UNIT

F32: Any = np.float32

_WINDOW_RADIUS = 2
WINDOW_SIZE = 2 * _WINDOW_RADIUS + 1


@jit_kernel
def add_correlations(
    reference: np.ndarray,
    neighbor: np.ndarray,
    warp: np.ndarray,
    weight: float,
    score_sums: np.ndarray,
    weight_sums: np.ndarray,
) -> None:
    """Add one neighbour's windowed correlation on one plane to the sums.

    Args:
        reference: (row, column) int32, each of which packs the four bytes of a texture's pixel.
        neighbor: The same for the neighbour, at any resolution and with a border of zeros. It is
            sampled without interpolation.
        warp: (2, 3) affine map from the reference's pixels to the neighbour's.
        weight: The neighbour's weight.
        score_sums: (row, column) float32. It gains the square of a positive correlation, so that
            a neighbour that sees the surface outweighs several that are occluded.
        weight_sums: (row, column) float32. It gains the window's fraction that both views cover.
    """
    height, width = reference.shape
    # The last rows of terms, and their sums. A term is a product times 256, plus 1 if it is valid.
    terms = np.zeros((WINDOW_SIZE, width), np.int32)
    column_sums = np.zeros(width + WINDOW_SIZE, np.int32)
    samples = np.empty(width, np.int32)
    scale = F32(1 / (WINDOW_SIZE * TEXTURE_UNIT) ** 2)
    score_weight, pixel_weight = F32(weight), F32(weight / WINDOW_SIZE**2)
    for row in range(height + _WINDOW_RADIUS):
        samples[:] = 0
        if row < height:
            _sample_row(neighbor, warp, row, samples)
        words, row_terms = reference[min(row, height - 1)], terms[row % WINDOW_SIZE]
        sums = column_sums[_WINDOW_RADIUS:]
        for column in range(width):
            term = _multiply_words(words[column], samples[column])
            sums[column] += term - row_terms[column]
            row_terms[column] = term
        if row < _WINDOW_RADIUS:
            continue
        scores, weights = score_sums[row - _WINDOW_RADIUS], weight_sums[row - _WINDOW_RADIUS]
        for column in range(width):
            total = np.int32(0)
            for offset in range(WINDOW_SIZE):
                total = np.int32(total + column_sums[np.uint64(column + offset)])
            correlation = min(max(F32(np.int32(total >> 8)) * scale, F32(0)), F32(1))
            scores[column] += score_weight * correlation * correlation
            weights[column] += pixel_weight * F32(np.int32(total & 255))


@jit_kernel
def aggregate_scores(scores: np.ndarray, step_penalty: float, jump_penalty: float) -> np.ndarray:
    """Sum the best paths' scores from above and below (Hirschmüller's semi-global matching).

    Args:
        scores: (plane, row, column) float32, higher for a better match.
        step_penalty: The cost of moving by one plane between adjacent rows.
        jump_penalty: The cost of any larger move.

    Returns:
        The sums, in the shape of `scores`.
    """
    plane_count, row_count, column_count = scores.shape
    totals = np.zeros_like(scores)
    step, jump = F32(step_penalty), F32(jump_penalty)
    for direction in (1, -1):
        previous = np.zeros((plane_count + 2, column_count), F32)
        current = previous.copy()
        previous_best = np.zeros(column_count, F32)
        best = previous_best.copy()
        for row in np.arange(row_count)[::direction]:
            best[:] = 0
            for plane in range(plane_count):
                below, same, above = previous[plane], previous[plane + 1], previous[plane + 2]
                own, total, path = scores[plane, row], totals[plane, row], current[plane + 1]
                for column in range(column_count):
                    adjacent = max(below[column], above[column]) - step
                    gain = max(max(same[column], adjacent) - previous_best[column] + jump, F32(0))
                    path[column] = own[column] + gain
                for column in range(column_count):
                    total[column] += path[column]
                    best[column] = max(best[column], path[column])
            previous, current = current, previous
            previous_best, best = best, previous_best
    return totals


@jit_inline
def _sample_row(words: np.ndarray, warp: np.ndarray, row: int, samples: np.ndarray) -> None:
    """Fill `samples` with the nearest `words`. Their border is 0, so clamping marks the outside."""
    height, width = words.shape
    x0, y0 = F32(warp[0, 1] * row + warp[0, 2] + 0.5), F32(warp[1, 1] * row + warp[1, 2] + 0.5)
    x_step, y_step = F32(warp[0, 0]), F32(warp[1, 0])
    for column in range(len(samples)):
        x = min(max(x0 + x_step * F32(np.int32(column)), F32(0)), F32(width - 1))
        y = min(max(y0 + y_step * F32(np.int32(column)), F32(0)), F32(height - 1))
        samples[column] = np.int32(y) * np.int32(width) + np.int32(x)
    for column in range(len(samples)):
        samples[column] = words.flat[np.uint32(samples[column])]


@jit_inline
def _multiply_words(first: int, second: int) -> Any:
    """Return the term of two pixels, each of four packed int8 channels."""
    product = np.int32(0)
    for shift in (0, 8, 16):
        factor = np.int32(np.int8(first >> shift))
        product = np.int32(product + factor * np.int32(np.int8(second >> shift)))
    return np.int32((product << 8) + ((first & second) >> 24))
