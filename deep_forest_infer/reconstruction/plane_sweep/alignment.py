"""Image-based alignment of the neighbours to a reference view, which compensates for pose errors.

`geometry` defines the corrections that it estimates.
"""

import math
from collections.abc import Sequence

import numpy as np

from deep_forest_infer.nn.arrays import (
    Array,
    compute_masked_quantiles,
    is_on_host,
    stack_arrays,
    stack_with_padding,
)
from deep_forest_infer.reconstruction.plane_sweep import alignment_cpu, alignment_torch
from deep_forest_infer.reconstruction.plane_sweep.constants import CHANCE_CONFIDENCE
from deep_forest_infer.reconstruction.plane_sweep.geometry import NeighborGeometry
from deep_forest_infer.reconstruction.plane_sweep.kernel_cpu import pad_neighbors
from deep_forest_infer.reconstruction.plane_sweep.sweep import unpad_features

_SAMPLE_COUNT = 500


def estimate_misalignments(
    references: Sequence[Array],
    neighbors: Sequence[Sequence[Array]],
    depths: Sequence[Array],
    confidences: Sequence[Array],
    geometries: Sequence[NeighborGeometry],
) -> tuple[Array]:
    """Register the neighbours of several reference views of one size; see `batching.Step`.

    Args:
        references: The padded features of each view.
        neighbors: For each view, the padded features of its neighbours.
        depths: Each view's (row, column) depth, in metres.
        confidences: Its (row, column) confidence.
        geometries: Its geometry with the current corrections.

    Returns:
        The (view, neighbor, 2, 3) increments of the corrections, in pixels. Those beyond a view's
        last neighbour are 0.
    """
    is_sample, step = _select_samples(stack_arrays(confidences))
    features = [unpad_features(reference) for reference in references]
    if not is_on_host(is_sample):
        arguments = stack_arrays(features), neighbors, is_sample, step, stack_arrays(depths)
        return (alignment_torch.estimate_misalignments(*arguments, geometries),)
    increments = map(
        alignment_cpu.estimate_misalignments,
        features,
        [pad_neighbors([*map(unpad_features, maps)]) for maps in neighbors],
        [np.ascontiguousarray(np.argwhere(mask) * step + 1) for mask in is_sample],
        depths,
        geometries,
    )
    return (stack_with_padding([*increments]),)


def decompose_corrections(
    corrections: np.ndarray, parallax: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Remove the part of the corrections that a change of depth would explain.

    The depth therefore stays determined by the poses.

    Args:
        corrections: (neighbor, 2, 3).
        parallax: (neighbor, 2) baselines divided by the typical depth.

    Returns:
        The remaining corrections, and their (2, 3) common part, which is the error of the
        reference view's own pose.
    """
    common_columns = np.tile(np.eye(2), (len(parallax), 1))
    design = np.column_stack([common_columns, parallax.ravel()])
    # Pose errors lengthen baselines on average, so the instruments include half the measured shift.
    instruments = np.column_stack([common_columns, (parallax - corrections[..., 2] / 2).ravel()])
    # With few neighbours the two parts are nearly collinear; this prior then favours the depth.
    normal_matrix = instruments.T @ design + np.diag([0.5, 0.5, 1e-9])
    coefficients = np.linalg.solve(normal_matrix, instruments.T @ corrections.reshape(-1, 3))
    return corrections - parallax[..., None] * coefficients[2], coefficients[:2]


def _select_samples(confidences: Array) -> tuple[Array, int]:
    """Return the masks of a lattice's points of above-median confidence, and its step in pixels.

    The lattice starts at the pixel (1, 1) of the (view, row, column) `confidences`.
    """
    interior = confidences[:, 1:-1, 1:-1]
    step = max(int((math.prod(interior.shape[1:]) / _SAMPLE_COUNT / 4) ** 0.5), 1)
    candidates = interior[:, ::step, ::step]
    medians = compute_masked_quantiles(candidates, candidates > 0, [0.5])
    is_confident = (candidates > medians[..., None]) & (candidates > CHANCE_CONFIDENCE)
    ranks = is_confident.reshape(len(candidates), math.prod(candidates.shape[1:])).cumsum(axis=1)
    is_kept = (ranks - 1) % (1 + ranks[:, -1:] // (2 * _SAMPLE_COUNT)) == 0
    return is_confident & is_kept.reshape(candidates.shape), step
