"""The ranking of planes in tiles."""

import numpy as np

from deep_forest_infer.reconstruction.plane_sweep import kernel_cpu, sweep
from deep_forest_infer.reconstruction.plane_sweep.constants import (
    BEST_PLANE,
    TILE_COLUMNS,
    TILE_ROWS,
)


def test_tile_outside_all_neighbors_has_no_ranking():
    features = np.random.default_rng(0).integers(30, 220, (3, TILE_ROWS, 2 * TILE_COLUMNS), "u1")
    warps = np.tile(np.eye(2, 3), (3, 1, 1, 1))
    warps[:, 0, 0, 2] = 1, 0, -1
    neighbor = features[..., : TILE_COLUMNS - 10]
    ranking = kernel_cpu.rank_planes(
        sweep.pad_features(features), [sweep.pad_features(neighbor)], warps
    )
    assert (ranking[BEST_PLANE, 2:-2, 2:40] == 1).all()
    assert not ranking[..., TILE_COLUMNS:].any()
