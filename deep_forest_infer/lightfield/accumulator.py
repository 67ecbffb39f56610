"""The buffer in which the CPU kernel sums the views for one tile of one plane.

An accumulator is a flat float32 array of sections, each of `SECTION_SIZE` values: the weights of
the current view, the view counts, one sum for each band, and one sum of squares for each band. A
tile is one SIMD vector wide, and small enough for its sums to stay in a 32 KB L1 cache.
"""

from typing import Any

import numpy as np

from deep_forest_core.compute.jit import jit_inline
from deep_forest_core.compute.simd_f32 import LANE_COUNT, load, store

TILE_ROWS = 64
TILE_SIZE = TILE_ROWS * LANE_COUNT
SECTION_SIZE = TILE_SIZE + TILE_SIZE // 4  # The padding prevents 4 KB aliasing between sections.
COUNT_OFFSET = SECTION_SIZE
SUM_OFFSET = 2 * SECTION_SIZE

# What a pass accumulates: the validity mask, the values, or the values and their squares. These are
# plain integers so that LLVM folds them.
MODE_MASK, MODE_SUM, MODE_SQUARES = range(3)

type Tile = tuple[int, int, int, int]  # top, row_count, left, column_count
type Reduction = tuple[int, int, float]  # band_count, mode, variance_offset


@jit_inline
def accumulate_sample(
    accumulator: np.ndarray, offset: int, value: Any, weight: Any, reduction: Reduction
) -> None:
    """Add the vector `value` with a `weight` of 0 or 1 at `offset`, and its square if required."""
    band_count, mode, variance_offset = reduction
    store(accumulator, offset, value * weight + load(accumulator, offset))
    if mode == MODE_SQUARES:
        centered = (value - variance_offset) * weight
        square_offset = offset + band_count * SECTION_SIZE
        store(accumulator, square_offset, centered * centered + load(accumulator, square_offset))
