"""Converts the voxel network's outputs into the variables of a volume."""

import numpy as np
import torch

from deep_forest_core.volume.dense import MIN_VIEWS, OCCUPANCY_THRESHOLD, Volume
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.model.unet.support import find_supported_columns
from deep_forest_infer.nn.arrays import Array, cast_array, download_tree, get_namespace, move_like

_PROBABILITY_STEP_COUNT = 256
_LOWEST_OCCUPIED_PROBABILITY = OCCUPANCY_THRESHOLD + 1 / _PROBABILITY_STEP_COUNT
# The ground is also below the top, so a lower top may only be an error of the estimated ground.
_MAX_GROUND_ERROR_VOXELS = 4

# A canopy height is known if the views cover its column to both of these heights.
_MIN_COVERAGE_ABOVE_CANOPY_M = 1.0
_MIN_COVERAGE_ABOVE_GROUND_M = 5.0
# Below a top that is not covered, a voxel is known if this many views see it from the side.
_MIN_SIDE_VIEWS = 6
# In an unknown column, a voxel is still known to be empty if this many matched views cross it.
_MIN_SEEN_VIEWS = 2.0
_MAX_EMPTY_PROBABILITY = 0.1


def create_volume(outputs: torch.Tensor, evidence: Evidence) -> Volume:
    """Return the volume for the (z, y, x, 3) outputs of the voxel network on `evidence`.

    A column's canopy height is that of its highest occupied voxel.
    """
    grid, view_counts = evidence.grid, evidence.view_counts
    xp = get_namespace(view_counts)
    is_covered = view_counts >= MIN_VIEWS
    occupancy_logits, log_density, below_top_logits = outputs.unbind(-1)

    # Heights are in voxels above the bottom of the grid.
    layer_tops, ground, probability, density, is_below_top = (
        move_like(values, view_counts)
        for values in (
            np.arange(1, grid.shape[0] + 1, dtype=np.int16)[:, None, None],
            ((evidence.ground - grid.origin[2]) / grid.voxel).astype(np.float32),
            occupancy_logits.sigmoid(),
            log_density.exp(),
            below_top_logits > 0,
        )
    )
    probability = probability * (layer_tops > ground)
    density = probability * density
    occupancy = _quantize_values(probability, _PROBABILITY_STEP_COUNT)

    is_below_top = is_below_top & (layer_tops > ground + _MAX_GROUND_ERROR_VOXELS)
    is_in_canopy = (is_below_top | (occupancy > OCCUPANCY_THRESHOLD)) & is_covered
    canopy_top = xp.amax(is_in_canopy * layer_tops, axis=0)
    # A sparse crown certainly has a top, although no single voxel is likely to hold it. Without
    # this, occupancy would have holes where the canopy height has none.
    is_unmarked_top = (layer_tops == canopy_top) & (occupancy < _LOWEST_OCCUPIED_PROBABILITY)
    occupancy[is_unmarked_top] = _LOWEST_OCCUPIED_PROBABILITY
    top_height = cast_array(canopy_top, "float32") - 0.5 - ground
    canopy_height = top_height.clip(0) * (canopy_top > 0) * grid.voxel

    # Frustums widen with depth, so at a flight's edge they may cover only the base of a column.
    covered_height = (xp.amax(is_covered * layer_tops, axis=0) - ground) * grid.voxel
    required_height = canopy_height + _MIN_COVERAGE_ABOVE_CANOPY_M
    is_top_covered = covered_height > required_height.clip(_MIN_COVERAGE_ABOVE_GROUND_M)
    is_supported = find_supported_columns(evidence, canopy_height)
    is_column_known = is_supported & (is_top_covered | is_covered[-1])
    is_column_known &= canopy_top < grid.shape[0]  # A crown may continue above the tile.
    is_side_known = is_supported & (view_counts >= _MIN_SIDE_VIEWS)
    seen = evidence.count_matched_views()
    is_seen_empty = (seen >= _MIN_SEEN_VIEWS) & (occupancy < _MAX_EMPTY_PROBABILITY)
    is_unknown = ~(is_covered & (is_column_known | is_side_known | is_seen_empty))
    ground_z = _quantize_values(move_like(evidence.ground, view_counts), 256)
    arrays = {
        "occupancy": _mask_values(occupancy, is_unknown),
        "views": view_counts,
        "plant_area_density": _mask_values(_quantize_values(density, 64), is_unknown),
        "seen": _mask_values(_quantize_values(seen, 4), is_unknown),
        "ground": _mask_values(ground_z, ~is_supported),
        "canopy_height": _mask_values(_quantize_values(canopy_height, 256), ~is_column_known),
    }
    arrays = download_tree(arrays)
    return Volume(grid, **arrays | {"views": arrays["views"].view(np.uint16)})


def _quantize_values(values: Array, steps_per_unit: int) -> Array:
    """Round to float32 steps, which compress far better."""
    quantized = cast_array(values, "float32") * steps_per_unit
    get_namespace(values).round(quantized, out=quantized)
    quantized /= steps_per_unit
    return quantized


def _mask_values(values: Array, is_unknown: Array) -> Array:
    values[is_unknown] = np.nan
    return values
