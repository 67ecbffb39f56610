"""Detection of gross yaw errors, from the rotation and translation between overlapping images.

Horizontal vectors are complex numbers here, so that a rotation about z is a multiplication.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_matrix, csgraph

from deep_forest_infer.poses.refinement.keypoint_matching import MatchGraph, ViewPair

_MIN_CORRECTION_RAD = np.radians(20)  # Bundle adjustment removes smaller errors.


class _Similarity(NamedTuple):
    """The map `factor * point + translation` from one nadir image to another."""

    factor: complex
    translation: complex


def find_connected_groups(graph: MatchGraph) -> list[list[int]]:
    """Return the view indices of each connected component of two or more views.

    Each list is in the breadth-first order of a spanning tree, so a parent precedes its children.
    """
    tree = _build_spanning_tree(graph)
    _, labels = csgraph.connected_components(tree, directed=False)
    _, first_indices = np.unique(labels, return_index=True)
    roots = first_indices[np.bincount(labels) > 1]
    return [
        csgraph.breadth_first_order(tree, root, directed=False, return_predecessors=False).tolist()
        for root in roots
    ]


def estimate_yaw_corrections(graph: MatchGraph) -> np.ndarray:
    """Return the (view,) rotations about z, in radians, to add to the poses; 0 if below 20°."""
    yaw_corrections = np.zeros(len(graph.poses))
    tree = _build_spanning_tree(graph)
    similarities = {pair: _fit_similarity(graph, pair) for pair in graph.correspondences}
    camera_xy = graph.poses[:, :2, 3] @ (1, 1j)
    for group in find_connected_groups(graph):
        _, parents = csgraph.breadth_first_order(tree, group[0], directed=False)
        for index in group[1:]:
            parent = int(parents[index])
            factor = similarities[min(index, parent), max(index, parent)].factor
            relative_yaw = _suppress_small_angles(np.angle(factor))
            signed_yaw = relative_yaw if index < parent else -relative_yaw
            yaw_corrections[index] = yaw_corrections[parent] + signed_yaw
        # The images now agree with each other. Rotate the whole group so that they translate
        # opposite to the direction of flight.
        members = set(group)
        yaw_votes = [
            np.conj(np.exp(1j * yaw_corrections[second]) * similarity.translation)
            * (camera_xy[first] - camera_xy[second])
            for (first, second), similarity in similarities.items()
            if first in members
        ]
        group_yaw = np.angle(sum(yaw_votes))
        yaw_corrections[group] = _suppress_small_angles(yaw_corrections[group] + group_yaw)
    return yaw_corrections


def _suppress_small_angles(angles: np.ndarray | float) -> np.ndarray:
    """Wrap `angles` to ±π, and zero those below `_MIN_CORRECTION_RAD`."""
    wrapped = np.angle(np.exp(1j * angles))
    return np.where(np.abs(wrapped) > _MIN_CORRECTION_RAD, wrapped, 0)


def _build_spanning_tree(graph: MatchGraph) -> coo_matrix:
    """Return the spanning forest that prefers the pairs with the most correspondences."""
    costs = [1 / len(matches) for matches in graph.correspondences.values()]
    endpoints = np.array(list(graph.correspondences), np.int32).reshape(-1, 2).T
    return csgraph.minimum_spanning_tree(
        coo_matrix((costs, tuple(endpoints)), (len(graph.poses),) * 2)
    )


def _fit_similarity(graph: MatchGraph, pair: ViewPair) -> _Similarity:
    first_points, second_points = (
        (rays[:, :2] / np.abs(rays[:, 2:])) @ (1, 1j) for rays in graph.compute_world_rays(pair)
    )
    design = np.column_stack([first_points, np.ones(len(first_points))])
    return _Similarity(*np.linalg.lstsq(design, second_points)[0])
