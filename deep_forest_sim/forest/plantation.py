"""The thesis's stand: even-aged trees on a jittered grid, on flat ground."""

import numpy as np

from deep_forest_sim.config.enums import RandomStream
from deep_forest_sim.config.scene import PLANTATION_SCALE_RANGE, SceneConfig
from deep_forest_sim.forest.layout import PLANTATION_HALF_SIZE_M
from deep_forest_sim.forest.mesh import Mesh, triangulate_grids
from deep_forest_sim.forest.stand import PLOT_SIZE_M, Stand, Tree
from deep_forest_sim.forest.textures import generate_plantation_ground_texture
from deep_forest_sim.forest.trees import apply_season, generate_tree_mesh

_MESHES_PER_SPECIES = 5
_GROUND_VERTICES_PER_SIDE = 46


def generate_plantation(scene_config: SceneConfig) -> Stand:
    """Generate a plantation. Every seed has its own meshes, so no two stands share a tree."""
    ground = _generate_ground(scene_config.create_rng(RandomStream.GROUND_TEXTURE))
    meshes = _generate_meshes(scene_config)
    return Stand(_sample_trees(scene_config), meshes, ground, scene_config.light)


def _generate_meshes(scene_config: SceneConfig) -> tuple[Mesh, ...]:
    shape_rng = scene_config.create_rng(RandomStream.SHAPES)
    meshes = []
    for species_index, species in enumerate(scene_config.growth.values()):
        for variant_index in range(_MESHES_PER_SPECIES):
            mesh = generate_tree_mesh(species, shape_rng)
            season_rng = scene_config.create_rng(RandomStream.SHAPES, species_index, variant_index)
            meshes.append(apply_season(mesh, species, scene_config.season, season_rng))
    return tuple(meshes)


def _sample_trees(scene_config: SceneConfig) -> tuple[Tree, ...]:
    rng = scene_config.create_rng(RandomStream.LAYOUT)
    tree_count = scene_config.trees if isinstance(scene_config.trees, int) else 0
    species_names = list(scene_config.species)
    cumulative_weights = np.cumsum(list(scene_config.species.values()))
    # Permuted, evenly spaced quantiles give each species its exact proportion.
    quantiles = (rng.permutation(tree_count) + 0.5) / max(tree_count, 1)
    species_indices = np.searchsorted(cumulative_weights / cumulative_weights[-1], quantiles)
    positions = _sample_jittered_grid(tree_count, rng).tolist()
    return tuple(
        Tree(
            species=species_names[species_index],
            mesh_index=int(species_index * _MESHES_PER_SPECIES + rng.integers(_MESHES_PER_SPECIES)),
            x=x,
            y=y,
            z=0.0,
            yaw=rng.uniform(-np.pi, np.pi),
            scale=rng.uniform(*PLANTATION_SCALE_RANGE),
        )
        for species_index, (x, y) in zip(species_indices, positions, strict=True)
    )


def _sample_jittered_grid(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count, 2) positions in metres.

    Row lengths differ by at most one tree, so that no count leaves a gap in the canopy.
    """
    rows = np.array_split(np.arange(count), max(round(count**0.5), 1))
    cells = [
        (column_index, len(row), row_index)
        for row_index, row in enumerate(rows)
        for column_index in range(len(row))
    ]
    column_indices, row_lengths, row_indices = np.array(cells, float).reshape(-1, 3).T
    jitter_x, jitter_y = rng.uniform(0.2, 0.8, (2, count))
    fractions = [(column_indices + jitter_x) / row_lengths, (row_indices + jitter_y) / len(rows)]
    return (np.stack(fractions, axis=1) - 0.5) * PLOT_SIZE_M


def _generate_ground(rng: np.random.Generator) -> Mesh:
    coordinates = np.linspace(0, 1, _GROUND_VERTICES_PER_SIDE)
    uv = np.stack(np.meshgrid(coordinates, coordinates), axis=-1)
    points = np.dstack([(2 * uv - 1) * PLANTATION_HALF_SIZE_M, np.zeros(uv.shape[:2])])
    surface = triangulate_grids(points[None], uv)
    return Mesh.from_surfaces([surface], generate_plantation_ground_texture(rng))
