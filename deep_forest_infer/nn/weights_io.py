"""Saving and loading of networks as safetensors files, which contain no executable code."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from deep_forest_core.errors import ModelError
from deep_forest_core.io.atomic import write_atomically
from deep_forest_infer.nn.weights_metadata import WeightsFormat, read_format_version, read_metadata

type Tensors = dict[str, torch.Tensor]


def save_network(
    network: torch.nn.Module, path: Path, weights_format: WeightsFormat, **metadata: Any
) -> None:
    """Write a network's weights atomically.

    Args:
        network: Its tensors of two or more dimensions are stored as float16.
        path: The output file.
        weights_format: Stored as `format` and `format_version`.
        **metadata: Values to store as JSON. `load_network` requires `card`.
    """
    tensors = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
    }
    header = {key: json.dumps(value) for key, value in metadata.items()}
    header |= {"format": weights_format.name, "format_version": str(weights_format.version)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, header))


def load_network[Network: torch.nn.Module](
    path: Path,
    weights_format: WeightsFormat,
    build_network: Callable[[dict[str, Any]], Network],
    migrate_tensors: Callable[[Tensors, int], Tensors] = lambda tensors, _version: tensors,
) -> tuple[Network, dict[str, Any]]:
    """Load a network that `save_network` wrote.

    Args:
        path: The weights file.
        weights_format: The format that the file must have.
        build_network: Creates the untrained network from the file's metadata.
        migrate_tensors: Converts the tensors of a file with some format version to the current one.

    Returns:
        The network, on the CPU, and its model card.

    Raises:
        InputError: The file has another format, or a later version.
        ModelError: The file is damaged or outdated, or its tensors do not fit the network.
    """
    metadata = read_metadata(path, weights_format)
    try:
        network = build_network(metadata)
        network.load_state_dict(migrate_tensors(load_file(path), read_format_version(path)))
        return network, metadata["card"]
    except (SafetensorError, RuntimeError, KeyError, ValueError) as error:
        raise ModelError(f"{path} holds no usable weights: {error}") from error
