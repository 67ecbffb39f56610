"""Tree meshes: tubes around the skeleton, twigs, leaves, and their seasonal changes."""

from dataclasses import replace

import numpy as np

from deep_forest_sim.config.enums import Season
from deep_forest_sim.config.species import LeafConfig, SpeciesConfig
from deep_forest_sim.forest.mesh import Mesh, Surface, normalize_vectors, triangulate_grids
from deep_forest_sim.forest.skeleton import (
    UP,
    Centerlines,
    compute_perpendicular_basis,
    generate_skeleton,
)
from deep_forest_sim.forest.textures import (
    BARK_U_RANGE,
    TWIG_U_RANGE,
    apply_autumn_colors,
    generate_tree_atlas,
    sample_leaf_uv,
)

_MAX_AUTUMN_LEAF_LOSS = 0.4
# The position of a leaf's widest point, as a fraction of its length.
_LEAF_WIDEST_FRACTION = 0.42
# The height of a leaf's edges above its midrib, as a fraction of its width.
_LEAF_FOLD_FRACTION = 0.1


def generate_tree_mesh(species: SpeciesConfig, rng: np.random.Generator) -> Mesh:
    """Generate a tree in leaf, with its base at the origin and a height within `species.height`."""
    height = rng.uniform(*species.height)
    skeleton = generate_skeleton(species, height, rng)
    tubes = [
        build_tubes(skeleton.trunk, side_count=8, u_range=BARK_U_RANGE),
        build_tubes(skeleton.limbs, side_count=4, u_range=BARK_U_RANGE),
        build_tubes(skeleton.branches, side_count=3, u_range=TWIG_U_RANGE),
    ]
    twig_points, twig_radii = skeleton.twigs.points, skeleton.twigs.radii
    twigs = build_twigs(twig_points[:, 0], twig_points[:, -1], twig_radii[:, :1], rng)
    twig_indices, fractions = skeleton.twigs.sample_attachments(species.leaves.count, rng)
    buds = skeleton.twigs.interpolate_points(twig_indices, 0.1 + 0.9 * fractions)
    leaves = build_leaves(
        buds.positions, buds.directions, species.leaves, species.crown.lowest, rng
    )
    mesh = Mesh.from_surfaces(
        [*tubes, twigs, leaves],
        generate_tree_atlas(species, rng),
        tube_face_count=sum(len(surface.faces) for surface in tubes),
        leaf_count=species.leaf_count,
    )
    mesh.vertices[:, 2] *= height / mesh.vertices[:, 2].max()
    return mesh


def apply_season(
    mesh: Mesh, species: SpeciesConfig, season: Season, rng: np.random.Generator
) -> Mesh:
    """Return `mesh` with its leaves recoloured or removed for `season`, unless it is evergreen."""
    if season is Season.LEAF_ON or species.leaves.autumn is None:
        return mesh
    if season is Season.LEAF_OFF:
        return mesh.subsample_leaves(0, rng)
    progress = rng.uniform(0.3, 1)
    texture = apply_autumn_colors(mesh.texture, species.leaves, progress, rng)
    keep_probability = 1 - _MAX_AUTUMN_LEAF_LOSS * progress
    return replace(mesh.subsample_leaves(keep_probability, rng), texture=texture)


def build_tubes(shoots: Centerlines, *, side_count: int, u_range: tuple[float, float]) -> Surface:
    """Build a tube around each shoot, with the texture columns in `u_range` around it."""
    tangents = normalize_vectors(np.gradient(shoots.points, axis=1))
    # All joints of a shoot derive their frame from its chord, so that the tube does not twist.
    chords = normalize_vectors(shoots.points[:, -1:] - shoots.points[:, :1])
    _, chord_binormals = compute_perpendicular_basis(chords)
    normals = normalize_vectors(np.cross(chord_binormals, tangents))
    binormals = np.cross(tangents, normals)
    angles = np.linspace(0, 2 * np.pi, side_count + 1)[:, None]
    rings = np.cos(angles) * normals[:, :, None] + np.sin(angles) * binormals[:, :, None]
    uv = np.meshgrid(np.linspace(*u_range, side_count + 1), np.linspace(0.01, 0.99, rings.shape[1]))
    points = shoots.points[:, :, None] + rings * shoots.radii[..., None, None]
    return triangulate_grids(points, np.stack(uv, -1))


def build_twigs(
    bases: np.ndarray, tips: np.ndarray, radii: np.ndarray, rng: np.random.Generator
) -> Surface:
    """Build one triangle per twig, which suffices because a twig is narrower than a pixel.

    Args:
        bases: (twig, 3) positions, in metres.
        tips: (twig, 3) positions, in metres.
        radii: (twig, 1) radii at the bases, in metres.
        rng: The source of each triangle's rotation about its twig.
    """
    normals = normalize_vectors(np.cross(tips - bases, rng.normal(size=bases.shape)))
    half_widths = normals * radii
    vertices = np.stack([bases - half_widths, bases + half_widths, tips], axis=1).reshape(-1, 3)
    uv = np.tile([np.mean(TWIG_U_RANGE), 0.5], (len(vertices), 1))
    return Surface(vertices, np.arange(len(vertices)).reshape(-1, 3), uv)


def build_leaves(
    positions: np.ndarray,
    twig_directions: np.ndarray,
    config: LeafConfig,
    min_z: float,
    rng: np.random.Generator,
) -> Surface:
    """Build quadrilaterals that are folded along the midrib.

    Args:
        positions: (leaf, 3) attachment points, in metres.
        twig_directions: Unit vectors that broadcast to (leaf, 3), or zeros for no alignment.
        config: The size, tilt and spread of the leaves.
        min_z: The minimum height of a leaf's base, in metres.
        rng: The source of the offsets, orientations, sizes and tints.
    """
    shape = positions.shape
    bases = positions + rng.normal(0, config.spread, shape)
    bases[:, 2] = np.maximum(bases[:, 2], min_z)
    normals = normalize_vectors(UP + rng.normal(0, config.tilt, shape))
    alignment_bias = 2 * config.aligned * np.cross(twig_directions, normals)
    midribs = normalize_vectors(np.cross(normals, rng.normal(size=shape) + alignment_bias))
    scales = rng.uniform(0.75, 1.25, (len(bases), 1))
    tips = bases + midribs * config.length * scales
    fold_offsets = _LEAF_FOLD_FRACTION * config.width * normals
    centers = bases + _LEAF_WIDEST_FRACTION * (tips - bases) + fold_offsets
    half_widths = np.cross(normals, midribs) * config.width / 2 * scales
    corners = np.stack([bases, centers - half_widths, centers + half_widths, tips], axis=1)
    return triangulate_grids(corners.reshape(-1, 2, 2, 3), sample_leaf_uv(len(bases), rng))
