"""Example inputs for tracing and checking an ONNX export."""

import torch


def create_example_tensor(*shape: int) -> torch.Tensor:
    """Return reproducible uniform float32 values in [0, 1), without using the global generator."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))
