"""Encodes ray counts on a device, as `encoding_cpu` does on the host."""

import numpy as np
import torch

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.imaging.filters import blur_images
from deep_forest_infer.model.unet.evidence import (
    COLOR_GAIN,
    COVERAGE_CODES,
    HEIGHT_CODE_RAMPS,
    HIT_GAIN,
    NEUTRAL_COLOR_CODE,
    SHELTER_HIT_INDEX,
    WIDE_COHERENCE_GAIN,
    WIDE_COHERENCE_SIGMA_VOXELS,
    encode_coherence,
)
from deep_forest_infer.model.unet.ray_count_grid import RayCountGrid
from deep_forest_infer.model.unet.ray_counts import (
    COLOR_SUM_OFFSET,
    DEVICE_HIT_SCALE,
    PASS_UNITS_PER_VIEW,
    SQUARED_COLOR_UNIT,
)
from deep_forest_infer.model.unet.surface_counts import SUMMED_TEXTURE_UNIT
from deep_forest_infer.nn.arrays import move_like


def encode_channels(
    counts: RayCountGrid, grid: MetricGrid, view_counts: torch.Tensor, ground: np.ndarray | None
) -> torch.Tensor:
    """Return `Evidence.channels` on `grid`, for which `view_counts` is given."""
    layers, rows, columns = slices = counts.grid.get_slices(grid)
    is_covered = view_counts[..., None] > 0
    view_weights = 1 / (view_counts[..., None] + 1.0)
    hits = counts.hits[rows, columns, layers].movedim(2, 0) * (view_weights / DEVICE_HIT_SCALE)
    sheltering_hits = hits[..., SHELTER_HIT_INDEX, None] * is_covered
    hits_above = sheltering_hits.flip(0).cumsum(0).flip(0) - sheltering_hits
    hit_codes = _encode_root(hits.mul_(HIT_GAIN), 4)
    del hits

    passes, color_sums, squared_norms = _unpack_counts(counts.passes[slices])
    colors = color_sums * view_weights
    variance = squared_norms * view_weights - colors.square().sum(dim=3, keepdim=True)
    color_offsets = (COLOR_GAIN * colors).clip(-NEUTRAL_COLOR_CODE, NEUTRAL_COLOR_CODE)
    channels = [
        move_like(COVERAGE_CODES, view_counts)[view_counts[..., None].int()],
        hit_codes,
        _encode_root(passes * view_weights, 4),
        (color_offsets + (NEUTRAL_COLOR_CODE + 0.5)).byte(),
        (COLOR_GAIN * variance.clip(0).sqrt()).byte(),
    ]
    del passes, color_sums, colors, color_offsets

    surfaces, texture_sums, squared_norms = _unpack_counts(counts.surfaces[slices])
    pair_sums = texture_sums.square().sum(dim=3, keepdim=True) - squared_norms
    coherence = (pair_sums / view_counts[..., None] / SUMMED_TEXTURE_UNIT**2).where(is_covered, 0)
    wide_coherence = WIDE_COHERENCE_GAIN * blur_images(coherence, WIDE_COHERENCE_SIGMA_VOXELS)
    channels += [
        _encode_root(surfaces * view_weights, 2),
        encode_coherence(coherence),
        encode_coherence(wide_coherence),
        _encode_root(hits_above.clip(0), 2),
        *_encode_heights(grid, ground, view_counts),
    ]
    return torch.cat(channels, dim=3).mul_(is_covered)


def _unpack_counts(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the four counts in views, the three signed colour sums, and their squared norms."""
    values = (packed.int() & 0xFFFF).float()
    counts, sums, squared_norms = values.split([4, 3, 1], dim=3)
    return (
        counts.div_(PASS_UNITS_PER_VIEW),
        sums.sub_(COLOR_SUM_OFFSET),
        squared_norms.mul_(SQUARED_COLOR_UNIT),
    )


def _encode_root(fractions: torch.Tensor, degree: int) -> torch.Tensor:
    return fractions.clip_(max=1).pow_(1 / degree).mul_(255).byte()


def _encode_heights(
    grid: MetricGrid, ground: np.ndarray | None, view_counts: torch.Tensor
) -> list[torch.Tensor]:
    if ground is None:
        return [view_counts.new_zeros((*grid.shape, len(HEIGHT_CODE_RAMPS)), dtype=torch.uint8)]
    heights = move_like(grid.heights[:, None, None], view_counts) - move_like(ground, view_counts)
    return [
        (zero_code + codes_per_m * heights[..., None]).clip(0, 255).byte()
        for zero_code, codes_per_m in HEIGHT_CODE_RAMPS
    ]
