"""Display of a volume as a point cloud in an Open3D window."""

import os
import sys
from typing import Any

import numpy as np
from matplotlib import colormaps

from deep_forest_core.errors import InputError, LimitExceededError, OutputError, require_extra
from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer.analysis.structure import ForestStructure
from deep_forest_infer.export.source import ExportSource

MAX_POINT_COUNT = 20_000_000
WINDOW_SIZE_PX = (1280, 800)
INITIAL_VIEW_DIRECTION = (0.4, -0.8, 0.5)  # From the scene towards the camera.
COLORMAP_START = 0.2  # The darkest part of the colormap is unused.
AMBIENT_LIGHT = 0.45
UNKNOWN_COLOR = (0.65, 0.65, 0.65)


def compute_colored_points(volume: TiledVolume, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute a point for each voxel whose occupancy exceeds `threshold`.

    Returns:
        The (n, 3) positions in metres and the (n, 3) RGB colours from 0 to 1. The positions are
        relative to the grid's origin, because OpenGL's float32 cannot resolve UTM coordinates.
        The colour encodes height, and darkens with the vegetation above the point.

    Raises:
        InputError: No voxel exceeds `threshold`.
        LimitExceededError: More than `MAX_POINT_COUNT` voxels do.
    """
    tile_positions, tile_transmittances = [], []
    point_count = 0
    for tile in volume.tiles:
        grid = tile.grid
        is_occupied = tile.occupancy > threshold
        z, y, x = np.nonzero(is_occupied)
        point_count += len(z)
        if point_count > MAX_POINT_COUNT:
            raise LimitExceededError(
                f"more than {MAX_POINT_COUNT:,} voxels are occupied; export a .laz file instead"
            )
        occupied_counts_from_top = is_occupied[::-1].cumsum(0, dtype=np.uint16)[::-1]
        tile_positions.append(np.column_stack([grid.x[x], grid.y[y], grid.heights[z]]))
        tile_transmittances.append(np.exp(occupied_counts_from_top[z, y, x] * -grid.voxel))
    if not point_count:
        raise InputError(f"no voxel has an occupancy above the threshold of {threshold:g}")
    positions = np.concatenate(tile_positions) - volume.grid.origin
    heights = positions[:, 2]
    colors = colormaps["viridis"](COLORMAP_START + (1 - COLORMAP_START) * heights / heights.max())
    brightness = AMBIENT_LIGHT + (1 - AMBIENT_LIGHT) * np.concatenate(tile_transmittances)
    return positions, colors[:, :3] * brightness[:, None]


def compute_unknown_points(structure: ForestStructure) -> np.ndarray:
    """Return an (n, 3) position, relative to the grid's origin, for each unknown column.

    It lies on the ground, or at the bottom of the grid if the ground is unknown too.
    """
    grid = structure.grid
    y, x = np.nonzero(structure.unknown_mask)
    z = np.nan_to_num(structure.ground[y, x], nan=grid.origin[2])
    return np.asarray(np.column_stack([grid.x[x], grid.y[y], z]) - grid.origin)


def build_point_cloud(source: ExportSource, threshold: float) -> Any:
    """Return the occupied voxels and the unknown columns as an `open3d.geometry.PointCloud`.

    Raises:
        MissingDependencyError: The `view` extra is not installed.
    """
    with require_extra("view"):
        import open3d
    positions, colors = compute_colored_points(source.volume, threshold)
    unknown_positions = compute_unknown_points(source.structure)
    positions = np.concatenate([positions, unknown_positions])
    colors = np.concatenate([colors, np.broadcast_to(UNKNOWN_COLOR, unknown_positions.shape)])
    point_cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(positions))
    point_cloud.colors = open3d.utility.Vector3dVector(colors)
    return point_cloud


def show_point_cloud(point_cloud: Any) -> None:
    """Show an Open3D point cloud in a window, and block until the user closes it.

    Raises:
        OutputError: There is no display, or the window cannot be created.
    """
    import open3d

    window = open3d.visualization.Visualizer()
    # Without a display, Open3D would render off screen and never return.
    has_display = sys.platform != "linux" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    if not (has_display and window.create_window("Deep Forest", *WINDOW_SIZE_PX)):
        raise OutputError("Open3D could not open a window; open report.html in a browser instead")
    window.add_geometry(point_cloud)
    view_control = window.get_view_control()
    view_control.set_front(INITIAL_VIEW_DIRECTION)
    view_control.set_up((0, 0, 1))
    window.run()
    window.destroy_window()
