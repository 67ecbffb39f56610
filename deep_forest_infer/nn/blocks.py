"""Convolutional blocks that the 3D U-Nets and the NIR generator share."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn

type ConvolutionType = type[nn.Conv2d] | type[nn.Conv3d]


def create_conv_block(
    convolution_type: ConvolutionType,
    in_channels: int,
    out_channels: int,
    kernel_size: int = 3,
    stride: int = 1,
) -> nn.Sequential:
    """Create a convolution and a ReLU, padded so that the output size is the input's / `stride`."""
    padding = (kernel_size - stride) // 2
    convolution = convolution_type(in_channels, out_channels, kernel_size, stride, padding)
    nn.init.kaiming_normal_(convolution.weight, a=1)
    return nn.Sequential(convolution, nn.ReLU(inplace=True))


class UNetLevels(nn.Module):
    """Base class with the encoder and decoder of a residual U-Net, in two or three dimensions.

    The names of the module lists are tensor names in weights files, so renaming one needs a new
    `format_version`.

    Attributes:
        widths: Channel count of each level, finest first.
        down: Strided convolutions that halve the resolution.
        think: Residual blocks of the encoder.
        narrow: 1 × 1 convolutions that reduce the channel count before upsampling.
        up: Residual blocks of the decoder.
    """

    def add_levels(self, convolution_type: ConvolutionType, widths: Sequence[int]) -> None:
        """Create one level for each channel count in `widths`, finest first."""
        self.widths = tuple(widths)
        width_pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(
            create_conv_block(convolution_type, fine, coarse, kernel_size=2, stride=2)
            for fine, coarse in width_pairs
        )
        self.think = nn.ModuleList(
            nn.Sequential(
                create_conv_block(convolution_type, coarse, coarse),
                create_conv_block(convolution_type, coarse, coarse),
            )
            for _, coarse in width_pairs
        )
        self.narrow = nn.ModuleList(
            convolution_type(coarse, fine, 1) for fine, coarse in width_pairs
        )
        self.up = nn.ModuleList(
            create_conv_block(convolution_type, fine, fine) for fine, _ in width_pairs
        )

    def run_levels(self, features: torch.Tensor) -> torch.Tensor:
        """Run the encoder and the decoder.

        Args:
            features: (batch, widths[0], *spatial). Each spatial size must be a multiple of
                `2 ** (len(widths) - 1)`. In inference mode, it is overwritten.

        Returns:
            Features of the same shape.
        """
        skip_connections = []
        for downsample, residual_block in zip(self.down, self.think, strict=True):
            skip_connections.append(features)
            features = downsample(features)
            features = add_residual(features, residual_block)
        for level in reversed(range(len(skip_connections))):
            features = _add_upsampled(skip_connections.pop(), self.narrow[level](features))
            features = add_residual(features, self.up[level])
        return features


def add_residual(features: torch.Tensor, block: nn.Module) -> torch.Tensor:
    """Return `features + block(features)`, in place in inference mode."""
    if torch.is_inference_mode_enabled():
        return features.add_(block(features))
    return torch.add(features, block(features))


def _add_upsampled(fine: torch.Tensor, coarse: torch.Tensor) -> torch.Tensor:
    """Add `coarse` at twice its resolution to `fine`, in place in inference mode."""
    if not torch.is_inference_mode_enabled():
        return torch.add(nn.functional.interpolate(coarse, scale_factor=2), fine)
    pairs = fine
    for axis in reversed(range(2, fine.ndim)):
        pairs, coarse = pairs.unflatten(axis, (-1, 2)), coarse.unsqueeze(axis + 1)
    pairs.add_(coarse)
    return fine
