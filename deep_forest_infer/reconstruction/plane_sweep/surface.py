"""Coarse, wide-window matching, which finds a crown's surface when its leaves do not match.

It correlates textures in windows of about 2 m. Semi-global aggregation then prefers a continuous
surface, so that a single neighbour suffices.
"""

from collections.abc import Sequence

import numpy as np

from deep_forest_infer.imaging.filters import blur_images
from deep_forest_infer.nn.arrays import (
    Array,
    cast_array,
    get_namespace,
    is_on_host,
    move_like,
    stack_arrays,
    stack_with_padding,
    take_along_axis,
)
from deep_forest_infer.reconstruction.plane_sweep.surface_kernels import (
    add_correlations,
    aggregate_scores,
)
from deep_forest_infer.reconstruction.texture import OVERSAMPLING_MAP, oversample_textures

_MAX_NEIGHBOR_COUNT = 6
# Baselines as fractions of the depth. Shorter ones lack parallax, and longer ones match worse.
_BEST_BASELINE = 0.15
# After a neighbour is selected, those in its direction lose this fraction of their priority.
_REDUNDANCY_DISCOUNT = 0.6

_CHANCE_SCORE = 0.03  # The mean score of unrelated images.
_PRIOR_WEIGHT = 0.5  # A plane that few neighbours cover is drawn towards a chance score.
_SCORE_OFFSET = 0.1  # Keeps scores positive, which the aggregation requires.
_SCORE_SIGMA_PX = 1.0
_STEP_PENALTY = 0.025
_JUMP_PENALTY = 0.4
_CONFIDENCE_SIGMA_PX = 2.0


def select_surface_neighbors(baselines: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Select a few neighbours with a good angle, on all sides of the reference view.

    Args:
        baselines: (neighbor, 2) horizontal offsets, divided by the depth.

    Returns:
        Indices into `baselines`, and their weights, of which the largest is 1.
    """
    lengths = np.linalg.norm(baselines, axis=1)
    directions = baselines / lengths[:, None]
    weights = np.minimum(lengths / _BEST_BASELINE, (_BEST_BASELINE / lengths) ** 1.5)
    # Rounding keeps a millimetre from deciding between the equidistant views of a regular grid.
    priorities = weights.round(2) + 1e-3
    indices = []
    for _ in range(min(len(baselines), _MAX_NEIGHBOR_COUNT)):
        index = int(priorities.argmax())
        indices.append(index)
        similarities = (directions @ directions[index]).clip(0).round(1) ** 2
        priorities *= 1 - _REDUNDANCY_DISCOUNT * similarities
        priorities[index] = 0
    return indices, weights[indices] / weights[indices].max()


def match_surfaces(
    references: Sequence[Array],
    neighbors: Sequence[Sequence[Array]],
    weights: Sequence[np.ndarray],
    warps: Sequence[np.ndarray],
) -> tuple[Array, Array]:
    """Find the plane of a continuous surface for each pixel of several views of one size.

    Args:
        references: The texture of each view.
        neighbors: For each view, the textures of its neighbours.
        weights: For each view, (neighbor,) from `select_surface_neighbors`.
        warps: For each view, (plane, neighbor, 2, 3) affine maps from its pixels to a neighbour's.

    Returns:
        The fractional plane index and the confidence from 0 to 1, each (view, row, column) float32.
    """
    textures = stack_arrays(references)
    plane_counts = move_like(np.array([len(view_warps) for view_warps in warps]), textures)
    offset = OVERSAMPLING_MAP[:2] * (0, 0, 1)
    warps = [OVERSAMPLING_MAP[:2, :2] @ view_warps + offset for view_warps in warps]
    if is_on_host(textures):
        results = map(_score_planes_on_cpu, references, neighbors, weights, warps)
        scores, weight_sums, totals = map(stack_with_padding, zip(*results, strict=True))
    else:
        scores, weight_sums, totals = _score_planes_on_device(
            textures, neighbors, weights, warps, plane_counts
        )
    xp = get_namespace(textures)
    best_plane, last_plane = totals.argmax(axis=1), plane_counts[:, None, None] - 1

    def take_plane(values: Array, offset: int = 0) -> Array:
        planes = xp.minimum((best_plane + offset).clip(0), last_plane)
        return take_along_axis(values, planes[:, None], 1)[:, 0]

    before, peak, after = (take_plane(scores, offset) for offset in (-1, 0, 1))
    curvature = (2 * peak - before - after).clip(1e-3)
    plane_index = best_plane + ((after - before) / (2 * curvature)).clip(-0.5, 0.5)
    significance = (peak - _SCORE_OFFSET) * xp.sqrt(take_plane(weight_sums) + _PRIOR_WEIGHT)
    confidence = blur_images(significance, _CONFIDENCE_SIGMA_PX).clip(0, 1) * textures[..., 3]
    # A peak on the first or the last plane may really lie outside the swept range.
    confidence *= (best_plane > 0) & (best_plane < last_plane)
    return cast_array(plane_index, "float32"), confidence


def _score_planes_on_cpu(
    reference: np.ndarray, neighbors: Sequence[np.ndarray], weights: np.ndarray, warps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one view's (plane, row, column) scores, their weights, and their aggregation."""
    scores, weight_sums = np.zeros((2, len(warps), *reference.shape[:2]), np.float32)
    reference_words = reference.view(np.int32)[..., 0]
    neighbor_words = [
        oversample_textures(texture[None]).view(np.int32)[0, ..., 0] for texture in neighbors
    ]
    for plane_warps, score, weight_sum in zip(warps, scores, weight_sums, strict=True):
        for words, warp, weight in zip(neighbor_words, plane_warps, weights, strict=True):
            add_correlations(reference_words, words, warp, weight, score, weight_sum)
        score[:] = _smooth_scores(score[None], weight_sum[None])[0]
    transposed = aggregate_scores(scores.swapaxes(1, 2).copy(), _STEP_PENALTY, _JUMP_PENALTY)
    totals = aggregate_scores(scores, _STEP_PENALTY, _JUMP_PENALTY)
    totals += transposed.swapaxes(1, 2)
    return scores, weight_sums, totals


def _score_planes_on_device(
    textures: Array,
    neighbors: Sequence[Sequence[Array]],
    weights: Sequence[np.ndarray],
    warps: Sequence[np.ndarray],
    plane_counts: Array,
) -> tuple[Array, Array, Array]:
    """Return the results of `_score_planes_on_cpu` for all views, padded to one plane count."""
    from deep_forest_infer.reconstruction.plane_sweep import surface_cuda

    score_sums, weight_sums = surface_cuda.sum_correlations(textures, neighbors, weights, warps)
    scores = _smooth_scores(score_sums.flatten(0, 1), weight_sums.flatten(0, 1))
    scores = scores.reshape(weight_sums.shape)
    totals = surface_cuda.aggregate_scores(scores, plane_counts, _STEP_PENALTY, _JUMP_PENALTY)
    return scores, weight_sums, totals


def _smooth_scores(score_sums: Array, weight_sums: Array) -> Array:
    """Return the positive, blurred means of (plane, row, column) sums."""
    means = (score_sums - _CHANCE_SCORE * weight_sums) / (weight_sums + _PRIOR_WEIGHT)
    return blur_images(means + _SCORE_OFFSET, _SCORE_SIGMA_PX, 5)
