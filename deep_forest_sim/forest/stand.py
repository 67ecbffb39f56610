"""The data model of a stand, from which the SDF, both renderers and the labels are derived."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deep_forest_sim.config.scene import LightConfig
from deep_forest_sim.forest.mesh import Mesh
from deep_forest_sim.forest.terrain import CoverRegion

# The side of the thesis's stand, and of the square that the `trees` key refers to.
PLOT_SIZE_M = 70.0


@dataclass(frozen=True)
class Tree:
    """One instance of a mesh.

    Attributes:
        species: The name of the species.
        mesh_index: The index into `Stand.meshes`.
        x: The world x coordinate of the base, in metres.
        y: The world y coordinate of the base, in metres.
        z: The world z coordinate of the base, in metres.
        yaw: The rotation about the vertical, in radians.
        scale: The uniform scale factor of the mesh.
    """

    species: str
    mesh_index: int
    x: float
    y: float
    z: float
    yaw: float
    scale: float


@dataclass(frozen=True, eq=False)
class Structure:
    """A building or a group of cars. It is rendered, but is absent from the labels.

    Attributes:
        mesh: The geometry, in world coordinates.
        interval: The first and last elapsed fraction of the flight at which it is present.
    """

    mesh: Mesh
    interval: tuple[float, float] = (0.0, 1.0)


@dataclass(frozen=True, eq=False)
class Stand:
    """The geometry and illumination of a forest.

    Attributes:
        trees: The mesh instances.
        meshes: The tree meshes, each with its base at the origin.
        ground: The ground mesh, in world coordinates.
        light: The sun position and cloud cover.
        natural_light: Whether skylight is blue and is attenuated inside the crowns.
        structures: The buildings and cars.
        water: The region in which the ground is a water surface at z = 0, or None.
        has_land_cover: Whether the scene has a `land` section.
    """

    trees: tuple[Tree, ...]
    meshes: tuple[Mesh, ...]
    ground: Mesh
    light: LightConfig
    natural_light: bool = False
    structures: tuple[Structure, ...] = ()
    water: CoverRegion | None = None
    has_land_cover: bool = False

    @cached_property
    def transforms(self) -> np.ndarray:
        """The (tree, 4, 4) mesh-to-world matrices."""
        parameters = [(tree.x, tree.y, tree.z, tree.yaw, tree.scale) for tree in self.trees]
        x, y, z, yaw, scale = np.reshape(parameters, (-1, 5)).T
        cos, sin = scale * np.cos(yaw), scale * np.sin(yaw)
        zeros = np.zeros_like(x)
        matrices = [
            [cos, -sin, zeros, x],
            [sin, cos, zeros, y],
            [zeros, zeros, scale, z],
            [zeros, zeros, zeros, np.ones_like(x)],
        ]
        return np.ascontiguousarray(np.transpose(matrices, (2, 0, 1)))

    @property
    def sun_direction(self) -> np.ndarray:
        """The (3,) unit vector towards the sun."""
        return self.light.sun_direction
