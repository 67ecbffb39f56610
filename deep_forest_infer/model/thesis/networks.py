"""The thesis architectures, with exactly its parameter counts. All of them output logits.

The attribute names of the layers are the tensor names in the weights files.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn import functional

from deep_forest_infer.model.thesis.spec import CONE_SLICE_COUNT, WINDOW_OFFSETS, ThesisModelSpec

_BAND_COUNT = 3
_PLANE_UNET_WIDTHS = (64, 128, 256)
_V2_INPUT_SCALE = 256 / 448
_POOL_SIZES = ((1, 2, 2), (1, 2, 2), (2, 2, 2), (2, 2, 2))  # Plane, row and column.
_CONE_WIDTHS = (32, 64, 128)
_QUADRANT_COUNT = 4


def build_network(architecture: ThesisModelSpec) -> nn.Module:
    """Return a randomly initialized network of this architecture."""
    match architecture.name:
        case "v1":
            return PlaneUNet(_BAND_COUNT)
        case "v2":
            return PlaneUNet(_BAND_COUNT * len(WINDOW_OFFSETS), input_scale=_V2_INPUT_SCALE)
        case "v4":
            return LayeredConeNet(len(architecture.layers))
        case _:
            return WindowUNet(architecture.features, architecture.depth)


def _create_relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def _create_double_conv(
    convolution_type: Callable[..., nn.Module],
    in_channels: int,
    out_channels: int,
    *,
    normalization_type: Callable[[int], nn.Module] | None = None,
    create_activation: Callable[[], nn.Module] = _create_relu,
) -> nn.Module:
    """Return two convolutions of size 3, each followed by the normalization and the activation."""
    layers = []
    for channel_count in (in_channels, out_channels):
        layers.append(convolution_type(channel_count, out_channels, 3, padding=1))
        if normalization_type:
            layers.append(normalization_type(out_channels))
        layers.append(create_activation())
    return nn.Sequential(*layers)


class PlaneUNet(nn.Module):
    """v1 and v2: a 2D U-Net whose input channels are the bands of a few planes.

    Args:
        in_channels: The number of planes times the number of bands.
        input_scale: The factor by which the planes are resized for the network.
    """

    def __init__(self, in_channels: int, input_scale: float = 1.0) -> None:
        super().__init__()
        self.input_scale = input_scale
        self.down = nn.ModuleList(
            _create_double_conv(nn.Conv2d, narrow, wide, normalization_type=nn.BatchNorm2d)
            for narrow, wide in itertools.pairwise((in_channels, *_PLANE_UNET_WIDTHS))
        )
        self.up = nn.ModuleList(
            _create_double_conv(nn.Conv2d, wide + narrow, narrow)
            for wide, narrow in itertools.pairwise(_PLANE_UNET_WIDTHS[::-1])
        )
        self.exit = nn.Conv2d(_PLANE_UNET_WIDTHS[0], 1, 3, padding=1)

    def forward(self, window: torch.Tensor) -> torch.Tensor:
        """Map (batch, plane, row, column, band) to (batch, row, column)."""
        image_shape = window.shape[2:4]
        features = window.permute(0, 2, 3, 1, 4).flatten(3).permute(0, 3, 1, 2)
        if self.input_scale != 1:
            shape = [round(size * self.input_scale) for size in image_shape]
            features = functional.interpolate(features, shape, mode="bilinear", antialias=True)
        features = self.down[0](features)
        skips = []
        for block in self.down[1:]:
            skips.append(features)
            features = block(functional.max_pool2d(features, 2))
        for block in self.up:
            features = functional.interpolate(features, scale_factor=2)
            features = block(torch.cat([features, skips.pop()], dim=1))
        logits: torch.Tensor = functional.interpolate(
            self.exit(features).float(), image_shape, mode="bilinear"
        )
        return logits[:, 0]


class ShallowConv3d(nn.Conv3d):
    """A 3 × 3 × 3 convolution that avoids a defect in torch 2.13.

    On exactly two planes, its bfloat16 CPU kernel computes a wrong gradient for the weights. In
    that case, this computes the same sum as a 2D convolution with the planes as channels.
    """

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Convolve (batch, channel, plane, row, column) features."""
        if features.shape[2] != 2:
            return super().forward(features)
        assert self.bias is not None
        kernel = torch.cat([self.weight[:, :, 1:], self.weight[:, :, :2]]).transpose(1, 2)
        stacked = features.transpose(1, 2).flatten(1, 2)
        stacked = stacked.contiguous(memory_format=torch.channels_last)
        result = functional.conv2d(stacked, kernel.flatten(1, 2), self.bias.repeat(2), padding=1)
        planes: torch.Tensor = result.unflatten(1, (2, -1)).transpose(1, 2)
        return planes.contiguous(memory_format=torch.channels_last_3d)


class WindowUNet(nn.Module):
    """v3 and v3b: a 3D U-Net over a few planes, followed by the maximum along the planes.

    Args:
        features: The width of the first level.
        depth: The number of pooling steps.
    """

    def __init__(self, features: int, depth: int) -> None:
        super().__init__()
        widths = [features * 2**level for level in range(depth + 1)]
        self.pool_sizes = _POOL_SIZES[:depth]
        self.down = nn.ModuleList(
            _create_double_conv(ShallowConv3d, narrow, wide, normalization_type=nn.BatchNorm3d)
            for narrow, wide in itertools.pairwise((_BAND_COUNT, *widths))
        )
        self.widen = nn.ModuleList(
            nn.ConvTranspose3d(2 * width, width, pool_size, pool_size)
            for width, pool_size in zip(widths, self.pool_sizes, strict=False)
        )
        self.up = nn.ModuleList(
            _create_double_conv(ShallowConv3d, 2 * width, width, normalization_type=nn.BatchNorm3d)
            for width in widths[:-1]
        )
        self.exit = nn.Conv3d(features, 1, 1)

    def forward(self, window: torch.Tensor) -> torch.Tensor:
        """Map (batch, plane, row, column, band) to (batch, row, column)."""
        features = self.down[0](window.permute(0, 4, 1, 2, 3))
        skips = []
        for block, pool_size in zip(self.down[1:], self.pool_sizes, strict=True):
            skips.append(features)
            features = block(functional.max_pool3d(features, pool_size))
        for upsample, block in zip(self.widen[::-1], self.up[::-1], strict=True):
            features = block(torch.cat([upsample(features), skips.pop()], dim=1))
        logits: torch.Tensor = self.exit(features)[:, 0].float().amax(dim=1)
        return logits


class ConeConv3d(nn.Conv3d):
    """A 3 × 3 × 3 convolution for slices of 2 × 2 samples.

    On such slices, over half of the kernel meets only padding. This computes the same sum without
    that part, as a 1D convolution along the slices.
    """

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Convolve (batch, channel, 2, 2, slice) features."""
        assert self.bias is not None
        taps = self.weight.unfold(3, 2, 1).unfold(4, 2, 1).flip(3, 4)
        kernel = taps.permute(0, 3, 4, 1, 5, 6, 2).flatten(3, 5).flatten(0, 2)
        bias = self.bias.repeat_interleave(_QUADRANT_COUNT)
        result = functional.conv1d(features.flatten(1, 3), kernel, bias, padding=1)
        return result.view(len(result), -1, 2, 2, result.shape[2])


class ConeNet(nn.Module):
    """v4 for one layer: a sample's occupancy and reflectance from the cone above it."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [
            _create_double_conv(
                ConeConv3d,
                narrow,
                wide,
                normalization_type=nn.InstanceNorm3d,
                create_activation=nn.GELU,
            )
            for narrow, wide in itertools.pairwise((1, *_CONE_WIDTHS))
        ]
        self.body = nn.Sequential(*blocks, nn.Flatten())
        feature_count = _CONE_WIDTHS[-1] * CONE_SLICE_COUNT * _QUADRANT_COUNT
        self.occupancy = _create_head((feature_count, 64))
        self.reflectance = _create_head((feature_count, 128, 64))

    def forward(self, cones: torch.Tensor) -> torch.Tensor:
        """Map (batch, slice, 2, 2) to (batch, 2): the logit and the reflectance."""
        features = self.body(cones.movedim(1, 3)[:, None])
        return torch.cat([self.occupancy(features), self.reflectance(features)], dim=1).float()


class LayeredConeNet(nn.Module):
    """v4: one `ConeNet` for each layer, without shared parameters."""

    def __init__(self, layer_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(ConeNet() for _ in range(layer_count))

    def forward(self, cones: torch.Tensor) -> torch.Tensor:
        """Map (layer, batch, slice, 2, 2) to (layer, batch, 2)."""
        pairs = zip(self.layers, cones, strict=True)
        return torch.stack([network(layer_cones) for network, layer_cones in pairs])


def _create_head(widths: Sequence[int]) -> nn.Module:
    """Return a multilayer perceptron with these input and hidden widths, and one output."""
    layers: list[nn.Module] = []
    for in_features, out_features in itertools.pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1))
