"""The default model's networks."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import cast

import numpy as np
import torch
from torch import nn

from deep_forest_infer.model.unet.evidence import CHANNELS, Evidence
from deep_forest_infer.nn.arrays import pad_array
from deep_forest_infer.nn.blocks import UNetLevels, add_residual, create_conv_block
from deep_forest_infer.nn.devices import (
    allocate_tensor,
    enable_mixed_precision,
    select_device,
    select_dtype,
)
from deep_forest_infer.nn.winograd import WinogradConv3d
from deep_forest_infer.reconstruction.plane_sweep.features import FeatureNetwork

DEFAULT_WIDTHS = (48, 64, 96)
# The margin around a tile, in each U-Net's own voxels. It is the terrain network's whole receptive
# field. The voxel network's is 40, but the rest changes 0.2 % of the voxels at a tile's edge.
CONTEXT_RADIUS = 20
INPUT_SCALE = 1 / 96

_TERRAIN_WIDTHS = (16, 32, 48)
_FEATURES_PER_VOXEL = 16
_CHUNK_VOXEL_COUNT = 2**14

type _Chunk = tuple[int, int, slice]  # The sample, the layer and the rows of patches.


class UNet(UNetLevels):
    """A fully convolutional 3D U-Net, which has no notion of absolute height or position.

    It works on patches of several voxels each way, so that its features are never held at full
    resolution. It has no normalization layers, because open air and crowns share no statistics.
    The attribute names of its layers are the tensor names in the weights files.

    Args:
        widths: The number of features at each level.
        patch_size: The side of a patch, in voxels.
        output_count: The number of outputs for each voxel.
        input_count: The number of input channels.
    """

    def __init__(
        self,
        widths: Sequence[int],
        patch_size: int,
        output_count: int,
        input_count: int = len(CHANNELS),
    ) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.stride = patch_size * 2 ** (len(widths) - 1)
        self.entry = create_conv_block(nn.Conv3d, input_count, widths[0], patch_size, patch_size)
        self.detail = create_conv_block(WinogradConv3d, widths[0], widths[0])
        self.add_levels(WinogradConv3d, widths)
        self.to_voxels = nn.Linear(widths[0], patch_size**3 * _FEATURES_PER_VOXEL)
        self.own = nn.Linear(input_count, _FEATURES_PER_VOXEL)  # The voxel's skip connection.
        self.exit = nn.Linear(_FEATURES_PER_VOXEL, output_count)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, evidence: torch.Tensor) -> torch.Tensor:
        """Map (batch, z, y, x, channel) uint8 to (batch, z, y, x, output) float32."""
        if torch.is_grad_enabled() or not evidence.is_cpu:
            return self.forward_scaled(_scale_evidence(evidence))
        # The full-resolution steps take a few rows of patches at a time, which stay in the cache.
        patches = self._split_into_patches(evidence)
        chunks = list(_iterate_chunks(patches))

        def load_chunk(chunk: _Chunk) -> torch.Tensor:
            # NumPy reorders bytes several times faster than torch.
            return _scale_evidence(torch.from_numpy(np.ascontiguousarray(patches[chunk].numpy())))

        features = allocate_tensor((*patches.shape[:4], self.widths[0]), select_dtype())
        for chunk in chunks:
            features[chunk] = self._encode_patches(load_chunk(chunk))
        features = self._run_backbone(features)
        outputs = allocate_tensor((*evidence.shape[:4], self.exit.out_features))
        output_patches = self._split_into_patches(outputs)
        for chunk in chunks:
            output_patches[chunk] = self._decode_patches(features[chunk], load_chunk(chunk))
        return outputs

    def forward_scaled(self, scaled_evidence: torch.Tensor) -> torch.Tensor:
        """Compute `forward` in one pass, from the evidence multiplied by `INPUT_SCALE`."""
        patches = self._split_into_patches(scaled_evidence).contiguous()
        features = self._run_backbone(self._encode_patches(patches))
        outputs = self._decode_patches(features, patches).permute(0, 1, 4, 2, 5, 3, 6, 7)
        return outputs.reshape(*scaled_evidence.shape[:4], -1).float()

    def _split_into_patches(self, voxels: torch.Tensor) -> torch.Tensor:
        """View (batch, z, y, x, channel) as (batch, z, y, x, z, y, x in the patch, channel)."""
        for axis in (3, 2, 1):
            voxels = voxels.unflatten(axis, (-1, self.patch_size))
        return voxels.permute(0, 1, 3, 5, 2, 4, 6, 7)

    def _encode_patches(self, patches: torch.Tensor) -> torch.Tensor:
        """Apply `entry`. Its stride equals its size, so it is one matrix product."""
        convolution = cast(nn.Conv3d, self.entry[0])
        weight = convolution.weight.movedim(1, -1).flatten(1)
        return nn.functional.linear(patches.flatten(-4), weight, convolution.bias).relu_()

    def _run_backbone(self, features: torch.Tensor) -> torch.Tensor:
        return self.run_levels(add_residual(features.movedim(-1, 1), self.detail)).movedim(1, -1)

    def _decode_patches(self, features: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        voxel_features = self.to_voxels(features).unflatten(-1, (*[self.patch_size] * 3, -1))
        return torch.as_tensor(self.exit((self.own(patches) + voxel_features).relu_()))


class UNetNetworks(nn.Module):
    """All learnt parameters of the default model.

    Attributes:
        features: The image features for matching. They are trained first, and then frozen.
        terrain: Works on 1 m cells. Its outputs are the logit of the ground lying in this cell of
            its column, and the logit of vegetation.
        voxels: Works on 25 cm voxels. Its outputs are the logit of occupancy, the logarithm of
            the plant area density if occupied, and the logit of the canopy top lying at this
            height or higher.
    """

    def __init__(self, widths: Sequence[int] = DEFAULT_WIDTHS) -> None:
        super().__init__()
        self.features = FeatureNetwork().requires_grad_(False)
        self.terrain = UNet(_TERRAIN_WIDTHS, patch_size=1, output_count=2)
        self.voxels = UNet(widths, patch_size=2, output_count=3)

    def forward(self, voxels: torch.Tensor, cells: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the outputs of both U-Nets, for training."""
        return self.voxels(voxels), self.terrain(cells)


@torch.inference_mode()
def run_unet(network: UNet, evidence: Evidence) -> torch.Tensor:
    """Return the (z, y, x, output) float32 outputs for `evidence`, on the network's device."""
    grid = evidence.grid
    stride = network.stride
    # Align the strides with the world's origin, so that other bounds give the same voxels.
    padding = np.round(np.array(grid.origin[::-1]) / grid.voxel).astype(int) % stride
    padded_shape = (padding + grid.shape + stride - 1) // stride * stride
    interior = tuple(
        slice(start, start + size) for start, size in zip(padding, grid.shape, strict=True)
    )
    widths = [*zip(padding, padded_shape - padding - grid.shape, strict=True), (0, 0)]
    channels = torch.as_tensor(pad_array(evidence.channels, widths))
    with enable_mixed_precision():
        outputs: torch.Tensor = network(channels[None].to(select_device()))
    return outputs[0][interior]


def _scale_evidence(evidence: torch.Tensor) -> torch.Tensor:
    return evidence.to(select_dtype()).mul_(INPUT_SCALE)


def _iterate_chunks(patches: torch.Tensor) -> Iterator[_Chunk]:
    batch_size, layer_count, row_count = patches.shape[:3]
    step = max(_CHUNK_VOXEL_COUNT // math.prod(patches.shape[3:-1]), 1)
    for sample, layer, row in product(
        range(batch_size), range(layer_count), range(0, row_count, step)
    ):
        yield sample, layer, slice(row, row + step)
