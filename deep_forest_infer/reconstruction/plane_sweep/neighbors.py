"""Selection of the views against which a reference view is matched."""

from typing import NamedTuple

import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_infer.reconstruction.plane_sweep.constants import MAX_NEIGHBOR_COUNT

# Baselines, as fractions of the scene depth. The preferred range gives parallax and still matches.
_MIN_PREFERRED_BASELINE = 0.04
_MAX_PREFERRED_BASELINE = 0.25
# Beyond this baseline views hardly overlap. They are used only to reach _MIN_NEIGHBOR_COUNT.
_MAX_OVERLAPPING_BASELINE = 0.5
_MAX_BASELINE = 1.5
_MIN_NEIGHBOR_COUNT = 8
_MIN_VIEW_SPACING = 0.01  # A view that is closer to an earlier one duplicates it.

# A view's neighbours are final once this many later views exist, provided that enough of the
# neighbours are close. Otherwise the view waits for other strips, up to the end of the flight.
LOOKAHEAD_VIEW_COUNT = 10
_SUFFICIENT_NEIGHBOR_COUNT = 10

# Overlap is sampled on a lattice of the reference view's pixels, at the scene depth.
_LATTICE_SIZE = 8
_MIN_OVERLAP = 0.1


class _Footprint(NamedTuple):
    camera_xy: np.ndarray  # Divided by the scene depth.
    points: np.ndarray  # (point, 4) homogeneous world coordinates of the lattice.
    projection: np.ndarray  # (3, 4), to image coordinates from -0.5 to 0.5.


class NeighborSchedule:
    """Selects each view's neighbours across a flight, as the views arrive.

    Args:
        scene_depth: The flight's typical depth, in metres.
        history_view_count: A finalized view stays a candidate for this many views, and for as
            long as it is the neighbour of an open view.

    Attributes:
        open_neighbors: The best neighbours so far of each view that is not finalized.
    """

    def __init__(self, scene_depth: float, history_view_count: int) -> None:
        self._scene_depth = scene_depth
        self._history_view_count = history_view_count
        self._camera_xy = np.empty((0, 2))
        # For each view, the number of open views that are it or have it as a neighbour.
        self._use_counts = np.empty(0, int)
        self._is_retained = np.empty(0, bool)
        self._footprints: dict[int, _Footprint] = {}
        self._sufficient_indices: set[int] = set()
        self.open_neighbors: dict[int, list[int]] = {}

    @property
    def view_count(self) -> int:
        """The number of added views, which is the index of the next one."""
        return len(self._camera_xy)

    @property
    def retained_indices(self) -> list[int]:
        """The views that may still be matched, or be a neighbour."""
        return list(self._footprints)

    def is_duplicate(self, pose: np.ndarray) -> bool:
        """Return whether an added view has about the same horizontal position as `pose`."""
        distance = self._measure_distances(pose).min(initial=np.inf)
        return bool(distance < _MIN_VIEW_SPACING * self._scene_depth)

    def add_view(self, camera: Camera, pose: np.ndarray) -> dict[int, list[int]]:
        """Add the next downward view, and return the neighbours of the views that it finalizes."""
        new_index = self.view_count
        self._camera_xy = np.vstack([self._camera_xy, pose[:2, 3]])
        self._use_counts = np.append(self._use_counts, 1)
        self._is_retained = np.append(self._is_retained, True)
        self._footprints[new_index] = self._create_footprint(camera, pose)
        self.open_neighbors[new_index] = []
        # Only nearby views enter a Python loop: those in range of a view in range of the new one.
        baselines = self._measure_distances(pose) / self._scene_depth
        indices = np.flatnonzero(self._is_retained & (baselines < 2 * _MAX_BASELINE))
        footprints = [self._footprints[index] for index in indices.tolist()]
        camera_xy = np.array([footprint.camera_xy for footprint in footprints])
        projections = np.array([footprint.projection for footprint in footprints])
        is_in_range = np.linalg.norm(camera_xy - camera_xy[-1], axis=1) < _MAX_BASELINE
        for index in self.open_neighbors.keys() & set(indices[is_in_range].tolist()):
            self._update_neighbors(index, indices, camera_xy, projections)

        final_indices = sorted(
            index for index in self._sufficient_indices if index <= new_index - LOOKAHEAD_VIEW_COUNT
        )
        self._sufficient_indices.difference_update(final_indices)
        final_neighbors = {index: self.open_neighbors.pop(index) for index in final_indices}
        for index, neighbor_indices in final_neighbors.items():
            self._use_counts[[index, *neighbor_indices]] -= 1
        old_count = max(self.view_count - LOOKAHEAD_VIEW_COUNT - self._history_view_count, 0)
        is_expired = (self._is_retained & (self._use_counts == 0))[:old_count]
        for index in np.flatnonzero(is_expired).tolist():
            self._is_retained[index] = False
            del self._footprints[index]
        return final_neighbors

    def _measure_distances(self, pose: np.ndarray) -> np.ndarray:
        """Return the (view,) horizontal distances from `pose`, in metres."""
        return np.asarray(np.hypot(*(self._camera_xy - pose[:2, 3]).T))

    def _create_footprint(self, camera: Camera, pose: np.ndarray) -> _Footprint:
        unit_camera = camera.resize_to(1, 1)
        coordinates = (np.arange(_LATTICE_SIZE) + 0.5) / _LATTICE_SIZE - 0.5
        pixels = np.array([(x, y, 1) for x in coordinates for y in coordinates])
        rays = pixels @ (pose[:3, :3] @ np.linalg.inv(unit_camera.matrix)).T
        points = pose[:3, 3] - rays / rays[:, 2:] * self._scene_depth
        return _Footprint(
            pose[:2, 3] / self._scene_depth,
            np.column_stack([points, np.ones(len(points))]),
            unit_camera.compute_projection(pose),
        )

    def _update_neighbors(
        self, index: int, indices: np.ndarray, camera_xy: np.ndarray, projections: np.ndarray
    ) -> None:
        """Select among the retained views, whose `indices` ascend, those that overlap a view."""
        footprint = self._footprints[index]
        baselines = np.linalg.norm(camera_xy - footprint.camera_xy, axis=1)
        candidates = np.flatnonzero(baselines < _MAX_BASELINE)
        pixels = projections[candidates] @ footprint.points.T
        is_inside = (np.abs(pixels[:, :2]) < 0.5 * pixels[:, 2:]).all(axis=1)
        candidates = candidates[is_inside.mean(axis=1) >= _MIN_OVERLAP]
        reference = int(np.searchsorted(indices[candidates], index))
        selected = candidates[select_neighbors(camera_xy[candidates], reference)]
        self._use_counts[self.open_neighbors[index]] -= 1
        self._use_counts[indices[selected]] += 1
        self.open_neighbors[index] = indices[selected].tolist()
        if (baselines[selected] < _MAX_OVERLAPPING_BASELINE).sum() >= _SUFFICIENT_NEIGHBOR_COUNT:
            self._sufficient_indices.add(index)


def select_neighbors(camera_xy: np.ndarray, reference_index: int) -> np.ndarray:
    """Select the nearest views that have enough parallax, or an even subset if there are many.

    Args:
        camera_xy: (view, 2) horizontal camera positions, divided by the scene depth.
        reference_index: The view to select neighbours for.

    Returns:
        Up to `MAX_NEIGHBOR_COUNT` distinct indices of other views, nearest first.
    """
    # Rounding keeps a millimetre from deciding between the equidistant views of a regular grid.
    baselines = np.linalg.norm(camera_xy - camera_xy[reference_index], axis=1).round(2)
    candidates = np.argsort(baselines, kind="stable")
    candidates = candidates[candidates != reference_index]
    preferred_start, preferred_stop, overlapping_count, in_range_count = np.searchsorted(
        baselines[candidates],
        [
            _MIN_PREFERRED_BASELINE,
            _MAX_PREFERRED_BASELINE,
            _MAX_OVERLAPPING_BASELINE,
            _MAX_BASELINE,
        ],
    )
    candidates = candidates[: max(overlapping_count, min(in_range_count, _MIN_NEIGHBOR_COUNT))]
    start = max(min(preferred_start, len(candidates) - MAX_NEIGHBOR_COUNT), 0)
    stop = max(preferred_stop, preferred_start + MAX_NEIGHBOR_COUNT)
    candidates = candidates[start:stop]
    subset = np.linspace(0, len(candidates) - 1, min(len(candidates), MAX_NEIGHBOR_COUNT))
    return np.asarray(candidates[subset.astype(int)])
