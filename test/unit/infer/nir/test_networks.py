import torch
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_infer.nir.networks import CompactGenerator, PatchGAN, ResNetGenerator


def test_resnet_generator_has_pix2pix_parameter_count():
    assert sum(parameter.numel() for parameter in ResNetGenerator().parameters()) == 11_371_905


def test_patchgan_has_pix2pix_output_shape():
    assert PatchGAN()(torch.zeros(1, 4, 256, 256)).shape == (1, 1, 30, 30)


@given(st.integers(16, 70), st.integers(16, 70))
def test_generators_preserve_image_size(row_count, column_count):
    rgb_images = torch.rand(1, 3, row_count, column_count)
    for network in (CompactGenerator((4, 4, 4)), ResNetGenerator((2, 2, 2))):
        assert network(rgb_images).shape == (1, 1, row_count, column_count)
