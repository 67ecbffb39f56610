"""Builds the default model's samples.

A sample is a uint8 array of shape (z, y, x, channel): the evidence channels, then the label, the
plant area density and the below-top flag. The two evidence channels that hold heights at inference
hold the ground as one uint16 instead.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from deep_forest_core.errors import InsufficientCoverageError
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_core.volume.dense import MIN_VIEWS, OCCUPANCY_THRESHOLD, Volume
from deep_forest_core.volume.visibility import count_views
from deep_forest_infer.model.unet.accumulation import accumulate_evidence
from deep_forest_infer.model.unet.evidence import CHANNELS, Evidence
from deep_forest_infer.model.unet.terrain import CELL_SIZE_M, compute_search_grid
from deep_forest_infer.reconstruction.base import ViewDepth
from deep_forest_infer.training.task import UNOBSERVED_LABEL

EVIDENCE_CHANNELS = slice(None, len(CHANNELS))
GROUND_CHANNELS = slice(CHANNELS.index("near_ground"), CHANNELS.index("above_ground") + 1)
LABEL_CHANNEL = len(CHANNELS)
TARGET_COUNT = 3
CHANNEL_COUNT = LABEL_CHANNEL + TARGET_COUNT

# The density channel quantizes the square root of the plant area density in m²/m³.
SQRT_DENSITY_STEP = 1 / 32
# Scenes of format version 1 have no density.
MISSING_DENSITY_CODE = 255

# The ground is stored in centimetres above the centre of the first layer, plus this offset.
_GROUND_CODE_OFFSET = 2**15
_GROUND_CODES_PER_M = 100

# A sample with more voxels is narrowed repeatedly by the factor.
MAX_SAMPLE_VOXELS = 4_500_000
_NARROWING_FACTOR = 0.9
# Margins around the vegetation, from which the network learns that soil and air are empty.
_BOTTOM_MARGIN_M = 2.5
_TOP_MARGIN_M = 4.0
# Open ground gets this much air too, which is where false matches and roofs lie.
_MIN_HEIGHT_M = 18.0


def build_cell_sample(view_depths: Sequence[ViewDepth], labels: Volume) -> np.ndarray:
    """Return the sample of the terrain U-Net: 1 m cells over all heights that were searched."""
    grid = _create_cell_grid(view_depths, labels)
    return _encode_sample(accumulate_evidence(view_depths, grid), labels.resample_to_grid(grid))


def build_voxel_sample(
    view_depths: Sequence[ViewDepth],
    labels: Volume,
    width_m: float,
    rng: np.random.Generator | None = None,
) -> np.ndarray:
    """Return the sample of the voxel U-Net.

    Args:
        view_depths: The flight's depth maps.
        labels: The scene's ground truth.
        width_m: The maximum extent in x and y.
        rng: Centres the sample on a random covered column, so that it often contains the rim of
            the flight. Without it, the sample is centred on the covered area.

    Raises:
        InsufficientCoverageError: No labelled ground is covered by MIN_VIEWS views.
    """
    covered_xy = _find_covered_columns(view_depths, labels)
    center_xy = covered_xy.mean(axis=0) if rng is None else rng.choice(covered_xy)
    area = covered_xy.min(axis=0) - CELL_SIZE_M / 2, covered_xy.max(axis=0) + CELL_SIZE_M / 2
    while True:
        min_xy = np.maximum(np.minimum(center_xy - width_m / 2, area[1] - width_m), area[0])
        grid = _create_voxel_grid(labels, min_xy, np.minimum(min_xy + width_m, area[1]))
        if math.prod(grid.shape) <= MAX_SAMPLE_VOXELS:
            evidence = accumulate_evidence(view_depths, grid)
            return _encode_sample(evidence, labels.resample_to_grid(grid))
        width_m *= _NARROWING_FACTOR


def decode_ground(low_bytes: Any, high_bytes: Any) -> Any:
    """Return metres above a sample's first layer from its GROUND_CHANNELS, as arrays or tensors."""
    return (high_bytes * 256.0 + low_bytes - _GROUND_CODE_OFFSET) / _GROUND_CODES_PER_M


def get_ground(labels: Volume) -> np.ndarray:
    """Return the (y, x) ground heights. Scenes of format version 1 are level at z = 0."""
    return np.zeros(labels.grid.shape[1:]) if labels.ground is None else labels.ground


def _create_cell_grid(view_depths: Sequence[ViewDepth], labels: Volume) -> MetricGrid:
    """Return the searched cells of the labelled columns. A woodland extends beyond its labels."""
    search_bounds = compute_search_grid(view_depths).bounds
    corners = np.array([search_bounds.to_array(), labels.grid.bounds.to_array()])[..., :2]
    min_xy, max_xy = np.ceil(corners[:, 0].max(axis=0)), np.floor(corners[:, 1].min(axis=0))
    if (min_xy >= max_xy).any():
        raise InsufficientCoverageError("the views do not cover the labels")
    bottom_z, top_z = search_bounds.z_range
    bounds = Bounds.from_corners((*min_xy, bottom_z), (*max_xy, top_z))
    return MetricGrid.from_snapped_bounds(bounds, CELL_SIZE_M)


def _find_covered_columns(view_depths: Sequence[ViewDepth], labels: Volume) -> np.ndarray:
    """Return the (column, 2) x and y of the cell columns with MIN_VIEWS views above ground."""
    cells = _create_cell_grid(view_depths, labels)
    view_counts = count_views([(view.camera, view.pose) for view in view_depths], cells)
    is_above_ground = cells.heights[:, None, None] > get_ground(labels.resample_to_grid(cells))
    rows, columns = np.nonzero(((view_counts >= MIN_VIEWS) & is_above_ground).any(axis=0))
    if not rows.size:
        raise InsufficientCoverageError(f"no labelled ground is covered by {MIN_VIEWS} views")
    return np.stack([cells.x[columns], cells.y[rows]], axis=1)


def _create_voxel_grid(labels: Volume, min_xy: np.ndarray, max_xy: np.ndarray) -> MetricGrid:
    """Return the voxels of this area, from below the ground to above the vegetation."""
    bottom_z, top_z = labels.grid.bounds.z_range
    bounds = Bounds.from_corners((*min_xy, bottom_z), (*max_xy, top_z))
    cropped_labels = labels.resample_to_grid(MetricGrid.from_snapped_bounds(bounds))
    ground = get_ground(cropped_labels)
    top = np.fmax(cropped_labels.compute_top_heights() + _TOP_MARGIN_M, ground + _MIN_HEIGHT_M)
    z_range = np.nanmin(ground) - _BOTTOM_MARGIN_M, np.nanmax(top)
    return MetricGrid.from_snapped_bounds(bounds.with_z_range(*z_range))


def _encode_sample(evidence: Evidence, labels: Volume) -> np.ndarray:
    evidence = evidence.move_to_host()
    heights = evidence.grid.heights
    ground = get_ground(labels)
    sample = np.empty((*evidence.grid.shape, CHANNEL_COUNT), np.uint8)
    sample[..., EVIDENCE_CHANNELS] = evidence.channels
    ground_codes = np.nan_to_num(ground - heights[0]) * _GROUND_CODES_PER_M + _GROUND_CODE_OFFSET
    sample[..., GROUND_CHANNELS] = ground_codes.astype("<u2")[..., None].view(np.uint8)
    sample[..., LABEL_CHANNEL:] = encode_targets(evidence, labels)
    return sample


def encode_targets(evidence: Evidence, labels: Volume) -> np.ndarray:
    """Return the (z, y, x, 3) uint8 label, density code and below-top flag of each voxel."""
    ground = get_ground(labels)
    targets = np.empty((*evidence.grid.shape, TARGET_COUNT), np.uint8)
    label_codes, density_codes, is_below_top = np.moveaxis(targets, -1, 0)
    is_observed = (evidence.view_counts >= MIN_VIEWS) & np.isfinite(ground)
    occupied = labels.occupancy > OCCUPANCY_THRESHOLD
    label_codes[:] = np.where(is_observed, occupied, np.uint8(UNOBSERVED_LABEL))
    if labels.plant_area_density is None:
        density_codes[:] = MISSING_DENSITY_CODE
    else:
        sqrt_density = np.sqrt(np.nan_to_num(labels.plant_area_density))
        steps = sqrt_density / SQRT_DENSITY_STEP + 0.5
        density_codes[:] = np.minimum(steps, MISSING_DENSITY_CODE - 1)
    surface_z = np.fmax(labels.compute_top_heights(), ground)
    is_below_top[:] = evidence.grid.heights[:, None, None] <= surface_z
    return targets
