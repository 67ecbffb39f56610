"""The attenuation of skylight inside a stand, by the Beer-Lambert law on a coarse grid."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from deep_forest_sim.forest.stand import Stand

_CELL_SIZE_M = 1.0
# Cells grow to stay within these counts. Scenes with land cover are wide, and mostly open.
_MAX_CELL_COUNT = 250_000_000
_MAX_LAND_CELL_COUNT = 8_000_000
# The plant area of a mesh is approximated by at most this many of its faces.
_MAX_FACE_SAMPLES = 1500
# The coefficient is 0.5 for black, randomly oriented leaves; real leaves transmit some light.
_EXTINCTION_COEFFICIENT = 0.42
# The fraction of the skylight that reaches the darkest cell by scattering.
_MIN_VISIBILITY = 0.10
# A direction's fraction of the irradiance on level ground, indexed by |step_x| + |step_y|, where
# the steps are the horizontal cell offsets per layer.
_DIRECTION_WEIGHTS = (0.28, 0.12, 0.06)


@dataclass(frozen=True, eq=False)
class SkyVisibilityGrid:
    """The fraction of the skylight that reaches each cell.

    Attributes:
        world_to_grid: (4, 4) transform to cell coordinates, where the centres are integers.
        visibility: (z, y, x) float32 fractions from 0 to 1.
    """

    world_to_grid: np.ndarray
    visibility: np.ndarray

    @classmethod
    def create_uniform(cls) -> Self:
        """Return a grid without attenuation."""
        return cls(np.eye(4), np.ones((1, 1, 1), np.float32))

    @classmethod
    def from_stand(cls, stand: Stand, min_corner: np.ndarray, max_corner: np.ndarray) -> Self:
        """Propagate light downwards in nine directions, between two (3,) corners in metres."""
        max_cell_count = _MAX_LAND_CELL_COUNT if stand.has_land_cover else _MAX_CELL_COUNT
        cell_size = max(
            _CELL_SIZE_M, float(np.cbrt(np.prod(max_corner - min_corner) / max_cell_count))
        )
        world_to_grid = np.diag([1 / cell_size] * 3 + [1.0])
        world_to_grid[:3, 3] = 1 - min_corner / cell_size
        cell_counts = np.ceil((max_corner - min_corner) / cell_size) + 3
        plant_area = _estimate_cell_plant_area(stand, world_to_grid, cell_counts)
        optical_depth = _EXTINCTION_COEFFICIENT / cell_size**2 * plant_area
        visibility = np.full(optical_depth.shape, _MIN_VISIBILITY, np.float32)
        for step_x, step_y in product((-1, 0, 1), repeat=2):
            weight = _DIRECTION_WEIGHTS[abs(step_x) + abs(step_y)]
            path_length = np.float32(np.linalg.norm((step_x, step_y, 1)))
            light = np.full(optical_depth.shape[1:], weight * (1 - _MIN_VISIBILITY), np.float32)
            for layer in reversed(range(len(optical_depth))):
                light = np.roll(light, (step_y, step_x), (0, 1))
                half_cell_transmittance = np.exp(-path_length / 2 * optical_depth[layer])
                light *= half_cell_transmittance
                visibility[layer] += light
                light *= half_cell_transmittance
        return cls(world_to_grid, visibility)


def _estimate_cell_plant_area(
    stand: Stand, world_to_grid: np.ndarray, cell_counts: np.ndarray
) -> np.ndarray:
    """Return the (z, y, x) plant area in m², from face centroids sampled in proportion to area."""
    plant_area = np.zeros(cell_counts[::-1].astype(int), np.float32)
    mesh_indices = np.array([tree.mesh_index for tree in stand.trees])
    for mesh_index in np.unique(mesh_indices):
        mesh = stand.meshes[mesh_index]
        mesh_to_grid = (world_to_grid @ stand.transforms[mesh_indices == mesh_index])[:, :3]
        cumulative_area = np.cumsum(mesh.plant_area, dtype=float)
        sample_count = min(_MAX_FACE_SAMPLES, len(cumulative_area) // 8 + 1)
        quantiles = (np.arange(sample_count) + 0.5) / sample_count
        face_indices = np.searchsorted(cumulative_area, quantiles * cumulative_area[-1])
        centroids = mesh.vertices[mesh.faces[face_indices]].mean(axis=1)
        cells = (mesh_to_grid[..., :3] @ centroids.T + mesh_to_grid[..., 3:] + 0.5).astype(int)
        zyx_indices = tuple(cells.transpose(1, 0, 2)[::-1])
        flat_indices = np.ravel_multi_index(zyx_indices, plant_area.shape, "clip")
        tree_scales = mesh_to_grid[:, 2, 2] / world_to_grid[2, 2]
        sample_areas = (tree_scales**2 * cumulative_area[-1] / sample_count).astype(np.float32)
        np.add.at(plant_area.ravel(), flat_indices.ravel(), np.repeat(sample_areas, sample_count))
    return plant_area
