"""The layers that a tile needs."""

import numpy as np
import pytest

from deep_forest_core.grid import MetricGrid
from deep_forest_infer.model.unet.terrain import TerrainEstimate

CELLS = MetricGrid.from_bounds((0, 0, -5, 60, 10, 40), 1.0)


@pytest.mark.parametrize(
    ("min_x", "expected"),
    [(0, (-1.5, 6.5)), (12, (-1.5, 26.5)), (20, (-1.5, 26.5)), (30, (-1.5, 6.5)), (50, None)],
    ids=["lawn", "beside_crown", "faint_crown", "improbable_crown", "not_covered"],
)
def test_z_range_has_space_for_plausible_plants(min_x, expected):
    probability = np.zeros(CELLS.shape, np.uint8)
    probability[CELLS.heights == 24.5, :, 21:24] = 40
    probability[CELLS.heights == 24.5, :, 32:36] = 10
    ground = np.zeros(CELLS.shape[1:])
    canopy_top_z = np.where(CELLS.x < 50, ground, np.nan)
    terrain = TerrainEstimate(CELLS, ground, canopy_top_z, True, probability)
    tile = MetricGrid.from_bounds((min_x, 0, 0, min_x + 8, 8, 1))
    assert terrain.compute_z_range(tile) == expected
