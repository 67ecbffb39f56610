"""Finds the views of a long flight that can show a tile, without a Python loop over all views."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_core.grid import Bounds
from deep_forest_infer.imaging.rectification import MAX_OFF_NADIR_DEG, is_near_nadir

_MAX_SLOPE = math.tan(math.radians(MAX_OFF_NADIR_DEG))  # No flatter ray is ever used.
_TOLERANCE_M = 1e-3  # Rounding then cannot omit a view that an exact test would accept.


class PosedCamera(Protocol):
    """A `View` or a `ViewDepth`."""

    @property
    def camera(self) -> Camera:
        """The intrinsics."""

    @property
    def pose(self) -> np.ndarray:
        """The (4, 4) camera-to-world matrix."""


class FrustumIndex[Item: PosedCamera]:
    """The horizontal extents of the frustums of downward `views`."""

    def __init__(self, views: Sequence[Item]) -> None:
        self._views = views
        self._positions = np.array([view.pose[:3, 3] for view in views])
        self._slopes = np.array([_compute_slope_range(view) for view in views])

    def select_views(self, bounds: Bounds) -> list[Item]:
        """Return, in order, the views whose frustum's bounding box reaches the columns of `bounds`.

        Each frustum ends at the bottom of `bounds`.
        """
        minimum, maximum = bounds.pad_by(_TOLERANCE_M).to_array()
        depths = (self._positions[:, 2:] - minimum[2]).clip(0)
        low, high = self._positions[:, :2] + self._slopes.swapaxes(0, 1) * depths
        is_selected = ((low <= maximum[:2]) & (high >= minimum[:2])).all(axis=1)
        return [self._views[index] for index in np.flatnonzero(is_selected).tolist()]


def _compute_slope_range(view: PosedCamera) -> np.ndarray:
    """Return the (2, 2) lowest and highest x and y of the frustum at 1 m, and of its apex."""
    if not is_near_nadir(view.camera, view.pose):
        return np.array([[-_MAX_SLOPE] * 2, [_MAX_SLOPE] * 2])
    rays = view.camera.compute_corner_rays(view.pose[:3, :3])
    slopes = rays[:, :2] / -rays[:, 2:]
    return np.array([slopes.min(axis=0, initial=0), slopes.max(axis=0, initial=0)])
