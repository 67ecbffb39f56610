"""Detection of CUDA and Triton for the kernels of refocusing and mapping.

This module imports torch only if the CUDA driver is installed, so a machine without a GPU does not
pay for torch's start-up time.
"""

import ctypes
import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

MAX_BATCH_ELEMENTS = 2**23
"""The pixels, or other elements, in one batch. It is limited because a Jetson shares its memory."""

_RETAINED_MEMORY_FRACTION = 0.25  # The rest is left for the batches and the networks.


@cache
def find_cuda_device() -> str | None:
    """Return the torch device for the CUDA kernels, or None if the CPU kernels must be used."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else None


@cache
def is_triton_available() -> bool:
    """Return whether the fused Triton kernels can run.

    Triton builds a launcher in C on first use, so it also needs a compiler and Python's headers.
    """
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    python_header = Path(sysconfig.get_path("include"), "Python.h")
    return bool(find_spec("triton") and compiler and python_header.exists())


def find_mapping_device() -> str | None:
    """Return the device that keeps the views from upload to volume, or None for the host."""
    device = find_cuda_device()
    return device if device and is_triton_available() else None


def is_memory_reserved() -> bool:
    """Return whether the device holds so much that further results must go to the host."""
    if find_mapping_device() != "cuda":
        return False
    import torch

    total_bytes = torch.cuda.get_device_properties("cuda").total_memory
    return bool(torch.cuda.memory_allocated() > _RETAINED_MEMORY_FRACTION * total_bytes)


def synchronize_device(device_type: str) -> None:
    """Wait for all kernels and copies, if `device_type` is `cuda`."""
    if device_type == "cuda":
        import torch

        torch.cuda.synchronize()
