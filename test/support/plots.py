"""Synthetic volumes of forest plots, with known content."""

from dataclasses import replace

import numpy as np

from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume

UTM_ORIGIN = np.array([450_100.0, 5_353_200.0, 420.0])
VOXEL_SIZE_M = 0.5
# Voxel centres relative to the grid's origin: two of a tree, a bush, and one in an unknown column.
CROWN_POSITION = (2.25, 8.25, 6.25)
TRUNK_POSITION = (2.25, 8.25, 3.25)
BUSH_POSITION = (14.75, 1.25, 1.75)
UNKNOWN_POSITION = (18.25, 9.25, 4.25)
GROUND_OFFSET_M = 1.1
# A file name that breaks a page unless it is escaped.
MARKUP_NAME = "<img src=x onerror=alert(1)>$title {{ 7 * 7 }} &amp; '\" <!--<script>"


def get_voxel_index(position):
    return tuple((np.array(position[::-1]) / VOXEL_SIZE_M).astype(int))


def create_plot_volume(origin=UTM_ORIGIN, crs="EPSG:32633"):
    """Return a volume of three occupied voxels, with no rotational or mirror symmetry."""
    grid = MetricGrid(tuple(origin.tolist()), (16, 20, 40), VOXEL_SIZE_M)
    occupancy = np.zeros(grid.shape, np.float32)
    canopy_height = np.zeros(grid.shape[1:], np.float32)
    for position, value in ((TRUNK_POSITION, 0.75), (CROWN_POSITION, 1), (BUSH_POSITION, 0.625)):
        z, y, x = get_voxel_index(position)
        occupancy[z, y, x] = value
        canopy_height[y, x] = position[2] - GROUND_OFFSET_M
    _, y, x = get_voxel_index(UNKNOWN_POSITION)
    occupancy[:, y, x] = canopy_height[y, x] = np.nan
    return Volume(
        grid,
        occupancy,
        views=np.where(np.isnan(occupancy), 0, 9).astype(np.uint16),
        attributes={"crs": crs} if crs else {},
        seen=0 * occupancy + 2,
        plant_area_density=4 * occupancy,
        ground=np.where(np.isnan(canopy_height), np.nan, origin[2] + GROUND_OFFSET_M),
        canopy_height=canopy_height,
    )


def add_lake(volume, row_count):
    """Return `volume` with its first rows photographed but unknown. They keep their ground."""
    arrays = {}
    for name in ("occupancy", "seen", "plant_area_density", "canopy_height"):
        arrays[name] = getattr(volume, name).copy()
        arrays[name][..., :row_count, :] = np.nan
    return replace(volume, **arrays)


def shift_volume(volume, shift):
    """Return `volume` with its grid and its ground translated by (x, y, z) metres."""
    grid = replace(volume.grid, origin=tuple(np.add(volume.grid.origin, shift).tolist()))
    return replace(volume, grid=grid, ground=volume.ground + shift[2])
