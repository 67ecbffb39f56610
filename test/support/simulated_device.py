"""A stand-in for a CUDA device, which computes on the CPU and in Triton's interpreter.

It tracks which tensors would be on the device. Like CUDA, it rejects an operation that mixes them
with arrays on the host. It also counts launches, transfers and synchronizations.
"""

import importlib
import os
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deep_forest_core.compute.threads import limit_threads
from deep_forest_infer.nn import cuda
from deep_forest_infer.nn.arrays import download_tree

if not torch.cuda.is_available():
    # Triton reads this when it is first imported, which torch may do.
    os.environ["TRITON_INTERPRET"] = "1"

DEVICE = "meta"  # Torch accepts this name without a driver.
ATEN = torch.ops.aten
FREE_OPERATORS = (ATEN.empty, ATEN.new_empty, ATEN.empty_like, ATEN._unsafe_view, ATEN.lift_fresh)
HOST_READS = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
NETWORK_MODULES = ("unet.model", "unet.network", "volumetric.model", "volumetric.network")
# The interpreter's cost is mostly that of each program, so it gets few and large ones.
BLOCK_SIZES = {
    "reconstruction.plane_sweep.kernel_triton": 2**17,
    "reconstruction.plane_sweep.surface_cuda": 2**15,
    "model.unet.kernel_triton": 2**16,
}
DEVICE_STORAGES = set()  # A weak reference frees the memory, but reserves the storage's identity.


def is_on_device(value):
    return (
        isinstance(value, torch.Tensor)
        and StorageWeakRef(value.untyped_storage()) in DEVICE_STORAGES
    )


def mark_on_device(tree):
    for value in tree_leaves(tree):
        if isinstance(value, torch.Tensor):
            DEVICE_STORAGES.add(StorageWeakRef(value.untyped_storage()))
    return tree


def is_host_array(value):
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim and not is_on_device(value)


class LaunchCounter(TorchDispatchMode):
    """Counts torch's operators that compute or copy. CUDA runs a few of them in several kernels."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        # In inference mode, `to` and `contiguous` arrive whole, and are flagged as views.
        is_alias = operator.is_view and all(map(is_on_device, tree_leaves(result)))
        if not (is_alias or operator.overloadpacket in FREE_OPERATORS):
            self._counts["launches"] += 1
        return result


class DevicePlacement(TorchFunctionMode):
    """Applies CUDA's rules of placement to CPU tensors."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        values = tree_leaves((args, kwargs))
        has_device_input = any(map(is_on_device, values))
        if name in ("__get__", "__set__"):
            overrides = (
                {"device": torch.device(DEVICE), "is_cpu": False} if has_device_input else {}
            )
            property_name = function.__self__.__name__
            return overrides[property_name] if property_name in overrides else function(*args)
        if name in ("to", "cpu"):
            return self._move_tensor(*args, *["cpu"] * (name == "cpu"), **kwargs)
        if str(kwargs.get("device")) == DEVICE:
            if name in ("tensor", "as_tensor") and not has_device_input:
                return self._move_tensor(function(*args, **kwargs | {"device": "cpu"}), DEVICE)
            kwargs["device"] = "cpu"
        elif not has_device_input or name in ("device", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        assert name not in ("numpy", "__array__"), "a tensor on the device was used by NumPy"
        assert not any(map(is_host_array, values)), f"{name} mixes the host and the device"
        is_selection = name == "__getitem__" and any(
            getattr(index, "dtype", None) is torch.bool for index in values[1:]
        )
        if name in HOST_READS or is_selection:
            self._counts["synchronizations"] += 1
        with LaunchCounter(self._counts):
            return mark_on_device(function(*args, **kwargs))

    def _move_tensor(self, tensor, *args, memory_format=torch.preserve_format, **kwargs):
        device, dtype, is_asynchronous, _ = torch._C._nn._parse_to(*args, **kwargs)
        was_on_device = is_on_device(tensor)
        is_moved = device is not None and (device.type == DEVICE) != was_on_device
        result = tensor.to(dtype or tensor.dtype, copy=is_moved, memory_format=memory_format)
        if is_moved:
            self._counts["downloads" if was_on_device else "uploads"] += 1
            self._counts["synchronizations"] += not is_asynchronous
        elif was_on_device and result is not tensor:
            self._counts["launches"] += 1
        return mark_on_device(result) if was_on_device != is_moved else result


@contextmanager
def simulate_device():
    """Select the simulated device, and yield the `Counter` of its operations.

    Load a model inside the block, so that its networks are on the device too.
    """
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    counts = Counter()
    run_kernel = InterpretedFunction.run

    def launch_kernel(kernel, *args, **kwargs):
        counts["launches"] += 1
        with torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            assert not any(map(is_host_array, args)), "a kernel has received an array on the host"
            return run_kernel(kernel, *args, **kwargs)

    replacements = [
        (cuda, "find_cuda_device", lambda: DEVICE),
        (cuda, "is_triton_available", lambda: True),
        (cuda, "synchronize_device", lambda _: counts.update(["synchronizations"])),
        (InterpretedFunction, "run", launch_kernel),
        # The interpreter would compute every sum again in 64 bits, and then ignore the result.
        (
            interpreter_builder,
            "options",
            replace(interpreter_builder.options, sanitize_overflow=False),
        ),
    ]
    for name in NETWORK_MODULES:
        module = importlib.import_module(f"deep_forest_infer.model.{name}")
        replacements.append((module, "select_device", lambda: torch.device(DEVICE)))
    for name, size in BLOCK_SIZES.items():
        replacements.append(
            (importlib.import_module(f"deep_forest_infer.{name}"), "BLOCK_SIZE", size)
        )
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        stack.enter_context(limit_threads(1))  # Torch's modes apply to one thread.
        stack.enter_context(DevicePlacement(counts))
        yield counts


@contextmanager
def use_device():
    """Yield the name of the CUDA device if there is one, and otherwise of the simulated one."""
    with nullcontext() if cuda.find_mapping_device() else simulate_device():
        yield cuda.find_mapping_device()


def run_on_host_and_device(function):
    """Return the results of `function(None)` and of `function(device)`, both on the host."""
    with patch.object(cuda, "find_mapping_device", lambda: None):
        expected = function(None)
    with use_device() as device:
        return expected, download_tree(function(device))
