"""Leafless crowns, whose fine twigs form a semi-transparent haze when seen from the air."""

import numpy as np

from deep_forest_sim.forest.mesh import VERTICES_PER_LEAF, Mesh, Surface, normalize_vectors
from deep_forest_sim.forest.skeleton import UP
from deep_forest_sim.forest.trees import build_twigs

# The mean length of a twig is this offset plus a fraction of the tree height.
_LENGTH_OFFSET_M = 0.3
_LENGTH_PER_HEIGHT = 0.018
_UPWARD_BIAS = 0.4
_DIRECTION_SIGMA = 0.5


def replace_leaves_with_twigs(mesh: Mesh, area_fraction: float, rng: np.random.Generator) -> Mesh:
    """Return `mesh` without leaves, and with a fine twig that ends at the base of each leaf.

    Args:
        mesh: A tree in leaf, with its base at the origin.
        area_fraction: The area of the twigs, as a fraction of the leaf area. 0 adds no twigs.
        rng: The source of the twigs' directions and lengths.
    """
    bare_mesh = mesh.subsample_leaves(0, rng)
    if not area_fraction or not mesh.leaf_count:
        return bare_mesh
    tips = mesh.vertices[len(bare_mesh.vertices) :: VERTICES_PER_LEAF]
    twig_count = len(tips)
    outward_directions = normalize_vectors(tips - tips.mean(axis=0))
    noise = rng.normal(0, _DIRECTION_SIGMA, tips.shape)
    directions = normalize_vectors(outward_directions + _UPWARD_BIAS * UP + noise)
    height = mesh.bounding_box[1, 2]
    lengths = (_LENGTH_OFFSET_M + _LENGTH_PER_HEIGHT * height) * rng.uniform(0.5, 1.5, twig_count)
    bases = tips - directions * lengths[:, None]
    bases[:, 2] = bases[:, 2].clip(tips[:, 2].min(), tips[:, 2].max())
    leaf_area = mesh.plant_area[len(bare_mesh.faces) :].sum()
    radius = area_fraction * leaf_area / np.linalg.norm(tips - bases, axis=1).sum()
    wood = Surface(bare_mesh.vertices, bare_mesh.faces, bare_mesh.uv)
    return Mesh.from_surfaces(
        [wood, build_twigs(bases, tips, np.full((twig_count, 1), radius), rng)],
        mesh.texture,
        tube_face_count=mesh.tube_face_count,
    )
