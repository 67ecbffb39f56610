"""The small network that converts a whitened image to the features that the plane sweep compares.

It is conditioned on the flight's local contrast, from which it learns how much weight to give to
fine detail and hue. Noise, blur and JPEG compression degrade both.
"""

import itertools
import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import nn

from deep_forest_core.flight import View
from deep_forest_infer.imaging.stacks import ImageStack
from deep_forest_infer.nn.arrays import (
    Array,
    download_tree,
    move_like,
    move_to_device,
    stack_arrays,
)
from deep_forest_infer.nn.devices import enable_mixed_precision
from deep_forest_infer.reconstruction.plane_sweep.constants import FEATURE_COUNT, MAX_FEATURE_CODE
from deep_forest_infer.reconstruction.plane_sweep.sweep import pad_features

# Features are clamped to this magnitude, so that they fit in a byte and stay `MAX_PIXEL_COST`
# away from 0, which marks a missing pixel.
MAX_FEATURE_MAGNITUDE = 110
_INPUT_CHANNEL_COUNT = 3
_CONTRAST_LAGS_PX = (1, 2, 4)
_MIXING_WIDTH = 32
_MIXING_GAIN = 10
_RECEPTIVE_RADIUS_PX = 2
_STRIP_PIXEL_COUNT = 2**16
_WIDTH_STEP_PX = 128


def compute_local_contrast(images: torch.Tensor) -> torch.Tensor:
    """Measure how much each channel changes over 1, 2 and 4 pixels.

    Args:
        images: (..., row, column, 3) whitened images.

    Returns:
        (..., 9): each channel's log contrast at 1 pixel, then its scaled increase at 2 and at 4.
    """
    mean_differences = [
        (images[..., lag:, :] - images[..., :-lag, :]).abs().mean(dim=(-3, -2))
        for lag in _CONTRAST_LAGS_PX
    ]
    log_contrast = torch.stack(mean_differences, dim=-2).add(0.02).log()
    return torch.cat([log_contrast[..., :1, :], 4 * log_contrast.diff(dim=-2)], dim=-2).flatten(-2)


def compute_mean_local_contrast(views: Sequence[View]) -> torch.Tensor:
    """Return the (9,) mean local contrast of the central halves of whitened `views`."""
    crops = [
        view.image[_slice_center(view.camera.height), _slice_center(view.camera.width)]
        for view in views
    ]
    contrasts = torch.stack([compute_local_contrast(torch.from_numpy(crop)) for crop in crops])
    return contrasts.nan_to_num().mean(dim=0)


def _slice_center(size: int) -> slice:
    return slice(size // 4, size - size // 4)


class FeatureNetwork(nn.Module):
    """Two convolutions, whose outputs are mixed by weights that depend on the local contrast.

    The attribute names are tensor names in weights files.

    Args:
        width: Channel count of the convolutions.
    """

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.first = nn.Conv2d(_INPUT_CHANNEL_COUNT, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.mixing = nn.Sequential(
            nn.Linear(_INPUT_CHANNEL_COUNT * len(_CONTRAST_LAGS_PX), _MIXING_WIDTH),
            nn.SiLU(),
            nn.Linear(_MIXING_WIDTH, FEATURE_COUNT * (_INPUT_CHANNEL_COUNT + width)),
        )

    def forward(self, images: torch.Tensor, local_contrast: torch.Tensor) -> torch.Tensor:
        """Map (batch, row, column, 3) `images` to float32 features of the same shape.

        `local_contrast` is (batch, 9), from `compute_local_contrast`.
        """
        hidden = self.first(images.permute(0, 3, 1, 2)).relu_()
        hidden = self.second(hidden).add_(hidden).relu_().permute(0, 2, 3, 1).flatten(1, 2)
        weights = _MIXING_GAIN * self.mixing(local_contrast).unflatten(1, (-1, FEATURE_COUNT))
        features = (
            hidden @ weights[:, _INPUT_CHANNEL_COUNT:]
            + images.flatten(1, 2) @ weights[:, :_INPUT_CHANNEL_COUNT]
        )
        return features.float().unflatten(1, images.shape[1:3])

    @torch.inference_mode()
    def encode_stack(self, stack: ImageStack, local_contrast: torch.Tensor) -> Array:
        """Return the padded (view, 3, row, column) uint8 features of a level, 0 where masked."""
        contrast = local_contrast[None]
        if not self.first.weight.is_cpu:
            device = self.first.weight.device
            images = move_to_device(stack.images, device)
            codes = self._compute_codes(images, move_to_device(contrast.numpy(), device)).byte()
        else:
            host_images, masks = download_tree((stack.images, stack.masks))
            strips = map(self._encode_strips, host_images, masks, itertools.repeat(contrast))
            codes = stack_arrays([*strips])
        return pad_features(move_like(codes, stack.masks) * stack.masks[:, None])

    def _compute_codes(self, images: torch.Tensor, local_contrast: torch.Tensor) -> torch.Tensor:
        """Return (view, 3, row, column) float32 values, whose integer parts are the codes."""
        with enable_mixed_precision():
            features: torch.Tensor = self(images, local_contrast)
        features.clamp_(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
        return features.add_(MAX_FEATURE_CODE + 0.5 - MAX_FEATURE_MAGNITUDE).movedim(3, 1)

    def _encode_strips(
        self, image: np.ndarray, mask: np.ndarray, local_contrast: torch.Tensor
    ) -> np.ndarray:
        """Return one view's codes, computed in strips whose hidden channels stay in the cache."""
        height, width = mask.shape
        strip_height = 1 + _STRIP_PIXEL_COUNT // width
        images = torch.from_numpy(image)[None]
        codes = torch.zeros((FEATURE_COUNT, height, width), dtype=torch.uint8)
        for top in range(0, height, strip_height):
            rows = slice(top, top + strip_height)
            # A rotated view has large masked corners. oneDNN compiles a kernel for each width.
            left, _, valid_width, _ = cv2.boundingRect(mask[rows].view(np.uint8))
            if not valid_width:
                continue
            start = max(top - _RECEPTIVE_RADIUS_PX, 0)
            strip_width = math.ceil((valid_width + 2 * _RECEPTIVE_RADIUS_PX) / _WIDTH_STEP_PX)
            columns = slice(
                left := max(left - _RECEPTIVE_RADIUS_PX, 0), left + strip_width * _WIDTH_STEP_PX
            )
            strip = images[:, start : rows.stop + _RECEPTIVE_RADIUS_PX, columns].contiguous()
            strip_codes = self._compute_codes(strip, local_contrast)[0, :, top - start :]
            codes[:, rows, columns] = strip_codes[:, :strip_height]
        return codes.numpy()
