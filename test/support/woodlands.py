"""Builders of a small woodland configuration and of stands made of given meshes."""

from deep_forest_sim.config.base import merge_configs
from deep_forest_sim.config.scene import LightConfig, SceneConfig
from deep_forest_sim.forest.stand import Stand, Tree
from support.scenes import create_square_mesh


def create_woodland_config(**overrides):
    """Return a small woodland on a slope, with `overrides` merged into its sections."""
    values = {
        "seed": 900,
        "species": {"birch": 1, "spruce": 1},
        "woodland": {"height": 12, "slope": 20, "roughness": 0.5, "gaps": 0, "dead": 0},
        "survey": {"grid": 2, "resolution": 128, "aspect": 4 / 3, "clearance": 14, "slabs": 20},
    }
    return SceneConfig.from_dict(merge_configs(values, overrides))


def create_stand_from_meshes(*meshes):
    """Return a stand with one untransformed instance of each mesh, above black ground."""
    trees = tuple(Tree("plate", index, 0, 0, 0, 0, 1) for index in range(len(meshes)))
    return Stand(trees, meshes, create_square_mesh(40, 0, 0), LightConfig(elevation=90))
