"""A 3D convolution that needs half the multiplications for inference in float32 on a CPU.

It applies Winograd's minimal filtering F(4, 3) along z (Lavin and Gray, 2016). Four output layers
then take six 2D convolutions instead of twelve. oneDNN runs either at the processor's limit.
"""

from typing import override

import numpy as np
import torch
from torch import nn

from deep_forest_infer.nn.devices import allocate_tensor

_OUTPUT_LAYER_COUNT = 4
_INPUT_TRANSFORM = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_WEIGHT_TRANSFORM = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_OUTPUT_TRANSFORM = torch.tensor(
    [[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)
_BIAS_TERM = 1  # Every output layer adds this product once, so it carries the bias.


class WinogradConv3d(nn.Conv3d):
    """An `nn.Conv3d` with the same parameters and, up to rounding, the same result.

    Training, export, CUDA, bfloat16 and other kernel sizes use the base class.
    """

    @override
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        geometry = self.kernel_size, self.stride, self.padding
        if (
            geometry != ((3, 3, 3), (1, 1, 1), (1, 1, 1))
            or not torch.is_inference_mode_enabled()
            or not input.is_cpu
            or torch.is_autocast_enabled("cpu")
        ):
            return super().forward(input)
        batch_size, _, *shape = input.shape
        output = allocate_tensor((batch_size, *shape, self.out_channels))
        for layers, output_layers in zip(input.movedim(1, -1), output, strict=True):
            self._convolve_layers(layers, output_layers)
        return output.movedim(-1, 1)

    def _convolve_layers(self, layers: torch.Tensor, output: torch.Tensor) -> None:
        """Fill `output` from `layers`, which are both (z, y, x, channel)."""
        weight_layers = self.weight.detach().permute(2, 0, 3, 4, 1)
        weights = allocate_tensor((len(_WEIGHT_TRANSFORM), *weight_layers.shape[1:]))
        _mix_layers(_WEIGHT_TRANSFORM, weight_layers, weights)
        terms = allocate_tensor((len(weights), *layers.shape[1:]))
        products = allocate_tensor((len(weights), *output.shape[1:]))
        for start in range(0, len(layers), _OUTPUT_LAYER_COUNT):
            # The layers beyond either end are zero, so their columns of the transform are omitted.
            window = layers[max(start - 1, 0) : start + _OUTPUT_LAYER_COUNT + 1]
            transform = _INPUT_TRANSFORM[:, int(start == 0) :][:, : len(window)]
            _mix_layers(transform, window, terms)
            for index, (term, weight) in enumerate(zip(terms, weights, strict=True)):
                bias = self.bias if index == _BIAS_TERM else None
                products[index] = nn.functional.conv2d(
                    term[None].movedim(-1, 1), weight.movedim(-1, 1), bias, padding=1
                )[0].movedim(0, -1)
            target = output[start : start + _OUTPUT_LAYER_COUNT]
            _mix_layers(_OUTPUT_TRANSFORM[: len(target)], products, target)


def _mix_layers(transform: torch.Tensor, layers: torch.Tensor, output: torch.Tensor) -> None:
    """Multiply (z, row, ...) `layers` by `transform` along z, into the contiguous `output`.

    NumPy takes one row at a time. The rounding of `torch.mm` would depend on the thread count.
    """
    source, target = (tensor.flatten(2).numpy().swapaxes(0, 1) for tensor in (layers, output))
    np.matmul(transform.numpy(), source, out=target)
