"""The conversion of the voxel network's outputs, and the rule for unknown columns."""

import numpy as np
import pytest
import torch

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.unet.evidence import CHANNELS, Evidence
from deep_forest_infer.model.unet.postprocessing import create_volume

GRID = MetricGrid.from_bounds((0, 0, -2, 4, 4, 20))
HEIGHTS = GRID.heights[:, None, None]
CERTAIN_LOGIT = 10.0


def create_evidence(surface_z):
    """Return six views' evidence over level ground. They all match at `surface_z`, or nowhere."""
    channels = np.zeros((*GRID.shape, len(CHANNELS)), np.uint8)
    if surface_z is not None:
        channels[..., CHANNELS.index("surface_hits")] = 200 * (abs(HEIGHTS - surface_z) < 0.5)
    return Evidence(GRID, channels, np.full(GRID.shape, 6, np.uint16), np.zeros(GRID.shape[1:]))


def create_outputs(top_z, occupancy_logit=CERTAIN_LOGIT):
    """Return a prediction of plants from the ground to `top_z`."""
    is_below_top = np.broadcast_to(top_z > HEIGHTS, GRID.shape)
    outputs = [
        np.where(is_below_top, occupancy_logit, -CERTAIN_LOGIT),
        np.zeros(GRID.shape),
        np.where(is_below_top, CERTAIN_LOGIT, -CERTAIN_LOGIT),
    ]
    return torch.from_numpy(np.stack(outputs, axis=-1)).float()


@pytest.mark.parametrize("top_z", [0, 12], ids=["lawn", "crown"])
def test_column_is_known_when_its_top_matches(top_z):
    volume = create_volume(create_outputs(top_z), create_evidence(top_z))
    np.testing.assert_allclose(volume.canopy_height, top_z, atol=GRID.voxel)


@pytest.mark.parametrize(
    ("top_z", "surface_z"),
    [(0, None), (12, None), (12, 0), (0, 12)],
    ids=["water", "unmatched_crown", "crown_over_matched_ground", "roof_or_missed_crown"],
)
def test_column_is_unknown_when_its_top_does_not_match(top_z, surface_z):
    volume = create_volume(create_outputs(top_z), create_evidence(surface_z))
    assert np.isnan(volume.canopy_height).all()
    assert not (volume.occupancy > 0.5).any()


def test_occupancy_agrees_with_canopy_height_in_sparse_crown():
    volume = create_volume(create_outputs(12, occupancy_logit=-1.0), create_evidence(12))
    np.testing.assert_allclose(volume.compute_top_heights(), volume.canopy_height, atol=0.01)
    assert ((volume.occupancy > 0.5).sum(axis=0) == 1).all()


def test_canopy_height_is_unknown_when_crown_reaches_top_of_tile():
    volume = create_volume(create_outputs(25), create_evidence(19))
    assert np.isnan(volume.canopy_height).all()
    assert (volume.occupancy[-1] > 0.5).all()
