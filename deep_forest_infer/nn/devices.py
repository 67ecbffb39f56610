"""Selection of the device and the floating-point precision for the networks."""

import math

import numpy as np
import torch

from deep_forest_core.compute.allocation import allocate_aligned

_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8


def select_device() -> torch.device:
    """Return the CUDA device if one is available, and the CPU otherwise."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def select_dtype() -> torch.dtype:
    """Return bfloat16 if the device supports it natively, and float32 otherwise.

    Emulated bfloat16 is many times slower than float32.
    """
    if select_device().type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability()[0] >= _MIN_BFLOAT16_COMPUTE_CAPABILITY
    else:
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def enable_mixed_precision() -> torch.autocast:
    """Return a context manager that autocasts to bfloat16 if `select_dtype` selects it."""
    has_bfloat16 = select_dtype() == torch.bfloat16
    return torch.autocast(select_device().type, torch.bfloat16, enabled=has_bfloat16)


def allocate_tensor(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a large, uninitialized CPU tensor.

    NumPy requests huge pages for it, whereas torch takes a page fault for every 4 kB.
    """
    memory = allocate_aligned((math.prod(shape) * dtype.itemsize,), np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)
