"""Focal planes over a volume's footprint, rendered as small JPEG images for the report."""

import math
from dataclasses import dataclass, replace
from typing import override

import cv2
import numpy as np

from deep_forest_core.compute.spill_store import release_pages
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.constants import RGB_BANDS
from deep_forest_core.flight import Flight, View
from deep_forest_core.grid import MetricGrid
from deep_forest_infer.imaging.rectification import downscale_view
from deep_forest_infer.lightfield.refocus import FocalStack, focal_stack

MAX_PLANE_COUNT = 28
MAX_VIEW_COUNT = 400
IMAGE_SIZE_PX = 400  # Along the longer side.
MIN_CAMERA_DISTANCE_M = 1  # Between the highest plane and the lowest camera.
CONTRAST_QUANTILES = (0.002, 0.998)  # These intensities are mapped to black and white.
CONTRAST_SAMPLE_STRIDE = 8
MIN_INTENSITY_RANGE = 1e-6
JPEG_QUALITY = 80


@dataclass(frozen=True)
class FocalPlaneImage:
    """A focal plane as a north-up JPEG image, and the index of the grid layer that it lies in."""

    layer_index: int
    jpeg_data: bytes


@dataclass(frozen=True)
class _PlaneGrid(MetricGrid):
    """A grid whose plane heights are independent of its pixel size."""

    plane_heights: tuple[float, ...] = ()

    @property
    @override
    def heights(self) -> np.ndarray:
        return np.array(self.plane_heights)


def render_focal_planes(flight: Flight, grid: MetricGrid) -> list[FocalPlaneImage]:
    """Render focal planes at evenly spaced layers of `grid`, from the lowest upwards.

    Args:
        flight: The views, in the frame of `grid`.
        grid: The grid whose footprint each image covers.

    Returns:
        Up to `MAX_PLANE_COUNT` images; none if no layer lies below the cameras.
    """
    max_height = flight.positions[:, 2].min() - MIN_CAMERA_DISTANCE_M
    layer_indices = np.flatnonzero(grid.heights < max_height)
    if not layer_indices.size:
        return []
    layer_indices = layer_indices[:: math.ceil(len(layer_indices) / MAX_PLANE_COUNT)]
    plane_grid = _create_plane_grid(grid, grid.heights[layer_indices])
    views = parallel_map(
        lambda view: _prepare_view(view, plane_grid),
        flight.views[:: math.ceil(len(flight) / MAX_VIEW_COUNT)],
    )
    stack = focal_stack(Flight(views), grid=plane_grid)
    black_level, white_level = _estimate_intensity_range(stack)
    gain = 255 / max(white_level - black_level, MIN_INTENSITY_RANGE)

    def encode_plane(plane_index: int) -> FocalPlaneImage:
        pixels = ((stack.mean[plane_index] - black_level) * gain).clip(0, 255).astype(np.uint8)
        pixels[stack.views[plane_index] == 0] = 255
        _, jpeg_data = cv2.imencode(".jpg", pixels[::-1], (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY))
        return FocalPlaneImage(int(layer_indices[plane_index]), jpeg_data.tobytes())

    return parallel_map(encode_plane, range(len(layer_indices)))


def _create_plane_grid(grid: MetricGrid, heights: np.ndarray) -> _PlaneGrid:
    max_size = max(grid.shape[1:])
    row_count, column_count = (
        max(round(size * IMAGE_SIZE_PX / max_size), 1) for size in grid.shape[1:]
    )
    pixel_size_m = max_size * grid.voxel / IMAGE_SIZE_PX
    shape = len(heights), row_count, column_count
    return _PlaneGrid(grid.origin, shape, pixel_size_m, tuple(heights))


def _prepare_view(view: View, plane_grid: _PlaneGrid) -> View:
    """Downscale a view to the planes' resolution, and keep its BGR bands or its first band."""
    release_pages()
    distance_m = view.position[2] - plane_grid.heights.mean()
    view = downscale_view(view, distance_m / plane_grid.voxel / view.camera.fx)
    has_color = set(RGB_BANDS) <= set(view.bands)
    band_indices = [view.bands.index(name) for name in RGB_BANDS[::-1]] if has_color else [0]
    return replace(view, image=view.image[..., band_indices], bands=())


def _estimate_intensity_range(stack: FocalStack) -> tuple[float, float]:
    sample_slices = np.s_[:, ::CONTRAST_SAMPLE_STRIDE, ::CONTRAST_SAMPLE_STRIDE]
    intensities = stack.mean[sample_slices][stack.views[sample_slices] > 0]
    if not intensities.size:
        return 0, 1
    black_level, white_level = np.quantile(intensities, CONTRAST_QUANTILES).tolist()
    return black_level, white_level
