import pytest
import torch

from deep_forest_core.errors import FormatVersionError, InputError, ModelError
from deep_forest_infer.nn.blocks import UNetLevels
from deep_forest_infer.nn.weights_io import load_network, save_network
from deep_forest_infer.nn.weights_metadata import (
    WeightsFormat,
    find_weights_file,
    read_format_name,
    read_metadata,
)

WEIGHTS_FORMAT = WeightsFormat("Test weights", 2)


def build_network(metadata):
    network = UNetLevels()
    network.add_levels(torch.nn.Conv2d, metadata["widths"])
    return network


@pytest.fixture
def network():
    return build_network({"widths": (2, 4)})


@pytest.fixture
def weights_path(network, tmp_path):
    path = tmp_path / "weights.safetensors"
    save_network(network, path, WEIGHTS_FORMAT, widths=network.widths, card={"steps": 3})
    return path


def test_load_network_restores_card_and_half_precision_weights(network, weights_path):
    loaded, card = load_network(weights_path, WEIGHTS_FORMAT, build_network)
    assert card == {"steps": 3}
    assert torch.equal(loaded.narrow[0].weight, network.narrow[0].weight.half().float())
    assert torch.equal(loaded.narrow[0].bias, network.narrow[0].bias)


def test_load_network_rejects_tensors_of_another_shape(weights_path):
    with pytest.raises(ModelError, match="no usable weights"):
        load_network(weights_path, WEIGHTS_FORMAT, lambda _: build_network({"widths": (2, 8)}))


def test_read_metadata_accepts_any_listed_format(weights_path):
    metadata = read_metadata(weights_path, WeightsFormat("Other weights", 1), WEIGHTS_FORMAT)
    assert metadata == {"widths": [2, 4], "card": {"steps": 3}}


@pytest.mark.parametrize(
    ("weights_format", "error_type", "message"),
    [
        (WeightsFormat("Other weights", 2), InputError, "Other weights"),
        (WeightsFormat("Test weights", 1), FormatVersionError, "version 2"),
        (WeightsFormat("Test weights", 3, oldest_version=3), ModelError, "train it again"),
    ],
)
def test_read_metadata_rejects_other_format(weights_path, weights_format, error_type, message):
    with pytest.raises(error_type, match=message):
        read_metadata(weights_path, weights_format)


def test_read_format_name_rejects_damaged_file(weights_path):
    weights_path.write_bytes(weights_path.read_bytes()[:50])
    with pytest.raises(ModelError, match="no usable weights"):
        read_format_name(weights_path)


def test_find_weights_file_resolves_shipped_name():
    assert read_format_name(find_weights_file("unet")) == "Deep Forest weights"


def test_find_weights_file_lists_shipped_models_for_unknown_name():
    with pytest.raises(ModelError, match=r"'v9' is neither a file nor a shipped model.*unet"):
        find_weights_file("v9")
