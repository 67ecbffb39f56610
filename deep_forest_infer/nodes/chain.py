"""Selects the nodes that a live run needs. Launch files import this, so it must not load torch."""

from collections.abc import Sequence

from deep_forest_infer.model.registry import read_model_spec

# The entry of `required_subscribers` for each node that subscribes to the camera.
_CAMERA_SUBSCRIBERS = {
    "nir_translator": "nir_translator:image",
    "light_field": "light_field",
    "onboard": "onboard",
}


def select_nodes(model: str, *, onboard: bool, measured_nir: bool) -> list[str]:
    """Return the names of the nodes that run a model, in the order of the data flow.

    Args:
        model: The name of a shipped model, or the path of a weights file.
        onboard: Whether all stages run in one process.
        measured_nir: Whether a camera publishes NIR, so that none has to be predicted.

    Raises:
        DeepForestError: `model` cannot be found or read.
    """
    if onboard:
        return ["onboard"]
    if read_model_spec(model).needs_nir and not measured_nir:
        return ["nir_translator", "light_field", "occupancy"]
    return ["light_field", "occupancy"]


def list_camera_subscribers(node_names: Sequence[str]) -> list[str]:
    """Return the `required_subscribers` entries of the nodes that subscribe to the camera."""
    return [_CAMERA_SUBSCRIBERS[name] for name in node_names if name in _CAMERA_SUBSCRIBERS]
