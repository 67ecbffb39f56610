"""Passes of the rays through all layers, on the CPU's threads."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from deep_forest_core.compute.threads import get_thread_limit
from deep_forest_infer.reconstruction.volume_fit.constants import (
    CELL_CHANNEL_COUNT,
    COLOR_COUNT,
    COST,
    PIXEL,
    RESIDUAL,
    SAMPLE_LOSS_WEIGHT,
    SMOOTHING_RADIUS,
    TRANSMITTANCE,
    VALIDITY,
)
from deep_forest_infer.reconstruction.volume_fit.kernel_cpu import (
    BAND_ROW_COUNT,
    TraceMode,
    trace_layer,
    update_layer,
)
from deep_forest_infer.reconstruction.volume_fit.layers import LayeredVolume
from deep_forest_infer.reconstruction.volume_fit.rays import RayBuffer

_COLORS = slice(PIXEL, PIXEL + COLOR_COUNT)
_RESIDUALS = slice(RESIDUAL, RESIDUAL + COLOR_COUNT)


class CpuTracer:
    """Renders and optimizes a volume. It holds one layer's gradient at a time.

    Args:
        volume: The volume, which is updated in place.
        rays: The rays.
        pool: The threads besides the caller's.
    """

    def __init__(self, volume: LayeredVolume, rays: RayBuffer, pool: ThreadPoolExecutor) -> None:
        self.volume = volume
        self.rays = rays
        self._pool = pool
        self._thread_count = get_thread_limit()
        self._active_runs = [volume.find_active_runs(index) for index in range(len(volume.layers))]
        self._mean_squares = volume.split_layers(np.zeros(len(volume.values), np.float32))
        size = max(math.prod(self._get_output_shape(layer)) for layer in volume.layers)
        self._outputs = np.zeros((2, size), np.float32)

    def render_views(self, views: np.ndarray, mode: TraceMode = TraceMode.RENDER) -> None:
        """Write these views' residuals and costs. Light that no cell absorbs has the colour 0."""
        for index in views:
            state = self.rays.get_state(index)
            state[:, TRANSMITTANCE:] = 0
        for _, trace_bands in self._iterate_layers(views, mode):
            self._run_threads(trace_bands)
        for index in views:
            state = self.rays.get_state(index)
            pixels, transmittance = state[:, _COLORS], state[:, TRANSMITTANCE]
            state[:, _RESIDUALS] -= transmittance[:, None] * pixels
            state[:, COST] += transmittance * _compute_norms(pixels)

    def optimize_views(self, views: np.ndarray, rates: tuple[float, float]) -> None:
        """Take one step, with the `rates` of colours and logits. The rays keep their residuals."""
        self.render_views(views)
        residuals = {index: self.rays.get_state(index)[:, _RESIDUALS].copy() for index in views}
        self.prepare_gradient(views)
        # A layer is updated while the next one is traced, which halves the synchronization.
        tasks: list[Callable[[int], None]] = []
        for layer_index, trace_bands in self._iterate_layers(views, TraceMode.GRADIENT):
            self._run_threads(*tasks, trace_bands)
            tasks = [partial(self._update_bands, layer_index, rates)]
        self._run_threads(*tasks)
        for index in views:
            self.rays.get_state(index)[:, _RESIDUALS] = residuals[index]

    def store_volume(self) -> None:
        """End the optimization, and free its state. The volume is already up to date."""
        self._mean_squares = []

    def prepare_gradient(self, views: np.ndarray) -> None:
        """Convert the result of `render_views` to the input of `TraceMode.GRADIENT`."""
        for index in views:
            state = self.rays.get_state(index)
            residuals = state[:, _RESIDUALS]
            norms = _compute_norms(residuals)
            state[:, COST] *= SAMPLE_LOSS_WEIGHT
            state[:, COST] += norms - SMOOTHING_RADIUS**2 / norms
            residuals /= norms[:, None]

    def iterate_sums(self, views: np.ndarray, mode: TraceMode) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the (row, channel, column) output of each layer that rays meet."""
        for layer_index, trace_bands in self._iterate_layers(views, mode):
            self._run_threads(trace_bands)
            output = self._get_output(layer_index)
            output[1:, 0] += output[:-1, -1]
            layer = self.volume.layers[layer_index]
            sums = output[:, :-1].copy().reshape(-1, *layer.shape[1:])[: len(layer)]
            output.fill(0)
            yield layer_index, sums

    def _iterate_layers(
        self, views: np.ndarray, mode: TraceMode
    ) -> Iterator[tuple[int, Callable[[int], None]]]:
        """Restart the rays, and yield each layer's index and its task for one thread."""
        for index in views:
            state = self.rays.get_state(index)
            state[:, TRANSMITTANCE] = state[:, VALIDITY]
        layouts = self.rays.layouts[views]
        for layer_index, maps in enumerate(self.rays.compute_maps(self.volume.geometries, views)):
            yield layer_index, partial(self._trace_bands, layer_index, mode, layouts, maps)

    def _trace_bands(
        self, layer_index: int, mode: TraceMode, layouts: np.ndarray, maps: np.ndarray, thread: int
    ) -> None:
        output = self._get_output(layer_index)
        trace_layer(
            int(mode),
            np.arange(thread, len(output), self._thread_count),
            self.rays.values,
            layouts,
            maps,
            self.volume.layers[layer_index],
            self._active_runs[layer_index],
            output,
        )

    def _update_bands(self, layer_index: int, rates: tuple[float, float], thread: int) -> None:
        gradient = self._get_output(layer_index)
        bands = np.arange(thread, len(gradient), self._thread_count)
        layer = self.volume.layers[layer_index]
        update_layer(bands, layer, self._mean_squares[layer_index], gradient, *rates)

    def _run_threads(self, *tasks: Callable[[int], None]) -> None:
        def run_tasks(thread: int) -> None:
            for task in tasks:
                task(thread)

        futures = [self._pool.submit(run_tasks, thread) for thread in range(1, self._thread_count)]
        run_tasks(0)
        for future in futures:
            future.result()

    def _get_output(self, layer_index: int) -> np.ndarray:
        shape = self._get_output_shape(self.volume.layers[layer_index])
        return self._outputs[layer_index % 2, : math.prod(shape)].reshape(shape)

    @staticmethod
    def _get_output_shape(layer: np.ndarray) -> tuple[int, ...]:
        band_count = math.ceil(len(layer) / BAND_ROW_COUNT)
        return band_count, BAND_ROW_COUNT + 1, CELL_CHANNEL_COUNT, layer.shape[2]


def _compute_norms(colors: np.ndarray) -> np.ndarray:
    """Return the smooth L1 norm of (run, channel, lane) `colors`."""
    squares = np.einsum("rcl,rcl->rl", colors, colors)
    return np.asarray(np.sqrt(squares + np.float32(SMOOTHING_RADIUS**2)))
