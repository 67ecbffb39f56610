"""Generation of plantations and woodlands."""

from collections import Counter

import numpy as np
import pytest

from deep_forest_sim.config.presets import Preset
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.simulation import compute_labels
from deep_forest_sim.forest.generator import generate_stand
from deep_forest_sim.forest.layout import SceneLayout
from support.scenes import create_scene_config
from support.woodlands import create_woodland_config

pytestmark = pytest.mark.xdist_group("sim_stands")


@pytest.fixture(scope="module")
def summer_woodland():
    return generate_stand(create_woodland_config())


def get_tree_heights(stand):
    return [stand.meshes[tree.mesh_index].bounding_box[1, 2] * tree.scale for tree in stand.trees]


def test_generate_stand_is_determined_by_seed():
    first, repeated, other = (generate_stand(create_scene_config(seed, 80)) for seed in (0, 0, 1))
    assert first.trees == repeated.trees != other.trees
    np.testing.assert_array_equal(first.meshes[0].vertices, repeated.meshes[0].vertices)
    assert not np.array_equal(first.meshes[0].vertices, other.meshes[0].vertices)


def test_plantation_matches_thesis_parameters():
    stand = generate_stand(create_scene_config(900, 100))
    assert Counter(tree.species for tree in stand.trees) == {"birch": 40, "oak": 35, "ash": 25}
    assert max(max(abs(tree.x), abs(tree.y)) for tree in stand.trees) < 35
    heights = get_tree_heights(stand)
    assert np.mean(heights) == pytest.approx(14.5, abs=0.7)
    assert max(heights) < 16.69  # The top of the highest slab.


def test_custom_species_is_generated_from_stored_config_without_its_file(tmp_path):
    species_path = tmp_path / "larch.yaml"
    species_path.write_text("extends: spruce\nheight: [24, 26]\nleaves: {autumn: [200, 160, 40]}")
    preset_path = tmp_path / "custom.yaml"
    preset_path.write_text(
        "species: {larch.yaml: 1}\nseason: leaf-off\ntrees: 3\nsurvey: {clearance: 12}"
    )
    stored_values = Preset.load(preset_path).sample_config(1).to_dict()
    species_path.unlink()

    config = SceneConfig.from_dict(stored_values)
    stand = generate_stand(config)
    layout = SceneLayout.from_config(config)
    assert {mesh.leaf_count for mesh in stand.meshes} == {0}
    label_top_z = min(layout.grid.bounds.maximum.z, layout.frustum.heights[-1] + 0.135)
    assert 21 < max(get_tree_heights(stand)) < label_top_z


@pytest.mark.parametrize(("height", "plant_area_index"), [(5, 10), (18, 4), (40, 1.5)])
def test_woodland_has_configured_height_and_plant_area_above_ground(height, plant_area_index):
    config = create_woodland_config(
        woodland={"height": height, "plant_area_index": plant_area_index},
        survey={"spacing": 30, "fov": 70},
    )
    labels = compute_labels(config, SceneLayout.from_config(config), generate_stand(config))
    ground_area_m2 = labels.ground.size / 16
    assert labels.plant_area.sum() / ground_area_m2 == pytest.approx(plant_area_index, rel=0.15)
    voxel_heights = (labels.grid.heights[:, None, None] - labels.ground)[labels.plant_area > 0]
    assert voxel_heights.min() > -0.13
    assert 0.85 * height < voxel_heights.max() < 1.2 * height
    assert not labels.plant_area[-1].any()


def test_wider_flight_contains_same_trees(summer_woodland):
    wider_woodland = generate_stand(create_woodland_config(survey={"grid": 9}))
    assert set(summer_woodland.trees) < set(wider_woodland.trees)


def test_leaf_off_season_removes_only_deciduous_leaves(summer_woodland):
    winter_woodland = generate_stand(create_woodland_config(season="leaf-off"))
    assert winter_woodland.trees == summer_woodland.trees
    for mesh_index, species in {(tree.mesh_index, tree.species) for tree in summer_woodland.trees}:
        winter, summer = winter_woodland.meshes[mesh_index], summer_woodland.meshes[mesh_index]
        np.testing.assert_array_equal(winter.vertices, summer.vertices[: len(winter.vertices)])
        assert winter.leaf_count == (summer.leaf_count if species == "spruce" else 0)


def test_gaps_and_edge_reduce_tree_count():
    def count_trees(**woodland):
        config = create_woodland_config(woodland={"understorey": 0, **woodland})
        return len(generate_stand(config).trees)

    closed_canopy_count = count_trees()
    assert 0.25 < count_trees(gaps=0.5) / closed_canopy_count < 0.75
    assert 0.25 < count_trees(edge=0) / closed_canopy_count < 0.75


def test_woodland_is_empty_when_tree_count_is_zero():
    assert not generate_stand(create_woodland_config(trees=0)).trees
