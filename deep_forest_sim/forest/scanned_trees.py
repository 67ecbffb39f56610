"""Meshes of scanned trees: leaves at the crown points, and bark at the stem points."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np

from deep_forest_sim.config.scans import SCAN_MESH_SCALE, ScanConfig
from deep_forest_sim.config.species import MAX_LEAVES_PER_TREE, LeafConfig, SpeciesConfig
from deep_forest_sim.forest.mesh import Mesh, Surface, triangulate_grids
from deep_forest_sim.forest.skeleton import UP, Centerlines
from deep_forest_sim.forest.textures import BARK_U_RANGE, generate_tree_atlas
from deep_forest_sim.forest.trees import build_leaves, build_tubes
from deep_forest_sim.scans.segmentation import ScannedTree, read_scanned_trees
from deep_forest_sim.scans.wood import WoodPoints, classify_wood

# The leaf area of a crown point, as a fraction of the cross-section of its cell. A scan cannot
# measure it: in cells of 0.2 m it equals a leaf area density of 2.5 m²/m³.
LEAF_AREA_PER_CELL_AREA = 0.5
# The area of a leaf at a `leaf_size` of 1, which gives one leaf to each point of a dense scan.
_LEAF_AREA_M2 = 0.02
# The bark quadrilaterals overlap along a stem, because the points are irregularly spaced.
_BARK_LENGTH_CELLS = 1.8
_MIN_BARK_WIDTH_M = 0.03
_BARK_UV_SIZE = 0.05
# A tree without wood below this fraction of its height, as in an airborne scan, is given a stem.
_STEM_BASE_FRACTION = 0.25
_STEM_TOP_FRACTION = 0.8
_STEM_RADIUS_PER_HEIGHT = 0.01


def iterate_scanned_trees(scans: ScanConfig, rng: np.random.Generator) -> Iterator[ScannedTree]:
    """Return an endless iterator that repeats all trees of `scans` in one random order.

    Raises:
        InputError: A file is missing, or has changed since `scans` was resolved.
    """
    trees = [
        tree
        for name, file in sorted(scans.files.items())
        for tree in read_scanned_trees(Path(scans.scans, name), file.sha256)
    ]
    return cycle(trees[index] for index in rng.permutation(len(trees)))


def build_scanned_tree_mesh(
    tree: ScannedTree, species: SpeciesConfig, leaf_size: float, rng: np.random.Generator
) -> Mesh:
    """Build a tree in leaf, enlarged by SCAN_MESH_SCALE, with its base at the origin.

    Args:
        tree: Provides the geometry.
        species: Provides the colours, and the shape and the tilt of the leaves.
        leaf_size: The scale factor of the leaves. The total leaf area does not depend on it.
        rng: The source of the leaves' offsets, orientations and tints.
    """
    wood = classify_wood(tree)
    bark = [_build_bark(tree, wood, rng)]
    if not (tree.points[wood.mask, 2] < _STEM_BASE_FRACTION * tree.height).any():
        bark.append(_build_missing_stem(tree.height))
    leaves, leaf_count = _build_foliage(
        tree.points[~wood.mask], tree.spacing, species.leaves, leaf_size, rng
    )
    mesh = Mesh.from_surfaces(
        [*bark, leaves],
        generate_tree_atlas(species, rng),
        tube_face_count=sum(len(surface.faces) for surface in bark),
        leaf_count=leaf_count,
    )
    mesh.vertices[:, 2] *= tree.height / mesh.vertices[:, 2].max()
    mesh.vertices[:] *= SCAN_MESH_SCALE
    return mesh


def _build_bark(tree: ScannedTree, wood: WoodPoints, rng: np.random.Generator) -> Surface:
    """Build one quadrilateral per wood point. Together they enclose the stem like a tube."""
    corner_signs = np.stack(np.meshgrid([-0.5, 0.5], [-0.5, 0.5]), axis=-1)
    widths = wood.widths.clip(_MIN_BARK_WIDTH_M, tree.spacing)
    sides = np.cross(wood.axes, wood.normals) * widths[:, None]
    edges = np.stack([sides, wood.axes * _BARK_LENGTH_CELLS * tree.spacing], axis=1)
    corners = tree.points[wood.mask, None, None] + corner_signs @ edges[:, None]
    min_u, max_u = BARK_U_RANGE
    center_uv = rng.uniform(min_u + _BARK_UV_SIZE, max_u - _BARK_UV_SIZE, (len(edges), 2))
    return triangulate_grids(corners, center_uv[:, None, None] + _BARK_UV_SIZE * corner_signs)


def _build_missing_stem(height: float) -> Surface:
    points = np.outer([0, _STEM_TOP_FRACTION * height], UP)
    radii = _STEM_RADIUS_PER_HEIGHT * height * np.array([1, 1 - _STEM_TOP_FRACTION])
    return build_tubes(Centerlines(points[None], radii[None]), side_count=8, u_range=BARK_U_RANGE)


def _build_foliage(
    points: np.ndarray,
    spacing: float,
    config: LeafConfig,
    leaf_size: float,
    rng: np.random.Generator,
) -> tuple[Surface, int]:
    """Distribute leaves evenly over the cells of `points`, and return them with their count."""
    total_area = LEAF_AREA_PER_CELL_AREA * spacing**2 * len(points)
    leaf_area = max(_LEAF_AREA_M2 * leaf_size**2, total_area / MAX_LEAVES_PER_TREE)
    leaf_count = round(total_area / leaf_area)
    positions = points[np.resize(rng.permutation(len(points)), leaf_count)]
    scale = (2 * leaf_area / (config.length * config.width)) ** 0.5
    scaled_config = config.copy_with(
        length=config.length * scale, width=config.width * scale, spread=spacing / 4
    )
    return build_leaves(positions, np.zeros(3), scaled_config, 0, rng), leaf_count
