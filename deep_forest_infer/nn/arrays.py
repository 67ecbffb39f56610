"""Operations on arrays that are either on the host or on a CUDA device.

A step that is written with these, with operators, and with the functions that NumPy and torch share
runs on both. Torch is imported only for a device.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from deep_forest_core.compute.array_trees import map_arrays
from deep_forest_core.compute.spill_store import SpillStore
from deep_forest_infer.nn import cuda

type Array = Any
"""A NumPy array on the host, or a torch tensor on a device."""


def is_on_host(array: Array) -> bool:
    """Return whether `array` is a NumPy array."""
    return isinstance(array, np.ndarray)


def get_namespace(array: Array) -> Any:
    """Return the module `numpy` or `torch`, whichever `array` belongs to."""
    return np if is_on_host(array) else sys.modules["torch"]


def allocate_zeros(shape: Sequence[int], dtype: str, device: str | None) -> Array:
    """Return zeros with the dtype of this name on `device`, or on the host if that is None."""
    if device is None:
        return np.zeros(shape, dtype)
    import torch

    return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


def cast_array(array: Array, dtype: str) -> Array:
    """Return `array` with the dtype of this name, without copying if it already has it."""
    if is_on_host(array):
        return array.astype(dtype, copy=False)
    return array.to(getattr(get_namespace(array), dtype))


def move_to_device(array: Array, device: Any) -> Array:
    """Return `array` on the torch `device`, or on the host if that is None.

    On a device the result is contiguous. An upload does not wait for the device.
    """
    if device is None:
        return download_tree(array)
    if not is_on_host(array):
        return array.contiguous()
    import torch

    is_pinned = torch.device(device).type == "cuda"
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=is_pinned)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def move_like(array: Array, reference: Array) -> Array:
    """Return `array` on the device of `reference`, or on the host if that is there."""
    return move_to_device(array, None if is_on_host(reference) else reference.device)


def download_tree[Tree](tree: Tree) -> Tree:
    """Return an array tree with its tensors as NumPy arrays. It waits for the device once."""
    if "torch" not in sys.modules:
        return tree
    tensor_type = sys.modules["torch"].Tensor
    device_types = set()

    def start_download(tensor: Array) -> Array:
        device_types.add(tensor.device.type)
        return tensor if tensor.is_cpu else tensor.contiguous().to("cpu", non_blocking=True)

    staged_tree = map_arrays(start_download, tree, tensor_type)
    if not device_types:
        return tree
    if device_types == {"cpu"}:
        return map_arrays(lambda tensor: tensor.numpy(), tree, tensor_type)
    for device_type in device_types:
        cuda.synchronize_device(device_type)
    # The copies release the pinned memory, which cannot be swapped.
    return map_arrays(lambda tensor: tensor.numpy().copy(), staged_tree, tensor_type)


def retain_tree[Tree](tree: Tree, spill_store: SpillStore) -> Tree:
    """Keep the tensors of `tree` on the device while it has space, and spill all other arrays."""
    return spill_store.store_tree(download_tree(tree) if cuda.is_memory_reserved() else tree)


def stack_arrays(arrays: Sequence[Array]) -> Array:
    """Stack arrays of one shape along a new first axis. A single one is not copied."""
    return arrays[0][None] if len(arrays) == 1 else get_namespace(arrays[0]).stack(arrays)


def stack_with_padding(arrays: Sequence[np.ndarray], fill_value: float = 0) -> np.ndarray:
    """Stack host arrays, each extended with `fill_value` to the largest size on every axis."""
    if len(arrays) == 1:
        return arrays[0][None]
    shape = np.max([array.shape for array in arrays], axis=0)
    stacked = np.full((len(arrays), *shape), fill_value, arrays[0].dtype)
    for target, array in zip(stacked, arrays, strict=True):
        target[*map(slice, array.shape)] = array
    return stacked


def group_indices(keys: Iterable[Hashable], sizes: Iterable[int], max_size: int) -> list[list[int]]:
    """Group the indices of equal `keys`, so that a group's count times its largest size is bounded.

    An item whose size exceeds `max_size` is a group of its own.
    """
    item_sizes = list(sizes)
    groups: dict[Hashable, list[list[int]]] = defaultdict(list)
    for index, (key, size) in enumerate(zip(keys, item_sizes, strict=True)):
        last_group = groups[key][-1] if groups[key] else []
        largest_size = max([size, *(item_sizes[member] for member in last_group)])
        if last_group and (len(last_group) + 1) * largest_size <= max_size:
            last_group.append(index)
        else:
            groups[key].append([index])
    return [group for key_groups in groups.values() for group in key_groups]


def map_stacks(function: Callable[[Array], Array], arrays: Sequence[Array]) -> list[Array]:
    """Apply `function` to a stack for each shape in `arrays`, and return each array's result."""
    results: dict[int, Array] = {}
    shapes = [tuple(array.shape) for array in arrays]
    for indices in group_indices(shapes, map(np.prod, shapes), cuda.MAX_BATCH_ELEMENTS):
        stacked = stack_arrays([arrays[index] for index in indices])
        results.update(zip(indices, function(stacked), strict=True))
    return [results[index] for index in range(len(arrays))]


def pad_array(array: Array, widths: Sequence[tuple[int, int]]) -> Array:
    """Add zeros before and after each axis of `array`."""
    if is_on_host(array):
        return np.pad(array, widths)
    flat_widths = [int(width) for pair in reversed(widths) for width in pair]
    return get_namespace(array).nn.functional.pad(array, flat_widths)


def take_along_axis(values: Array, indices: Array, axis: int) -> Array:
    """Return `numpy.take_along_axis` for int64 `indices`, which are not broadcast."""
    if is_on_host(values):
        return np.take_along_axis(values, indices, axis)
    return values.gather(axis, indices)


def accumulate_minimum(values: Array) -> Array:
    """Return the running minimum along the first axis. It may overwrite `values`."""
    if not is_on_host(values):
        return values.cummin(0).values
    for index in range(1, len(values)):  # `np.minimum.accumulate` would stride through memory.
        np.minimum(values[index - 1], values[index], out=values[index])
    return values


def compute_masked_quantiles(images: Array, masks: Array, quantiles: Sequence[float]) -> Array:
    """Return the (image, quantile) values of each image where its mask is true, or NaN."""
    if is_on_host(images):
        return np.array(
            [
                np.quantile(image[mask], quantiles) if mask.any() else [np.nan] * len(quantiles)
                for image, mask in zip(images, masks, strict=True)
            ]
        )
    levels = move_like(np.array(quantiles, np.float32), images)
    return images.masked_fill(~masks, np.nan).flatten(1).nanquantile(levels, dim=1).T
