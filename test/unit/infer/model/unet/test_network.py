"""The U-Net's inference path, which uses Winograd's algorithm and works in place."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_infer.model.unet import network
from deep_forest_infer.nn.winograd import WinogradConv3d


@given(st.integers(1, 2), st.integers(1, 13), st.integers(1, 6), st.booleans())
@settings(max_examples=15)
def test_winograd_convolution_equals_direct_one(batch_size, layer_count, row_count, has_bias):
    torch.manual_seed(layer_count)
    convolution = WinogradConv3d(3, 5, 3, padding=1, bias=has_bias)
    features = torch.randn(batch_size, 3, layer_count, row_count, 4)
    expected = convolution(features).detach()
    with torch.inference_mode():
        torch.testing.assert_close(convolution(features), expected, atol=1e-4, rtol=0)


def test_inference_equals_training_pass(monkeypatch):
    monkeypatch.setattr(network, "select_dtype", lambda: torch.float32)
    monkeypatch.setattr(network, "_CHUNK_VOXEL_COUNT", 800)
    torch.manual_seed(0)
    unet = network.UNet((8, 8, 8), patch_size=2, output_count=3, input_count=5)
    evidence = torch.randint(256, (1, 16, 8, 24, 5), dtype=torch.uint8)
    expected = unet(evidence).detach()
    with torch.inference_mode():
        torch.testing.assert_close(unet(evidence), expected, atol=1e-3, rtol=0)


def test_winograd_convolution_does_not_depend_on_thread_count():
    torch.manual_seed(0)
    convolution = WinogradConv3d(48, 48, 3, padding=1)
    features = torch.randn(1, 8, 52, 60, 48).movedim(-1, 1)
    original_count = torch.get_num_threads()
    results = []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            with torch.inference_mode():
                results.append(convolution(features))
    finally:
        torch.set_num_threads(original_count)
    assert torch.equal(*results)
