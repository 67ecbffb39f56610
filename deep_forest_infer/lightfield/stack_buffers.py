"""The output arrays of the refocusing kernels."""

from typing import NamedTuple, Self

import numpy as np

from deep_forest_core.compute.allocation import allocate_aligned
from deep_forest_core.errors import LimitExceededError
from deep_forest_core.grid import Grid

MAX_STACK_VALUES = 2_000_000_000  # Planes × rows × columns × bands, which is 8 GB.


class StackBuffers(NamedTuple):
    """The arrays that a kernel fills.

    Attributes:
        mean: (plane, row, column, band) float32.
        variance: The same shape, or no planes if the variance is not required.
        view_counts: (plane, row, column) uint16.
    """

    mean: np.ndarray
    variance: np.ndarray
    view_counts: np.ndarray

    @classmethod
    def allocate_for_grid(cls, grid: Grid, band_count: int, *, with_variance: bool) -> Self:
        """Allocate uninitialized buffers of the shape of `grid`.

        Raises:
            LimitExceededError: The mean would have more than `MAX_STACK_VALUES` values.
        """
        shape = (*grid.shape, band_count)
        if np.prod(shape, dtype=float) > MAX_STACK_VALUES:
            raise LimitExceededError(
                f"a stack of {' × '.join(map(str, shape))} values is over the limit of "
                f"{MAX_STACK_VALUES:,}; request fewer planes"
            )
        mean = allocate_aligned(shape, np.float32)
        variance = allocate_aligned(shape, np.float32) if with_variance else mean[:0]
        return cls(mean, variance, allocate_aligned(grid.shape, np.uint16))

    @property
    def has_variance(self) -> bool:
        """Whether the variance is computed."""
        return self.variance.size > 0
