"""The derived values of a scene configuration."""

import numpy as np
import pytest

from deep_forest_sim.config.enums import RandomStream, SlabSource
from deep_forest_sim.config.scene import SceneConfig, get_default_tree_count


def test_default_tree_counts_follow_thesis_cycle():
    assert sorted(map(get_default_tree_count, range(1, 17))) == list(range(80, 201, 8))


@pytest.mark.parametrize(
    ("renderer", "requested", "expected"),
    [
        ("embedded", None, SlabSource.GEOMETRY),
        ("embedded", "gazebo", SlabSource.GEOMETRY),
        ("gazebo", None, SlabSource.GAZEBO),
        ("gazebo", "geometry", SlabSource.GEOMETRY),
    ],
)
def test_slab_source_depends_on_renderer(renderer, requested, expected):
    config = SceneConfig.from_dict({"seed": 1, "renderer": renderer, "slabs_from": requested})
    assert config.slabs_from is expected


def test_random_streams_keep_their_spawn_keys():
    names = "SHAPES LAYOUT GROUND_TEXTURE SUN TERRAIN FLIGHT POSES IMAGES WIND"
    config = SceneConfig(seed=7)
    for spawn_key, name in enumerate(names.split()):
        expected = np.random.default_rng(np.random.SeedSequence(7, spawn_key=(spawn_key, 2)))
        assert config.create_rng(RandomStream[name], 2).random() == expected.random()
