"""The normalized focal stacks that the thesis networks read."""

import math
from dataclasses import dataclass, replace

import numpy as np

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.constants import RGB_BANDS
from deep_forest_core.errors import InputError, OptionError
from deep_forest_core.flight import Flight, View
from deep_forest_core.grid import FrustumGrid, MetricGrid
from deep_forest_core.io.images import normalize_image
from deep_forest_core.slabs import get_slab_height, get_slab_index
from deep_forest_infer.lightfield.refocus import focal_stack
from deep_forest_infer.model.base import HeightRangeEstimator
from deep_forest_infer.model.thesis.spec import (
    GREY_BANDS,
    SLAB_STEP,
    VEGETATION_BANDS,
    ThesisModelSpec,
)
from deep_forest_infer.nir.bands import find_nir_band_index, get_ndvi_band_name, ndvi, with_nir

# The central 448 of the thesis's 512 pixels: its scored 440, rounded up for four poolings.
STACK_CAMERA = Camera.from_fov(512, 512, 50).crop_margins(32, 32)
CODE_MEAN = 128  # The code of the views' mean.
CODE_STD = 48  # The number of codes in one standard deviation.

_NDVI_STD = 0.15
_PLANE_BATCH_SIZE = 128  # Limits the memory of the float32 planes.
_MIN_CAMERA_CLEARANCE_M = 2.0  # The slabs end this far below the camera.
_PIXEL_SAMPLE_STRIDE = 8


@dataclass(frozen=True, eq=False)
class NormalizedFocalStack:
    """Level focal planes as a camera that looks straight down sees them.

    Attributes:
        position: (3,) position of that camera, in metres and rounded to millimetres.
        planes: (plane,) ascending slab indices.
        bands: The band names.
        values: (plane, row, column, band) uint8, scaled by `CODE_MEAN` and `CODE_STD`.
        view_counts: (plane, row, column) uint16, the number of views in each mean.
    """

    position: np.ndarray
    planes: np.ndarray
    bands: tuple[str, ...]
    values: np.ndarray
    view_counts: np.ndarray

    def get_frustum(self, planes: np.ndarray) -> FrustumGrid:
        """Return the camera's grid at these slab indices."""
        return _create_frustum(self.position, planes)

    def get_plane_indices(self, planes: np.ndarray) -> np.ndarray:
        """Return the indices into `values` of these slab indices, in the same shape."""
        return np.searchsorted(self.planes, planes)


def build_stack_for_grid(
    flight: Flight,
    architecture: ThesisModelSpec,
    requested_grid: MetricGrid | None = None,
    *,
    estimate_height_range: HeightRangeEstimator | None = None,
) -> NormalizedFocalStack:
    """Build the stack for every fifth slab of a height range, or for the layers of v4.

    Args:
        flight: The posed views.
        architecture: The network that will read the stack.
        requested_grid: The grid whose heights are to be covered.
        estimate_height_range: Provides the heights if `requested_grid` is None.

    Raises:
        InputError: The flight lacks the required bands.
        OptionError: `requested_grid` lies outside the central view's frustum.
    """
    flight = _select_source_bands(flight.convert_to_z_up(), architecture.bands)
    if architecture.layers:
        return build_stack_for_slabs(flight, architecture, np.array(architecture.layers))
    position = flight.find_central_view().position
    if requested_grid is not None:
        _check_grid_in_frustum(position, requested_grid)
        bottom, top = requested_grid.heights[[0, -1]]
    elif estimate_height_range is not None:
        bottom, top = estimate_height_range(flight)
    else:
        raise TypeError("either requested_grid or estimate_height_range is required")
    top = max(min(top, position[2] - _MIN_CAMERA_CLEARANCE_M), bottom)
    first_step, last_step = get_slab_index(np.array([bottom, top])) / SLAB_STEP
    slabs = SLAB_STEP * np.arange(math.floor(first_step), math.ceil(last_step) + 1)
    return build_stack_for_slabs(flight, architecture, slabs)


def build_stack_for_slabs(
    flight: Flight, architecture: ThesisModelSpec, slabs: np.ndarray
) -> NormalizedFocalStack:
    """Build the stack from which `architecture` predicts the (slab,) indices `slabs`.

    Each band is normalized by its mean and standard deviation in the views, so the result does
    not depend on the exposure.

    Raises:
        InputError: The flight lacks the required bands.
    """
    flight = _select_source_bands(flight.convert_to_z_up(), architecture.bands)
    planes = np.unique(architecture.get_input_planes(slabs))
    position = flight.find_central_view().position.round(3)
    encoder = _PlaneEncoder(flight, architecture.bands)
    shape = _create_frustum(position, planes).shape
    values = np.empty((*shape, len(encoder.bands)), np.uint8)
    view_counts = np.empty(shape, np.uint16)
    for start in range(0, len(planes), _PLANE_BATCH_SIZE):
        batch = slice(start, start + _PLANE_BATCH_SIZE)
        focused = focal_stack(flight, grid=_create_frustum(position, planes[batch]))
        view_counts[batch] = focused.views
        encoder.encode_planes(focused.mean, view_counts[batch], values[batch])
    return NormalizedFocalStack(position, planes, encoder.bands, values, view_counts)


def compute_frustum_half_width(position: np.ndarray, z: float) -> float:
    """Return half the width, in metres, of the stack camera's frustum at the height `z`."""
    return float((position[2] - z) * STACK_CAMERA.width / 2 / STACK_CAMERA.fx)


class _PlaneEncoder:
    """Converts a flight's focal planes to the required bands, and normalizes them to bytes."""

    def __init__(self, flight: Flight, required_bands: tuple[str, ...]) -> None:
        self._source_bands = flight.views[0].bands
        self._required_bands = required_bands
        self.bands = required_bands
        pixels = np.concatenate([_sample_pixels(view) for view in flight])
        self._mean = self._convert_bands(pixels.mean(axis=0, dtype=float).astype(np.float32))
        std = self._convert_bands(pixels).std(axis=0, dtype=float)
        if required_bands == VEGETATION_BANDS:  # The names show whether the NIR is synthetic.
            self.bands = ("red", self._source_bands[1], get_ndvi_band_name(self._source_bands))
            std[VEGETATION_BANDS.index("ndvi")] = _NDVI_STD
        self._gain = (CODE_STD / np.maximum(std, 1e-6)).astype(np.float32)

    def encode_planes(self, means: np.ndarray, view_counts: np.ndarray, output: np.ndarray) -> None:
        """Write the codes of `means` to `output`. A sample without views gets `CODE_MEAN`."""

        def encode_plane(index: int) -> None:
            deviations = (self._convert_bands(means[index]) - self._mean) * self._gain
            deviations[view_counts[index] == 0] = 0
            output[index] = (deviations + (CODE_MEAN + 0.5)).clip(0, 255)

        parallel_map(encode_plane, range(len(means)))

    def _convert_bands(self, values: np.ndarray) -> np.ndarray:
        if self._required_bands == VEGETATION_BANDS:
            return np.concatenate([values, ndvi(values, self._source_bands)[..., None]], axis=-1)
        if self._required_bands == GREY_BANDS:
            return np.asarray(values.mean(axis=-1, keepdims=True))
        # A single band is repeated for red, green and blue.
        return np.broadcast_to(values, (*values.shape[:-1], len(self._required_bands)))


def _check_grid_in_frustum(position: np.ndarray, grid: MetricGrid) -> None:
    minimum, maximum = grid.bounds.to_array()
    lateral_offset = np.abs(position.clip(minimum, maximum) - position)[:2].max()
    is_too_high = minimum[2] > position[2] - _MIN_CAMERA_CLEARANCE_M
    if is_too_high or lateral_offset >= compute_frustum_half_width(position, minimum[2]):
        raise OptionError(
            "the thesis networks map only the frustum below the central view, at "
            f"{', '.join(f'{value:.1f}' for value in position)}, and the bounds lie outside it"
        )


def _create_frustum(position: np.ndarray, planes: np.ndarray) -> FrustumGrid:
    return FrustumGrid(STACK_CAMERA, create_pose(NADIR_ROTATION, position), get_slab_height(planes))


def _select_source_bands(flight: Flight, required_bands: tuple[str, ...]) -> Flight:
    """Return the flight with only the bands that `required_bands` are computed from."""
    if required_bands == VEGETATION_BANDS:
        flight = with_nir(flight)
        bands = flight.views[0].bands
        nir_index = find_nir_band_index(bands)
        if "red" not in bands or nir_index is None:
            raise InputError(f"this model needs a red band, got {bands}")
        indices = [bands.index("red"), nir_index]
    else:
        bands = flight.views[0].bands
        if len(bands) > 1 and bands[:3] != RGB_BANDS:
            raise InputError(f"this model needs red, green and blue, or one band, got {bands}")
        indices = list(range(min(len(bands), len(RGB_BANDS))))
    if indices == list(range(len(bands))):
        return flight
    names = tuple(bands[index] for index in indices)
    views = [replace(view, image=view.image[..., indices], bands=names) for view in flight]
    return replace(flight, views=views)


def _sample_pixels(view: View) -> np.ndarray:
    """Return a regular (pixel, band) float32 sample of the view's valid pixels."""
    lattice = np.s_[::_PIXEL_SAMPLE_STRIDE, ::_PIXEL_SAMPLE_STRIDE]
    pixels = normalize_image(view.image[lattice])
    return pixels.reshape(-1, pixels.shape[2]) if view.mask is None else pixels[view.mask[lattice]]
