"""Encodes ray counts on the host, as the channels of an `Evidence`."""

from typing import Any

import cv2
import numpy as np

from deep_forest_core.compute.jit import jit_inline, jit_kernel
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.unet.evidence import (
    CHANNELS,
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
    F32,
    HIT_CHANNEL_COUNT,
    PASS_CHANNEL_COUNT,
    PASS_UNITS_PER_VIEW,
    SQUARED_COLOR_UNIT,
)
from deep_forest_infer.model.unet.surface_counts import SUMMED_TEXTURE_UNIT, SURFACE_CHANNEL_COUNT

_ROW_BATCH_COUNT = 16
_FIRST_HIT_CHANNEL = CHANNELS.index("full_hits")
_FRACTION_COUNT = HIT_CHANNEL_COUNT + PASS_CHANNEL_COUNT + 1  # The last one is `shelter`.
_FIRST_COLOR_CHANNEL = CHANNELS.index("brightness")
_SPREAD_CHANNEL = CHANNELS.index("spread")
_FIRST_SURFACE_CHANNEL = CHANNELS.index("surface_hits")
_COHERENCE_CHANNEL = CHANNELS.index("coherence")
_WIDE_COHERENCE_CHANNEL = CHANNELS.index("wide_coherence")
_SHELTER_CHANNEL = CHANNELS.index("shelter")
_NEAR_GROUND_CHANNEL = CHANNELS.index("near_ground")


def encode_channels(
    counts: RayCountGrid, grid: MetricGrid, view_counts: np.ndarray, ground: np.ndarray | None
) -> np.ndarray:
    """Return `Evidence.channels` on `grid`, for which `view_counts` is given."""
    slices = counts.grid.get_slices(grid)
    offset = tuple(int(axis_slice.start) for axis_slice in slices)
    channels = np.zeros((*grid.shape, len(CHANNELS)), np.uint8)
    parallel_map(
        lambda rows: _encode_rows(
            rows, offset, counts.hits, counts.passes, view_counts, COVERAGE_CODES, channels
        ),
        np.array_split(np.arange(grid.shape[1]), _ROW_BATCH_COUNT),
    )

    def encode_surface_layer(layer: int) -> None:
        layer_counts = counts.surfaces[offset[0] + layer, slices[1], slices[2]]
        coherence = _encode_surface_layer(layer_counts, view_counts[layer], channels[layer])
        wide_coherence = cv2.GaussianBlur(coherence, (0, 0), WIDE_COHERENCE_SIGMA_VOXELS)
        wide_codes = encode_coherence(WIDE_COHERENCE_GAIN * wide_coherence)
        is_covered = view_counts[layer] > 0
        channels[layer, ..., _COHERENCE_CHANNEL] = is_covered * encode_coherence(coherence)
        channels[layer, ..., _WIDE_COHERENCE_CHANNEL] = is_covered * wide_codes

    parallel_map(encode_surface_layer, range(grid.shape[0]))
    if ground is not None:
        write_height_channels(channels, grid.heights[0] - ground, grid.voxel)
    return channels


@jit_kernel
def write_height_channels(
    channels: np.ndarray, first_layer_height: np.ndarray, voxel_size: float
) -> None:
    """Write `near_ground` and `above_ground` in place.

    Args:
        channels: (z, y, x, channel) uint8.
        first_layer_height: (y, x) height of the first layer above the ground, in metres.
        voxel_size: The distance between layers, in metres.
    """
    for z in range(channels.shape[0]):
        for y in range(channels.shape[1]):
            for x in range(channels.shape[2]):
                height = first_layer_height[y, x] + z * voxel_size
                is_covered = channels[z, y, x, 0] > 0
                for index, (zero_code, codes_per_m) in enumerate(HEIGHT_CODE_RAMPS):
                    code = min(max(zero_code + codes_per_m * height, 0), 255)
                    channels[z, y, x, _NEAR_GROUND_CHANNEL + index] = is_covered * code


@jit_kernel
def _encode_surface_layer(
    counts: np.ndarray, view_counts: np.ndarray, channels: np.ndarray
) -> np.ndarray:
    """Write the surface channels of one layer, and return its (y, x) float32 coherence."""
    coherence = np.zeros(view_counts.shape, F32)
    for y in range(view_counts.shape[0]):
        for x in range(view_counts.shape[1]):
            view_count = F32(view_counts[y, x])
            if view_count == 0:
                continue
            unit_weight = F32(1 / PASS_UNITS_PER_VIEW) / (view_count + F32(1))
            for index in range(SURFACE_CHANNEL_COUNT):
                fraction = min(unit_weight * F32(counts[y, x, index]), F32(1))
                channels[y, x, _FIRST_SURFACE_CHANNEL + index] = np.uint8(np.sqrt(fraction) * 255)
            # The square of a sum, less the sum of the squares, is the sum over all pairs.
            pair_sum = -F32(SQUARED_COLOR_UNIT) * F32(counts[y, x, -1])
            for index in range(SURFACE_CHANNEL_COUNT, SURFACE_CHANNEL_COUNT + 3):
                pair_sum += (F32(counts[y, x, index]) - F32(COLOR_SUM_OFFSET)) ** 2
            coherence[y, x] = pair_sum / (view_count * F32(SUMMED_TEXTURE_UNIT**2))
    return coherence


@jit_inline
def _encode_fraction(fraction: float) -> Any:
    """Return the fourth root as a byte, because even a few rays are informative."""
    return np.uint8(np.sqrt(np.sqrt(min(fraction, F32(1)))) * F32(255))


@jit_kernel
def _encode_rows(
    rows: np.ndarray,
    offset: tuple[int, int, int],
    hits: np.ndarray,
    passes: np.ndarray,
    view_counts: np.ndarray,
    coverage_codes: np.ndarray,
    channels: np.ndarray,
) -> None:
    """Fill these rows of `channels`, whose first voxel has the index `offset` in the counts."""
    layer_count, _, column_count = view_counts.shape
    # Each row of voxels is gathered first, so that the roots are taken in one vectorized loop.
    fractions = np.zeros((column_count, _FRACTION_COUNT), F32)
    fraction_codes = np.zeros((column_count, _FRACTION_COUNT), np.uint8)
    for y in rows:
        hits_above = np.zeros(column_count, F32)
        for z in range(layer_count - 1, -1, -1):
            row_hits = hits[y + offset[1], offset[2] :, z + offset[0]]
            row_passes = passes[z + offset[0], y + offset[1], offset[2] :]
            for x in range(column_count):
                view_weight = F32(1) / F32(view_counts[z, y, x] + 1)
                for index in range(HIT_CHANNEL_COUNT):
                    fractions[x, index] = F32(HIT_GAIN) * view_weight * row_hits[x, index]
                for index in range(PASS_CHANNEL_COUNT):
                    fraction = (
                        view_weight * F32(row_passes[x, index]) * F32(1 / PASS_UNITS_PER_VIEW)
                    )
                    fractions[x, HIT_CHANNEL_COUNT + index] = fraction
                fractions[x, -1] = hits_above[x] * hits_above[x]
                if view_counts[z, y, x]:
                    hits_above[x] += view_weight * row_hits[x, SHELTER_HIT_INDEX]
            for index in range(fractions.size):
                fraction_codes.flat[index] = _encode_fraction(fractions.flat[index])
            for x in range(column_count):
                if view_counts[z, y, x]:
                    codes = channels[z, y, x]
                    codes[0] = coverage_codes[view_counts[z, y, x]]
                    for index in range(_FRACTION_COUNT - 1):
                        codes[_FIRST_HIT_CHANNEL + index] = fraction_codes[x, index]
                    codes[_SHELTER_CHANNEL] = fraction_codes[x, -1]
                    _encode_color(row_passes[x], F32(1) / F32(view_counts[z, y, x] + 1), codes)


@jit_inline
def _encode_color(counts: np.ndarray, view_weight: float, codes: np.ndarray) -> None:
    """Write one voxel's mean colour and its spread, from its packed `counts`."""
    variance = view_weight * F32(SQUARED_COLOR_UNIT) * F32(counts[-1])
    for index in range(3):
        color = view_weight * (F32(counts[PASS_CHANNEL_COUNT + index]) - F32(COLOR_SUM_OFFSET))
        code = min(max(F32(COLOR_GAIN) * color, F32(-NEUTRAL_COLOR_CODE)), F32(NEUTRAL_COLOR_CODE))
        codes[_FIRST_COLOR_CHANNEL + index] = np.uint8(code + F32(NEUTRAL_COLOR_CODE + 0.5))
        variance -= color * color
    codes[_SPREAD_CHANNEL] = np.uint8(F32(COLOR_GAIN) * np.sqrt(max(variance, F32(0))))
