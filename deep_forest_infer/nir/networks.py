"""The Pix2Pix generators and discriminator for NIR prediction.

A generator maps RGB images of shape (batch, 3, row, column), from 0 to 1, to NIR images of shape
(batch, 1, row, column). Attribute names are the tensor names in weights files.
"""

import itertools
from collections.abc import Sequence
from enum import StrEnum

import torch
from torch import nn
from torch.nn import functional

from deep_forest_infer.nn.blocks import UNetLevels, create_conv_block

_COMPACT_WIDTHS = (16, 32, 48, 64, 64)
_RESNET_WIDTHS = (64, 128, 256)
_RESIDUAL_BLOCK_COUNT = 9
_RESNET_PADDING_PX = 10
_LEAKY_RELU_SLOPE = 0.2

# Plants differ from shade and soil by only a few colour levels. The compact generator therefore
# reads `_COLOR_GAIN * band - (_BAND_SUM_GAIN * band_sum + _INPUT_OFFSET)`, which amplifies chroma.
_COLOR_GAIN = 16
_BAND_SUM_GAIN = 4
_INPUT_OFFSET = 1.8
_MIXTURE_DIVISOR = 4
_RESIDUAL_SCALE = 0.1


class CompactGenerator(UNetLevels):
    """A half-resolution U-Net that predicts per-pixel weights for mixing RGB into NIR.

    It has no normalization layers, so a leaf gets the same NIR value in every view.

    Args:
        widths: The channel count of each level.
    """

    def __init__(self, widths: Sequence[int] = _COMPACT_WIDTHS) -> None:
        super().__init__()
        width = widths[0]
        self.entry = nn.Sequential(
            create_conv_block(nn.Conv2d, 3, 2 * width, 2, 2), nn.Conv2d(2 * width, width, 1)
        )
        self.add_levels(nn.Conv2d, widths)
        self.exit = nn.Sequential(
            create_conv_block(nn.Conv2d, width, 2 * width, 1), nn.Conv2d(2 * width, 4, 1)
        )

    def forward(self, rgb_images: torch.Tensor) -> torch.Tensor:
        """Map (batch, 3, row, column) RGB images to (batch, 1, row, column) NIR images."""
        row_count, column_count = rgb_images.shape[2:]
        padded = _pad_to_multiple(rgb_images, 2 ** len(self.widths))
        band_sum = padded[:, :1] + padded[:, 1:2] + padded[:, 2:]
        amplified = _COLOR_GAIN * padded - (_BAND_SUM_GAIN * band_sum + _INPUT_OFFSET)
        features = self.run_levels(self.entry(amplified))
        # Three band weights and one bias for each pixel.
        coefficients = functional.interpolate(
            self.exit(features).float(), scale_factor=2, mode="bilinear"
        )
        mixture = (coefficients[:, :3] * amplified).sum(dim=1, keepdim=True)
        residual = mixture / _MIXTURE_DIVISOR + coefficients[:, 3:]
        nir_images: torch.Tensor = band_sum / 3 + _RESIDUAL_SCALE * residual
        return nir_images[..., :row_count, :column_count]


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_block = nn.Sequential(
            *_create_reflection_conv(width, width, 3),
            *_create_norm_relu(width),
            *_create_reflection_conv(width, width, 3),
            nn.InstanceNorm2d(width),
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = features + self.conv_block(features)
        return output


class ResNetGenerator(nn.Module):
    """NIR-GAN's generator, with the layer names and indices of its published checkpoint.

    Args:
        widths: The channel count of each level.
    """

    def __init__(self, widths: Sequence[int] = _RESNET_WIDTHS) -> None:
        super().__init__()
        self.widths = tuple(widths)
        layers = [*_create_reflection_conv(3, widths[0], 7), *_create_norm_relu(widths[0])]
        for in_channels, out_channels in itertools.pairwise(widths):
            layers.append(nn.Conv2d(in_channels, out_channels, 3, 2, 1))
            layers += _create_norm_relu(out_channels)
        layers += [_ResidualBlock(widths[-1]) for _ in range(_RESIDUAL_BLOCK_COUNT)]
        for in_channels, out_channels in itertools.pairwise(widths[::-1]):
            layers.append(nn.ConvTranspose2d(in_channels, out_channels, 3, 2, 1, output_padding=1))
            layers += _create_norm_relu(out_channels)
        self.model = nn.Sequential(*layers, *_create_reflection_conv(widths[0], 1, 7), nn.Tanh())

    def forward(self, rgb_images: torch.Tensor) -> torch.Tensor:
        """Map (batch, 3, row, column) RGB images to (batch, 1, row, column) NIR images."""
        row_count, column_count = rgb_images.shape[2:]
        padding = _RESNET_PADDING_PX
        nir_images: torch.Tensor = self.model(functional.pad(rgb_images, (padding,) * 4, "reflect"))
        return nir_images[..., padding : padding + row_count, padding : padding + column_count]


class PatchGAN(nn.Sequential):
    """A discriminator that scores each 70 × 70 px RGB-NIR patch: 1 if measured, 0 if predicted.

    Args:
        base_width: The channel count of the first layer.
    """

    def __init__(self, base_width: int = 16) -> None:
        layers: list[nn.Module] = [
            nn.Conv2d(4, base_width, 4, 2, 1),
            nn.LeakyReLU(_LEAKY_RELU_SLOPE),
        ]
        for width, stride in ((base_width, 2), (2 * base_width, 2), (4 * base_width, 1)):
            layers += [
                nn.Conv2d(width, 2 * width, 4, stride, 1),
                nn.InstanceNorm2d(2 * width),
                nn.LeakyReLU(_LEAKY_RELU_SLOPE),
            ]
        super().__init__(*layers, nn.Conv2d(8 * base_width, 1, 4, 1, 1))


class GeneratorArchitecture(StrEnum):
    """The `generator` value in a weights file."""

    COMPACT = "compact"
    RESNET = "resnet"


type NirGenerator = CompactGenerator | ResNetGenerator

GENERATOR_CLASSES: dict[GeneratorArchitecture, type[NirGenerator]] = {
    GeneratorArchitecture.COMPACT: CompactGenerator,
    GeneratorArchitecture.RESNET: ResNetGenerator,
}


def _create_reflection_conv(
    in_channels: int, out_channels: int, kernel_size: int
) -> list[nn.Module]:
    return [nn.ReflectionPad2d(kernel_size // 2), nn.Conv2d(in_channels, out_channels, kernel_size)]


def _create_norm_relu(width: int) -> list[nn.Module]:
    return [nn.InstanceNorm2d(width), nn.ReLU(inplace=True)]


def _pad_to_multiple(images: torch.Tensor, stride: int) -> torch.Tensor:
    row_padding, column_padding = (-size % stride for size in images.shape[2:])
    if not (row_padding or column_padding):
        return images
    return functional.pad(images, (0, column_padding, 0, row_padding), "replicate")
