"""The record layout that all models share for the `evidence` point cloud.

A cloud is a structured (plane, sample) array, with one point for each sample of a level grid.
"""

from collections.abc import Sequence

import numpy as np

from deep_forest_core.errors import ModelError
from deep_forest_core.frames import Z_FLIPPED_FRAME, WorldFrame
from deep_forest_core.grid import Grid

_COMMON_FIELDS = [("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("views", "<u2")]
_COMMON_DTYPE = np.dtype(_COMMON_FIELDS)


def pack_points(
    grid: Grid,
    view_counts: np.ndarray,
    payload: np.ndarray,
    fields: Sequence[tuple[str, str]],
    *,
    is_z_flipped: bool,
) -> np.ndarray:
    """Return one point for each sample of `grid`.

    Args:
        grid: A metric grid, or the frustum of a camera that looks straight down.
        view_counts: (plane, row, column) uint16.
        payload: (plane, row, column, byte) uint8, the bytes of `fields`.
        fields: The name and the dtype of each of the model's fields.
        is_z_flipped: Negate y and z, which restores the axes of poses whose z points down.
    """
    points = np.empty(grid.shape, _create_packed_dtype(payload.shape[3]))
    sign = -1 if is_z_flipped else 1
    rows = np.arange(grid.shape[1])[:, None]
    columns = np.arange(grid.shape[2])
    for plane, transform in zip(points, grid.compute_plane_transforms(), strict=True):
        # The planes are level and aligned with the axes, so x and y are separable.
        (x_step, _, x), (_, y_step, y), (_, _, z), _ = transform / transform[3, 2]
        plane["x"] = x + x_step * columns
        plane["y"] = sign * (y + y_step * rows)
        plane["z"] = sign * z
    points["views"] = view_counts
    points["payload"] = payload
    return points.view(np.dtype([*_COMMON_FIELDS, *fields])).reshape(len(points), -1)


def get_payload_fields(points: np.ndarray) -> tuple[str, ...]:
    """Return the names of the model's fields; empty if the common fields are missing."""
    names = points.dtype.names or ()
    common_count = len(_COMMON_FIELDS)
    return names[common_count:] if names[:common_count] == _COMMON_DTYPE.names else ()


def unpack_points(points: np.ndarray) -> np.ndarray:
    """Return a view of `points` in which the model's fields are one byte array, `payload`."""
    return points.view(_create_packed_dtype(points.itemsize - _COMMON_DTYPE.itemsize))


def get_point_position(point: np.ndarray, *, is_z_flipped: bool = False) -> np.ndarray:
    """Return the (3,) float64 position of one record, with y and z negated if `is_z_flipped`."""
    sign = -1 if is_z_flipped else 1
    return np.array([point["x"], sign * point["y"], sign * point["z"]], dtype=float)


def compose_decoded_frame(georeference: WorldFrame, *, is_z_flipped: bool) -> WorldFrame:
    """Return the frame of a decoded input."""
    return georeference.compose_with(Z_FLIPPED_FRAME) if is_z_flipped else georeference


def create_field_mismatch_error(model_name: str, expected: str, points: np.ndarray) -> ModelError:
    """Return the error for a cloud that is not the `expected` input of the model."""
    return ModelError(
        f"model {model_name!r} requires {expected}, but received a cloud with the fields "
        f"{', '.join(points.dtype.names or ())}; run light_field and occupancy from the same "
        "release, with the same model parameter"
    )


def _create_packed_dtype(payload_bytes: int) -> np.dtype[np.void]:
    return np.dtype([*_COMMON_FIELDS, ("payload", "u1", (payload_bytes,))])
