"""Builds the evidence on a grid from the views' depth maps."""

from collections.abc import Callable, Sequence

import numpy as np

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.unet import encoding_cpu, encoding_torch
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.model.unet.ray_count_grid import RayCountGrid
from deep_forest_infer.model.unet.ray_counts import MAX_COUNTED_VIEWS
from deep_forest_infer.nn.arrays import Array, is_on_host, move_like
from deep_forest_infer.reconstruction.base import ViewDepth

# The signature of `accumulate_evidence`, which cached counts can also provide.
type EvidenceSource = Callable[[Sequence[ViewDepth], MetricGrid, np.ndarray | None], Evidence]


def accumulate_evidence(
    view_depths: Sequence[ViewDepth], grid: MetricGrid, ground: np.ndarray | None = None
) -> Evidence:
    """Count and encode the rays of the views that reach `grid`, on the device if there is one.

    Args:
        view_depths: All views. If too many reach the grid for its counts, every n-th is used.
        grid: The voxels.
        ground: (y, x) z of the ground in metres. Without it, both height channels are 0.
    """
    visible = [view_depth for view_depth in view_depths if view_depth.intersects_grid(grid)]
    counts = RayCountGrid(grid)
    counts.add_view_depths(visible[:: 1 + len(visible) // MAX_COUNTED_VIEWS])
    return encode_evidence(counts, grid, ground)


def encode_evidence(counts: RayCountGrid, grid: MetricGrid, ground: np.ndarray | None) -> Evidence:
    """Encode `counts` on `grid`, which may be any part of their grid."""
    view_counts: Array = np.ascontiguousarray(counts.view_counts[counts.grid.get_slices(grid)])
    if is_on_host(counts.hits):
        channels: Array = encoding_cpu.encode_channels(counts, grid, view_counts, ground)
    else:
        view_counts = move_like(view_counts.view(np.int16), counts.hits)
        channels = encoding_torch.encode_channels(counts, grid, view_counts, ground)
    if ground is None:
        ground = np.full(grid.shape[1:], np.nan)
    return Evidence(grid, channels, view_counts, ground)
