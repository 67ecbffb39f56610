"""The default model on the real AOS flight F0."""

import numpy as np
import pytest

from deep_forest_core.grid import MetricGrid
from deep_forest_infer import infer, read_flight


def test_infer_finds_crowns_air_and_ground_in_real_flight(shared_data):
    volume = infer(read_flight(shared_data / "aos_f0", fov=50.815, scale=1))
    center = volume.resample_to_grid(MetricGrid.from_bounds((-8, -8, 0, 8, 8, 20)))
    assert 10 < np.nanquantile(center.compute_top_heights(), 0.9) < 17
    assert (volume.occupancy[volume.grid.heights > 20] > 0.5).mean() < 1e-4
    assert (center.occupancy > 0.5).mean() > 0.05
    # People lying on the forest floor come into focus at this height.
    assert np.nanmedian(volume.ground) == pytest.approx(-15, abs=3)
