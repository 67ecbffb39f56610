import numpy as np
import pytest

from deep_forest_core.errors import InputError, LimitExceededError
from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer.analysis.structure import ForestStructure
from deep_forest_infer.export import viewer
from support.plots import (
    BUSH_POSITION,
    CROWN_POSITION,
    TRUNK_POSITION,
    add_lake,
    create_plot_volume,
)


@pytest.fixture
def tiled_plot():
    plot = create_plot_volume()
    return TiledVolume(plot.grid, {}, lambda: [plot])


def test_colored_points_are_relative_to_grid_origin(tiled_plot):
    positions, colors = viewer.compute_colored_points(tiled_plot, 0.5)
    np.testing.assert_array_equal(positions, [BUSH_POSITION, TRUNK_POSITION, CROWN_POSITION])
    assert colors.shape == (3, 3)
    assert 0 < colors.min() < colors.max() <= 1


def test_unknown_points_lie_on_ground_of_photographed_columns():
    plot = add_lake(create_plot_volume(), row_count=1)
    positions = viewer.compute_unknown_points(ForestStructure.from_tiles(plot.grid, [plot]))
    np.testing.assert_allclose(positions[:, 1:], [(0.25, 1.1)] * 40, atol=1e-4)


def test_colored_points_reject_threshold_above_all_voxels(tiled_plot):
    with pytest.raises(InputError, match="threshold of 1"):
        viewer.compute_colored_points(tiled_plot, 1)


def test_colored_points_reject_point_count_above_limit(tiled_plot, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_POINT_COUNT", 2)
    with pytest.raises(LimitExceededError, match=r"export a \.laz"):
        viewer.compute_colored_points(tiled_plot, 0.5)
