"""Fine twigs, pale bark and leaves of real size."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_sim.config.species import MAX_LEAVES_PER_TREE, read_bundled_species
from deep_forest_sim.forest.generator import generate_stand
from deep_forest_sim.forest.trees import generate_tree_mesh
from deep_forest_sim.forest.twigs import replace_leaves_with_twigs
from support.woodlands import create_woodland_config


def scale_species(name, height, leaf_size):
    return read_bundled_species(name).scale_to_height(
        height, foliage_factor=0.6, leaf_size_factor=leaf_size, crown_lift=0
    )


@pytest.mark.parametrize("area_fraction", [0, 0.1, 1])
def test_twigs_have_requested_fraction_of_leaf_area_and_stay_below_tree_top(area_fraction):
    rng = np.random.default_rng(0)
    mesh = generate_tree_mesh(scale_species("maple", 8, 1), rng)
    wood_area = mesh.subsample_leaves(0, rng).plant_area.sum()
    leafless_mesh = replace_leaves_with_twigs(mesh, area_fraction, rng)
    expected_area = wood_area + area_fraction * (mesh.plant_area.sum() - wood_area)
    assert leafless_mesh.leaf_count == 0
    assert leafless_mesh.plant_area.sum() == pytest.approx(expected_area, rel=1e-3)
    assert leafless_mesh.bounding_box[1, 2] < 8.1


@given(st.sampled_from(["ash", "maple", "spruce"]), st.floats(3, 50), st.floats(0.25, 0.5))
def test_small_leaves_keep_wood_and_leaf_area_within_leaf_limit(name, height, leaf_size):
    reference, species = (scale_species(name, height, size) for size in (0.5, leaf_size))
    assert species.copy_with(leaves=reference.leaves) == reference
    assert species.leaves.length <= reference.leaves.length
    # The count per twig is rounded to an integer.
    rounding = 0.5 / reference.leaves.count + 0.5 / species.leaves.count
    assert species.leaf_count <= MAX_LEAVES_PER_TREE * (1 + rounding)
    area_ratio = (species.leaves.length / reference.leaves.length) ** 2
    assert species.leaf_count * area_ratio == pytest.approx(
        reference.leaf_count, rel=1.2 * rounding
    )


def test_twigs_and_pale_bark_change_leafless_meshes_but_not_tree_positions():
    plain, twiggy = (
        generate_stand(
            create_woodland_config(
                season="leaf-off",
                species={"oak": 1, "spruce": 1},
                woodland={"height": 5, "understorey": 0, **woodland},
            )
        )
        for woodland in ({}, {"twigs": 0.3, "pale_bark": 1})
    )
    assert twiggy.trees == plain.trees
    indices = {tree.species: tree.mesh_index for tree in plain.trees}
    oak, plain_oak = (stand.meshes[indices["oak"]] for stand in (twiggy, plain))
    spruce, plain_spruce = (stand.meshes[indices["spruce"]] for stand in (twiggy, plain))
    assert oak.plant_area.sum() > 1.2 * plain_oak.plant_area.sum()
    assert oak.texture[:, :100, :3].mean() > 1.5 * plain_oak.texture[:, :100, :3].mean()
    np.testing.assert_array_equal(spruce.vertices, plain_spruce.vertices)
