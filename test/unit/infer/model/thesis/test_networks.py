import pytest
import torch

from deep_forest_infer.model.thesis.networks import ConeConv3d, ShallowConv3d, build_network
from deep_forest_infer.model.thesis.spec import ThesisModelSpec

PARAMETER_COUNTS = {
    "v1": 1_885_441,
    "v2": 1_890_625,
    "v3": 5_638_481,
    "v3b": 5_638_481,
    "v4": 2_931_362,
}
INPUT_SHAPES = {
    "v1": (2, 1, 32, 32, 3),
    "v2": (2, 4, 28, 28, 3),
    "v3": (2, 4, 32, 32, 3),
    "v3b": (2, 4, 32, 32, 3),
    "v4": (1, 2, 21, 2, 2),
}


def build_named_network(name):
    return build_network(ThesisModelSpec(name, layers=(200,) if name == "v4" else ()))


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_network_has_parameter_count_of_thesis(name):
    with torch.device("meta"):
        network = build_named_network(name)
    assert sum(parameter.numel() for parameter in network.parameters()) == PARAMETER_COUNTS[name]


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_network_output_depends_on_every_kernel(name):
    torch.manual_seed(0)
    network = build_named_network(name)
    inputs = torch.randn(INPUT_SHAPES[name])
    outputs = network(inputs)
    assert outputs.shape == ((1, 2, 2) if name == "v4" else (2, *inputs.shape[2:4]))
    outputs.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters() if parameter.ndim > 1)


def test_shallow_conv_matches_conv3d_gradient_in_bfloat16():
    torch.manual_seed(0)
    convolution = ShallowConv3d(64, 64, 3, padding=1)
    inputs = torch.randn(4, 64, 2, 14, 14)
    expected = torch.nn.Conv3d.forward(convolution, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        actual = convolution(inputs).float()
    [actual_gradient] = torch.autograd.grad(actual.square().sum(), convolution.weight)
    [expected_gradient] = torch.autograd.grad(expected.square().sum(), convolution.weight)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    assert (actual_gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()


def test_cone_conv_matches_conv3d():
    torch.manual_seed(0)
    convolution = ConeConv3d(3, 5, 3, padding=1)
    inputs = torch.randn(2, 3, 21, 2, 2)
    expected = torch.nn.Conv3d.forward(convolution, inputs)
    torch.testing.assert_close(convolution(inputs.movedim(2, 4)).movedim(4, 2), expected)
