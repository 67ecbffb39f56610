from unittest.mock import Mock

import numpy as np
import pytest
import torch

from deep_forest_core.constants import VOXEL_SIZE_M
from deep_forest_infer.model.unet.encoding_cpu import write_height_channels
from deep_forest_infer.model.unet.evidence import CHANNELS
from deep_forest_infer.nn.devices import select_device
from deep_forest_infer.training.task import UNOBSERVED_LABEL
from deep_forest_infer.training.tasks import unet_crops
from deep_forest_infer.training.tasks.unet_samples import (
    CHANNEL_COUNT,
    GROUND_CHANNELS,
    LABEL_CHANNEL,
)

CROP_SHAPE = (32, 16, 16)


def write_slope_sample(path, shape):
    """Write a slope of one layer for each column, whose below-top flag marks the soil."""
    layers, rows, columns = np.indices(shape)
    ground_m = (columns + 8.4) * VOXEL_SIZE_M
    sample = np.zeros((*shape, CHANNEL_COUNT), np.uint8)
    sample[..., :3] = np.stack([np.ones(shape), rows, columns], axis=-1)
    ground_codes = np.round(100 * ground_m + 2**15).astype("<u2")
    sample[..., GROUND_CHANNELS] = ground_codes[..., None].view(np.uint8)
    sample[..., -1] = layers * VOXEL_SIZE_M < ground_m
    np.save(path, sample)
    return path


def sample_crops(path, crop_count):
    return unet_crops.SampleStore().sample_crops(
        [path] * crop_count, CROP_SHAPE, VOXEL_SIZE_M, np.random.default_rng(0)
    )


def test_crops_follow_slope_and_report_its_ground(tmp_path):
    values, ground_m = sample_crops(write_slope_sample(tmp_path / "a.npy", (160, 20, 128)), 40)
    layer_z = torch.arange(CROP_SHAPE[0], device=values.device)[:, None, None] * VOXEL_SIZE_M
    is_soil = layer_z < ground_m[:, None]
    is_observed = values[..., LABEL_CHANNEL] != UNOBSERVED_LABEL
    assert torch.equal(values[..., -1].bool(), is_soil & is_observed)
    assert (is_soil.any(dim=1) & ~is_soil.all(dim=1)).float().mean() > 0.5


def test_crops_have_eight_orientations(tmp_path):
    values, _ = sample_crops(write_slope_sample(tmp_path / "a.npy", CROP_SHAPE), 80)
    assert len(values[:, 0, ..., 1:3].unique(dim=0)) == 8


def test_crop_is_unobserved_outside_sample(tmp_path):
    values, _ = sample_crops(write_slope_sample(tmp_path / "a.npy", (3, 5, 7)), 4)
    assert (values[..., LABEL_CHANNEL] != UNOBSERVED_LABEL).sum() == 4 * 3 * 5 * 7


def test_resident_samples_give_same_crops_as_memory_mapped_ones(tmp_path, monkeypatch):
    path = write_slope_sample(tmp_path / "a.npy", (48, 20, 24))
    batches = []
    for budget_bytes in (0, 1e9):
        monkeypatch.setattr(
            unet_crops, "_get_resident_budget_bytes", Mock(return_value=budget_bytes)
        )
        batches.append(sample_crops(path, 4))
    torch.testing.assert_close(*batches)


@pytest.mark.parametrize("mean_ground_m", [-300, -10, 3, 300])
def test_height_channels_equal_those_of_inference(mean_ground_m):
    rng = np.random.default_rng(0)
    expected = rng.integers(4, size=(64, 6, 6, len(CHANNELS)), dtype=np.uint8)
    ground_m = rng.normal(mean_ground_m, 2, (6, 6))
    actual = torch.tensor(expected[None], device=select_device())
    unet_crops.fill_height_channels(actual, torch.tensor(ground_m[None], device=actual.device))
    write_height_channels(expected, -ground_m, VOXEL_SIZE_M)
    np.testing.assert_array_equal(actual[0].cpu(), expected)


def test_hue_inversion_changes_only_hues_of_some_crops():
    voxels = torch.full((40, 2, 2, 2, CHANNEL_COUNT), 100, dtype=torch.uint8)
    unet_crops.invert_random_hues(voxels, np.random.default_rng(0))
    is_changed = (voxels != 100).flatten(1, 3).any(dim=1)
    changed_channels = {CHANNELS[index] for index in is_changed.nonzero()[:, 1].tolist()}
    assert changed_channels == {"redness", "blueness"}
    assert 0 < is_changed.any(dim=1).sum() < 20
    assert voxels.unique().tolist() == [100, 154]
