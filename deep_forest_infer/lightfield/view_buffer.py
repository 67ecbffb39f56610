"""Packing of views into one buffer for the CPU refocusing kernel.

An image is stored as overlapping vertical strips, which start `LANE_COUNT` columns apart. Each row
of a strip is one record for each band. A tile then reads one contiguous range of each view, which
the hardware prefetches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deep_forest_core.compute.simd_f32 import LANE_COUNT
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.flight import View

# A vector that starts in the first `LANE_COUNT` columns of a record has all three taps within it.
RECORD_SIZE = 2 * LANE_COUNT + 1
# Columns before an image, so that a vector that overhangs it reads invalid pixels.
PADDING_COLUMNS = LANE_COUNT + 1
MASK_BLOCK_SIZE = 8  # Pixels on a side of one entry of a mask's summed-area table.
# The columns of `PackedViews.layout`.
PIXEL_OFFSET, MASK_OFFSET, WIDTH, HEIGHT, TABLE_OFFSET, HAS_MASK = range(6)
_MEAN_SAMPLE_STEP = 8


class PackedViews(NamedTuple):
    """The images of a flight in the memory layout of the CPU kernel.

    Attributes:
        pixels: Flat buffer. Each view has a (strip, row, band, `RECORD_SIZE`) image with a border
            of one pixel. A view with a mask then has one more band, which is 1 at valid pixels.
        mask_tables: Flat buffer with a summed-area table, in blocks, for each view with a mask.
        layout: (view, 6) integers; see `PIXEL_OFFSET` and the other column indices.
        band_count: Number of bands of each view.
        white_level: The value in `pixels` that represents 1.
        variance_offset: See `estimate_variance_offset`.
    """

    pixels: np.ndarray
    mask_tables: np.ndarray
    layout: np.ndarray
    band_count: int
    white_level: float
    variance_offset: float


def pack_views(views: Sequence[View]) -> PackedViews:
    """Copy `views` into one buffer, converting them to float32 only if their dtypes differ."""
    has_one_dtype = len({view.image.dtype for view in views}) == 1
    dtype = views[0].image.dtype if has_one_dtype else np.dtype(np.float32)
    white_level = views[0].white_level if has_one_dtype else 1.0
    band_count = views[0].image.shape[2]
    record_counts = np.array(
        [_count_strips(view.camera.width) * (view.camera.height + 2) for view in views]
    )
    has_masks = np.array([view.mask is not None for view in views])
    pixel_offsets = np.cumsum([0, *(record_counts * (band_count + has_masks) * RECORD_SIZE)])
    mask_offsets = pixel_offsets[:-1] + record_counts * band_count * RECORD_SIZE
    pixels = np.zeros(pixel_offsets[-1] + LANE_COUNT, dtype)  # A vector load can overrun a record.

    def pack_view(index: int) -> np.ndarray:
        view = views[index]
        image = view.image if has_one_dtype else view.image / np.float32(view.white_level)
        bands = [
            cv2.copyMakeBorder(band, 1, 1, 1, 1, cv2.BORDER_REPLICATE) for band in cv2.split(image)
        ]
        _write_strips(bands, pixels[pixel_offsets[index] : mask_offsets[index]])
        if view.mask is not None:
            _write_strips(
                [np.pad(view.mask, 1)], pixels[mask_offsets[index] : pixel_offsets[index + 1]]
            )
        return _build_mask_table(view.mask)

    tables = parallel_map(pack_view, range(len(views)))
    table_offsets = np.cumsum([0, *map(len, tables)])
    sizes = [(view.camera.width, view.camera.height) for view in views]
    layout = np.column_stack(
        [pixel_offsets[:-1], mask_offsets, sizes, table_offsets[:-1], has_masks]
    )
    variance_offset = estimate_variance_offset(views[0], white_level)
    return PackedViews(
        pixels, np.concatenate(tables), layout, band_count, white_level, variance_offset
    )


def estimate_variance_offset(view: View, white_level: float) -> float:
    """Return the approximate mean of `view`, on a scale from 0 to `white_level`.

    The kernels subtract it before squaring, which keeps the float32 variance of low-contrast images
    precise.
    """
    sampled_pixels = view.image[::_MEAN_SAMPLE_STEP, ::_MEAN_SAMPLE_STEP]
    return float(sampled_pixels.mean()) * white_level / view.white_level


def _count_strips(width: int) -> int:
    return (width - 1 + PADDING_COLUMNS) // LANE_COUNT + 1


def _write_strips(bands: Sequence[np.ndarray], output: np.ndarray) -> None:
    """Copy (row, column) `bands`, which include their border, to the flat records in `output`."""
    row_count, column_count = bands[0].shape
    padded_width = (_count_strips(column_count - 2) - 1) * LANE_COUNT + RECORD_SIZE
    padded = np.zeros((row_count, len(bands), padded_width), output.dtype)
    for index, band in enumerate(bands):
        padded[:, index, PADDING_COLUMNS - 1 :][:, :column_count] = band
    windows = sliding_window_view(padded, RECORD_SIZE, axis=2)[:, :, ::LANE_COUNT]
    # NumPy copies a record faster as one element than as an axis.
    record_dtype = np.dtype((np.void, RECORD_SIZE * output.itemsize))
    records = np.moveaxis(windows.view(record_dtype)[..., 0], 2, 0)
    output.view(record_dtype).reshape(records.shape)[:] = records


def _build_mask_table(mask: np.ndarray | None) -> np.ndarray:
    if mask is None:
        return np.empty(0, np.int32)
    padded_mask = cv2.copyMakeBorder(
        mask.view("u1"), 0, MASK_BLOCK_SIZE, 0, MASK_BLOCK_SIZE, cv2.BORDER_CONSTANT
    )
    return np.asarray(cv2.integral(padded_mask))[::MASK_BLOCK_SIZE, ::MASK_BLOCK_SIZE].ravel()
