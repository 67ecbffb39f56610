"""The volumetric model's networks: those of the default model, and a U-Net that corrects them."""

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from deep_forest_infer.model.unet.evidence import CHANNELS, Evidence
from deep_forest_infer.model.unet.network import UNet, UNetNetworks
from deep_forest_infer.model.volumetric.fit_evidence import (
    FIT_CHANNELS,
    MIN_FITTED_VIEWS,
    FitEvidence,
    find_possible_plants,
)
from deep_forest_infer.nn.devices import enable_mixed_precision, select_device

_OUTPUT_COUNT = 3
_BELOW_TOP_OUTPUT = 2
_SHARED_CHANNELS = [
    CHANNELS.index(name) for name in ("coverage", "near_ground", "above_ground", "full_sure_hits")
]
# The refiner reads the default model's outputs, the weight of its own, and then the other channels.
_WEIGHT_CHANNEL = _OUTPUT_COUNT
INPUT_CHANNEL_COUNT = _OUTPUT_COUNT + 1 + len(_SHARED_CHANNELS) + len(FIT_CHANNELS)

_REFINER_WIDTHS = (32, 48, 48)
_ZERO_OUTPUT_CODE = 128
_CODES_PER_OUTPUT = 16
# The weight of the correction rises from 0 to 1 over both of these ranges.
_VIEW_COUNT_RANGE = (MIN_FITTED_VIEWS, 16)
_TRUST_RANGE = (0.15, 0.4)


class VolumetricNetworks(UNetNetworks):
    """All learnt parameters. Only `refiner` is trained; the others are the default model's."""

    def __init__(self) -> None:
        super().__init__()
        self.requires_grad_(False)
        self.refiner = UNet(_REFINER_WIDTHS, 2, _OUTPUT_COUNT, INPUT_CHANNEL_COUNT)
        nn.init.zeros_(self.refiner.exit.weight)
        nn.init.zeros_(self.refiner.exit.bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """Return the corrected outputs for a batch of `encode_inputs`' results, for training."""
        outputs = (inputs[..., :_OUTPUT_COUNT].float() - _ZERO_OUTPUT_CODE) / _CODES_PER_OUTPUT
        return _apply_correction(outputs, self.refiner(inputs), get_correction_weights(inputs))

    @torch.inference_mode()
    def refine_outputs(
        self, evidence: Evidence, outputs: torch.Tensor, fit: FitEvidence
    ) -> torch.Tensor:
        """Correct the voxel network's (z, y, x, 3) CPU `outputs` where the fit is reliable.

        The air and the below-top logits are kept. The fit skips the air, which then resembles
        hidden foliage, and a training crop seldom shows whether a crown lies above it.
        """
        inputs = encode_inputs(evidence, outputs, fit)
        is_corrected = get_correction_weights(inputs).any(axis=0)
        if not is_corrected.any():
            return outputs
        # Unfitted columns would bias the refiner for metres around, so it must not read any.
        columns = (slice(None), *ndimage.find_objects(is_corrected.view(np.uint8))[0])
        weights = torch.from_numpy(get_correction_weights(inputs[columns]))
        weights = weights * find_possible_plants(outputs[columns])
        nearest_fitted = ndimage.distance_transform_edt(
            ~fit.channels[columns].any(axis=(0, 3)), return_distances=False, return_indices=True
        )
        inputs = inputs[columns][:, *nearest_fitted]
        padding = [(0, -size % self.refiner.stride) for size in inputs.shape[:3]]
        batch = torch.from_numpy(np.pad(inputs, [*padding, (0, 0)], "symmetric"))[None]
        with enable_mixed_precision():
            correction = self.refiner(batch.to(select_device()))[0].cpu()
        correction = correction[tuple(map(slice, inputs.shape[:3]))]
        correction[..., _BELOW_TOP_OUTPUT] = 0
        refined = outputs.clone()
        refined[columns] = _apply_correction(outputs[columns], correction, weights)
        return refined


def encode_inputs(evidence: Evidence, outputs: torch.Tensor, fit: FitEvidence) -> np.ndarray:
    """Return the refiner's (z, y, x, channel) uint8 input."""
    output_codes = (outputs * _CODES_PER_OUTPUT + _ZERO_OUTPUT_CODE).round().clamp(0, 255)
    weights = np.interp(evidence.view_counts, _VIEW_COUNT_RANGE, (0, 255))
    weights *= np.interp(np.nan_to_num(fit.decode_trust()), _TRUST_RANGE, (0, 1))
    parts = (
        output_codes.byte().numpy(),
        weights[..., None].astype(np.uint8),
        evidence.channels[..., _SHARED_CHANNELS],
        fit.channels,
    )
    return np.concatenate(parts, axis=3)


def get_correction_weights[Codes: (np.ndarray, torch.Tensor)](inputs: Codes) -> Codes:
    """Return how much of the refiner's correction each voxel receives, from 0 to 255."""
    return inputs[..., _WEIGHT_CHANNEL]


def _apply_correction(
    outputs: torch.Tensor, correction: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    return outputs + correction * (weights[..., None] / 255)
