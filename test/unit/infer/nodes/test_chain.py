"""Which nodes a live run needs."""

import pytest

from deep_forest_infer.nodes.chain import list_camera_subscribers, select_nodes


def test_select_nodes_adds_translator_when_model_needs_unmeasured_nir():
    node_names = select_nodes("v3", onboard=False, measured_nir=False)
    assert node_names == ["nir_translator", "light_field", "occupancy"]


@pytest.mark.parametrize(("model", "measured_nir"), [("v3", True), ("v3b", False), ("unet", False)])
def test_select_nodes_omits_translator_when_no_nir_is_missing(model, measured_nir):
    node_names = select_nodes(model, onboard=False, measured_nir=measured_nir)
    assert node_names == ["light_field", "occupancy"]


def test_select_nodes_returns_single_node_when_onboard():
    assert select_nodes("v3", onboard=True, measured_nir=False) == ["onboard"]


def test_list_camera_subscribers_limits_translator_to_image_topic():
    subscribers = list_camera_subscribers(["nir_translator", "light_field", "occupancy"])
    assert subscribers == ["nir_translator:image", "light_field"]
