"""Draws and augments crops of the default model's samples on the training device.

Every random decision is made on the host, so that drawing a batch never waits for the device.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from deep_forest_core.constants import VOXEL_SIZE_M
from deep_forest_infer.model.unet.encoding_cpu import write_height_channels
from deep_forest_infer.model.unet.evidence import CHANNELS, NEUTRAL_COLOR_CODE
from deep_forest_infer.nn.devices import select_device
from deep_forest_infer.training.task import UNOBSERVED_LABEL
from deep_forest_infer.training.tasks.unet_samples import (
    CHANNEL_COUNT,
    GROUND_CHANNELS,
    LABEL_CHANNEL,
    decode_ground,
)

# The rest of a GPU's memory is left for the network.
_RESIDENT_MEMORY_FRACTION = 0.75

# A crop is redrawn if too little of it is observed.
_MAX_CROP_ATTEMPTS = 4
_MIN_OBSERVED_FRACTION = 0.2
_OBSERVED_CHECK_STRIDE = 4
# The range exceeds 0 to 1 and is clipped; otherwise the lowest and highest layers would be rare.
_VERTICAL_POSITION_RANGE = (-0.25, 1.15)
_HORIZONTAL_POSITION_BETA = (1.2, 1.2)
# Without vertical jitter, level ground would always have the same phase in the network's stride.
_MAX_VERTICAL_JITTER = 8

# Hues are inverted in some crops, because other forests have other colours.
_HUE_INVERSION_PROBABILITY = 0.25
_HUE_CHANNELS = (CHANNELS.index("redness"), CHANNELS.index("blueness"))
_COVERAGE_CHANNEL = CHANNELS.index("coverage")
# The standard deviation of the simulated ground estimation error, in metres, is log-normal.
_LOG_GROUND_ERROR_MEAN = -1.4
_LOG_GROUND_ERROR_SIGMA = 1.2
# The height channels are tabulated over a range beyond which they saturate.
_TABLE_MIN_HEIGHT_M = -8.0
_TABLE_STEP_M = 1 / 64
_TABLE_LENGTH = 2048


class CropBatch(NamedTuple):
    """Crops on the training device.

    Attributes:
        values: The uint8 channels, of shape (crop, z, y, x, channel).
        ground_m: The ground height above the centre of the first layer, of shape (crop, y, x).
    """

    values: torch.Tensor
    ground_m: torch.Tensor


class _SampleSummary(NamedTuple):
    """The host's copy of every _OBSERVED_CHECK_STRIDE-th element of a sample along each axis."""

    is_observed: np.ndarray
    ground_m: np.ndarray


class SampleStore:
    """Keeps samples on the GPU as they are first used, until its memory budget is spent.

    The others, and all samples on a CPU, are memory-mapped for each crop.
    """

    def __init__(self) -> None:
        self._summaries: dict[Path, _SampleSummary] = {}
        self._resident_samples: dict[Path, torch.Tensor] = {}
        self._resident_bytes = 0

    def sample_crops(
        self,
        sample_paths: Sequence[Path],
        shape: tuple[int, int, int],
        voxel_size_m: float,
        rng: np.random.Generator,
    ) -> CropBatch:
        """Return a random crop of each sample, in one of the eight symmetries about the z axis.

        Args:
            sample_paths: Voxel samples or cell samples.
            shape: The crops' (z, y, x) size, with y equal to x. Elements outside a sample get
                UNOBSERVED_LABEL.
            voxel_size_m: The edge length of the samples' elements.
            rng: The random generator.
        """
        batch_shape = (len(sample_paths), *shape, CHANNEL_COUNT)
        values = torch.zeros(batch_shape, dtype=torch.uint8, device=select_device())
        values[..., LABEL_CHANNEL].fill_(UNOBSERVED_LABEL)
        first_layers = []
        for index, path in enumerate(sample_paths):
            sample, summary = self._load_sample(path)
            z, y, x = _sample_crop_origin(sample.shape[:3], summary, shape, voxel_size_m, rng)
            crop = sample[z : z + shape[0], y : y + shape[1], x : x + shape[2]]
            crop = crop.flip([axis for axis in (1, 2) if rng.random() < 0.5])
            if rng.random() < 0.5:
                crop = crop.transpose(1, 2)
            values[index, : crop.shape[0], : crop.shape[1], : crop.shape[2]].copy_(crop)
            first_layers.append(z)
        ground_m = decode_ground(*values[:, 0, ..., GROUND_CHANNELS].unbind(-1))
        first_layer_z = _copy_to_device(np.multiply(first_layers, voxel_size_m))
        return CropBatch(values, ground_m - first_layer_z[:, None, None])

    def _load_sample(self, path: Path) -> tuple[torch.Tensor, _SampleSummary]:
        if path in self._resident_samples:
            return self._resident_samples[path], self._summaries[path]
        # The mode is copy-on-write because torch does not support read-only arrays.
        array = np.load(path, mmap_mode="c")
        sample = torch.from_numpy(array)
        if path not in self._summaries:
            stride = _OBSERVED_CHECK_STRIDE
            elements = np.asarray(array)[::stride, ::stride, ::stride]
            self._summaries[path] = _SampleSummary(
                is_observed=elements[..., LABEL_CHANNEL] != UNOBSERVED_LABEL,
                ground_m=decode_ground(*np.moveaxis(elements[0, ..., GROUND_CHANNELS], -1, 0)),
            )
            if self._resident_bytes + array.nbytes <= _get_resident_budget_bytes():
                self._resident_bytes += array.nbytes
                sample = self._resident_samples[path] = sample.to(select_device())
        return sample, self._summaries[path]


def fill_height_channels(voxels: torch.Tensor, ground_m: torch.Tensor) -> None:
    """Write the height channels of (crop, z, y, x, channel) `voxels` in place.

    Args:
        voxels: Voxel crops.
        ground_m: The (crop, y, x) ground height above the centre of their first layer.
    """
    layer_z = torch.arange(voxels.shape[1], device=voxels.device)[:, None, None] * VOXEL_SIZE_M
    table_indices = (layer_z - ground_m[:, None] - _TABLE_MIN_HEIGHT_M) / _TABLE_STEP_M
    codes = _create_height_table()[table_indices.clamp(0, _TABLE_LENGTH - 1).long()]
    is_covered = voxels[..., _COVERAGE_CHANNEL, None] > 0
    voxels[..., GROUND_CHANNELS] = codes * is_covered


def sample_ground_errors(crop_count: int, size: int, rng: np.random.Generator) -> torch.Tensor:
    """Return random tilted planes of shape (crop_count, size, size), in metres."""
    sigma_m = np.exp(rng.normal(_LOG_GROUND_ERROR_MEAN, _LOG_GROUND_ERROR_SIGMA, crop_count))
    parameters = _copy_to_device(rng.normal(0, (sigma_m, sigma_m / 2, sigma_m / 2)))
    offset_m, x_tilt_m, y_tilt_m = parameters[..., None, None]
    coordinates = torch.linspace(-1, 1, size, device=parameters.device)
    return offset_m + x_tilt_m * coordinates + y_tilt_m * coordinates[:, None]


def invert_random_hues(voxels: torch.Tensor, rng: np.random.Generator) -> None:
    """Invert one or both hue channels of some crops in place, in the covered voxels."""
    for crop in voxels:
        if rng.random() < _HUE_INVERSION_PROBABILITY:
            is_covered = crop[..., _COVERAGE_CHANNEL] > 0
            for channel in rng.permutation(_HUE_CHANNELS)[: rng.integers(1, 3)].tolist():
                crop[..., channel] = (2 * NEUTRAL_COLOR_CODE - crop[..., channel]) * is_covered


def _sample_crop_origin(
    sample_shape: Sequence[int],
    summary: _SampleSummary,
    shape: tuple[int, int, int],
    voxel_size_m: float,
    rng: np.random.Generator,
) -> tuple[int, int, int]:
    """Return the z, y and x of a crop. On a slope, the range of z follows the local ground."""
    max_z, max_y, max_x = (
        max(size - crop_size, 0) for size, crop_size in zip(sample_shape, shape, strict=True)
    )
    for _ in range(_MAX_CROP_ATTEMPTS):
        y = round(max_y * rng.beta(*_HORIZONTAL_POSITION_BETA))
        x = round(max_x * rng.beta(*_HORIZONTAL_POSITION_BETA))
        columns = _get_summary_slice(y, shape[1]), _get_summary_slice(x, shape[2])
        ground_m = summary.ground_m[columns]
        lowest_z = min((ground_m.min() - summary.ground_m.min()) / voxel_size_m, max_z)
        highest_z = max_z - (summary.ground_m.max() - ground_m.max()) / voxel_size_m
        position = min(max(rng.uniform(*_VERTICAL_POSITION_RANGE), 0), 1)
        z = round(lowest_z + position * max(highest_z - lowest_z, 0))
        z += int(rng.integers(min(_MAX_VERTICAL_JITTER, 1 + sample_shape[0] // 4)))
        is_observed = summary.is_observed[_get_summary_slice(z, shape[0]), *columns]
        if np.count_nonzero(is_observed) > _MIN_OBSERVED_FRACTION * is_observed.size:
            break
    return z, y, x


def _get_summary_slice(start: int, length: int) -> slice:
    stride = _OBSERVED_CHECK_STRIDE
    return slice(start // stride, (start + length) // stride)


def _copy_to_device(values: np.ndarray) -> torch.Tensor:
    """Return a small array as float32 on the training device, without waiting for the device."""
    return torch.from_numpy(values.astype(np.float32)).to(select_device(), non_blocking=True)


def _get_resident_budget_bytes() -> float:
    if select_device().type != "cuda":
        return 0
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return float(_RESIDENT_MEMORY_FRACTION * properties.total_memory)


@cache
def _create_height_table() -> torch.Tensor:
    """Return the (height, 2) codes of the height channels, as inference writes them."""
    channels = np.ones((_TABLE_LENGTH, 1, 1, len(CHANNELS)), np.uint8)
    write_height_channels(channels, np.full((1, 1), _TABLE_MIN_HEIGHT_M), _TABLE_STEP_M)
    return torch.from_numpy(channels[:, 0, 0, GROUND_CHANNELS].copy()).to(select_device())
