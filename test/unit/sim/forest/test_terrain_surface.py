"""The terrain mesh and the label grid above it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.mesh import Mesh
from deep_forest_sim.forest.terrain import TerrainSurface
from support.woodlands import create_woodland_config


@given(st.integers(0, 10**6))
def test_terrain_height_matches_its_mesh(seed):
    rng = np.random.default_rng(seed)
    terrain = TerrainSurface.from_rng(25, 2, rng)
    min_xy = rng.uniform(-70, 60, 2)
    ground = Mesh.from_surfaces(terrain.build_surfaces(min_xy, min_xy + 9), None)
    x, y, z = (rng.dirichlet([1, 1, 1]) @ ground.vertices[ground.faces]).T
    np.testing.assert_allclose(terrain.compute_height(x, y), z, atol=1e-4)
    assert ground.plant_area @ ground.face_normals[:, 2] == pytest.approx(100)
    assert 0 <= ground.uv.min() < ground.uv.max() <= 1


@pytest.mark.parametrize("seed", range(5))
def test_label_grid_stays_within_voxel_limit_on_steepest_terrain(seed):
    woodland = {"height": 50, "slope": 35, "roughness": 2}
    config = create_woodland_config(seed=seed, woodland=woodland, survey={"fov": 100})
    assert 50e6 < np.prod(SceneLayout.from_config(config).grid.shape) < 82e6
