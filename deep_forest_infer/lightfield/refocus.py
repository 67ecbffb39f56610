"""Focal stacks on the frustum of one view or on a metric grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.errors import OptionError
from deep_forest_core.flight import Flight, View
from deep_forest_core.grid import FrustumGrid, Grid, MetricGrid
from deep_forest_core.io.netcdf import write_netcdf
from deep_forest_core.io.volume_file import create_coordinates
from deep_forest_infer.imaging.rectification import fill_masked_pixels, is_near_nadir
from deep_forest_infer.lightfield.canvas import (
    create_nadir_canvas,
    rectify_to_canvas,
    render_planes,
    render_through_canvas,
)
from deep_forest_infer.lightfield.default_planes import select_default_heights
from deep_forest_infer.lightfield.stack_buffers import StackBuffers
from deep_forest_infer.lightfield.view_buffer import pack_views
from deep_forest_infer.nir.bands import find_nir_band_index, get_ndvi_band_name, ndvi
from deep_forest_infer.nn import cuda

STACK_FORMAT = "Deep Forest focal stack"
STACK_FORMAT_VERSION = 1
MIN_CUDA_SAMPLES = 10**9  # The CPU renders fewer samples in less time than torch takes to start.


@dataclass(frozen=True, eq=False)
class FocalStack:
    """The mean of a flight's views on horizontal planes. `np.asarray(stack)` gives `mean`.

    Where no view covers a sample, its values and its count are 0.

    Attributes:
        grid: The positions of the samples.
        bands: The band names.
        mean: (plane, row, column, band) float32, from 0 to 1.
        views: (plane, row, column) uint16 number of views that cover each sample.
        variance: The variance between those views, of the shape of `mean`, if it was requested.
        is_calibrated: Whether the bands share one radiometric scale, as NDVI needs.
    """

    grid: Grid
    bands: tuple[str, ...]
    mean: np.ndarray
    views: np.ndarray
    variance: np.ndarray | None
    is_calibrated: bool = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.mean.astype(dtype or self.mean.dtype, copy=bool(copy))

    def save(self, path: str | Path) -> None:
        """Write the stack as NetCDF, with its NDVI if it has a red and a near-infrared band."""
        dimensions: tuple[str, ...]
        if isinstance(self.grid, MetricGrid):
            dimensions = "z", "y", "x"
            dataset = xr.Dataset(coords=create_coordinates(self.grid))
        else:
            dimensions = "plane", "row", "column"
            dataset = xr.Dataset(
                coords={"height": ("plane", self.grid.heights, {"units": "m"})},
                attrs={
                    "camera_matrix": self.grid.camera.matrix.ravel(),
                    "camera_to_world": self.grid.pose.ravel(),
                },
            )
        dataset.coords["band"] = list(self.bands)
        dataset["mean"] = (*dimensions, "band"), self.mean
        dataset["views"] = dimensions, self.views
        if self.variance is not None:
            dataset["variance"] = (*dimensions, "band"), self.variance
        if "red" in self.bands and find_nir_band_index(self.bands) is not None:
            ndvi_name = get_ndvi_band_name(self.bands, is_calibrated=self.is_calibrated)
            dataset[ndvi_name] = dimensions, ndvi(self.mean, self.bands)
        write_netcdf(dataset, Path(path), STACK_FORMAT, STACK_FORMAT_VERSION)


def focal_stack(
    flight: Flight,
    heights: Sequence[float] | np.ndarray | None = None,
    *,
    reference: str | None = None,
    grid: Grid | None = None,
    variance: bool = False,
) -> FocalStack:
    """Refocus a flight: average its views, unweighted, on horizontal planes.

    Args:
        flight: The views. It is converted to a frame with z up.
        heights: The z of each plane, in metres. By default, up to 550 planes span the scene.
        reference: Name of the view whose pixels sample the planes. The default is the central one.
        grid: The samples, as an alternative to `heights` and `reference`.
        variance: Whether to compute the variance between the views too.

    Returns:
        The stack, with the bands of `flight`.

    Raises:
        OptionError: `grid` is combined with `heights` or `reference`, `reference` names no single
            view, or a height is not finite or not below the reference camera.
        InsufficientCoverageError: There are no `heights`, and the views do not show the depth.
        LimitExceededError: The stack would have more than 2 billion values.
    """
    flight = flight.convert_to_z_up()
    if grid is None:
        grid = _create_frustum_grid(flight, heights, reference)
    elif heights is not None or reference is not None:
        raise OptionError("pass either grid, or heights and reference, but not both")
    bands = flight.views[0].bands
    output = StackBuffers.allocate_for_grid(grid, len(bands), with_variance=variance)
    views = parallel_map(lambda view: replace(view, image=fill_masked_pixels(view)), flight)
    sample_count = math.prod(grid.shape) * len(views)
    device = cuda.find_cuda_device() if sample_count >= MIN_CUDA_SAMPLES else None
    if device:
        _render_on_cuda(views, grid, output, device)
    else:
        _render_on_cpu(views, grid, output)
    if isinstance(grid, FrustumGrid) and not is_near_nadir(grid.camera, grid.pose):
        _clear_upward_rays(grid, output)
    return FocalStack(
        grid,
        bands,
        output.mean,
        output.view_counts,
        output.variance if variance else None,
        is_calibrated=all(view.is_calibrated for view in flight),
    )


def compute_view_homographies(views: Sequence[View], grid: Grid) -> np.ndarray:
    """Return the (plane, view, 3, 3) maps from the samples of `grid` to the pixels of `views`."""
    projections = np.concatenate([view.camera.compute_projection(view.pose) for view in views])
    return np.reshape(projections @ grid.compute_plane_transforms(), (-1, len(views), 3, 3))


def _create_frustum_grid(
    flight: Flight, heights: Sequence[float] | np.ndarray | None, reference: str | None
) -> FrustumGrid:
    view = flight.find_central_view() if reference is None else flight.find_view(reference)
    if heights is None:
        heights = select_default_heights(flight, view)
    return FrustumGrid(view.camera, view.pose, np.atleast_1d(np.asarray(heights, float)))


def _render_on_cuda(views: Sequence[View], grid: Grid, output: StackBuffers, device: str) -> None:
    from deep_forest_infer.lightfield import kernel_cuda

    device_views = kernel_cuda.upload_views(views, device)
    kernel_cuda.reduce_planes(device_views, compute_view_homographies(views, grid), *output)


def _render_on_cpu(views: Sequence[View], grid: Grid, output: StackBuffers) -> None:
    if isinstance(grid, FrustumGrid) and (canvas := create_nadir_canvas(grid)):
        views = parallel_map(
            lambda view: rectify_to_canvas(view, canvas), views, description="Rectifying views"
        )
        homographies = compute_view_homographies(views, canvas)
        render_through_canvas(pack_views(views), homographies, canvas, grid, output)
    else:
        render_planes(pack_views(views), compute_view_homographies(views, grid), output)


def _clear_upward_rays(grid: FrustumGrid, output: StackBuffers) -> None:
    """Zero the samples of rays that point upwards, which meet the planes only behind the camera."""
    rows, columns = np.indices(grid.shape[1:])
    column_scale, row_scale, offset = grid.compute_plane_transforms()[0, 3]
    points_upward = column_scale * columns + row_scale * rows + offset <= 0
    for array in output:
        array[:, points_upward] = 0
