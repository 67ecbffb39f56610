"""The entry point of stand generation."""

from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.forest.land.site import apply_land_cover
from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.plantation import generate_plantation
from deep_forest_sim.forest.stand import Stand
from deep_forest_sim.forest.woodland import generate_woodland


def generate_stand(scene_config: SceneConfig) -> Stand:
    """Generate the woodland of `scene_config`, or the plantation if it has no woodland.

    Raises:
        LimitExceededError: The woodland would contain too many trees.
    """
    if scene_config.woodland:
        layout = SceneLayout.from_config(scene_config)
        stand = generate_woodland(scene_config, scene_config.woodland, layout)
        if scene_config.land:
            return apply_land_cover(scene_config, scene_config.land, layout, stand)
        return stand
    return generate_plantation(scene_config)
