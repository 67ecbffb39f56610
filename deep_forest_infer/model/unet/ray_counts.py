"""The units, the layout and the helpers that all counts of rays in voxels share.

A hit is a ray that ends in a voxel, and a pass is one that crosses it and ends beyond. A ray is
weighted by its cross-section in voxel faces, so one view adds at most about 1 to a count. The depth
maps look straight down, so a voxel layer lies at a single depth in each.

Passes and colours are each four uint16 counts packed in one uint64, so one addition updates four.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from deep_forest_core.compute.jit import jit_kernel
from deep_forest_core.compute.simd_f32 import LANE_COUNT
from deep_forest_core.grid import MetricGrid
from deep_forest_infer.nn.arrays import Array, allocate_zeros, get_namespace

F32: Any = np.float32

HIT_CHANNEL_COUNT = LANE_COUNT // 2  # One SIMD vector spans two vertically adjacent voxels.
PASS_CHANNEL_COUNT = 4
PASS_UNITS_PER_VIEW = 63
MAX_COUNTED_VIEWS = 2**16 // (PASS_UNITS_PER_VIEW + 1)  # More could overflow a uint16 count.
COLOR_SUM_OFFSET = 2**15  # The signed colour sums start in the middle of the uint16 range.
SQUARED_COLOR_UNIT = 15  # The squared colour norm that counts as 1.
MAX_COLOR_NORM = 30.5
DEVICE_HIT_SCALE = 2**18  # On a device, hits are int32 in fixed point.

_WINDOW_MARGIN_PX = 4  # Covers the support of a cubic interpolation.
_LAYERS_PER_LOCK = 8
_MIN_DEPTH_M = 1e-3
_CONFIDENCE_BY_CODE = np.linspace(0, 1, 256, dtype=F32)


def create_confidence_ramp(low: float, high: float) -> np.ndarray:
    """Return the (256,) weights that rise from 0 to 1 between two confidences."""
    return np.interp(_CONFIDENCE_BY_CODE, (low, high), (0, 1)).astype(F32)


def allocate_packed_counts(grid: MetricGrid, device: str | None) -> Array:
    """Return empty (z, y, x, 8) uint16 counts. On a device, the same bits have the type int16.

    The last four channels are for `pack_colors`: three signed sums and the sum of squared norms.
    """
    counts = allocate_zeros((*grid.shape, 2), "int64", device)
    counts[..., 1] = COLOR_SUM_OFFSET * 0x1_0001_0001
    return counts.view(get_namespace(counts).int16 if device else np.uint16)


class LayerLocks:
    """Lets several threads add their views to the same integer counts, each in other layers."""

    def __init__(self, grid: MetricGrid) -> None:
        self._locks = [threading.Lock() for _ in range(0, grid.shape[0], _LAYERS_PER_LOCK)]

    def iterate_locked_layers(self) -> Iterator[slice]:
        """Yield consecutive layers from the lowest up, each while its lock is held."""
        for index, lock in enumerate(self._locks):
            with lock:
                yield slice(index * _LAYERS_PER_LOCK, (index + 1) * _LAYERS_PER_LOCK)


def find_pixel_window(
    pixel_to_ray: np.ndarray, shape: Sequence[int], pose: np.ndarray, corners: np.ndarray
) -> np.ndarray:
    """Return the (2, 2) start and stop of the rows and columns whose rays can reach a box.

    A tile covers a small part of a large image. `corners` holds the box's (2, 3) minimum and
    maximum. The window may be empty.
    """
    offsets = np.array([*itertools.product(*corners.T)]) - pose[:3, 3]
    offsets[:, 2] = offsets[:, 2].clip(max=-_MIN_DEPTH_M)
    projected = np.linalg.solve(pixel_to_ray, offsets.T)
    pixels = projected[1::-1] / projected[2]
    window = np.array([pixels.min(axis=1), pixels.max(axis=1) + 1])
    window += [-_WINDOW_MARGIN_PX], [_WINDOW_MARGIN_PX]
    return np.asarray(window.clip(0, shape), int)


@jit_kernel
def pack_colors(colors: np.ndarray, packed_colors: np.ndarray) -> None:
    """Limit each colour's norm, and pack its three components and its squared norm."""
    for y in range(colors.shape[0]):
        for x in range(colors.shape[1]):
            squared_norm = colors[y, x, 0] ** 2 + colors[y, x, 1] ** 2 + colors[y, x, 2] ** 2
            scale = MAX_COLOR_NORM / max(np.sqrt(squared_norm), MAX_COLOR_NORM)
            word = round(squared_norm * scale**2 / SQUARED_COLOR_UNIT)
            for channel in (2, 1, 0):
                word = (word << 16) + round(colors[y, x, channel] * scale)
            packed_colors[y, x] = word
