"""The Lucas-Kanade alignment of `alignment_cpu`, for a batch of views on a device."""

from collections.abc import Sequence

import numpy as np
import torch

from deep_forest_infer.nn.arrays import move_like, stack_with_padding
from deep_forest_infer.reconstruction.plane_sweep.alignment_cpu import (
    CONVERGED_STEP_PX,
    DAMPING,
    MAX_ITERATIONS,
    OCCLUSION_RESIDUAL,
)
from deep_forest_infer.reconstruction.plane_sweep.constants import PADDING_COLUMNS, PADDING_ROWS
from deep_forest_infer.reconstruction.plane_sweep.geometry import MIN_DEPTH_RATIO, NeighborGeometry
from deep_forest_infer.reconstruction.plane_sweep.pixel_pool import PixelPool


def estimate_misalignments(
    references: torch.Tensor,
    neighbors: Sequence[Sequence[torch.Tensor]],
    is_sample: torch.Tensor,
    sample_step: int,
    depths: torch.Tensor,
    geometries: Sequence[NeighborGeometry],
) -> torch.Tensor:
    """Return the (view, neighbor, 2, 3) increments of the corrections, in pixels.

    Args:
        references: (view, 3, row, column) uint8 features, unpadded.
        neighbors: For each view, the padded features of its neighbours.
        is_sample: (view, row, column) for the lattice that starts at the pixel (1, 1).
        sample_step: The spacing of that lattice, in pixels.
        depths: (view, row, column), in metres.
        geometries: Each view's geometry with its current corrections.
    """
    height, width = depths.shape[1:]

    def take_lattice(
        images: torch.Tensor, row_shift: int = 0, column_shift: int = 0
    ) -> torch.Tensor:
        rows = slice(1 + row_shift, height - 1 + row_shift, sample_step)
        columns = slice(1 + column_shift, width - 1 + column_shift, sample_step)
        return images[..., rows, columns].float().flatten(-2)

    pixel_to_ray, baselines, corrections, matrices = (
        move_like(stack_with_padding(arrays).astype(np.float32), depths)
        for arrays in zip(*geometries, strict=True)
    )
    rows, columns = np.mgrid[1 : height - 1 : sample_step, 1 : width - 1 : sample_step]
    pixels = np.stack([columns, rows, np.ones_like(rows)], axis=-1).reshape(-1, 3)
    rays = (move_like(pixels.astype(np.float32), depths) @ pixel_to_ray.mT)[:, None]
    shifts = baselines[:, :, None] / take_lattice(depths)[:, None, :, None]
    depth_ratios = (1 - shifts[..., 2:]).clip(min=MIN_DEPTH_RATIO)
    projected = (rays[..., :2] - shifts[..., :2]) / depth_ratios + rays @ corrections.mT
    matches = projected @ matrices[..., :2, :2].mT + matrices[..., None, :2, 2]

    # The derivatives are the reference's, so they are the same for all neighbours and iterations.
    derivatives = (
        (take_lattice(references, 0, 1) - take_lattice(references, 0, -1)) / 2,
        (take_lattice(references, 1, 0) - take_lattice(references, -1, 0)) / 2,
    )
    jacobians = torch.cat([values[..., None] * rays for values in derivatives], dim=-1)
    products = (jacobians[..., :, None] * jacobians[..., None, :]).sum(dim=1).flatten(2)
    damping = DAMPING * torch.eye(6, device=depths.device)
    values, pool = take_lattice(references)[:, None], PixelPool(neighbors)
    increments = torch.zeros_like(corrections)
    is_active = torch.ones_like(increments, dtype=torch.bool)
    for _ in range(MAX_ITERATIONS):
        samples, is_inside = _interpolate_features(pool, matches + rays @ increments.mT)
        residuals = values - samples
        weights = (1 + residuals.square().sum(dim=2) / OCCLUSION_RESIDUAL**2) ** -2
        weights *= is_inside & is_sample.flatten(1)[:, None]
        normal_matrices = (weights @ products).unflatten(2, (6, 6)) + damping
        gradients = (weights[:, :, None] * residuals).flatten(2) @ jacobians.flatten(1, 2)
        steps = torch.linalg.solve_ex(normal_matrices, gradients[..., None])[0].reshape_as(
            increments
        )
        increments += steps * is_active
        is_active &= steps.abs().amax(dim=(2, 3), keepdim=True) >= CONVERGED_STEP_PX
    return increments


def _interpolate_features(
    pool: PixelPool, points: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (view, neighbor, 3, sample) features at `points`, and which points are inside."""
    x, y = points.unbind(-1)
    strides = pool.widths[..., None]
    is_inside = (x >= 0) & (x < strides - 2 * PADDING_COLUMNS - 1)
    is_inside &= (y >= 0) & (y < pool.heights[..., None] - 2 * PADDING_ROWS - 1)
    x, y = x.where(is_inside, 0), y.where(is_inside, 0)
    offsets = (y.long() + PADDING_ROWS) * strides + x.long() + PADDING_COLUMNS
    first = pool.starts[..., None] + offsets
    upper, lower = (
        pool.pixels[:, indices].float().lerp(pool.pixels[:, indices + 1].float(), x.frac())
        for indices in (first, first + strides)
    )
    return upper.lerp(lower, y.frac()).movedim(0, 2), is_inside
