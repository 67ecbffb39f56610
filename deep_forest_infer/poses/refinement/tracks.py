"""Joins the correspondences of image pairs into tracks, which each observe one point."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import coo_matrix, csgraph

from deep_forest_infer.poses.refinement.keypoint_matching import MatchGraph

# Tracks are spread over a lattice of cells in each view, because the shutter varies over the rows.
_CELL_SIZE = 0.25  # In normalized image coordinates.
_MAX_TRACKS_PER_CELL = 20


class Observations(NamedTuple):
    """Keypoints with their views and points.

    Attributes:
        view_indices: (observation,) indices into one group's views.
        point_indices: (observation,), without gaps.
        coordinates: (2, observation) normalized image coordinates.
    """

    view_indices: np.ndarray
    point_indices: np.ndarray
    coordinates: np.ndarray

    def select_subset(self, is_selected: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the selected observations whose point keeps two, and those points' old indices."""
        counts = np.bincount(self.point_indices, is_selected)
        is_kept = is_selected & (counts[self.point_indices] > 1)
        old_indices, new_indices = np.unique(self.point_indices[is_kept], return_inverse=True)
        subset = type(self)(self.view_indices[is_kept], new_indices, self.coordinates[:, is_kept])
        return subset, old_indices


def build_observations(graph: MatchGraph, view_indices: Sequence[int]) -> Observations:
    """Return the longest consistent tracks of one connected group, whose `view_indices` ascend."""
    stride = max(len(graph.keypoints[index].rays) for index in view_indices)
    members = set(view_indices)
    edges = np.vstack(
        [
            matches + stride * np.array(pair)
            for pair, matches in graph.correspondences.items()
            if pair[0] in members
        ]
    )
    nodes, endpoints = np.unique(edges, return_inverse=True)
    adjacency = coo_matrix(
        (np.ones(len(edges)), tuple(endpoints.reshape(-1, 2).T)), (len(nodes),) * 2
    )
    track_count, tracks = csgraph.connected_components(adjacency, directed=False)
    views = np.searchsorted(view_indices, nodes // stride)
    rays = [graph.keypoints[index].rays for index in view_indices]
    first_rows = np.cumsum([0, *map(len, rays)])
    coordinates = np.concatenate(rays)[first_rows[views] + nodes % stride]

    lengths = np.bincount(tracks)
    distinct_view_counts = np.bincount(np.unique(tracks * len(rays) + views) // len(rays))
    is_consistent = lengths == distinct_view_counts
    # Keypoints are sorted across the image, so tracks of equal length are shuffled.
    priorities = is_consistent * lengths + np.random.default_rng(0).random(track_count)
    cell_keys = np.column_stack([views, coordinates // _CELL_SIZE])
    cells = np.unique(cell_keys, axis=0, return_inverse=True)[1].ravel()
    order = np.lexsort((-priorities[tracks], cells))
    ranks = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    is_needed = np.isin(tracks, tracks[order[ranks < _MAX_TRACKS_PER_CELL]])
    observations = Observations(views, tracks, coordinates.T)
    return observations.select_subset(is_needed & is_consistent[tracks])[0]
