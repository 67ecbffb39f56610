"""Enumerations of the scene configuration. This module does not import NumPy."""

from enum import IntEnum, StrEnum


class Renderer(StrEnum):
    """The backend that renders the views of a scene."""

    EMBEDDED = "embedded"
    GAZEBO = "gazebo"


class SlabSource(StrEnum):
    """The source of slab labels: ray-mesh intersection, or Gazebo's clip planes."""

    GEOMETRY = "geometry"
    GAZEBO = "gazebo"


class Season(StrEnum):
    """The foliage state of deciduous species."""

    LEAF_ON = "leaf-on"
    AUTUMN = "autumn"
    LEAF_OFF = "leaf-off"


class GroundCover(StrEnum):
    """The ground texture of a woodland."""

    LITTER = "litter"
    GRASS = "grass"
    SOIL = "soil"
    GRAVEL = "gravel"
    PARK = "park"


class RoofShape(StrEnum):
    """The roof of a building."""

    FLAT = "flat"
    GABLED = "gabled"
    HIPPED = "hipped"


class FlightPattern(StrEnum):
    """The arrangement of the waypoints of a flight."""

    GRID = "grid"
    STRIPS = "strips"
    LINE = "line"


class RandomStream(IntEnum):
    """An independent random stream of a scene.

    Each component has its own stream, so changing one component does not affect the others. The
    values are `SeedSequence` spawn keys: changing one changes the scene of every seed.
    """

    SHAPES = 0
    LAYOUT = 1
    GROUND_TEXTURE = 2
    SUN = 3
    TERRAIN = 4
    FLIGHT = 5
    POSES = 6
    IMAGES = 7
    WIND = 8
    SHUTTER = 9
    SHORE = 10
    LAND = 11
    WATER = 12
    WEATHER = 13
