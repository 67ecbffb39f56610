"""The default model's weights format and spec. This module does not import torch."""

from typing import Any

from deep_forest_infer.model.base import ModelSpec
from deep_forest_infer.nn.weights_metadata import WeightsFormat

WEIGHTS_FORMAT = WeightsFormat("Deep Forest weights", 3, oldest_version=2)
UNET_SPEC = ModelSpec(
    output_variables=(
        "occupancy",
        "views",
        "seen",
        "plant_area_density",
        "ground",
        "canopy_height",
    ),
    supports_terrain=True,
    is_incremental=True,
)


def read_spec(metadata: dict[str, Any]) -> ModelSpec:
    """Return the spec, which is the same for all weights of this format."""
    return UNET_SPEC
