"""Leaf-wood classification of a scanned tree, from the shape of each point's neighbourhood."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from deep_forest_sim.scans.reading import thin_points
from deep_forest_sim.scans.segmentation import ScannedTree

_CACHED_TREE_COUNT = 256
_NEIGHBOR_COUNT = 20
# The maximum ratio of the second to the first principal deviation along a branch or a thin stem.
_MAX_BRANCH_ASPECT_RATIO = 0.45
# The maximum ratio of the third to the second principal deviation on the bark of a thick stem.
_MAX_BARK_THICKNESS_RATIO = 0.45
_MAX_BARK_NORMAL_Z = 0.4
# A thick stem, or one with stubs of branches, is linear and upright only at a coarser spacing.
_COARSE_SPACING_CELLS = 2.5
_MAX_STEM_ASPECT_RATIO = 0.55
_MIN_STEM_AXIS_Z = 0.6
_MIN_WOOD_NEIGHBOR_FRACTION = 0.5
# Stems do not reach into the top of a crown, where sparse foliage can look linear.
_MAX_WOOD_HEIGHT_FRACTION = 0.9
# A uniform distribution is this many standard deviations wide.
_WIDTH_PER_DEVIATION = 12**0.5


class WoodPoints(NamedTuple):
    """The wood of a scanned tree.

    Attributes:
        mask: (point,) whether each point of the tree is wood.
        axes: (wood point, 3) unit directions of the greatest extent.
        normals: (wood point, 3) unit directions of the least extent.
        widths: (wood point,) extent along the remaining direction, in metres.
    """

    mask: np.ndarray
    axes: np.ndarray
    normals: np.ndarray
    widths: np.ndarray


class _Neighborhoods(NamedTuple):
    """The neighbour indices, ascending principal deviations and principal axes of each point."""

    indices: np.ndarray
    deviations: np.ndarray
    directions: np.ndarray


@lru_cache(_CACHED_TREE_COUNT)
def classify_wood(tree: ScannedTree) -> WoodPoints:
    """Find the points on branches and stems, which are linear or lie on a vertical surface."""
    fine = _analyze_neighborhoods(tree.points)
    thickness, width, length = fine.deviations.T
    normals, axes = fine.directions[..., 0], fine.directions[..., 2]
    is_branch = width < _MAX_BRANCH_ASPECT_RATIO * length
    is_bark = (thickness < _MAX_BARK_THICKNESS_RATIO * width) & (
        np.abs(normals[:, 2]) < _MAX_BARK_NORMAL_Z
    )
    coarse_points = thin_points(tree.points, _COARSE_SPACING_CELLS * tree.spacing)
    coarse = _analyze_neighborhoods(coarse_points)
    is_coarse_stem = (
        coarse.deviations[:, 1] < _MAX_STEM_ASPECT_RATIO * coarse.deviations[:, 2]
    ) & (np.abs(coarse.directions[:, 2, 2]) > _MIN_STEM_AXIS_Z)
    is_stem = is_coarse_stem[KDTree(coarse_points).query(tree.points)[1]]
    is_candidate = is_branch | is_bark | is_stem
    mask = is_candidate[fine.indices].mean(axis=1) >= _MIN_WOOD_NEIGHBOR_FRACTION
    mask &= tree.points[:, 2] < _MAX_WOOD_HEIGHT_FRACTION * tree.height
    return WoodPoints(mask, axes[mask], normals[mask], _WIDTH_PER_DEVIATION * width[mask])


def _analyze_neighborhoods(points: np.ndarray) -> _Neighborhoods:
    neighbor_count = min(_NEIGHBOR_COUNT, len(points))
    _, indices = KDTree(points).query(points, np.arange(neighbor_count) + 1)
    offsets = points[indices]
    offsets -= offsets.mean(axis=1, keepdims=True)
    variances, directions = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets / neighbor_count)
    return _Neighborhoods(indices, np.sqrt(variances.clip(0)), directions)
