"""Water, open ground, buildings and cars are rendered, and are not vegetation in the labels."""

from dataclasses import replace

import numpy as np
import pytest

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_sim.config.enums import RoofShape
from deep_forest_sim.dataset.simulation import compute_labels, simulate_scene
from deep_forest_sim.forest.generator import generate_stand
from deep_forest_sim.forest.land.structures import Footprint, build_building
from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.stand import Structure
from deep_forest_sim.render.embedded import EmbeddedRenderer
from deep_forest_sim.render.water import WaterState
from deep_forest_sim.render.weather import ViewConditions
from support.scenes import create_square_mesh
from support.woodlands import create_stand_from_meshes, create_woodland_config

CAMERA = Camera.from_fov(96, 96, 60)
POSE = create_pose(NADIR_ROTATION, (0, 0, 30))


@pytest.fixture(scope="module")
def shore_config():
    land = {"water": 0.3, "lawn": 0.3, "asphalt": 0.3, "traffic": 0.5, "buildings": 8}
    survey = {"spacing": 25, "fov": 80, "slabs": 1}
    return create_woodland_config(
        species={"birch": 1}, woodland={"understorey": 0}, land=land, survey=survey
    )


@pytest.fixture(scope="module")
def shore_stand(shore_config):
    return generate_stand(shore_config)


@pytest.fixture(scope="module")
def lake_stand():
    return generate_stand(create_lake_config(0))


def create_lake_config(ripples):
    land = {"water": 1, "ripples": ripples}
    return create_woodland_config(trees=0, land=land, light={"elevation": 80})


def render_lake(stand, ripples, view_index=0, pose=POSE):
    state = WaterState.from_config(create_lake_config(ripples), view_index)
    return EmbeddedRenderer(stand).render_image(CAMERA, pose, water_state=state).astype(float)


def test_water_is_level_and_has_no_trees(shore_config, shore_stand):
    terrain = SceneLayout.from_config(shore_config).terrain
    x, y = np.meshgrid(*[np.arange(-40.0, 41)] * 2)
    is_water = terrain.water.compute_depth(x, y) > 0
    heights = terrain.compute_height(x, y)
    assert is_water.mean() == pytest.approx(0.3, abs=0.02)
    assert not heights[is_water].any()
    assert (heights[~is_water] > 0).all()
    assert len(shore_stand.trees) > 20
    assert terrain.water.compute_depth(*shore_stand.transforms[:, :2, 3].T).max() < 0.02


def test_buildings_are_visible_but_absent_from_labels(shore_config, shore_stand):
    layout = SceneLayout.from_config(shore_config)
    labels = compute_labels(shore_config, layout, shore_stand)
    grid = layout.grid
    camera = Camera.from_fov(256, 256, 8)
    pose = create_pose(NADIR_ROTATION, (0, 0, 500))
    depths = EmbeddedRenderer(replace(shore_stand, trees=())).render_depth(camera, pose)
    rows, columns = np.nonzero(500 - depths > 3)
    x = (columns - camera.cx) / camera.fx * depths[rows, columns]
    y = (camera.cy - rows) / camera.fy * depths[rows, columns]
    roof_columns = np.abs(grid.y - y[:, None]).argmin(1), np.abs(grid.x - x[:, None]).argmin(1)
    assert len(x) > 500
    assert labels.plant_area.any()
    # A crown may end in the same 25 cm voxel as the eaves.
    assert labels.plant_area.any(axis=0)[roof_columns].mean() < 0.002
    assert labels.ground[roof_columns].max() < 1.5


@pytest.mark.parametrize("roof", list(RoofShape))
@pytest.mark.parametrize("seed", range(5))
def test_building_stays_within_its_footprint_and_height(roof, seed):
    rng = np.random.default_rng(seed)
    half_size, top_z = np.sort(rng.uniform(1.5, 20, 2))[::-1], rng.uniform(3.5, 21)
    footprint = Footprint(rng.uniform(-50, 50, 2), half_size, rng.uniform(0, 7))
    mesh = build_building(footprint, (0, 1, top_z), roof, 0.3, rng)
    assert footprint.compute_distances(mesh.vertices[:, :2]).max() < 1e-4
    assert top_z - 2 <= mesh.vertices[:, 2].max() <= top_z + 1e-4
    is_sloped = (np.abs(np.abs(mesh.face_normals[:, 2]) - 0.5) < 0.4999).any()
    assert is_sloped == (roof is not RoofShape.FLAT)


def test_structure_casts_shadow_and_transient_one_disappears(shore_stand):
    assert any(structure.interval != (0, 1) for structure in shore_stand.structures)
    config = create_woodland_config(light={"elevation": 45, "azimuth": 0})
    stand = replace(create_stand_from_meshes(), ground=create_square_mesh(40, 0, 200))
    roof = create_square_mesh(2, 8, 255)

    def render_structures(view_index, *structures):
        renderer = EmbeddedRenderer(replace(stand, structures=structures))
        conditions = ViewConditions.from_config(config, view_index)
        return renderer.render_image(CAMERA, POSE, conditions=conditions)[48, :, 0]

    empty_row = render_structures(0)
    assert render_structures(0, Structure(roof))[26] < empty_row[26] - 30
    assert render_structures(0, Structure(roof, (0, 0.5)))[48] > empty_row[48] + 30
    np.testing.assert_array_equal(render_structures(3, Structure(roof, (0, 0.5))), empty_row)


def test_ripples_differ_between_views(lake_stand):
    calm_change, rippled_change = (
        np.abs(render_lake(lake_stand, ripples) - render_lake(lake_stand, ripples, 1)).mean()
        for ripples in (0, 0.7)
    )
    assert calm_change < 1
    assert rippled_change > 5


def test_calm_water_reflects_sky_without_parallax_and_sun_as_glare(lake_stand):
    image = render_lake(lake_stand, 0)
    moved_image = render_lake(lake_stand, 0, pose=create_pose(NADIR_ROTATION, (5, 0, 30)))
    assert np.corrcoef(image[..., 1].ravel(), moved_image[..., 1].ravel())[0, 1] > 0.98
    sun_x, sun_y, sun_z = lake_stand.sun_direction * (CAMERA.fx, -CAMERA.fy, 1)
    assert image[round(CAMERA.cy + sun_y / sun_z), round(CAMERA.cx + sun_x / sun_z)].min() > 250
    assert np.median(image) < 180


def test_calm_water_mirrors_structure(lake_stand):
    plate = create_square_mesh(1.5, 10, 0)
    plate = replace(plate, vertices=plate.vertices + np.float32([9, 0, 0]))
    overcast_stand = replace(lake_stand, light=lake_stand.light.copy_with(cloud=1))
    with_plate = replace(overcast_stand, structures=(Structure(plate),))
    darkening = (render_lake(overcast_stand, 0) - render_lake(with_plate, 0))[48, :, 1]
    mirror_column = round(CAMERA.cx + CAMERA.fx * 9 / (30 + 10))
    assert darkening[mirror_column] > 5
    assert not darkening[: mirror_column - 8].any()


@pytest.mark.parametrize("cover", ["lawn", "sand", "snow", "asphalt"])
def test_full_cover_has_its_color_and_no_vegetation(cover):
    config = create_woodland_config(
        trees=0, land={cover: 1, "cars": 0}, light={"cloud": 1}, survey={"grid": 1}, nir=True
    )
    scene = simulate_scene(config)
    red, green, blue = np.median(scene.flight.views[0].image, axis=(0, 1))
    has_color = {
        "lawn": green > blue + 20 and scene.nir[0].mean() > green,
        "sand": red > blue + 5,
        "snow": min(red, green, blue) > 190,
        "asphalt": np.ptp([red, green, blue]) < 20,
    }
    assert has_color[cover]
    assert not scene.labels.plant_area.any()
