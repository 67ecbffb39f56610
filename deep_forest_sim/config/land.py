"""The `land` section of a scene: the surfaces and structures that are not vegetation."""

from deep_forest_sim.config.base import ConfigModel, create_float_field
from deep_forest_sim.config.enums import RoofShape

MIN_BUILDING_HEIGHT_M = 2.5
MIN_BUILDING_WIDTH_M = 3


class LandConfig(ConfigModel):
    """Open land that replaces parts of a woodland.

    The covers are layers: water is above asphalt, snow, sand and lawn, in this order. Each
    fraction is that of its own layer near the origin, including the part that others hide.

    Attributes:
        water: The fraction of the ground under water. Any water sets `woodland.slope` to 0.
        ripples: The roughness of the water, from a mirror (0) to wind waves (1).
        asphalt: The approximate fraction of the ground under roads and car parks.
        cars: The fraction of the parking bays that hold a car.
        traffic: The fraction of the cars that are present in only a part of the flight.
        snow: The fraction of the ground under snow, which also lies below trees.
        sand: The fraction of the ground under sand.
        lawn: The fraction of the ground under mown grass.
        lawn_trees: The fraction of the canopy trees that remain on lawn and sand.
        buildings: The number of buildings per hectare of land, as far as they fit.
        building_height: The maximum height of a building above the highest ground under it, in
            metres.
        building_width: The maximum side of a building, in metres.
        roof: The shape of every roof, or None for a mixture.
    """

    water: float = create_float_field(0, 1, 0.0)
    ripples: float = create_float_field(0, 1, 0.0)
    asphalt: float = create_float_field(0, 1, 0.0)
    cars: float = create_float_field(0, 1, 0.3)
    traffic: float = create_float_field(0, 1, 0.0)
    snow: float = create_float_field(0, 1, 0.0)
    sand: float = create_float_field(0, 1, 0.0)
    lawn: float = create_float_field(0, 1, 0.0)
    lawn_trees: float = create_float_field(0, 1, 0.1)
    buildings: float = create_float_field(0, 50, 0.0)
    building_height: float = create_float_field(MIN_BUILDING_HEIGHT_M, 20, 10.0)
    building_width: float = create_float_field(MIN_BUILDING_WIDTH_M, 40, 20.0)
    roof: RoofShape | None = None
