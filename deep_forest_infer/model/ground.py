"""The default model's terrain estimate, for stages that need heights before they can start."""

import numpy as np

from deep_forest_core.errors import ModelError
from deep_forest_core.flight import Flight
from deep_forest_infer.model.base import TerrainMap
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.options import MappingOptions


def estimate_terrain(flight: Flight) -> TerrainMap:
    """Estimate the ground and the canopy under a z-up flight, from its poses as they are.

    Raises:
        InsufficientCoverageError: The views are too few, or lack overlap or parallax.
    """
    model = load_model()
    builder = model.create_input_builder(
        MappingOptions(), estimate_height_range=estimate_height_range
    )
    # Dropping `is_refined` selects the matching that tolerates the most pose error.
    builder.add_views(Flight(flight.views, flight.frame))
    terrain = builder.build_input().terrain
    if terrain is None:
        raise ModelError(f"model {model.name!r} does not estimate the terrain")
    return terrain


def estimate_height_range(flight: Flight) -> tuple[float, float]:
    """Return the z of the ground under the central view and of the highest plant, in metres."""
    terrain = estimate_terrain(flight)
    x, y, _ = flight.find_central_view().position[:, None]
    return float(terrain.interpolate_ground(x, y)[0]), float(np.nanmax(terrain.canopy_top_z))
