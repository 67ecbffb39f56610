"""Allocation of large arrays for vectorized kernels."""

import math

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an array that starts on a cache line, so that no vector store spans two."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE_BYTES)
