"""Writes GeoTIFF terrain models of a known plane."""

import numpy as np
import rasterio
from rasterio.transform import Affine

NORTH_UP = Affine(2, 0, -60, 0, -2, 60)
SIZE_PX = 60


def compute_plane_height(x, y):
    return 0.4 + 0.02 * x - 0.01 * y


def write_terrain(path, transform=NORTH_UP, offset_m=0, scale=1, tags=None, **profile):
    """Write the plane plus `offset_m`. With `nodata` in `profile`, x > 10 m has no height."""
    rows, columns = np.indices((SIZE_PX, SIZE_PX)) + 0.5
    x, y = (a * columns + b * rows + c for a, b, c in np.reshape(transform, (3, 3))[:2])
    heights = (compute_plane_height(x, y) + offset_m) / scale
    profile = {"dtype": "float32", "count": 1} | profile
    if "nodata" in profile:
        heights[x > 10] = profile["nodata"]
    with rasterio.open(
        path, "w", "GTiff", SIZE_PX, SIZE_PX, transform=transform, **profile
    ) as file:
        file.write(heights.round(0 if scale < 1 else 9).astype(profile["dtype"]), 1)
        file.scales = [scale] * file.count
        file.update_tags(**tags or {})
    return path
