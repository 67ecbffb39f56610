"""Rendering of an orthophoto in windows, which join without seams."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from deep_forest_core.compute.spill_store import SpillStore, release_pages
from deep_forest_core.compute.threads import THREAD_COUNT, parallel_map
from deep_forest_core.errors import InsufficientCoverageError
from deep_forest_core.flight import Flight, View
from deep_forest_core.grid import Bounds
from deep_forest_core.io.geotiff import RasterGrid, Window
from deep_forest_core.progress import create_progress_bar
from deep_forest_infer.imaging.rectification import downscale_view
from deep_forest_infer.ortho.blending import (
    NEIGHBORHOOD_SIGMAS_PX,
    BlendedPixels,
    WindowRays,
    blend_canopy,
    blend_floor,
)
from deep_forest_infer.ortho.floor_colors import FloorColorModel
from deep_forest_infer.ortho.geometry import SceneGeometry
from deep_forest_infer.ortho.sampling import MAX_RAY_SLOPE, SurfacePoints, ViewIndex

MAX_WINDOW_SIZE_PX = 512
MAX_WINDOW_SIZE_M = 128.0  # Bounds the memory of the occluders.

_MIN_WINDOW_SIZE_PX = 32
_MAX_CELL_SIZE_PX = 16
_FLOOR_MARGIN_PX = 4 * max(NEIGHBORHOOD_SIGMAS_PX)
# A view is downscaled, against aliasing, if its pixels are smaller than this part of a pixel.
_MIN_SOURCE_PIXEL_RATIO = 0.7
_COLOR_WINDOW_COUNT = 16
_COLOR_RAYS_PER_VIEW = 2_000


def estimate_ground_sample_distance(flight: Flight, geometry: SceneGeometry) -> float:
    """Return the median size of a view's pixel on the surface below it, in metres.

    Raises:
        InsufficientCoverageError: The cameras are not above the surface.
    """
    sizes_m = [
        (view.position[2] - geometry.sample_surface(*view.position[:2, None])[0, 0, 2])
        / view.camera.fx
        for view in flight
    ]
    if not (size_m := float(np.median(sizes_m))) > 0:
        raise InsufficientCoverageError("the cameras are not above the surface of the volume")
    return size_m


class OrthoRenderer:
    """Renders the surface of `geometry` on `grid`, from the views of a calibrated `flight`.

    With `is_floor`, the surface is below the canopy, and the rays of all views are integrated.
    """

    def __init__(
        self, flight: Flight, geometry: SceneGeometry, grid: RasterGrid, *, is_floor: bool = False
    ) -> None:
        self._geometry = geometry
        self._grid = grid
        self._band_count = len(flight.views[0].bands)
        views = flight.views
        factor = estimate_ground_sample_distance(flight, geometry) / grid.pixel_size
        if factor < _MIN_SOURCE_PIXEL_RATIO:
            store = SpillStore()

            def store_downscaled_view(view: View) -> View:
                release_pages()
                return store.store_view(downscale_view(view, factor))

            views = parallel_map(store_downscaled_view, views, description="Downscaling views")
        self._view_index = ViewIndex(views)
        self._cell_size_px = _round_down_to_power_of_two(
            geometry.grid.voxel / grid.pixel_size, 1, _MAX_CELL_SIZE_PX
        )
        self._windows = grid.split_into_windows(
            _round_down_to_power_of_two(
                MAX_WINDOW_SIZE_M / grid.pixel_size, _MIN_WINDOW_SIZE_PX, MAX_WINDOW_SIZE_PX
            )
        )
        self._color_model = self._fit_color_model() if is_floor else None

    def iterate_windows(self) -> Iterator[tuple[Window, BlendedPixels]]:
        """Render and yield the windows that contain photographed columns."""
        windows = list(filter(self._is_photographed, self._windows))
        with create_progress_bar("Rendering windows", len(windows)) as progress_bar:
            for batch in itertools.batched(windows, 2 * THREAD_COUNT):
                yield from zip(batch, parallel_map(self._render_window, batch), strict=True)
                progress_bar.update(len(batch))
                release_pages()

    def _render_window(self, window: Window) -> BlendedPixels:
        margin_px = self._cell_size_px + (_FLOOR_MARGIN_PX if self._color_model else 0)
        rays = self._create_rays(window, margin_px)
        if self._color_model:
            pixels = blend_floor(rays, self._band_count, self._color_model)
        else:
            pixels = blend_canopy(rays, self._band_count)
        inner = tuple(slice(margin_px, margin_px + axis.stop - axis.start) for axis in window)
        # Over an unknown column, such as water, the canopy's orthophoto uses the nearest height.
        geometry = self._geometry
        column_mask = geometry.known_mask if self._color_model else geometry.photographed_mask
        return BlendedPixels(
            pixels.values[inner],
            pixels.is_valid[inner] & self._sample_mask(column_mask, window),
            None if pixels.observed_share is None else pixels.observed_share[inner],
        )

    def _create_rays(self, window: Window, margin_px: int) -> WindowRays:
        """Return the rays of `window`, padded by `margin_px` and to a whole number of cells."""
        cell_size = self._cell_size_px
        axes = [
            np.arange(
                axis.start - margin_px, math.ceil(axis.stop / cell_size) * cell_size + margin_px
            )
            for axis in window
        ]
        cell_axes = [axis.reshape(-1, cell_size).mean(axis=1) for axis in axes]
        pixels, cells = (
            SurfacePoints(self._geometry.sample_surface(*self._grid.convert_to_coordinates(*item)))
            for item in (axes, cell_axes)
        )
        bounds = Bounds.from_points(cells.points).pad_by(cell_size * self._grid.pixel_size)
        views = self._view_index.find_views(bounds)
        reach_m = MAX_RAY_SLOPE * max(self._geometry.grid.bounds.maximum.z - bounds.minimum.z, 0)
        ray_bounds = Bounds.from_points([*bounds.to_array(), *(view.position for view in views)])
        occluders = self._geometry.collect_occluders(
            ray_bounds.intersect_with(bounds.pad_by(reach_m))
        )
        return WindowRays(pixels, cells, views, occluders)

    def _fit_color_model(self) -> FloorColorModel:
        """Fit one model to a sample of rays from the whole flight."""
        known_mask = self._geometry.known_mask
        windows = [item for item in self._windows if self._sample_mask(known_mask, item).any()]
        rng = np.random.default_rng(0)
        values, transmittances = [], []
        for index in rng.permutation(len(windows))[:_COLOR_WINDOW_COUNT]:
            rays = self._create_rays(windows[index], 0)
            cells = rays.cells.points
            is_known = self._geometry.sample_mask(known_mask, cells[0, :, 0], cells[:, 0, 1])
            is_sampled = is_known & (
                rng.random(is_known.shape) * is_known.size < _COLOR_RAYS_PER_VIEW
            )
            if not is_sampled.any():
                continue
            sample = SurfacePoints(cells[is_sampled][None])
            for view in rays.views:
                is_usable = np.isfinite(sample.compute_ray_slopes(view))
                depths = rays.occluders.compute_optical_depths(
                    sample.points[is_usable], view.position
                )
                values.append(sample.sample_view(view)[0][is_usable])
                transmittances.append(np.exp(-depths))
        if not sum(map(len, values)):
            raise InsufficientCoverageError("no view shows a known column of the volume")
        return FloorColorModel.from_rays(np.concatenate(values), np.concatenate(transmittances))

    def _is_photographed(self, window: Window) -> bool:
        return bool(self._sample_mask(self._geometry.photographed_mask, window).any())

    def _sample_mask(self, mask: np.ndarray, window: Window) -> np.ndarray:
        axes = (np.arange(axis.start, axis.stop) for axis in window)
        return self._geometry.sample_mask(mask, *self._grid.convert_to_coordinates(*axes))


def _round_down_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    return int(2 ** math.floor(math.log2(min(max(value, minimum), maximum))))
