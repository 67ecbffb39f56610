"""Reads the default model's weights of format version 2, whose evidence had fewer channels."""

import torch

from deep_forest_infer.model.unet.evidence import CHANNELS

_CHANNELS_ADDED_IN_VERSION_3 = (
    "surface_hits",
    "surface_sure_hits",
    "surface_passes",
    "surface_shadow",
    "coherence",
    "wide_coherence",
)
# The tensors whose second axis is the evidence's channel.
_INPUT_TENSOR_NAMES = tuple(
    f"{network}.{layer}.weight" for network in ("terrain", "voxels") for layer in ("entry.0", "own")
)


def migrate_tensors(tensors: dict[str, torch.Tensor], version: int) -> dict[str, torch.Tensor]:
    """Return the tensors of a file of this format `version` in the current layout.

    New channels get a weight of 0, so the networks compute the same function as before.
    """
    if version > 2:
        return tensors
    old_indices = [
        index for index, name in enumerate(CHANNELS) if name not in _CHANNELS_ADDED_IN_VERSION_3
    ]
    migrated = dict(tensors)
    for name in _INPUT_TENSOR_NAMES:
        old = tensors[name]
        migrated[name] = old.new_zeros(len(old), len(CHANNELS), *old.shape[2:])
        migrated[name][:, old_indices] = old
    return migrated
