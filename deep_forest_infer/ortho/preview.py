"""A small orthophoto in memory, for the report."""

import numpy as np

from deep_forest_core.flight import Flight
from deep_forest_core.io.geotiff import RasterGrid
from deep_forest_core.io.images import quantize_image
from deep_forest_infer.ortho.colors import convert_to_rgba, select_display_bands
from deep_forest_infer.ortho.geometry import SceneGeometry
from deep_forest_infer.ortho.renderer import OrthoRenderer, estimate_ground_sample_distance


def render_ortho_preview(
    flight: Flight, geometry: SceneGeometry, *, max_size_px: int = 1024
) -> np.ndarray:
    """Render the canopy over the footprint of a volume, north up.

    Args:
        flight: The calibrated flight, in the volume's frame.
        geometry: The volume's geometry.
        max_size_px: The longer side, unless the views have less detail.

    Returns:
        (row, column, 4) uint8 red, green, blue and alpha.

    Raises:
        InsufficientCoverageError: The cameras are below the surface.
    """
    extent_m = max(geometry.grid.bounds.size[:2])
    size_px = min(max_size_px, extent_m // estimate_ground_sample_distance(flight, geometry) + 1)
    grid = RasterGrid.from_columns(geometry.grid, extent_m / size_px)
    first_view = flight.views[0]
    display_bands = select_display_bands(first_view.bands)
    values = np.zeros((*grid.shape, len(display_bands)), first_view.image.dtype)
    is_valid = np.zeros(grid.shape, bool)
    for window, pixels in OrthoRenderer(flight, geometry, grid).iterate_windows():
        values[window] = quantize_image(pixels.values[..., display_bands], values.dtype)
        is_valid[window] = pixels.is_valid
    return convert_to_rgba(values, is_valid)
