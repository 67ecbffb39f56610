"""Voxel and slab labels, compared with independent computations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_core.grid import MetricGrid
from deep_forest_sim.forest.generator import generate_stand
from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.mesh import Mesh
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR
from deep_forest_sim.labels.slabs import RayIntersections, dilate_slabs
from deep_forest_sim.labels.voxels import compute_voxel_plant_area
from support.scenes import create_scene_config, create_square_mesh, get_world_triangles
from support.volumes import compute_iou
from support.woodlands import create_stand_from_meshes


def compute_thesis_slabs(stand, **survey):
    frustum = SceneLayout.from_config(create_scene_config(0, **survey)).frustum
    return RayIntersections.from_stand(stand, frustum).compute_slabs()


@given(st.integers(0, 10**6), st.sampled_from([0.05, 0.3, 2.0]))
def test_voxel_plant_area_matches_monte_carlo_estimate(seed, size_m):
    rng = np.random.default_rng(seed)
    grid = MetricGrid.from_bounds((-1, -1, 0, 1, 1, 2))
    offsets = rng.uniform(-size_m, size_m, (3, 3))
    vertices = (offsets + rng.uniform((-1, -1, 0), (1, 1, 2))).astype(np.float32)
    mesh = Mesh(vertices, np.array([[0, 1, 2]], np.int32), vertices[:, :2], np.zeros((1, 1, 4)))
    areas = compute_voxel_plant_area(create_stand_from_meshes(mesh), grid, np.zeros((8, 8)))
    fractions = areas / mesh.plant_area[0]
    points = rng.dirichlet([1, 1, 1], 100_000) @ vertices
    counts, _ = np.histogramdd(points[:, ::-1], 8, [(0, 2), (-1, 1), (-1, 1)])
    np.testing.assert_allclose(fractions, counts / 100_000, atol=0.008)
    assert (fractions[counts > 0] > 0).all()


def test_occupied_voxels_match_points_sampled_on_tree():
    stand = generate_stand(create_scene_config(900, 1))
    grid = SceneLayout.from_config(create_scene_config(900)).grid
    occupied = compute_voxel_plant_area(stand, grid, np.zeros(grid.shape[1:])) > 0
    triangles = get_world_triangles(stand)
    expected = np.zeros_like(occupied)
    for weights in np.random.default_rng(0).dirichlet([0.5] * 3, 600):
        x, y, z = np.floor((weights @ triangles - grid.origin) / 0.25).astype(int).T
        expected[z[z >= 0], y[z >= 0], x[z >= 0]] = True
    assert (occupied >= expected).all()
    assert compute_iou(occupied, expected) > 0.98


def test_test_scenes_match_thesis_canopy_closure_and_density():
    scored_region = np.s_[:, 36:-36, 36:-36]
    occupied_fractions = []
    for seed in (301, 302, 303):
        slabs = compute_thesis_slabs(generate_stand(create_scene_config(seed)))
        assert slabs[scored_region].any(axis=0).mean() >= 0.92
        occupied_fractions.append(dilate_slabs(slabs)[scored_region].mean())
    assert 0.30 <= np.mean(occupied_fractions) <= 0.42


def test_slabs_match_open3d_ray_casting():
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    stand = generate_stand(create_scene_config(900, 100))
    vertices = get_world_triangles(stand).reshape(-1, 3).astype(np.float32)
    ray_caster = open3d.t.geometry.RaycastingScene()
    ray_caster.add_triangles(vertices, np.arange(len(vertices), dtype=np.uint32).reshape(-1, 3))
    rows, columns = np.indices((256, 256)).reshape(2, -1)
    focal_length = 128 / np.tan(np.radians(25))
    directions = (columns - 127.5) / focal_length, (127.5 - rows) / focal_length, -1
    rays = np.stack(np.broadcast_arrays(0, 0, 35, *directions), axis=1).astype(np.float32)
    hits = ray_caster.list_intersections(rays)
    hit_heights = 35 - hits["t_hit"].numpy()
    ray_indices = hits["ray_ids"].numpy()
    expected = np.zeros((550, 256 * 256), bool)
    for index, slab in enumerate(expected):
        is_in_slab = (hit_heights >= -0.05 + 0.03 * index) & (hit_heights < 0.22 + 0.03 * index)
        slab[ray_indices[is_in_slab]] = True
    actual = compute_thesis_slabs(stand, resolution=256).reshape(550, -1)
    assert compute_iou(actual, expected) >= 0.98


def test_slabs_exclude_ground():
    assert not compute_thesis_slabs(generate_stand(create_scene_config(0, 0))).any()


def test_slab_reflectance_is_that_of_highest_surface():
    stand = create_stand_from_meshes(
        create_square_mesh(3, 5.05, 200), create_square_mesh(6, 5, 100)
    )
    frustum = SceneLayout.from_config(create_scene_config(0, resolution=64)).frustum
    intersections = RayIntersections.from_stand(stand, frustum)
    reflectance = intersections.compute_reflectance(stand)
    np.testing.assert_array_equal(reflectance.all(axis=3), intersections.compute_slabs())
    slab = reflectance[np.abs(frustum.heights - 5.025).argmin()] / 255
    np.testing.assert_allclose(slab[32, [32, 22, 0], 3], SRGB_TO_LINEAR[[200, 100, 0]], atol=0.003)
