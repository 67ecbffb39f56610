"""The mapping from the pixels of a reference view to those of its neighbours.

A correction is a (2, 3) matrix. It maps a reference ray (x, y, 1) to the offset of its match in a
neighbour from the position that the poses predict. Both are in units of the focal length.
"""

from typing import Any, NamedTuple

import numpy as np

from deep_forest_core.compute.jit import jit_inline, jit_kernel

MIN_DEPTH_RATIO = 1e-3  # Of a point's depth below a neighbour to its depth below the reference.


class NeighborGeometry(NamedTuple):
    """The mapping from a reference view's pixels to its neighbours', which share its rotation.

    Attributes:
        pixel_to_ray: (3, 3) inverse of the reference's camera matrix.
        baselines: (neighbor, 3) positions relative to the reference, in camera axes and metres.
        corrections: (neighbor, 2, 3).
        camera_matrices: (neighbor, 3, 3).
    """

    pixel_to_ray: np.ndarray
    baselines: np.ndarray
    corrections: np.ndarray
    camera_matrices: np.ndarray


@jit_kernel
def compute_plane_warps(geometry: NeighborGeometry, inverse_depths: np.ndarray) -> np.ndarray:
    """Return (plane, neighbor, 2, 3) maps from reference pixels to neighbour pixels."""
    warps = np.empty((len(inverse_depths), len(geometry.baselines), 2, 3))
    pixel_to_ray = geometry.pixel_to_ray
    for plane in range(len(inverse_depths)):
        for neighbor in range(len(geometry.baselines)):
            for axis in range(3):  # The warp is linear in (column, row, 1).
                ray = pixel_to_ray[0, axis], pixel_to_ray[1, axis], pixel_to_ray[2, axis]
                x, y = project_ray(geometry, neighbor, ray, inverse_depths[plane])
                warps[plane, neighbor, 0, axis], warps[plane, neighbor, 1, axis] = x, y
    return warps


@jit_inline
def project_ray(
    geometry: NeighborGeometry, neighbor: int, ray: Any, inverse_depth: float
) -> tuple[float, float]:
    """Return the neighbour's column and row of the point at `inverse_depth` on a reference ray."""
    baseline = geometry.baselines[neighbor]
    correction = geometry.corrections[neighbor]
    matrix = geometry.camera_matrices[neighbor]
    u, v, w = ray
    scale = 1 / max(1 - inverse_depth * baseline[2], MIN_DEPTH_RATIO)
    x = (u - w * inverse_depth * baseline[0]) * scale
    y = (v - w * inverse_depth * baseline[1]) * scale
    x = x + correction[0, 0] * u + correction[0, 1] * v + correction[0, 2] * w
    y = y + correction[1, 0] * u + correction[1, 1] * v + correction[1, 2] * w
    return matrix[0, 0] * x + matrix[0, 2] * w, matrix[1, 1] * y + matrix[1, 2] * w
