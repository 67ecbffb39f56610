"""The array operations and the image filters give the same results on the host and on a device."""

from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_core.compute.spill_store import SpillStore
from deep_forest_core.io.checkpoints import CheckpointStore
from deep_forest_infer.imaging import filters
from deep_forest_infer.nn import arrays, cuda
from deep_forest_infer.tasks.runner import TaskRunner
from deep_forest_infer.tasks.transport import Payload
from support.simulated_device import run_on_host_and_device, simulate_device, use_device
from support.synthetic_flights import SEEDS

SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))
FILTERS = {
    "area": lambda x, size: filters.resize_images(x, size, cv2.INTER_AREA),
    "linear": lambda x, size: filters.resize_images(x, (size[0] + 70, 90), cv2.INTER_LINEAR),
    "cubic": lambda x, size: filters.resize_images(x, (size[0] + 70, 90), cv2.INTER_CUBIC),
    "mask": lambda x, size: filters.resize_masks(x[..., 0] > 0.5, size) * 1,
    "blur": lambda x, size: filters.blur_images(x[:, : size[1], : size[0]], 2.5),
    "small blur": lambda x, _: filters.blur_images(x[..., 0], 1.0, 5),
    "even erosion": lambda x, _: filters.erode_images(x[..., 0], 2),
    "odd erosion": lambda x, _: filters.erode_images(x[..., :1], 5),
    "transform": lambda x, _: filters.transform_channels(x, np.arange(9.0).reshape(3, 3)),
    "minimum": lambda x, _: arrays.accumulate_minimum(x + 0),
    "padding": lambda x, _: arrays.pad_array(x, [(0, 1), (2, 3), (4, 0), (0, 0)]),
    "quantiles": lambda x, _: arrays.compute_masked_quantiles(x, x > 0.9999, [0.1, 0.5]),
}


@pytest.mark.parametrize("name", FILTERS)
@given(SEEDS, SIZES)
@settings(max_examples=10)
def test_filter_on_device_matches_host(name, seed, size):
    rng = np.random.default_rng(seed)
    images = rng.random((2, *rng.integers(70, 90, 2), 3), np.float32)
    expected, actual = run_on_host_and_device(
        lambda device: FILTERS[name](arrays.move_to_device(images, device), size)
    )
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("interpolation", [cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC])
@given(SEEDS)
@settings(max_examples=5)
def test_warp_on_device_matches_host(interpolation, seed):
    rng = np.random.default_rng(seed)
    images = filters.blur_images(rng.random((2, 40, 60, 3), np.float32), 1)
    sigmas = [(0.1, 0.1, 5), (0.1, 0.1, 5), (1e-3, 1e-3, 0)]
    homographies = rng.normal(np.eye(3), sigmas, (2, 3, 3))
    expected, actual = run_on_host_and_device(
        lambda device: filters.warp_images(
            arrays.move_to_device(images, device), homographies, (70, 50), interpolation
        )
    )
    # OpenCV may round a position to 1/32 of a pixel.
    assert np.quantile(np.abs(actual - expected), 0.995) < 0.01


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 30)), max_size=20))
def test_groups_partition_items_by_key_within_size_limit(items):
    keys, sizes = np.reshape(items, (-1, 2)).T
    groups = arrays.group_indices(keys, sizes, 25)
    assert sorted(index for group in groups for index in group) == list(range(len(items)))
    for group in groups:
        assert len(set(keys[group])) == 1
        assert len(group) == 1 or len(group) * sizes[group].max() <= 25


@pytest.mark.parametrize("is_reserved", [False, True])
def test_retained_tree_leaves_device_only_when_memory_is_reserved(is_reserved):
    with use_device() as device, patch.object(cuda, "is_memory_reserved", lambda: is_reserved):
        tree = arrays.retain_tree([arrays.move_to_device(np.arange(3), device)], SpillStore())
        assert arrays.is_on_host(tree[0]) == is_reserved
        assert tree[0].tolist() == [0, 1, 2]


def test_results_on_device_reach_workers_and_checkpoints_as_host_arrays(tmp_path):
    values = np.arange(6, dtype=np.uint16).reshape(2, 3)
    runner = TaskRunner(checkpoints=CheckpointStore(tmp_path / "checkpoints"))
    with use_device() as device:
        result = [arrays.move_to_device(values, device)]
        runner.save_result("key", result)
        payload = Payload.from_value(result)
    for [loaded] in (runner.load_result("key"), payload.load_value()):
        np.testing.assert_array_equal(loaded, values, strict=True)


@pytest.mark.skipif(bool(cuda.find_cuda_device()), reason="a real device is present")
def test_simulated_device_rejects_mixing_and_counts_operations():
    with simulate_device() as counts:
        tensor = arrays.move_to_device(np.ones(3), cuda.find_mapping_device())
        with pytest.raises(AssertionError, match="mixes"):
            tensor.mul(torch.ones(3))
        with pytest.raises(AssertionError, match="NumPy"):
            np.sqrt(tensor)
        arrays.download_tree([tensor[1:] + 1, tensor])
    assert +counts == {"uploads": 1, "launches": 1, "downloads": 2, "synchronizations": 1}
