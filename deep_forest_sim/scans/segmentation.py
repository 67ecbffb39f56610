"""Division of a scan into single trees, with heights above the ground."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from deep_forest_core.errors import InputError, prefix_errors
from deep_forest_sim.scans.reading import (
    CELL_SIZE_M,
    MAX_SCAN_FILE_COUNT,
    UNIT_HINT,
    Scan,
    compute_sha256,
    read_scan,
    thin_points,
)

MIN_TREE_HEIGHT_M = 2.0
MAX_TREE_HEIGHT_M = 70.0
MIN_TREE_POINT_COUNT = 30
_MIN_SCAN_WIDTH_M = 0.5
# A point is noise if its second nearest neighbour is further away than this.
_MAX_NEIGHBOR_DISTANCE_M = 2.0
# A scan is a plot if its lowest points, or all of its points, are wider than those of a tree.
_BASE_HEIGHT_M = 1.5
_MAX_BASE_WIDTH_M = 7.0
_MAX_CROWN_WIDTH_M = 40.0
_RASTER_CELL_SIZE_M = 0.5
# Without classified ground, every window of this side must contain the ground or a stem base.
_GROUND_WINDOW_CELLS = 19
# Lower points of a plot are ground, whatever their class.
_GROUND_CLEARANCE_M = 0.3
# A tree top is the highest point within a radius of this offset plus a fraction of its height.
_TOP_RADIUS_OFFSET_M = 1.0
_TOP_RADIUS_PER_HEIGHT = 0.05


@dataclass(frozen=True, eq=False)
class ScannedTree:
    """The evenly thinned points of one tree.

    Attributes:
        points: (point, 3) positions in metres, with the base of the tree at the origin.
        spacing: The side of the cell that each point represents, in metres.
    """

    points: np.ndarray
    spacing: float

    @property
    def height(self) -> float:
        """The height of the highest point, in metres."""
        return float(self.points[:, 2].max())


@lru_cache(MAX_SCAN_FILE_COUNT)
def read_scanned_trees(path: Path, expected_sha256: str) -> tuple[ScannedTree, ...]:
    """Read and cache the trees of a LAS or LAZ file.

    Raises:
        DeepForestError: The file is missing, has another digest or is not a usable scan.
    """
    sha256 = compute_sha256(path)
    with prefix_errors(path):
        if sha256 != expected_sha256:
            raise InputError(
                f"the scan has changed: its SHA-256 is {sha256}, expected {expected_sha256}"
            )
        return segment_trees(read_scan(path))


def segment_trees(scan: Scan) -> tuple[ScannedTree, ...]:
    """Return the single tree of `scan`, or one tree for each tree top of a plot.

    Raises:
        InputError: The scan contains no tree of a plausible size.
    """
    points, spacing = _remove_noise(scan.vegetation)
    if _compute_width(points) < _MIN_SCAN_WIDTH_M:
        raise InputError(
            f"the scan's vegetation is less than {_MIN_SCAN_WIDTH_M} m wide, or consists of "
            f"isolated points; {UNIT_HINT}"
        )
    is_plot = (
        _compute_width(_select_base(points)) > _MAX_BASE_WIDTH_M
        or _compute_width(points) > _MAX_CROWN_WIDTH_M
    )
    if len(scan.ground):
        _, indices = KDTree(scan.ground[:, :2]).query(points[:, :2])
        points[:, 2] -= scan.ground[indices, 2]
        # An airborne scan of a plot may have no stem bases.
        is_plot = is_plot or bool(points[:, 2].min() > _BASE_HEIGHT_M)
    elif is_plot:
        points[:, 2] -= _estimate_ground_heights(points)
    else:
        points[:, 2] -= points[:, 2].min()
    height = points[:, 2].max()
    if not MIN_TREE_HEIGHT_M + _GROUND_CLEARANCE_M <= height <= MAX_TREE_HEIGHT_M:
        raise InputError(
            f"the scan's vegetation is {height:.1f} m tall, expected "
            f"{MIN_TREE_HEIGHT_M + _GROUND_CLEARANCE_M:g} to {MAX_TREE_HEIGHT_M:g} m; {UNIT_HINT}"
        )
    segments = _split_plot(points) if is_plot else [points[points[:, 2] >= 0]]
    trees = tuple(
        ScannedTree(segment - (*np.median(_select_base(segment)[:, :2], axis=0), 0), spacing)
        for segment in segments
        if len(segment) >= MIN_TREE_POINT_COUNT
    )
    if not trees:
        raise InputError(f"no tree of the scan has the minimum of {MIN_TREE_POINT_COUNT} points")
    return trees


def _remove_noise(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Drop isolated points, and thin a sparse scan further. Return the points and their spacing."""
    distances = KDTree(points).query(points, k=[3])[0][:, 0]
    is_connected = distances < _MAX_NEIGHBOR_DISTANCE_M
    if not is_connected.any():
        return points[:0], CELL_SIZE_M
    spacing = max(CELL_SIZE_M, float(np.median(distances[is_connected])))
    return thin_points(points[is_connected], spacing), spacing


def _select_base(points: np.ndarray) -> np.ndarray:
    return np.asarray(points[points[:, 2] < points[:, 2].min() + _BASE_HEIGHT_M])


def _compute_width(points: np.ndarray) -> float:
    return float(np.ptp(points[:, :2], axis=0).max()) if len(points) else 0.0


def _rasterize_maximum(points: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (x, y) maximum of the (point,) `values`, and the (2, point) cell indices."""
    cells = ((points[:, :2] - points[:, :2].min(axis=0)) / _RASTER_CELL_SIZE_M).astype(int).T
    raster = np.full(cells.max(axis=1) + 1, -np.inf)
    np.maximum.at(raster, tuple(cells), values)
    return raster, cells


def _estimate_ground_heights(points: np.ndarray) -> np.ndarray:
    """Return the (point,) morphological opening of the lowest points, which preserves a slope."""
    negated_minimum, cells = _rasterize_maximum(points, -points[:, 2])
    return np.asarray(ndimage.grey_opening(-negated_minimum, _GROUND_WINDOW_CELLS)[tuple(cells)])


def _split_plot(points: np.ndarray) -> list[np.ndarray]:
    """Assign each point above the ground to the horizontally nearest tree top."""
    points = points[points[:, 2] >= _GROUND_CLEARANCE_M] - (0, 0, _GROUND_CLEARANCE_M)
    heights, cells = _rasterize_maximum(points, points[:, 2])
    is_peak = (heights == ndimage.maximum_filter(heights, 3)) & (heights >= MIN_TREE_HEIGHT_M)
    is_peak.flat[heights.argmax()] = True
    peak_heights = heights[is_peak]
    peaks = np.argwhere(is_peak)
    radii = (_TOP_RADIUS_OFFSET_M + _TOP_RADIUS_PER_HEIGHT * peak_heights) / _RASTER_CELL_SIZE_M
    ranks = peak_heights.argsort(kind="stable").argsort()  # Ranks break ties between equal peaks.
    neighborhoods = KDTree(peaks).query_ball_point(peaks, radii)
    is_top = ranks == [ranks[indices].max() for indices in neighborhoods]
    tops = peaks[is_top]
    _, labels = KDTree(tops).query(cells.T)
    # Where the scan shows the stems, a top without one is a part of a neighbouring crown.
    stem_labels = np.unique(labels[points[:, 2] < _BASE_HEIGHT_M])
    if 2 * len(stem_labels) >= len(tops):
        _, labels = KDTree(tops[stem_labels]).query(cells.T)
    return np.split(points[labels.argsort(kind="stable")], np.bincount(labels).cumsum()[:-1])
