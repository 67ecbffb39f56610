"""The volumetric model: the default model, corrected by a volume that is fitted to all views."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deep_forest_core.errors import ModelError
from deep_forest_core.flight import Flight
from deep_forest_core.frames import WorldFrame
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.model.base import HeightRangeEstimator, ModelInput, ModelSpec, OnnxPart
from deep_forest_infer.model.point_encoding import create_field_mismatch_error, get_payload_fields
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.model.unet.model import UNetModel, create_unet_part
from deep_forest_infer.model.unet.network import run_unet
from deep_forest_infer.model.unet.postprocessing import create_volume
from deep_forest_infer.model.volumetric.fit_evidence import FitEvidence, FlightFitter
from deep_forest_infer.model.volumetric.input import (
    VOLUMETRIC_FIELD_NAMES,
    DenseVolumetricInput,
    VolumetricInput,
    VolumetricInputBuilder,
)
from deep_forest_infer.model.volumetric.network import VolumetricNetworks
from deep_forest_infer.model.volumetric.spec import VOLUMETRIC_SPEC, WEIGHTS_FORMAT
from deep_forest_infer.nn.devices import select_device
from deep_forest_infer.nn.weights_io import load_network, save_network
from deep_forest_infer.options import FitQuality, MappingOptions
from deep_forest_infer.tasks.runner import TaskRunner


@dataclass(frozen=True, eq=False)
class VolumetricModel:
    """An `OccupancyModel`; that protocol documents the other attributes, and the methods.

    Attributes:
        default_quality: The quality if the options set none.
    """

    name: str
    network: VolumetricNetworks
    card: dict[str, Any]
    default_quality: FitQuality = FitQuality.FAST

    @property
    def spec(self) -> ModelSpec:
        """What the model reads and predicts."""
        return VOLUMETRIC_SPEC

    def create_input_builder(
        self, options: MappingOptions, *, estimate_height_range: HeightRangeEstimator
    ) -> VolumetricInputBuilder:
        """Return a builder for one flight."""
        return VolumetricInputBuilder(
            lambda flight: self.build_input(flight, options, TaskRunner())
        )

    def build_input(
        self, flight: Flight, options: MappingOptions, runner: TaskRunner
    ) -> VolumetricInput:
        """Reconstruct a complete flight; see `DistributableModel`."""
        fitter = FlightFitter(tuple(flight.views), options.quality or self.default_quality)
        matches = self._unet_model.build_input(flight, options, runner)
        return VolumetricInput(matches, fitter, self.network.voxels)

    def predict_tiles(self, model_input: ModelInput, grid: MetricGrid) -> Iterator[Volume]:
        """Yield the networks' 25 cm voxels, resampled onto the tiles of `grid`."""
        if isinstance(model_input, VolumetricInput):
            return model_input.predict_tiles(self._predict_fit, grid)
        if not isinstance(model_input, DenseVolumetricInput):
            raise ModelError(
                f"model {self.name!r} requires a fitted volume, "
                f"but received a {type(model_input).__name__}"
            )

        def predict_evidence(evidence: Evidence, _tile: MetricGrid) -> Volume:
            outputs = run_unet(self.network.voxels, evidence).cpu()
            return self._predict_fit(evidence, outputs, model_input.fit)

        return model_input.predict_tiles(predict_evidence, grid)

    def decode_input(self, points: np.ndarray, georeference: WorldFrame) -> DenseVolumetricInput:
        """Return the evidence that a point cloud carries."""
        if get_payload_fields(points) != VOLUMETRIC_FIELD_NAMES:
            raise create_field_mismatch_error(self.name, "a fitted volume", points)
        return DenseVolumetricInput.from_points(points, georeference)

    def get_onnx_parts(self) -> list[OnnxPart]:
        """Return the default model's networks, and the refiner."""
        refiner_part = create_unet_part("_refiner", self.network.refiner)
        return [*self._unet_model.get_onnx_parts(), refiner_part]

    def save(self, path: Path) -> None:
        """Write the weights and the card to a safetensors file."""
        save_network(self.network, path, WEIGHTS_FORMAT, card=self.card)

    @property
    def _unet_model(self) -> UNetModel:
        return UNetModel(self.name, self.network, self.card)

    def _predict_fit(self, evidence: Evidence, outputs: torch.Tensor, fit: FitEvidence) -> Volume:
        volume = create_volume(self.network.refine_outputs(evidence, outputs, fit), evidence)
        if fit.reflectance is not None:
            fit.reflectance[:, np.isnan(volume.occupancy)] = np.nan
        return replace(volume, voxel_reflectance=fit.reflectance, trust=fit.decode_trust())


def load_weights(path: Path, metadata: dict[str, Any]) -> VolumetricModel:
    """Load the model from a weights file, onto the best device. A GPU defaults to high quality."""
    network, card = load_network(path, WEIGHTS_FORMAT, lambda _: VolumetricNetworks())
    device = select_device()
    quality = FitQuality.HIGH if device.type == "cuda" else FitQuality.FAST
    return VolumetricModel(path.stem, network.eval().to(device), card, quality)
